"""Activations, arithmetic, casts and dropout."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from adapter.caffe2.blobs import MAX_RANK, checked_shape
from adapter.caffe2.definition import Arguments
from adapter.caffe2.operators.fill import data_type
from adapter.caffe2.operators.table import MANY, Eager, Lowering, operator
from adapter.caffe2.trace import Operand, Trace, known
from adapter.core.problem import check
from adapter.graph import Value
from adapter.layout import DataType, MemoryDesc, to_data_type
from adapter.primitives.algorithms import eltwise_parameters
from adapter.primitives.broadcast import Broadcast
from adapter.primitives.depthwise import PRelu, ScaleShift
from adapter.primitives.eltwise import Eltwise
from adapter.primitives.sources import numbered
from adapter.primitives.sum import Sum

# The algorithm, and where its alpha and beta come from: an argument with its default, or a fixed number.
_ELTWISE: dict[str, tuple[Any, ...]] = {
    "Abs": ("abs",),
    "Clip": ("clamp", ("min", -np.inf), ("max", np.inf)),
    "Elu": ("elu", ("alpha", 1.0)),
    "Exp": ("exp",),
    "HardSigmoid": ("hardsigmoid", ("alpha", 0.2), ("beta", 0.5)),
    "LeakyRelu": ("relu", ("alpha", 0.01)),
    "Negative": ("linear", -1.0),
    "Relu": ("relu",),
    "ReluN": ("bounded_relu", ("n", 6.0)),
    "Scale": ("linear", ("scale", 1.0)),
    "Sigmoid": ("logistic",),
    "Softplus": ("soft_relu",),
    "Sqr": ("square",),
    "Sqrt": ("sqrt",),
    "Swish": ("swish",),
    "Tanh": ("tanh",),
}


@operator(*_ELTWISE)
def eltwise(arguments: Arguments) -> Lowering:
    algorithm, *sources = _ELTWISE[arguments.type.removeprefix("Int8")]
    given = [arguments.number(each[0], each[1], False) if isinstance(each, tuple) else each for each in sources]
    parameters = eltwise_parameters(algorithm, *[*given, None, None][:2])

    def lower(trace: Trace, operand: Operand) -> Operand:
        x = trace.floats(operand, operand.channels_last)
        return trace.result(trace.add(Eltwise(x.desc, algorithm, *parameters), src=x), operand.channels_last)

    return lower


@operator("PRelu", inputs=(2,))
def prelu(arguments: Arguments) -> Lowering:
    return _by_channel(PRelu, ("slope",), arguments.channels_last())


@operator("AffineChannel", inputs=(3,))
def affine_channel(arguments: Arguments) -> Lowering:
    arguments.flag("is_learnable")  # it matters only to the gradient
    return _by_channel(ScaleShift, ("scale", "shift"), arguments.channels_last())


def _by_channel(problem: Callable[..., Any], names: tuple[str, ...], channels_last: bool) -> Lowering:
    def lower(trace: Trace, image: Operand, *parameters: Operand) -> Operand:
        x, values = trace.floats(image, channels_last), [trace.floats(each) for each in parameters]
        y = trace.add(problem(x.desc, *(each.desc for each in values)), src=x, **dict(zip(names, values, strict=True)))
        return trace.result(y, channels_last)

    return lower


def _check_types(operands: tuple[Operand, ...]) -> bool:
    """Returns whether the primitives take the type."""
    types = [str(each.dtype) for each in operands]
    check(len(set(types)) == 1, f"its inputs must have one type, but are {', '.join(types)}")
    is_number = operands[0].dtype.kind in "fiu" and not any(each.quant for each in operands)
    check(is_number, f"its inputs must be numbers with no scale, but are {types[0]}")
    return to_data_type(operands[0].dtype).is_float


def _exactly(trace: Trace, function: Callable[..., Any], operands: tuple[Operand, ...]) -> Operand:
    """Integers and float64, which the primitives would round."""
    with np.errstate(all="ignore"):
        return known(reduce(function, [trace.array(each) for each in operands]))


@operator("Sum", inputs=MANY)
def sum_all(arguments: Arguments) -> Lowering:
    def lower(trace: Trace, *operands: Operand) -> Operand:
        shapes = [each.shape for each in operands]
        check(len(set(shapes)) == 1, f"its inputs must have one shape, but have {shapes}")
        if not _check_types(operands):
            return _exactly(trace, np.add, operands)
        channels_last = any(each.channels_last for each in operands)
        values = [trace.floats(each, channels_last) for each in operands]
        return trace.result(trace.add(Sum([each.desc for each in values]), **numbered(values)), channels_last)

    return lower


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind == "f":
        return a / b
    check(b.all(), "it divides an integer by zero")
    return (a - np.fmod(a, b)) // b  # towards zero, as in C


_ARITHMETIC: dict[str, Callable[..., Any]] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide}


def _legacy_shape(a: tuple[int, ...], b: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """With broadcast=1, b's axes line up with a's from `axis` on, or with the last of them."""
    start = len(a) - len(b) if axis == -1 else axis
    shape = (1,) * start + b + (1,) * (len(a) - len(b) - start)
    fits = start >= 0 and len(shape) == len(a) and all(size in (1, full) for size, full in zip(shape, a, strict=True))
    check(fits, f"shape {b} does not lie within shape {a} from axis {start}")
    return shape


@operator(*_ARITHMETIC, inputs=(2,))
def arithmetic(arguments: Arguments) -> Lowering:
    kind, is_legacy, axis = arguments.type, arguments.flag("broadcast"), -1
    if is_legacy and "axis_str" in arguments:
        order = "NHWC" if arguments.channels_last() else "NCHW"
        axis = order.index(arguments.word("axis_str", "", tuple(order)))
    elif is_legacy:
        axis = arguments.choice("axis", -1, range(-1, MAX_RANK))

    def lower(trace: Trace, a: Operand, b: Operand) -> Operand:
        is_float, channels_last = _check_types((a, b)), a.channels_last or b.channels_last
        legacy = b.shape if not is_legacy else () if b.size == 1 else _legacy_shape(a.shape, b.shape, axis)
        rank = max(a.ndim, len(legacy))
        shapes = [(1,) * (rank - len(shape)) + shape for shape in (a.shape, legacy)]
        pairs = list(zip(*shapes, strict=True))
        check(all(m == n or 1 in (m, n) for m, n in pairs), f"shapes {a.shape} and {b.shape} do not broadcast")
        checked_shape((n if m == 1 else m for m, n in pairs), a.dtype)
        if not is_float:
            a, b = (known(trace.array(x).reshape(shape)) for x, shape in zip((a, b), shapes, strict=True))
            return _exactly(trace, _ARITHMETIC[kind], (a, b))
        x, y = (trace.floats(trace.reshape(x, shape), channels_last) for x, shape in zip((a, b), shapes, strict=True))
        return trace.result(_combine(trace, kind, x, y), channels_last)

    return lower


def _combine(trace: Trace, kind: str, x: Value, y: Value) -> Value:
    if kind == "Div":
        like = MemoryDesc(np.broadcast_shapes(x.shape, y.shape), x.dtype)
        return trace.in_numpy("no primitive divides", np.divide, [x, y], like)
    if kind == "Sub":
        y = trace.add(Eltwise(y.desc, "linear", -1.0), src=y)
    return trace.add(Broadcast([x.desc, y.desc], "multiply" if kind == "Mul" else "add"), src0=x, src1=y)


@operator("Cast")
def cast(arguments: Arguments) -> Lowering:
    dtype = data_type(arguments, "to", None)
    check(not dtype.hasobject, "it cannot cast to strings")

    def lower(trace: Trace, x: Operand) -> Operand:
        check(not x.dtype.hasobject and not x.quant, "its input must be numbers with no scale")
        if x.fits_graph and to_data_type(dtype) is not DataType.undef:
            like = MemoryDesc(x.shape, dtype)
            return trace.result(trace.in_numpy("a cast truncates", np.asarray, [trace.value(x)], like))
        checked_shape(x.shape, dtype)
        with np.errstate(all="ignore"):
            return known(trace.array(x).astype(dtype))

    return lower


@operator("Dropout", outputs=(1, 2))
def dropout(arguments: Arguments) -> Lowering | Eager:
    ratio, random = arguments.number("ratio", 0.5), np.random.default_rng(arguments.seed)
    check(0 <= ratio < 1, f"ratio must be at least 0 and below 1, not {ratio}")
    if arguments.flag("is_test", None):
        return lambda trace, x: [x, known(np.broadcast_to(True, x.shape))]

    def drop(x: Any) -> list[np.ndarray]:
        check(isinstance(x, np.ndarray) and x.dtype.kind == "f", "its input must be floats")
        mask = random.random(x.shape) >= ratio
        return [(x * mask / (1 - ratio)).astype(x.dtype), mask]

    return Eager(drop)
