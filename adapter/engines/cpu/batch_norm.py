"""Batch normalisation: sums by channel, a little arithmetic on those in f64, and one chain."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from adapter.core.arrays import host_array, view_array
from adapter.core.problem import FORWARD, Descs, Direction
from adapter.core.protocols import Plan
from adapter.core.tensor import Tensor
from adapter.engines.cpu import pieces
from adapter.engines.cpu.chain import Chain, Parameter, native_descs
from adapter.engines.cpu.library import Isa, Kernel, Run, implements
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.batch_norm import BatchNorm


def _descs(problem: BatchNorm, direction: Direction) -> tuple[Descs, int]:
    """The arguments, and the number of values in each channel."""
    descs = native_descs(problem, direction)
    vectors = {name: MemoryDesc(desc.shape, DataType.f32) for name, desc in descs.items() if desc.ndim == 1}
    return descs | vectors, max(problem.src.size // problem.src.shape[1], 1)


def _read(tensors: Mapping[str, Tensor], name: str, default: float = 0.0) -> Any:
    return host_array(tensors[name]).astype(float) if name in tensors else default


def _with(tensors: Mapping[str, Tensor], **vectors: np.ndarray) -> dict[str, Tensor]:
    return {**tensors, **{name: view_array(values.astype(np.float32)) for name, values in vectors.items()}}


@implements(BatchNorm, "chain", 50, FORWARD)
def forward(problem: BatchNorm, direction: Direction, isa: Isa) -> Plan:
    descs, count = _descs(problem, direction)
    offset: Parameter = "offset" if not problem.use_global_stats else "shift" if "shift" in descs else 0.0
    chain = Chain(descs).add("affine", "mean", "factor", offset)
    normalise = pieces.store(isa, chain.eltwise("relu") if problem.fuse_bn_relu else chain, "src", "dst")
    if problem.use_global_stats:
        return Plan(descs, _with_factors(problem, isa, normalise))
    add_up = pieces.sums(isa, Chain(descs), "src", deviations=True)

    @np.errstate(all="ignore")
    def run(tensors: Mapping[str, Tensor]) -> None:
        mean, variance = add_up(tensors) / count
        host_array(tensors["mean"])[:], host_array(tensors["variance"])[:] = mean, variance
        lost = mean - mean.astype(np.float32)  # matters where the mean is far larger than the deviation
        factor = _read(tensors, "scale", 1.0) / np.sqrt(variance + problem.epsilon)
        normalise(_with(tensors, factor=factor, offset=_read(tensors, "shift") - lost * factor))

    return Plan(descs, run)


def _with_factors(problem: BatchNorm, isa: Isa, normalise: Run) -> Run:
    """From given statistics. NumPy would take as long over them as a small layer does."""
    channels = problem.src.shape[1]
    kernel = Kernel("batch_norm_factors", isa, 0).fill(channels=channels, epsilon=problem.epsilon)
    find = kernel.on("variance", "scale" if problem.use_scale_shift else None, "factor")

    def run(tensors: Mapping[str, Tensor]) -> None:
        tensors = {**tensors, "factor": view_array(np.empty(channels, np.float32))}
        find(tensors)
        normalise(tensors)

    return run


@implements(BatchNorm, "chain", 50, [Direction.backward])
def backward(problem: BatchNorm, direction: Direction, isa: Isa) -> Plan:
    descs, count = _descs(problem, direction)

    def gradient() -> Chain:
        return Chain(descs).add("eltwise_gradient", 0.0, operand="dst") if problem.fuse_bn_relu else Chain(descs)

    add_up = pieces.sums(isa, gradient(), "diff_dst", times=("src", "mean"))
    chain = gradient().add("affine", 0.0 if problem.use_global_stats else "centre", "factor", -0.0)
    if not problem.use_global_stats:
        chain.add("add", "mean", "slope", operand="src")
    store = pieces.store(isa, chain, "diff_dst", "diff_src")

    @np.errstate(all="ignore")
    def run(tensors: Mapping[str, Tensor]) -> None:
        total, products = add_up(tensors)
        spread = _read(tensors, "variance") + problem.epsilon
        factor = _read(tensors, "scale", 1.0) / np.sqrt(spread)
        store(_with(tensors, centre=total / count, factor=factor, slope=-factor * products / (count * spread)))
        if problem.use_scale_shift:
            host_array(tensors["diff_scale"])[:], host_array(tensors["diff_shift"])[:] = (
                products / np.sqrt(spread),
                total,
            )

    return Plan(descs, run)
