"""Hands a Tensor to a framework or a DLPack consumer, with no copy where they can hold it as it is."""

from __future__ import annotations

from typing import Any

import numpy as np

from adapter.core import dlpack, registry, streams
from adapter.core.exchange import allocate_in, framework_called, target_desc
from adapter.core.memory import allocate_beside, layout_tag
from adapter.core.primitive import copy_into
from adapter.core.problem import check
from adapter.core.tensor import Tensor
from adapter.layout import DataType, FormatTag, MemoryDesc
from adapter.layout.tag import plain_tag


def _permuted(tensor: Tensor, tag: FormatTag) -> Tensor | None:
    """The same memory as an array whose axes are in the tag's order, if it is one."""
    desc = tensor._desc
    if desc.dtype is DataType.bin:
        return None
    if desc._memory == desc.replace(format=tag)._memory:
        return tensor._as(MemoryDesc(desc.replace(format=tag)._stored_shape, desc.dtype))
    if desc.strides is None or not tag.is_plain:
        return None
    shape, strides = ([values[axis] for axis in tag._order] for values in (desc.shape, desc.strides))
    return tensor._as(MemoryDesc(shape, desc.dtype, strides=strides))


def export(tensor: Tensor, name: str, layout: object, copy: bool | None) -> Any:
    framework, tag = framework_called(name), layout_tag(layout) or plain_tag(tensor.ndim)
    array = None if copy else _permuted(tensor, tag)
    made = None if array is None else framework.share(array)
    if made is None:
        check(copy is not False, f"{name} cannot hold {tensor._desc} on {tensor._engine} as {tag} without a copy")
        dtype = DataType.f32 if tensor.dtype is DataType.bin else None
        made, result = allocate_in(framework, target_desc(tensor._desc, tag, dtype), tensor._engine)
        copy_into(result, tensor)
    return framework.deliver(made, tag, tensor._quant, None)


def stored_array(tensor: Tensor) -> Any:
    return registry.available_engine(tensor._engine).array(tensor)


def dlpack_device(device: str) -> tuple[int, int]:
    kind, _, index = device.partition(":")
    if kind not in ("cpu", "cuda"):
        raise BufferError(f"DLPack has no device type for {device}")
    return dlpack.CPU if kind == "cpu" else dlpack.CUDA, int(index or 0)


def export_dlpack(tensor: Tensor, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    if dl_device is not None and tuple(dl_device) != dlpack_device(tensor._engine):
        raise BufferError(f"the tensor is on {tensor._engine}: move it with adapter.reorder")
    shared = None if copy else _permuted(tensor, plain_tag(tensor.ndim))
    # A negative stride aborts PyTorch, and DLPack before version 1 cannot say that memory is read-only.
    # Nor can CuPy, which makes the capsule for a GPU.
    says_read_only = max_version and tensor._engine == "cpu"
    if shared is None or min(shared._desc.strides or (0,)) < 0 or not (tensor._writable or says_read_only):
        if copy is False:
            raise BufferError(f"DLPack cannot hold {tensor._desc} without a copy")
        dtype = DataType.f32 if tensor.dtype is DataType.bin else tensor.dtype
        shared = allocate_beside(tensor, MemoryDesc(tensor.shape, dtype), tensor._engine)
        copy_into(shared, tensor)
    if shared._engine.startswith("cuda"):
        check(stream is None or (type(stream) is int and stream >= -1), f"{stream!r} is not a CUDA stream's handle")
        consumer = None if stream == -1 else streams.from_handle(stream or 0)  # -1 asks for no ordering
        array, stream = registry.available_engine(shared._engine)._array_for(shared, consumer), -1
    else:
        array = stored_array(shared)
    if shared.dtype is not DataType.bf16:
        return array.__dlpack__(stream=stream, max_version=max_version)
    capsule = array.view(np.uint16).__dlpack__(stream=stream, max_version=max_version)
    dlpack.open_capsule(capsule)[0].code = dlpack.BFLOAT
    return capsule
