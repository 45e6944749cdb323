"""The kernels' text, and the plans that it declares."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any

_FLOATS = ("f32", "bf16", "f16")
# The values of TYPE that each file is compiled with; see `type` in plans.h.
VARIANTS = {
    "binary": ("mixed",),
    "convolution": ("f32", "mixed", "integer", "wide"),
    "lrn": _FLOATS,
    "pointwise": ("f32", "mixed", "wide"),
    "pooling": (*_FLOATS, "wide"),
    "reorder": ("s32", "s16", "u8", "mixed"),
    "rnn": ("f32",),
    "roi_pooling": ("mixed",),
    "softmax": ("f32", "mixed"),
}
OPTIONS = ("--std=c++17",)


def _read(name: str) -> str:
    here = Path(__file__).parent
    installed = here / "kernels"
    return ((installed if installed.is_dir() else here.parents[2] / "backends/cuda") / name).read_text()


def _with_headers(name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    return re.sub(r'#include "(.+)"', lambda match: _with_headers(match[1], seen), _read(name)).replace(
        "#pragma once", ""
    )


def source(file: str, variant: str) -> str:
    """One text with no #include, since CuPy's cache on disk would not see a header change."""
    return f"#define TYPE {variant.upper()}\n{_with_headers(f'{file}.cu', set())}"


@cache
def declarations() -> tuple[Any, Any]:
    """cffi's view of plans.h, and its enumerators."""
    from cffi import FFI

    ffi = FFI()
    ffi.cdef(_with_headers("plans.h", set()))
    return ffi, ffi.dlopen(None)


def constant(name: str) -> int:
    return int(getattr(declarations()[1], name.upper()))
