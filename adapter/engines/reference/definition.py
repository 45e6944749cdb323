"""Turns a function on arrays into the `ref` implementation of a problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from adapter.core.arrays import host_array, numpy_dtype
from adapter.core.problem import Direction, Problem
from adapter.core.protocols import Implementation, Plan
from adapter.core.tensor import Tensor
from adapter.layout import DataType, MemoryDesc
from adapter.layout.data_type import integer_range

IMPLEMENTATIONS: list[Implementation] = []
Arrays = dict[str, np.ndarray]
_Function = TypeVar("_Function", bound=Callable[..., Arrays])


def cast(values: np.ndarray, dtype: DataType) -> np.ndarray:
    """To an integer type: round half to even and saturate, with NaN giving 0."""
    if dtype.is_float:
        return values.astype(np.float32).astype(numpy_dtype(dtype))
    whole: np.ndarray = np.rint(np.nan_to_num(values.astype(np.float64)))
    return whole.clip(*integer_range(dtype)).astype(numpy_dtype(dtype))


@np.errstate(all="ignore")
def store(tensor: Tensor, values: Any, dtype: DataType) -> None:
    """Into a tensor of the descriptor that `plain` gives for this type."""
    if (array := host_array(tensor)).size:
        array[...] = cast(np.asarray(np.where(values > 0, 1, -1) if dtype == "bin" else values), tensor.dtype)


def by_channel(values: Any, like: np.ndarray) -> np.ndarray:
    return np.reshape(values, (-1, *[1] * (like.ndim - 2)))


def channel_sums(values: np.ndarray) -> np.ndarray:
    return np.asarray(values.sum((0, *range(2, values.ndim))))


def defines(
    problem_type: type[Problem], *directions: Direction, accepts: Callable[[Any], None] | None = None
) -> Callable[[_Function], _Function]:
    """The function gets the problem and its inputs as f64 arrays in logical order, and returns the outputs by name."""

    def register(function: _Function) -> _Function:
        def plan(problem: Any, direction: Direction) -> Plan:
            if accepts:
                accepts(problem)
            inputs, outputs = problem.arguments(direction)

            def run(tensors: Mapping[str, Tensor]) -> None:
                with np.errstate(all="ignore"):
                    results = function(problem, **{name: host_array(tensors[name]).astype(float) for name in inputs})
                for name, desc in outputs.items():
                    store(tensors[name], results.get(name), desc.dtype)

            return Plan({name: plain(desc) for name, desc in (inputs | outputs).items()}, run)

        IMPLEMENTATIONS.append(Implementation(problem_type, directions, "cpu", "ref", 0, plan))
        return function

    return register


def plain(desc: MemoryDesc) -> MemoryDesc:
    return MemoryDesc(desc.shape, DataType.s8 if desc.dtype is DataType.bin else desc.dtype)
