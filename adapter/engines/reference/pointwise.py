"""The primitives that work element by element."""

from __future__ import annotations

import numpy as np

from adapter.core.problem import FORWARD, Direction
from adapter.engines.reference.algorithms import DERIVATIVES, FUNCTIONS
from adapter.engines.reference.definition import Arrays, by_channel, defines
from adapter.primitives.binary import Binarization
from adapter.primitives.broadcast import Broadcast
from adapter.primitives.depthwise import PRelu, ScaleShift
from adapter.primitives.eltwise import Eltwise
from adapter.primitives.sum import Sum


def _unbroadcast(gradient: np.ndarray, aligned: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    return np.asarray(gradient.sum(tuple(axis for axis, size in enumerate(aligned) if size == 1))).reshape(shape)


def _parameter_gradient(gradient: np.ndarray, desc: object) -> np.ndarray:
    shape: tuple[int, ...] = desc.shape  # type: ignore[attr-defined]
    return _unbroadcast(gradient, (1, *by_channel(np.empty(shape), gradient).shape), shape)


@defines(Eltwise, *FORWARD)
def eltwise(problem: Eltwise, src: np.ndarray) -> Arrays:
    return {"dst": FUNCTIONS[problem.algorithm](src, problem.alpha, problem.beta)}


@defines(Eltwise, Direction.backward)
def eltwise_backward(problem: Eltwise, src: np.ndarray, diff_dst: np.ndarray) -> Arrays:
    return {"diff_src": diff_dst * DERIVATIVES[problem.algorithm](src, problem.alpha, problem.beta)}


@defines(ScaleShift, *FORWARD)
def scale_shift(problem: ScaleShift, src: np.ndarray, scale: np.ndarray, shift: np.ndarray) -> Arrays:
    return {"dst": src * by_channel(scale, src) + by_channel(shift, src)}


@defines(ScaleShift, Direction.backward)
def scale_shift_backward(problem: ScaleShift, src: np.ndarray, scale: np.ndarray, diff_dst: np.ndarray) -> Arrays:
    return {
        "diff_src": diff_dst * by_channel(scale, src),
        "diff_scale": _parameter_gradient(diff_dst * src, problem.scale),
        "diff_shift": _parameter_gradient(diff_dst, problem.shift),
    }


@defines(PRelu, *FORWARD)
def prelu(problem: PRelu, src: np.ndarray, slope: np.ndarray) -> Arrays:
    return {"dst": np.where(src > 0, src, src * by_channel(slope, src))}


@defines(PRelu, Direction.backward)
def prelu_backward(problem: PRelu, src: np.ndarray, slope: np.ndarray, diff_dst: np.ndarray) -> Arrays:
    diff_src = np.where(src > 0, diff_dst, diff_dst * by_channel(slope, src))
    return {"diff_src": diff_src, "diff_slope": _parameter_gradient(diff_dst * np.minimum(src, 0), problem.slope)}


@defines(Sum, *FORWARD)
def scaled_sum(problem: Sum, **sources: np.ndarray) -> Arrays:
    return {"dst": np.asarray(sum(scale * x for scale, x in zip(problem.scales or (), sources.values(), strict=True)))}


@defines(Sum, Direction.backward)
def scaled_sum_backward(problem: Sum, diff_dst: np.ndarray) -> Arrays:
    return {f"diff_src{i}": scale * diff_dst for i, scale in enumerate(problem.scales or ())}


@defines(Broadcast, *FORWARD)
def broadcast(problem: Broadcast, src0: np.ndarray, src1: np.ndarray) -> Arrays:
    return {"dst": src0 + src1 if problem.algorithm == "add" else src0 * src1}


@defines(Broadcast, Direction.backward)
def broadcast_backward(problem: Broadcast, diff_dst: np.ndarray, **sources: np.ndarray) -> Arrays:
    return {
        f"diff_src{i}": _unbroadcast(diff_dst * sources.get(f"src{1 - i}", 1), problem._aligned(desc), desc.shape)
        for i, desc in enumerate(problem.srcs)
    }


@defines(Binarization, *FORWARD)
def binarize(problem: Binarization, src: np.ndarray, thresholds: np.ndarray) -> Arrays:
    return {"dst": src > by_channel(thresholds, src)}
