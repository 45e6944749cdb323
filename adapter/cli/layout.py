"""Draw where a format puts each element, and where the padding lies."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from math import prod

from adapter.cli.text import parse_shape, print_table
from adapter.layout import MemoryDesc, to_format_tag

_MOST_ROWS, _MOST_COLUMNS = 24, 8
_PADDING, _GAP = ".", "~"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("tag", help="such as nhwc or nChw8c")
    parser.add_argument("shape", nargs="+", help="in logical order, such as 1x3x2x2")
    parser.add_argument("--dtype", help="f32 by default, or s8 for an _s8s8 tag")


def run(arguments: Namespace) -> None:
    tag = to_format_tag(arguments.tag)
    dtype = arguments.dtype or ("s8" if tag.endswith("_s8s8") else "f32")
    desc = MemoryDesc(parse_shape("x".join(size.strip(",") for size in arguments.shape)), dtype, tag)
    stored = prod(desc._stored_shape)
    print(f"{desc} is stored as {'x'.join(map(str, desc._stored_shape))} in {desc.nbytes} bytes")
    print(f"{desc.size} elements and {stored - desc.size} of padding; the padded shape is {desc.padded_shape}")
    if stored:
        print(f"Each cell is an index ({','.join(tag._letters)}); {_PADDING} is padding, and {_GAP} is left out.\n")
        print_table(_drawing(desc, stored), indent="")
    if desc._sums_axes:
        print(f"\n{(desc.nbytes - desc._sums_offset) // 4} s32 sums follow, from byte {desc._sums_offset}.")


def _drawing(desc: MemoryDesc, stored: int) -> list[list[str]]:
    """One row for each run of the innermost axis, after its offset."""
    width = next((dim.extent for dim in reversed(desc._dims) if dim.extent > 1), 1)
    columns = _ends(width, _MOST_COLUMNS)
    return [
        [_GAP, *[""] * len(columns)]
        if row is None
        else [f"{row * width}:", *(_GAP if column is None else _cell(desc, row * width + column) for column in columns)]
        for row in _ends(stored // width, _MOST_ROWS)
    ]


def _ends(count: int, most: int) -> list[int | None]:
    """Every position, or the first and last few with None between them."""
    return [*range(count)] if count <= most else [*range(most * 3 // 4), None, *range(count - most // 4, count)]


def _cell(desc: MemoryDesc, offset: int) -> str:
    index = [0] * desc.ndim
    for dim in desc._dims:
        index[dim.axis] += offset // dim.stride % dim.extent * dim.weight
    return ",".join(map(str, index)) if all(map(int.__lt__, index, desc.shape)) else _PADDING
