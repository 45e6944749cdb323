"""Pooling. One kernel serves three ways of filling its vectors, and another the gradient of a global mean."""

from __future__ import annotations

from math import prod

from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cpu.library import Isa, Kernel, constant, implements, type_code
from adapter.engines.cpu.tiling import ceil_div, channel_block, even_piece, outgrows_cache, round_up
from adapter.layout import DataType
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import Axis, in_three_dimensions

_TILE = 4096  # elements of the target
_STAGED = 16384  # elements of the source that a tile of planes aims to stage
_MOST_STAGED = 1 << 18
_FEW_TASKS = 16
_USUAL = ((2, 2), (3, 2), (3, 1))  # kernels and strides whose open windows fit the registers
_F32_TAPS = 256  # a mean of more is summed in f64


@implements(Pooling, "spread", 70, [Direction.backward])
def spread(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    is_whole = all(axis == Axis(axis.size, 1, axis.size, axis.stride) for axis in problem._axes)
    require(problem.algorithm != "max" and is_whole, "it is not the mean of whole planes")
    (tag, block), (batch, channels, *plane) = channel_block(problem.src, isa.lanes), problem.src.shape
    fills = prod(plane) >= isa.lanes if block == 1 else block % isa.lanes == channels % block == 0
    require(fills, "the pixels or channels do not fill its vectors")
    require(block == 1 or not outgrows_cache(problem.src.replace(format=tag)), "it does not stream")
    descs = {"diff_src": problem.src.replace(format=tag)}
    descs["diff_dst"] = descs["diff_src"].replace(shape=(batch, channels, *[1] * len(plane)))
    kernel = Kernel("spread", isa, problem.src.size / 2).fill(
        type=type_code(problem.src.dtype),
        blocks=batch * channels // block,
        block=block,
        pixels=prod(plane),
        tile_blocks=ceil_div(_TILE, block * prod(plane)),
    )
    return Plan(descs, kernel.on("diff_dst", "diff_src"))


@implements(Pooling, "wide", 60, FORWARD)
def wide(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """Vectors along the rows of one large window."""
    require(channel_block(problem.src, isa.lanes)[1] == 1, "the channels are innermost")
    width = _axes(problem)[2]
    require(width.dilation == 1 and width.kernel >= 2 * isa.lanes, "the window's rows are dilated or too short")
    return _plan(problem, direction, isa, "wide")


@implements(Pooling, "planes", 50)
def planes(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    """Vectors across planes, whose tiles are transposed on the way in and out."""
    require(channel_block(problem.src, isa.lanes)[1] == 1, "the channels are innermost")
    least = prod(_source_extent(problem, direction, axis, 1) for axis in _axes(problem)) * isa.lanes
    require(least <= _MOST_STAGED, "one window of each plane would not fit in the cache")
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


def _operation(problem: Pooling, direction: Direction, has_record: bool) -> str:
    if problem.algorithm == "max":
        return "max_backward" if not direction.is_forward else "max_record" if has_record else "max"
    if not direction.is_forward:
        return "mean_backward"
    few = prod(axis.kernel for axis in problem._axes) <= _F32_TAPS
    return "mean" if few and problem.src.dtype.is_float else "mean_exact"


def _slides(problem: Pooling, operation: str, isa: Isa, method: str, block: int) -> bool:
    """Whether pooling_slide.c can take the rows, and is the faster way."""
    width, dtype = _axes(problem)[2], problem.src.dtype
    is_whole = dtype.is_float if method == "planes" else dtype is DataType.f32 and block % isa.lanes == 0
    if (
        not is_whole
        or width.dilation > 1
        or problem.output_size is not None
        or operation in ("max_record", "mean_exact")
    ):
        return False
    if (width.kernel, width.stride) in _USUAL:
        return True
    # With many lanes, the general loops share each window's set-up among them.
    return (
        operation.endswith("backward")
        and block <= 4 * isa.lanes
        and width.out > 1
        and max(width.kernel, width.stride) <= 8
        and (width.stride > 1 or width.out < 12)
    )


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
        budget = max(min(room, max(pixels * images * block // _FEW_TASKS, _TILE)) * 16 // max(taps, 16) // lanes, 1)
        columns = even_piece(width, max(budget, 4) if width > 4 * budget else width)
        if depth > 1 or lanes < block or pixels > 2 * budget:
            return 1, lanes, even_piece(height, budget // width), columns
        # A sliding window reads a row again for the next row of targets, so keep a tile's sources in the cache.
        blocks = (
            _TILE // (lanes * prod(problem.src.shape[2:]))
            if room > _TILE and direction.is_forward
            else budget // pixels
        )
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


def _plan(problem: Pooling, direction: Direction, isa: Isa, method: str) -> Plan:
    tag, block = channel_block(problem.src, max(isa.lanes, 8))
    inputs, outputs = problem.arguments(direction)
    descs = {
        name: desc.replace(format=tag, dtype=DataType.s32 if desc.dtype is DataType.s16 else None)
        for name, desc in (inputs | outputs).items()
        if desc.ndim > 1
    }
    source, target = ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
    record = next((name for name in ("indices", "workspace") if name in descs), None)
    axes, (batch, channels) = _axes(problem), problem.src.shape[:2]
    stream = outgrows_cache(descs[target])
    operation = _operation(problem, direction, record is not None)
    slides = _slides(problem, operation, isa, method, block)
    is_paired = block % 16 == 0 and isa.lanes >= 8 and not problem.return_indices  # see slide_window
    fills_lines = (block == isa.lanes or is_paired) and channels % block == 0
    streams_rows = (
        stream and slides and method != "planes" and fills_lines and (axes[2].kernel, axes[2].stride) in _USUAL
    )
    room = _TILE * (
        8 if slides and (streams_rows or not stream) else 1
    )  # with nothing staged, a tile need not be small
    blocks, lanes, rows, columns = _tile(problem, direction, isa, method, block, room)
    outer_steps = problem._code[0][: len(_joined_axes(problem)) - 1] if record else ()
    counts_padding = problem.algorithm == "avg_include_padding"
    taps = prod(axis.kernel for axis in axes)
    kernel = Kernel("pooling", isa, descs[target].size + batch * channels * prod(axis.out for axis in axes) * taps)
    is_one_piece = method == "planes" or lanes == block
    kernel.fill(
        axes=axes,
        slides=slides,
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
        blocks=batch * ceil_div(channels, block),
        block=block,
        image_blocks=ceil_div(channels, block),
        tail=channels + block - round_up(channels, block),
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
