"""Pooling by gathering. One kernel serves three ways of filling its vectors."""

from __future__ import annotations

from math import prod

from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cpu.library import Isa, Kernel, chosen_isa, constant, implements, type_code
from adapter.engines.cpu.tiling import ceil_div, channel_block, even_piece, few_tasks, outgrows_cache, round_up
from adapter.layout import DataType, FormatTag, MemoryDesc
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import Axis, in_three_dimensions

_TILE = 4096  # elements of the target
_STAGED = 16384  # elements of the source that a tile of planes aims to stage
_MOST_STAGED = 1 << 18
SLIDING = ((2, 1), (2, 2), (3, 1), (3, 2), (3, 3))  # kernels and strides whose open windows fit the registers
_F32_TAPS = 256  # a mean of more is summed in f64


@implements(Pooling, "wide", 60, FORWARD)
def wide(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """Vectors along the rows of one large window."""
    require(channel_block(problem.src, isa.lanes)[1] == 1, "the channels are innermost")
    width, lanes = _axes(problem)[2], chosen_isa().lanes  # narrower vectors would lose to planes on wide ones
    require(width.dilation == 1 and width.kernel >= 2 * lanes, "the window's rows are dilated or too short")
    is_shared = (
        width.out > 2 and width.kernel > 2 * width.stride and problem.src.shape[0] * problem.src.shape[1] >= lanes
    )
    require(not (is_shared and _fits_planes(problem, direction, isa)), "the windows share most of their taps")
    return _plan(problem, direction, isa, "wide")


@implements(Pooling, "planes", 50)
def planes(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """Vectors across planes, whose tiles are transposed on the way in and out."""
    require(channel_block(problem.src, isa.lanes)[1] == 1, "the channels are innermost")
    require(_fits_planes(problem, direction, isa), "one window of each plane would not fit in the cache")
    return _plan(problem, direction, isa, "planes")


@implements(Pooling, "channels", 40)
def channels(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """Vectors along the channels, where they lie."""
    return _plan(problem, direction, isa, "channels")


def _axes(problem: Pooling) -> tuple[Axis, ...]:
    return in_three_dimensions(_joined_axes(problem))


def _joined_axes(problem: Pooling) -> list[Axis]:
    """Inner axes that are pooled whole join the one before them."""
    axes = list(problem._axes)
    while len(axes) > 1 and axes[-1].out == 1 and problem.output_size is None:
        *_, outer, inner = axes
        if inner.kernel != inner.size or inner.before or inner.dilation > 1 or outer.dilation > 1:
            break
        size, _, kernel, stride, _, before, after = (value * inner.size for value in outer)
        axes[-2:] = [Axis(size, outer.out, kernel, stride, 1, before, after)]
    return axes


def _source_extent(problem: Pooling, direction: Direction, axis: Axis, targets: int) -> int:
    """The most source positions that this many adjacent target positions span."""
    source, target = (axis.size, axis.out) if direction.is_forward else (axis.out, axis.size)
    if targets >= target:
        return source
    if problem.output_size is not None:
        return min(source, ceil_div(targets * source, target) + 1)
    if direction.is_forward:
        return min(source, (targets - 1) * axis.stride + axis.reach)
    return min(source, (targets + axis.reach - 2) // axis.stride + 1)


def _fits_planes(problem: Pooling, direction: Direction, isa: Isa) -> bool:
    return prod(_source_extent(problem, direction, axis, 1) for axis in _axes(problem)) * isa.lanes <= _MOST_STAGED


def _operation(problem: Pooling, direction: Direction, has_record: bool) -> str:
    if problem.algorithm == "max":
        return "max_backward" if not direction.is_forward else "max_record" if has_record else "max"
    if not direction.is_forward:
        return "mean_backward"
    few = prod(axis.kernel for axis in problem._axes) <= _F32_TAPS
    return "mean" if few and problem.src.dtype.is_float else "mean_exact"


def _walk(problem: Pooling, operation: str, isa: Isa, method: str, block: int) -> str:
    """The fastest of the files that can take the rows."""
    axes, dtype = _axes(problem), problem.src.dtype
    width, is_whole = axes[2], method == "planes" or block % isa.lanes == 0
    is_f32 = dtype.is_float if method == "planes" else dtype is DataType.f32 and block >= isa.lanes
    if not is_f32 or problem.output_size is not None or width.dilation > 1 or operation in ("max_record", "mean_exact"):
        return "by_windows"
    if is_whole and (width.kernel, width.stride) in SLIDING and (width.stride < 3 or operation.endswith("backward")):
        return "sliding"
    if operation == "max_backward":
        separates = is_disjoint(problem) and method != "planes" and problem._code[1] is DataType.u8
    else:
        is_padded = any(axis.before or axis.after for axis in axes)
        overlaps = width.kernel >= (width.stride + 1 if is_padded else 2 * width.stride)
        separates = operation == "mean_backward" or overlaps or not is_whole
    fits = max(width.kernel, width.stride) <= min(256, _MOST_STAGED // block)  # its line holds the padding too
    return "separable" if separates and fits and width.out > 1 else "by_windows"


def is_disjoint(problem: Pooling) -> bool:
    return all(axis.reach <= axis.stride for axis in problem._axes)


def _tile(
    problem: Pooling, direction: Direction, isa: Isa, method: str, block: int, room: int
) -> tuple[int, int, int, int]:
    """Blocks, lanes, rows and columns. A tile has several rows only if they are whole, and likewise blocks."""
    axes = _axes(problem)
    depth, height, width = (axis.out if direction.is_forward else axis.size for axis in axes)
    taps = prod(axis.kernel for axis in axes) if direction.is_forward else 1
    if method != "planes":
        pixels, images = depth * height * width, problem.src.shape[0] * ceil_div(problem.src.shape[1], block)
        lanes = even_piece(block, 512, 4 * isa.lanes) if pixels * images < 16 else block
        budget = max(min(room, max(pixels * images * block // few_tasks(), _TILE)) * 16 // max(taps, 16) // lanes, 1)
        columns = even_piece(width, max(budget, 4) if width > 4 * budget else width)
        if depth > 1 or lanes < block or pixels > 2 * budget:
            return 1, lanes, even_piece(height, budget // width), columns
        # A sliding window reads a row again for the next row of targets, so keep a tile's sources in the cache.
        rereads = direction.is_forward and axes[1].out > 1 and axes[1].kernel > axes[1].stride
        blocks = min(budget // pixels, _TILE // (lanes * prod(problem.src.shape[2:])) if rereads else budget)
        return round_up(max(blocks, 1), 4 if lanes < 4 * isa.lanes and height < 6 else 1), lanes, height, width

    def staged(rows: int, columns: int) -> int:
        source = prod(_source_extent(problem, direction, *each) for each in zip(axes, (1, rows, columns), strict=True))
        return max(source, rows * columns) * isa.lanes

    rows, columns = height, width
    while rows > 1 and staged(rows, columns) > _STAGED:
        rows = rows * 7 // 8
    while columns > 1 and staged(rows, columns) > max(8 * _STAGED, 2 * staged(1, 1)):
        columns = columns * 7 // 8
    rows, columns = even_piece(height, rows), even_piece(width, columns)
    groups = 4 if width < 16 and 4 * staged(rows, columns) <= _STAGED else 1  # short rows cannot fill the pipeline
    return groups * isa.lanes, 1, rows, columns


def descs_in(problem: Pooling, direction: Direction, tag: FormatTag) -> dict[str, MemoryDesc]:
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


def _plan(problem: Pooling, direction: Direction, isa: Isa, method: str) -> Plan:
    tag, block = channel_block(problem.src, max(isa.lanes, 8))
    descs = descs_in(problem, direction, tag)
    source, target = ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
    record = next((name for name in ("indices", "workspace") if name in descs), None)
    axes, (batch, channels) = _axes(problem), problem.src.shape[:2]
    stream = outgrows_cache(descs[target])
    operation = _operation(problem, direction, record is not None)
    walk = _walk(problem, operation, isa, method, block)
    is_paired = block % 16 == 0 and isa.lanes >= 8 and not problem.return_indices  # see slide_window
    fills_lines = (block == isa.lanes or is_paired) and channels % block == 0
    streams_rows = stream and walk == "sliding" and method != "planes" and fills_lines
    is_staged = stream and not streams_rows
    blocks, lanes, rows, columns = _tile(problem, direction, isa, method, block, _TILE * (1 if is_staged else 8))
    if walk == "separable" and method != "planes":
        lanes = block
    outer_steps = problem._code[0][: len(_joined_axes(problem)) - 1] if record else ()
    counts_padding = problem.algorithm == "avg_include_padding"
    taps = prod(axis.kernel for axis in axes)
    kernel = Kernel("pooling", isa, descs[target].size + batch * channels * prod(axis.out for axis in axes) * taps)
    is_one_piece = method == "planes" or lanes == block
    kernel.fill(
        axes=axes,
        walk=constant(walk),
        streams_rows=streams_rows,
        op=constant(operation),
        method=constant(method),
        type=type_code(descs[source].dtype),
        record_type=type_code(descs[record].dtype if record else None),
        divisor=constant(
            "valid_taps" if not counts_padding else "all_taps" if problem.divide_by_kernel else "padded_taps"
        ),
        adaptive=problem.output_size is not None,
        zero_point=problem.zero_point,
        stream=stream and is_one_piece,
        prefetch=outgrows_cache(*descs.values()),
        code=(0, 0, *outer_steps, 1)[-3:],
        code_mask=0xFF if record and descs[record].dtype is DataType.u8 else 0xFFFFFFFF,
        **block_fields(problem, block),
        tile_blocks=blocks,
        tile_lanes=lanes,
        tile=(1, rows, columns),
        max_lines=prod(
            min(axis.kernel, axis.size) if direction.is_forward else _source_extent(problem, direction, axis, 1)
            for axis in axes[:2]
        ),
        box=[_source_extent(problem, direction, *each) for each in zip(axes, (1, rows, columns), strict=True)],
    )
    return Plan(descs, kernel.on(source, target, record))
