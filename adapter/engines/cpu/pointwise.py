"""The primitives that are one chain over a tensor: eltwise, scale-shift, PReLU, sum and binarization."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf

import numpy as np

from adapter.core.arrays import host_array, view_array
from adapter.core.problem import FORWARD, Descs, Direction, Problem
from adapter.core.protocols import Plan, require
from adapter.core.tensor import Tensor
from adapter.engines.cpu import pieces
from adapter.engines.cpu.chain import Chain, native, native_descs
from adapter.engines.cpu.library import Isa, Run, implements, in_turn
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.binary import Binarization
from adapter.primitives.depthwise import PRelu, ScaleShift
from adapter.primitives.eltwise import Eltwise
from adapter.primitives.sum import Sum


def elementwise_descs(problem: Problem, direction: Direction) -> tuple[Descs, bool]:
    """For a chain that tells no channel from another: the arguments, and whether they can all be one flat run."""
    inputs, outputs = problem.arguments(direction)
    descs, lead = inputs | outputs, next(iter(outputs.values()))
    is_image = 2 <= lead.ndim <= 5 and lead.size > 0
    if is_image and lead.format == "any":
        lead = native(lead)
    formats = {desc.format for desc in descs.values()} - {"any"}
    if is_image and (lead.padded_shape != lead.shape or len(formats) > 1):
        return {
            name: native(desc.replace(format=lead.format) if desc.format == "any" else desc)
            for name, desc in descs.items()
        }, False
    is_dense = lead.format != "any" and lead.padded_shape == lead.shape and not lead._sums_axes
    return {
        name: MemoryDesc(desc.shape, desc.dtype, lead.format if is_dense else None) for name, desc in descs.items()
    }, True


@implements(Eltwise, "chain", 50)
def eltwise(problem: Eltwise, direction: Direction, isa: Isa) -> Plan:
    descs, flat = elementwise_descs(problem, direction)
    chain, alpha, beta = Chain(descs), problem.alpha or 0.0, problem.beta or 0.0
    if not direction.is_forward:
        chain.add("eltwise_gradient", alpha, beta, operand="src", algorithm=problem.algorithm)
        return Plan(descs, pieces.store(isa, chain, "diff_dst", "diff_src", flat))
    chain = (
        chain.eltwise(problem.algorithm, alpha, beta)
        if problem.src.dtype.is_float
        else chain.add("integer_relu", alpha)
    )
    return Plan(descs, pieces.store(isa, chain, "src", "dst", flat))


@implements(Sum, "chain", 50)
def scaled_sum(problem: Sum, direction: Direction, isa: Isa) -> Plan:
    exact = problem.dtype != DataType.s32 or all(desc.dtype is not DataType.s32 for desc in problem.srcs)
    require(exact, "it sums in f32, which does not hold every s32")
    descs, flat = elementwise_descs(problem, direction)
    scales = problem.scales or ()
    if not direction.is_forward:
        chains = {
            f"diff_src{i}": Chain(descs).scale("diff_dst", scale)
            for i, scale in enumerate(scales)
            if f"diff_src{i}" in descs
        }
        return Plan(
            descs, in_turn([pieces.store(isa, chain, "diff_dst", name, flat) for name, chain in chains.items()])
        )
    chain = Chain(descs)
    if scales[0] != 1 or len(scales) == 1 or descs["src0"].dtype.is_integer:
        chain.scale("src0", scales[0])
    for i, scale in enumerate(scales[1:], 1):
        chain.add("add", 0.0, scale, operand=f"src{i}")
    return Plan(descs, pieces.store(isa, chain, "src0", "dst", flat))


def _sums(isa: Isa, chain: Chain, source: str, other: str, into: Sequence[str | None]) -> Run:
    """Of chain(source), and of that times `other`. A parameter that all channels share takes all their sums."""
    descs, rows = chain.descs, {name: row for row, name in enumerate(into) if name}
    descs |= {name: MemoryDesc(descs[name].shape, DataType.f32) for name in rows}
    channels = descs[source].shape[1]
    if all(descs[name].size == channels for name in rows):
        return pieces.sums(isa, chain, source, into, times=(other, 0.0))
    add_up = pieces.sums(isa, chain, source, times=(other, 0.0))

    @np.errstate(all="ignore")
    def run(tensors: Mapping[str, Tensor]) -> None:
        sums = np.empty((2, channels))
        add_up({**tensors, "sums": view_array(sums.view(np.uint8))})
        for name, row in rows.items():
            host_array(tensors[name]).reshape(-1)[:] = sums[row] if descs[name].size > 1 else sums[row].sum()

    return run


@implements(ScaleShift, "chain", 50)
def scale_shift(problem: ScaleShift, direction: Direction, isa: Isa) -> Plan:
    descs = native_descs(problem, direction)
    if direction.is_forward:
        return Plan(descs, pieces.store(isa, Chain(descs).add("affine", 0.0, "scale", "shift"), "src", "dst"))
    add_up = _sums(isa, Chain(descs), "diff_dst", "src", ["diff_shift", "diff_scale"])
    data = pieces.store(isa, Chain(descs).scale("diff_dst", "scale"), "diff_dst", "diff_src")
    return Plan(descs, in_turn([add_up, data]))


@implements(PRelu, "chain", 50)
def prelu(problem: PRelu, direction: Direction, isa: Isa) -> Plan:
    descs = native_descs(problem, direction)
    if direction.is_forward:
        return Plan(descs, pieces.store(isa, Chain(descs).add("prelu", "slope"), "src", "dst"))
    add_up = _sums(isa, Chain(descs).eltwise("clamp", -inf, 0.0), "src", "diff_dst", [None, "diff_slope"])
    data = pieces.store(isa, Chain(descs).add("prelu_gradient", "slope", operand="src"), "diff_dst", "diff_src")
    return Plan(descs, in_turn([add_up, data]))


@implements(Binarization, "chain", 50, FORWARD)
def binarize(problem: Binarization, direction: Direction, isa: Isa) -> Plan:
    descs = native_descs(problem, direction)
    chain = Chain(descs) if problem.src.dtype.is_float else Chain(descs).scale("src", 1.0)
    return Plan(descs, pieces.store(isa, chain.add("threshold", "thresholds"), "src", "dst"))
