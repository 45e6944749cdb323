"""Convolution and its kin, one tap at a time. f64 holds their integer sums exactly."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import require
from adapter.engines.reference.algorithms import FUNCTIONS
from adapter.engines.reference.definition import Arrays, by_channel, channel_sums, defines
from adapter.layout import DataType
from adapter.primitives import post
from adapter.primitives.weighted import UNIT, Weighted
from adapter.primitives.window import Axis


def _taps(axes: Sequence[Axis]) -> Iterator[tuple[Any, Any, Any]]:
    """For each tap: its index in the weights, and the indices of the narrow and the wide positions that it joins."""
    per_axis: list[Any] = []
    for axis in axes:
        wide = np.arange(axis.out) * axis.stride - axis.before + np.arange(axis.kernel)[:, None] * axis.dilation
        inside = (wide >= 0) & (wide < axis.size)
        per_axis.append([(tap, np.flatnonzero(inside[tap]), wide[tap][inside[tap]]) for tap in range(axis.kernel)])
    for taps in product(*per_axis):
        tap, narrow, reached = ([each[side] for each in taps] for side in range(3))
        yield (..., *tap), (..., *np.ix_(*narrow)), (..., *np.ix_(*reached))


def _grouped(array: np.ndarray, groups: int, axis: int = 1) -> np.ndarray:
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def _slide(source: np.ndarray, weights: np.ndarray, axes: Sequence[Axis], groups: int, widen: bool) -> np.ndarray:
    """From the wide side to the narrow one, or back."""
    channels = weights.shape[1] * groups if widen else weights.shape[0]
    result = np.zeros((len(source), channels, *(axis.size if widen else axis.out for axis in axes)))
    target, source, weights = _grouped(result, groups), _grouped(source, groups), _grouped(weights, groups, 0)
    for tap, narrow, wide in _taps(axes):
        if widen:
            target[wide] += np.einsum("ngo...,goi->ngi...", source[narrow], weights[tap], optimize=True)
        else:
            target[narrow] += np.einsum("ngi...,goi->ngo...", source[wide], weights[tap], optimize=True)
    return result


def _apply(post_op: post.PostOp, x: np.ndarray, given: Arrays) -> Any:
    match post_op:
        case post.Sum():
            return x + post_op.scale * (given["residual"] - post_op.zero_point)
        case post.Eltwise():
            return FUNCTIONS[post_op.algorithm](x, post_op.alpha, post_op.beta)
        case post.ScaleShift():
            return x * by_channel(given["scale"], x) + by_channel(given["shift"], x)
        case post.PRelu():
            return np.where(x > 0, x, x * by_channel(given["slope"], x))
        case post.DepthwiseConv():
            result = _slide(x, given["weights"], post_op._axes(x.shape), x.shape[1], False)
            return result + by_channel(given.get("bias", 0), x)
    return np.where(x > by_channel(given["thresholds"], x), 1.0, -1.0)


def _accepts(problem: Weighted) -> None:
    require(problem.weights.format != "wino_fmt", "the weights are packed for another implementation")
    require(problem.algorithm != "winograd" or not problem._winograd_refusal, str(problem._winograd_refusal))


def _with_window_axes(problem: Weighted, array: np.ndarray) -> np.ndarray:
    return array.reshape(*array.shape, *[1] * (problem.src.ndim - array.ndim))


@defines(Weighted, *FORWARD, accepts=_accepts)
def forward(problem: Weighted, src: np.ndarray, weights: np.ndarray, **given: np.ndarray) -> Arrays:
    quants, fill = problem._quants, getattr(problem, "pad_value", 0)
    weights = weights.reshape(problem._weights_shape) - quants.weights.zero_point
    x = _slide(src - quants.src.zero_point - fill, weights, problem._axes, problem.groups, problem._transposed)
    x = x.reshape(x.shape[: problem._dst.ndim])
    if fill:
        x += by_channel(fill * weights.reshape(len(weights), -1).sum(1), x)
    return {"dst": from_sums(problem, x, given)}


@np.errstate(all="ignore")
def from_sums(problem: Weighted, x: Any, given: Arrays) -> Any:
    """The result, by way of the scales, the bias and the post-ops."""
    quants = problem._quants
    scale, bias = quants.src.scale * by_channel(quants.weights.scale, x), by_channel(given.get("bias", 0), x)
    x = (x + bias) * scale if problem.bias and problem.bias.dtype is DataType.s32 else x * scale + bias
    for post_op, names in post.named(problem.post_ops):
        x = _apply(post_op, x, {field: given[name] for field, name in names.items() if name in given})
    if quants.dst != UNIT:
        x = (
            np.rint(np.nan_to_num(x.astype(np.float32) / np.array(quants.dst.scale, np.float32)))
            + quants.dst.zero_point
        )
    return x


@defines(Weighted, Direction.backward_data, accepts=_accepts)
def backward_data(problem: Weighted, diff_dst: np.ndarray, weights: np.ndarray) -> Arrays:
    gradient, weights = _with_window_axes(problem, diff_dst), weights.reshape(problem._weights_shape)
    return {"diff_src": _slide(gradient, weights, problem._axes, problem.groups, not problem._transposed)}


@defines(Weighted, Direction.backward_weights)
def backward_weights(problem: Weighted, src: np.ndarray, diff_dst: np.ndarray) -> Arrays:
    sides = [_grouped(each, problem.groups) for each in (_with_window_axes(problem, diff_dst), src)]
    narrow_side, wide_side = sides[::-1] if problem._transposed else sides
    gradient, window = np.zeros(problem._weights_shape), "dhw"[: len(problem._axes)]
    for tap, narrow, wide in _taps(problem._axes):
        products = np.einsum(f"ngo{window},ngi{window}->goi", narrow_side[narrow], wide_side[wide], optimize=True)
        _grouped(gradient, problem.groups, 0)[tap] = products
    return {"diff_weights": gradient.reshape(problem.weights.shape), "diff_bias": channel_sums(diff_dst)}
