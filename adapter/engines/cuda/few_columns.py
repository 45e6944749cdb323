"""Launches a convolution with a few columns in each group, as where a network ends in an image."""

from __future__ import annotations

from dataclasses import replace
from math import gcd

from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.launch import Launch
from adapter.engines.cuda.product import COLUMN, PIXEL, Ending, Product, Run, Walk
from adapter.engines.cuda.sources import Fields
from adapter.engines.cuda.strips import inputs_of, is_small, strip, window
from adapter.engines.cuda.threads import (
    Team,
    blocks_for,
    ceil_div,
    divisor,
    even_part,
    fills_gpu,
    lanes_for,
    power_of_two,
    width_of,
)

MOST_COLUMNS, _WIDEST = 8, 8
_MOST_SUMS, _REGISTERS = 56, 104  # of a thread; the latter are for its sums and its strip
_WEIGHTS_BYTES, _LINE_BYTES = 52 * 1024, 128


def _has_strips(product: Product) -> bool:
    if not (product.walks and all(side.count for side in product.sides)):
        return False
    last = product.walks[-1]
    is_adjacent = 1 in (last.source, product.depth.source) and last.source <= product.rows.source
    return is_adjacent and is_small([last.axis]) and abs(last.axis.before) <= last.axis.reach


def _most_columns(product: Product) -> int:
    """With more, tiles are faster: above all on tensor cores, and where no taps share a strip's loads."""
    dtype, has_groups, last = product.source.dtype, product.groups.extent > 1, product.walks[-1]
    if not dtype.is_float:
        return (MOST_COLUMNS - 1) * (has_groups and not product.overflows)
    is_shared = last.taps > 1 or last.source > 1
    return MOST_COLUMNS if has_groups or (dtype.bits == 32 and is_shared) else MOST_COLUMNS // 2


class _Strips:
    """Cuts the last spatial axis into strips. What is left of the product is `outer`."""

    def __init__(self, product: Product, written: int) -> None:
        """A pack of the target has `written` pixels."""
        (*others, last), depth, groups, dtype = product.walks, product.depth, product.groups, product.source.dtype
        self.across, self.is_planar, self.columns = last.axis, last.source == 1, product.columns.extent
        strides = [product.rows.source, groups.source * (groups.extent > 1), *(walk.source for walk in others)]
        if self.is_planar:
            self.channels, read = 1, lanes_for([dtype], last.size, depth.source, *strides)
        else:
            self.channels = read = lanes_for(
                [dtype], depth.extent, 4 if groups.extent > 1 else 8, last.source, *strides
            )
        self.pack_bytes = self.channels * width_of(dtype)
        self.width = self._width(max(written, min(read, 4) * self.is_planar))
        self.read = gcd(read, self.width * self.across.stride) if self.is_planar else read
        count = ceil_div(last.rows, self.width)
        self.outer = replace(
            product,
            depth=Run(depth.extent // self.channels, depth.source * self.channels, depth.weights * self.channels),
            walks=[*others, Walk(count, rows=count, row_step=1, pixels=self.width * last.pixels)],
            first_weight=product.first_weight + last.first_tap,
        )
        self.team = self._team()
        in_a_line = 1 if self.is_planar else power_of_two(_LINE_BYTES // (depth.extent * width_of(dtype)))
        self.groups = min(power_of_two(groups.extent), in_a_line, 32 // self.team.size)  # of a block
        padded = self.columns if self.columns < 3 else ceil_div(self.columns, 4) * 4
        # An odd number of packs, so that the weights of neighbouring threads are in different banks.
        self.pitch = 4 * (ceil_div(last.taps * self.channels * padded, 4) | 1)

    def _width(self, unit: int) -> int:
        words, widths = ceil_div(self.pack_bytes, 4), range(2, min(_WIDEST, _MOST_SUMS // self.columns) + 1)
        most = max((w for w in widths if w * self.columns + inputs_of(self.across, w) * words <= _REGISTERS), default=1)
        unit = gcd(unit, power_of_two(most + 1) // 2)
        return unit * even_part(ceil_div(self.across.out, unit), most // unit)

    def _team(self) -> Team:
        """Its members share out the depth, so that a warp reads whole cache lines, and so that the GPU is full."""
        (rows, depth), pixel_bytes = self.outer.sides, self.outer.depth.extent * self.pack_bytes
        size, most = (1, 8) if self.is_planar else (power_of_two(min(pixel_bytes, 2 * _LINE_BYTES) // 32), 32)
        while (
            size < most and 4 * size <= depth.count and not fills_gpu(rows.count * self.outer.groups.extent * size // 2)
        ):
            size *= 2
        return Team(size, 32 // size if self.is_planar else 1)

    def form(self) -> Fields:
        reads = inputs_of(self.across, self.width), -self.across.before
        form = {name: getattr(self, name) for name in ("is_planar", "channels", "columns", "groups", "pitch", "team")}
        form["across"] = window(self.across, self.width)
        return form | {"strip": strip(self.outer.source.dtype, self.read, self.channels, *reads)}


def launch(product: Product, chain: Chain, target: Operand) -> Launch | None:
    """None for any other product, or where a group's weights are too many to stage."""
    if not (_has_strips(product) and 0 < product.columns.extent <= _most_columns(product)):
        return None
    *others, last = product.walks
    along_rows, starts = last.pixels == target.strides[PIXEL] == 1, [product.first_pixel, *(w.pixels for w in others)]
    written = chain.lanes(target, PIXEL, last.rows, 4, *starts) if along_rows else 1
    strips = _Strips(product, written)
    (rows, depth), (form, fields) = strips.outer.sides, strips.outer.matrix_structs()
    shared_bytes = 4 * strips.pitch * depth.count * strips.groups
    if shared_bytes > _WEIGHTS_BYTES:
        return None
    parts = ceil_div(product.groups.extent, strips.groups)
    form |= {"source": product.source.form(strips.read), "weights": product.weights.form(1)}
    form |= {"along_rows": along_rows, "few": strips.form()}
    fields["extents"] = [divisor(1), divisor(1), divisor(parts)]
    fields["few"] = (last.size, last.rows, last.source, last.pixels, last.tap_weights, product.depth.weights)
    lanes = chain.lanes(target, COLUMN, strips.columns) if target.strides[COLUMN] == 1 else 1
    end = Ending(chain, target, *((PIXEL, gcd(written, strips.width)) if along_rows else (COLUMN, lanes)))
    blocks = parts * blocks_for(rows.count * strips.groups * strips.team.size)
    return product.launch("few_columns.strips", blocks, end, form, fields, shared_bytes=shared_bytes)
