"""MemoryDesc: a shape, an element type, and where each element lies."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache, partial
from math import prod
from typing import Any, NamedTuple, NoReturn

from adapter.errors import InvalidArgument
from adapter.layout.data_layout import parse_format
from adapter.layout.data_type import DataType, require_data_type
from adapter.layout.tag import OPAQUE, FormatTag, plain_tag, spell

MAX_BYTES = 1 << 56


class Dim(NamedTuple):
    """One axis of the stored array. A step along it is `weight` steps along the logical `axis`."""

    axis: int
    weight: int
    extent: int
    stride: int


class Packing(NamedTuple):
    """The contents of an opaque format: an array of shape `stored`, and the parameters it was packed with."""

    stored: tuple[int, ...]
    parameters: tuple[int, ...] = ()


class MemoryDesc:
    """An immutable description of a tensor. The shape is logical; strides and offsets count elements."""

    shape: tuple[int, ...]
    dtype: DataType
    format: FormatTag
    _dims: tuple[Dim, ...]
    _packing: Packing | None
    _key: tuple[Any, ...]
    _hash: int

    def __init__(
        self,
        shape: Iterable[int],
        dtype: object,
        format: object = None,
        *,
        strides: Iterable[int] | None = None,
        _packing: Packing | None = None,
    ) -> None:
        shape, dtype = _integers("shape", shape), require_data_type(dtype)
        plain = plain_tag(len(shape))
        tag = parse_format(format if format is not None else plain if strides is None else "strided")
        if any(size < 0 for size in shape):
            raise InvalidArgument(f"shape {shape} has a negative size")
        if tag.rank not in (None, len(shape)):
            raise InvalidArgument(f"format {tag} has rank {tag.rank}, but shape {shape} has rank {len(shape)}")
        if (tag == "strided") != (strides is not None):
            raise InvalidArgument("give either a format tag or strides")
        if tag.endswith("_s8s8") and dtype is not DataType.s8:
            raise InvalidArgument(f"format {tag} holds s8 weights, not {dtype}")
        if strides is None:
            dims = _tag_dims(shape, dtype, tag)
        else:
            strides = _integers("strides", strides)
            dims = _strided_dims(shape, dtype, strides)
        key = (shape, dtype, tag, strides, _packing)
        vars(self).update(shape=shape, dtype=dtype, format=tag, _dims=dims, _packing=_packing)
        vars(self).update(_key=key, _hash=hash(key))
        counts = (prod(size or 1 for size in sizes) for sizes in (shape, self._stored_shape))
        if max(*counts, *(dim.extent * abs(dim.stride) for dim in dims), 0) * dtype.bits > MAX_BYTES * 8:
            raise InvalidArgument(f"the size of {self} overflows the limit of 2**56 bytes")

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a MemoryDesc is immutable")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MemoryDesc) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(MemoryDesc, strides=self._key[3], _packing=self._packing), self._key[:3]

    def __repr__(self) -> str:
        where = f"strides={self.strides}" if self.format == "strided" else f"'{self.format}'"
        return f"MemoryDesc({self.shape}, '{self.dtype}', {where})"

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype}:{self.format}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        """The number of elements, without padding."""
        return prod(self.shape)

    @cached_property
    def padded_shape(self) -> tuple[int, ...]:
        """The shape with each blocked axis rounded up to whole blocks."""
        if not self._dims:
            return self.shape
        return tuple(prod(dim.extent for dim in self._dims if dim.axis == axis) for axis in range(self.ndim))

    @cached_property
    def strides(self) -> tuple[int, ...] | None:
        """The stride of each logical axis; None if the format is blocked, opaque or `any`."""
        return tuple(dim.stride for dim in sorted(self._dims)) if len(self._dims) == self.ndim else None

    @cached_property
    def nbytes(self) -> int:
        """The bytes from the first stored element to the last, padding and `_s8s8` sums included."""
        self._require_concrete()
        if self.format == "strided":
            return self._span[1] - self._span[0]
        if self.format.endswith("_s8s8"):
            return self._sums_offset + 4 * prod(self.padded_shape[axis] for axis in self._sums_axes)
        return -(-prod(self._stored_shape) * self.dtype.bits // 8)

    def offset(self, index: Sequence[int]) -> int:
        """How many elements (bits, for `bin`) past the start the element at a logical index lies."""
        self._require_concrete()
        index = _integers("index", index)
        if self._packing:
            raise InvalidArgument(f"{self.format} is opaque, so its elements have no offsets")
        if len(index) != self.ndim or not all(0 <= i < n for i, n in zip(index, self.padded_shape, strict=True)):
            raise InvalidArgument(f"index {index} is outside shape {self.shape}")
        return sum(index[dim.axis] // dim.weight % dim.extent * dim.stride for dim in self._dims)

    def replace(self, *, shape: Iterable[int] | None = None, dtype: object = None, format: object = None) -> MemoryDesc:
        """A descriptor for new memory like this one's. A strided or opaque format becomes the plain one."""
        shape = self.shape if shape is None else _integers("shape", shape)
        dtype = self.dtype if dtype is None else require_data_type(dtype)
        if format is None and (self.format.rank == len(shape) or self.format == "any"):
            format = self.format if dtype is DataType.s8 else self.format.removesuffix("_s8s8")
        return _shared(shape, dtype, None if format is None else parse_format(format))

    def _require_concrete(self) -> None:
        if self.format == "any" or (self.format in OPAQUE and not self._packing):
            raise InvalidArgument(f"format {self.format} describes no memory yet: take it from a primitive's descs")

    @cached_property
    def _stored_shape(self) -> tuple[int, ...]:
        return self._packing.stored if self._packing else tuple(dim.extent for dim in self._dims)

    @cached_property
    def _span(self) -> tuple[int, int]:
        """The bytes that the tensor reaches, relative to its first element."""
        if self.format != "strided":
            return 0, self.nbytes
        if not self.size:
            return 0, 0
        width, reaches = self.dtype.bits // 8, [(dim.extent - 1) * dim.stride for dim in self._dims]
        return width * sum(min(reach, 0) for reach in reaches), width * (1 + sum(max(reach, 0) for reach in reaches))

    @cached_property
    def _memory(self) -> tuple[Any, ...]:
        """Equal for two descriptors that put every element in the same place, however they are spelt."""
        dims: list[Dim] = []
        for dim in sorted(dim for dim in self._dims if dim.extent > 1 and self.size):
            if dims and dims[-1].axis == dim.axis and dims[-1].extent * dims[-1].stride == dim.stride:
                dims[-1] = dims[-1]._replace(extent=dims[-1].extent * dim.extent)
            else:
                dims.append(dim)
        return self.shape, self.dtype, tuple(dims), self._packing, self._sums_axes

    @property
    def _sums_axes(self) -> tuple[int, ...]:
        """The group and output axes, which index the sums of an `_s8s8` format."""
        if not self.format.endswith("_s8s8"):
            return ()
        return tuple(axis for axis, letter in enumerate(self.format._letters) if letter in "go") or (0,)

    @property
    def _sums_offset(self) -> int:
        return -(-prod(self._stored_shape) // 4) * 4


@lru_cache(maxsize=256)
def _shared(shape: tuple[int, ...], dtype: DataType, tag: FormatTag | None) -> MemoryDesc:
    """Each planner in turn asks for the same few, and what one has worked out about them serves the next."""
    return MemoryDesc(shape, dtype, tag)


def _integers(name: str, values: Iterable[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise InvalidArgument(f"{name} must be a sequence of integers, not {values!r}") from None


def _strided_dims(shape: tuple[int, ...], dtype: DataType, strides: tuple[int, ...]) -> tuple[Dim, ...]:
    if len(strides) != len(shape):
        raise InvalidArgument(f"strides {strides} do not have the rank of shape {shape}")
    if dtype is DataType.bin:
        raise InvalidArgument("bin needs a format tag, not strides")
    return tuple(Dim(axis, 1, size, strides[axis]) for axis, size in enumerate(shape))


def _tag_dims(shape: tuple[int, ...], dtype: DataType, tag: FormatTag) -> tuple[Dim, ...]:
    dims: list[Dim] = []
    stride, weights = 1, [1] * len(shape)
    for axis, block in reversed([*((axis, 0) for axis in tag._order), *tag._blocks]):
        extent = block or -(-shape[axis] // weights[axis])
        if dtype is DataType.bin and not dims and not block:
            extent += -extent % 8  # each row starts on a byte
        dims.append(Dim(axis, weights[axis], extent, stride))
        weights[axis] *= extent
        stride *= extent or 1
    return tuple(reversed(dims))


def describe_array(shape: Sequence[int], strides: Sequence[int], dtype: DataType, axes: FormatTag) -> MemoryDesc:
    """Describe a framework's array whose own axes are named by `axes`.

    The strides decide only how it is stored, never which axis is which.
    """
    expected = len(axes._order) + len(axes._blocks)
    if len(shape) != expected:
        raise InvalidArgument(f"layout {axes} needs rank {expected}, but shape {tuple(shape)} has rank {len(shape)}")
    dense = _is_dense(shape, strides, range(len(shape)))
    logical = [shape[axes._order.index(axis)] for axis in range(len(axes._order))]
    if not axes.is_plain:
        for axis, block in axes._blocks:
            logical[axis] *= block
        desc = MemoryDesc(logical, dtype, axes)
        if not dense or desc._stored_shape != tuple(shape) or desc._sums_axes:
            raise InvalidArgument(f"an array of shape {tuple(shape)} is not contiguous {axes} data: use from_buffer")
        return desc
    if dense:
        return MemoryDesc(logical, dtype, axes)
    by_stride = sorted(range(len(shape)), key=lambda position: -strides[position])
    if _is_dense(shape, strides, by_stride):
        return MemoryDesc(logical, dtype, spell(axes, tuple(axes._order[position] for position in by_stride)))
    return MemoryDesc(logical, dtype, strides=[strides[axes._order.index(axis)] for axis in range(len(shape))])


def _is_dense(shape: Sequence[int], strides: Sequence[int], order: Sequence[int]) -> bool:
    expected = 1
    for position in reversed(order):
        if shape[position] > 1 and strides[position] != expected:
            return 0 in shape
        expected *= shape[position]
    return True


def split_axis(desc: MemoryDesc, axis: int, outer: int) -> MemoryDesc:
    """The same memory, which must not be blocked, with one axis seen as (outer, size / outer)."""
    assert desc.strides is not None
    inner, stride = desc.shape[axis] // outer, desc.strides[axis]
    shape = (*desc.shape[:axis], outer, inner, *desc.shape[axis + 1 :])
    strides = (*desc.strides[:axis], inner * stride, stride, *desc.strides[axis + 1 :])
    return describe_array(shape, strides, desc.dtype, plain_tag(len(shape)))
