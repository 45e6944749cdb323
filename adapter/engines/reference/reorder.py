"""Reorder, by padding, reshaping and transposing whole arrays."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from adapter.core.arrays import host_array, raw_bytes
from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Implementation, Plan, require
from adapter.core.reorder import Reorder
from adapter.core.tensor import Tensor
from adapter.engines.reference.definition import IMPLEMENTATIONS, cast
from adapter.layout import DataType, MemoryDesc


def _logical_order(desc: MemoryDesc) -> list[int]:
    return sorted(range(len(desc._dims)), key=lambda i: desc._dims[i].axis)


def _unpadded(desc: MemoryDesc) -> Any:
    return (*map(slice, desc.shape), ...)


def read(tensor: Tensor) -> np.ndarray:
    """The elements in logical order, without the padding."""
    desc, stored = tensor.desc, host_array(tensor)
    if desc.dtype is DataType.bin:
        bits = np.unpackbits(stored.reshape(-1), count=prod(desc._stored_shape), bitorder="little")
        stored = (bits.astype(np.int8) * 2 - 1).reshape(desc._stored_shape)
    padded = stored.transpose(_logical_order(desc)).reshape(desc.padded_shape)
    return np.asarray(padded[_unpadded(desc)])


def write(tensor: Tensor, values: np.ndarray) -> None:
    desc, order = tensor.desc, _logical_order(tensor.desc)
    padded = np.zeros(desc.padded_shape, values.dtype)
    padded[_unpadded(desc)] = values
    stored = padded.reshape([desc._stored_shape[i] for i in order]).transpose([*map(order.index, range(len(order)))])
    if desc.dtype is DataType.bin:
        host_array(tensor).reshape(-1)[:] = np.packbits(stored.reshape(-1), bitorder="little")
    else:
        host_array(tensor)[...] = stored
    if desc._sums_axes:
        others = tuple(axis for axis in range(desc.ndim) if axis not in desc._sums_axes)
        raw = host_array(raw_bytes(tensor))
        raw[stored.size : desc._sums_offset] = 0
        raw[desc._sums_offset :].view(np.int32)[:] = (-128 * padded.sum(others, np.int32)).reshape(-1)


def _convert(problem: Reorder, tensors: Mapping[str, Tensor]) -> np.ndarray:
    values, dtype = read(tensors["src"]), problem.dst.dtype
    if dtype is DataType.bin:
        return values > 0
    if not problem.quantized:
        return values if dtype is problem.src.dtype else cast(values, dtype)
    along = [-1 if axis == problem.axis else 1 for axis in range(values.ndim)]
    scale, zero_point = (host_array(tensors[name]).reshape(along) for name in ("scale", "zero_point"))
    if dtype.is_float:
        return cast((values.astype(np.int64) - zero_point).astype(np.float32) * scale, dtype)
    steps = np.nan_to_num(values.astype(np.float32) / scale)
    return cast(np.rint(steps).astype(np.float64) + zero_point, dtype)


def _plan(problem: Reorder, direction: Direction) -> Plan:
    require(not problem.src._packing and not problem.dst._packing, "an opaque format has a reorder of its own")

    def run(tensors: Mapping[str, Tensor]) -> None:
        with np.errstate(all="ignore"):
            write(tensors["dst"], np.asarray(_convert(problem, tensors)))

    return Plan({}, run)


IMPLEMENTATIONS.append(Implementation(Reorder, FORWARD, "cpu", "ref", 0, _plan))
