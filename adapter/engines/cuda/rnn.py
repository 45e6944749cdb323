"""Recurrent layers, forward: one product for a layer's inputs, and then its steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from adapter.core.problem import FORWARD, Descs, Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.chain_launch import store
from adapter.engines.cuda.gemm import multiply
from adapter.engines.cuda.launch import Call, Step, implements, plan, scratch, upload
from adapter.engines.cuda.product import Factor, Product, Run, matrix
from adapter.engines.cuda.rnn_steps import every_step, one_step
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.rnn import RNN
from adapter.primitives.weighted import UNIT

WEIGHTS = ("weights_layer", "weights_iter")


def plain_descs(problem: RNN, direction: Direction) -> Descs:
    """Beside the products, converting the floats to plain f32 costs next to nothing."""
    inputs, outputs = problem.arguments(direction)
    require(not any(desc._packing for desc in inputs.values()), "the weights are packed for the CPU: pass plain ones")
    tags = {3: "tnc", 4: "ldgo", 5: "ldigo"}
    return {
        name: MemoryDesc(
            desc.shape,
            DataType.f32 if desc.dtype.is_float else desc.dtype,
            "ldsnc" if "state" in name else tags.get(desc.ndim),
        )
        for name, desc in (inputs | outputs).items()
    }


def rows(name: str, stride: int, dtype: DataType = DataType.f32) -> Operand:
    """An operand of a chain over a matrix."""
    return Operand(name, dtype, (stride, 1))


class Layer(NamedTuple):
    """The addresses of one layer's buffers. They are in the order of time, whichever way it runs."""

    number: int  # among the layers and directions, as the weights count them
    x: int
    gates: int
    hidden: int  # steps + 1 states
    cell: int  # likewise; a GRU's holds r * h in the place of each new state


