"""Pooling: a reduction for whole planes, tiles of pixels for small windows, and a loop for any other."""

from __future__ import annotations

from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.chain_launch import store, sums
from adapter.engines.cuda.launch import Launch, Step, implements, plan
from adapter.engines.cuda.pooling_bands import bands
from adapter.engines.cuda.pooling_pass import Pass
from adapter.engines.cuda.pooling_tiles import tiles
from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.strips import is_small, strip
from adapter.engines.cuda.threads import ceil_div, divisor, lanes_for, team, width_of
from adapter.primitives.pooling import Pooling


def _plane_means(work: Pass) -> list[Step]:
    shape, (source, target) = (work.outer, work.plane, work.inner), work.names
    planes, means = (work.plane * work.inner, work.inner, 1), (work.inner, 0, 1)
    if work.is_forward:
        return sums(Chain.of(Operand(source, work.dtype, planes)), shape, Operand(target, work.dtype, means), shape[1])
    shares = Chain.of(Operand(source, work.dtype, means)).scaled(1 / work.plane)
    return store(shares, shape, Operand(target, work.dtype, planes))


def _plane_maxima(work: Pass) -> Launch:
    lanes = work.channels if work.inner > 1 else lanes_for([work.dtype], work.plane)
    packs, side = work.plane * work.channels // lanes, strip(work.dtype, lanes, work.channels, 0)
    count = work.outer * work.inner // work.channels
    if not work.is_forward:
        threads = ceil_div(count * packs, constant("plane_turns"))
        return work.launch("pooling.plane_", threads, {"target": side}, count=count * packs, plane=divisor(packs))
    each = team(packs, work.inner // work.channels, lanes * width_of(work.dtype))
    form = {"source": side, "team": each}
    return work.launch("pooling.plane_", count * each.size, form, count=count, plane=divisor(work.plane))


def _suits_bands(work: Pass) -> bool:
    """Forward, they gain only where windows overlap. Going back, a caller's indices might not be a maximum's."""
    problem = work.problem
    if len(problem._axes) == 3 or work.real != "float" or not problem.src.size:
        return False
    if work.is_forward:
        return problem.output_size is None and work.overlap > 1
    return work.winners != "indices"


def _bands_beat_tiles(work: Pass) -> bool:
    """Tiles load each element for several threads, which costs most in odd planes, where a load is not a pack."""
    if work.inner > 1:  # the gradient of a maximum compares every tap, and its tiles outgrow the registers
        return bool(work.winners) and not work.is_forward and work.overlap * width_of(work.dtype) > 64
    return work.overlap > 25 or (work.axes[2].size % 2 == 1 and (work.overlap >= 9 or not work.is_forward))


def _windows(work: Pass) -> Plan:
    has_tiles = work.problem.output_size is None and is_small(work.axes[1:])
    if (not has_tiles or _bands_beat_tiles(work)) and _suits_bands(work) and (launch := bands(work)):
        return plan(work.descs, [launch])
    if has_tiles:
        return plan(work.descs, [tiles(work)])
    count, form = work.descs[work.names[1]].size // work.channels, {"down": {"tile": 1}, "across": {"tile": 1}}
    return plan(work.descs, [work.launch("pooling.", count, form, extents=list(map(divisor, work.written)))])


@implements(Pooling, "global", 70)
def whole_planes(problem: Pooling, direction: Direction) -> Plan:
    whole = all(a.out == 1 and a.kernel == a.size == a.reach and not a.before for a in problem._axes)
    require(whole, "the window is not the whole plane")
    work = Pass(problem, direction)
    return plan(work.descs, [_plane_maxima(work)] if problem.algorithm == "max" else _plane_means(work))


@implements(Pooling, "channels", 60)
def channels(problem: Pooling, direction: Direction) -> Plan:
    work = Pass(problem, direction)
    require(work.inner % 4 == 0, "the channels are not innermost, in a multiple of 4")
    return _windows(work)


@implements(Pooling, "general", 50)
def general(problem: Pooling, direction: Direction) -> Plan:
    return _windows(Pass(problem, direction))
