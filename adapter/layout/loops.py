"""Turn any two descriptors into nests of loops that copy one to the other. Every engine's reorder starts here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from math import lcm
from typing import NamedTuple

from adapter.layout.desc import Dim, MemoryDesc


class Loop(NamedTuple):
    """`extent` steps, each moving this far in the source, the destination and the table of scales."""

    extent: int
    src: int
    dst: int
    scale: int = 0


class Nest(NamedTuple):
    """Loops, innermost in the destination first, and the offsets that they start from."""

    loops: tuple[Loop, ...]
    src: int = 0
    dst: int = 0
    scale: int = 0
    padding: int = 0  # zeros to write after each pass of the first loop
    zeros: bool = False  # it reads nothing and fills padding


def plan_loops(src: MemoryDesc, dst: MemoryDesc, scale_axis: int | None = None) -> list[Nest]:
    """Nests that between them write each element and each padding place of `dst` once."""
    if not dst.size:
        return []
    copies, fills = [], []
    for axis, size in enumerate(dst.shape):
        pair = _AxisPair(_dims_of(src, axis), _dims_of(dst, axis), int(axis == scale_axis))
        pieces, filled = list(pair.cover(0, size)), size
        inner = pair.dst[0]
        if size < dst.padded_shape[axis] and inner.stride == 1 and size % inner.extent:
            # The zeros that complete the innermost block go out with its values, in the same cache lines.
            last = pieces[-1]
            if len(last.loops) == 1 and last.loops[0].dst == 1:
                pieces[-1] = last._replace(padding=-size % inner.extent)
                filled += pieces[-1].padding
        copies.append(pieces)
        fills.append(filled)
    nests = [_join(pieces) for pieces in product(*copies)]
    return nests + padding_loops(dst, fills)


def plan_part(src: MemoryDesc, dst: MemoryDesc, axis: int, src_start: int, dst_start: int, count: int) -> list[Nest]:
    """Nests that copy `count` indices of one axis, and write no padding. The other axes have the same sizes."""
    covers = []
    for each, size in enumerate(dst.shape):
        starts = (src_start, dst_start) if each == axis else (0, 0)
        covers.append(
            _AxisPair(_dims_of(src, each), _dims_of(dst, each), 0, *starts).cover(0, count if each == axis else size)
        )
    return [_join(pieces) for pieces in product(*covers)] if src.size and dst.size else []


def padding_loops(dst: MemoryDesc, filled: Sequence[int]) -> list[Nest]:
    """Zero what lies past `filled` on any axis."""
    nests = []
    axes = [_AxisPair([], _dims_of(dst, axis), 0) for axis in range(dst.ndim)]
    for axis, padded in enumerate(dst.padded_shape):
        ranges = [*((0, end) for end in filled[:axis]), (filled[axis], padded)]
        ranges += [(0, end) for end in dst.padded_shape[axis + 1 :]]
        if filled[axis] < padded:
            covers = (pair.cover(*bounds) for pair, bounds in zip(axes, ranges, strict=True))
            nests += [_join(pieces)._replace(zeros=True) for pieces in product(*covers)]
    used = dst._dims[0].extent * dst._dims[0].stride if dst.dtype.bits == 1 and dst._dims else 1
    if dst.dtype.bits == 1 and used % 8:
        nests.append(Nest((Loop(-used % 8, 0, 1),), dst=used, zeros=True))
    return nests


def _dims_of(desc: MemoryDesc, axis: int) -> list[Dim]:
    dims = sorted(dim for dim in desc._dims if dim.axis == axis)
    return [dim for dim in dims if dim.extent > 1] or dims[:1]


class _AxisPair(NamedTuple):
    """One logical axis as each side stores it, finest dimension first."""

    src: list[Dim]
    dst: list[Dim]
    scale: int
    src_start: int = 0
    dst_start: int = 0

    @property
    def sides(self) -> tuple[tuple[list[Dim], int], ...]:
        return (self.src, self.src_start), (self.dst, self.dst_start)

    def at(self, index: int) -> tuple[int, int, int]:
        src, dst = (
            sum((first + index) // dim.weight % dim.extent * dim.stride for dim in dims) for dims, first in self.sides
        )
        return src, dst, index * self.scale

    def piece(self, start: int, steps: list[tuple[int, int]]) -> Nest:
        origin = self.at(start)
        loops = (
            Loop(extent, *(b - a for a, b in zip(origin, self.at(start + step), strict=True))) for extent, step in steps
        )
        return Nest(tuple(loops), *origin)

    def cover(self, start: int, end: int) -> Iterator[Nest]:
        """Split a range of indices into pieces on which both offsets are linear in the loop counters."""
        weights = sorted({1, *(dim.weight for dim in (*self.src, *self.dst))})
        is_shifted = any(first % dim.weight for dims, first in self.sides for dim in dims)
        if is_shifted or any(outer % inner for inner, outer in pairwise(weights)):
            yield from self.cover_unnested(start, end, weights)
            return
        while start < end:
            level = max(i for i, weight in enumerate(weights) if start % weight == 0 and start + weight <= end)
            stop = min(end, start - start % weights[level + 1] + weights[level + 1]) if weights[level + 1 :] else end
            count = (stop - start) // weights[level]
            whole = [(outer // inner, inner) for inner, outer in pairwise(weights[: level + 1])]
            piece = self.piece(start, [*whole, (count, weights[level])])
            # One step has no second point to take a stride from.
            yield piece._replace(loops=(Loop(1, 1, self.dst[0].stride),)) if count == 1 and not whole else piece
            start += count * weights[level]

    def cover_unnested(self, start: int, end: int, weights: list[int]) -> Iterator[Nest]:
        """Blocks that do not line up, such as 3 and 8, repeat their pattern at their common multiple."""
        period = lcm(*weights)
        blocks = [(first, dim.weight) for dims, first in self.sides for dim in dims if dim.weight > 1]
        cuts = {start, min(period, end)}.union(
            *(range(-first % size, min(period, end), size) for first, size in blocks)
        )
        for low, high in pairwise(sorted(cuts)):
            repeats, rest = divmod(end - low, period)
            if rest >= high - low:
                repeats, rest = repeats + 1, 0
            if repeats:
                yield self.piece(low, [(high - low, 1), (repeats, period)])
            if rest:
                yield self.piece(low + repeats * period, [(rest, 1)])


def _join(pieces: tuple[Nest, ...]) -> Nest:
    """The product of one piece per axis, with neighbouring loops merged where they form one."""
    padding = sum(piece.padding for piece in pieces)
    merged = [piece.loops[0] for piece in pieces if piece.padding]
    loops = [loop for piece in pieces if not piece.padding for loop in piece.loops if loop.extent > 1]
    for loop in sorted(loops, key=lambda loop: abs(loop.dst)):
        inner = merged[-1] if len(merged) > bool(padding) else None
        if inner and loop[1:] == tuple(stride * inner.extent for stride in inner[1:]):
            merged[-1] = inner._replace(extent=inner.extent * loop.extent)
        else:
            merged.append(loop)
    src, dst, scale = (sum(getattr(piece, side) for piece in pieces) for side in ("src", "dst", "scale"))
    return Nest(tuple(merged) or (Loop(1, 1, 1),), src, dst, scale, padding)
