"""Recurrent layers, backward: the forward pass again, the steps in the other order, and products."""

from __future__ import annotations

from adapter.core.problem import Direction
from adapter.core.protocols import Plan
from adapter.engines.cuda.chain import Chain
from adapter.engines.cuda.chain_launch import store, sums
from adapter.engines.cuda.gemm import multiply
from adapter.engines.cuda.launch import Call, Step, implements, plan, scratch
from adapter.engines.cuda.product import Factor, Product, Run, matrix
from adapter.engines.cuda.rnn import WEIGHTS, Layer, Stack, plain_descs, rows
from adapter.engines.cuda.rnn_steps import every_step, one_step
from adapter.layout import DataType
from adapter.primitives.rnn import RNN

_GATES, _WEIGHTS, _INPUTS = (Factor(name, DataType.f32) for name in ("slots", "w", "x"))


class _Backward:
    def __init__(self, problem: RNN, stack: Stack) -> None:
        self.problem, self.stack = problem, stack
        width, batch, count = stack.width, stack.batch, stack.steps * stack.batch
        # The recurrent weights in parts, each (first gate, gates, first slot): a GRU's last has an input of its own.
        self.parts = [(2, 1, 2 + (problem.cell == "lbr_gru")), (0, 2, 0)] if stack.gates == 3 else [(0, stack.gates, 0)]
        arguments = ["gates", "h", "c", "dy", "dh", "dc"]
        self.every_step = [every_step(problem, False, arguments, 1 if back else -1) for back in problem._reversed]
        self.gates = [one_step(problem, "backward", arguments)]
        self.second_half = [one_step(problem, "backward", ["gates", "h", "c", "reset", "dh"], second_half=True)]
        self.to_reset = self._back_through(batch, 1, width, "reset", adds=False)
        self.to_state = [self._back_through(batch, gates, width, "dh", adds=True) for _, gates, _ in self.parts]
        self.to_inputs = [self._back_through(count, stack.gates, stack.inputs, "dx", adds) for adds in (False, True)]
        self.recurrent_gradients = [self._weight_gradient(width, gates) for _, gates, _ in self.parts]
        self.input_gradient = self._weight_gradient(stack.inputs, stack.gates)
        self.bias_gradient = sums(Chain.of(rows("slots", stack.pitch)), (count, stack.pitch), rows("db", 0))

    def _back_through(self, count: int, gates: int, inputs: int, target: str, adds: bool) -> list[Step]:
        stack, result = self.stack, matrix(target, inputs)
        sides = Run(count, stack.pitch), Run(gates * stack.width, 1, 1), Run(inputs, 0, stack.gates * stack.width)
        return multiply(Product(_GATES, _WEIGHTS, *sides), Chain().plus(result) if adds else Chain(), result)

    def _weight_gradient(self, inputs: int, gates: int) -> list[Step]:
        stack = self.stack
        sides = Run(inputs, 1), Run(stack.steps * stack.batch, inputs, stack.pitch), Run(gates * stack.width, 0, 1)
        return multiply(Product(_INPUTS, _GATES, *sides), Chain(), matrix("dw", stack.gates * stack.width))

    def run(self, call: Call, layer: Layer, d: int, dy: int, dx: int, adds: bool) -> None:
        stack, gate, size = self.stack, 4 * self.stack.width, self.stack.state_bytes
        into, around = (stack.part(call, name, layer.number) for name in WEIGHTS)
        is_gru, carried = self.problem.cell == "gru", size * (1 + (self.problem.cell == "lstm"))
        dh = stack.part(call, "diff_state", layer.number) or call.allocate("carried", carried)
        call.move(dh, stack.part(call, "diff_final_state", layer.number), carried)
        at_once = stack.steps if self.every_step[d] else 1
        for step in range(stack.steps - 1, -1, -at_once):
            gates, old, new = stack.offsets(d, step)
            call.update(gates=layer.gates + gates, h=layer.hidden + old, c=layer.cell + old)
            call.run(self.every_step[d] or self.gates, dy=dy + min(old, new), dh=dh, dc=dh + size, w=around)
            gates = stack.offsets(d, step + 1 - at_once)[0]  # the last of them has its products still to take
            for (first, _, slot), steps in zip(self.parts, self.to_state, strict=True):
                steps = [*self.to_reset, *self.second_half] if is_gru and first else steps
                call.run(steps, slots=layer.gates + gates + slot * gate, w=around + first * gate)
        old_states = layer.hidden + size * self.problem._reversed[d]
        resets = layer.cell + stack.outputs(layer, d) - layer.hidden
        for (first, _, slot), steps in zip(self.parts, self.recurrent_gradients, strict=True):
            dw = stack.part(call, "diff_weights_iter", layer.number) + first * gate
            call.run(steps, x=resets if is_gru and first else old_states, slots=layer.gates + slot * gate, dw=dw)
        dw = stack.part(call, "diff_weights_layer", layer.number)
        call.run(self.input_gradient, x=layer.x, slots=layer.gates, dw=dw)
        if self.problem.bias:
            call.run(self.bias_gradient, db=stack.part(call, "diff_bias", layer.number))
        call.run(self.to_inputs[adds], w=into, dx=dx)


@implements(RNN, "gemm", 50, [Direction.backward])
def backward(problem: RNN, direction: Direction) -> Plan:
    descs = plain_descs(problem, direction)
    stack = Stack(problem, descs)
    step, shape = _Backward(problem, stack), (stack.steps * stack.batch, stack.width)
    take_part = store(Chain.of(rows("part", descs["diff_dst"].shape[2])), shape, rows("between", stack.width))

    def run(call: Call) -> None:
        for d in range(stack.directions):
            layers, between = list(stack.run(call, d, keeps=True)), call["between"]
            call.run(take_part, part=call["diff_dst"] + 4 * d * stack.width * (problem.direction == "concat"))
            for layer in layers[:0:-1]:  # each has read all of its output's gradient before it writes its input's
                step.run(call, layer, d, between, between, adds=False)
            step.run(call, layers[0], d, between, call["diff_src"], adds=d > 0)

    buffers = [scratch("reset", stack.state_bytes), scratch("between", stack.steps * stack.state_bytes)]
    return plan(descs, [*stack.setup, *buffers, run])
