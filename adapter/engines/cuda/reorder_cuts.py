"""Cuts one nest of a reorder's loops among the threads: into packs, or where its sides run crosswise, into tiles."""

from __future__ import annotations

from math import gcd, prod
from typing import Any, NamedTuple

from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import (
    MAX_HELD,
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
_BURST_BYTES = 512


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
    if onward and columns * width < _BURST_BYTES // 4:  # short runs: go on in the source before its bursts are evicted
        rest.remove(onward)
        near = rest[0]._replace(extent=gcd(rest[0].extent, _BURST_BYTES // width // gcd(columns, 32)))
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


def _tile(columns: int, rows: int, elements: int) -> tuple[int, int]:
    """Its width and height: square, unless a side is short. A write gains more from being whole than a read."""
    longest = min(_LONGEST_WHOLE, elements // 16)
    if rows < min(columns, longest // 2):
        return _tile_side(columns, elements // rows), rows
    width = columns if columns <= longest else _tile_side(columns, 128 if elements > 8192 else 64)
    return width, _tile_side(rows, elements // width)


def _turns(packs: int, lines: int) -> tuple[int, int, int]:
    """The fewest along a line and over the lines, and how many threads are then abreast."""
    widths = {ceil_div(packs, turns) for turns in range(ceil_div(packs, THREADS), max(packs // 24, 1) + 1)}
    options = [(ceil_div(packs, each), ceil_div(lines, THREADS // each), each) for each in widths]
    return min(options, key=lambda option: (option[0] * option[1], option[0]))


def _transpose(nest: Nest, down: Loop, src: DataType, dst: DataType, elements: int) -> Cut:
    across, rest = nest.loops[0], [loop for loop in nest.loops[1:] if loop is not down]
    columns, rows = across.extent + nest.padding, down.extent
    width, height = _tile(columns, rows, elements)
    # A tile whose lines follow on is one long line, and so has packs even if its lines are too short or odd for them.
    is_uniform = not (nest.padding or across.scale or down.scale)
    writes_flat = width == columns and down.dst == columns * across.dst and columns % 4 > 0 and is_uniform
    reads_flat = height == rows and across.src == rows * down.src and rows % 4 > 0 and not writes_flat
    form: dict[str, Any] = {}
    fields: dict[str, Any] = {"rows": rows, "width": width, "height": height}
    for name, side, dtype, along, length, whole, is_flat in [
        ("source", "src", src, down, height, rows, reads_flat),
        ("target", "dst", dst, across, width, columns, writes_flat),
    ]:
        if is_flat:
            lanes = _lanes(nest._replace(loops=tuple(rest)), side, along, [dtype], width * height, across.extent * rows)
            turns, line_turns, abreast = blocks_for(width * height // lanes), 1, THREADS
        else:  # across a flat tile, which has no skew, more than 4 lanes would meet in the banks of shared memory
            lanes = _lanes(nest, side, along, [dtype], length, whole, 4 if reads_flat or writes_flat else 0)
            turns, line_turns, abreast = _turns(length // lanes, width * height // length)
        if turns * line_turns > _MOST_TURNS:
            return _transpose(nest, down, src, dst, elements // 2)
        form[name] = constant(dtype), lanes, turns, line_turns, is_flat
        fields[name] = divisor(abreast), THREADS // abreast
    lines, pitch = (height, width * width_of(dst)) if writes_flat else (width, height * width_of(src))
    # Neighbouring threads of the target are then an odd number of the source's packs or of words apart.
    unit, group = max(form["source"][1] * width_of(src), 4), form["target"][1]
    skew = 0 if reads_flat or writes_flat else (unit - group * pitch) % (2 * unit)
    loops = [across._replace(extent=ceil_div(columns, width)), down._replace(extent=ceil_div(rows, height)), *rest]
    fields |= {"pitch": pitch, "skew": skew}
    blocks = prod(loop.extent for loop in loops)
    return Cut("transpose", blocks, loops, form, fields, lines * pitch + lines // group * skew)


def cut_of(nest: Nest, src: DataType, dst: DataType) -> Cut:
    first, *rest = nest.loops
    down = min((loop for loop in rest if loop.src), key=lambda loop: abs(loop.src), default=None)
    if not down or abs(down.src) >= abs(first.src) or (first.extent + nest.padding) * down.extent < _SMALLEST_TRANSPOSE:
        return _copy(nest, src, dst)
    elements = min(_TILE_BYTES // width_of(src), 2 * _TILE_BYTES // width_of(dst))
    is_busy = fills_gpu(prod(loop.extent for loop in nest.loops) * THREADS // elements)
    return _transpose(nest, down, src, dst, elements if is_busy else _SMALL_TILE)
