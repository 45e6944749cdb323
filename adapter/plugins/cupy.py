"""CuPy arrays."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from adapter.core import registry
from adapter.core.arrays import in_elements, numpy_dtype
from adapter.core.protocols import Framework, hookimpl
from adapter.core.streams import Stream, from_handle
from adapter.core.tensor import Tensor, view_memory
from adapter.layout import DataType, FormatTag


@registry.cached
def _cupy() -> Any:
    registry.available_engine("cuda")  # it says what to install
    return sys.modules["cupy"]


@cache
def _index(engine: str) -> int | None:
    """None for a tensor that is not on a GPU yet, which then goes to the current one."""
    kind, _, index = engine.partition(":")
    return int(index) if kind == "cuda" else None


def _current_stream(engine: str) -> Stream:
    stream = _cupy().cuda.get_current_stream(_index(engine))
    return from_handle(stream.ptr, stream)


class CuPy(Framework):
    name, _has_own_streams = "cupy", True

    def takes(self, cls: type) -> bool:
        return issubclass(cls, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def view(self, obj: Any, layout: FormatTag | None) -> Tensor:
        dtype, strides = in_elements(obj.dtype, obj.shape, obj.strides)
        tensor = view_memory(obj.data.ptr, obj.shape, strides, dtype, layout, obj, True, f"cuda:{obj.data.device_id}")
        tensor._stream = _current_stream
        return tensor

    def allocate(self, shape: tuple[int, ...], dtype: DataType, engine: str, order: tuple[int, ...] | None) -> Any:
        cupy = _cupy()
        if _index(engine) not in (None, cupy.cuda.runtime.getDevice()):
            with cupy.cuda.Device(_index(engine)):
                return self.allocate(shape, dtype, engine, order)
        if order is None:
            return cupy.empty(shape, numpy_dtype(dtype))
        stored = cupy.empty([shape[axis] for axis in order], numpy_dtype(dtype))
        return stored.transpose([order.index(axis) for axis in range(len(order))])

    def share(self, tensor: Tensor) -> Any:
        return tensor.data if tensor.engine.startswith("cuda:") and tensor._writable else None


@hookimpl
def adapter_frameworks() -> list[Framework]:
    return [CuPy()]
