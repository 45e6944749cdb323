"""Cuts one nest of a reorder's loops among the threads: into packs, or where its sides run crosswise, into tiles."""

from __future__ import annotations

from math import gcd, prod
from typing import Any, NamedTuple

from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import (
    MAX_HELD,
    PACK_BYTES,
    THREADS,
    blocks_for,
    ceil_div,
    divisor,
    fills_gpu,
    lanes_for,
    turns_for,
    width_of,
)
from adapter.layout import DataType
from adapter.layout.loops import Loop, Nest

_SMALLEST_TRANSPOSE = 256  # elements; below it, a tile's threads would mostly idle
_TILE_BYTES, _SMALL_TILE, _MOST_TURNS = 16384, 1024, 40
_LONGEST_WHOLE = 256  # a side of a tile that is no longer than this is not cut
_SECTOR_BYTES, _BURST_BYTES = 32, 512


class Cut(NamedTuple):
    kernel: str
    blocks: int
    loops: list[Loop]
    form: dict[str, Any]
    fields: dict[str, Any]
    shared_bytes: int = 0


def _lanes(nest: Nest, side: str, along: Loop, dtypes: list[DataType], *lengths: int) -> int:
    """Of the packs that one side has along a loop."""
    if getattr(along, side) != 1 or (side == "src" and dtypes[0] is DataType.bin):
        return 1
    return lanes_for(dtypes, *lengths, *(getattr(each, side) for each in (nest, *nest.loops) if each is not along))


