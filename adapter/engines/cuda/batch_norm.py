"""Batch normalisation: sums by channel, and one chain. The statistics never leave the GPU."""

from __future__ import annotations

from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Plan
from adapter.engines.cuda.chain import Chain, Operand, by_channel
from adapter.engines.cuda.chain_launch import Second, store, sums
from adapter.engines.cuda.formats import native_descs, plain
from adapter.engines.cuda.launch import Step, implements, plan, scratch
from adapter.engines.cuda.pointwise import channel_operands
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.batch_norm import BatchNorm


def _vector(problem: BatchNorm, name: str, steps: list[Step]) -> Operand:
    desc = MemoryDesc(problem.src.shape[1:2], DataType.f32)
    steps.append(scratch(name, desc.nbytes))
    return by_channel(name, desc, problem.src.ndim)


def _count(problem: BatchNorm) -> int:
    """The values of one channel."""
    return max(problem.src.size // problem.src.shape[1], 1)


@implements(BatchNorm, "chain", 50, FORWARD)
def forward(problem: BatchNorm, direction: Direction) -> Plan:
    descs, shape = native_descs(problem, direction), problem.src.shape
    if not problem.use_global_stats:
        descs |= {name: plain(descs[name], DataType.f32) for name in ("mean", "variance")}
    named = channel_operands(descs)
    steps: list[Step] = []
    chain = Chain.of(named["src"]).plus(named["mean"], -1.0)
    if not problem.use_global_stats:
        lost = _vector(problem, "lost", steps)  # matters where the mean is far larger than the deviation
        chain = chain.plus(lost, -1.0)
        steps += sums(Chain.of(named["src"]), shape, named["mean"], _count(problem), Second("variance", lost=lost.name))
    chain = chain.then("normalise", named["variance"], problem.epsilon)
    if problem.use_scale_shift:
        chain = chain.times(named["scale"]).plus(named["shift"])
    return plan(descs, steps + store(chain.eltwise("relu") if problem.fuse_bn_relu else chain, shape, named["dst"]))


@implements(BatchNorm, "chain", 50, [Direction.backward])
def backward(problem: BatchNorm, direction: Direction) -> Plan:
    descs, shape = native_descs(problem, direction), problem.src.shape
    descs |= {name: plain(descs[name], DataType.f32) for name in descs.keys() & {"diff_scale", "diff_shift"}}
    named = channel_operands(descs)
    steps: list[Step] = []
    gradient = named["diff_dst"]
    if problem.fuse_bn_relu:  # exact in any type, and diff_src is not needed until the last step
        steps += store(Chain.of(gradient).then("gradient", named["dst"]), shape, named["diff_src"])
        gradient = named["diff_src"]
    normal = Chain.of(named["src"]).plus(named["mean"], -1.0).then("normalise", named["variance"], problem.epsilon)
    chain = Chain.of(gradient)
    if problem.use_scale_shift or not problem.use_global_stats:
        total, products = (named.get(name) or _vector(problem, name, steps) for name in ("diff_shift", "diff_scale"))
        steps += sums(chain, shape, total, second=Second(products.name, normal.times(gradient)))
        if not problem.use_global_stats:
            chain = normal.times(products).plus(total).scaled(-1 / _count(problem)).plus(gradient)
    chain = chain.then("normalise", named["variance"], problem.epsilon)
    return plan(
        descs, steps + store(chain.times(named["scale"]) if "scale" in named else chain, shape, named["diff_src"])
    )
