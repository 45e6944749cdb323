"""Chooses the tile of a product, and into how many parts its depth is split, by a model of their cycles."""

from __future__ import annotations

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from adapter.engines.cuda import hardware
from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import DECLARED_BYTES, THREADS, ceil_div

# Rows and columns, and a warp's share of them without tensor cores and with them.
_SHAPES = [
    (256, 128, (64, 64), (64, 64)),
    (128, 128, (32, 64), (64, 32)),
    (256, 64, (32, 64), (64, 32)),
    (128, 64, (32, 32), (32, 32)),
    (64, 128, (32, 32), (32, 32)),
    (64, 64, (16, 32), (32, 16)),
    (256, 32, (32, 32), (32, 32)),
    (256, 16, (32, 16), (32, 16)),
    (16, 256, (16, 32), (16, 32)),
]
_GROUP_SHAPES = [(256, 128), (128, 256), (128, 128), (256, 64), (128, 64)]
_PIPELINE_SHAPES, _PIPELINE_PART = [*_GROUP_SHAPES, (128, 192)], 64
_PIPELINE_BYTES = 196 * 1024  # of shared memory
_RESIDENTS = {128: (1,), 64: (2,), 32: (2, 3), 16: (2, 4)}  # blocks of a multiprocessor, by a thread's sums
_MOST_STAGES = 4
# A multiprocessor's products in a cycle: in f32, and on tensor cores, times the bytes of an element.
_PRODUCTS, _TENSOR_PRODUCTS = 130, 4000
# Its cycles, fitted to the times of every tile on an H100: to bring a byte, or a pack; for a slice; to store a result.
_BYTE, _PACK, _SLICE, _RESULT = 0.021, 0.23, 120, 0.13
_SLICE_LATENCY, _BLOCK_LATENCY, _LAUNCH = 250, 1400, 4700
# The pipeline's cycles are estimates, checked against the times of every tile of twelve layers on an H200.
_PIPED_SOURCE, _PIPED_WEIGHTS, _PIPED_RESULT, _PIPED_TILE, _PIPED_LATENCY = 0.031, 0.025, 0.09, 100, 2000
_SUMS_PER_CYCLE = 420  # that the whole GPU writes and reads back
_SHORTEST_SPLIT = 64
_TABLE_BYTES = 7 * 1024  # of shared memory, that the usual build declares and the driver keeps, for a block


class Multiplier(IntEnum):
    """As in plans.h."""

    thread = 0
    warp = 1
    warp_group = 2
    pipeline = 3


