"""Concat and shuffle, which are reorders."""

from __future__ import annotations

from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cuda.formats import around, dense, native
from adapter.engines.cuda.launch import implements, plan
from adapter.engines.cuda.reorder import copies, zero_padding
from adapter.layout import MemoryDesc
from adapter.layout.loops import plan_loops
from adapter.primitives.concat import Concat
from adapter.primitives.shuffle import Shuffle


@implements(Concat, "tiled", 50)
def concat(problem: Concat, direction: Direction) -> Plan:
    inputs, outputs = problem.arguments(direction)
    require(not any(desc._packing for desc in inputs.values()), "a source is packed")
    descs = {
        name: native(desc) if desc.format in ("any", "strided") or desc._sums_axes else desc
        for name, desc in (inputs | outputs).items()
    }
    steps = [step for name in outputs for step in zero_padding(name, descs[name])]
    for src, dst, nests in problem._copies(direction, descs):
        steps += copies(nests, src, descs[src].dtype, dst, descs[dst].dtype)
    return plan(descs, steps)


@implements(Shuffle, "tiled", 50)
def shuffle(problem: Shuffle, direction: Direction) -> Plan:
    desc, (src, dst) = dense(problem.src), ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
    (outer, inner), sides = around(desc, problem.axis), (problem.groups, desc.shape[problem.axis] // problem.groups)
    shape = (outer, *(sides if direction.is_forward else sides[::-1]), inner)
    nests = plan_loops(MemoryDesc(shape, desc.dtype, "abcd"), MemoryDesc(shape, desc.dtype, "acbd"))
    return plan({src: desc, dst: desc}, copies(nests, src, desc.dtype, dst, desc.dtype))
