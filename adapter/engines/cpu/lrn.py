"""Local response normalisation: say what the kernel's lines, segments and lanes are in each layout."""

from __future__ import annotations

from math import lcm, prod
from typing import Any

from adapter.core.config import current
from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cpu.library import Isa, Kernel, constant, implements, type_code, unless_narrower
from adapter.engines.cpu.tiling import (
    ceil_div,
    channel_block,
    even_piece,
    few_tasks,
    round_up,
    shared_piece,
    stream_choices,
)
from adapter.primitives.lrn import LRN

_LINE = 4096  # floats in a line that is read where it lies
_RING_LINE = 2048
_SHORT_LINE = 512
_SPACED_LINE = 48  # vectors
_ONE = (1, 0, 1)  # an axis is (extent, stride, tile)
_MOST_PLANES = 32  # in a window that is read where it lies


@implements(LRN, "across", 50)
def across_channels(problem: LRN, direction: Direction, isa: Isa) -> Plan:
    require(not problem.within_channel, "the window is spatial")
    batch, channels, *spatial = problem.src.shape
    pixels, block, reach = prod(spatial), _block(problem, isa), problem._reach(1)
    padded = round_up(channels, block)
    is_usual = _is_three_quarters(problem) and problem.src.dtype == "f32"
    if block == 1:
        return _across_planes(problem, direction, isa, is_usual and sum(reach) < _MOST_PLANES)
    images, count = (batch, pixels) if block < padded else (1, batch * pixels)
    pitch = max(padded, channels + max(reach))  # each pixel is a segment
    if block < channels or channels >= 4 * isa.lanes:
        pitch = round_up(max(pitch, padded - block + round_up(block, isa.lanes)), isa.lanes)
    room = _RING_LINE if direction.is_forward else _RING_LINE // 4
    direct, piece = "staged", even_piece(count, max(2 * room // pitch, 1 if block == padded else 128 // block))
    fields: dict[str, Any] = {"block": block, "tail": channels, "pitch": pitch, "along": reach}
    is_whole = is_usual and padded == channels
    shifts = is_whole and 0 < reach[0] == reach[1] < min(isa.lanes, 8)  # see lrn_lanes.h
    if is_whole and isa.lanes < 16 and (spaced := _spaced_line(problem, direction, isa, count)):
        direct, fields = "pixel_lines", fields | spaced
        piece = _long_pieces(count, 8 * _LINE // channels, spaced["line_pixels"], images)
    elif shifts and block == channels and (line := _line_of_pixels(channels, isa.lanes)):
        is_chain = isa.lanes == 16 and channels % 16 == 0
        direct, fields["pitch"] = "pixel_lines" if is_chain else "packed_lines", line
        side_by_side = 2 if isa.lanes == 16 else 1  # see lrn_chains.c
        piece = shared_piece(count, 2 * _LINE // channels, side_by_side * line // channels)
    elif shifts and block == isa.lanes == 16 < channels and pixels >= 4:
        direct, piece = "block_lines", _long_pieces(pixels, min(room, 1024) // block, 4, batch)
        fields["ways"] = _ways_through_blocks(problem, direction)
    is_half = shifts and isa.lanes == 16 and block == 8 < channels and pixels >= 4  # a block, of a vector
    shape = {"images": (images, padded * pixels, 1), "lines": _ONE, "lanes": (padded, pixels * block, padded)}
    plan = _plan(problem, direction, isa, direct, **shape, **fields, segments=(count, block, piece))
    return unless_narrower(is_half, plan)


def _ways_through_blocks(problem: LRN, direction: Direction) -> list[dict[str, Any]]:
    """Across them all, or along one at a time, the likelier first.

    Going across is slow if they crowd a set of the cache, or if the processor then fetches on into an image that is in
    another core's last cache.
    """
    batch, channels, pixels = *problem.src.shape[:2], prod(problem.src.shape[2:])
    if pixels < 32:
        return [{}]
    cached = shared_piece(pixels, 96 if direction.is_forward else 64, 2, batch)  # pixels, for the first-level cache
    along = {"direct": constant("single_blocks"), "segments": (pixels, 16, cached)}
    is_crowded = pixels % 32 == 0 and pixels * channels >= (1 << 14 if direction.is_forward else 1 << 16)
    return [along, {}] if is_crowded or pixels > _LINE else [{}, along]


def _spaced_line(problem: LRN, direction: Direction, isa: Isa, count: int) -> dict[str, Any] | None:
    """A few of `count` pixels, for lrn_pixels.c. With its scratch they stay in the first-level cache."""
    channels, block, gap = problem.src.shape[1], _block(problem, isa), round_up(max(problem._reach(1)), isa.lanes)
    if block % isa.lanes or not channels or not gap:
        return None
    together = 1 + block // isa.lanes % 2  # pixels that are whole pairs
    run = (32 if direction.is_forward else 16) // block if block < channels else 1  # whole cache lines of each block
    wanted = max(_SPACED_LINE * isa.lanes // channels, run, 1)
    pixels = min(round_up(wanted, together), count, (constant("most_spaced") - gap) // (channels + gap))
    pixels -= pixels % together
    if pixels * channels < 6 * isa.lanes:
        return None
    vectors = [
        (first * count + pixel * block + lane, gap + pixel * (channels + gap) + first + lane)
        for first in range(0, channels, block)
        for pixel in range(pixels)
        for lane in range(0, block, isa.lanes)
    ]
    pairs = [(4 * at, (4 * place, 4 * vectors[i + 1][1])) for i, (at, place) in enumerate(vectors) if i % 2 == 0]
    return {"pairs": pairs, "pair_count": len(pairs), "line_pixels": pixels, "pitch": gap + pixels * (channels + gap)}


def _across_planes(problem: LRN, direction: Direction, isa: Isa, is_usual: bool) -> Plan:
    """Each channel is a line, or if they are tiny, each band of them."""
    (batch, channels, *spatial), reach, shortest = problem.src.shape, problem._reach(1), 4 * isa.lanes
    piece = pixels = prod(spatial)
    together = 1  # images in a line
    ways: list[dict[str, Any]] = [{}]
    most = (_LINE if direction.is_forward else _RING_LINE) // max(pixels, 1)
    if is_usual and any(reach) and pixels >= 6 * isa.lanes:
        room = min(_LINE, 4 * _LINE // sum(reach))  # for the taps, and what a gradient carries, in the second cache
        if isa.lanes == 16 and direction.is_forward:  # which outruns that cache
            room = max(2 * _LINE // (sum(reach) + 4), _SHORT_LINE)
        piece = _long_pieces(pixels, room, shortest, batch)
        tasks, repeated = batch * ceil_div(pixels, piece), (0, 0) if direction.is_forward else reach
        direct, lines = "plane_lines", _lines(channels, pixels, tasks, repeated, 2)
        short = _long_pieces(pixels, 2048 // sum(reach), shortest, batch)  # for the first cache, but slow from memory
        if not direction.is_forward and short < piece and not stream_choices(8 * problem.src.size)[0]:
            ways.append({"lanes": (pixels, 0, short), "block": short, "pitch": short})
    elif is_usual and most > 4 * sum(reach) and channels * pixels >= shortest:  # a gradient repeats a band's edges
        band = _long_pieces(channels, most, ceil_div(shortest, pixels), batch)
        direct, lines = "band_lines", (channels, pixels, band)
    else:
        piece = even_piece(pixels, _RING_LINE if direction.is_forward else _RING_LINE // 4, 16)
        together = even_piece(batch, min(_SHORT_LINE // max(pixels, 1), batch // current().threads))
        direct, lines = "staged", _lines(channels, pixels, ceil_div(batch, together) * ceil_div(pixels, piece), reach)
    images = (batch, channels * pixels, together)
    shape = (
        {"images": _ONE, "lines": lines, "segments": images}
        if together > 1
        else {"images": images, "lines": lines, "segments": _ONE}
    )
    fields = {"lanes": (pixels, 0, piece), "block": piece, "tail": pixels, "pitch": piece, "across": reach}
    return _plan(problem, direction, isa, direct, **shape, **fields, ways=ways)


@implements(LRN, "within", 50)
def within_channel(problem: LRN, direction: Direction, isa: Isa) -> Plan:
    require(problem.within_channel, "the window runs across channels")
    require(problem.src.ndim < 5, "the window has three axes")
    batch, channels, *_, width = problem.src.shape
    height, across = (problem.src.shape[2], problem._reach(2)) if problem.src.ndim == 4 else (1, (0, 0))
    block, along = _block(problem, isa), problem._reach(problem.src.ndim - 1)
    blocks = ceil_div(channels, block)
    shape: dict[str, Any]
    if block == 1:  # each plane's row is a segment
        pitch, planes = width + max(along), batch * channels
        piece = even_piece(planes, _RING_LINE // pitch)
        shape = {"images": _ONE, "segments": (planes, height * width, piece), "lanes": (width, 0, width)}
        shape |= {"block": width, "tail": width, "pitch": pitch}
        tasks = ceil_div(planes, piece)
    else:  # each pixel is a segment
        piece = even_piece(block, 2 * _RING_LINE // width, 16)
        shape = {"images": (batch * blocks, height * width * block, 1), "segments": (width, block, width)}
        shape |= {"lanes": (block, 0, piece), "block": block, "pitch": piece, "step": piece}
        shape |= {"image_blocks": blocks, "tail": channels - (blocks - 1) * block}
        tasks = batch * blocks * ceil_div(block, piece)
    lines = _lines(height, width * block, tasks, across)
    return _plan(problem, direction, isa, "staged", **shape, lines=lines, across=across, along=along)


def _is_three_quarters(problem: LRN) -> bool:
    return problem.beta == 0.75 and problem.k > 1e-20  # the estimate of a root needs a normal base


def _line_of_pixels(channels: int, lanes: int) -> int:
    """Floats: whole pixels that are whole vectors, and if that takes few, whole groups of four. 0 if there is none."""
    if lanes == 16 and channels % lanes == 0:
        return channels
    unit = next((unit for unit in (lcm(channels, 4 * lanes), lcm(channels, lanes)) if unit <= _LINE), 0)
    return unit and round_up(32 * lanes, unit)


def _long_pieces(extent: int, most: int, shortest: int, images: int) -> int:
    """A size near `most` that leaves no piece too short."""
    pieces = range(shared_piece(extent, most, shortest, images), extent, shortest)
    return next((piece for piece in pieces if not 0 < extent % piece < shortest), extent)


def _block(problem: LRN, isa: Isa) -> int:
    return channel_block(problem.src, max(isa.lanes, 8))[1]


def _lines(count: int, stride: int, tasks: int, reach: tuple[int, int], multiple: int = 1) -> tuple[int, int, int]:
    """Bands repeat the lines at their edges, so cut only where there would be too few tasks."""
    return (
        count,
        stride,
        shared_piece(count, max(ceil_div(count * tasks, few_tasks()), 16 * sum(reach), 8), multiple, tasks),
    )


def _plan(problem: LRN, direction: Direction, isa: Isa, direct: str, **shape: Any) -> Plan:
    """Each of the shape's `ways` replaces some fields, and gives the same bits."""
    require(min(problem.k, problem.alpha) >= 0, "a negative k or alpha can make the base negative")
    tag = channel_block(problem.src, max(isa.lanes, 8))[0]
    inputs, outputs = problem.arguments(direction)
    descs = {name: desc.replace(format=tag) for name, desc in (inputs | outputs).items() if name != "workspace"}
    kernel, ways = Kernel("lrn", isa, 6 * problem.src.size), shape.pop("ways", [{}])
    shape["pairs"] = kernel.table("struct lrn_pair", shape.get("pairs", ()))
    kernel.fill(
        [way | {"stream": stream} for stream in stream_choices(2 * descs["src"].nbytes) for way in ways],
        type=type_code(problem.src.dtype),
        backward=not direction.is_forward,
        three_quarters=_is_three_quarters(problem),
        direct=constant(direct),
        alpha=problem._scaled_alpha,
        beta=problem.beta,
        k=problem.k,
        **{"image_blocks": 1, "step": 1} | shape,
    )
    return Plan(
        descs, kernel.on("src", None, "dst") if direction.is_forward else kernel.on("src", "diff_dst", "diff_src")
    )
