"""Any producer of `__cuda_array_interface__`. Its results are Tensors."""

from __future__ import annotations

import sys
from math import prod
from typing import Any

import numpy as np

from adapter.core import registry
from adapter.core.arrays import in_elements
from adapter.core.memory import allocate
from adapter.core.problem import check
from adapter.core.protocols import Framework, hookimpl
from adapter.core.quant import Quant
from adapter.core.streams import from_handle
from adapter.core.tensor import Tensor, view_memory
from adapter.errors import InvalidArgument
from adapter.layout import DataType, FormatTag, MemoryDesc
from adapter.plugins.dlpack import BareArray


def _device_of(pointer: int) -> str:
    """The interface does not say, so CUDA is asked."""
    engine = registry.available_engine("cuda")
    if not pointer:
        return engine.default_device()
    attributes = sys.modules["cupy"].cuda.runtime.pointerGetAttributes(pointer)
    check(attributes.type, "__cuda_array_interface__ gave an address that CUDA does not know")
    return f"cuda:{attributes.device}"


class CudaArray(Framework):
    name = "cuda_array"

    def takes(self, cls: type) -> bool:
        return hasattr(cls, "__cuda_array_interface__")

    def view(self, obj: Any, layout: FormatTag | None) -> Tensor:
        interface = obj.__cuda_array_interface__
        try:
            shape, kind, (pointer, read_only) = (
                tuple(interface["shape"]),
                np.dtype(interface["typestr"]),
                interface["data"],
            )
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidArgument(f"{type(obj).__name__} has a malformed __cuda_array_interface__: {error!r}") from None
        check(interface.get("mask") is None, "a masked array would lose its mask")
        dense = [kind.itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape))]
        dtype, strides = in_elements(kind, shape, tuple(interface.get("strides") or dense))
        tensor = view_memory(pointer, shape, strides, dtype, layout, obj, not read_only, _device_of(pointer))
        if interface.get("stream") is not None:
            stream = from_handle(interface["stream"], obj)
            tensor._stream = lambda device: stream
        return tensor

    def allocate(self, shape: tuple[int, ...], dtype: DataType, engine: str, order: tuple[int, ...] | None) -> Any:
        return BareArray(allocate(MemoryDesc(shape, dtype), engine))

    def deliver(self, obj: Any, layout: FormatTag | None, quant: Quant | None, like: Any) -> Any:
        return obj.tensor


@hookimpl
def adapter_frameworks() -> list[Framework]:
    return [CudaArray()]