class Stack:
    """Runs the layers of one direction. Sizes in bytes are those of f32."""

    def __init__(self, problem: RNN, descs: Descs) -> None:
        self.problem, self.descs = problem, descs
        self.steps, self.batch, self.inputs = problem.src.shape
        self.layers, self.directions, _, self.gates, self.width = problem.weights_iter.shape
        self.state_bytes, self.pitch = 4 * self.batch * self.width, problem._slots * self.width
        self.setup = [scratch("recurrent", self.gates * self.state_bytes), *self._quantise_weights()]
        every, width = self.gates * self.width, self.width
        self.input_steps = [
            self._product("x", dtype, self.steps * self.batch, self.inputs, every, matrix("gates", self.pitch), True)
            for dtype in (descs["src"].dtype, DataType.f32)  # the first layer, and the others
        ]
        first = 2 * width if problem.cell == "gru" else every
        arguments = ["gates", "h", "c", "new h", "new c", "layer bias" if problem.bias else None]
        self.every_step = [every_step(problem, True, arguments, -1 if back else 1) for back in problem._reversed]
        self.step = self._product("h", DataType.f32, self.batch, width, first, matrix("recurrent", every))
        self.step.append(one_step(problem, "forward", [*arguments, "recurrent"]))
        self.second_half = self._product("new c", DataType.f32, self.batch, width, width, matrix("last gate", every))
        self.second_half.append(one_step(problem, "forward", [*arguments, "recurrent"], second_half=True))

    def _quantise_weights(self) -> list[Step]:
        """An int8 LSTM's scales, and its weights as s8 if they came as floats."""
        if not self.problem.quant:
            return []
        every, quants = self.gates * self.width, self.problem._quants
        scales = np.resize(quants.weights.scale, every)
        steps = [upload("weight scales", scales), upload("sum scales", 1 / (quants.src.scale * scales))]
        for name in WEIGHTS:
            if self.descs[name].dtype.is_float:
                size, chain = self.descs[name].size, Chain.of(rows(name, every)).times(rows("weight scales", 0))
                rounded = store(chain, (size // every, every), rows(f"s8 {name}", every, DataType.s8))
                steps += [scratch(f"s8 {name}", size), *rounded]
        return steps

    def _product(
        self, name: str, dtype: DataType, count: int, depth: int, columns: int, target: Operand, biased: bool = False
    ) -> list[Step]:
        """target = `name` (count, depth) times the first columns of "w"."""
        source, weights, chain = Factor(name, dtype), Factor("w", DataType.f32), Chain()
        steps: list[Step] = []
        if self.problem.quant:
            data = self.problem._quants.src
            if dtype.is_float:
                scaled = Chain.of(rows(name, depth)).eltwise("linear", data.scale, data.zero_point)
                name = f"u8 {name}"
                steps = [scratch(name, count * depth), *store(scaled, (count, depth), rows(name, depth, DataType.u8))]
            source, weights = Factor(name, DataType.u8, data.zero_point), Factor("w", DataType.s8)
            chain = chain.times(matrix("sum scales", 0))
        if biased and self.problem.bias:
            chain = chain.plus(matrix("layer bias", 0))
        sides = Run(count, depth), Run(depth, 1, self.gates * self.width), Run(columns, 0, 1)
        overflows = bool(self.problem.quant) and depth * 255 * 128 >= 2**31
        return steps + multiply(Product(source, weights, *sides, overflows=overflows), chain, target)

    def part(self, call: Call, name: str, number: int) -> int:
        """The address of one layer's share of a tensor, or 0 if the problem has no such tensor."""
        if name not in self.descs:
            return 0
        desc, count = self.descs[name], self.layers * self.directions
        if f"s8 {name}" in call:
            return call[f"s8 {name}"] + number * desc.size // count
        return call[name] + number * desc.nbytes // count

    def offsets(self, d: int, step: int) -> tuple[int, int, int]:
        """Of the gates, the old state and the new state of a step, counted in the order taken."""
        back, size = self.problem._reversed[d], self.state_bytes
        t = self.steps - 1 - step if back else step
        return 4 * t * self.batch * self.pitch, (t + back) * size, (t + 1 - back) * size

    def outputs(self, layer: Layer, d: int) -> int:
        return layer.hidden + self.state_bytes * (not self.problem._reversed[d])

    def run(self, call: Call, d: int, keeps: bool) -> Iterator[Layer]:
        """Unless it `keeps` them for the backward pass, the layers take turns with two sets of buffers."""
        x, size, cell = call["src"], self.state_bytes, self.problem.cell
        start, end = (0, self.steps * size)[:: -1 if self.problem._reversed[d] else 1]
        states = (self.steps + 1) * size
        sizes = (4 * self.steps * self.batch * self.pitch, states, states * (cell in ("lstm", "gru")))
        for i in range(self.layers):
            buffers = (call.allocate(f"buffer {k} of {i if keeps else i % 2}", n) for k, n in enumerate(sizes))
            layer = Layer(i * self.directions + d, x, *buffers)
            given, final, bias = (self.part(call, name, layer.number) for name in ("state", "final_state", "bias"))
            parts = list(enumerate([layer.hidden, layer.cell][: 1 + (cell == "lstm")]))
            for k, buffer in parts:
                if given:
                    call.move(buffer + start, given + k * size, size)
                else:
                    call.zero(buffer + start, size)
            into, around = (self.part(call, name, layer.number) for name in WEIGHTS)
            call.update({"layer bias": bias, "last gate": call["recurrent"] + 8 * self.width})
            call.run(self.input_steps[i > 0], x=x, w=into, gates=layer.gates)
            steps = self.every_step[d] or self.step
            for step in range(1 if self.every_step[d] else self.steps):
                gates, old, new = self.offsets(d, step)
                call.update({"new h": layer.hidden + new, "new c": layer.cell + new})
                call.run(steps, gates=layer.gates + gates, h=layer.hidden + old, c=layer.cell + old, w=around)
                if cell == "gru":
                    call.run(self.second_half, w=around + 8 * self.width)
            for k, buffer in parts if final else ():
                call.move(final + k * size, buffer + end, size)
            x = self.outputs(layer, d)
            yield layer


@implements(RNN, "gemm", 50, FORWARD)
def forward(problem: RNN, direction: Direction) -> Plan:
    descs = plain_descs(problem, direction)
    stack, dst = Stack(problem, descs), descs["dst"]
    shape = (stack.steps * stack.batch, stack.width)
    quant: Any = problem._quants.dst if problem.quant else UNIT
    is_sum, chain = problem.direction == "sum", Chain.of(rows("y", stack.width))
    keep_first = [scratch("first", 4 * dst.size), *store(chain, shape, rows("first", stack.width))]
    chain = chain.plus(rows("first", stack.width)) if is_sum else chain
    chain = chain if quant == UNIT else chain.eltwise("linear", quant.scale, quant.zero_point)
    write = store(chain, shape, rows("part", dst.shape[2], dst.dtype))

    def run(call: Call) -> None:
        for d in range(stack.directions):
            *_, top = stack.run(call, d, keeps=False)
            part = call["dst"] + d * (not is_sum) * stack.width * dst.dtype.bits // 8
            call.run(keep_first if is_sum and not d else write, y=stack.outputs(top, d), part=part)

    return plan(descs, [*stack.setup, run])
