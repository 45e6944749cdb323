"""Recurrent layers, forward: one kernel call for each layer of each direction. Also the reorder for `rnn_packed`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from adapter.core.arrays import address, host_array, new_array, view_array
from adapter.core.memory import allocate
from adapter.core.primitive import copy_into, primitive
from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Plan, require
from adapter.core.reorder import Reorder
from adapter.core.tensor import Tensor
from adapter.engines.cpu import pieces
from adapter.engines.cpu.chain import Chain
from adapter.engines.cpu.library import Isa, Kernel, constant, implements, type_code
from adapter.engines.cpu.reorder import tiled
from adapter.engines.cpu.tiling import round_up
from adapter.engines.cpu.weighted import panel_width
from adapter.layout import DataType, MemoryDesc
from adapter.layout.desc import Packing
from adapter.primitives.rnn import GATES, RNN
from adapter.primitives.sum import Sum
from adapter.primitives.weighted import UNIT

WEIGHTS = ("weights_layer", "weights_iter")
_INPUT_ROWS = 384  # whose gates are worked out together, so that they stay in the cache until their steps


def _in_panels(shape: tuple[int, ...], dtype: DataType, width: int) -> MemoryDesc:
    return MemoryDesc(shape, dtype, f"ldOgI{width}o2i" if dtype is DataType.s16 else f"ldOgi{width}o")


def packed(shape: tuple[int, ...], dtype: DataType, width: int) -> MemoryDesc:
    return MemoryDesc(
        shape, dtype, "rnn_packed", _packing=Packing(_in_panels(shape, dtype, width)._stored_shape, (width,))
    )


@implements(Reorder, "rnn_weights", 40)
def pack(problem: Reorder, direction: Direction, isa: Isa) -> Plan:
    require("rnn_packed" in (problem.src.format, problem.dst.format), "it only reads and writes rnn_packed")
    sides = []
    for desc in (problem.src, problem.dst):
        if desc._packing:
            width = desc._packing.parameters[:1]
            known = (
                desc.ndim == 5 and width in [(8,), (16,), (64,)] and desc == packed(desc.shape, desc.dtype, width[0])
            )
            require(known, "the packing is unknown")
            desc = _in_panels(desc.shape, desc.dtype, width[0])
        sides.append(desc)
    return tiled(Reorder(sides[0], sides[1], problem.quantized, problem.axis), direction, isa)


def floats(*shape: int) -> np.ndarray:
    return new_array(shape, DataType.f32)


def copy(to: np.ndarray, source: np.ndarray) -> np.ndarray:
    copy_into(view_array(to), view_array(source))
    return to


def add(to: np.ndarray, more: np.ndarray) -> None:
    total, addend = view_array(to), view_array(more)
    primitive(Sum([total.desc, addend.desc]), engine="cpu")(src0=total, src1=addend, dst=total)


class Trace(NamedTuple):
    """One layer's buffers, in the order that it took its steps; see `rnn` in adapter.h."""

    x: np.ndarray
    hidden: np.ndarray
    cell: np.ndarray
    gates: np.ndarray
    reset: np.ndarray


