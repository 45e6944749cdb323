"""Pooling by gathering. One kernel serves five ways of filling its vectors."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

from adapter.core.config import current
from adapter.core.problem import FORWARD, Descs, Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.library import Isa, Kernel, chosen_isa, constant, has, implements, type_code, unless_narrower
from adapter.engines.cpu.pooling_tiles import Gather, joined_axes
from adapter.engines.cpu.tiling import cache_bytes, ceil_div, channel_block, outgrows_cache, stream_choices
from adapter.layout import DataType, FormatTag, MemoryDesc
from adapter.layout.tag import plain_tag
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import Axis

SLIDING = ((2, 1), (2, 2), (3, 1), (3, 2), (3, 3), (4, 2))  # kernels and strides that slide in every direction
_MOST_STAGED = 1 << 18  # elements
_LONG_ROW = 60  # pixels
_F32_TAPS = 256  # a mean of more adds partial sums in f64; so many bytes' sum also fits 16 bits


@implements(Pooling, "strips", 68)
def strips(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """Vectors along the rows of planes, where they lie."""
    gather = _of_planes(problem, direction, isa)
    width, lanes = gather.axes[2], chosen_isa().lanes  # narrower vectors would lose to planes on wide ones
    require(suits_strips(problem, width), "it needs f32, windows 2 or 3 wide, and a stride of 1 or 2")
    is_long = gather.target[2] >= (lanes if direction.is_forward else width.stride * lanes)
    require(is_long and width.size < 2**30, "the rows are shorter than its vectors, or past 2**30")
    operation = operation_of(problem, direction)
    require(operation != "mean_exact", "it sums in f32")
    require(operation != "max_backward" or problem._code[1] is DataType.u8, "the winners are not recorded in bytes")
    require(operation != "max_backward" or prod(a.kernel for a in gather.axes) <= 9, "scatter takes fewer steps")
    are_many = prod(problem.src.shape[:2]) >= lanes
    is_dense = (operation, width.kernel, width.stride) == ("max_record", 3, 1)
    require(not (are_many and is_dense), "planes load each tap of such windows from one cache line")
    plan = _plan(gather, direction, isa, "channels", "by_strips")
    if are_many and _are_poor_strips(gather, operation, lanes) and _can_stage(gather, lanes):
        raise Outranked("planes are faster with so many lines, or such short ones", lambda: plan)
    return plan


def has_usual_window(problem: Pooling, width: Axis) -> bool:
    return width.kernel in (2, 3) and width.stride <= 2 and width.dilation == 1 and not problem.output_size


def suits_strips(problem: Pooling, width: Axis) -> bool:
    return has_usual_window(problem, width) and problem.src.dtype is DataType.f32


def _are_poor_strips(gather: Gather, operation: str, lanes: int) -> bool:
    """A row's last vector is partly wasted. The limits were measured: for 8 lanes on Zen 3, and for 16 on Zen 5."""
    (depth, height, width), vectors = gather.axes, gather.target[2] / lanes
    lines = depth.kernel * height.kernel
    if lines == 1:
        return False
    if lines > 4 and width.stride == 1:
        return True
    if lanes != 8:
        return width.stride == 1 and vectors < 1.35
    if operation == "max_backward":
        return (width.kernel, width.stride) == (3, 1) and 1 < vectors < 1.7
    if width.stride == 1:
        return operation != "max_record" and vectors < (1.7 if width.kernel == 3 else 1.5)
    return gather.is_forward and width.kernel == 3 and (vectors < 3 if operation == "max_record" else 1 < vectors < 1.5)


