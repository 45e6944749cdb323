"""Lists which positions of a plane reach which, for the pooling kernels that follow lists."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from itertools import accumulate, groupby, product
from math import prod
from typing import NamedTuple

import numpy as np

from adapter.engines.cpu.tiling import ceil_div
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import Axis

_Taps = tuple[tuple[int, float], ...]  # offsets and weights


class Cell(NamedTuple):
    """Along one axis; see struct listed_cell."""

    source: int
    taps: _Taps
    divisor: int


def _window(problem: Pooling, axis: Axis, out: int) -> tuple[list[int], int]:
    """Its inputs, and a mean's divisor."""
    if problem.output_size is not None:
        inputs = list(range(out * axis.size // axis.out, ceil_div((out + 1) * axis.size, axis.out)))
        return inputs, len(inputs)
    start = out * axis.stride - axis.before
    taps = range(start, start + axis.reach, axis.dilation)
    inputs = [at for at in taps if 0 <= at < axis.size]
    padded = [at for at in taps if at < axis.size + axis.after or problem.divide_by_kernel]
    return inputs, max(len(padded if problem.algorithm == "avg_include_padding" else inputs), 1)


def _cell(taps: list[tuple[int, float]], divisor: int = 1) -> Cell:
    first = taps[0][0] if taps else 0
    return Cell(first, tuple((at - first, weight) for at, weight in taps), divisor)


def cells_along(problem: Pooling, axis: Axis, is_forward: bool) -> list[Cell]:
    windows = [_window(problem, axis, out) for out in range(axis.out)]
    if is_forward:
        return [_cell([(at, 1) for at in inputs], divisor) for inputs, divisor in windows]
    holders: list[list[tuple[int, float]]] = [[] for _ in range(axis.size)]
    for out, (inputs, divisor) in enumerate(windows):
        for at in inputs:
            holders[at].append((out, 1 / divisor))
    return list(map(_cell, holders))


def _outer(operation: np.ufunc, by_axis: Iterable[Iterable[float]]) -> np.ndarray:
    return np.ravel(reduce(operation.outer, [np.array(list(values)) for values in by_axis]))


def _offsets(by_axis: Iterable[Iterable[int]], steps: Iterable[int]) -> np.ndarray:
    return _outer(np.add, ([at * step for at in places] for places, step in zip(by_axis, steps, strict=True)))


def _steps(sizes: list[int], unit: int) -> list[int]:
    return [unit * prod(sizes[i + 1 :]) for i in range(len(sizes))]


def list_cells(
    problem: Pooling, is_forward: bool, block: int, whole_rows: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The cells of a plane, and their taps. Cells whose taps lie alike share them."""
    axes = [cells_along(problem, axis, is_forward) for axis in problem._axes]
    source_steps = _steps([axis.size if is_forward else axis.out for axis in problem._axes], block)
    target_steps, places = _steps(list(map(len, axes)), block), [list(range(len(cells))) for cells in axes]
    if whole_rows:
        axes[-1] = [_cell([(0, 1)])]
    pixels = [1] * len(axes[-1]) if is_forward else [len(list(alike)) for _, alike in groupby(axes[-1])]
    places[-1] = [0, *accumulate(pixels[:-1])]
    axes[-1] = [axes[-1][at] for at in places[-1]]

    kinds = [{taps: i for i, taps in enumerate(dict.fromkeys(cell.taps for cell in cells))} for cells in axes]
    taps, ends = [], [0]
    for kind in product(*kinds):
        offsets = _offsets(([at for at, _ in each] for each in kind), source_steps).astype(np.int32)
        weights = _outer(np.multiply, ([weight for _, weight in each] for each in kind)).astype(np.float32)
        taps.append(np.stack([offsets, weights.view(np.int32)], 1))
        ends.append(ends[-1] + len(offsets))
    numbers = ([known[cell.taps] for cell in cells] for known, cells in zip(kinds, axes, strict=True))
    kind_of = _offsets(numbers, _steps(list(map(len, kinds)), 1))
    divisors = _outer(np.multiply, ([cell.divisor for cell in cells] for cells in axes))
    fields = [
        _offsets(([cell.source for cell in cells] for cells in axes), source_steps),
        _offsets(places, target_steps),
        np.resize(pixels, len(kind_of)),
        np.take(ends, kind_of),
        np.take(ends, kind_of + 1),
        divisors if is_forward else _offsets(places, problem._code[0]) & 0xFF,
    ]
    return np.stack(fields, 1).astype(np.int32), np.concatenate(taps)
