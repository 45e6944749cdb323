"""A product from the narrow side of a strided window to the wide one, as a data gradient or a deconvolution is.

Wide positions a stride apart share their taps, so each such phase is a convolution that wastes no product.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from math import gcd, prod

from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.chain_launch import store
from adapter.engines.cuda.gemm import multiply
from adapter.engines.cuda.launch import Call, Step, scratch
from adapter.engines.cuda.product import COLUMN, LEAD, PIXEL, Product, Run, Walk
from adapter.engines.cuda.weighted import pixel_strides
from adapter.layout import DataType
from adapter.primitives.window import Axis

_FEWEST_JOINED, _MOST_CHANNELS = 8, 32  # phases; and on the wide side, past which each phase fills its own tiles


def _phases(axis: Axis, source: int, weights: int, pixels: int) -> Iterator[tuple[Walk, int, int]]:
    """The walk, first weight and first pixel of each."""
    common = gcd(axis.stride, axis.dilation)
    apart = axis.stride // common
    first_taps = {tap * axis.dilation % axis.stride: tap for tap in range(min(apart, axis.kernel))}
    for phase in range(min(axis.stride, axis.size)):
        first = first_taps.get((phase + axis.before) % axis.stride, axis.kernel)
        walk = Walk(
            size=axis.out,
            before=(first * axis.dilation - phase - axis.before) // axis.stride,
            rows=len(range(phase, axis.size, axis.stride)),
            row_step=1,
            taps=len(range(first, axis.kernel, apart)),
            tap_step=-(axis.dilation // common),
            source=source,
            weights=weights * apart,
            pixels=pixels * axis.stride,
        )
        yield walk, first * weights, phase * pixels


def each_phase(
    whole: Product, axes: Sequence[Axis], source: Sequence[int], weights: Sequence[int]
) -> Iterator[Product]:
    """Given the spatial strides of the source and the weights."""
    pixels = pixel_strides([axis.size for axis in axes])
    for phase in product(*map(_phases, axes, source, weights, pixels)):
        first_weight, first_pixel = sum(each[1] for each in phase), sum(each[2] for each in phase)
        yield replace(whole, walks=[each[0] for each in phase], first_weight=first_weight, first_pixel=first_pixel)


def are_joined(axes: Sequence[Axis], groups: int, channels: int) -> bool:
    """Whether the phases are many, alike and narrow, as where patches become an image."""
    are_alike = all(axis.kernel % axis.stride == 0 and axis.dilation == 1 for axis in axes)
    return are_alike and groups == 1 and channels <= _MOST_CHANNELS and prod(a.stride for a in axes) >= _FEWEST_JOINED


def joined_phases(
    whole: Product, axes: Sequence[Axis], source: Sequence[int], weights: Sequence[int], chain: Chain, target: Operand
) -> list[Step]:
    """The last axis's phases join the columns, and those before are groups. The weights must have their channels last.

    They fill whole strides of a channels-last image in scratch, from which the chain then takes the target's part.
    """
    channels, last = whole.columns.extent, axes[-1].stride
    counts = [(axis.before % axis.stride + axis.size - 1) // axis.stride + 1 for axis in axes]
    image, *steps, _ = pixel_strides([1, *(n * axis.stride for n, axis in zip(counts, axes, strict=True)), channels])
    pixel = last * channels
    walks = [
        Walk(
            a.out,
            -(a.before // a.stride),
            n,
            1,
            a.kernel // a.stride,
            -1,
            apart,
            tap * a.stride,
            step * a.stride // pixel,
        )
        for a, n, apart, tap, step in zip(axes, counts, source, weights, steps, strict=True)
    ]
    deep, high = [(1, 0, 0), (1, 0, 0), *zip((axis.stride for axis in axes), weights, steps, strict=True)][-3:-1]
    joined = replace(whole, columns=Run(pixel, 0, 1), groups=Run(high[0], 0, high[1]), walks=walks)
    plan = [scratch("phases", 4 * image * whole.rows.extent)]
    for z in range(deep[0]):
        part = replace(joined, first_weight=z * deep[1], first_pixel=z * deep[2] // pixel)
        plan += multiply(part, Chain(), Operand("phases", DataType.f32, (image, high[2], 1, pixel, 0)))
    skipped = 4 * sum(axis.before % axis.stride * step for axis, step in zip(axes, steps, strict=True))
    sizes = [axis.size for axis in axes]

    def crop(call: Call) -> None:
        call["cropped"] = call["phases"] + skipped

    def by_axes(each: Operand) -> Operand:
        spatial = (each.strides[PIXEL] * step for step in pixel_strides(sizes))
        return each._replace(strides=(each.strides[LEAD], each.strides[COLUMN], *spatial))

    values = Chain.of(Operand("cropped", DataType.f32, (image, 1, *steps))) + chain.with_operands(by_axes)
    return [*plan, crop, *store(values, (whole.rows.extent, channels, *sizes), by_axes(target))]
