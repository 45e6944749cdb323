"""Reorder a tensor: into a Tensor, into a framework's, or onto the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from adapter.core import registry
from adapter.core.arrays import host_array, raw_bytes, stored_layout, view_array
from adapter.core.config import choose_device, current
from adapter.core.memory import allocate, allocate_beside, layout_tag, overlap, view
from adapter.core.primitive import Primitive, copy_into, primitive
from adapter.core.problem import check, logical_axis
from adapter.core.protocols import Framework
from adapter.core.quant import Quant
from adapter.core.reorder import Reorder
from adapter.core.shortcut import shortcut
from adapter.core.tensor import Tensor
from adapter.errors import InvalidArgument
from adapter.layout import DataType, FormatTag, MemoryDesc
from adapter.layout.data_layout import parse_format
from adapter.layout.data_type import require_data_type
from adapter.layout.tag import plain_tag


def reorder(
    src: Any,
    format: object = None,
    *,
    dtype: object = None,
    scale: Any = None,
    zero_point: Any = None,
    axis: int | None = None,
    out: Any = None,
    engine: str | None = None,
) -> Tensor:
    """Copy any tensor into another format and type, in one pass. `format` may also be a whole MemoryDesc.

    `scale` and `zero_point` are numbers, or vectors along the logical `axis`.
    """
    is_plain = type(src) is type(out) is Tensor and format is dtype is scale is zero_point is axis is None is engine
    last = out._refill if is_plain and src._quant is out._quant is None else None
    if last and last[0] is src._token and last[1] is current():
        last[2]()
        return out  # type: ignore[no-any-return]
    source = src if type(src) is Tensor else view(src)
    device = choose_device(engine, current(), source._engine)
    if out is None:
        desc = format if isinstance(format, MemoryDesc) else target_desc(source._desc, format, dtype)
        check(dtype is None or require_data_type(dtype) == desc.dtype, f"dtype {dtype} contradicts {desc}")
        check(desc.format != "strided", "a strided result needs memory of its own: pass it as out")
        result = allocate_beside(source, desc, device)
    else:
        result = view(out)
        if format is not None or dtype is not None:
            asked = format if isinstance(format, MemoryDesc) else target_desc(result._desc, format, dtype)
            agrees = asked.dtype == result.dtype and (format is None or asked._memory == result._desc._memory)
            check(agrees, f"out is {result._desc}, which contradicts the format and dtype asked for: {asked}")
    planned = _run(source, result, _quant(src, source, result, scale, zero_point), axis, device, out is not None)
    if is_plain and source._engine == result._engine == device == "cpu" and not current().verbose:
        again = planned._bind({"src": source, "dst": result})
        result._refill = again and (source._token, current(), again)
    return result


def convert(
    obj: Any,
    src_layout: object,
    dst_layout: object,
    *,
    dtype: object = None,
    scale: Any = None,
    zero_point: Any = None,
    to: str | None = None,
    axis: int | None = None,
    engine: str | None = None,
) -> Any:
    """A framework's tensor in one layout, as a new contiguous one in another; `to` names another framework.

    A vector `scale` or `zero_point` runs along the channels, or along the logical `axis`.
    """
    is_simple = type(obj) is np.ndarray and to is scale is zero_point is axis is None
    usual = shortcut(obj, src_layout, dst_layout, dtype, engine) if is_simple else None
    if usual and (made := usual.take(obj)) is not None:
        return made
    source, tag = view(obj, layout_tag(src_layout)), layout_tag(dst_layout)
    desc = target_desc(source._desc, tag or plain_tag(source.ndim), dtype)
    if axis is None and (scale is not None or zero_point is not None):
        axis = channel_axis(desc.format)
    device = choose_device(engine, current(), source._engine)
    if to is None and source is obj:
        result = allocate_beside(source, desc, source._engine)
        _run(source, result, _quant(obj, source, result, scale, zero_point), axis, device)
        return result
    framework = registry.framework_for(type(obj)) if to is None else framework_called(to)
    made, result = allocate_in(framework, desc, source._engine)
    planned = _run(source, result, _quant(obj, source, result, scale, zero_point), axis, device)
    if usual and result.dtype is not DataType.bin:
        usual.learn(planned, {"src": source, "dst": result}, made)
    return framework.deliver(made, tag, result._quant, obj if to is None else None)


def channel_axis(tag: FormatTag) -> int | None:
    """The channels of activations, or the output channels of weights."""
    return next((tag._letters.index(letter) for letter in "co" if letter in tag._letters), None)


def framework_called(name: Any) -> Framework:
    return registry.framework_named(str(name).lower())


def target_desc(desc: MemoryDesc, format: object, dtype: object) -> MemoryDesc:
    try:
        return _cached_target(desc, format, dtype)
    except TypeError:  # not hashable, so not a format or dtype either; say which
        return desc.replace(dtype=dtype, format=format)


@registry.cached
def _cached_target(desc: MemoryDesc, format: object, dtype: object) -> MemoryDesc:
    if desc._packing and format in (None, desc.format) and dtype is None:
        return desc
    return desc.replace(dtype=dtype, format=None if format is None or parse_format(format) == "any" else format)


@registry.cached
def _planned(
    src: MemoryDesc, dst: MemoryDesc, quantized: bool, axis: int | None, device: str, settings: object
) -> Primitive:
    return primitive(Reorder(src, dst, quantized, axis), engine=device)


@registry.cached
def _quant_tensors(quant: Quant, length: int, dtype: DataType) -> dict[str, Tensor]:
    scales, zeros = quant._arrays(length, dtype)
    return {"scale": view_array(scales), "zero_point": view_array(zeros)}


def _quant(obj: Any, src: Tensor, dst: Tensor, scale: Any, zero_point: Any) -> Quant | None:
    """As given; or on the way to floats, what a framework's own tensor declares. A Tensor converts only as told."""
    own = src._quant if src is not obj else None
    if scale is None and zero_point is None:
        return own if own and dst.dtype.is_float else None
    check(
        not own or dst.dtype.is_float, "the source has a scale of its own: convert it to f32 first, and quantise that"
    )
    return Quant(1.0 if scale is None else scale, 0 if zero_point is None else zero_point)


