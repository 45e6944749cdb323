"""Launches a product that is the weight gradient of a small window, with a few columns in each group."""

from __future__ import annotations

from math import prod

from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.few_columns import MOST_COLUMNS
from adapter.engines.cuda.launch import Launch
from adapter.engines.cuda.product import GROUP, Ending, Launcher, Product, Walk
from adapter.engines.cuda.strips import channels_under, inputs_of, is_small, strip, window
from adapter.engines.cuda.threads import (
    MAX_HELD,
    THREADS,
    ceil_div,
    divisor,
    even_part,
    lanes_for,
    power_of_two,
    threads_to_fill,
    width_of,
)
from adapter.primitives.window import Axis

_MOST_NARROW = 7  # columns of 16 bits. With more, or without groups, tensor cores are faster.
_LINE_BYTES, _BLOCKS = 128, 2  # the blocks are for each multiprocessor


def _swapped(walk: Walk) -> Axis:
    """The window, whose taps are the product's rows."""
    return Axis(walk.size, walk.taps, walk.rows, max(walk.tap_step, 1), max(walk.row_step, 1), walk.before)


def _is_planar(product: Product) -> bool:
    return product.walks[-1].source == product.walks[-1].weights == 1


def takes(product: Product) -> bool:
    axes, groups, columns = list(map(_swapped, product.walks)), product.groups, product.columns
    if len(axes) not in (1, 2) or not is_small(axes) or not all(side.count for side in product.sides):
        return False
    is_usual = all(0 <= w.before <= axis.reach and w.tap_step > 0 for w, axis in zip(product.walks, axes, strict=True))
    is_last = (product.rows.source if product.rows.extent > 1 else groups.source) == 1
    most = MOST_COLUMNS if product.source.dtype.bits == 32 else _MOST_NARROW * (groups.extent > 1)
    is_long = product.rows.extent * prod(axis.kernel for axis in axes) < product.sides[1].count
    is_narrow = 0 < columns.extent <= most and is_long and product.source.dtype.is_float
    return (
        is_usual
        and is_narrow
        and (is_last or _is_planar(product))
        and product.has_every_pixel
        and not product.first_weight
    )


def _tile(down: Axis, across: Axis, channels: int) -> tuple[int, int]:
    """Its height and width. Where they divide the results, no product needs a test."""
    width = 2 if across.stride > 2 else 7 if across.out % 7 == 0 and across.out % 4 and across.stride == 1 else 4
    most = max(min(MAX_HELD // (width * channels), 4) // down.stride**2, 1)
    return next(
        (each for each in range(most, (most - 1) // 2, -1) if down.out % each == 0), even_part(down.out, most)
    ), width


def in_parts(product: Product) -> tuple[int, Launcher]:
    """And into how many it splits the pixels."""
    walks, groups, images, rows, columns = (
        [Walk(), *product.walks][-2:],
        product.groups,
        product.depth,
        product.rows,
        product.columns,
    )
    (down, across), is_planar = map(_swapped, walks), _is_planar(product)
    source, given = product.source.dtype, product.weights.dtype
    sources = [images.source, walks[0].source, groups.source * (groups.extent > 1)]
    givens = [images.weights, walks[0].weights, groups.weights * (groups.extent > 1)]
    most, channels, joined = channels_under(down, across), 1, 1  # the last are the groups of a pack
    if not is_planar and rows.extent > 1:
        channels = lanes_for([source], rows.extent, most, walks[1].source, *sources)
    elif not is_planar and columns.extent == groups.weights == 1:
        channels = joined = lanes_for(
            [source, given], groups.extent, most, walks[1].source, walks[1].weights, *sources[:2], *givens[:2]
        )
    (height, width), read, taken = _tile(down, across, channels), channels, joined
    if is_planar:
        read = lanes_for([source], across.size, width * across.stride, rows.source * (rows.extent > 1), *sources)
        taken = lanes_for([given], across.out, width, columns.weights * (columns.extent > 1), *givens)
    tiles, packs = (ceil_div(down.out, height), ceil_div(across.out, width)), ceil_div(rows.extent, channels)
    count, tasks = images.extent * prod(tiles), groups.extent // joined * packs * columns.extent
    abreast = (
        1
        if is_planar
        else min(power_of_two(tasks), power_of_two(_LINE_BYTES // (channels * width_of(source)) * columns.extent), 32)
    )
    blocks = ceil_div(tasks, abreast)
    splits = max(min(threads_to_fill(_BLOCKS) // THREADS // blocks, count * abreast // (2 * THREADS)), 1)
    form = {
        "is_planar": is_planar,
        "channels": channels,
        "groups": joined,
        "abreast": abreast,
        "overhangs": down.out % height + across.out % width > 0,
        "down": window(down, height),
        "across": window(across, width),
        "source": strip(source, read, channels, inputs_of(across, width), -across.before),
        "given": strip(given, taken, joined, width),
    }
    fields = {
        "count": count,
        "tasks": tasks,
        "split_tiles": ceil_div(count, splits),
        "blocks": divisor(blocks),
        "columns": divisor(columns.extent),
        "packs": divisor(packs),
        "tiles": list(map(divisor, tiles)),
        "source": ((down.size, across.size), images.source, groups.source, rows.source, [w.source for w in walks]),
        "given": ((down.out, across.out), images.weights, groups.weights, columns.weights, [w.weights for w in walks]),
    }
    shared_bytes = 4 * THREADS // 32 * abreast * channels * down.kernel * across.kernel

    def launch(chain: Chain, target: Operand) -> Launch:
        end = Ending(chain, target, GROUP, 1, splits)
        return product.launch("narrow_gradient.windows", blocks * splits, end, form, fields, shared_bytes=shared_bytes)

    return splits, launch
