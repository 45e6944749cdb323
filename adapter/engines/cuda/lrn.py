"""Local response normalisation: short windows across channels in registers, then any window."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cuda.formats import around, native, native_descs
from adapter.engines.cuda.launch import Launch, Step, implements, plan, scratch
from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.strips import strip
from adapter.engines.cuda.threads import blocks_for, ceil_div, divisor, lanes_for
from adapter.layout import MemoryDesc
from adapter.primitives.lrn import LRN

_LONGEST_WINDOW = 11


def _launch(problem: LRN, name: str, extents: list[int], arguments: Sequence[str | None], **form: Any) -> Launch:
    """`extents` are those of the window's axes, in the units that a thread takes."""
    src, axes = native(problem.src), problem._axes
    outer, inner = around(src, axes[0])[0], around(src, axes[-1])[1]
    before, after = zip(*[(0, 0)] * (3 - len(axes)), *map(problem._reach, axes), strict=True)
    packs = inner // form.get("pixels", 1)
    count = outer * prod(extents) * packs
    form["type"] = constant(src.dtype)
    form["has_positive_base"] = problem.k > 0 and problem.alpha >= 0 and problem.beta != 0
    fields: dict[str, Any] = {"alpha": problem._scaled_alpha, "beta": problem.beta, "k": problem.k, "count": count}
    fields |= {"channels": src.shape[1], "inner": inner, "packs": divisor(packs), "before": before, "after": after}
    fields["extents"] = [divisor(size) for size in (1, 1, *extents)[-3:]]
    return Launch(f"lrn.{name}", blocks_for(count), arguments, form, fields)


def _strip_of_results(src: MemoryDesc, reach: int, is_forward: bool) -> tuple[int, int, int]:
    """Its pixels, its channels and the lanes of its packs."""
    inner = around(src, 1)[1]
    if inner == 1:  # one pack, so that a warp's stores are adjacent
        lanes = lanes_for([src.dtype], src.shape[1])
        return 1, max(lanes, 4), lanes
    pixels = lanes_for([src.dtype], inner, 4 if is_forward else 2)
    return pixels, 8 if pixels == 4 or (reach > 4 and not is_forward) else 16, pixels


@implements(LRN, "across", 60)
def across(problem: LRN, direction: Direction) -> Plan:
    require(not problem.within_channel, "the window is spatial")
    src, (before, after) = native(problem.src), problem._reach(1)
    require(before + after < _LONGEST_WINDOW, f"the window is longer than {_LONGEST_WINDOW} channels")
    pixels, count, lanes = _strip_of_results(src, before + after, direction.is_forward)
    lead, windows = (0, count) if direction.is_forward else (after, count + before + after)
    form = {
        "is_innermost": around(src, 1)[1] == 1,
        "pixels": pixels,
        "before": before,
        "after": after,
        "source": strip(src.dtype, lanes, pixels, windows + before + after, -lead - before),
        "gradient": strip(src.dtype, lanes, pixels, windows, -lead),
        "target": strip(src.dtype, lanes, pixels, count),
    }
    name = "across_forward" if direction.is_forward else "across_backward"
    arguments = ("src", None, "dst") if direction.is_forward else ("src", "diff_dst", "diff_src")
    launch = _launch(problem, name, [ceil_div(src.shape[1], count)], arguments, **form)
    return plan(native_descs(problem, direction), [launch])


@implements(LRN, "general", 50)
def general(problem: LRN, direction: Direction) -> Plan:
    descs, extents = native_descs(problem, direction), [problem.src.shape[axis] for axis in problem._axes]
    if direction.is_forward:
        return plan(descs, [_launch(problem, "general_forward", extents, ["src", None, "dst"])])
    steps: list[Step] = [scratch("shares", 4 * problem.src.size)]
    for half in ("shares", "backward"):
        steps.append(_launch(problem, f"general_{half}", extents, ["src", "diff_dst", "diff_src", "shares"]))
    return plan(descs, steps)
