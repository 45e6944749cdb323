"""Cuts any window into the pieces that Winograd multiplies: three taps on each of one or two axes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple

from adapter.engines.cpu.library import Kernel, type_code
from adapter.engines.cpu.patch import Patch, Sweep
from adapter.layout import DataType

SIDES = (4, 2)  # of a tile of targets
_POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}  # and infinity
_INTEGER_MATRICES = {  # that transform the weights; winograd.c has the other two transforms
    2: [[-2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]],
    4: [[6, 0, 0], [1, 1, 1], [1, -1, 1], [1, 2, 4], [1, -2, 4], [0, 0, 6]],
}
_MOST_INTERLEAVED = 64  # tiles, in the period of a dilated window


class Cut(NamedTuple):
    """A piece on one axis. Without its last tap it is zero at infinity, and without its first, at 0."""

    offset: int  # in the source
    taps: tuple[int | None, ...]  # in the weights
    points: range


def _single_taps(sweep: Sweep) -> list[Cut]:
    return [Cut(offset, (None, tap, None), range(1)) for tap, offset in sweep.phases[0]]


def _triples(sweep: Sweep, m: int) -> list[Cut]:
    """A piece's taps are as far apart as its targets' sources are."""
    taps, stride = sorted(sweep.phases[0], key=lambda tap: tap[1]), sweep.stride
    triples = [taps[i::stride][:3] for i in range(len(taps)) if i % (3 * stride) < stride]
    pairs_are_whole = {len(triple) for triple in triples} == {1, 2, 3}  # Window.pieces can order only two kinds
    cuts = []
    for triple in triples:
        indices, offset = [tap for tap, _ in triple], triple[0][1]
        if len(triple) == 1:
            cuts.append(Cut(offset - stride * sweep.axis.dilation, (None, *indices, None), range(1, m + 1)))
        else:
            cuts.append(Cut(offset, (*indices, None)[:3], range(m + 1 + (len(triple) == 3 or pairs_are_whole))))
    return cuts


def _gain(sweep: Sweep, m: int) -> float:
    """How many times fewer products a transform of this axis leaves."""
    if sweep.stride > 1 < sweep.axis.dilation or sweep.axis.dilation > _MOST_INTERLEAVED:
        return 0
    return (
        min(m, sweep.target / sweep.axis.dilation) * sweep.axis.kernel / sum(len(c.points) for c in _triples(sweep, m))
    )


def _best_axes(sweeps: Sequence[Sweep], m: int) -> list[int]:
    """The two at most that are worth transforming. Later ones are nearer in memory."""
    gains = {i: _gain(sweeps[i], m) for i in (3, 2, 1)}
    axes = sorted((i for i, gain in gains.items() if gain > 1), key=lambda i: -gains[i])[:2]
    return sorted(axes if prod(sweeps[i].axis.dilation for i in axes) <= _MOST_INTERLEAVED else axes[:1])


class Window:
    """For F(m, 3) on the `transformed` axes, of which the first is the batch's if there is only one."""

    def __init__(self, sweeps: Sequence[Sweep], m: int, axes: Sequence[int]) -> None:
        self.m, self.is_planar, self.transformed = m, len(axes) == 2, (0, *axes)[-2:]
        self.rows, self.side = m + 2 if self.is_planar else 1, m + 2
        self.cuts = [_triples(sweep, m) if i in axes else _single_taps(sweep) for i, sweep in enumerate(sweeps)]
        self.sweeps = [self._in_tiles(sweep, self.cuts[i]) if i in axes else sweep for i, sweep in enumerate(sweeps)]
        self.interleaved = prod(sweeps[i].axis.dilation for i in axes)  # tiles in one cycle
        self.piece_count = prod(map(len, self.cuts))
        self.slots = prod(sum(len(cut.points) for cut in cuts) for cuts in self.cuts)  # products for one tile

    def _in_tiles(self, sweep: Sweep, cuts: list[Cut]) -> Sweep:
        step, period = sweep.stride * sweep.axis.dilation, self.m * sweep.axis.dilation
        starts = [cut.offset for cut in cuts]
        offsets = range(min(starts), max(starts) + (self.m + 1) * step + sweep.axis.dilation)
        return replace(sweep, period=period, stride=self.m * step, phases=(tuple(enumerate(offsets)),))

    @property
    def tiles(self) -> int:
        return prod(
            each.target // each.period * each.axis.dilation + min(each.target % each.period, each.axis.dilation)
            if each.period > 1
            else each.target
            for each in self.sweeps
        )

    @cached_property
    def pieces(self) -> list[tuple[Cut, ...]]:
        """In an order that keeps together those that are not zero at any one point."""
        down, across = self.transformed
        most = [max(len(cut.points) for cut in cuts) for cuts in self.cuts]
        order: list[tuple[bool, ...]] = [(True, False), (True, True), (False, True), (False, False)]
        return sorted(
            product(*self.cuts),
            key=lambda cuts: order.index(tuple(len(cuts[i].points) == most[i] for i in (down, across))),
        )

    def _points(self) -> list[tuple[int, int, int]]:
        down, across = self.transformed
        ranges = []
        for y, x in product(range(self.rows), range(self.side)):
            live = [i for i, cuts in enumerate(self.pieces) if y in cuts[down].points and x in cuts[across].points]
            ranges.append((live[0], live[-1] + 1) if live else (0, 0))
        slots = accumulate((end - first for first, end in ranges), initial=0)
        return [(*pieces, slot) for pieces, slot in zip(ranges, slots, strict=False)]

    def _taps(self, cuts: tuple[Cut, ...], chosen: dict[int, int]) -> int:
        index = 0
        for i, (cut, sweep) in enumerate(zip(cuts, self.sweeps, strict=True)):
            if (tap := cut.taps[chosen.get(i, 1)]) is None:
                return -1
            index = index * sweep.axis.kernel + tap
        return index

    def struct(self, kernel: Kernel, patch: Patch, dtype: DataType, **fields: Any) -> dict[str, Any]:
        """Its `struct winograd_weights_plan`, for weights of this type."""
        places = [{offset: place for _, offset, place in patch.taps_along(i, 0)} for i in range(4)]
        (down, across), points = self.transformed, _POINTS[self.m]
        pieces = [
            {
                "place": sum(along[cut.offset] for along, cut in zip(places, cuts, strict=True)),
                "taps": [[self._taps(cuts, {down: y, across: x}) for x in range(3)] for y in range(3)],
                "first": [cuts[i].points.start for i in self.transformed],
                "end": [cuts[i].points.stop for i in self.transformed],
            }
            for cuts in self.pieces
        ]
        matrix = [[p**k / prod(p - q for q in points if q != p) for k in range(3)] for p in points] + [[0, 0, 1]]
        return fields | {
            "rows": self.rows,
            "side": self.side,
            "type": type_code(dtype),
            "matrix": matrix if dtype.is_float else _INTEGER_MATRICES[self.m],
            "taps": prod(sweep.axis.kernel for sweep in self.sweeps),
            "slots": self.slots,
            "piece_count": len(pieces),
            "pieces": kernel.table("struct window_piece", pieces),
            "points": self._points(),
        }


def windows_for(sweeps: Sequence[Sweep]) -> list[Window]:
    """Those that need fewer products than the direct algorithm. F(2,3) on one axis would gain too little."""
    windows = (Window(sweeps, m, axes) for m in SIDES if (axes := _best_axes(sweeps, m)))
    return [window for window in windows if window.is_planar or window.m == 4]
