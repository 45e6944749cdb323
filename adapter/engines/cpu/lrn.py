"""Local response normalisation: say what the kernel's lines, segments and lanes are in each layout."""

from __future__ import annotations

from math import lcm, prod
from typing import Any

from adapter.core.config import current
from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cpu.library import Isa, Kernel, constant, implements, type_code, unless_narrower
from adapter.engines.cpu.tiling import (
    cache_bytes,
    ceil_div,
    channel_block,
    even_piece,
    few_tasks,
    round_up,
    shared_piece,
    stream_choices,
)
from adapter.primitives.lrn import LRN

_LINE = 4096  # floats in a line that has no ring
_RING_LINE = 2048
_SHORT_LINE = 512
_ONE = (1, 0, 1)  # an axis is (extent, stride, tile)
_MOST_PLANES = 32  # in a window that is read where it lies


@implements(LRN, "across", 50)
def across_channels(problem: LRN, direction: Direction, isa: Isa) -> Plan:
    require(not problem.within_channel, "the window is spatial")
    batch, channels, *spatial = problem.src.shape
    pixels, block, reach = prod(spatial), _block(problem, isa), problem._reach(1)
    padded = round_up(channels, block)
    is_usual = _is_three_quarters(problem) and problem.src.dtype == "f32"
    shortest, room = 4 * isa.lanes, _RING_LINE if direction.is_forward else _RING_LINE // 4
    if block == 1:
        return _across_planes(problem, direction, isa, is_usual and sum(reach) < _MOST_PLANES)
    pitch = max(padded, channels + max(reach))  # each pixel is a segment
    if block < channels or channels >= shortest:
        pitch = round_up(max(pitch, padded - block + round_up(block, isa.lanes)), isa.lanes)
    images, count = (batch, pixels) if block < padded else (1, batch * pixels)
    is_half = False  # a block, of a vector
    direct, piece = "staged", even_piece(count, max(2 * room // pitch, 1 if block == padded else 128 // block))
    if is_usual and padded == channels and 0 < reach[0] == reach[1] < min(isa.lanes, 8):
        if block == channels and (line := _line_of_pixels(channels, isa.lanes)):
            direct, pitch = "packed_lines" if channels % isa.lanes else "pixel_lines", line
            side_by_side = 2 if isa.lanes == 16 else 1  # see lrn_chains.c
            piece = shared_piece(count, 2 * _LINE // channels, side_by_side * line // channels)
        elif block == isa.lanes < channels and pixels >= 4:
            direct, piece = "block_lines", _long_pieces(pixels * block, min(room, 1024), shortest, batch) // block
        else:
            is_half = isa.lanes == 16 and block == 8 < channels and pixels >= 4
    shape = {"images": (images, padded * pixels, 1), "lines": _ONE, "lanes": (padded, pixels * block, padded)}
    fields = {"segments": (count, block, piece), "block": block, "tail": channels, "pitch": pitch, "along": reach}
    return unless_narrower(is_half, _plan(problem, direction, isa, direct, **shape, **fields))


def _across_planes(problem: LRN, direction: Direction, isa: Isa, is_usual: bool) -> Plan:
    """Each channel is a line, or if they are small, each band of them."""
    (batch, channels, *spatial), reach, shortest = problem.src.shape, problem._reach(1), 4 * isa.lanes
    piece = pixels = prod(spatial)
    together = 1  # images in a line
    most = (_LINE if direction.is_forward else _RING_LINE) // max(pixels, 1)
    if is_usual and most > 4 * sum(reach) and channels * pixels >= shortest:  # a gradient repeats a band's edges
        band = _long_pieces(channels, most, ceil_div(shortest, pixels), batch)
        direct, lines = "band_lines", (channels, pixels, band)
    else:
        is_direct = is_usual and pixels >= shortest
        has_ring = not (is_direct and direction.is_forward)
        # Memory is read faster in one stream than in pieces of planes, though the ring then outgrows the first cache.
        is_far = is_direct and pixels <= _LINE and 3 * problem.src.nbytes > cache_bytes()
        room = _LINE if is_far or not has_ring else _RING_LINE if direction.is_forward else _RING_LINE // 4
        piece = _long_pieces(pixels, room, shortest, batch) if is_direct else even_piece(pixels, room, 16)
        direct = "plane_lines" if is_direct else "staged"
        most_images = min(_SHORT_LINE // max(pixels, 1), batch // current().threads)
        together = 1 if is_direct else even_piece(batch, most_images)
        tasks = ceil_div(batch, together) * ceil_div(pixels, piece)
        lines = _lines(channels, pixels, tasks, reach if has_ring else (0, 0))
    images = (batch, channels * pixels, together)
    shape = (
        {"images": _ONE, "lines": lines, "segments": images}
        if together > 1
        else {"images": images, "lines": lines, "segments": _ONE}
    )
    shape["lanes"] = pixels, 0, piece
    return _plan(problem, direction, isa, direct, **shape, block=piece, tail=pixels, pitch=piece, across=reach)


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
    if channels % lanes == 0:
        return channels if lanes == 16 else round_up(96 * lanes, channels)  # only AVX-512 starts a line for nothing
    unit = next((unit for unit in (lcm(channels, 4 * lanes), lcm(channels, lanes)) if unit <= _LINE), 0)
    return unit and round_up(32 * lanes, unit)


def _long_pieces(extent: int, most: int, shortest: int, images: int) -> int:
    """A size near `most` that leaves no piece too short."""
    pieces = range(shared_piece(extent, most, shortest, images), extent, shortest)
    return next((piece for piece in pieces if not 0 < extent % piece < shortest), extent)


def _block(problem: LRN, isa: Isa) -> int:
    return channel_block(problem.src, max(isa.lanes, 8))[1]


def _lines(count: int, stride: int, tasks: int, reach: tuple[int, int]) -> tuple[int, int, int]:
    """Bands repeat the lines at their edges, so cut only where there would be too few tasks."""
    return count, stride, shared_piece(count, max(ceil_div(count * tasks, few_tasks()), 16 * sum(reach), 8), 1, tasks)


def _plan(problem: LRN, direction: Direction, isa: Isa, direct: str, **shape: Any) -> Plan:
    require(min(problem.k, problem.alpha) >= 0, "a negative k or alpha can make the base negative")
    tag = channel_block(problem.src, max(isa.lanes, 8))[0]
    inputs, outputs = problem.arguments(direction)
    descs = {name: desc.replace(format=tag) for name, desc in (inputs | outputs).items() if name != "workspace"}
    kernel = Kernel("lrn", isa, 6 * problem.src.size).fill(
        [{"stream": stream} for stream in stream_choices(2 * descs["src"].nbytes)],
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
