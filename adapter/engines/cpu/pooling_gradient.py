"""Gradients of pooling that start from each window, where pooling.py's start from each input."""

from __future__ import annotations

from itertools import product
from math import prod
from typing import Any

import numpy as np

from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.library import Isa, Kernel, chosen_isa, implements, in_turn, type_code
from adapter.engines.cpu.pooling import SLIDING, block_fields, descs_in, is_disjoint, useful_lanes
from adapter.engines.cpu.reorder import zero_padding
from adapter.engines.cpu.tiling import ceil_div, channel_block, even_piece, few_tasks, shared_piece, stream_choices
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import Axis, in_three_dimensions

_TILE = 4096  # elements of diff_src
_MOST_SUMS = 1 << 17
_MOST_REREADING = 1.5
_LINE = 16
_MOST_LISTED = 1024  # windows


@implements(Pooling, "spread", 70, [Direction.backward])
def spread(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    is_whole = all(axis == Axis(axis.size, 1, axis.size, axis.stride) for axis in problem._axes)
    require(problem.algorithm != "max" and is_whole, "it is not the mean of whole planes")
    (tag, block), (batch, channels, *plane) = channel_block(problem.src, isa.lanes), problem.src.shape
    require(block * prod(plane) >= isa.lanes, "its planes do not fill its vectors")
    descs = descs_in(problem, direction, tag)
    kernel = Kernel("spread", isa, problem.src.size / 2).fill(
        [{"stream": stream and block > 1} for stream in stream_choices(descs["diff_src"].nbytes)],
        type=type_code(problem.src.dtype),
        blocks=batch * ceil_div(channels, block),
        block=block,
        pixels=prod(plane),
        tile_blocks=ceil_div(_TILE, block * prod(plane)),
    )
    plan = Plan(descs, in_turn([kernel.on("diff_dst", "diff_src"), *zero_padding(isa, descs["diff_src"], "diff_src")]))
    if channels % block and prod(plane) <= 256:
        raise Outranked("lists zero the padding of small planes as they go", lambda: plan)
    return plan


@implements(Pooling, "scatter", 65, [Direction.backward])
def scatter(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """Each window's gradient goes straight to its winner."""
    require(problem.algorithm == "max" and not problem.return_indices, "it has no workspace of winners")
    record_type, is_offset = problem._code[1], all(axis.kernel >= axis.size for axis in problem._axes[1:])
    require(record_type is DataType.u8 or is_offset, "the winners are neither bytes nor offsets in the plane")
    require(all(axis.dilation == 1 for axis in problem._axes) and not problem.output_size, "it is dilated or adaptive")
    tag, block = channel_block(problem.src, max(isa.lanes, 8))
    reason = "a few steps for each input cost less than one for each window"
    is_slower = gathers_faster(problem, block, useful_lanes(problem, direction))
    require(not (is_slower and gathers_faster(problem, block, chosen_isa().lanes)), reason)
    descs, axes, plane = descs_in(problem, direction, tag), in_three_dimensions(problem._axes), problem.src.shape[2:]
    require(prod(plane) < 1 << 30, "its planes have 2**30 pixels or more")
    deep, high, wide = (min(axis.size, axis.kernel) for axis in axes)
    diff_src, kernel = descs["diff_src"], Kernel("scatter", isa, problem.src.size + 8 * descs["diff_dst"].size)
    cuts = [_scatter_tile(diff_src, axes, block, stream) for stream in stream_choices(2 * diff_src.nbytes)]
    for cut in cuts:
        if _is_listed(problem, block) and prod(cut["tile"]) == prod(plane):
            cut |= _list_windows(kernel, axes, (high * wide, wide, 1))
    kernel.fill(
        cuts,
        axes=axes,
        type=type_code(problem.src.dtype),
        record_type=type_code(record_type),
        code=(high * wide, wide),
        per_code=(ceil_div(1 << 16, high * wide), ceil_div(1 << 16, wide)),
        gaps=((axes[1].size - high) * axes[2].size if deep > 1 else 0, axes[2].size - wide),
        **block_fields(problem, block),
    )
    plan = Plan(descs, kernel.on("diff_dst", "diff_src", "workspace"))
    if is_slower:
        raise Outranked(reason, lambda: plan)
    return plan


def _is_listed(problem: Pooling, block: int) -> bool:
    """Whether its planes have so few windows that a row of them would waste much of its vectors."""
    axes = problem._axes
    # The record of a window that starts past its plane would be taken for a place in another.
    starts_inside = all((axis.out - 1) * axis.stride < axis.size + axis.before for axis in axes)
    is_few = prod(axis.out for axis in axes) <= _MOST_LISTED
    return block == 1 and problem._code[1] is DataType.u8 and is_few and starts_inside


def _list_windows(kernel: Kernel, axes: tuple[Axis, ...], code: tuple[int, int, int]) -> dict[str, Any]:
    starts = [[max(i * axis.stride - axis.before, 0) for i in range(axis.out)] for axis in axes]
    firsts, sizes = np.array(list(product(*starts))), [axis.size for axis in axes]
    planes = max(min(_MOST_LISTED // len(firsts), _TILE // prod(sizes)), 1)
    codes = np.tile(firsts @ code, planes)
    pixels = np.arange(planes)[:, None] * prod(sizes) + firsts @ (sizes[1] * sizes[2], sizes[2], 1)
    tables = {"first_code": codes, "first_pixel": pixels.ravel()}
    spare = [0] * _LINE  # for the last vector
    return {"listed_planes": planes} | {
        name: kernel.table("uint32_t", each.tolist() + spare) for name, each in tables.items()
    }


def is_sparse(problem: Pooling, block: int, lanes: int) -> bool:
    """Whether windows that lie apart are so large that zeroing a few channels beats testing each of their pixels."""
    is_large = prod(axis.kernel for axis in problem._axes) >= 36 and prod(axis.out for axis in problem._axes) > 1
    return is_large and block <= 2 * lanes <= 16 and not problem.return_indices


def gathers_faster(problem: Pooling, block: int, lanes: int) -> bool:
    taps, width = prod(axis.kernel for axis in problem._axes), problem._axes[-1]
    has_few_windows = 3 * prod(axis.out for axis in problem._axes) <= prod(problem.src.shape[2:])
    if _is_listed(problem, block) and has_few_windows and (lanes < 16 or width.out <= 6):
        return False
    if block < lanes:  # planes are transposed to gather, which pays if each input is a window, or rows are short
        is_short = width.out < lanes and taps <= (25 if lanes == 16 else 9)
        return block == 1 and (is_short or (taps <= 9 and width.stride == 1 < width.kernel))
    is_usual = (width.kernel, width.stride) in SLIDING and block % lanes == 0
    is_gathered = is_disjoint(problem) and problem._code[1] is DataType.u8 and not is_sparse(problem, block, lanes)
    return is_gathered or taps <= (max(9, width.kernel**2) if is_usual else 4)


def _scatter_tile(diff_src: MemoryDesc, axes: tuple[Axis, ...], block: int, stream: bool) -> dict[str, Any]:
    room, pixels = _TILE if stream else min(max(diff_src.size // few_tasks(), _TILE), 4 * _TILE), diff_src.shape[2:]
    tile = _adjacent_pixels(axes, block, room, _MOST_SUMS // min(block, _LINE))
    lanes = even_piece(block, 4 * room // prod(tile), _LINE)
    if lanes < block <= _MOST_SUMS and diff_src.dtype is DataType.f32:  # whole pixels need no scratch
        most = min(2 * diff_src.size // few_tasks(), 8 * _MOST_SUMS) // block
        whole = _adjacent_pixels(axes, block, room, max(most, 1))
        if _rereading(axes, whole) <= _MOST_REREADING * _rereading(axes, tile):
            tile, lanes, stream = whole, block, False
        else:
            lanes = max(lanes, even_piece(block, 4 * _LINE, _LINE))
    images, (deep, high, wide) = diff_src.shape[0] * ceil_div(diff_src.shape[1], block), axes
    if tile[2] == wide.size and deep.size == 1 and tile[1] < high.size:
        tile = 1, shared_piece(high.size, tile[1], min(high.stride, tile[1]), images * ceil_div(block, lanes)), tile[2]
    blocks = shared_piece(images, room // (prod(pixels) * block)) if prod(tile) == prod(pixels) else 1
    return {"stream": stream, "tile": tile, "tile_lanes": lanes, "tile_blocks": blocks}


def _rereading(axes: tuple[Axis, ...], tile: tuple[int, int, int]) -> float:
    """About how many tiles each window reaches."""
    return prod(min(n + max(a.kernel - a.stride, 0), a.size) / n for a, n in zip(axes, tile, strict=True))


def _adjacent_pixels(axes: tuple[Axis, ...], block: int, room: int, most: int) -> tuple[int, int, int]:
    """A tile's slices, rows and columns: about `room` elements, and `most` pixels at most."""
    deep, high, wide = axes
    if wide.size > most:
        return 1, 1, even_piece(wide.size, most)
    slices = min(_few_windows(deep), most // (high.size * wide.size))
    rows = min(max(room // (wide.size * block), _few_windows(high)), most // wide.size)
    if rows < high.size and (slices < 2 or deep.kernel <= deep.stride):
        return 1, _in_strides(high, rows), wide.size
    return _in_strides(deep, max(room // (high.size * wide.size * block), slices)), high.size, wide.size


def _few_windows(axis: Axis) -> int:
    """A window that straddles tiles is read for each, so a tile spans a few."""
    return axis.stride * max(1, 8 * ceil_div(axis.kernel - axis.stride, axis.stride)) if axis.out > 1 else 1


def _in_strides(axis: Axis, most: int) -> int:
    return even_piece(axis.size, most, axis.stride if axis.stride <= most else 1)
