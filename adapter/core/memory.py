"""Ways to get a Tensor, and checks on where its memory lies."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np

from adapter.core import registry, streams
from adapter.core.arrays import host_array, raw_bytes, view_array
from adapter.core.config import choose_device, current
from adapter.core.problem import check
from adapter.core.tensor import Tensor
from adapter.errors import InvalidArgument
from adapter.layout import FormatTag, MemoryDesc, to_format_tag


@lru_cache(maxsize=256)
def _tag(layout: Any) -> FormatTag:
    return to_format_tag(layout)


def layout_tag(layout: Any) -> FormatTag | None:
    if layout is None:
        return None
    return _tag(layout) if isinstance(layout, str) else to_format_tag(layout)


def view(obj: Any, layout: FormatTag | None = None) -> Tensor:
    """A view that is good for the length of one call."""
    return obj if type(obj) is Tensor else registry.framework_for(type(obj)).view(obj, layout)


def as_tensor(obj: Any, layout: object = None) -> Tensor:
    """View any framework's tensor without a copy. `layout` names its axes; a Tensor already knows its own."""
    tensor = view(obj, layout_tag(layout))
    if tensor is not obj:
        tensor._owner = (tensor._owner, registry.framework_for(type(obj)).retain(obj))
    return tensor


def allocate(desc: MemoryDesc, device: str, zeroed: bool = False) -> Tensor:
    low, high = desc._span
    pointer, owner = registry.available_engine(device).allocate(high - low, device, zeroed)
    return Tensor(desc, pointer - low, owner, True, device)


def on_stream_of(like: Tensor) -> AbstractContextManager[None]:
    """For a tensor of a GPU framework: unless a stream was passed, work goes on that framework's."""
    assert like._stream
    return streams.stream(streams.passed() or like._stream(like._engine))


def allocate_beside(like: Tensor, desc: MemoryDesc, device: str) -> Tensor:
    """Memory that belongs to the same stream as `like`, so that a framework's call touches no other."""
    if like._stream is None or like._engine != device:
        return allocate(desc, device)
    with on_stream_of(like):
        tensor = allocate(desc, device)
    tensor._stream = like._stream
    return tensor


def synchronize(engine: str = "cuda") -> None:
    """Wait for the work queued on a device; within `adapter.stream`, for only that stream's."""
    device = choose_device(engine, current())
    registry.engine_of(device).synchronize(device)


def empty(desc: MemoryDesc, engine: str | None = None) -> Tensor:
    """New memory, 64-byte aligned. Its padding is zero; its elements are not set."""
    check(isinstance(desc, MemoryDesc), f"empty takes a MemoryDesc, not {type(desc).__name__}")
    return allocate(desc, choose_device(engine, current()), desc.nbytes * 8 > desc.size * desc.dtype.bits)


def from_buffer(array: Any, desc: MemoryDesc) -> Tensor:
    """View contiguous bytes that already have this format: any framework's tensor, or a Python buffer."""
    check(isinstance(desc, MemoryDesc), f"from_buffer takes a MemoryDesc, not {type(desc).__name__}")
    if isinstance(array, np.ndarray):
        check(array.flags.c_contiguous and not array.dtype.hasobject, "from_buffer needs a contiguous array")
        check(array.dtype.isnative, f"the array is byte-swapped ({array.dtype.str})")
        source = view_array(np.asarray(array).reshape(-1).view(np.uint8))
    elif _is_buffer(array):
        source = view_array(np.frombuffer(array, np.uint8))
    else:
        source = as_tensor(array)
        check(source.format != "strided", "from_buffer needs a contiguous array")
    if source.desc.nbytes != desc.nbytes:
        raise InvalidArgument(f"{desc} needs {desc.nbytes} bytes, but the buffer has {source.desc.nbytes}")
    width = 4 if desc._sums_axes else max(1, desc.dtype.bits // 8)
    check(source.pointer % width == 0 or not desc.size, f"the buffer is not aligned to {width} bytes")
    return source._as(desc, -desc._span[0])


def _is_buffer(obj: Any) -> bool:
    try:
        buffer = memoryview(obj)
    except TypeError:
        return False
    check(buffer.c_contiguous, "from_buffer needs a contiguous buffer")
    return True


def overlap(a: Tensor, b: Tensor) -> bool:
    (a_low, a_high), (b_low, b_high) = a._desc._span, b._desc._span
    distance = b._pointer - a._pointer
    if distance + b_low >= a_high or distance + b_high <= a_low or a._engine != b._engine:
        return False
    # Two slices of one array may interleave without touching. NumPy decides from the addresses alone.
    arrays = [host_array(each if each.format == "strided" else raw_bytes(each)) for each in (a, b)]
    try:
        return bool(np.shares_memory(arrays[0], arrays[1], max_work=10_000))  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return True


def check_output(name: str, tensor: Tensor) -> None:
    if not tensor._writable:
        raise InvalidArgument(f"{name} is read-only")
    if tensor._desc.format == "strided" and tensor._desc.size:
        reach = 0
        for stride, extent in sorted((abs(dim.stride), dim.extent) for dim in tensor._desc._dims if dim.extent > 1):
            check(stride > reach, f"{name} overlaps itself: its strides are {tensor._desc.strides}")
            reach += stride * (extent - 1)
