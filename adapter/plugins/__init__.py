"""The built-in frameworks. None imports its framework until a caller has, or asks for it by name."""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

from adapter.errors import InvalidArgument


def load_framework(module: str, distribution: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InvalidArgument(f"cannot import {module} ({error}): pip install {distribution}") from None


class _Overwritten:
    def __dlpack__(self, **options: Any) -> NoReturn:
        raise InvalidArgument("a tensor that the gradient needs was changed in place after the forward pass")


def unless_overwritten(saved: Iterable[Any], versions_then: Iterable[int], versions_now: Iterable[int]) -> list[Any]:
    """One that changed is an error only if the backward pass reads it, so an in-place ReLU may follow pooling."""
    triples = zip(saved, versions_then, versions_now, strict=True)
    return [tensor if then == now else _Overwritten() for tensor, then, now in triples]
