"""Pooling with a small window: each thread writes a tile of pixels."""

from __future__ import annotations

from math import gcd

from adapter.engines.cuda.launch import Launch
from adapter.engines.cuda.pooling_pass import Pass
from adapter.engines.cuda.strips import inputs_of, strip, tile_height, window, windows_over
from adapter.engines.cuda.threads import MAX_HELD, ceil_div, divisor, lanes_for, width_of

_TILE_BYTES, _MOST_ROWS = 128, 8  # the bytes are those of the larger tensor


def _row_of_tile(work: Pass) -> tuple[int, int, int, int]:
    """Its channels and width, and the lanes of the source and the target. In a planar tensor they run along it."""
    _, down, across = work.axes
    if work.inner > 1:
        channels = min(work.channels, 8 if across.stride > 1 else 4)
        while not work.is_forward and channels * across.stride * down.stride > MAX_HELD:
            channels //= 2
        width = 1 + (across.reach > 2 * across.stride) if work.is_forward else across.stride
        return channels, width, channels, channels
    wide, narrow = lanes_for([work.dtype], across.size), lanes_for([work.dtype, work.winner_type], across.out)
    if work.is_forward:
        width = gcd(narrow, max(lanes_for([work.dtype]) // across.stride, 1), 4)
        return 1, width, gcd(wide, width * across.stride), width
    return 1, wide, 1 if wide % across.stride else gcd(narrow, wide // across.stride), wide


def tiles(work: Pass) -> Launch:
    (_, down, across), (depth, rows, columns) = work.axes, work.written
    channels, width, read, written = _row_of_tile(work)
    row_bytes = width_of(work.dtype) * width * channels * (down.stride * across.stride if work.is_forward else 1)
    held = MAX_HELD // 2 if work.winners and work.is_forward else MAX_HELD
    most = min(held // (width * channels), _TILE_BYTES // row_bytes, _MOST_ROWS)
    abreast = work.outer * depth * ceil_div(columns, width) * work.inner // channels
    height = tile_height(rows, most, abreast, 1 if work.is_forward else down.stride)
    if work.is_forward:
        rows_read, source = inputs_of(down, height), (inputs_of(across, width), -across.before)
    else:
        rows_read, source = windows_over(down, height)[0], windows_over(across, width)
    form = {
        "channels": channels,
        "rows_read": rows_read,
        "down": window(down, height),
        "across": window(across, width),
        "source": strip(work.dtype, read, channels, *source),
        "target": strip(work.dtype, written, channels, width),
    }
    extents = depth, ceil_div(rows, height), ceil_div(columns, width)
    compares_much = work.winners and not work.is_forward and 9 <= work.overlap <= 25 and depth == 1
    resident = 4 if compares_much else 2
    return work.launch(
        "pooling_tiles.", abreast * extents[1], form, resident=resident, extents=list(map(divisor, extents))
    )
