"""Chooses the tile of a product, and into how many parts its depth is split, by a model of their cycles."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from adapter.engines.cuda import hardware
from adapter.engines.cuda.threads import THREADS, ceil_div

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
# By the width of what tensor cores multiply, or 4 without them: a multiprocessor's products in a cycle, and the cycles
# that it takes to bring an element into shared memory.
_RATES = {4: (120, 0.12), 2: (1200, 0.04), 1: (2400, 0.02)}
_SLICE_LATENCY, _BLOCK_LATENCY, _LAUNCH = 700, 2500, 5000  # cycles
_RESULT_CYCLES, _SUMS_PER_CYCLE = 0.15, 200  # to store one; and how many the whole GPU writes and reads back
_SHORTEST_SPLIT = 128
_TABLE_BYTES = 10 * 1024  # the most shared memory that the kernel declares and the driver keeps, for a block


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
    uses_tensor_cores: bool
    stages: int
    part_rows: int
    shared_bytes: int
    resident: int


def tiles(source: Loaded, weights: Loaded, uses_tensor_cores: bool, sum_bytes: int) -> Iterator[Tile]:
    """Those that fit in a thread's registers and a block's shared memory."""
    width, skew = (source.width, 0) if uses_tensor_cores else (4, 4)
    for rows, columns, *warps in _SHAPES:
        sums, warp = rows * columns // THREADS * sum_bytes // 4, warps[uses_tensor_cores]
        resident = 1 if sums > 64 else 2
        room, spare = max(hardware.least().shared_bytes // resident - _TABLE_BYTES, 38 * 1024), 16 if sums == 64 else 40
        part = rows
        while (part + 4) * (columns + 4) * sum_bytes > room:
            part //= 2
        for depth in (128 // width, 64 // width, 32 // width)[not uses_tensor_cores :]:
            slice_bytes = depth * width * (rows + columns + 2 * skew)
            stages = min(room // slice_bytes, 3) if source.is_copied or weights.is_copied else 2
            held = source.registers(rows, depth) + weights.registers(columns, depth)
            if held <= spare and 2 * slice_bytes <= room and part >= warp[0] and sums <= 128:
                shared = max(stages * slice_bytes, (part + 4) * (columns + 4) * sum_bytes)
                yield Tile(rows, columns, depth, *warp, uses_tensor_cores, stages, part, shared, resident)


class Sizes(NamedTuple):
    rows: int
    columns: int
    groups: int
    depth: int


def _cycles(size: Sizes, tile: Tile, splits: int, source: Loaded, weights: Loaded) -> float:
    products, load = _RATES[source.width if tile.uses_tensor_cores else 4]
    blocks = ceil_div(size.rows, tile.rows) * ceil_div(size.columns, tile.columns) * size.groups * splits
    each, slices = ceil_div(blocks, hardware.least().multiprocessors), ceil_div(size.depth, splits * tile.depth)
    area = tile.rows * tile.columns
    loads = sum(lines * max(load, 0.2 / side.lanes) for lines, side in ((tile.rows, source), (tile.columns, weights)))
    busy = each * (slices * tile.depth * (area / products + loads) + area * _RESULT_CYCLES)
    waiting = ceil_div(each, tile.resident) * (slices * _SLICE_LATENCY + _BLOCK_LATENCY)
    joining = _LAUNCH + splits * size.rows * size.columns * size.groups / _SUMS_PER_CYCLE
    return float((busy**2 + waiting**2) ** 0.5 + joining * (splits > 1))


def choose(size: Sizes, candidates: list[Tile], may_split: bool, source: Loaded, weights: Loaded) -> tuple[Tile, int]:
    def splits(tile: Tile) -> set[int]:
        """Those that give each multiprocessor a whole number of blocks."""
        blocks = max(ceil_div(size.rows, tile.rows) * ceil_div(size.columns, tile.columns) * size.groups, 1)
        most = size.depth // _SHORTEST_SPLIT * may_split
        return {max(min(each * hardware.least().multiprocessors // blocks, most), 1) for each in (0, 1, 2, 3, 4, 6)}

    options = [(tile, count) for tile in candidates for count in sorted(splits(tile))]
    return min(options, key=lambda option: _cycles(size, option[0], option[1], source, weights))
