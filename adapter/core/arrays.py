"""NumPy arrays as memory: their addresses, their dtypes, and arrays over a Tensor."""

from __future__ import annotations

import ctypes
from functools import cache, lru_cache
from math import prod
from types import SimpleNamespace
from typing import Any

import numpy as np

from adapter.core.tensor import Tensor, view_memory
from adapter.errors import InvalidArgument
from adapter.layout import DataType, FormatTag, MemoryDesc
from adapter.layout.data_type import COMMON_NAMES, require_data_type

SMALL_BYTES = 1 << 16
_word_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__


class Constant(np.ndarray):
    """Numbers that the caller wrote in Python. They are on no device, and go to the one that the call runs on."""


def address(array: np.ndarray) -> int:
    # What NumPy's PyArray_DATA macro reads, so it is fixed by NumPy's ABI. `array.ctypes.data` is ten times slower.
    return _word_at(id(array) + _DATA_FIELD).value


@cache
def numpy_dtype(dtype: DataType) -> np.dtype[Any]:
    if dtype is DataType.bf16:
        import ml_dtypes  # slow to import, and rarely needed

        known: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    else:
        known = np.dtype(COMMON_NAMES.get(dtype, "uint8"))
    return known


def new_array(shape: tuple[int, ...], dtype: DataType) -> np.ndarray:
    """A large one starts on a cache line, which NumPy does not promise and streaming stores want."""
    kind = numpy_dtype(dtype)
    nbytes = prod(shape) * kind.itemsize
    if nbytes < SMALL_BYTES:
        return np.empty(shape, kind)
    raw = np.empty(nbytes + 63, np.uint8)
    return np.ndarray(shape, kind, raw, -address(raw) % 64)


def view_array(array: np.ndarray, layout: FormatTag | None = None) -> Tensor:
    shape = array.shape
    dtype, strides = in_elements(array.dtype, shape, array.strides)
    return view_memory(address(array), shape, strides, dtype, layout, array, array.flags.writeable)


@lru_cache(maxsize=1024)
def in_elements(
    dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[DataType, tuple[int, ...]]:
    known = require_data_type(dtype)
    if not dtype.isnative:
        raise InvalidArgument(f"the array is byte-swapped ({dtype.str}): call astype('{dtype.name}') first")
    if any(stride % dtype.itemsize and size > 1 for size, stride in zip(shape, strides, strict=True)):
        raise InvalidArgument(f"strides {strides} are not aligned to {dtype.itemsize}-byte elements: copy it first")
    return known, tuple(stride // dtype.itemsize for stride in strides)


def stored_layout(desc: MemoryDesc) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
    """The shape and byte strides (None if contiguous) of the array that holds the stored elements."""
    shape = desc._stored_shape
    if desc.dtype is DataType.bin:
        return ((*shape[:-1], shape[-1] // 8) if shape and shape[-1] % 8 == 0 else (desc.nbytes,)), None
    if desc.format == "strided":
        return shape, tuple(dim.stride * desc.dtype.bits // 8 for dim in desc._dims)
    return shape, None


def host_array(tensor: Tensor) -> np.ndarray:
    """The stored elements, without a copy. Only a tensor on the CPU may be read through it."""
    shape, strides = stored_layout(tensor._desc)
    dtype = numpy_dtype(tensor.dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    data = (tensor._pointer, not tensor._writable)
    interface = {"version": 3, "data": data, "shape": shape, "strides": strides, "typestr": f"=u{dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor._owner)).view(dtype)


def spanned_bytes(tensor: Tensor) -> Tensor:
    """All the bytes that a tensor reaches, gaps included, as one u8 vector."""
    low, high = tensor._desc._span
    return tensor._as(MemoryDesc((high - low,), DataType.u8), low)


def raw_bytes(tensor: Tensor) -> Tensor:
    """All the bytes of a tensor that is not strided, as one u8 vector."""
    return tensor._as(MemoryDesc((tensor._desc.nbytes,), DataType.u8))
