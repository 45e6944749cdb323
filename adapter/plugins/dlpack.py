"""Any DLPack producer. Results go back through its array namespace if it has one, and are Tensors otherwise."""

from __future__ import annotations

from typing import Any

from adapter.core import dlpack, registry
from adapter.core.memory import allocate
from adapter.core.protocols import Framework, hookimpl
from adapter.core.quant import Quant
from adapter.core.streams import Stream
from adapter.core.tensor import Tensor, view_memory
from adapter.errors import EngineUnavailable, InvalidArgument
from adapter.layout import DataType, FormatTag, MemoryDesc


def _consumer(obj: Any) -> Stream | None:
    """The stream that a GPU tensor will be read on. Its producer makes that wait for what it has queued."""
    device = dlpack.device_name(*obj.__dlpack_device__()) if hasattr(obj, "__dlpack_device__") else "cpu"
    try:
        return None if device == "cpu" else registry.available_engine(device)._stream(device)
    except EngineUnavailable:  # it can still be viewed
        return None


class DLPack(Framework):
    name = "dlpack"

    def takes(self, cls: type) -> bool:
        return hasattr(cls, "__dlpack__")

    def view(self, obj: Any, layout: FormatTag | None) -> Tensor:
        stream = _consumer(obj)
        options = {"stream": stream.exchanged} if stream else {}
        try:
            try:
                capsule = obj.__dlpack__(max_version=(1, 0), **options)
            except TypeError:  # a producer from before version 1
                capsule = obj.__dlpack__(**options)
        except BufferError as error:
            raise InvalidArgument(f"{type(obj).__name__} cannot be exported through DLPack: {error}") from error
        inner, writable = dlpack.open_capsule(capsule)
        shape = tuple(inner.shape[: inner.ndim]) if inner.ndim else ()
        strides = dlpack.strides_of(inner)
        dtype = f"{dlpack.TYPE_NAMES.get(inner.code, 'unknown')}{inner.bits}" + f"x{inner.lanes}" * (inner.lanes != 1)
        engine = dlpack.device_name(inner.device_type, inner.device_id)
        pointer = inner.data + inner.byte_offset
        tensor = view_memory(pointer, shape, strides, dtype, layout, capsule, writable, engine)
        if stream:
            tensor._stream = lambda device: stream
        return tensor

    def allocate(self, shape: tuple[int, ...], dtype: DataType, engine: str, order: tuple[int, ...] | None) -> Any:
        return BareArray(allocate(MemoryDesc(shape, dtype), engine))

    def deliver(self, obj: Any, layout: FormatTag | None, quant: Quant | None, like: Any) -> Any:
        return like.__array_namespace__().from_dlpack(obj) if hasattr(like, "__array_namespace__") else obj.tensor


class BareArray:
    """A Tensor seen as a bare array, so that a layout can name its axes."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.tensor.__dlpack_device__()


@hookimpl
def adapter_frameworks() -> list[Framework]:
    return [DLPack()]
