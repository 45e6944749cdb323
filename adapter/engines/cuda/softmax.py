"""Softmax: a team of threads for each line along the axis."""

from __future__ import annotations

from adapter.core.problem import Direction
from adapter.core.protocols import Plan
from adapter.engines.cuda.formats import around, dense
from adapter.engines.cuda.launch import Launch, blocks_for, divisor, implements, plan, team
from adapter.engines.cuda.sources import constant
from adapter.layout import DataType
from adapter.primitives.softmax import Softmax


@implements(Softmax, "lines", 50)
def softmax(problem: Softmax, direction: Direction) -> Plan:
    desc = dense(problem.src)
    names = ("src", None, "dst") if direction.is_forward else ("dst", "diff_dst", "diff_src")
    (outer, inner), size = around(desc, problem.axis), desc.shape[problem.axis]
    threads = team(size, inner)
    launch = Launch(
        "softmax.forward" if direction.is_forward else "softmax.backward",
        "f32" if desc.dtype is DataType.f32 else "mixed",
        blocks_for(outer * inner * threads[0]),
        names,
        "softmax",
        type=constant(desc.dtype),
        count=outer * inner,
        size=size,
        inner=divisor(inner),
        team=threads,
    )
    return plan({name: desc for name in names if name}, [launch])