class Loaded(NamedTuple):
    """How a factor comes from memory."""

    lanes: int
    width: int
    is_copied: bool  # straight into shared memory

    def registers(self, lines: int, depth: int) -> int:
        packs = 0 if self.is_copied else ceil_div(lines * depth // self.lanes, THREADS)
        return packs * ceil_div(self.lanes * self.width, 4)


class Tile(NamedTuple):
    """`tile_form` of plans.h, then the shared memory of a block and the blocks of a multiprocessor."""

    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    multiplier: Multiplier
    stages: int
    lingers: bool
    part: int
    shared_bytes: int
    resident: int


def _shapes(multiplier: Multiplier) -> Iterator[tuple[int, int, tuple[int, int]]]:
    """Rows and columns, and a warp's share of them."""
    if multiplier is Multiplier.warp_group:
        return ((rows, columns, (rows // 8, columns)) for rows, columns in _GROUP_SHAPES)
    return ((rows, columns, warps[multiplier]) for rows, columns, *warps in _SHAPES)


def _room(resident: int) -> int:
    """A block's shared memory. Where two would have too little for any tile, only one is resident."""
    whole = hardware.least().shared_bytes
    return min(max(whole // resident - _TABLE_BYTES, 38 * 1024 * (resident == 2)), whole - DECLARED_BYTES - 1024)


def _pipelined_tiles(width: int) -> Iterator[Tile]:
    results = 2 * (64 + 4) * (_PIPELINE_PART + 8) * 4  # a part for each warp group
    room = min(hardware.least().shared_bytes, _PIPELINE_BYTES) - 2048 - results
    for rows, columns in _PIPELINE_SHAPES:
        stage_bytes = 128 * (rows + columns)
        stages, shape = (
            min(room // stage_bytes, constant("max_stages")),
            (rows, columns, 128 // width, rows // 8, columns),
        )
        yield Tile(*shape, Multiplier.pipeline, stages, False, _PIPELINE_PART, stages * stage_bytes + results, 1)


def tiles(source: Loaded, weights: Loaded, multiplier: Multiplier, sum_bytes: int) -> Iterator[Tile]:
    """Those that fit in a thread's registers and a block's shared memory."""
    if multiplier is Multiplier.warp_group and all(
        each.is_copied and each.lanes * each.width >= 8 for each in (source, weights)
    ):
        yield from _pipelined_tiles(source.width)
        return
    width, skew = (source.width, 0) if multiplier else (4, 4)
    in_groups, most_stages = (
        multiplier is Multiplier.warp_group,
        _MOST_STAGES if source.is_copied or weights.is_copied else 2,
    )
    for rows, columns, warp in _shapes(multiplier):
        sums = rows * columns // THREADS * sum_bytes // 4
        for resident in _RESIDENTS.get(sums, ()):
            room = _room(resident)
            part, spare = rows, 16 if sums == 64 or resident > 2 else 40
            while part and (part + 4) * (columns + 8) * sum_bytes > room:
                part //= 2
            for depth in (128 // width, 64 // width, 32 // width)[not multiplier :]:
                slice_bytes = depth * width * (rows + columns + 2 * skew)
                stages = min(room // slice_bytes, most_stages)
                held = source.registers(rows, depth) + weights.registers(columns, depth)
                if held <= spare and stages >= 2 and part >= (rows // 2 if in_groups else warp[0]):
                    shared = max(stages * slice_bytes, (part + 4) * (columns + 8) * sum_bytes)
                    lingers = in_groups and stages == _MOST_STAGES
                    yield Tile(rows, columns, depth, *warp, multiplier, stages, lingers, part, shared, resident)


class Sizes(NamedTuple):
    rows: int
    columns: int
    groups: int
    depth: int


def _longer(a: float, b: float) -> float:
    """Of two things that overlap, but not perfectly."""
    return float((a**4 + b**4) ** 0.25)


def _cycles(size: Sizes, tile: Tile, splits: int, source: Loaded, weights: Loaded) -> float:
    blocks = ceil_div(size.rows, tile.rows) * ceil_div(size.columns, tile.columns) * size.groups * splits
    each, slices = ceil_div(blocks, hardware.least().multiprocessors), ceil_div(size.depth, splits * tile.depth)
    joining = (_LAUNCH + splits * size.rows * size.columns * size.groups / _SUMS_PER_CYCLE) * (splits > 1)
    area, sides = tile.rows * tile.columns, ((tile.rows, source), (tile.columns, weights))
    if tile.multiplier is Multiplier.pipeline:  # its loads take longer than its products
        term = source.width * (tile.rows * _PIPED_SOURCE + tile.columns * _PIPED_WEIGHTS)
        return each * (slices * tile.depth * term + area * _PIPED_RESULT + _PIPED_TILE) + _PIPED_LATENCY + joining
    products = area / (_TENSOR_PRODUCTS / source.width if tile.multiplier else _PRODUCTS)
    loads = sum(lines * max(side.width * _BYTE, _PACK / side.lanes) for lines, side in sides)
    term = _longer(products, loads) if tile.multiplier is Multiplier.warp_group else products + loads
    busy = slices * (tile.depth * term + _SLICE) + area * _RESULT
    alone = busy + slices * _SLICE_LATENCY / (tile.stages - 1) + _BLOCK_LATENCY
    return _longer(each * busy, ceil_div(each, tile.resident) * alone) + joining


def choose(size: Sizes, candidates: list[Tile], may_split: bool, source: Loaded, weights: Loaded) -> tuple[Tile, int]:
    def splits(tile: Tile) -> set[int]:
        """Those that give each multiprocessor a whole number of blocks."""
        blocks = max(ceil_div(size.rows, tile.rows) * ceil_div(size.columns, tile.columns) * size.groups, 1)
        most = size.depth // _SHORTEST_SPLIT * may_split
        counts = (0, 1, tile.resident, 2 * tile.resident)
        return {max(min(each * hardware.least().multiprocessors // blocks, most), 1) for each in counts}

    options = [(tile, count) for tile in candidates for count in sorted(splits(tile))]
    return min(options, key=lambda option: _cycles(size, option[0], option[1], source, weights))
