"""Concat and shuffle."""

from __future__ import annotations

import numpy as np

from adapter.core.problem import FORWARD, Direction
from adapter.engines.reference.definition import Arrays, defines
from adapter.primitives.concat import Concat
from adapter.primitives.shuffle import Shuffle


@defines(Concat, *FORWARD)
def concat(problem: Concat, **sources: np.ndarray) -> Arrays:
    return {"dst": np.concatenate(list(sources.values()), problem.axis)}


@defines(Concat, Direction.backward)
def concat_backward(problem: Concat, diff_dst: np.ndarray) -> Arrays:
    ends = np.cumsum([desc.shape[problem.axis] for desc in problem.srcs])
    return {f"diff_src{i}": part for i, part in enumerate(np.split(diff_dst, ends, problem.axis))}


def _sources(problem: Shuffle) -> np.ndarray:
    return np.arange(problem.src.shape[problem.axis]).reshape(problem.groups, -1).T.ravel()


@defines(Shuffle, *FORWARD)
def shuffle(problem: Shuffle, src: np.ndarray) -> Arrays:
    return {"dst": src.take(_sources(problem), problem.axis)}


@defines(Shuffle, Direction.backward)
def shuffle_backward(problem: Shuffle, diff_dst: np.ndarray) -> Arrays:
    return {"diff_src": diff_dst.take(_sources(problem).argsort(), problem.axis)}
