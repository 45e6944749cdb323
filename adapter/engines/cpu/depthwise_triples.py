"""3x3 depthwise layers from bytes to bytes on AVX2, whose source is read where it lies."""

from __future__ import annotations

from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.convolution import is_depthwise
from adapter.engines.cpu.library import AVX2, Isa, Kernel, chosen_isa, constant, implements
from adapter.engines.cpu.tiling import ceil_div, even_piece, few_tasks, shared_piece
from adapter.engines.cpu.weighted import Pass, image_of, in_panels, require_direct, require_unfused
from adapter.layout import DataType
from adapter.primitives import post
from adapter.primitives.weighted import Weighted
from adapter.primitives.window import Axis

_BUNDLE = 32  # channels of a pixel that are read at once
_BLOCK_COLUMNS, _PIXEL_COLUMNS = 4, 2  # of a strip
_TASK = 1 << 16  # outputs
_PER_FILTER = 1024  # pixels, enough to repay splitting their taps


def _has_loop(axis: Axis, stride: int) -> bool:
    after = (axis.out - 1) * axis.stride + axis.kernel - axis.before - axis.size
    return (axis.kernel, axis.dilation, axis.stride) == (3, 1, stride) and stride <= 2 and max(axis.before, after) <= 1


@implements(Weighted, "triples", 72, [Direction.forward_inference, Direction.forward_training])
def triples(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    require(isa == AVX2, "it is written for AVX2")
    require(is_depthwise(problem) and not problem._transposed, "it needs a depthwise convolution")
    require(problem.src.dtype.is_integer, "it takes integers")
    require_direct(problem)
    require_unfused(problem)
    is_centred = problem._quants.weights.zero_point == 128 * (problem.weights.dtype is DataType.u8)
    require(is_centred, "it needs weights that lie from -128 to 127, less their zero point")
    work = Pass(problem, direction, isa)
    has_loop = len(work.axes) == 2 and all(_has_loop(axis, work.axes[0].stride) for axis in work.axes)
    require(has_loop, "it has no loop for this window")
    is_given_blocks = image_of(problem, work.descs["src"])["block"] == isa.lanes
    plan = _plan(work)
    if isa != chosen_isa() and not is_given_blocks:
        raise Outranked("depthwise is faster on wider vectors", lambda: plan)
    return plan


def _plan(work: Pass) -> Plan:
    problem, (height, width), channels = work.problem, work.axes, work.problem.groups
    if work.may_choose_blocks and width.out >= _BLOCK_COLUMNS:
        work.choose_blocks()
    source, (chain, bias) = image_of(problem, work.descs["src"]), work.start_chain()
    is_blocked = source["block"] == AVX2.lanes
    is_last = source["block"] == channels >= _BUNDLE and channels % AVX2.lanes == 0
    require(is_blocked or is_last, "it needs blocks of 8 channels, or 32 or more channels last, in whole vectors")
    require(width.out >= (_BLOCK_COLUMNS if is_blocked else _PIXEL_COLUMNS), "the rows are too short")
    work.kernel = Kernel("depthwise_triples", AVX2, 4 * work.descs["dst"].size)
    work.add_post_ops(chain, list(post.named(problem.post_ops)))
    finish = work.stage(chain, "weights", bias, by_planes=is_blocked, can_requantise=True)
    is_bytes = finish["in_kernel"] and work.descs["dst"].dtype.bits == 8
    require(is_bytes, "it needs a result of bytes in the source's format, after at most a clamp")
    work.descs["weights"] = in_panels(problem._weights_shape, channels, DataType.f32, work.width, False, "depthwise")
    tile = (_tile_of_blocks if is_blocked else _tile_of_pixels)(work.batch, channels, height.out, width)
    return work.plan(
        {
            "source": source,
            "images": work.batch,
            "height": height.size,
            "width": width.size,
            "rows": height.out,
            "columns": width.out,
            "stride": width.stride,
            "top": height.before,
            "left": width.before,
            "zero_point": problem._quants.src.zero_point,
            "weights_zero_point": problem._quants.weights.zero_point,
        }
        | dict(zip(("tile_images", "tile_channels", "tile_rows", "strip_rows"), tile, strict=True))
        | {name: finish[name] for name in ("weights", "bias", "chain", "target")}
    )


def _tile_of_blocks(images: int, channels: int, rows: int, width: Axis) -> tuple[int, int, int, int]:
    """Whole planes, or a band of one."""
    blocks, pixels = ceil_div(channels, AVX2.lanes), rows * width.out
    most = min(_TASK // AVX2.lanes, images * blocks * pixels // few_tasks())
    tile_images = even_piece(images, min(_PER_FILTER, most) // pixels)
    strip = even_piece(rows, constant("most_strip_rows"))
    tile_blocks = shared_piece(blocks, most // (tile_images * pixels), repeats=ceil_div(images, tile_images))
    return tile_images, tile_blocks * AVX2.lanes, even_piece(rows, most // width.out, strip), strip


def _tile_of_pixels(images: int, channels: int, rows: int, width: Axis) -> tuple[int, int, int, int]:
    """A cache line of each pixel, or more where that would leave the last task less than a bundle."""
    tile_channels = min(2 * _BUNDLE, channels)
    while 0 < channels % tile_channels < _BUNDLE:
        tile_channels = min(tile_channels + _BUNDLE, channels)
    is_crowded = width.size * channels % 4096 == 0  # a strip's rows would all fall in one set of the cache
    strip = even_piece(rows, 4 // width.stride if is_crowded else 16)
    most = min(_TASK, images * rows * width.out * channels // few_tasks()) // (width.out * tile_channels)
    return even_piece(images, most // rows), tile_channels, even_piece(rows, most, strip), strip
