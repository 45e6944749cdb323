"""Softmax: a team of threads for each line along the axis."""

from __future__ import annotations

from adapter.core.problem import Direction
from adapter.core.protocols import Plan
from adapter.engines.cuda.formats import around, dense
from adapter.engines.cuda.launch import Launch, implements, plan
from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import MAX_HELD, blocks_for, ceil_div, divisor, lanes_for, team, width_of
from adapter.primitives.softmax import Softmax


@implements(Softmax, "lines", 50)
def softmax(problem: Softmax, direction: Direction) -> Plan:
    desc = dense(problem.src)
    names = ("src", None, "dst") if direction.is_forward else ("dst", "diff_dst", "diff_src")
    (outer, inner), size = around(desc, problem.axis), desc.shape[problem.axis]
    lanes = lanes_for([desc.dtype], size) if inner == 1 else min(lanes_for([desc.dtype], inner), 4)
    lines = 1 if inner == 1 else lanes
    packs, inner = size * lines // lanes, inner // lines
    most = min(MAX_HELD // lanes, 16)
    threads = team(packs, inner, lanes * width_of(desc.dtype), most)
    turns = ceil_div(packs, threads.size * most // 4) * most // 4  # in quarters, so that few forms are compiled
    form = {"type": constant(desc.dtype), "lanes": lanes, "lines": lines, "team": threads}
    form |= {"turns": min(turns, most), "is_held": turns <= most}
    fields = {"count": outer * inner, "size": packs, "inner": divisor(inner)}
    kernel = "softmax.forward" if direction.is_forward else "softmax.backward"
    launch = Launch(kernel, blocks_for(outer * inner * threads.size), names, form, fields)
    return plan({name: desc for name in names if name}, [launch])