def _copy(nest: Nest, src: DataType, dst: DataType) -> Cut:
    first, *rest = nest.loops
    columns, width = first.extent + nest.padding, width_of(src, dst)
    lanes = _lanes(nest, "dst", first, [src, dst], columns)
    read = gcd(lanes, _lanes(nest, "src", first, [src], first.extent))
    onward = next((loop for loop in rest[1:] if loop.src == first.src * first.extent), None)
    most = _BURST_BYTES // width // gcd(columns, 32)
    # Short runs go on in the source before its bursts are evicted, if whole lines of the target can be written first.
    steps = max((n for n in range(1, most + 1) if rest[0].extent % n == 0), default=0) if onward else 0
    if onward and columns * width < _BURST_BYTES // 4 <= steps * columns * width:
        rest.remove(onward)
        near = rest[0]._replace(extent=steps)
        rest[:1] = [near, onward, Loop(rest[0].extent // near.extent, *(near.extent * stride for stride in near[1:]))]
    loops = [first._replace(extent=columns // lanes), *rest]
    count = prod(loop.extent for loop in loops)
    turns = turns_for(count, lanes, width, MAX_HELD // 2 * read // lanes)
    form = {"source": (constant(src), read), "target": (constant(dst), lanes, turns)}
    return Cut("copy", blocks_for(ceil_div(count, turns)), loops, form, {"count": count})


def _tile_side(size: int, most: int) -> int:
    """Even parts that begin on whole sectors of memory."""
    unit = 32 if most >= 32 else 4
    return size if size <= most else ceil_div(ceil_div(size, ceil_div(size, most // unit * unit)), unit) * unit


def _tile(columns: int, rows: int, elements: int, splits_sectors: bool) -> tuple[int, int]:
    """Its width and height: square, unless a side is short. A write gains more from being whole than a read, and most
    of all where two tiles would each write a part of a sector."""
    longest, side = min(_LONGEST_WHOLE, elements // 16), (128 if elements > 8192 else 64) * (1 + splits_sectors)
    if rows < min(columns, longest // 2) and not (splits_sectors and columns > longest and elements // rows < side):
        return _tile_side(columns, elements // rows), rows
    width = columns if columns <= longest else _tile_side(columns, side)
    return width, _tile_side(rows, elements // width)


def _turns(packs: int, lines: int) -> tuple[int, int, int]:
    """The fewest along a line and over the lines, and how many threads are then abreast."""
    widths = {ceil_div(packs, turns) for turns in range(ceil_div(packs, THREADS), max(packs // 24, 1) + 1)}
    options = [(ceil_div(packs, each), ceil_div(lines, THREADS // each), each) for each in widths]
    return min(options, key=lambda option: (option[0] * option[1], option[0]))


class _Side(NamedTuple):
    """`reorder_side` of plans.h, then how many threads are abreast."""

    type: int
    lanes: int
    turns: int
    line_turns: int
    is_flat: bool
    is_ragged: bool
    abreast: int


def _side(dtype: DataType, lanes: int, length: int, lines: int, is_flat: bool, is_ragged: bool) -> _Side:
    """A ragged line may reach into one more pack."""
    packs = ceil_div(length * (lines if is_flat else 1) + (lanes - 1) * is_ragged, lanes)
    turns, line_turns, abreast = (blocks_for(packs), 1, THREADS) if is_flat else _turns(packs, lines)
    return _Side(constant(dtype), lanes, turns, line_turns, is_flat, is_ragged, abreast)


def _sides(nest: Nest, down: Loop, src: DataType, dst: DataType, width: int, height: int) -> tuple[_Side, _Side]:
    across = nest.loops[0]
    outer = nest._replace(loops=tuple(loop for loop in nest.loops[1:] if loop is not down))
    columns, rows = across.extent + nest.padding, down.extent
    # A tile whose lines follow on is one long line, and so has packs even if its lines are too short or odd for them.
    is_uniform = not (nest.padding or across.scale or down.scale)
    writes_flat = width == columns and down.dst == columns * across.dst and columns % 4 > 0 and is_uniform
    reads_flat = height == rows and across.src == rows * down.src and rows % 4 > 0 and not writes_flat

    def lanes(side: str, dtype: DataType, along: Loop, is_flat: bool, *lengths: int) -> int:
        if is_flat:
            return _lanes(outer, side, along, [dtype], width * height, across.extent * rows)
        # Across a flat tile, which has no skew, more than 4 lanes would meet in the banks of shared memory.
        return _lanes(nest, side, along, [dtype], *lengths, 4 if reads_flat or writes_flat else 0)

    read, written = (
        lanes("src", src, down, reads_flat, height, rows),
        lanes("dst", dst, across, writes_flat, width, columns),
    )
    is_narrow = src.bits in (8, 16) and read * width_of(src) < 8
    starts_inside = min(nest.src, *(loop.src for loop in nest.loops)) >= 0  # the first pack of every line does
    reads_ragged = is_narrow and down.src == 1 and starts_inside and not writes_flat
    return (
        _side(src, lanes_for([src]) if reads_ragged else read, height, width, reads_flat, reads_ragged),
        _side(dst, written, width, height, writes_flat, written == across.dst == 1 and not writes_flat),
    )


def _transpose(nest: Nest, down: Loop, src: DataType, dst: DataType, elements: int) -> Cut:
    across, rest = nest.loops[0], [loop for loop in nest.loops[1:] if loop is not down]
    columns, rows = across.extent + nest.padding, down.extent
    width, height = _tile(columns, rows, elements, down.dst * width_of(dst) % _SECTOR_BYTES > 0)
    source, target = _sides(nest, down, src, dst, width, height)
    if max(side.turns * side.line_turns for side in (source, target)) > _MOST_TURNS:
        return _transpose(nest, down, src, dst, elements // 2)
    lines, pitch = (height, width * width_of(dst)) if target.is_flat else (width, height * width_of(src))
    slack = (PACK_BYTES - 1) * source.is_ragged
    if slack and not source.is_flat:
        pitch += slack + (across.src * width_of(src) - pitch - slack) % PACK_BYTES
    # Neighbouring threads of the target are then an odd number of the source's packs or of words apart.
    unit = max(source.lanes * width_of(src), 4)
    has_skew = not (source.is_flat or target.is_flat or (slack and target.lanes * pitch % unit))
    skew = (unit - target.lanes * pitch) % (2 * unit) * has_skew
    sides = {"source": source, "target": target}
    fields: dict[str, Any] = {"rows": rows, "width": width, "height": height, "pitch": pitch, "skew": skew}
    fields["src_end"] = nest.src + 1 + sum((loop.extent - 1) * loop.src for loop in nest.loops)
    fields |= {name: (divisor(side.abreast), THREADS // side.abreast) for name, side in sides.items()}
    loops = [across._replace(extent=ceil_div(columns, width)), down._replace(extent=ceil_div(rows, height)), *rest]
    form, blocks = {name: side[:-1] for name, side in sides.items()}, prod(loop.extent for loop in loops)
    return Cut("transpose", blocks, loops, form, fields, lines * pitch + lines // target.lanes * skew + 2 * slack)


def cut_of(nest: Nest, src: DataType, dst: DataType) -> Cut:
    first, *rest = nest.loops
    down = min((loop for loop in rest if loop.src), key=lambda loop: abs(loop.src), default=None)
    if not down or abs(down.src) >= abs(first.src) or (first.extent + nest.padding) * down.extent < _SMALLEST_TRANSPOSE:
        return _copy(nest, src, dst)
    elements = min(_TILE_BYTES // width_of(src), 2 * _TILE_BYTES // width_of(dst))
    is_busy = fills_gpu(prod(loop.extent for loop in nest.loops) * THREADS // elements)
    return _transpose(nest, down, src, dst, elements if is_busy else _SMALL_TILE)
