"""CuPy arrays."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from adapter.core import registry
from adapter.core.arrays import in_elements, numpy_dtype
from adapter.core.protocols import Framework, hookimpl
from adapter.core.streams import Stream, as_stream
from adapter.core.tensor import Tensor, view_memory
from adapter.layout import DataType, FormatTag


def _cupy() -> Any:
    registry.available_engine("cuda")  # it says what to install
    return sys.modules["cupy"]


def _device(engine: str) -> Any:
    """The current one for a tensor that is not on a GPU yet."""
    kind, _, index = engine.partition(":")
    return _cupy().cuda.Device(int(index) if kind == "cuda" else None)


def _current_stream(engine: str) -> Stream:
    with _device(engine):
        return as_stream(_cupy().cuda.get_current_stream())


class CuPy(Framework):
    name = "cupy"

    def takes(self, cls: type) -> bool:
        return issubclass(cls, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def view(self, obj: Any, layout: FormatTag | None) -> Tensor:
        dtype, strides = in_elements(obj.dtype, obj.shape, obj.strides)
        tensor = view_memory(obj.data.ptr, obj.shape, strides, dtype, layout, obj, True, f"cuda:{obj.data.device_id}")
        tensor._stream = _current_stream
        return tensor

    def allocate(self, shape: tuple[int, ...], dtype: DataType, engine: str, order: tuple[int, ...] | None) -> Any:
        with _device(engine):
            if order is None:
                return _cupy().empty(shape, numpy_dtype(dtype))
            stored = _cupy().empty(tuple(shape[axis] for axis in order), numpy_dtype(dtype))
            return stored.transpose(np.argsort(order).tolist())

    def share(self, tensor: Tensor) -> Any:
        return tensor.data if tensor.engine.startswith("cuda:") and tensor._writable else None


@hookimpl
def adapter_frameworks() -> list[Framework]:
    return [CuPy()]
