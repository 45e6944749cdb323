"""The primitives that are one chain over a tensor: eltwise, scale-shift, PReLU, sum and broadcast."""

from __future__ import annotations

from math import inf

from adapter.core.problem import Descs, Direction, Problem, is_activation
from adapter.core.protocols import Plan, require
from adapter.engines.cuda.chain import Chain, Operand, by_channel, operand
from adapter.engines.cuda.chain_launch import store, sums
from adapter.engines.cuda.formats import native_descs
from adapter.engines.cuda.launch import Step, implements, plan, scratch
from adapter.layout import DataType
from adapter.primitives.broadcast import Broadcast
from adapter.primitives.depthwise import PRelu, ScaleShift
from adapter.primitives.eltwise import Eltwise
from adapter.primitives.sum import Sum

Operands = dict[str, Operand]
_SOURCES_AT_ONCE = 64


def channel_operands(descs: Descs) -> Operands:
    rank = descs["src"].ndim
    return {
        name: operand(name, desc) if is_activation(name) else by_channel(name, desc, rank)
        for name, desc in descs.items()
    }


def _elementwise(problem: Problem, direction: Direction) -> tuple[Descs, Operands, tuple[int, ...]]:
    """For a chain that tells no axis from another. Tensors of one format without padding are one flat run."""
    inputs, outputs = problem.arguments(direction)
    descs, lead = inputs | outputs, next(iter(outputs.values()))
    is_dense = lead.format != "any" and lead.padded_shape == lead.shape and not lead._sums_axes
    if is_dense and all(desc.format == lead.format for desc in descs.values()):
        return descs, {name: Operand(name, desc.dtype, (1,)) for name, desc in descs.items()}, (lead.size,)
    descs = native_descs(problem, direction)
    return descs, {name: operand(name, desc) for name, desc in descs.items()}, lead.shape


@implements(Eltwise, "chain", 50)
def eltwise(problem: Eltwise, direction: Direction) -> Plan:
    descs, named, shape = _elementwise(problem, direction)
    if direction.is_forward:
        chain = Chain.of(named["src"]).eltwise(problem.algorithm, problem.alpha, problem.beta)
        return plan(descs, store(chain, shape, named["dst"]))
    chain = Chain.of(named["diff_dst"]).then("gradient", named["src"], problem.alpha, problem.beta, problem.algorithm)
    return plan(descs, store(chain, shape, named["diff_src"]))


@implements(Sum, "chain", 50)
def scaled_sum(problem: Sum, direction: Direction) -> Plan:
    descs, named, shape = _elementwise(problem, direction)
    scales = problem.scales or ()
    steps: list[Step] = []
    if not direction.is_forward:
        for i, scale in enumerate(scales):
            if f"diff_src{i}" in named:
                steps += store(Chain.of(named["diff_dst"]).scaled(scale), shape, named[f"diff_src{i}"])
        return plan(descs, steps)
    chain = Chain.of(named["src0"]).scaled(scales[0])
    so_far = named["dst"]._replace(name="so far", dtype=DataType.f32)
    for i, scale in enumerate(scales[1:], 1):
        if i % _SOURCES_AT_ONCE == 0:
            steps += store(chain, shape, so_far)
            chain = Chain.of(so_far)
        chain = chain.plus(named[f"src{i}"], scale)
    if steps:
        require(problem.dtype != DataType.s32, f"a sum of more than {_SOURCES_AT_ONCE} sources is not exact in s32")
        steps.insert(0, scratch(so_far.name, 4 * descs["dst"].size))
    return plan(descs, steps + store(chain, shape, named["dst"]))


@implements(Broadcast, "chain", 50)
def broadcast(problem: Broadcast, direction: Direction) -> Plan:
    descs, shape = native_descs(problem, direction), problem._dst.shape
    named = {name: operand(name, desc, len(shape)) for name, desc in descs.items()}
    if direction.is_forward:
        chain = Chain.of(named["src0"]).then(problem.algorithm, named["src1"], 1.0)
        return plan(descs, store(chain, shape, named["dst"]))
    steps: list[Step] = []
    for own, other in ((0, "src1"), (1, "src0")):
        chain = Chain.of(named["diff_dst"])
        steps += sums(chain.times(named[other]) if other in named else chain, shape, named[f"diff_src{own}"])
    return plan(descs, steps)


@implements(ScaleShift, "chain", 50)
def scale_shift(problem: ScaleShift, direction: Direction) -> Plan:
    descs, shape = native_descs(problem, direction), problem.src.shape
    named = channel_operands(descs)
    if direction.is_forward:
        return plan(
            descs, store(Chain.of(named["src"]).times(named["scale"]).plus(named["shift"]), shape, named["dst"])
        )
    gradient = Chain.of(named["diff_dst"])
    steps = sums(gradient, shape, named["diff_shift"]) + sums(gradient.times(named["src"]), shape, named["diff_scale"])
    return plan(descs, steps + store(gradient.times(named["scale"]), shape, named["diff_src"]))


@implements(PRelu, "chain", 50)
def prelu(problem: PRelu, direction: Direction) -> Plan:
    descs, shape = native_descs(problem, direction), problem.src.shape
    named = channel_operands(descs)
    source = Chain.of(named["src"])
    if direction.is_forward:
        return plan(descs, store(source.then("prelu", named["slope"]), shape, named["dst"]))
    slopes = sums(source.eltwise("clamp", -inf, 0.0).times(named["diff_dst"]), shape, named["diff_slope"])
    data = store(source.then("prelu_slope", named["slope"]).times(named["diff_dst"]), shape, named["diff_src"])
    return plan(descs, slopes + data)
