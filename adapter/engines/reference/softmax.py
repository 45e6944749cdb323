"""Softmax."""

from __future__ import annotations

import numpy as np

from adapter.core.problem import FORWARD, Direction
from adapter.engines.reference.definition import Arrays, defines
from adapter.primitives.softmax import Softmax


@defines(Softmax, *FORWARD)
def forward(problem: Softmax, src: np.ndarray) -> Arrays:
    powers = np.exp(src - src.max(problem.axis, keepdims=True))
    return {"dst": powers / powers.sum(problem.axis, keepdims=True)}


@defines(Softmax, Direction.backward)
def backward(problem: Softmax, dst: np.ndarray, diff_dst: np.ndarray) -> Arrays:
    return {"diff_src": dst * (diff_dst - (dst * diff_dst).sum(problem.axis, keepdims=True))}
