"""A 3x3 product by Winograd's F(4,3): both factors go to 36 points, are multiplied at each, and come back.

The tiles cut the results, or in a weight gradient, whose results are the window, the depth.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod
from typing import NamedTuple

from adapter.engines.cuda import hardware
from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.few_columns import MOST_COLUMNS
from adapter.engines.cuda.gemm import multiply
from adapter.engines.cuda.launch import Launch, Step, scratch
from adapter.engines.cuda.product import COLUMN, PIXEL, Ending, Factor, Product, Run
from adapter.engines.cuda.sources import Fields
from adapter.engines.cuda.threads import blocks_for, ceil_div, divisor, even_part
from adapter.layout import DataType

_WINDOW, _TILE, _POINTS = 3, 4, 6  # along one axis
_SCRATCH_BYTES = 256 << 20  # past which a batch goes in parts
_PRODUCTS, _BYTES = 65, 16  # for each multiprocessor in a cycle
_LAUNCHES = 15_000  # cycles


class _Points(NamedTuple):
    """Scratch that holds, for each point, a matrix of the tiles of `leads` images by their channels."""

    name: str
    leads: int
    tiles: tuple[int, ...]
    channels: int
    is_planar: bool  # the tiles are adjacent, and not the channels

    @property
    def size(self) -> int:
        return self.leads * prod(self.tiles)

    @property
    def strides(self) -> tuple[int, int, int]:
        """Of a point, a tile and a channel. Lines are whole packs."""
        length, lines = (self.size, self.channels) if self.is_planar else (self.channels, self.size)
        pitch = ceil_div(length, 4) * 4
        return (pitch * lines, 1, pitch) if self.is_planar else (pitch * lines, pitch, 1)

    @property
    def allocation(self) -> Step:
        return scratch(self.name, 4 * _POINTS**2 * self.strides[0])

    def structs(self, side: int, first_lead: int) -> tuple[int, Fields, Fields]:
        """The blocks, form and plan of a transform."""
        threads, fastest = self.size * self.channels, self.size if self.is_planar else self.channels
        fields = {"count": threads, "fastest": divisor(fastest), "tiles": list(map(divisor, self.tiles))}
        fields |= {"point": self.strides[0], "pitch": max(self.strides[1:]), "first_lead": first_lead}
        return blocks_for(threads), {"side": side, "is_planar": self.is_planar}, fields


class Winograd:
    def __init__(self, product: Product, is_weight_gradient: bool) -> None:
        self.product, self.cuts_depth = product, is_weight_gradient
        self.images, self.inputs = (product.depth, product.rows) if self.cuts_depth else (product.rows, product.depth)
        self.tiles = tuple(ceil_div(walk.taps if self.cuts_depth else walk.rows, _TILE) for walk in product.walks)
        self.image_bytes = 4 * _POINTS**2 * prod(self.tiles) * (self.inputs.extent + product.columns.extent)

    def pays(self) -> bool:
        """Whether it beats the direct product within its scratch. Each point's matrices are written, and then read."""
        product, images = self.product, self.images.extent
        pairs = self.inputs.extent * ceil_div(product.columns.extent, 32) * 32
        saved = images * pairs * (prod(w.rows * w.taps for w in product.walks) - _POINTS**2 * prod(self.tiles))
        moved = 2 * (images * self.image_bytes + 4 * _POINTS**2 * pairs)
        fits = self.image_bytes <= _SCRATCH_BYTES and product.columns.extent > MOST_COLUMNS
        return fits and saved / _PRODUCTS > moved / _BYTES + _LAUNCHES * hardware.least().multiprocessors

    def _sources(self, points: _Points, first_image: int) -> Launch:
        walks = self.product.walks
        blocks, form, fields = points.structs(_POINTS, first_image)
        fields |= {"lead": self.images.source, "channel": self.inputs.source, "steps": [w.source for w in walks]}
        fields |= {"sizes": [w.size for w in walks], "before": [w.before + 2 * (w.tap_step < 0) for w in walks]}
        return Launch("winograd.to_points", blocks, [self.product.source.name, points.name], form, fields)

    def _weights(self, points: _Points, first_lead: int) -> Launch:
        """The taps of a data gradient run backwards, and are turned round."""
        product = self.product
        blocks, form, fields = points.structs(_TILE if self.cuts_depth else _WINDOW, first_lead)
        steps = [walk.weights * walk.tap_step for walk in product.walks]
        fields |= {"lead": product.depth.weights, "channel": product.columns.weights, "steps": steps}
        fields["first"] = product.first_weight - sum(2 * min(step, 0) for step in steps)
        fields["sizes"] = [walk.taps for walk in product.walks]
        return Launch("winograd.to_points", blocks, [product.weights.name, points.name], form, fields)

    def _results(self, points: _Points, first_lead: int, chain: Chain, target: Operand) -> Launch:
        product = replace(self.product, source=Factor(points.name, DataType.f32))
        side = _WINDOW if self.cuts_depth else _TILE
        blocks, form, fields = points.structs(side, first_lead)
        sizes = [walk.rows for walk in product.walks]
        lanes = chain.lanes(target, PIXEL, sizes[1], side) if target.strides[PIXEL] == 1 else 1
        end = Ending(chain, target, PIXEL, lanes)
        return product.launch("winograd.from_points", blocks, end, form, fields | {"sizes": sizes})

    def _at_points(self, sources: _Points, weights: _Points, sums: _Points, adds: bool) -> list[Step]:
        point, *strides = sources.strides
        rows, depth = list(zip((sources.size, sources.channels), strides, strict=True))[:: -1 if self.cuts_depth else 1]
        product = Product(
            Factor(sources.name, DataType.f32),
            Factor(weights.name, DataType.f32),
            rows=Run(*rows),
            depth=Run(*depth, weights.strides[1]),
            columns=Run(weights.channels, 0, weights.strides[2]),
            groups=Run(_POINTS**2, point, weights.strides[0]),
        )
        target = Operand(sums.name, DataType.f32, (sums.strides[1], sums.strides[0], sums.strides[2], 0, 0))
        return multiply(product, Chain().plus(target) if adds else Chain(), target)

    def steps(self, chain: Chain, target: Operand) -> list[Step]:
        images, columns = self.images.extent, self.product.columns
        part = even_part(images, max(_SCRATCH_BYTES // max(self.image_bytes, 1), 1))
        window = (self.inputs.extent, (1, 1))
        steps: list[Step] = []
        for first in range(0, images, part):
            tiled = (min(part, images - first), self.tiles)
            sources = _Points("sources at points", *tiled, self.inputs.extent, self.inputs.source != 1)
            of_weights, of_sums = (tiled, window) if self.cuts_depth else (window, tiled)
            weights = _Points("weights at points", *of_weights, columns.extent, columns.weights != 1)
            sums = _Points("sums at points", *of_sums, columns.extent, target.strides[COLUMN] != 1)
            if not first:
                steps += [each.allocation for each in (sources, weights, sums)]
            if self.cuts_depth or not first:
                steps.append(self._weights(weights, first))
            steps.append(self._sources(sources, first))
            steps += self._at_points(sources, weights, sums, adds=self.cuts_depth and first > 0)
            if not self.cuts_depth or first + part >= images:
                steps.append(self._results(sums, 0 if self.cuts_depth else first, chain, target))
        return steps
