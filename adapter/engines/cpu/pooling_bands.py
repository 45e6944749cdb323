"""Forward pooling that is bound by reading, which pooling_bands.c does in the order of memory."""

from __future__ import annotations

from math import prod

from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.library import Isa, Kernel, constant, implements, in_turn, type_code
from adapter.engines.cpu.pooling import (
    descs_in,
    divisor_of,
    is_far,
    operation_of,
    reads_in_any_order,
    shares_most_taps,
    useful_lanes,
)
from adapter.engines.cpu.pooling_tiles import Gather, joined_axes
from adapter.engines.cpu.reorder import zero_padding
from adapter.engines.cpu.tiling import ceil_div, channel_block, even_piece, few_tasks, outgrows_cache
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import in_three_dimensions

_HELD = 4096  # elements of the target that wait in the first cache
_TILE = 1 << 15  # elements of the source
_PAGE = 4096  # bytes; the processor's prefetcher follows one stream in each
_F32_TERMS = 256  # that one sum may add up


def suits_bands(problem: Pooling, block: int, lanes: int) -> bool:
    """Whether its windows are wide, overlap little, and have pixels too long or too many to read one by one."""
    width, is_cached = problem._axes[-1], not is_far(problem, lanes)
    is_wide = 4 <= width.kernel <= 2 * width.stride + 1 and all(axis.dilation == 1 for axis in problem._axes)
    are_many = not is_cached and block == lanes and width.out >= 4 and width.kernel < 2 * width.stride
    are_reread = lanes == 16 and is_cached and width.stride < width.kernel <= 5  # which lists do faster
    if reads_in_any_order(lanes) and is_cached:
        if block % 1024 == 0 and width.kernel >= 5:  # a list's taps would crowd one set of the cache
            is_wide |= width.out <= 4 and all(axis.dilation == 1 for axis in problem._axes)
        elif block < (512 if width.kernel < 7 else 384) or (are_reread and problem.src.ndim < 5):
            return False
    return is_wide and problem.src.dtype == "f32" and (block >= (512 if are_reread else 128) or are_many)


@implements(Pooling, "bands", 45, FORWARD)
def bands(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    tag, block = channel_block(problem.src, max(isa.lanes, 8))
    pixel_bytes, taps = block * problem.src.dtype.bits // 8, prod(axis.kernel for axis in problem._axes)
    is_short = taps <= _F32_TERMS and problem.src.shape[-1] * pixel_bytes < _PAGE  # rows, each a pass of its own
    axes = in_three_dimensions(joined_axes(problem) if is_short else problem._axes)
    deep, high, wide = axes
    operation = operation_of(problem, direction)
    require(block >= isa.lanes, "the channels are not innermost, or do not fill its vectors")
    require(problem.src.dtype.is_float, "it takes floats")
    require(operation != "max_record", "it records no winners")
    require(all(axis.dilation == 1 for axis in axes), "it is dilated")
    is_filled = all(a.before < a.kernel and (a.out - 1) * a.stride < a.size + a.before for a in axes)
    require(is_filled or problem.output_size is not None, "a window holds only padding")
    terms = max(deep.kernel * high.kernel, wide.kernel)
    require(problem.algorithm == "max" or terms <= _F32_TERMS, "its sums are f32")
    descs, blocks = descs_in(problem, direction, tag), problem.src.shape[0] * ceil_div(problem.src.shape[1], block)
    rows, is_thin = blocks * deep.out * high.out, block < 4 * isa.lanes
    pieces = ceil_div(few_tasks() // 4, max(rows * wide.out, 1))
    lanes = block if is_thin else even_piece(block, min(_HELD, max(block // pieces, 64)), 4 * isa.lanes)
    lanes = block if 0 < block % lanes < isa.lanes else lanes
    columns = even_piece(wide.out, min(_HELD // lanes, max(wide.out * rows // few_tasks(), 4 if is_thin else 1)))
    has_long_lines = pixel_bytes >= 256 and wide.size * pixel_bytes >= _PAGE
    is_one_sum = wide.out == 1 and pixel_bytes <= 1024  # which a line keeps in registers
    kernel = Kernel("bands", isa, descs["dst"].size * (1 + taps)).fill(
        axes=axes,
        op=constant("max" if problem.algorithm == "max" else "mean"),
        type=type_code(problem.src.dtype),
        divisor=divisor_of(problem),
        adaptive=problem.output_size is not None,
        prefetch=outgrows_cache(descs["src"]),
        blocks=blocks,
        block=block,
        side_by_side=even_piece(high.kernel, 5) if has_long_lines and not is_one_sum else 1,
        tile_rows=even_piece(rows, min(_TILE // (columns * lanes * taps), rows // few_tasks())),
        tile_columns=columns,
        tile_lanes=lanes,
    )
    plan = Plan(descs, in_turn([kernel.on("src", "dst"), *zero_padding(isa, descs["dst"], "dst")]))
    is_apart = wide.out == 1 or wide.kernel <= wide.stride or problem.output_size is not None
    widest = useful_lanes(problem, direction)
    vectors = block // widest  # narrower ones would lose to channels on the widest
    is_long = wide.kernel >= 3 if vectors >= 4 else vectors and min(wide.kernel, wide.out) >= 4
    if reads_in_any_order(widest) and problem.src.dtype == "f32" and wide.out > 1 and problem.output_size is None:
        is_long = is_long and not 1 < vectors < (4 if is_far(problem, widest) else 32)
    is_long = is_long or (vectors and operation == "mean_exact")  # channels would sum in f64
    is_long = is_long or (widest == 16 and problem.algorithm == "max" and taps > 2048)  # and have one chain of maxima
    slides = shares_most_taps(Gather(problem, True, widest), operation, "channels", block)
    if slides or not ((is_apart and is_long) or suits_bands(problem, block, widest)):
        raise Outranked("channels is faster where windows overlap, or read short pieces of a row", lambda: plan)
    return plan
