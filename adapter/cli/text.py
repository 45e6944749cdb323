"""Shapes and descriptors as they are typed, and tables as they are printed."""

from __future__ import annotations

import re
from collections.abc import Sequence

from adapter.core.problem import check
from adapter.layout import MemoryDesc


def parse_shape(text: str) -> tuple[int, ...]:
    """2x3x4, or 2,3,4 with or without brackets."""
    sizes = re.split(r"\s*[x,]\s*", text.lower().strip("()[], "))
    valid = all(size.isdecimal() and len(size) < 40 for size in sizes)
    check(valid, f"a shape is whole numbers such as 1x3x224x224, not {text!r}")
    return tuple(map(int, sizes))


def parse_desc(text: str) -> MemoryDesc:
    """SHAPE[:DTYPE[:FORMAT]]"""
    shape, _, rest = text.partition(":")
    dtype, _, format = rest.partition(":")
    return MemoryDesc(parse_shape(shape), dtype or "f32", format or None)


def print_table(rows: Sequence[Sequence[object]], indent: str = "  ") -> None:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip())
