"""Pooling with a large window: each block takes bands of rows, first down their columns and then across."""

from __future__ import annotations

from adapter.engines.cuda.launch import Launch
from adapter.engines.cuda.pooling_pass import Pass
from adapter.engines.cuda.strips import inputs_of, is_small, strip, tile_height, window, windows_over
from adapter.engines.cuda.threads import MAX_HELD, THREADS, ceil_div, divisor, even_part, fills_gpu
from adapter.primitives.window import Axis

_COLUMNS, _HEIGHT = 1024, 8  # of what a block holds
_LONGEST_ROW = 256  # of a window whose winner's column is marked in a byte


def _read(work: Pass, axis: Axis, written: int) -> int:
    """The most positions that this many results need."""
    if work.problem.output_size is not None:
        return ceil_div(written * axis.out, axis.size) + 1
    return inputs_of(axis, written) if work.is_forward else windows_over(axis, written)[0]


def _channels(inner: int, columns: int, held: int) -> int:
    """As many as leave room for a whole row, within what makes whole sectors and lines of memory."""
    most = next((each for each in (32, 16, 8) if each * columns <= held), 16)
    return inner if inner * columns <= held or inner < 2 * most else most


def _height(work: Pass) -> int:
    down, (_, rows, columns) = work.axes[1], work.written
    most = _HEIGHT * (2 if work.is_forward and not work.winners else 1)
    height = tile_height(rows, most, work.outer * work.inner * columns)
    if not work.is_forward and down.stride <= height:  # which taps fall where is then a constant
        height -= height % down.stride
    while height > 1 and _read(work, down, height) > MAX_HELD:
        height -= 1
    return height


def bands(work: Pass) -> Launch | None:
    """None if a column or a row of the window is more than a block can hold."""
    (_, down, across), (_, rows, columns) = work.axes, work.written
    held = _COLUMNS // 2 if work.inner == 1 and is_small([across]) else _COLUMNS
    source_columns = across.size if work.is_forward else across.out
    channels = _channels(work.inner, source_columns, held)
    height = _height(work)
    width = min(columns, held // channels)
    while width > 1 and min(_read(work, across, width), source_columns) * channels > held:
        width = width * 7 // 8
    width = even_part(columns, width)
    read, rows_read = min(_read(work, across, width), source_columns), _read(work, down, height)
    if rows_read > MAX_HELD or read * channels > held or (work.winners and across.reach > _LONGEST_ROW):
        return None
    count, parts = work.outer * ceil_div(rows, height), ceil_div(columns, width) * ceil_div(work.inner, channels)
    together = max(held // max(read, width) // channels, 1)
    while together > 1 and not fills_gpu(count // together * parts * THREADS):
        together //= 2
    form = {"channels": 1, "held_columns": held, "down": window(down, height)}
    if work.problem.output_size is not None:
        form["down"] = {"tile": height}
    form |= {"source": strip(work.dtype, 1, 1, rows_read), "target": strip(work.dtype, 1, 1, height)}
    return work.launch(
        "pooling_bands.",
        ceil_div(count, together) * parts * THREADS,
        form,
        shared_bytes=held * ceil_div(height, 4) * (20 if work.winners else 16),
        count=count,
        packs=divisor(ceil_div(work.inner, channels)),
        extents=[divisor(each) for each in (1, ceil_div(rows, height), ceil_div(columns, width))],
        part=(together, divisor(channels), divisor(read), divisor(width)),
    )
