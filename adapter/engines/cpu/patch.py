"""Cuts a convolution's target into tiles, and lays out the patch of the source that each one reads."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from heapq import heapreplace
from itertools import product, starmap
from math import ceil, prod
from typing import Any

from adapter.core.protocols import require
from adapter.engines.cpu.library import Kernel, constant
from adapter.engines.cpu.tiling import ceil_div, even_piece
from adapter.primitives.window import Axis, in_three_dimensions

_MOST_PIXELS = 1 << 14  # of a patch, however few positions that leaves in its tile
_TASK_POSITIONS = 6  # that take as long as starting a task and fetching its weights


@dataclass(frozen=True)
class Sweep:
    """One axis. Target position period * j + phase reads the source at stride * j plus its taps' offsets."""

    axis: Axis
    source: int
    target: int
    period: int
    stride: int
    phases: tuple[tuple[tuple[int, int], ...], ...]  # each one's taps, as (index in the weights, offset)

    @cached_property
    def offsets(self) -> list[int]:
        return sorted({offset for taps in self.phases for _, offset in taps}) or [0]

    @property
    def cycles(self) -> int:
        return ceil_div(self.target, self.period)

    @property
    def stays_inside(self) -> bool:
        return self.offsets[0] >= 0 and (self.cycles - 1) * self.stride + self.offsets[-1] < self.source

    def reaching(self, offsets: Sequence[int]) -> range:
        """The cycles for which some of these taps may lie in the source."""
        end = ceil_div(self.source - min(offsets), self.stride)
        return range(max(ceil_div(-max(offsets), self.stride), 0), min(end, self.cycles))

    def pieces(self, cycles: int, whole: bool = False) -> tuple[list[int], int]:
        """The starts and length of the ranges that a tile reads: one, or one per tap if they lie far apart."""
        span = (cycles - 1) * self.stride + 1
        together = self.offsets[-1] - self.offsets[0] + span
        return (self.offsets[:1], together) if whole or together <= len(self.offsets) * span else (self.offsets, span)


