"""Operators that move elements without changing them. They take blobs of any type, Int8 among them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import numpy as np

from adapter.caffe2.blobs import checked_shape
from adapter.caffe2.definition import Arguments
from adapter.caffe2.operators.fill import integers_in
from adapter.caffe2.operators.table import MANY, Lowering, operator
from adapter.caffe2.trace import Operand, Trace, known
from adapter.core.problem import check, logical_axis
from adapter.primitives.concat import Concat
from adapter.primitives.shuffle import Shuffle
from adapter.primitives.sources import numbered


@operator("Alias", "Copy", "CopyCPUToGPU", "CopyFromCPUInput", "CopyGPUToCPU", "EnsureCPUOutput", "StopGradient")
def copy(arguments: Arguments) -> Lowering:
    return lambda trace, x: x


@operator("Shape")
def shape_of(arguments: Arguments) -> Lowering:
    axes = arguments.integers("axes", (), 0)

    def lower(trace: Trace, x: Operand) -> Operand:
        return known(np.array([x.shape[logical_axis(axis, x.shape)] for axis in axes] or x.shape, np.int64))

    return lower


def _check_sizes(sizes: Sequence[int]) -> None:
    checked_shape((1 if size == -1 else size for size in sizes), np.dtype(np.uint8))
    check(sizes.count(-1) < 2, f"shape {sizes} has more than one -1")


def _resolved(sizes: Sequence[int], x: Operand) -> list[int]:
    """0 keeps the input's size, and -1 takes what is left."""
    _check_sizes(sizes)
    sizes = [x.shape[i] if size == 0 and i < x.ndim and x.size else size for i, size in enumerate(sizes)]
    return [x.size // max(1, -prod(sizes)) if size == -1 else size for size in sizes]


@operator("Reshape", inputs=(1, 2), outputs=(1, 2))
def reshape(arguments: Arguments) -> Lowering:
    check(("shape" in arguments) == (arguments.inputs == 1), "it needs either the argument shape or a second input")
    sizes = arguments.integers("shape", (), -1)
    _check_sizes(sizes)

    def lower(trace: Trace, x: Operand, shape: Operand | None = None) -> list[Operand]:
        y = trace.reshape(x, _resolved(integers_in(trace.array(shape)) if shape else sizes, x))
        return [y, known(np.array(x.shape, shape.dtype if shape else np.int64))]

    return lower


@operator("Flatten")
def flatten(arguments: Arguments) -> Lowering:
    axis = arguments.integer("axis", 1, 0)

    def lower(trace: Trace, x: Operand) -> Operand:
        check(axis <= x.ndim, f"axis {axis} is out of range for shape {x.shape}")
        return trace.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))

    return lower


@operator("FlattenToVec")
def flatten_to_vector(arguments: Arguments) -> Lowering:
    return lambda trace, x: trace.reshape(x, (x.size,))


@operator("Squeeze")
def squeeze(arguments: Arguments) -> Lowering:
    dims = set(arguments.integers("dims", None, 0))

    def lower(trace: Trace, x: Operand) -> Operand:
        check(all(x.shape[dim : dim + 1] == (1,) for dim in dims), f"dims {sorted(dims)} of {x.shape} are not all 1")
        return trace.reshape(x, [size for dim, size in enumerate(x.shape) if dim not in dims])

    return lower


@operator("ExpandDims")
def expand_dims(arguments: Arguments) -> Lowering:
    dims = set(arguments.integers("dims", None, 0))

    def lower(trace: Trace, x: Operand) -> Operand:
        rank, sizes = x.ndim + len(dims), iter(x.shape)
        check(max(dims, default=-1) < rank, f"dims {sorted(dims)} are out of range for shape {x.shape}")
        return trace.reshape(x, [1 if dim in dims else next(sizes) for dim in range(rank)])

    return lower


@operator("Transpose")
def transpose(arguments: Arguments) -> Lowering:
    axes = arguments.integers("axes", (), 0)
    check(sorted(axes) == list(range(len(axes))), f"axes {axes} must hold each axis once")
    return lambda trace, x: trace.transpose(x, axes or range(x.ndim)[::-1])


