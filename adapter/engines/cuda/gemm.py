"""Launches a product: in tiles, or where it is too narrow for those, on the direct kernel that suits it."""

from __future__ import annotations

from math import prod

from adapter.engines.cuda import depthwise, few_columns, hardware, narrow_gradient
from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.chain_launch import sums
from adapter.engines.cuda.launch import Launch, Step, scratch
from adapter.engines.cuda.product import COLUMN, GROUP, LEAD, NO_STRIDE, PIXEL, SPLIT, Ending, Launcher, Product
from adapter.engines.cuda.threads import THREADS, blocks_for, ceil_div, divisor, lanes_for, threads_to_fill, width_of
from adapter.engines.cuda.tiles import Loaded, Multiplier, Sizes, choose, tiles
from adapter.layout import DataType

_NARROW_GROUP = 8  # columns
_NARROW_BLOCKS, _SHORTEST_NARROW_SPLIT = 16, 64  # for each multiprocessor; and in terms


def _source_lanes(product: Product) -> tuple[int, bool]:
    """And whether they run along the depth."""
    rows, depth = product.sides
    along_depth = abs(depth.fastest.source) < abs(rows.fastest.source)
    along, other = (depth, rows) if along_depth else (rows, depth)
    if along.fastest.source != 1 or along.fastest.may_leave:
        return 1, along_depth
    strides = [digit.source for digit in (*along.slower, *other.moving)]
    strides += [product.first_source, product.groups.source * (product.groups.extent > 1)]
    return lanes_for([product.source.dtype], along.fastest.extent, *strides), along_depth


def _weights_lanes(product: Product) -> tuple[int, bool]:
    depth, columns, groups = product.sides[1], product.columns, product.groups
    deep = depth.fastest.other, depth.fastest.extent
    wide = columns.weights if columns.extent > 1 else NO_STRIDE, columns.extent
    (stride, extent), (across, _) = sorted([deep, wide])
    strides = [across, *(digit.other for digit in depth.slower), groups.weights * (groups.extent > 1)]
    return lanes_for([product.weights.dtype], extent, product.first_weight, *strides) if stride == 1 else 1, deep < wide


def _multipliers(product: Product) -> list[Multiplier]:
    source, weights, gpu = product.source.dtype, product.weights.dtype, hardware.least()
    is_taken = source.bits == weights.bits == 8 or (source is weights and source.bits == 16)
    if not is_taken or product.overflows or not gpu.has_tensor_cores:
        return [Multiplier.thread]
    has_zero_points = product.source.zero_point or product.weights.zero_point  # multiplied from a warp's registers
    return (
        [Multiplier.warp, Multiplier.warp_group] if gpu.has_warp_groups and not has_zero_points else [Multiplier.warp]
    )


def _result_lanes(product: Product, chain: Chain, target: Operand) -> tuple[int, int]:
    """The axis that is adjacent in the target, and the lanes along it."""
    if target.strides[COLUMN] == 1 and product.columns.extent > 1:
        axis, extent = COLUMN, product.columns.extent
    elif product.sides[0].lead_is_fastest:
        axis, extent = LEAD, product.rows.extent
    else:
        axis, extent = PIXEL, product.pixels if product.has_every_pixel else 1
    return axis, chain.lanes(target, axis, extent, 8) if target.strides[axis] == 1 else 1


def _has_flat_rows(product: Product, operands: list[Operand]) -> bool:
    follow_on = all(each.strides[LEAD] == each.strides[PIXEL] * product.pixels for each in operands)
    return follow_on and product.pixels > 1 and product.has_every_pixel and not product.sides[0].lead_is_fastest


def _in_tiles(product: Product) -> tuple[int, Launcher]:
    size = Sizes(product.sides[0].count, product.columns.extent, product.groups.extent, product.sides[1].count)
    multipliers, (form, fields), loaded = _multipliers(product), product.matrix_structs(), []
    on_tensor_cores = Multiplier.thread not in multipliers
    for name, factor, (lanes, along_depth) in [
        ("source", product.source, _source_lanes(product)),
        ("weights", product.weights, _weights_lanes(product)),
    ]:
        is_whole = on_tensor_cores and (along_depth or factor.dtype.bits == 16)  # as it goes into shared memory
        lanes, width = lanes if is_whole else min(lanes, 4), width_of(factor.dtype)
        # Copied lane by lane, packs meet in the banks of shared memory. That pays only if it spares many checks.
        is_checked = name == "source" and form["checked"] and size.columns >= 64
        if factor.dtype is DataType.f32 and along_depth and not is_checked:
            lanes = 1
        # Past the end of the depth, it is enough that the weights hold their zero point.
        needs_fill = factor.zero_point and (name == "weights" or any(walk.may_leave for walk in product.walks))
        is_copied = not needs_fill and (factor.dtype is DataType.f32 or (is_whole and lanes * width >= 4))
        loaded.append(Loaded(lanes, width, is_copied))
        form[name] = factor.form(lanes, along_depth, is_copied)
    source, weights = loaded
    candidates = [tile for each in multipliers for tile in tiles(source, weights, each, 8 if product.overflows else 4)]
    tile, splits = choose(size, candidates, _may_split(product), source, weights)
    extents = ceil_div(size.columns, tile.columns), ceil_div(size.rows, tile.rows), size.groups
    fields |= {"extents": list(map(divisor, extents)), "split_depth": _split_depth(size.depth, splits, tile.depth)}
    options = {"shared_bytes": tile.shared_bytes, "resident": tile.resident}
    architecture = hardware.WARP_GROUPS if tile.multiplier >= Multiplier.warp_group else ""
    kernel, blocks, threads = "convolution.tiles", prod(extents) * splits, THREADS
    if tile.multiplier is Multiplier.pipeline:
        fields |= {"count": blocks, "blocks": min(blocks, hardware.least().multiprocessors)}
        kernel, blocks, threads = "pipeline.tiles", fields["blocks"], 2 * THREADS

    def launch(chain: Chain, target: Operand) -> Launch:
        end = Ending(chain, target, *_result_lanes(product, chain, target), splits)
        own = {
            "has_flat_rows": _has_flat_rows(product, [*chain.operands, target]),
            "tile": tile[: -len(options)],
            "along_rows": end.axis != COLUMN,
        }
        return product.launch(
            kernel, blocks, end, form | own, fields, threads=threads, architecture=architecture, **options
        )

    return splits, launch


