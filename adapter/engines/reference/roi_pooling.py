"""Pooling of regions of interest, one bin at a time."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from adapter.core.problem import FORWARD, Direction
from adapter.engines.reference.definition import Arrays, defines
from adapter.primitives.roi_pooling import ROIPooling


def _bins(corners: np.ndarray, scale: float, bins: int, size: int) -> list[slice]:
    scaled = np.nan_to_num(corners.astype(np.float32) * np.float32(scale)).astype(float).clip(-(2**30), 2**30)
    first, last = (int(math.copysign(math.floor(abs(x) + 0.5), x)) for x in scaled)
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(bins))
    low, high = ((rounded(edges).astype(int) + first).clip(0, size) for rounded in (np.floor, np.ceil))
    return list(map(slice, low[:-1], high[1:]))


def _samples(corners: np.ndarray, count: int, size: int) -> list[Any]:
    """Each sample's two neighbours and their weights; none if it is outside."""
    low, high = corners
    places = (low + (high - low) * np.arange(count) / (count - 1) if count > 1 else np.array([(low + high) / 2])) * (
        size - 1
    )
    return [[(math.floor(at), 1 - at % 1), (math.ceil(at), at % 1)] if 0 <= at <= size - 1 else [] for at in places]


@defines(ROIPooling, *FORWARD)
def forward(problem: ROIPooling, src: np.ndarray, rois: np.ndarray) -> Arrays:
    dst = np.zeros(problem.arguments(Direction.forward_inference)[1]["dst"].shape)
    for out, roi in zip(dst, problem._live(rois), strict=False):
        planes, axes = src[int(roi[0])], list(zip((roi[2::2], roi[1::2]), dst.shape[2:], src.shape[2:], strict=True))
        if problem.algorithm == "max":
            rows, columns = (_bins(corners, problem.spatial_scale, *sizes) for corners, *sizes in axes)
        else:
            rows, columns = (_samples(*axis) for axis in axes)
        for h, w in np.ndindex(dst.shape[2:]):
            y: Any = rows[h]
            x: Any = columns[w]
            if problem.algorithm == "bilinear":
                out[:, h, w] = sum(planes[:, i, k] * a * b for i, a in y for k, b in x)
            elif planes[:, y, x].size:
                out[:, h, w] = planes[:, y, x].max((1, 2))
    return {"dst": dst}
