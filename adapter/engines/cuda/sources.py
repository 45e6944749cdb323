"""The kernels' text, and the plans that it declares."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from adapter.engines.cuda.threads import THREADS

# Each file takes the form and the plan of this name in plans.h.
FILES = {
    name: name
    for name in ("depthwise", "lrn", "pointwise", "pooling", "reorder", "rnn", "roi_pooling", "softmax", "winograd")
}
FILES |= {"narrow_gradient": "narrow_gradient", "pooling_tiles": "pooling", "pooling_bands": "pooling"}
FILES |= dict.fromkeys(("binary", "convolution", "few_columns", "narrow_groups", "pipeline"), "product")
Fields = dict[str, Any]  # of a struct in plans.h


class Variant(NamedTuple):
    """All that a kernel is compiled for. common.cuh and terms.cuh explain the fields."""

    file: str
    kernel: str
    form: tuple[int, ...]
    real: str = "float"
    sum: str = "float"
    bounds: tuple[int, int] = (THREADS, 2)  # of a block, and the blocks that a multiprocessor has registers for
    architecture: str = ""  # if its instructions are those of one alone
    is_large: bool = False
    is_aligned: bool = True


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


@cache
def text(file: str) -> str:
    """With no #include, since CuPy's cache on disk would not see a header change."""
    return _with_headers(f"{file}.cu", set())


def options(variant: Variant) -> tuple[str, ...]:
    return ("--std=c++17", *[f"-arch={variant.architecture}"] * bool(variant.architecture))


def source(variant: Variant) -> str:
    defines = {
        "FORM": ",".join(map(str, variant.form)),
        "ALIGNED": int(variant.is_aligned),
        "BOUNDS": "{}, {}".format(*variant.bounds),
        "FORM_TYPE": f"{FILES[variant.file]}_form",
        "PLAN_TYPE": f"{FILES[variant.file]}_plan",
        "INDEX": "long long" if variant.is_large else "int",
        "REAL": variant.real,
        "SUM": variant.sum,
    }
    head = "".join(f"#define {name} {value}\n" for name, value in defines.items())
    return f"{head}{text(variant.file)}ENTRY({variant.kernel})\n"


@cache
def declarations() -> tuple[Any, Any]:
    """cffi's view of plans.h, and its enumerators."""
    from cffi import FFI

    ffi = FFI()
    ffi.cdef(_with_headers("plans.h", set()))
    return ffi, ffi.dlopen(None)


def packed(struct: str, fields: Fields) -> bytes:
    ffi = declarations()[0]
    return bytes(ffi.buffer(ffi.new(f"struct {struct} *", fields)))


@cache
def constant(name: str) -> int:
    return int(getattr(declarations()[1], name.upper()))
