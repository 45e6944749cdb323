"""Plans one implicit GEMM: target(row, column) = chain(sum over depth of source(row, depth) * weights(depth, column)).

A row and a depth are each a lead index and up to three spatial ones. A product's chain runs over the axes (the row's
lead, group, column, pixel, split).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from adapter.core.protocols import require
from adapter.engines.cuda.chain import Chain, Operand, sums
from adapter.engines.cuda.launch import BUSY_BLOCKS, THREADS, Launch, Step, blocks_for, ceil_div, divisor, scratch
from adapter.engines.cuda.sources import constant
from adapter.layout import DataType

LEAD, GROUP, COLUMN, PIXEL, SPLIT = range(5)
_NARROW_GROUP = 8  # columns
_SHORTEST_SPLIT = 256
_FEWEST_LARGE_TILES = 128  # about one for each multiprocessor


class Run(NamedTuple):
    """`extent` steps, each moving this far in the source and the weights."""

    extent: int
    source: int = 0
    weights: int = 0


_ONCE = Run(1)


class Walk(NamedTuple):
    """One spatial axis: row r and tap t read the source at r * row_step + t * tap_step - before, if that is inside."""

    size: int = 1
    before: int = 0
    rows: int = 1
    row_step: int = 0
    taps: int = 1
    tap_step: int = 0
    source: int = 0  # the stride of a position
    weights: int = 0  # of a tap
    pixels: int = 0  # of a row, in the target's pixels


class Factor(NamedTuple):
    name: str
    dtype: DataType
    zero_point: int = 0


@dataclass(frozen=True)
class Product:
    source: Factor
    weights: Factor
    rows: Run
    depth: Run
    columns: Run
    groups: Run = _ONCE
    walks: Sequence[Walk] = ()
    first_weight: int = 0
    first_pixel: int = 0
    overflows: bool = False  # integer sums may pass s32

    @property
    def row_count(self) -> int:
        return self.rows.extent * prod(walk.rows for walk in self.walks)

    @property
    def depth_count(self) -> int:
        return self.depth.extent * prod(walk.taps for walk in self.walks)

    def fields(self) -> dict[str, Any]:
        """Those of `product_plan` that describe the two matrices."""
        require(all(walk.size < 2**31 for walk in self.walks), "a spatial axis is past the limit of 2**31 - 1")
        walks = [*[Walk()] * (3 - len(self.walks)), *self.walks]
        rows = [(self.rows.extent, self.rows.source, 0)]
        rows += [(each.rows, each.row_step * each.source, each.pixels) for each in walks]
        depth = [self.depth, *((each.taps, each.tap_step * each.source, each.weights) for each in walks)]
        (row_side, row_stride, _), (depth_side, depth_stride, weights_stride) = (
            _side(rows, [each.row_step for each in walks]),
            _side(depth, [each.tap_step for each in walks]),
        )
        is_grouped = self.is_narrow and self.groups.source < row_stride
        return {
            "source_type": constant(self.source.dtype),
            "weights_type": constant(self.weights.dtype),
            "source_zero": self.source.zero_point,
            "weights_zero": self.weights.zero_point,
            "source_along_rows": not is_grouped if self.is_narrow else row_stride <= depth_stride,
            "weights_along_columns": self.columns.weights <= weights_stride,
            "sizes": [each.size for each in walks],
            "before": [each.before % 2**32 for each in walks],
            "first_source": -sum(each.before * each.source for each in walks) % 2**64,
            "first_weight": self.first_weight,
            "first_pixel": self.first_pixel,
            "columns": self.columns.extent,
            "column_stride": self.columns.weights,
            "groups": self.groups.extent,
            "group_source": self.groups.source,
            "group_weights": self.groups.weights,
            "rows": row_side,
            "depth": depth_side,
        }

    @property
    def is_narrow(self) -> bool:
        return self.groups.extent > 1 and self.columns.extent < _NARROW_GROUP

    def _cut(self) -> tuple[str, list[int], int]:
        """The kernel; the rows, columns and groups in its units; and the threads that each unit takes."""
        rows, columns, groups = self.row_count, self.columns.extent, self.groups.extent
        if self.is_narrow:
            return "narrow_groups", [rows, columns, ceil_div(groups, 4)], 1
        large = [ceil_div(rows, 128), ceil_div(columns, 128), groups]
        is_busy = prod(large) * max(self.depth_count // 4096, 1) >= _FEWEST_LARGE_TILES  # a long depth can be split
        if min(rows, columns) > 64 and is_busy and not self.overflows:
            return "large_tiles", large, THREADS
        return "small_tiles", [ceil_div(rows, 64), ceil_div(columns, 64), groups], THREADS

    def steps(self, chain: Chain, target: Operand, splits: int = 1) -> list[Step]:
        name, extents, threads = self._cut()
        arguments: list[str | None] = [self.source.name, self.weights.name]
        axes = [GROUP, PIXEL, LEAD, COLUMN, SPLIT] if self.is_narrow else [COLUMN, PIXEL, LEAD, GROUP, SPLIT]
        types = {self.source.dtype, self.weights.dtype, *(each.dtype for each in (*chain.operands, target))}
        if self.source.dtype.is_integer:
            variant = "wide" if self.overflows else "integer"
        else:
            variant = "f32" if types == {DataType.f32} else "mixed"
        count, tile_depth = prod(extents) * splits * threads, constant("tile_depth")
        fields = self.fields() | {
            "target_along_rows": target.strides[COLUMN] != 1,
            "split_depth": ceil_div(self.depth_count, splits * tile_depth) * tile_depth,
            "count": count,
            "extents": list(map(divisor, extents)),
            "chain": chain.struct(target, axes, arguments),
        }
        return [Launch(f"convolution.{name}", variant, blocks_for(count), arguments, "product", **fields)]

    def split_steps(self, target: Operand) -> list[Step]:
        """For a long depth and few results, as in a weight gradient: parts of it side by side, then their sum."""
        _, extents, threads = self._cut()
        splits = min(BUSY_BLOCKS // max(blocks_for(prod(extents) * threads), 1), self.depth_count // _SHORTEST_SPLIT)
        if splits <= 1:
            return self.steps(Chain(), target)
        shape = (self.rows.extent, self.groups.extent, self.columns.extent, self.row_count // self.rows.extent)
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, target.strides, strict=False))
        parts = Operand("parts", DataType.f32, (*target.strides[:SPLIT], span))
        joined = sums(Chain.of(parts), (*shape, splits), target)
        return [scratch(parts.name, 4 * span * splits), *self.steps(Chain(), parts, splits), *joined]


def _side(loops: Sequence[tuple[int, int, int]], steps: list[int]) -> tuple[dict[str, Any], int, int]:
    """A `side` of plans.h, and its fastest strides in the source and the weights. The lead is first in `loops`."""
    moving = [loop for loop in loops[:0:-1] if loop[0] > 1]
    lead_is_fastest = loops[0][0] > 1 and (not moving or loops[0][1] < abs(moving[0][1]))
    fastest = loops[0] if lead_is_fastest else moving[0] if moving else (1, 2**62, 2**62)
    extents, source, other = zip(*loops, strict=True)
    side = {
        "count": prod(extents),
        "lead_is_fastest": lead_is_fastest,
        "extents": list(map(divisor, extents)),
        "source": [stride % 2**64 for stride in source],
        "other": other,
        "steps": [step % 2**32 for step in steps],
    }
    return side, abs(fastest[1]), abs(fastest[2])


def matrix(name: str, row: int, column: int = 1, dtype: DataType = DataType.f32) -> Operand:
    """An operand of a product that has no groups or pixels."""
    return Operand(name, dtype, (row, 0, column, 0, 0))