@implements(Pooling, "wide", 60, FORWARD)
def wide(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """Vectors along the rows of one large window."""
    gather = _of_planes(problem, direction, isa)
    width, lanes = gather.axes[2], chosen_isa().lanes
    require(width.dilation == 1 and width.kernel >= 2 * isa.lanes, "the window's rows are dilated or too short")
    plan = _plan(gather, direction, isa, "wide")
    is_shared = width.out > 2 and width.kernel > 2 * width.stride and prod(problem.src.shape[:2]) >= lanes
    if (is_shared or width.kernel < 2 * lanes) and _can_stage(gather, lanes):
        raise Outranked("planes are faster where windows share most taps, or are short for wide vectors", lambda: plan)
    return plan


@implements(Pooling, "planes", 50)
def planes(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """Vectors across planes, whose tiles are transposed on the way in and out."""
    gather = _of_planes(problem, direction, isa)
    require(_can_stage(gather, isa.lanes), "one window of each plane would not fit in the cache")
    plan = _plan(gather, direction, isa, "planes")
    if _joins_windows_faster(gather, operation_of(problem, direction)):
        raise Outranked("so few planes fill vectors worse than their rows do", lambda: plan)
    return unless_narrower(isa.lanes == 16 and prod(problem.src.shape[:2]) <= 8, plan)


def _joins_windows_faster(gather: Gather, operation: str) -> bool:
    """Whether `channels` would win by taking several windows of a row in each vector."""
    src, (depth, height, width) = gather.problem.src, gather.axes
    is_small = depth.kernel * height.kernel <= 8 and width.kernel <= 16 and gather.problem.output_size is None
    are_few = prod(src.shape[:2]) <= min(3, width.size // 64)  # the windows at the edges go singly
    if not (is_small and are_few and src.dtype.is_float and chosen_isa().lanes > 4):
        return False
    if not gather.is_forward:
        return operation == "mean_backward" and width.stride == 1 < height.kernel
    return width.stride <= (8 if src.dtype is DataType.f32 else 1)


@implements(Pooling, "slices", 67)
def slices(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """As `planes`, on a few innermost channels at a time, which are staged as f32."""
    src, operation = problem.src, operation_of(problem, direction)
    gather, block = Gather(problem, direction.is_forward, isa.lanes), channel_block(src, max(isa.lanes, 8))[1]
    require(block >= isa.lanes and src.shape[1] % block == 0, "it needs innermost channels that fill its vectors")
    require(src.dtype.is_float and operation != "max_backward", "it takes floats, and no maximum's gradient")
    require(_can_stage(gather, 4 * isa.lanes), "one window of its channels would not fit in the cache")
    plan = partial(_plan, gather, direction, isa, "planes")
    if isa.lanes != useful_lanes(problem, direction) or not _repays_slicing(gather, operation, block):
        raise Outranked("staging repays only where many windows share narrow floats, or very long rows", plan)
    return plan()


def _repays_slicing(gather: Gather, operation: str, block: int) -> bool:
    """Narrow floats can then be reduced one axis at a time, and the rows of f32 fit the first-level cache."""
    problem, (depth, height, width) = gather.problem, gather.axes
    if problem.output_size or depth.kernel * height.dilation * width.dilation > 1 or width.out == 1:
        return False
    readers = height.kernel * width.kernel / (height.stride * width.stride)  # of each element
    is_long = block * (width.size + width.kernel) > 1 << 15
    return readers >= 12 if problem.src.dtype.bits < 32 and operation != "max_record" else is_long and readers > 25


@implements(Pooling, "channels", 40)
def channels(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """Vectors along the channels, where they lie."""
    plan = _plan(Gather(problem, direction.is_forward, isa.lanes), direction, isa, "channels")
    return unless_narrower(isa.lanes > useful_lanes(problem, direction), plan)


def useful_lanes(problem: Pooling, direction: Direction) -> int:
    """Those of the widest instruction set, unless a pixel would leave them part empty, as the fast walks cannot."""
    lanes, dtype = chosen_isa().lanes, problem.src.dtype
    block = channel_block(problem.src, max(lanes, 8))[1]
    longest = 8 if operation_of(problem, direction) == "max_record" else 15
    is_narrow = 8 <= block <= longest if dtype is DataType.f32 else block == 8 and dtype.bits > 8
    return min(lanes, 8) if is_narrow else lanes


def _of_planes(problem: Pooling, direction: Direction, isa: Isa) -> Gather:
    require(channel_block(problem.src, isa.lanes)[1] == 1, "the channels are innermost")
    return Gather(problem, direction.is_forward, isa.lanes)


def _can_stage(gather: Gather, lanes: int) -> bool:
    return prod(gather.box(1, 1)) * lanes <= _MOST_STAGED


def operation_of(problem: Pooling, direction: Direction) -> str:
    if not direction.is_forward:
        return "max_backward" if problem.algorithm == "max" else "mean_backward"
    if problem.algorithm == "max":
        return "max_record" if problem.return_indices or direction is Direction.forward_training else "max"
    few = prod(axis.kernel for axis in problem._axes) <= _F32_TAPS
    return "mean" if few and (problem.src.dtype.is_float or problem.src.dtype.bits == 8) else "mean_exact"


def divisor_of(problem: Pooling) -> int:
    counted = "all_taps" if problem.divide_by_kernel else "padded_taps"
    return constant(counted if problem.algorithm == "avg_include_padding" else "valid_taps")


def walk_of(gather: Gather, operation: str, method: str, block: int) -> str:
    """The fastest of the files that can take the rows."""
    problem, width, dtype = gather.problem, gather.axes[2], gather.problem.src.dtype
    if method == "channels" and is_packed(dtype, operation, block):
        return "packed"
    if operation == "max_record":
        return _recording_walk(gather, method, block)
    is_whole = method == "planes" or block % gather.vector == 0
    is_staged = method == "planes" and (dtype.is_float or dtype.bits == 8)
    is_f32 = is_staged or (dtype is DataType.f32 and block >= gather.vector)
    if not is_f32 or operation == "mean_exact":
        return "by_windows"
    is_regular = problem.output_size is None and width.dilation == 1
    is_thick = method == "channels" and block > max(gather.vector, 16) and (is_whole or block > 4 * gather.vector)
    if shares_most_taps(gather, operation, method, block):
        return "sliding"
    lines = gather.axes[0].kernel * gather.axes[1].kernel
    is_long, is_apart = has_long_rows(gather, method, block), width.kernel <= width.stride
    if is_long and (width.kernel < 3 * width.stride if lines == 1 else is_apart and width.kernel > 2):
        return "by_pixels"
    shares_little = width.kernel < 3 * width.stride or (width.kernel == 3 and lines <= 4)
    if reads_in_any_order(gather.vector) and block in (32, 48) and (width.kernel, width.stride) == (3, 2):
        shares_little = not is_far(problem, gather.vector)  # from memory, so short a pixel gains from sliding
    if gather.is_forward and is_thick and (not is_regular or shares_little):
        return "by_pixels"
    if not is_regular:
        return "by_windows"
    slides = not gather.is_forward or (width.stride < 3 and (lines <= 4 or width.kernel == width.stride))
    slides &= not (operation == "mean_backward" and width.stride == 1 and lines > 4 and not is_thick)
    if is_whole and (width.kernel, width.stride) in SLIDING and slides:
        return "sliding"
    if operation == "max_backward":
        separates = is_disjoint(problem) and method != "planes" and problem._code[1] is DataType.u8
    else:
        is_padded = any(axis.before or axis.after for axis in gather.axes)
        overlaps = width.kernel >= (width.stride + 1 if is_padded or is_long or lines > 9 else 2 * width.stride)
        overlaps |= reads_in_any_order(gather.vector) and width.kernel > max(width.stride, 4)
        is_large = min(lines, width.kernel) >= 7  # window by window, it would be read against the order of memory
        separates = operation == "mean_backward" or overlaps or is_large or not is_whole
    fits = max(width.kernel, width.stride) <= min(256, _MOST_STAGED // block)  # its line holds the padding too
    if separates and fits and width.out > 1:
        return "separable"
    if not (gather.is_forward and method == "channels" and width.out > 1):
        return "by_windows"
    return "by_pixels" if reads_in_any_order(gather.vector) or is_far(problem, gather.vector) else "by_windows"


def is_far(problem: Pooling, lanes: int) -> bool:
    """Whether the source is best read as if from memory: in order, and asked for ahead."""
    src = problem.src.replace(format=plain_tag(problem.src.ndim))
    if not reads_in_any_order(lanes):
        return outgrows_cache(src)
    moved = src.nbytes * (1 + prod(axis.out / max(axis.size, 1) for axis in problem._axes))
    return moved > cache_bytes() * 3 / 4  # other processes take their part


def prefetches(problem: Pooling, lanes: int, only_reads: bool, *tensors: MemoryDesc) -> bool:
    """Asking for lines that Zen 5's last cache holds only slows a loop that does little but load."""
    return outgrows_cache(*tensors) and (not only_reads or not reads_in_any_order(lanes) or is_far(problem, lanes))


def _recording_walk(gather: Gather, method: str, block: int) -> str:
    problem, (depth, height, width) = gather.problem, gather.axes
    lines = depth.kernel * height.kernel
    if not (method == "planes" or block >= gather.vector) or not problem.src.dtype.is_float or problem.output_size:
        return "by_windows"
    if width.kernel <= 3 and lines <= (3 if width.kernel == 3 else 4):
        return "by_pixels"
    fits = max(width.kernel, width.stride) <= 256 and prod(problem.src.shape[2:]) < 1 << 30  # its codes are signed
    return (
        "separable" if fits and width.dilation == 1 and width.out > 1 and width.stride < width.kernel else "by_windows"
    )


def is_packed(dtype: DataType, operation: str, block: int) -> bool:
    """Whether narrow elements stay so, where the channels are innermost."""
    is_half = block < 2 * chosen_isa().lanes and block % 8 == 0  # of a vector, which is as fast to widen
    return operation in ("max", "mean") and (dtype.bits == 8 or (dtype is DataType.bf16 and not is_half))


def shares_most_taps(gather: Gather, operation: str, method: str, block: int) -> bool:
    """Whether sliding the windows saves so many loads that it beats the order of memory."""
    (depth, height, width), problem = gather.axes, gather.problem
    is_whole = method == "planes" or (problem.src.dtype is DataType.f32 and block % gather.vector == 0)
    is_dense = width.dilation == 1 and problem.output_size is None and width.stride < width.kernel - 1
    if not (is_whole and is_dense and operation in ("max", "mean", "mean_backward")):
        return False
    lines = depth.kernel * height.kernel
    is_in_order, window = method == "planes" or block <= 16, (width.kernel, width.stride)
    in_any_order = gather.is_forward and reads_in_any_order(gather.vector)
    if window in ((5, 1), (5, 2)) or (window == (4, 2) and gather.is_forward and is_in_order):
        fewest = 6 if in_any_order and window == (5, 2) and block >= 64 else 5 * width.stride + 2
        return (1 < lines <= 5 or (lines == 1 and is_in_order)) and width.out >= fewest
    if window == (4, 2):
        return in_any_order and block < 64 and 1 < lines <= 4 and width.out >= 12
    is_thick = method == "channels" and gather.vector == 16 < block
    if not (gather.is_forward and is_thick and width.kernel == 3 and 1 < lines <= 4 and width.out >= 8):
        return False
    if in_any_order:
        return block % 1024 > 0 or is_far(problem, gather.vector)  # pixels whole pages apart crowd the cache's sets
    nbytes = 8 * problem.src.size  # a last cache on a mesh is read fastest in order
    return block >= 64 and not current().threads << 20 < nbytes <= cache_bytes()


def reads_in_any_order(lanes: int) -> bool:
    """Whether the caches supply scattered lines as fast as adjacent ones, as Zen 5's do and a mesh does not."""
    return lanes == 16 and not has("mesh")


def has_long_rows(gather: Gather, method: str, block: int) -> bool:
    """Whether single vectors, forward, lie in rows so long that those are best read one at a time."""
    depth, height, width = gather.axes
    is_line = depth.size * height.size == 1
    is_long = width.out >= 16 if is_line else width.out >= 8 and width.size >= _LONG_ROW and block == 8
    is_plain = gather.is_forward and gather.problem.src.dtype is DataType.f32 and gather.problem.output_size is None
    return is_plain and is_long and method == "channels" and block == gather.vector


def is_disjoint(problem: Pooling) -> bool:
    return all(axis.reach <= axis.stride for axis in problem._axes)


def descs_in(problem: Pooling, direction: Direction, tag: FormatTag) -> Descs:
    inputs, outputs = problem.arguments(direction)
    return {
        name: desc.replace(format=tag, dtype=DataType.s32 if desc.dtype is DataType.s16 else None)
        for name, desc in (inputs | outputs).items()
        if desc.ndim > 1
    }


def block_fields(problem: Pooling, block: int) -> dict[str, int]:
    batch, channels = problem.src.shape[:2]
    blocks = ceil_div(channels, block)
    return {"blocks": batch * blocks, "block": block, "image_blocks": blocks, "tail": channels - (blocks - 1) * block}


def _tile(gather: Gather, operation: str, method: str, walk: str, block: int, stream: bool) -> dict[str, Any]:
    """The fields of the plan that depend on whether it streams."""
    problem, lanes = gather.problem, gather.vector
    if walk == "separable" and method != "planes" and operation != "mean_backward":
        stream = False  # a stop in scratch costs it more than streaming saves
    is_paired = block % 16 == 0 and lanes >= 8 and not problem.return_indices  # see slide_window
    fills_lines = (block == lanes or is_paired) and problem.src.shape[1] % block == 0
    streams_rows = stream and walk in ("sliding", "by_pixels") and method != "planes" and fills_lines
    streams_rows &= operation != "max_record"
    if method == "planes":
        tile = gather.tile_of_planes() if block == 1 else gather.tile_of_slices(block)
    elif walk == "by_strips":
        tile = gather.tile_of_strips()
    else:
        tile = gather.tile_in_place(block, stream and not streams_rows)
        tile = gather.for_separating(tile, block) if walk == "separable" else tile
        if walk == "sliding" and block > max(lanes, 16) and shares_most_taps(gather, operation, method, block):
            tile = gather.deepened(tile)
    return {
        "stream": stream and (block == 1 if method == "planes" else tile.lanes == block),
        "streams_rows": streams_rows,
        "tile_blocks": tile.blocks,
        "tile_lanes": tile.lanes,
        "tile": (1, tile.rows, tile.columns),
        "box": gather.box(tile.rows, tile.columns),
    }


def _plan(gather: Gather, direction: Direction, isa: Isa, method: str, walk: str = "") -> Plan:
    problem, axes = gather.problem, gather.axes
    tag, block = channel_block(problem.src, max(isa.lanes, 8))
    descs, operation = descs_in(problem, direction, tag), operation_of(problem, direction)
    source, target = ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
    record = next((name for name in ("indices", "workspace") if name in descs), None)
    moved, walk = sum(each.nbytes for each in descs.values()), walk or walk_of(gather, operation, method, block)
    outer_steps = problem._code[0][: len(joined_axes(problem)) - 1] if record else ()
    lines = [min(axis.kernel, axis.size) for axis in axes] if direction.is_forward else gather.box(1, 1)
    taps = prod(problem.src.shape[:2]) * prod(axis.out * axis.kernel for axis in axes)
    kernel = Kernel("pooling", isa, descs[target].size + taps).fill(
        [_tile(gather, operation, method, walk, block, stream) for stream in stream_choices(moved)],
        axes=axes,
        walk=constant(walk),
        op=constant(operation),
        method=constant(method),
        type=type_code(descs[source].dtype),
        record_type=type_code(descs[record].dtype if record else None),
        divisor=divisor_of(problem),
        adaptive=problem.output_size is not None,
        zero_point=problem.zero_point,
        prefetch=prefetches(problem, isa.lanes, walk == "by_pixels" and method == "channels", *descs.values()),
        code=(0, 0, *outer_steps, 1)[-3:],
        code_mask=0xFF if record and descs[record].dtype is DataType.u8 else 0xFFFFFFFF,
        **block_fields(problem, block),
        max_lines=prod(lines[:2]),
    )
    return Plan(descs, kernel.on(source, target, record))