def sweeps(batch: int, axes: Sequence[Axis], widen: bool) -> list[Sweep]:
    """For N, D, H and W: from the wide side of the windows to the narrow one, or back."""
    result = []
    for axis in (Axis(batch, batch, 1), *in_three_dimensions(axes)):
        reaches = list(enumerate(range(-axis.before, axis.reach - axis.before, axis.dilation)))
        if not widen:
            result.append(Sweep(axis, axis.size, axis.out, 1, axis.stride, (tuple(reaches),)))
            continue
        phases: list[list[tuple[int, int]]] = [[] for _ in range(min(axis.stride, axis.size or 1))]
        for tap, reach in reaches:
            if reach % axis.stride < len(phases):
                phases[reach % axis.stride].append((tap, -(reach // axis.stride)))
        result.append(Sweep(axis, axis.out, axis.size, axis.stride, 1, tuple(map(tuple, phases))))
    return result


def patch_pixels(axes: Sequence[Sweep], cycles: Sequence[int]) -> int:
    return prod(len(starts) * length for starts, length in map(Sweep.pieces, axes, cycles))


def choose_tile(axes: Sequence[Sweep], fewest: int, most: int, pixels: int) -> list[int]:
    """Cycles on each axis, filled from the width outwards: `most` in all if the patch stays within `pixels`."""
    cycles = [1] * len(axes)
    for i in reversed(range(len(axes))):
        inner, whole = prod(cycles), max(axes[i].cycles, 1)
        cycles[i] = min(whole, max(most // inner, 1))
        while cycles[i] > 1:
            is_enough = (cycles[i] - 1) * inner >= fewest
            if patch_pixels(axes, cycles) <= (pixels if is_enough else max(16 * pixels, _MOST_PIXELS)):
                break
            cycles[i] = min(cycles[i] - 1, cycles[i] * 15 // 16)
        cycles[i] = even_piece(whole, cycles[i])
    return cycles


def tile_count(axes: Sequence[Sweep], cycles: Sequence[int]) -> int:
    return prod(ceil_div(axis.cycles, n) for axis, n in zip(axes, cycles, strict=True))


def has_few_tasks(axes: Sequence[Sweep], cycles: Sequence[int], repeats: float, threads: int) -> bool:
    """Whether threads would wait for each other. Each tile is done `repeats` times, the last perhaps in part."""
    is_cut = max(cycles) > 1 and prod(axis.cycles for axis in axes) > constant("block_rows")
    return is_cut and ceil(repeats) * tile_count(axes, cycles) <= 6 * threads


def duration(axes: Sequence[Sweep], tile: Sequence[int], repeats: float, threads: int, staging: float = 0) -> float:
    """In positions. As in threads.c, each thread takes its own share of the tasks, and then what the others have left.

    A position that it has not just done takes `staging` longer.
    """
    cuts = ([min(n, a.cycles - at) for at in range(0, a.cycles, n)] for a, n in zip(axes, tile, strict=True))
    tasks = list(product(enumerate(map(prod, product(*cuts))), range(ceil(repeats))))
    shares = [deque(tasks[len(tasks) * i // threads : len(tasks) * (i + 1) // threads]) for i in range(threads)]
    clocks = [(0.0, i, -1) for i in range(threads)]
    for _ in tasks:
        time, thread, last = clocks[0]
        (number, size), done = (shares[thread] or next(filter(None, shares[thread:] + shares))).popleft()
        time += min(repeats - done, 1) * (size + _TASK_POSITIONS) + staging * size * (number != last)
        heapreplace(clocks, (time, thread, number))
    return max(clocks)[0]


def share_evenly(axes: Sequence[Sweep], cycles: list[int], repeats: float, threads: int) -> list[int]:
    """Resize a tile's outermost axis, if it has few tasks."""
    if not has_few_tasks(axes, cycles, repeats, threads):
        return cycles
    i = next(i for i, count in enumerate(cycles) if count > 1)
    sizes = dict.fromkeys(even_piece(axes[i].cycles, cycles[i] * eighths // 8) for eighths in (8, 6, 11, 4, 16))
    tiles = ([*cycles[:i], size, *cycles[i + 1 :]] for size in sizes)
    return min(tiles, key=lambda tile: duration(axes, tile, repeats, threads))


@dataclass(frozen=True)
class Patch:
    """`pitch` words for each pixel; if `in_place`, they are the source's own."""

    axes: Sequence[Sweep]
    cycles: Sequence[int]
    pitch: int
    in_place: bool = False

    @cached_property
    def _pieces(self) -> list[tuple[list[int], int]]:
        return [axis.pieces(count, self.in_place) for axis, count in zip(self.axes, self.cycles, strict=True)]

    @cached_property
    def pitches(self) -> list[int]:
        staged = [len(starts) * length for starts, length in self._pieces]
        extents = [axis.source for axis in self.axes] if self.in_place else staged
        return [self.pitch * prod(extents[i + 1 :]) for i in range(len(extents))]

    def taps_along(self, i: int, phase: int) -> list[tuple[int, int, int]]:
        """A phase's taps on one axis, as (index in the weights, offset in the source, offset in the patch)."""
        (starts, length), words = self._pieces[i], prod(axis.axis.kernel for axis in self.axes[i + 1 :])
        places = {start: piece * length for piece, start in enumerate(starts)}
        return [
            (tap * words, offset, places.get(offset, offset - starts[0]) * self.pitches[i])
            for tap, offset in self.axes[i].phases[phase]
        ]

    def taps(self, phases: Sequence[int]) -> list[tuple[int, int]]:
        """A phase's taps, as (index in the weights, offset in the patch)."""
        found = [(0, 0)]
        for along in starmap(self.taps_along, enumerate(phases)):
            found = [(index + word, at + place) for index, at in found for word, _, place in along]
        return found

    def struct(self, kernel: Kernel, **fields: Any) -> dict[str, Any]:
        staged = 0 if self.in_place else self.pitches[0] * self._pieces[0][1]
        require(staged < 1 << 30, "one window reaches over too much of the source")
        axes = []
        for sweep, count, (starts, length), pitch in zip(
            self.axes, self.cycles, self._pieces, self.pitches, strict=True
        ):
            tile = count * min(sweep.period, max(sweep.target, 4))  # a stride may be far longer than the target
            sizes = (sweep.source, sweep.target, tile, sweep.period, sweep.stride)
            window = (sweep.axis.kernel, sweep.axis.dilation, sweep.axis.before)
            axes.append((*sizes, len(starts), length, pitch, kernel.table("int64_t", starts), *window))
        return {"axes": axes, "in_place": self.in_place, **fields}