def _in_narrow_groups(product: Product) -> tuple[int, Launcher]:
    (rows, depth), columns, groups = product.sides, product.columns, product.groups
    threads = max(rows.count * columns.extent * groups.extent // 4, 1)
    busy = threads_to_fill(_NARROW_BLOCKS)
    splits = max(min(busy // threads, depth.count // _SHORTEST_NARROW_SPLIT * _may_split(product)), 1)
    source_strides = [product.first_source, *(digit.source for digit in rows.moving + depth.moving)]
    weights_strides = [product.first_weight, columns.weights * (columns.extent > 1), *(d.other for d in depth.moving)]

    def launch(chain: Chain, target: Operand) -> Launch:
        lanes, (form, fields) = chain.lanes(target, GROUP, groups.extent, 4), product.matrix_structs()
        form["along_rows"] = abs(rows.fastest.source) <= groups.source
        for name, factor, stride, others in [
            ("source", product.source, groups.source, source_strides),
            ("weights", product.weights, groups.weights, weights_strides),
        ]:
            form[name] = factor.form(lanes if stride == 1 and lanes_for([factor.dtype], *others) >= lanes else 1)
        extents = columns.extent, rows.count, groups.extent // lanes
        count, end = prod(extents) * splits, Ending(chain, target, GROUP, lanes, splits)
        fields |= {"count": count, "extents": list(map(divisor, extents))}
        fields["split_depth"] = _split_depth(depth.count, splits, 4)
        return product.launch("narrow_groups.direct", blocks_for(count), end, form, fields)

    return splits, launch


def _may_split(product: Product) -> bool:
    return product.has_every_pixel and not product.overflows


def _split_depth(depth: int, splits: int, unit: int) -> int:
    return ceil_div(depth, splits * unit) * unit


def _is_one_row(product: Product) -> bool:
    return product.rows.extent == 1 < product.depth.extent and not product.walks and product.source.dtype.is_float


def _of_one_row(product: Product, chain: Chain, target: Operand) -> list[Step]:
    """Each weight is used once, so this is a sum that goes as fast as they can be read."""
    source, weights, depth, groups = product.source, product.weights, product.depth, product.groups
    terms = Chain.of(
        Operand(weights.name, weights.dtype, (0, groups.weights, product.columns.weights, 0, depth.weights))
    )
    terms = terms.times(Operand(source.name, source.dtype, (0, groups.source, 0, 0, depth.source)))
    return sums(terms, (1, groups.extent, product.columns.extent, 1, depth.extent), target, after=chain)


def multiply(product: Product, chain: Chain, target: Operand) -> list[Step]:
    """With a long depth and few results, as in a weight gradient, parts of it are summed side by side, then joined."""
    if _is_one_row(product):
        return _of_one_row(product, chain, target)
    if depthwise.takes(product):
        return [depthwise.launch(product, chain, target)]
    if in_strips := few_columns.launch(product, chain, target):
        return [in_strips]
    if narrow_gradient.takes(product):
        splits, launch = narrow_gradient.in_parts(product)
    elif product.groups.extent > 1 and product.columns.extent < _NARROW_GROUP:
        splits, launch = _in_narrow_groups(product)
    else:
        splits, launch = _in_tiles(product)
    if splits == 1:
        return [launch(chain, target)]
    shape = (product.rows.extent, product.groups.extent, product.columns.extent, product.pixels)
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, target.strides, strict=False))
    dtype = DataType.f32 if product.source.dtype.is_float else DataType.s32
    parts = Operand("parts", dtype, (*target.strides[:SPLIT], span))
    joined = sums(Chain.of(parts), (*shape, splits), target, after=chain)
    return [scratch(parts.name, 4 * span * splits), launch(Chain(), parts), *joined]
