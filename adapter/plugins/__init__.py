"""The built-in frameworks. None imports its framework until a caller has, or asks for it by name."""

import ctypes
import mmap
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from adapter.errors import InvalidArgument

LARGE = 4 << 20  # bytes of a new tensor, which repay huge pages


def load_framework(module: str, distribution: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InvalidArgument(f"cannot import {module} ({error}): pip install {distribution}") from None


@cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def ask_for_huge_pages(pointer: int, nbytes: int) -> None:
    """As NumPy does for a new array. Faulting in small pages takes several times as long as filling them."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -pointer % mmap.PAGESIZE
        _madvise()(pointer + skipped, (nbytes - skipped) & -mmap.PAGESIZE, mmap.MADV_HUGEPAGE)


class _Overwritten:
    def __dlpack__(self, **options: Any) -> NoReturn:
        raise InvalidArgument("a tensor that the gradient needs was changed in place after the forward pass")


def unless_overwritten(saved: Iterable[Any], versions_then: Iterable[int], versions_now: Iterable[int]) -> list[Any]:
    """One that changed is an error only if the backward pass reads it, so an in-place ReLU may follow pooling."""
    triples = zip(saved, versions_then, versions_now, strict=True)
    return [tensor if then == now else _Overwritten() for tensor, then, now in triples]