@operator("NCHW2NHWC", "NHWC2NCHW")
def switch_order(arguments: Arguments) -> Lowering:
    to_last = arguments.type == "NCHW2NHWC"

    def lower(trace: Trace, x: Operand) -> Operand:
        check(x.ndim >= 3, f"its input must have rank 3 or more, but has shape {x.shape}")
        y = trace.transpose(x, (0, *range(2, x.ndim), 1) if to_last else (0, x.ndim - 1, *range(1, x.ndim - 1)))
        y.channels_last = to_last
        return y

    return lower


@operator("ChannelShuffle")
def channel_shuffle(arguments: Arguments) -> Lowering:
    groups, channels_last = arguments.integer("group", 1, 1), arguments.channels_last()
    arguments.integer("kernel", 1)  # Caffe2 once required it, and never used it

    def lower(trace: Trace, image: Operand) -> Operand:
        x = trace.value(image, channels_last)
        return trace.result(trace.add(Shuffle(x.desc, groups), src=x), channels_last, image.quant)

    return lower


def _joining_axis(arguments: Arguments) -> tuple[int, bool]:
    """The axis of Concat or Split, and whether it is a new one."""
    check("axis" not in arguments or "order" not in arguments, "it takes axis or order, not both")
    axis = arguments.integer("axis", 3 if arguments.channels_last() else 1)
    return axis, "axis" in arguments and arguments.flag("add_axis")


@operator("Concat", "DepthConcat", inputs=MANY, outputs=(1, 2))
def concat(arguments: Arguments) -> Lowering:
    given, is_new = _joining_axis(arguments)

    def lower(trace: Trace, *xs: Operand) -> list[Operand]:
        first = xs[0]
        check(len({(x.dtype, x.quant) for x in xs}) == 1, f"its inputs must have one type and scale, as {first.dtype}")
        axis = logical_axis(given, first.shape + (1,) * is_new)
        if is_new:
            xs = tuple(trace.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in xs)
        others = {(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in xs}
        check(len(others) == 1, f"the shapes must agree on all but axis {axis}, but are {[x.shape for x in xs]}")
        sizes = [x.shape[axis] for x in xs]
        checked_shape((*xs[0].shape[:axis], sum(sizes), *xs[0].shape[axis + 1 :]), first.dtype)
        if first.fits_graph:
            last = first.channels_last and axis == xs[0].ndim - 1 > 1
            values = [trace.value(x, last) for x in xs]
            problem = Concat([value.desc for value in values], 1 if last else axis)
            y = trace.result(trace.add(problem, **numbered(values)), last, first.quant)
        else:
            y = known(np.concatenate([trace.array(x) for x in xs], axis))
        return [y, known(np.array(sizes, np.int32))]

    return lower


@operator("Split", "DepthSplit", inputs=(1, 2), outputs=MANY)
def split(arguments: Arguments) -> Lowering:
    (given, is_removed), count = _joining_axis(arguments), arguments.outputs
    stated = arguments.integers("split", (), 0)
    check(not stated or arguments.inputs == 1, "it takes the argument split or a second input, not both")

    def lower(trace: Trace, x: Operand, lengths: Operand | None = None) -> list[Operand]:
        axis = logical_axis(given, x.shape)
        sizes = integers_in(trace.array(lengths)) if lengths else stated or [x.shape[axis] // count] * count
        fits = len(sizes) == count and min(sizes) >= 0 and sum(sizes) == x.shape[axis]
        check(fits, f"axis {axis} of {x.shape} does not split into {count} parts of sizes {sizes}")
        parts = [trace.slice(x, axis, end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
        return [trace.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts] if is_removed else parts

    return lower


@operator("Slice", inputs=(1, 3))
def slice_of(arguments: Arguments) -> Lowering:
    stated = [arguments.integers(name) for name in ("starts", "ends") if arguments.inputs == 1]

    def lower(trace: Trace, x: Operand, *bounds: Operand) -> Operand:
        starts, ends = stated or [integers_in(trace.array(each)) for each in bounds]
        check(len(starts) == len(ends) <= x.ndim, f"starts {starts} and ends {ends} do not match shape {x.shape}")
        for axis, (size, *pair) in enumerate(zip(x.shape, starts, ends, strict=False)):
            start, end = (min(bound, size) if bound >= 0 else size + 1 + bound for bound in pair)  # -1 is the end
            check(0 <= start <= end, f"{pair[0]} to {pair[1]} is not a range of axis {axis} of {x.shape}")
            x = trace.slice(x, axis, start, end)
        return x

    return lower
