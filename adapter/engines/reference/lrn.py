"""Local response normalisation."""

from __future__ import annotations

import numpy as np

from adapter.core.problem import FORWARD, Direction
from adapter.engines.reference.definition import Arrays, defines
from adapter.primitives.lrn import LRN


def _window_sums(problem: LRN, values: np.ndarray, mirrored: bool = False) -> np.ndarray:
    for axis in problem._axes:
        reach = problem._reach(axis)[:: -1 if mirrored else 1]
        padded = np.pad(values, [reach if each == axis else (0, 0) for each in range(values.ndim)])
        values = np.lib.stride_tricks.sliding_window_view(padded, sum(reach) + 1, axis).sum(-1)
    return values


def _base(problem: LRN, src: np.ndarray) -> np.ndarray:
    return np.asarray(problem.k + problem._scaled_alpha * _window_sums(problem, src**2))


@defines(LRN, *FORWARD)
def forward(problem: LRN, src: np.ndarray) -> Arrays:
    return {"dst": src * _base(problem, src) ** -problem.beta}


@defines(LRN, Direction.backward)
def backward(problem: LRN, src: np.ndarray, diff_dst: np.ndarray, workspace: np.ndarray) -> Arrays:
    base = _base(problem, src)
    scaled = diff_dst * base**-problem.beta
    from_neighbours = _window_sums(problem, scaled * src / base, mirrored=True)
    return {"diff_src": scaled - 2 * problem._scaled_alpha * problem.beta * src * from_neighbours}
