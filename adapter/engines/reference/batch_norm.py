"""Batch normalisation. The statistics of an empty batch are 0."""

from __future__ import annotations

from typing import Any

import numpy as np

from adapter.core.problem import FORWARD, Direction
from adapter.engines.reference.definition import Arrays, by_channel, channel_sums, defines
from adapter.primitives.batch_norm import BatchNorm


def _mean(values: np.ndarray) -> np.ndarray:
    return by_channel(channel_sums(values) / max(values.size // values.shape[1], 1), values)


@defines(BatchNorm, *FORWARD)
def forward(problem: BatchNorm, src: np.ndarray, scale: Any = 1, shift: Any = 0, **given: np.ndarray) -> Arrays:
    mean = by_channel(given["mean"], src) if given else _mean(src)
    variance = by_channel(given["variance"], src) if given else _mean((src - mean) ** 2)
    dst = (src - mean) / np.sqrt(variance + problem.epsilon) * by_channel(scale, src) + by_channel(shift, src)
    return {
        "dst": np.maximum(dst, 0) if problem.fuse_bn_relu else dst,
        "mean": mean.ravel(),
        "variance": variance.ravel(),
    }


@defines(BatchNorm, Direction.backward)
def backward(
    problem: BatchNorm,
    src: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    diff_dst: np.ndarray,
    scale: Any = 1,
    dst: Any = 1,
) -> Arrays:
    deviation = np.sqrt(by_channel(variance, src) + problem.epsilon)
    normal, gradient = (src - by_channel(mean, src)) / deviation, np.where(dst > 0, diff_dst, 0)
    through_statistics = 0 if problem.use_global_stats else _mean(gradient) + normal * _mean(gradient * normal)
    diff_src = (gradient - through_statistics) * by_channel(scale, src) / deviation
    return {"diff_src": diff_src, "diff_scale": channel_sums(gradient * normal), "diff_shift": channel_sums(gradient)}
