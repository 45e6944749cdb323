"""How Winograd's convolution is cut into tasks, and the cost model that `auto` asks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod

from adapter.core.config import current
from adapter.engines.cpu.convolution import direct_dot, dot_of, unfolds
from adapter.engines.cpu.patch import Sweep, choose_tile, duration, has_few_tasks, tile_count
from adapter.engines.cpu.tiling import ceil_div, even_piece, few_tasks, round_up
from adapter.engines.cpu.weighted import PER_WORD, Pass, pads_with_zeros
from adapter.engines.cpu.winograd_window import Window

_TRANSFORMED = 65536  # words of the source in one task, for the second-level cache
MOST_TRANSFORMED = 2 << 20  # however few tiles that leaves; with its patch, more would not be kept between calls
_FEWEST, _MOST = 24, 60  # tiles in one task
_HEAVY = 4 << 20  # bytes of weights, which every task fetches again, so that it should take the most tiles
_ALL = 96  # tiles so few that threads share out the outputs, so that each reads the weights that it has transformed
_TILE_CHANNELS = 64
_PASS = 16 << 20  # bytes of weights that a call transforms at a time
_FOUR_TILES = ((1, 1, 2, 2), (1, 1, 1, 4), (1, 1, 4, 1), (2, 1, 1, 2), (2, 1, 2, 1), (4, 1, 1, 1))
_TASK_PANELS = 0.5  # that take as long as starting a task and reading its transformed source again
_STAGING = 1.25  # times its estimate, to stage and transform a tile's source
_OUT_OF_STEP = 0.1  # of a task, by which threads miss each other's pace

# The cost model, in cycles of one core: for a vector of products, a vector of one tile's transform, and a vector of
# weights to pack; and the bytes of weights that a cycle fetches from the last cache or from memory, or transforms.
_PRODUCT = {"floats": 0.55, "bf16_pairs": 0.28, "pairs": 0.3, "quads": 0.125}
_UNFOLDED = 1.33  # times as long, for such short sums and their staging
_TRANSFORM = {2: 70, 4: 220}
_COMPACT = 125  # to transform nine vectors of weights in registers, and multiply four tiles by them
_PIXEL = 10  # whatever its channels: staging it, and finding its tile
_PACK, _CACHED, _BANDWIDTH, _REWRITTEN = 6, 14, 5, 2
_PACKING_TRANSFORMED = 8  # times as long for each vector, which passes through two new tensors
_BY_ROWS, _SHORT_SUMS = 20, 1.25  # bytes that a cycle transforms within a task, whose products take so much longer
_COLD = 9  # bytes of a thread's scratch that a cycle first writes: within a model, they come from memory
_CACHE = 12 << 20  # bytes; not the real size, since the choice changes how results are rounded
_SPILLED = 1 << 20  # words of a task's transformed source, of which the second-level cache keeps little
_MARGIN = 1.15  # on a window in pieces, whose time depends on how much of the last cache is free


def _fetch(size: float) -> float:
    return size / (_CACHED if size <= _CACHE else _BANDWIDTH)


def _vectors(work: Pass) -> int:
    """Of the weights of one tap."""
    return work.problem.groups * work.inputs * ceil_div(work.outputs, work.isa.lanes)


def _taps(work: Pass) -> int:
    return prod(axis.kernel for axis in work.axes)


def _fetch_taps(work: Pass) -> float:
    return _fetch(4 * _taps(work) * _vectors(work) * work.isa.lanes)


def _pixels(work: Pass) -> float:
    return work.descs[work.target].size / (work.problem.groups * work.outputs)


def _packing(work: Pass, runs: int) -> int:
    return 0 if work.problem.weights.format in ("any", "wino_fmt") else _PACK * runs * _vectors(work)


def direct_cost(work: Pass) -> float:
    dot, taps = direct_dot(work), _taps(work)
    padded_axes = work.axes if pads_with_zeros(work.problem, dot) else ()
    inside = prod(max(1 - (a.before + a.after) / (3 * a.out), 0.3) for a in padded_axes)
    weights, pixels = taps * _vectors(work), _pixels(work)
    fetch = _fetch(weights * work.isa.lanes * {"floats": 4, "bf16_pairs": 2}.get(dot, 1))
    padded = _UNFOLDED if unfolds(work) else round_up(work.inputs, 2) / work.inputs if dot == "pairs" else 1
    return _packing(work, taps) + max(pixels * weights * padded * inside * _PRODUCT[dot], fetch)


def _even_cuts(axes: Sequence[Sweep], threads: int) -> Iterator[list[int]]:
    """Tiles that cut one axis into a few pieces, and take whole rows or halves."""
    *outer, width = (axis.cycles for axis in axes)
    for i, extent in enumerate(outer):
        for size in sorted({ceil_div(extent, pieces) for pieces in range(1, min(extent, 5 * threads) + 1)}):
            for columns in (width, ceil_div(width, 2))[: 1 + (i == 2)]:
                yield [*[1] * i, size, *outer[i + 1 :], columns]


class Tasks:
    """Each takes some cycles of the window's axes through some panels of the weights, which are transformed already."""

    def __init__(self, work: Pass, window: Window) -> None:
        self.work, self.window, problem = work, window, work.problem
        self.dot = "floats" if problem.src.dtype.is_float else "pairs"
        self.words, self._per_group = ceil_div(work.inputs, PER_WORD[self.dot]), ceil_div(work.outputs, work.width)
        self.panels, self.tile_panels = problem.groups * self._per_group, self._tile_panels()
        self.pixel_words = self.words * ceil_div(self.tile_panels, self._per_group)
        self.tile_words = window.rows * window.side * window.piece_count * self.pixel_words  # of transformed source

    def _tile_panels(self) -> int:
        """Whole groups, or an equal part of one."""
        work, groups = self.work, self.work.problem.groups
        if work.outputs <= _TILE_CHANNELS:
            return self._per_group * even_piece(groups, _TILE_CHANNELS // max(work.outputs, work.inputs))
        wanted = even_piece(self._per_group, _TILE_CHANNELS // work.width)
        return max(n for n in range(1, wanted + 1) if groups == 1 or self._per_group % n == 0)

    def shared_panels(self, cycles: list[int]) -> int:
        """`tile_panels`, or fewer if there would be so few tasks that threads wait for each other."""
        tiles = tile_count(self.window.sweeps, cycles)
        if self.work.problem.groups > 1 or tiles * ceil_div(self.panels, self.tile_panels) >= few_tasks():
            return self.tile_panels

        def duration(panels: int) -> float:
            turns = ceil_div(tiles * ceil_div(self.panels, panels), current().threads)
            return turns * (panels + _TASK_PANELS) + panels / 4  # threads never quite keep pace

        return min(range(1, self.tile_panels + 1), key=duration)

    @property
    def _weight_bytes(self) -> float:
        return self.window.slots * _vectors(self.work) * self.work.isa.lanes * 4 / PER_WORD[self.dot]

    def _most_tiles(self) -> int:
        most = max(_FEWEST, min(_MOST, _TRANSFORMED // (self.window.slots * self.pixel_words)))
        if self._weight_bytes > _HEAVY * self.work.problem.groups:
            most = max(most, min(_MOST, MOST_TRANSFORMED // (2 * self.tile_words)))
        return most * (1 if self.window.is_planar else 2)

    @property
    def _room(self) -> int:
        return max(MOST_TRANSFORMED // self.tile_words, 1)

    def _tile_limits(self) -> tuple[int, int]:
        """For one task: as a rule, and if it could then take a whole image."""
        return min(self._most_tiles(), self._room), min(2 * self._most_tiles(), self._room)

    @cached_property
    def cycles(self) -> list[int]:
        window, cycles, (most, few) = self.window, [axis.cycles for axis in self.window.sweeps], self._tile_limits()
        per_cycle = max(window.tiles, 1) / max(prod(cycles), 1)
        most, few = round(most / per_cycle + 0.3), int(few / per_cycle)
        return choose_tile(window.sweeps, most, few if prod(cycles[1:]) <= few else most, 0)

    def shared_cycles(self) -> list[int]:
        """`cycles`, resized if there would be so few tasks that threads wait for each other."""
        work, axes, threads = self.work, self.window.sweeps, current().threads
        repeats = max(work.outputs / (self.tile_panels * work.width), 1)
        repeats = repeats if work.problem.groups == 1 else ceil_div(self.panels, self.tile_panels)
        if not has_few_tasks(axes, self.cycles, repeats, threads):
            return self.cycles
        room = max(self.transformed_words(self.cycles), _SPILLED) // self.transformed_words([1])
        tiles = [tile for tile in _even_cuts(axes, threads) if prod(tile) <= min(room, 2 * _MOST)]
        staging = _STAGING * repeats * self._sources / (self._products + self._results)
        return min(
            [self.cycles, *(tile for tile in tiles if tile_count(axes, tile) * repeats <= 12 * threads)],
            key=lambda tile: duration(axes, tile, repeats, threads, staging) + _OUT_OF_STEP * prod(tile),
        )

    def transformed_words(self, cycles: list[int]) -> int:
        """Of one task's source."""
        return prod(cycles) * self.window.interleaved * self.tile_words

    @property
    def round_words(self) -> int:
        """The words of all the pieces that are summed before their tiles are transformed back."""
        problem, words = self.work.problem, self.window.piece_count * self.words
        if self.dot == "floats" or self.window.m == 2:
            return words
        largest_product = problem._largest_sum // prod(problem._weights_shape[1:])
        return even_piece(words, (2**25 - 1) // (2 * 9 * largest_product))

    def fields(self, tile_panels: int, width: int) -> dict[str, int]:
        """Those of the plan that say how the weights come to be transformed."""
        return {}

    @property
    def cost(self) -> float:
        fetches = self._turns * _fetch(self._weight_bytes)
        running = max(self._products, fetches) + self._sources + self._results
        return _PACKING_TRANSFORMED * _packing(self.work, self.window.slots) + self._waiting * running

    @property
    def first_touch(self) -> float:
        """Of its scratch, where that is large. The other ways to run Winograd are taken to pay as much."""
        return 0

    @property
    def _turns(self) -> int:
        """That each weight is used in."""
        return tile_count(self.window.sweeps, self.cycles)

    @property
    def _waiting(self) -> int:
        """Twice as long, if there is only one task."""
        work = self.work
        return 2 if self.window.tiles < _FEWEST // 2 and work.problem.groups * work.outputs <= _TILE_CHANNELS else 1

    @property
    def _products(self) -> float:
        work, window = self.work, self.window
        idle = max(0.75 * work.isa.lanes / (work.inputs * window.piece_count), 1)  # a short sum is as slow to store
        return window.tiles * window.slots * _vectors(work) * idle * _PRODUCT[self.dot]

    def _transforms(self, points: int, words: int) -> float:
        per_point = self.window.tiles * self.work.problem.groups * _TRANSFORM[self.window.m] / self.window.side**2
        return per_point * points * ceil_div(words, self.work.isa.lanes)

    @property
    def _sources(self) -> float:
        window, lanes, pieces = self.window, self.work.isa.lanes, self.window.piece_count
        if self.words % lanes == 0 or pieces == 1:
            return self._transforms(window.slots, self.words)
        if self.pixel_words > self.words:  # of several groups, whose pieces straddle cache lines
            return self._transforms(window.slots, self.words) * (1 + lanes / 32)
        return self._transforms(window.rows * window.side, pieces * (self.words + lanes // 16))  # gathered into vectors

    @property
    def _spilled(self) -> float:
        """Bytes of transformed source that come back from the last cache."""
        return (self.transformed_words(self.cycles) > _SPILLED) * 4 * self.window.tiles * self.tile_words

    @property
    def _results(self) -> float:
        rounds = ceil_div(self.window.piece_count * self.words, self.round_words)
        points = self.window.rows * self.window.side
        return rounds * self._transforms(points, self.work.outputs) + _PIXEL * _pixels(self.work)


class TasksInPasses(Tasks):
    """Of narrow weights, which the call transforms for all its tasks."""

    def _tile_limits(self) -> tuple[int, int]:
        return self._most_tiles(), min(max(2 * self._most_tiles(), _ALL), self._room)

    def fields(self, tile_panels: int, width: int) -> dict[str, int]:
        most = _PASS // (4 * self.window.slots * self.words * width)
        return {"pass_panels": even_piece(self.panels, most, tile_panels)}

    @property
    def cost(self) -> float:
        work = self.work
        moving = self._weight_bytes / _REWRITTEN + (self._turns * self._weight_bytes + self._spilled) / _CACHED
        moving *= min(8 / work.isa.lanes, 1)  # processors with wider vectors move them as quickly
        margin = 1 if dot_of(work.problem, work.isa) == "pairs" else _MARGIN  # direct's pairs overrun their estimate
        running = self._products + moving + self._sources + self._results
        return _packing(work, _taps(work)) + margin * self._waiting * running


class TasksByRows(Tasks):
    """Of f32 weights, which each transforms for itself in winograd_products.c."""

    def _tile_limits(self) -> tuple[int, int]:
        most = min(max(_FEWEST + 6, min(_MOST, _SPILLED // (2 * self.tile_words))), max(self._room, _FEWEST // 2))
        return (most if self.window.is_planar else 2 * most,) * 2

    def fields(self, tile_panels: int, width: int) -> dict[str, int]:
        return {"by_rows": True}

    @property
    def first_touch(self) -> float:
        return 2 * 4 * self.transformed_words(self.cycles) / _COLD  # for two threads

    @property
    def cost(self) -> float:
        work, turns = self.work, max(self._turns, 2 if self.tile_panels == self.panels else 1)  # one for each thread
        moving = turns * self._weight_bytes / _BY_ROWS + self._spilled / _CACHED + _fetch_taps(work)
        if (size := work.descs[work.target].nbytes) > _CACHE and work.inputs < work.isa.lanes:
            moving += _fetch(size)  # so few products do not hide the stores, as the direct algorithm's do
        running = _SHORT_SUMS * (self._products + self._sources) + moving + 0.6 * self._results
        return _packing(work, _taps(work)) + self._waiting * running


class CompactTasks(Tasks):
    """Of four tiles, for winograd_compact.c."""

    @cached_property
    def cycles(self) -> list[int]:
        axes = self.window.sweeps
        shapes = ([min(n, max(a.cycles, 1)) for a, n in zip(axes, shape, strict=True)] for shape in _FOUR_TILES)
        return min(shapes, key=lambda cycles: tile_count(axes, cycles))

    def shared_cycles(self) -> list[int]:
        return self.cycles

    def fields(self, tile_panels: int, width: int) -> dict[str, int]:
        return {"compact": True}

    @property
    def cost(self) -> float:
        products = self._turns * max(_COMPACT * _vectors(self.work), _fetch_taps(self.work))
        return _packing(self.work, 9) + self._waiting * (products + 1.5 * (self._sources + self._results))
