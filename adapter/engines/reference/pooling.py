"""Pooling, one tap of every window at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from adapter.core.problem import FORWARD, Direction
from adapter.engines.reference.definition import Arrays, defines
from adapter.layout import DataType
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import Axis


def _positions(problem: Pooling, axis: Axis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each (tap, output): the input position, whether it exists, and whether a mean counts it."""
    out, tap = np.arange(axis.out), np.arange(axis.kernel)[:, None]
    if problem.output_size is not None:
        position = out * axis.size // axis.out + tap
        valid = position < -(-(out + 1) * axis.size // axis.out)
        return position, valid, valid
    position = out * axis.stride - axis.before + tap * axis.dilation
    valid = (position >= 0) & (position < axis.size)
    padded = (position < axis.size + axis.after) | problem.divide_by_kernel
    return position, valid, padded if problem.algorithm == "avg_include_padding" else valid


def _taps(problem: Pooling) -> Iterator[tuple[Any, Any, np.ndarray]]:
    """For each tap: the index of the outputs that have it, the index of their inputs, and those inputs' codes."""
    steps, dtype = problem._code
    per_axis = []
    for i, axis in enumerate(problem._axes):
        position, valid, _ = _positions(problem, axis)
        along = (-1, *[1] * (len(problem._axes) - 1 - i))
        taps = [(np.flatnonzero(ok), at[ok]) for at, ok in zip(position, valid, strict=True) if ok.any()]
        per_axis.append([(out.reshape(along), at.reshape(along)) for out, at in taps])
    for tap in product(*per_axis):
        outputs, inputs = zip(*tap, strict=True)
        code = np.asarray(sum(at * step for at, step in zip(inputs, steps, strict=True)))
        yield (..., *outputs), (..., *inputs), code.astype(np.uint8 if dtype is DataType.u8 else np.int32)


def _counts(problem: Pooling, which: int) -> np.ndarray:
    return np.asarray(reduce(np.multiply.outer, [_positions(problem, axis)[which].sum(0) for axis in problem._axes]))


@defines(Pooling, *FORWARD)
def forward(problem: Pooling, src: np.ndarray) -> Arrays:
    shape = (*src.shape[:2], *(axis.out for axis in problem._axes))
    if problem.algorithm != "max":
        total = np.zeros(shape)
        for outputs, inputs, _ in _taps(problem):
            total[outputs] += src[inputs]
        divisor = _counts(problem, 2).clip(1)
        return {"dst": (total + problem.zero_point * (divisor - _counts(problem, 1))) / divisor}
    none = 255 if problem._code[1] is DataType.u8 else -1
    best, winner, seen = np.full(shape, -np.inf), np.full(shape, none), np.zeros(shape, bool)
    for outputs, inputs, code in _taps(problem):
        x, old = src[inputs], best[outputs]
        wins = ~seen[outputs] | (x > old) | (np.isnan(x) & ~np.isnan(old))
        best[outputs], winner[outputs], seen[outputs] = (
            np.where(wins, x, old),
            np.where(wins, code, winner[outputs]),
            True,
        )
    return {"dst": best, "indices": winner, "workspace": winner}


@defines(Pooling, Direction.backward)
def backward(
    problem: Pooling, diff_dst: np.ndarray, workspace: np.ndarray, indices: np.ndarray | None = None
) -> Arrays:
    diff_src = np.zeros(problem.src.shape)
    record = workspace if indices is None else indices
    share = diff_dst / _counts(problem, 2).clip(1)
    for outputs, inputs, code in _taps(problem):
        is_max = problem.algorithm == "max"
        np.add.at(
            diff_src, inputs, np.where(record[outputs] == code, diff_dst[outputs], 0) if is_max else share[outputs]
        )
    return {"diff_src": diff_src}
