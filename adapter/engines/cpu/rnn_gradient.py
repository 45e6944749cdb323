"""Recurrent layers, backward: a small kernel for each step's gates, and inner products for all the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from adapter.core.arrays import address, host_array, view_array
from adapter.core.memory import allocate
from adapter.core.primitive import copy_into, primitive
from adapter.core.problem import Direction
from adapter.core.protocols import Plan
from adapter.core.tensor import Tensor
from adapter.engines.cpu import pieces
from adapter.engines.cpu.chain import Chain
from adapter.engines.cpu.library import Isa, Kernel, constant, implements
from adapter.engines.cpu.rnn import WEIGHTS, Stack, Trace, add, copy, floats, packed, plain_descs
from adapter.engines.cpu.weighted import panel_width
from adapter.layout import DataType, MemoryDesc
from adapter.primitives import post
from adapter.primitives.inner_product import InnerProduct
from adapter.primitives.rnn import GATES, RNN


def _matrix(array: np.ndarray, row_axes: int = 1) -> Tensor:
    """A view, since the axes that it joins are adjacent."""
    rows = int(np.prod(array.shape[:row_axes]))
    return view_array(array.reshape(rows, int(np.prod(array.shape[row_axes:]))))


def _back_through(weights: np.ndarray, rows: int, adds: bool) -> Callable[[Tensor, np.ndarray], Any]:
    """The call that takes gates' gradients through weights (inputs, gates, hidden), packed once."""
    matrix = _matrix(weights)
    problem = InnerProduct(
        MemoryDesc((rows, matrix.shape[1]), DataType.f32),
        matrix.desc.replace(format="any"),
        post_ops=[post.Sum()] * adds,
    )
    step = primitive(problem, engine="cpu")
    copy_into(panels := allocate(step.descs["weights"], "cpu"), matrix)
    return lambda gates, out: step(src=gates, weights=panels, dst=out, residual=out if adds else None)


def _weight_gradient(gradient: np.ndarray, inputs: np.ndarray, gates: np.ndarray) -> None:
    out, src = _matrix(gradient), _matrix(gates, 2)
    step = primitive(InnerProduct(src.desc, out.desc), "backward_weights", "cpu")
    step(src=src, diff_dst=_matrix(inputs, 2), diff_weights=out)


@implements(RNN, "panels", 50, [Direction.backward])
def backward(problem: RNN, direction: Direction, isa: Isa) -> Plan:
    descs, stack = plain_descs(problem, direction), Stack(problem, isa, True)
    (steps, batch, inputs), width, gates = problem.src.shape, problem.weights_iter.shape[-1], GATES[problem.cell]
    fields = {"cell": constant(problem.cell), "activation": constant(problem.activation), "slots": problem._slots}
    halves = [
        Kernel("rnn_gradient", isa, 8 * batch * width).fill(**fields, second_half=half, batch=batch, hidden=width)
        for half in (0, 1)
    ]
    sum_bias = pieces.sums(
        isa, Chain({"gates": MemoryDesc((steps * batch, problem._slots * width), DataType.f32)}), "gates", ["bias"]
    )
    # The recurrent weights in parts, each with its slots among the gates: a GRU's last gate has an input of its own.
    last = slice(2, 3) if problem.cell == "gru" else slice(3, 4)
    parts = [(slice(2, 3), last), (slice(0, 2), slice(0, 2))] if gates == 3 else [(slice(None), slice(None))]

    def layer_backward(arrays: Mapping[str, np.ndarray], trace: Trace, dy: np.ndarray) -> np.ndarray:
        """`arrays` are this layer's. Returns the gradient of its input."""
        carried, reset_gradient = arrays["diff_final_state"].copy(), floats(batch, width)
        resets = [problem.cell == "gru" and slots == last for _, slots in parts]
        products = [
            _back_through(arrays["weights_iter"][:, part], batch, not reset)
            for (part, _), reset in zip(parts, resets, strict=True)
        ]
        for t in reversed(range(steps)):
            places = [
                address(each)
                for each in (trace.gates[t], trace.hidden[t], trace.cell[t:], dy[t], carried[0], carried[-1])
            ]
            halves[0](places)
            for (_, slots), reset, product in zip(parts, resets, products, strict=True):
                product(_matrix(trace.gates[t, :, slots]), reset_gradient if reset else carried[0])
                if reset:
                    halves[1]([*places[:3], address(reset_gradient), *places[4:]])
        gradients, dx = trace.gates[:steps], floats(steps * batch, inputs)
        for (part, slots), reset in zip(parts, resets, strict=True):
            _weight_gradient(
                arrays["diff_weights_iter"][:, part],
                (trace.reset if reset else trace.hidden)[:steps],
                gradients[:, :, slots],
            )
        _weight_gradient(arrays["diff_weights_layer"], trace.x, gradients[:, :, :gates])
        if problem.bias:
            sum_bias({"gates": view_array(gradients), "bias": view_array(arrays["diff_bias"])})
        if problem.state:
            arrays["diff_state"][:] = carried
        _back_through(arrays["weights_layer"], steps * batch, False)(_matrix(gradients[:, :, :gates], 2), dx)
        return dx.reshape(steps, batch, inputs)

    def run(tensors: Mapping[str, Tensor]) -> None:
        panels = {name: allocate(packed(descs[name].shape, DataType.f32, panel_width(isa)), "cpu") for name in WEIGHTS}
        for name in WEIGHTS:
            copy_into(panels[name], tensors[name])
        arrays = {name: host_array(tensor) for name, tensor in tensors.items()}
        for d, is_reversed in enumerate(problem._reversed):
            order, first = slice(None, None, -1 if is_reversed else 1), d * width * (problem.direction == "concat")
            dy = copy(floats(steps, batch, width), arrays["diff_dst"][order, :, first : first + width])
            for layer, trace in reversed(list(enumerate(stack({**tensors, **panels}, d)))):
                dy = layer_backward({name: each[layer, d] for name, each in arrays.items() if each.ndim > 3}, trace, dy)
            (add if d else copy)(arrays["diff_src"], dy[order])

    return Plan(descs, run)
