"""Broadcast add and multiply. An operand that varies only by channel, or by image and channel, is a parameter."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

import numpy as np

from adapter.core.arrays import host_array, view_array
from adapter.core.memory import allocate
from adapter.core.primitive import copy_into, primitive
from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Plan
from adapter.core.tensor import Tensor
from adapter.engines.cpu import pieces
from adapter.engines.cpu.chain import Chain, native
from adapter.engines.cpu.library import Isa, Run, implements, in_turn
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.broadcast import Broadcast


@implements(Broadcast, "chain", 50, FORWARD)
def forward(problem: Broadcast, direction: Direction, isa: Isa) -> Plan:
    shape, declared = problem._dst.shape, problem.arguments(direction)[0]
    is_image = 2 <= len(shape) <= 5 and problem._dst.size > 0
    dst = native(problem._dst) if is_image else MemoryDesc(shape, problem._dst.dtype)
    main, other = sorted(declared, key=lambda name: declared[name].shape != shape)
    aligned = problem._aligned(declared[other])
    by_channel = is_image and aligned[1] == shape[1] and prod(aligned[2:]) == 1 and (len(shape) > 2 or aligned[0] == 1)
    is_parameter = by_channel or declared[other].size == 1
    descs = {"dst": dst, other: MemoryDesc(declared[other].shape, DataType.f32)}
    whole = {name: dst.replace(dtype=declared[name].dtype) for name in (main, other)[: 2 - is_parameter]}
    spread = [name for name in whole if declared[name].shape != shape]
    chain = Chain(descs | whole)
    if is_parameter:
        factors = (0.0, 1.0, other) if problem.algorithm == "add" else (0.0, other, -0.0)
        chain.add("affine", *factors, image_step=shape[1] * (aligned[0] > 1) if by_channel else 0)
    else:
        chain.add(problem.algorithm, 0.0, 1.0, operand=other)
    combine = pieces.store(isa, chain, main, "dst", flat=not is_image or (not by_channel and dst.padded_shape == shape))

    def run(tensors: Mapping[str, Tensor]) -> None:
        full = {name: allocate(whole[name], "cpu") for name in spread}
        for name in spread:
            copy_into(full[name], view_array(np.broadcast_to(host_array(tensors[name]), shape)))
        combine({**tensors, **full})

    plain = {name: MemoryDesc(declared[name].shape, declared[name].dtype) for name in spread}
    return Plan(chain.descs | plain, run if spread else combine)


def _gradient(problem: Broadcast, which: int, isa: Isa) -> Run:
    """diff_dst, times the other source, summed over one broadcast axis after another."""
    shape, source, other = problem._dst.shape, problem.srcs[which], problem.srcs[1 - which]
    factors = [MemoryDesc(each.shape, DataType.f32) for each in (problem._dst, other)]
    times = primitive(Broadcast(factors, "multiply"), engine="cpu") if problem.algorithm == "multiply" else None
    aligned, steps = problem._aligned(source), []
    for axis in (axis for axis, size in enumerate(shape) if size != aligned[axis] and source.size):
        outer, inner = prod(aligned[:axis]), prod(shape[axis + 1 :])
        seen = (outer, inner, shape[axis]) if inner > 1 else (1, outer, shape[axis])
        desc = MemoryDesc(seen, DataType.f32, "nwc" if inner > 1 else "ncw")
        steps.append(pieces.sums(isa, Chain({"values": desc}), "values", per_image=True))

    def run(tensors: Mapping[str, Tensor]) -> None:
        values = tensors["diff_dst"]
        if times:
            values = times(src0=values, src1=tensors[f"src{1 - which}"])["dst"]
        for add_up in steps if values.desc.size else ():
            values = view_array(add_up({"values": values})[0].astype(np.float32))
        if not values.desc.size:
            values = view_array(np.zeros(source.shape, np.float32))
        copy_into(tensors[f"diff_src{which}"], values._as(MemoryDesc(source.shape, DataType.f32)))

    return run


@implements(Broadcast, "chain", 50, [Direction.backward])
def backward(problem: Broadcast, direction: Direction, isa: Isa) -> Plan:
    inputs, outputs = problem.arguments(direction)
    descs = {name: MemoryDesc(desc.shape, DataType.f32) for name, desc in inputs.items()}
    descs |= {name: MemoryDesc(desc.shape, desc.dtype) for name, desc in outputs.items() if desc.format == "any"}
    return Plan(descs, in_turn([_gradient(problem, which, isa) for which in (0, 1)]))
