"""Notices that a model's weights have changed, which Paddle does not record."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from operator import attrgetter
from typing import Any

import numpy as np

from adapter.core import registry
from adapter.core.arrays import host_array
from adapter.core.memory import as_tensor
from adapter.core.tensor import Tensor
from adapter.layout import DataType, MemoryDesc
from adapter.paddle.translation import is_native

_SAMPLES = 8  # of each tensor; reading them all would take a third as long as the model
_version_of = attrgetter("inplace_version")


def _sampled_words(tensor: Tensor) -> np.ndarray:
    """Their addresses, counted in words. Bytes may be of 64-bit elements, so those take both halves."""
    words = (tensor.pointer + np.linspace(0, tensor.desc.nbytes - 1, _SAMPLES, dtype=np.int64)) // 4
    is_wide = tensor.dtype is DataType.u8 and tensor.pointer % 8 == tensor.desc.nbytes % 8 == 0
    return np.concatenate([words, words ^ 1]) if is_wide else words


def _is_plain(tensor: Any) -> bool:
    return bool(tensor.place.is_cpu_place() and tensor.is_contiguous())


def _bytes_of(tensor: Any) -> Tensor:
    """For a type that we lack, such as float64."""
    desc = MemoryDesc((prod(tensor.shape) * tensor.element_size(),), DataType.u8)
    return Tensor(desc, tensor.data_ptr(), registry.framework_named("paddle").retain(tensor), False, "cpu")


class Watch:
    """An optimizer step or other weights change nearly every value, so a few tell. Indexing counts its own changes."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._tensors = list(tensors)
        held = [each for each in self._tensors if each._is_initialized()]
        views = [as_tensor(each) for each in held if is_native(each)]
        views += [_bytes_of(each) for each in held if not is_native(each) and _is_plain(each)]
        self._views = [each for each in views if each.engine == "cpu" and each.format != "strided" and each.desc.size]
        self._memory, self._places = np.empty(0, np.int32), np.empty(0, np.int64)
        if self._views:  # one array spans them all, so that one call reads every sample
            first = min(self._views, key=lambda each: each.pointer)
            self._places = np.concatenate([_sampled_words(each) for each in self._views]) - first.pointer // 4
            words = MemoryDesc((int(self._places.max()) + 1,), DataType.s32)
            self._memory = host_array(first._as(words, -(first.pointer % 4)))
        self._seen = self._look()

    def _look(self) -> tuple[bytes, list[int]]:
        return self._memory.take(self._places).tobytes(), [*map(_version_of, self._tensors)]

    @property
    def is_stale(self) -> bool:
        return self._look() != self._seen