def _run(
    src: Tensor, dst: Tensor, quant: Quant | None, axis: int | None, device: str, is_callers: bool = False
) -> Primitive:
    if axis is not None:
        axis = logical_axis(axis, src.shape)
    if quant is None or not quant._is_vector:
        axis = None
    elif axis is None:
        raise InvalidArgument("a vector scale or zero_point needs an axis")
    settings = current()
    if device != "cpu" and not registry.implements(Reorder, device):  # an engine need only copy bytes
        device = "cpu"
    crosses_with_gaps = device != "cpu" and src._engine == "cpu" and src.format == "strided"
    wanted = src._desc.replace() if crosses_with_gaps else src._desc
    planned = _planned(wanted, dst._desc, quant is not None, axis, device, settings.for_plans)
    tensors = {"src": src, "dst": dst}
    if is_callers and (not dst._writable or dst._desc.format == "strided" or overlap(dst, src)):
        planned._separate(tensors, ["dst"], "out")
    if quant is not None:
        integer = dst.dtype if dst.dtype.is_integer else src.dtype
        tensors |= _quant_tensors(quant, 1 if axis is None else src.shape[axis], integer)
    if quant is None and src._engine != dst._engine and (device == "cpu" or src._desc._memory == dst._desc._memory):
        copy_into(dst, src)
    else:
        planned._execute(tensors)
    if quant is not None or src._quant or dst._quant:
        dst._quant = (quant or src._quant) if dst.dtype.is_integer and axis is None else None
    return planned


def allocate_in(framework: Framework, desc: MemoryDesc, device: str) -> tuple[Any, Tensor]:
    """A framework's contiguous tensor that holds the stored elements of `desc`, and a view of it."""
    shape, dtype = _array_of(desc)
    made = framework.allocate(shape, dtype, device, None)
    tensor = view(made)
    if tensor._desc is not desc:
        dense = tensor._desc.nbytes == desc.nbytes and tensor.format != "strided"
        check(dense, f"framework {framework.name} allocated {tensor._desc}, which cannot hold {desc}")
        tensor._desc = desc
    return made, tensor


@registry.cached
def _array_of(desc: MemoryDesc) -> tuple[tuple[int, ...], DataType]:
    check(not desc._sums_axes, f"a framework's tensor cannot hold {desc.format}: use adapter.reorder")
    return stored_layout(desc)[0], DataType.u8 if desc.dtype is DataType.bin else desc.dtype


def on_host(tensor: Tensor) -> Tensor:
    """The tensor on the CPU with no gaps, copied only if it is not so already."""
    if tensor._engine == "cpu" and tensor.format != "strided":
        return tensor
    result = allocate(tensor._desc.replace() if tensor.format == "strided" else tensor._desc, "cpu")
    copy_into(result, tensor)
    return result


def snapshot(tensor: Tensor) -> tuple[MemoryDesc, np.ndarray, Quant | None]:
    dense = on_host(tensor)
    return dense._desc, host_array(raw_bytes(dense)), tensor._quant


def restore(desc: MemoryDesc, data: np.ndarray, quant: Quant | None) -> Tensor:
    """Pickles name this function, so it keeps its name and arguments."""
    check(data.nbytes == desc.nbytes, f"{desc} needs {desc.nbytes} bytes, but {data.nbytes} are stored")
    tensor = allocate(desc, "cpu")
    host_array(raw_bytes(tensor))[:] = data.reshape(-1).view(np.uint8)
    tensor._quant = quant
    return tensor
