"""Broadcast add and multiply. Where it can, the smaller source becomes a chain's parameter, of some view's channels."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import groupby
from math import prod
from typing import NamedTuple

import numpy as np

from adapter.core.arrays import host_array, view_array
from adapter.core.memory import allocate
from adapter.core.primitive import copy_into, primitive
from adapter.core.problem import FORWARD, Descs, Direction
from adapter.core.protocols import Plan
from adapter.core.tensor import Tensor
from adapter.engines.cpu import pieces
from adapter.engines.cpu.chain import Chain, native
from adapter.engines.cpu.library import Isa, Run, implements, in_turn
from adapter.layout import DataType, MemoryDesc
from adapter.layout.tag import spell
from adapter.primitives.broadcast import Broadcast


class _Span(NamedTuple):
    """Axes that are adjacent in memory, along all of which a source varies, or along none."""

    size: int
    varies: bool


def _spans(dst: MemoryDesc, aligned: tuple[int, ...]) -> list[_Span]:
    axes = (axis for axis in dst.format._order if dst.shape[axis] != 1)
    alike = groupby(axes, lambda axis: aligned[axis] != 1)
    return [_Span(prod(dst.shape[axis] for axis in span), varies) for varies, span in alike]


def _ordered_as(dst: MemoryDesc, shape: tuple[int, ...], dtype: DataType = DataType.f32) -> MemoryDesc:
    """Spelt as plain where that is the same memory, so that the usual argument needs no bridge."""
    missing, plain = dst.ndim - len(shape), MemoryDesc(shape, dtype)
    order = tuple(axis - missing for axis in dst.format._order if axis >= missing)
    ordered = plain.replace(format=spell(plain.format, order))
    return plain if shape != dst.shape and ordered._memory == plain._memory else ordered


def _dense(problem: Broadcast) -> MemoryDesc:
    dst = problem._dst
    return native(dst) if 2 <= dst.ndim <= 5 and dst.size else MemoryDesc(dst.shape, dst.dtype)


def _image_by_channel(dst: MemoryDesc, aligned: tuple[int, ...]) -> tuple[MemoryDesc, int] | None:
    """dst, seen so that the source is one value for each channel; and how far on it is for each image."""
    if dst.format.is_blocked:
        is_by_channel = aligned[1] == dst.shape[1] and prod(aligned[2:]) == 1
        return (dst, dst.shape[1] * (aligned[0] > 1)) if is_by_channel else None
    match _spans(dst, aligned):
        case [(rows, False), (channels, True)]:
            return MemoryDesc((rows, channels), dst.dtype), 0
        case [(channels, True), (pixels, False)]:
            return MemoryDesc((1, channels, pixels), dst.dtype), 0
        case [(images, False), (channels, True), (pixels, False)]:
            return MemoryDesc((images, channels, pixels), dst.dtype), 0
        case [(images, True), (pixels, False), (channels, True)]:
            return MemoryDesc((images, channels, pixels), dst.dtype, "nwc"), channels
    return None


@implements(Broadcast, "chain", 50, FORWARD)
def forward(problem: Broadcast, direction: Direction, isa: Isa) -> Plan:
    dst, declared = _dense(problem), problem.arguments(direction)[0]
    main, other = sorted(declared, key=lambda name: declared[name].shape != dst.shape)
    by_channel = _image_by_channel(dst, problem._aligned(declared[other])) if dst.size else None
    is_parameter = bool(by_channel) or declared[other].size == 1
    whole = {name: dst.replace(dtype=declared[name].dtype) for name in (main, other)[: 2 - is_parameter]}
    seen, image_step = by_channel or (dst, 0)
    descs = {"dst": dst, other: _ordered_as(dst, declared[other].shape)} | whole
    chain = Chain(descs | {name: seen.replace(dtype=descs[name].dtype) for name in ("dst", *whole)})
    if is_parameter:
        factors = (0.0, 1.0, other) if problem.algorithm == "add" else (0.0, other, -0.0)
        chain.add("affine", *factors, image_step=image_step)
    else:
        chain.add(problem.algorithm, 0.0, 1.0, operand=other)
    combine = pieces.store(isa, chain, main, "dst", flat=not by_channel and dst.padded_shape == dst.shape)
    spread = [name for name in whole if declared[name].shape != dst.shape]

    def run(tensors: Mapping[str, Tensor]) -> None:
        full = {name: allocate(whole[name], "cpu") for name in spread}
        for name in spread:
            copy_into(full[name], view_array(np.broadcast_to(host_array(tensors[name]), dst.shape)))
        combine({**tensors, **full})

    plain = {name: MemoryDesc(declared[name].shape, declared[name].dtype) for name in spread}
    return Plan(descs | plain, run if spread else combine)


def _sums(isa: Isa, spans: list[_Span], dtypes: dict[str, DataType]) -> list[tuple[Run, MemoryDesc]]:
    """Over one repeated span after another, the longest first. The first takes `values`, times `factor` if any.

    Each comes with the vector of `totals` that it writes.
    """
    steps = []
    while repeated := [span for span in spans if not span.varies]:
        at = spans.index(max(repeated))
        outer, inner = (prod(span.size for span in side) for side in (spans[:at], spans[at + 1 :]))
        shape, tag = ((outer, inner, spans[at].size), "nwc") if inner > 1 else ((1, outer, spans[at].size), "ncw")
        chain = Chain({name: MemoryDesc(shape, dtype, tag) for name, dtype in dtypes.items()})
        chain = chain.add("multiply", operand="factor") if "factor" in dtypes else chain
        add_up = pieces.sums(isa, chain, "values", ["totals"], per_image=True)
        steps.append((add_up, MemoryDesc((outer * inner,), DataType.f32)))
        spans, dtypes = spans[:at] + spans[at + 1 :], {"values": DataType.f32}
    return steps


def _gradient(problem: Broadcast, which: int, isa: Isa, descs: Descs) -> Run:
    """diff_dst, times the other source, summed over the axes along which this one repeats."""
    dst, source, target = descs["diff_dst"], problem.srcs[which], f"diff_src{which}"
    if not dst.size:
        return lambda tensors: copy_into(tensors[target], view_array(np.zeros(source.shape, np.float32)))
    other = f"src{1 - which}"
    is_whole, is_fused = (
        source.shape == dst.shape,
        source.size < dst.size and other in descs and descs[other].size == dst.size,
    )
    times, dtypes = None, {"values": dst.dtype}
    if is_fused:
        dtypes["factor"] = descs[other].dtype
    elif other in descs:
        dtypes["values"] = source.dtype if is_whole else DataType.f32
        times = primitive(Broadcast([dst, descs[other]], "multiply", dtypes["values"]), engine="cpu")
    steps = _sums(isa, _spans(dst, problem._aligned(source)), dtypes)

    def run(tensors: Mapping[str, Tensor]) -> None:
        values = tensors["diff_dst"]
        if times:
            values = times(src0=values, src1=tensors[other], dst=tensors[target] if is_whole else None)["dst"]
        for add_up, desc in steps:
            totals = allocate(desc, "cpu")
            add_up({"values": values, "factor": tensors.get(other, values), "totals": totals})
            values = totals
        if not (times and is_whole):
            copy_into(tensors[target], values._as(_ordered_as(dst, source.shape, values.dtype)))

    return run


@implements(Broadcast, "chain", 50, [Direction.backward])
def backward(problem: Broadcast, direction: Direction, isa: Isa) -> Plan:
    inputs, outputs = problem.arguments(direction)
    dst = _dense(problem)
    dst = native(dst.replace(format="any")) if dst.format.is_blocked else dst
    chosen = inputs | {name: desc for name, desc in outputs.items() if desc.format == "any"}
    descs = {name: _ordered_as(dst, desc.shape, desc.dtype) for name, desc in chosen.items()}
    return Plan(descs, in_turn([_gradient(problem, which, isa, descs) for which in (0, 1)]))
