"""Batch normalisation: sums by channel, a little arithmetic on those in f64, and one chain."""

from __future__ import annotations

from adapter.core.problem import FORWARD, Descs, Direction
from adapter.core.protocols import Plan
from adapter.engines.cpu import pieces
from adapter.engines.cpu.chain import Chain, Parameter, native_descs
from adapter.engines.cpu.library import Isa, Kernel, Run, constant, implements, with_scratch
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.batch_norm import BatchNorm


def _descs(problem: BatchNorm, direction: Direction) -> Descs:
    descs = native_descs(problem, direction)
    return descs | {name: MemoryDesc(desc.shape, DataType.f32) for name, desc in descs.items() if desc.ndim == 1}


def _factors(problem: BatchNorm, isa: Isa, use: str, *arguments: str | None) -> Run:
    """See `factors_use` in adapter.h."""
    channels = problem.src.shape[1]
    kernel = Kernel("batch_norm_factors", isa, 0)
    kernel.fill(
        use=constant(use), channels=channels, count=max(problem.src.size // channels, 1), epsilon=problem.epsilon
    )
    return kernel.on("variance", "scale" if problem.use_scale_shift else None, "factor", *arguments)


@implements(BatchNorm, "chain", 50, FORWARD)
def forward(problem: BatchNorm, direction: Direction, isa: Isa) -> Plan:
    descs, vector = _descs(problem, direction), 4 * problem.src.shape[1]
    shift = "shift" if problem.use_scale_shift else None
    offset: Parameter = (shift or 0.0) if problem.use_global_stats else "offset"
    chain = Chain(descs).add("affine", "mean", "factor", offset)
    normalise = pieces.store(isa, chain.eltwise("relu") if problem.fuse_bn_relu else chain, "src", "dst")
    if problem.use_global_stats:
        return Plan(descs, with_scratch([_factors(problem, isa, "given_statistics"), normalise], factor=vector))
    add_up = pieces.sums(isa, Chain(descs), "src", deviations=True)
    steps = [add_up, _factors(problem, isa, "batch_statistics", "sums", shift, "mean", "offset"), normalise]
    return Plan(descs, with_scratch(steps, sums=4 * vector, factor=vector, offset=vector))


@implements(BatchNorm, "chain", 50, [Direction.backward])
def backward(problem: BatchNorm, direction: Direction, isa: Isa) -> Plan:
    descs, vector = _descs(problem, direction), 4 * problem.src.shape[1]

    def gradient() -> Chain:
        return Chain(descs).add("eltwise_gradient", 0.0, operand="dst") if problem.fuse_bn_relu else Chain(descs)

    chain = gradient().add("affine", 0.0 if problem.use_global_stats else "centre", "factor", -0.0)
    if not problem.use_global_stats:
        chain.add("add", "mean", "slope", operand="src")
    store = pieces.store(isa, chain, "diff_dst", "diff_src")
    if problem.use_global_stats and not problem.use_scale_shift:
        return Plan(descs, with_scratch([_factors(problem, isa, "given_statistics"), store], factor=vector))
    add_up = pieces.sums(isa, gradient(), "diff_dst", times=("src", "mean"))
    parameters = ("diff_scale", "diff_shift") if problem.use_scale_shift else (None, None)
    steps = [add_up, _factors(problem, isa, "norm_gradient", "sums", "centre", "slope", *parameters), store]
    return Plan(descs, with_scratch(steps, sums=4 * vector, factor=vector, centre=vector, slope=vector))
