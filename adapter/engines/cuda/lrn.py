"""Local response normalisation: short windows across channels in registers, then any window."""

from __future__ import annotations

from math import prod
from typing import Any

from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cuda.formats import around, native, native_descs
from adapter.engines.cuda.launch import Launch, Step, blocks_for, ceil_div, divisor, implements, plan, scratch
from adapter.engines.cuda.sources import constant
from adapter.primitives.lrn import LRN


def _launch(problem: LRN, direction: Direction, name: str, extents: list[int], shares: str | None = None) -> Launch:
    """`extents` are those of the window's axes, in the units that a thread takes."""
    src, axes = native(problem.src), problem._axes
    outer, inner = around(src, axes[0])[0], around(src, axes[-1])[1]
    before, after = zip(*[(0, 0)] * (3 - len(axes)), *map(problem._reach, axes), strict=True)
    count = outer * prod(extents) * inner
    fields: dict[str, Any] = {"alpha": problem._scaled_alpha, "beta": problem.beta, "k": problem.k}
    fields |= {"count": count, "channels": src.shape[1], "inner": divisor(inner), "before": before, "after": after}
    fields["extents"] = [divisor(size) for size in (1, 1, *extents)[-3:]]
    arguments = ["src", None, "dst"] if direction.is_forward else ["src", "diff_dst", "diff_src", shares]
    return Launch(f"lrn.{name}", src.dtype, blocks_for(count), arguments, "lrn", **fields)


@implements(LRN, "across", 60)
def across(problem: LRN, direction: Direction) -> Plan:
    require(not problem.within_channel, "the window is spatial")
    reach = constant("lrn_reach")
    require(max(problem._reach(1)) <= reach, f"the window is longer than {2 * reach + 1} channels")
    strips = ceil_div(problem.src.shape[1], constant("lrn_channels"))
    name = "across_forward" if direction.is_forward else "across_backward"
    return plan(native_descs(problem, direction), [_launch(problem, direction, name, [strips])])


@implements(LRN, "general", 50)
def general(problem: LRN, direction: Direction) -> Plan:
    descs, extents = native_descs(problem, direction), [problem.src.shape[axis] for axis in problem._axes]
    if direction.is_forward:
        return plan(descs, [_launch(problem, direction, "general_forward", extents)])
    steps: list[Step] = [scratch("shares", 4 * problem.src.size)]
    steps += [_launch(problem, direction, f"general_{half}", extents, "shares") for half in ("shares", "backward")]
    return plan(descs, steps)
