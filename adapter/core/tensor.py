"""Tensor: a descriptor over memory that something else may own."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from adapter.core.quant import Quant
from adapter.core.streams import Stream
from adapter.errors import InvalidArgument
from adapter.layout import DataType, FormatTag, MemoryDesc
from adapter.layout.data_type import require_data_type
from adapter.layout.desc import describe_array
from adapter.layout.tag import plain_tag


class Tensor:
    """Made by `as_tensor`, `empty`, `from_buffer` and every primitive; plugins make one with `view_memory`."""

    __slots__ = (
        "__weakref__",
        "_desc",
        "_engine",
        "_owner",
        "_pointer",
        "_quant",
        "_refill",
        "_stream",
        "_token",
        "_writable",
    )

    def __init__(self, desc: MemoryDesc, pointer: int, owner: object, writable: bool, engine: str) -> None:
        self._desc = desc
        self._pointer = pointer
        self._owner = owner
        self._writable = writable
        self._engine = engine
        self._quant: Quant | None = None
        self._stream: Callable[[str], Stream] | None = None  # on a GPU, asks its framework for the current stream
        self._refill: Any = None  # the source, settings and call of the last plain reorder into it
        self._token = object()  # stands for it in caches, without keeping it alive

    @property
    def desc(self) -> MemoryDesc:
        return self._desc

    @property
    def shape(self) -> tuple[int, ...]:
        return self._desc.shape

    @property
    def ndim(self) -> int:
        return self._desc.ndim

    @property
    def dtype(self) -> DataType:
        return self._desc.dtype

    @property
    def format(self) -> FormatTag:
        return self._desc.format

    @property
    def engine(self) -> str:
        """Where the memory is: "cpu", or a kind and an index such as "cuda:0"."""
        return self._engine

    @property
    def pointer(self) -> int:
        """The address of the first element."""
        return self._pointer

    @property
    def quant(self) -> Quant | None:
        """The scale and zero point that came with an integer tensor, if any did."""
        return self._quant

    @property
    def data(self) -> Any:
        """The stored elements, not copied: `nChw8c` is (N, C/8, H, W, 8), and `bin` is bytes."""
        return _export().stored_array(self)

    def numpy(self, layout: object = None) -> np.ndarray:
        """A NumPy array, in logical order by default. It shares memory where it can."""
        array: np.ndarray = self.to("numpy", layout)
        return array

    def to(self, framework: str, layout: object = None, copy: bool | None = None) -> Any:
        """The tensor in a framework, its axes in `layout` order. `copy=None` copies only if it must."""
        return _export().export(self, framework, layout, copy)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.to("numpy", None, copy), dtype, copy=False if copy is False else None)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        return _export().export_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = _export().dlpack_device(self._engine)
        return device

    def __reduce__(self) -> tuple[Any, ...]:
        from adapter.core.exchange import restore, snapshot

        return restore, snapshot(self)

    def __repr__(self) -> str:
        return f"<Tensor {self._desc} on {self._engine}>"

    def _as(self, desc: MemoryDesc, offset: int = 0) -> Tensor:
        """The same memory from `offset` bytes on, under a descriptor that the caller knows to fit."""
        tensor = Tensor(desc, self._pointer + offset, self._owner, self._writable, self._engine)
        tensor._stream = self._stream
        return tensor


def _export() -> ModuleType:
    from adapter.core import export  # it runs reorders, which need Tensor

    return export


def view_memory(
    pointer: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: object,
    layout: FormatTag | None,
    owner: object,
    writable: bool = True,
    engine: str = "cpu",
) -> Tensor:
    """A Tensor over a framework's array. `strides` count elements, and `owner` keeps the memory alive."""
    desc, width = _describe(shape, strides, dtype, layout)
    if (pointer % width or not pointer) and desc.size:
        cause = f"is not aligned to its {width}-byte elements: copy it first" if pointer else "has no memory"
        raise InvalidArgument(f"the array of shape {shape} {cause}")
    return Tensor(desc, pointer, owner, writable, engine)


@lru_cache(maxsize=1024)
def _describe(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: object, layout: FormatTag | None
) -> tuple[MemoryDesc, int]:
    desc = describe_array(shape, strides, require_data_type(dtype), layout or plain_tag(len(shape)))
    return desc, desc.dtype.bits // 8
