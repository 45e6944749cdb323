"""The fills, by which an init net holds or draws the weights."""

from __future__ import annotations

from collections.abc import Callable
from math import prod, sqrt
from typing import Any

import numpy as np

from adapter.caffe2.blobs import DTYPES, checked_shape, exactly
from adapter.caffe2.definition import Arguments
from adapter.caffe2.operators.table import Eager, Lowering, operator
from adapter.caffe2.schema import DATA_TYPES
from adapter.caffe2.trace import Operand, Trace, known
from adapter.core.problem import check, one_of
from adapter.plugins.caffe2 import Blob

_GIVEN = {"": 1, "Int": 2, "String": 4, "Bool": 5, "Int16": 9, "Int64": 10, "Double": 13}
_Shape = tuple[int, ...]


def data_type(arguments: Arguments, name: str, default: int | None) -> np.dtype[Any]:
    """From a TensorProto code, or the name of one."""
    given = arguments.get(name, default, "a data type", "i", "s")
    if isinstance(given, bytes):
        given = DATA_TYPES[one_of(name, given.decode(errors="replace").upper(), DATA_TYPES)]
    check(given in DTYPES, f"unknown {name} {given}: choose from {', '.join(map(str, DTYPES))}")
    return DTYPES[given]


def integers_in(array: Any) -> list[int]:
    """Sizes that a blob holds."""
    is_valid = isinstance(array, np.ndarray) and array.ndim == 1 and array.dtype.kind == "i"
    check(is_valid, "an input that holds sizes must be a vector of integers")
    return list(array.tolist())


def _shape(arguments: Arguments, dtype: np.dtype[Any]) -> Callable[..., _Shape]:
    """The shape of a fill, as a function of its input if it has one, and of how to read that input's elements."""
    stated, extra = checked_shape(arguments.integers("shape", ()), dtype), arguments.integers("extra_shape", (), 0)
    holds_shape = arguments.flag("input_as_shape")
    check(not (arguments.inputs and stated), "it takes the argument shape or an input, not both")
    check(arguments.inputs or not (extra or holds_shape), "extra_shape and input_as_shape need an input")
    arguments.declared_bytes = prod(stated) * dtype.itemsize

    def shape(read: Callable[[Any], Any], x: Any = None) -> _Shape:
        if x is None:
            return stated
        check(not isinstance(x, bytes), "its input is a string, not a tensor")
        return checked_shape([*(integers_in(read(x)) if holds_shape else x.shape), *extra], dtype)

    return shape


def given_values(arguments: Arguments, dtype: np.dtype[Any]) -> np.ndarray:
    """`values` in the stated shape. Bytes come as one string."""
    shape = _shape(arguments, dtype)(None)
    if dtype == np.uint8:
        given = arguments.get("values", None, "one string", "s", "strings")
        values = np.frombuffer(given if isinstance(given, bytes) else b"".join(given), dtype)
    else:
        fields = ("strings",) if dtype.hasobject else ("floats", "ints") if dtype.kind == "f" else ("ints",)
        values = exactly(arguments.get("values", (), f"a list of {fields[0]}", "", *fields), dtype)
    check(values.size == prod(shape), f"shape {shape} needs {prod(shape)} values, but it has {values.size}")
    return values.reshape(shape)


@operator(*(f"GivenTensor{name}Fill" for name in (*_GIVEN, "ByteStringToUInt8")), inputs=(0,))
def given_tensor(arguments: Arguments) -> Lowering:
    code = _GIVEN.get(arguments.type.removeprefix("GivenTensor").removesuffix("Fill"), DATA_TYPES["UINT8"])
    blob = Blob(given_values(arguments, data_type(arguments, "dtype", code)))
    return lambda trace: known(blob)


@operator("ConstantFill", inputs=(0, 1))
def constant(arguments: Arguments) -> Lowering:
    value = arguments.get("value", 0.0, "a number or a string", "f", "i", "s")
    dtype = data_type(arguments, "dtype", DATA_TYPES[{float: "FLOAT", int: "INT64", bytes: "STRING"}[type(value)]])
    value = value if "value" in arguments or not dtype.hasobject else b""
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer() and abs(value) < 2**63)
    fits = isinstance(value, bytes) == dtype.hasobject and (is_whole or dtype.kind in "fO")
    check(fits, f"value {value!r} is not {dtype}")
    element, shape = exactly([value], dtype).reshape(()), _shape(arguments, dtype)

    def lower(trace: Trace, x: Operand | None = None) -> Operand:
        return known(np.broadcast_to(element, shape(trace.array, x)))

    return lower


def _random(arguments: Arguments, dtype: str, draw: Callable[[np.random.Generator, _Shape], Any]) -> Eager:
    shape, random = _shape(arguments, np.dtype(dtype)), np.random.default_rng(arguments.seed)
    return Eager(lambda *inputs: np.asarray(draw(random, shape(lambda x: x, *inputs)), dtype))


def _uniform(random: np.random.Generator, shape: _Shape, low: float, high: float) -> Any:
    return random.random(shape, np.float32) * (high - low) + low


@operator("UniformFill", inputs=(0, 1))
def uniform(arguments: Arguments) -> Eager:
    low, high = arguments.number("min", 0.0), arguments.number("max", 1.0)
    check(low < high, f"min {low} must be below max {high}")
    return _random(arguments, "float32", lambda random, shape: _uniform(random, shape, low, high))


@operator("UniformIntFill", inputs=(0, 1))
def uniform_integers(arguments: Arguments) -> Eager:
    low, high = arguments.integer("min", 0), arguments.integer("max", 1)
    check(low < high, f"min {low} must be below max {high}")
    return _random(arguments, "int32", lambda random, shape: random.integers(low, high, shape, np.int32, endpoint=True))


@operator("GaussianFill", inputs=(0, 1))
def gaussian(arguments: Arguments) -> Eager:
    mean, deviation = arguments.number("mean", 0.0), arguments.number("std", 1.0)
    check(deviation > 0, f"std must be positive, not {deviation}")
    return _random(arguments, "float32", lambda random, shape: random.standard_normal(shape, "f4") * deviation + mean)


@operator("XavierFill", inputs=(0, 1))
def xavier(arguments: Arguments) -> Eager:
    def draw(random: np.random.Generator, shape: _Shape) -> Any:
        return _uniform(random, shape, -1, 1) * sqrt(3 / max(1, prod(shape[1:])))

    return _random(arguments, "float32", draw)


@operator("MSRAFill", inputs=(0, 1))
def msra(arguments: Arguments) -> Eager:
    def draw(random: np.random.Generator, shape: _Shape) -> Any:
        return random.standard_normal(shape, np.float32) * sqrt(2 / max(1, prod(shape[:1] + shape[2:])))

    return _random(arguments, "float32", draw)
