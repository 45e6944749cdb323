"""The formats that the kernels read through strides. The core reorders a tensor that is in any other."""

from __future__ import annotations

from math import prod

from adapter.core.problem import Descs, Direction, Problem, is_activation
from adapter.core.protocols import require
from adapter.layout import DataType, MemoryDesc
from adapter.layout.tag import channels_last_tag, plain_tag


def plain(desc: MemoryDesc, dtype: DataType | None = None) -> MemoryDesc:
    return MemoryDesc(desc.shape, dtype or desc.dtype)


def is_planar(desc: MemoryDesc) -> bool:
    return desc.format == "strided" or (desc.format.is_plain and desc.format._order == tuple(range(desc.ndim)))


def native(desc: MemoryDesc) -> MemoryDesc:
    """An image stays planar if it is, and otherwise has its channels last. Any other rank is in logical order."""
    tag = channels_last_tag(desc.ndim) if 3 <= desc.ndim <= 5 and not is_planar(desc) else plain_tag(desc.ndim)
    return desc if desc.format.is_plain and desc.format._order == tag._order else desc.replace(format=tag)


def dense(desc: MemoryDesc) -> MemoryDesc:
    """With its axes in any order, but no blocks and no gaps."""
    return desc if desc.format.is_plain else native(desc)


def native_descs(problem: Problem, direction: Direction) -> Descs:
    inputs, outputs = problem.arguments(direction)
    descs = inputs | outputs
    require(not any(desc._packing for desc in descs.values()), "a tensor is packed for the CPU: pass a plain one")
    return {name: native(desc) if is_activation(name) else plain(desc) for name, desc in descs.items()}


def strides_of(desc: MemoryDesc) -> tuple[int, ...]:
    assert desc.strides is not None
    return desc.strides


def image_strides(desc: MemoryDesc) -> tuple[int, int, int]:
    """Of a native descriptor: from image to image, channel to channel and pixel to pixel."""
    strides = strides_of(desc)
    return strides[0], strides[1], strides[-1] if desc.ndim > 2 else 0


def around(desc: MemoryDesc, axis: int) -> tuple[int, int]:
    """How many lines of a dense tensor lie outside an axis, and how many elements inside it."""
    place, shape = desc.format._order.index(axis), desc._stored_shape
    return prod(shape[:place]), prod(shape[place + 1 :])
