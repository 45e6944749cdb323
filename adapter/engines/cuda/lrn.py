"""Local response normalisation: short windows across channels in registers, then any window."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cuda.formats import around, native, native_descs
from adapter.engines.cuda.launch import Launch, Step, implements, plan, scratch
from adapter.engines.cuda.sources import Fields, constant
from adapter.engines.cuda.strips import strip, tile_height
from adapter.engines.cuda.threads import (
    blocks_for,
    ceil_div,
    divisor,
    even_part,
    fills_gpu,
    lanes_for,
    power_of_two,
    width_of,
)
from adapter.primitives.lrn import LRN

_LONGEST_WINDOW = 17  # that a kernel is compiled for


def _launch(
    problem: LRN, name: str, extents: Sequence[int], arguments: Sequence[str | None], form: Fields, **fields: object
) -> Launch:
    """`extents` count the threads along the window's three axes."""
    src, axes = native(problem.src), problem._axes
    outer, inner = around(src, axes[0])[0], around(src, axes[-1])[1]
    packs = inner // form["target"][1] if inner > 1 else 1
    count = outer * prod(extents) * packs
    form |= {"type": constant(src.dtype)}
    form["has_positive_base"] = problem.k > 0 and problem.alpha >= 0 and problem.beta != 0
    fields |= {"alpha": problem._scaled_alpha, "beta": problem.beta, "k": problem.k, "count": count}
    fields |= {"inner": inner, "packs": divisor(packs), "extents": list(map(divisor, extents))}
    return Launch(f"lrn.{name}", blocks_for(count), arguments, form, fields)


def _arguments(direction: Direction) -> tuple[str, tuple[str | None, ...]]:
    return ("forward", ("src", None, "dst")) if direction.is_forward else ("backward", ("src", "diff_dst", "diff_src"))


def _in_pixels(problem: LRN, direction: Direction) -> Launch:
    dtype, channels, (before, after) = problem.src.dtype, problem.src.shape[1], problem._reach(1)
    lanes = lanes_for([dtype], channels)
    least = 8 if before + after > 8 and not direction.is_forward else 4  # few, so that a warp's stores are adjacent
    count = max(lanes, least)
    lead, windows = (0, count) if direction.is_forward else (after, count + before + after)
    form = {
        "before": before,
        "after": after,
        "source": strip(dtype, lanes, 1, windows + before + after, -lead - before),
        "gradient": strip(dtype, lanes, 1, windows, -lead),
        "target": strip(dtype, lanes, 1, count),
    }
    way, arguments = _arguments(direction)
    return _launch(problem, f"pixels_{way}", (1, ceil_div(channels, count), 1), arguments, form, length=channels)


def _through_planes(problem: LRN, direction: Direction) -> Launch:
    src, (before, after) = native(problem.src), problem._reach(1)
    (outer, inner), channels = around(src, 1), src.shape[1]
    reach = before + after
    if direction.is_forward:
        pixels = lanes_for([src.dtype], inner, 4 if reach <= 8 else 2)
        count = run = min(32 // width_of(src.dtype), power_of_two(channels))
    else:  # short runs keep neighbouring threads' writes close in time, and long ones repeat fewer windows
        pixels = lanes_for([src.dtype], inner, 4 // width_of(src.dtype))
        count = 4 if pixels * reach > 16 else 8
        longest = max(8 * reach, 2 * count) if fills_gpu(outer * inner // pixels) else max(reach, count)
        run = ceil_div(even_part(channels, longest) + reach, count) * count - reach
    form = {"before": before, "after": after, "source": strip(src.dtype, pixels, pixels, reach)}
    form["target"] = strip(src.dtype, pixels, pixels, count)
    way, arguments = _arguments(direction)
    return _launch(problem, f"planes_{way}", (1, ceil_div(channels, run), 1), arguments, form, length=channels, run=run)


@implements(LRN, "across", 60)
def across(problem: LRN, direction: Direction) -> Plan:
    require(not problem.within_channel, "the window is spatial")
    require(sum(problem._reach(1)) < _LONGEST_WINDOW, f"the window is longer than {_LONGEST_WINDOW} channels")
    planner = _in_pixels if around(native(problem.src), 1)[1] == 1 else _through_planes
    return plan(native_descs(problem, direction), [planner(problem, direction)])


@implements(LRN, "general", 50)
def general(problem: LRN, direction: Direction) -> Plan:
    src, windows = problem.src, [(problem.src.shape[axis], *problem._reach(axis)) for axis in problem._axes]
    alone = (1, 0, 0)
    first, (length, before, after), last = [alone, *windows, alone] if len(windows) == 1 else [alone, *windows][-3:]
    is_short = before + after < _LONGEST_WINDOW and (last[0] > 1 or around(native(src), problem._axes[-1])[1] > 1)
    count = tile_height(length, 16, src.size // max(length, 1)) if is_short else 1
    compiled, looped = [(before, after), (0, 0)][:: 1 if is_short else -1]
    form: Fields = {"before": compiled[0], "after": compiled[1], "target": strip(src.dtype, 1, 1, count)}
    form["source"] = strip(src.dtype, 1, 1, count + sum(compiled))
    befores, afters = zip(first[1:], looped, last[1:], strict=True)

    def launch(name: str, *arguments: str | None) -> Launch:
        extents = first[0], ceil_div(length, count), last[0]
        return _launch(problem, name, extents, arguments, form, length=length, before=befores, after=afters)

    if direction.is_forward:
        return plan(native_descs(problem, direction), [launch("general_forward", "src", None, "dst")])
    steps: list[Step] = [scratch("shares", 4 * src.size)]
    steps += [launch(f"general_{half}", "src", "diff_dst", "diff_src", "shares") for half in ("shares", "backward")]
    return plan(native_descs(problem, direction), steps)
