"""Cuts pooling's target into tiles. A tile has several rows only if they are whole, and likewise blocks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from adapter.engines.cpu.tiling import ceil_div, even_piece, few_tasks, round_up, shared_piece
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import Axis, in_three_dimensions

_TILE = 4096  # elements of the target that wait in scratch to be streamed
_STAGED = 16384  # elements of the source that a tile of planes aims to stage


class Tile(NamedTuple):
    blocks: int
    lanes: int
    rows: int
    columns: int


def joined_axes(problem: Pooling) -> list[Axis]:
    """Inner axes that are pooled whole join the one before them."""
    axes = list(problem._axes)
    while len(axes) > 1 and axes[-1].out == 1 and problem.output_size is None:
        *_, outer, inner = axes
        if inner.kernel != inner.size or inner.before or inner.dilation > 1 or outer.dilation > 1:
            break
        size, _, kernel, stride, _, before, after = (value * inner.size for value in outer)
        axes[-2:] = [Axis(size, outer.out, kernel, stride, 1, before, after)]
    return axes


@dataclass(frozen=True)
class Gather:
    """One direction of a problem: each position of the target reduces some of the source's."""

    problem: Pooling
    is_forward: bool
    vector: int  # lanes

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return in_three_dimensions(joined_axes(self.problem))

    @cached_property
    def target(self) -> list[int]:
        return [axis.out if self.is_forward else axis.size for axis in self.axes]

    def box(self, rows: int, columns: int) -> list[int]:
        """The most source positions on each axis that a tile spans."""
        return [self._extent(axis, count) for axis, count in zip(self.axes, (1, rows, columns), strict=True)]

    def _extent(self, axis: Axis, targets: int) -> int:
        source, target = (axis.size, axis.out) if self.is_forward else (axis.out, axis.size)
        if targets >= target:
            return source
        if self.problem.output_size is not None:
            return min(source, ceil_div(targets * source, target) + 1)
        if self.is_forward:
            return min(source, (targets - 1) * axis.stride + axis.reach)
        return min(source, (targets + axis.reach - 2) // axis.stride + 1)

    def tile_in_place(self, block: int, is_staged: bool) -> Tile:
        (depth, height, width), (batch, channels, *plane) = self.target, self.problem.src.shape
        taps = prod(axis.kernel for axis in self.axes) if self.is_forward else 1
        pixels, images = depth * height * width, batch * ceil_div(channels, block)
        lanes = even_piece(block, 512, 4 * self.vector) if pixels * images < 16 else block
        room = min(_TILE if is_staged else 8 * _TILE, max(pixels * images * block // few_tasks(), _TILE))
        budget = max(room * 16 // max(taps, 16) // lanes, 1)
        if depth > 1 or lanes < block or pixels > 2 * budget:
            columns = even_piece(width, max(budget, 4) if width > 4 * budget else width)
            others = images * depth * ceil_div(block, lanes) * ceil_div(width, columns)
            return Tile(1, lanes, shared_piece(height, budget // width, 1, others), columns)
        # Each row of targets goes through all the blocks, which is against the order of memory, so take few.
        most = _TILE // (lanes * prod(plane)) if self.is_forward and height > 1 else budget
        takes_fours = lanes < 4 * self.vector and height < 6 and 2 * pixels <= budget
        blocks = round_up(max(min(budget // pixels, most), 1), 4 if takes_fours else 1)
        return Tile(blocks, lanes, shared_piece(height, height, 1, images) if blocks == 1 else height, width)

    def deepened(self, tile: Tile) -> Tile:
        """With a few rows, to share the source's between them, if that leaves the threads enough tasks."""
        depth, height, width = self.target
        rows = min(4, ceil_div(2 * self.problem.src.shape[0] * depth * height, few_tasks()))
        return tile._replace(rows=max(tile.rows, even_piece(height, rows))) if tile.columns == width else tile

    def for_separating(self, tile: Tile, block: int) -> Tile:
        """Whole pixels. Each cut of a row folds again the columns that its windows share."""
        width = self.axes[2]
        fewest = min(4 * (width.kernel - width.stride), _STAGED * 4 // block)
        return tile._replace(lanes=block, columns=even_piece(self.target[2], max(tile.columns, fewest)))

    def tile_of_strips(self) -> Tile:
        """Strips run down the rows of one plane, or if those are few, down the same row of many."""
        (depth, height, width), (_, high, wide) = self.target, self.axes
        room = min(_STAGED if self.is_forward else _STAGED // 2, max(self.problem.src.size // few_tasks(), _TILE))
        planes = room // (high.size * wide.size)
        if planes > 1 and depth == 1:
            return Tile(planes, 1, height, width)
        rows = even_piece(height, room * height // (high.size * wide.size))
        return Tile(1, 1, rows, even_piece(width, room, 2 * self.vector) if rows == 1 else width)

    def tile_of_planes(self) -> Tile:
        def staged(rows: int, columns: int) -> int:
            return max(prod(self.box(rows, columns)), rows * columns) * self.vector

        _, rows, columns = _, height, width = self.target
        while rows > 1 and staged(rows, columns) > _STAGED:
            rows = rows * 7 // 8
        while columns > 1 and staged(rows, columns) > max(8 * _STAGED, 2 * staged(1, 1)):
            columns = columns * 7 // 8
        rows, columns = even_piece(height, rows), even_piece(width, columns)
        groups = 4 if width < 16 and 4 * staged(rows, columns) <= _STAGED else 1  # short rows cannot fill the pipeline
        return Tile(groups * self.vector, 1, rows, columns)

    def tile_of_slices(self, block: int) -> Tile:
        """Two vectors of each pixel, or on small planes four."""
        tile, vectors = self.tile_of_planes(), 4 if prod(self.target) <= 256 else 2
        return tile._replace(blocks=1, lanes=min(block, vectors * self.vector))
