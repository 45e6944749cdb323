"""Notices that a model's weights have changed, which Paddle does not record."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from adapter.core.arrays import host_array
from adapter.core.memory import as_tensor
from adapter.layout import DataType, MemoryDesc
from adapter.paddle.translation import is_native

_SAMPLES = 8  # of each tensor; reading them all would take a third as long as the model


class Watch:
    """An optimizer step or other weights change nearly every value, so a few tell. Indexing counts its own changes."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._tensors = list(tensors)
        views = [as_tensor(each) for each in self._tensors if is_native(each) and each._is_initialized()]
        self._views = [each for each in views if each.engine == "cpu" and each.format != "strided" and each.desc.size]
        self._memory, self._places = np.empty(0, np.uint8), np.empty(0, np.int64)
        if self._views:  # one array spans them all, so that one call reads every sample
            first = min(self._views, key=lambda each: each.pointer)
            starts = [np.linspace(0, each.desc.size - 1, _SAMPLES, dtype=np.int64) for each in self._views]
            widths = [each.dtype.bits // 8 for each in self._views]
            self._places = np.concatenate(
                [
                    (each.pointer - first.pointer + start[:, None] * width + np.arange(width)).ravel()
                    for each, start, width in zip(self._views, starts, widths, strict=True)
                ]
            )
            self._memory = host_array(first._as(MemoryDesc((int(self._places.max()) + 1,), DataType.u8)))
        self._seen = self._look()

    def _look(self) -> tuple[bytes, list[int]]:
        return self._memory[self._places].tobytes(), [each.inplace_version for each in self._tensors]

    @property
    def is_stale(self) -> bool:
        return self._look() != self._seen
