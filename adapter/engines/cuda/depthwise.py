"""Launches a product that is a depthwise convolution with a small window."""

from __future__ import annotations

from math import gcd

from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.launch import Launch
from adapter.engines.cuda.product import GROUP, PIXEL, Ending, Product, Walk
from adapter.engines.cuda.strips import channels_under, inputs_of, is_small, strip, tile_height, window
from adapter.engines.cuda.threads import MAX_HELD, blocks_for, ceil_div, divisor, lanes_for


def takes(product: Product) -> bool:
    axes = [walk.axis for walk in product.walks]
    is_depthwise = product.groups.extent > 1 and product.depth.extent == product.columns.extent == 1
    if not is_depthwise or len(axes) not in (1, 2) or not is_small(axes):
        return False
    is_usual = all(axis.kernel and abs(axis.before) <= axis.reach for axis in axes)
    return is_usual and 1 in (product.groups.source, product.walks[-1].source)


def launch(product: Product, chain: Chain, target: Operand) -> Launch:
    walks, groups = [Walk(), *product.walks][-2:], product.groups
    (down, across), taps = (walk.axis for walk in walks), [walk.tap_weights for walk in walks]
    first_weight = product.first_weight + sum(walk.first_tap for walk in walks)
    is_planar, source_strides = groups.source != 1, (product.rows.source, walks[0].source)
    if is_planar:
        is_adjacent = walks[1].pixels == target.strides[PIXEL] == 1
        lanes = chain.lanes(target, PIXEL, across.out, 4, product.first_pixel, walks[0].pixels) if is_adjacent else 1
        channels, width = 1, lanes
        read = lanes_for([product.source.dtype], across.size, width * across.stride, groups.source, *source_strides)
    else:
        most = channels_under(down, across)
        read = lanes_for([product.source.dtype], groups.extent, most, walks[1].source, *source_strides)
        channels = lanes = read = chain.lanes(target, GROUP, read)
        width = gcd(across.out + across.out % 2, 2 if most == 4 or across.stride > 1 else 4)
    packs, most_rows = groups.extent // channels, min(MAX_HELD // (width * channels), 4 if width > lanes else 8)
    abreast = product.rows.extent * packs * ceil_div(across.out, width)
    height = tile_height(down.out, most_rows // down.stride, abreast)
    is_packed = groups.weights == 1 and lanes_for([product.weights.dtype], first_weight, *taps) >= channels
    form = {
        "source": product.source.form(read),
        "weights": product.weights.form(channels if is_packed else 1),
        "is_planar": is_planar,
        "channels": channels,
        "down": window(down, height),
        "across": window(across, width),
        "strip": strip(product.source.dtype, read, channels, inputs_of(across, width), -across.before),
    }
    count = abreast * ceil_div(down.out, height)
    fields = product.factor_fields() | {
        "count": count,
        "groups": divisor(packs),
        "tiles": [divisor(ceil_div(down.out, height)), divisor(ceil_div(across.out, width))],
        "sizes": (down.size, across.size),
        "outs": (down.out, across.out),
        "image_source": product.rows.source,
        "source": [walk.source for walk in walks],
        "first_weight": first_weight,
        "weights": taps,
        "pixels": [walk.pixels for walk in walks],
    }
    end = Ending(chain, target, PIXEL if is_planar else GROUP, lanes)
    return product.launch("depthwise.tiles", blocks_for(count), end, form, fields)
