"""The built-in frameworks. None imports its framework until a caller has, or asks for it by name."""

from importlib import import_module
from types import ModuleType

from adapter.errors import InvalidArgument


def load_framework(module: str, distribution: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InvalidArgument(f"cannot import {module} ({error}): pip install {distribution}") from None
