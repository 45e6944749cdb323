"""The forms of the kernels whose threads each slide a small window over a tile of pixels."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import ceil_div, even_part, fills_gpu
from adapter.layout import DataType
from adapter.primitives.window import Axis

_LONGEST_STRIDE = 4
_WEIGHTS_HELD = 52  # in a thread's registers


def is_small(axes: Sequence[Axis]) -> bool:
    return all(
        axis.reach <= constant("max_reach") and axis.stride <= _LONGEST_STRIDE and axis.size < 2**30 for axis in axes
    )


def channels_under(down: Axis, across: Axis) -> int:
    """The most whose whole windows a thread can hold."""
    return next(each for each in (4, 2, 1) if each * down.kernel * across.kernel <= _WEIGHTS_HELD)


def strip(dtype: DataType, lanes: int, depth: int, count: int, start: int = 0) -> tuple[int, ...]:
    """See `strip_form` in plans.h. It begins `start` positions after the start of some pack."""
    return constant(dtype), lanes, count, start % (lanes // depth)


def window(axis: Axis, tile: int) -> tuple[int, ...]:
    return axis.kernel, axis.stride, axis.dilation, axis.before, tile


def inputs_of(axis: Axis, tile: int) -> int:
    return (tile - 1) * axis.stride + axis.reach


def windows_over(axis: Axis, tile: int) -> tuple[int, int]:
    """How many outputs may reach a tile of inputs, and where the first is if the tile is whole strides."""
    behind = axis.reach - 1 - axis.before
    slack = behind % gcd(tile, axis.stride)  # the least that a tile's first window starts after the earliest that could
    return max((tile + axis.reach - 2 - slack) // axis.stride + 1, 1), -(behind // axis.stride)


def tile_height(rows: int, most: int, threads: int, unit: int = 1) -> int:
    """In multiples of `unit`: even parts of the rows, or fewer if `threads` for each would not fill the GPU."""
    units = ceil_div(rows, unit)
    height = even_part(units, max(most // unit, 1))
    return unit * (height if fills_gpu(threads * units // height) else 1)