class Stack:
    """Runs the layers of one direction. If it `keeps`, each trace holds all that the backward pass needs."""

    def __init__(self, problem: RNN, isa: Isa, keeps: bool) -> None:
        self.problem, self.keeps = problem, keeps
        (steps, batch, inputs), hidden = problem.src.shape, problem.weights_iter.shape[-1]
        self.gate_steps = max(1, steps if keeps else min(steps, _INPUT_ROWS // max(batch, 1)))
        self.kernels = []
        for dtype in (
            problem.src.dtype if problem.src.dtype.is_integer else DataType.f32,
            DataType.f32,
        ):  # first, others
            kernel, quant = Kernel("rnn", isa, batch * GATES[problem.cell] * hidden * hidden / 4), {}
            if problem.quant:
                data = problem._quants.src
                scales = 1 / (data.scale * np.resize(problem._quants.weights.scale, 4 * hidden))
                quant = {
                    "data_scale": data.scale,
                    "data_shift": data.zero_point,
                    "gate_scales": kernel.table("float", scales),
                }
            cell = {"cell": constant(problem.cell), "activation": constant(problem.activation), "slots": problem._slots}
            sizes = {"steps": steps, "batch": batch, "inputs": inputs, "hidden": hidden, "gate_steps": self.gate_steps}
            self.kernels.append(
                kernel.fill(**cell, **sizes, **quant, gates=GATES[problem.cell], keeps=keeps, x_type=type_code(dtype))
            )

    def __call__(self, tensors: Mapping[str, Tensor], d: int) -> list[Trace]:
        problem, x = self.problem, host_array(tensors["src"])
        traces: list[Trace] = []
        (steps, batch, inputs), (layers, directions, *_, width) = x.shape, problem.weights_iter.shape
        if problem._reversed[d]:
            x = copy(np.empty_like(x), x[::-1])
        for layer in range(layers):
            kept = steps * self.keeps
            cell, reset = (floats((kept + 1) * (problem.cell == kind), batch, width) for kind in ("lstm", "gru"))
            trace = Trace(
                x, floats(steps + 1, batch, width), cell, floats(self.gate_steps, batch, problem._slots, width), reset
            )
            state = host_array(tensors["state"])[layer, d] if problem.state else (0, 0)
            trace.hidden[0], cell[:1] = state[0], state[-1]
            bias = (
                host_array(tensors["bias"])[layer, d] if problem.bias else np.zeros(problem._slots * width, np.float32)
            )
            words = [
                np.zeros((steps + 1) * batch * round_up(n, 2) * bool(problem.quant), np.int16) for n in (inputs, width)
            ]
            weights = [
                tensors[name]._pointer + tensors[name].desc.nbytes * (layer * directions + d) // (layers * directions)
                for name in WEIGHTS
            ]
            self.kernels[layer > 0]([address(x), *weights, *map(address, (bias, *trace[1:], *words))])
            if "final_state" in tensors:
                final = host_array(tensors["final_state"])[layer, d]
                final[0], final[1:] = trace.hidden[-1], cell[-1:]
            traces, x = [*traces, trace] if self.keeps else [trace], trace.hidden[1:]
        return traces


def plain_descs(problem: RNN, direction: Direction) -> dict[str, MemoryDesc]:
    """Beside the products, converting the data to plain f32 costs next to nothing."""
    inputs, outputs = problem.arguments(direction)
    return {
        name: MemoryDesc(
            desc.shape, desc.dtype if desc.dtype is DataType.u8 else DataType.f32, "tnc" if desc.ndim == 3 else None
        )
        for name, desc in (inputs | outputs).items()
    }


def _scaler(isa: Isa, shape: tuple[int, ...], dtype: DataType, scale: Any, shift: float) -> Any:
    """The call that quantises rows of `shape[1]` floats by multiplying."""
    descs = {"src": MemoryDesc(shape, DataType.f32), "dst": MemoryDesc(shape, dtype)}
    return pieces.store(
        isa, Chain(descs).add("affine", 0.0, np.resize(np.float32(scale), shape[1]), shift), "src", "dst"
    )


@implements(RNN, "panels", 50, FORWARD)
def forward(problem: RNN, direction: Direction, isa: Isa) -> Plan:
    descs, stack, width = plain_descs(problem, direction), Stack(problem, isa, False), problem.weights_iter.shape[-1]
    wanted = {
        name: packed(descs[name].shape, DataType.s16 if problem.quant else DataType.f32, panel_width(isa))
        for name in WEIGHTS
    }
    quantisers = {}
    for name in WEIGHTS:
        if problem.quant and getattr(problem, name).dtype.is_float:
            quantisers[name] = _scaler(
                isa, (descs[name].size // (4 * width), 4 * width), DataType.s8, problem._quants.weights.scale, 0.0
            )
        else:
            descs[name] = wanted[name]
    shape, out = descs["dst"].shape, problem._quants.dst if problem.quant else UNIT
    quantise_dst = out != UNIT and _scaler(isa, (shape[0] * shape[1], shape[2]), DataType.u8, out.scale, out.zero_point)  # type: ignore[arg-type]

    def run(given: Mapping[str, Tensor]) -> None:
        tensors = dict(given)
        for name, quantise in quantisers.items():
            rounded, tensors[name] = (
                allocate(descs[name].replace(dtype=DataType.s8), "cpu"),
                allocate(wanted[name], "cpu"),
            )
            quantise({"src": given[name], "dst": rounded})
            copy_into(tensors[name], rounded)
        dst = floats(*shape) if quantise_dst else host_array(tensors["dst"])
        for d, is_reversed in enumerate(problem._reversed):
            result = stack(tensors, d)[-1].hidden[1:][:: -1 if is_reversed else 1]
            if d and problem.direction == "sum":
                add(dst, result)
            else:
                copy(dst[..., d * width : (d + 1) * width], result)
        if quantise_dst:
            quantise_dst({"src": view_array(dst), "dst": tensors["dst"]})

    return Plan(descs, run)
