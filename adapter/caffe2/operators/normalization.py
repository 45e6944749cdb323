"""Batch normalisation, LRN and softmax."""

from __future__ import annotations

from functools import partial

import numpy as np

from adapter.caffe2.definition import Arguments
from adapter.caffe2.operators.table import Lowering, operator
from adapter.caffe2.operators.weighted import as_matrix
from adapter.caffe2.trace import Operand, Trace, computed
from adapter.core.problem import check
from adapter.core.protocols import require
from adapter.primitives.batch_norm import BatchNorm
from adapter.primitives.lrn import LRN
from adapter.primitives.softmax import Softmax
from adapter.primitives.sum import Sum


@operator("SpatialBN", inputs=(5,), outputs=(1, 5))
def spatial_bn(arguments: Arguments) -> Lowering:
    is_test, channels_last = arguments.flag("is_test"), arguments.channels_last()
    epsilon, momentum = arguments.number("epsilon", 1e-5), arguments.number("momentum", 0.9)
    check(epsilon > 0, f"epsilon must be positive, not {epsilon}")
    check(0 <= momentum <= 1, f"momentum must be from 0 to 1, not {momentum}")
    check(is_test == (arguments.outputs == 1), "it has 1 output with is_test=1, and otherwise 5")
    require(arguments.integer("num_batches", 1, 1) == 1, "statistics over num_batches above 1 are not computed")

    def lower(trace: Trace, image: Operand, *parameters: Operand) -> list[Operand]:
        x = trace.floats(image, channels_last)
        problem = BatchNorm(x.desc, epsilon, use_global_stats=is_test, use_scale_shift=True)
        scale, shift, mean, variance = (trace.floats(trace.reshape(each, x.shape[1:2])) for each in parameters)
        given = {"mean": mean, "variance": variance} if is_test else {}
        results = trace.add_all(problem, src=x, scale=scale, shift=shift, **given)
        y = trace.result(results["dst"], channels_last)
        if is_test:
            return [y]
        count = x.desc.size // x.shape[1]
        check(count, "an empty batch has no statistics")
        unbiased = count / max(count - 1, 1)
        running = [
            trace.add(Sum([old.desc, old.desc], [momentum, (1 - momentum) * factor]), src0=old, src1=results[name])
            for old, name, factor in ((mean, "mean", 1.0), (variance, "variance", unbiased))
        ]
        inverse = trace.in_numpy("1 / deviation", lambda v: (v + epsilon) ** -0.5, [results["variance"]], mean.desc)
        return [y, *map(computed, (*running, results["mean"], inverse))]

    return lower


def _lrn_scale(problem: LRN, x: np.ndarray) -> np.ndarray:
    """What LRN raises to the power of beta. Only Caffe2's gradient reads it, so no primitive writes it."""
    squares, (before, after), channels = np.square(x), problem._reach(1), x.shape[1]
    sums = squares.copy()
    for shift in range(1, before + 1):
        sums[:, shift:] += squares[:, : channels - shift]
    for shift in range(1, after + 1):
        sums[:, : channels - shift] += squares[:, shift:]
    return np.asarray(problem.k + problem._scaled_alpha * sums)


@operator("LRN", outputs=(1, 2))
def lrn(arguments: Arguments) -> Lowering:
    size, channels_last, has_scale = (
        arguments.integer("size", None, 1),
        arguments.channels_last(),
        arguments.outputs > 1,
    )
    alpha, beta, k = arguments.number("alpha", 0.0), arguments.number("beta", 0.0), arguments.number("bias", 1.0)

    def lower(trace: Trace, image: Operand) -> list[Operand]:
        x = trace.floats(image, channels_last)
        values = [trace.add(problem := LRN(x.desc, size, alpha, beta, k), src=x)]
        if has_scale:
            values.append(trace.in_numpy("its second output", partial(_lrn_scale, problem), [x], x.desc))
        return [trace.result(value, channels_last) for value in values]

    return lower


@operator("Softmax")
def softmax(arguments: Arguments) -> Lowering:
    axis = arguments.integer("axis", 1)

    def lower(trace: Trace, x: Operand) -> Operand:
        rows = as_matrix(trace, trace.floats(x), axis)
        return computed(trace.graph.reshape(trace.add(Softmax(rows.desc), src=rows), x.shape))

    return lower
