"""Depthwise convolution of float nchw where it lies, in all three passes. See `planar_depthwise_plan` in adapter.h."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.chain import native_descs
from adapter.engines.cpu.convolution import is_depthwise
from adapter.engines.cpu.library import Isa, Kernel, constant, implements
from adapter.engines.cpu.patch import Sweep, sweeps
from adapter.engines.cpu.planar import ending, require_planes
from adapter.engines.cpu.tiling import ceil_div, even_piece, few_tasks
from adapter.engines.cpu.weighted import FORWARD_OR_DATA, Pass
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.weighted import Weighted

_LONGEST_SIDE = 8192  # which bounds the plan's tables
_SHORTEST_SIDE = 4  # that repays starting a block
_TILE = 4096  # pixels of the source and the target, for the first-level cache
_NEAR = 1 << 19  # and of whole ones that need no prefetching


@implements(Weighted, "planar_depthwise", 75, FORWARD_OR_DATA)
def planar_depthwise(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    _require_window(problem)
    work = Pass(problem, direction, isa)
    require_planes(problem, work.descs, isa)
    work.descs["weights"] = MemoryDesc(problem._weights_shape, DataType.f32)
    kernel = Kernel("planar_depthwise", isa, work.products / 4 + 2 * work.descs[work.target].size)
    planes = work.batch * problem.groups
    fields = _fields(kernel, problem, isa, work.widen, planes)
    tile_bands = even_piece(fields["band_count"], planes * fields["band_count"] // few_tasks())
    kernel.fill(**fields, tile_bands=tile_bands, ending=ending(work))
    return _unless_tiny(problem, isa, Plan(work.descs, kernel.on(*work.arguments)))


@implements(Weighted, "planar_depthwise", 75, [Direction.backward_weights])
def planar_depthwise_gradient(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    _require_window(problem)
    require(not problem._transposed, "it takes no deconvolution")
    descs = native_descs(problem, direction)
    require_planes(problem, descs, isa)
    descs["diff_weights"] = MemoryDesc(problem._weights_shape, DataType.f32)
    if problem.bias:
        descs["diff_bias"] = MemoryDesc(problem.bias.shape, DataType.f32)
    products = descs["diff_dst"].size * problem.weights.size / problem.groups
    kernel = Kernel("planar_depthwise_gradient", isa, products / 4 + problem.src.size)
    fields = _fields(kernel, problem, isa, False, problem.groups)
    kernel.fill(forward=fields | {"tile_planes": min(fields["tile_planes"], isa.lanes)})
    run = kernel.on("src", "diff_dst", "diff_weights", "diff_bias" if problem.bias else None)
    return _unless_tiny(problem, isa, Plan(descs, run))


def _require_window(problem: Weighted) -> None:
    require(is_depthwise(problem), "it needs one input and one output channel in each group")
    axes, most = problem._axes, constant("most_planar_taps")
    steps = {(axis.stride, axis.dilation) for axis in axes}
    has_loop = len(axes) == 2 and (steps == {(2, 1)} or all(stride == 1 for stride, _ in steps))
    require(has_loop, "it needs two dimensions, with strides of 1, or of 2 and no dilation")
    require(all(axis.stride <= axis.kernel <= most for axis in axes), f"it takes windows from the stride up to {most}")
    require(all(max(axis.before, axis.after) < axis.reach for axis in axes), "some windows lie wholly in the padding")
    require(all(max(axis.size, axis.out) <= _LONGEST_SIDE for axis in axes), f"it takes sides up to {_LONGEST_SIDE}")


def _unless_tiny(problem: Weighted, isa: Isa, plan: Plan) -> Plan:
    height, width = problem._axes
    if min(height.size // height.dilation, width.size) <= _SHORTEST_SIDE and problem.groups >= isa.lanes // 2:
        raise Outranked("on so few rows or columns, it is faster to have channels in the lanes", lambda: plan)
    return plan


def _fields(kernel: Kernel, problem: Weighted, isa: Isa, widen: bool, planes: int) -> dict[str, Any]:
    """The threads share out so many `planes`."""
    *_, height, width = sweeps(1, problem._axes, widen)
    period = height.period * height.axis.dilation  # of the rows in a band
    most_rows, most_lanes = constant("band_per_8_lanes") * isa.lanes // 8, isa.lanes // width.stride
    bands = [_band(height, width, first, rows) for first, rows in _bands(height.target, period, most_rows)]
    strips = [
        {"target": first, "lanes": lanes, **_listed(kernel, "term", _terms(width, first, lanes))}
        for first in range(0, width.target, most_lanes)
        for lanes in [min(most_lanes, width.target - first)]
    ]
    source, target = height.source * width.source, height.target * width.target
    is_far = problem.src.shape[0] * problem.groups * (source + target) > _NEAR
    return {
        "stride": constant("single" if height.axis.stride == 1 else "doubling" if widen else "halving"),
        "images": problem.src.shape[0],
        "channels": problem.groups,
        "source_pixels": source,
        "target_pixels": target,
        "taps": height.axis.kernel * width.axis.kernel,
        "source_step": height.axis.dilation * width.source,
        "target_step": period * width.target,
        "weights_step": (-height.period if widen else 1) * width.axis.kernel,
        "tile_planes": even_piece(planes, min(_TILE // (source + target), planes // few_tasks())),
        "source_fetched": is_far * ceil_div(4 * source, len(strips) * height.target),
        "target_fetched": is_far * ceil_div(4 * target, len(strips) * height.target),
        **_listed(kernel, "band", bands),
        **_listed(kernel, "strip", strips),
    }


def _listed(kernel: Kernel, name: str, items: Iterable[Any]) -> dict[str, Any]:
    table = kernel.table(f"struct planar_{name}", list(items))
    return {f"{name}_count": len(table), f"{name}s": table}


def _bands(height: int, period: int, most: int) -> Iterator[tuple[int, int]]:
    """Each one's first row, and how many it has."""
    for top in range(0, height, period * most):
        for first in range(top, min(top + period, height)):
            yield first, min(most, ceil_div(height - first, period))


def _band(height: Sweep, width: Sweep, first: int, rows: int) -> tuple[int, ...]:
    """Its taps go from the top of the source down."""
    taps = sorted((offset, tap) for tap, offset in height.phases[first % height.period])
    (offset, tap), passed = taps[0], (rows - 1) * height.stride + len(taps)
    top = first // height.period * height.stride + offset
    inside = (min(max(ceil_div(row - top, height.axis.dilation), 0), passed) for row in (0, height.source))
    return top * width.source, first * width.target, tap * width.axis.kernel, rows, len(taps), *inside


def _terms(width: Sweep, first: int, lanes: int) -> Iterator[tuple[int, ...]]:
    """The columns of taps of a strip."""
    axis = width.axis
    if axis.stride == 1:
        columns = [(tap, first + offset, lanes) for tap, offset in width.phases[0]]
    elif width.stride == 2:
        columns = [(tap, 2 * first + tap - axis.before, 2 * lanes) for tap in range(0, axis.kernel, 2)]
    else:  # the even lanes take a pair's first tap
        taps = range(-(axis.before % 2), axis.kernel, 2)
        columns = [(tap, (first + axis.before - tap) // 2, ceil_div(lanes, 2)) for tap in taps]
    for tap, left, count in columns:
        real = _bits(axis.kernel, tap, 2)
        loaded = _bits(width.source, left, count) & (0x5555 * real if width.stride == 2 else -1)
        if loaded:
            yield left, tap, loaded, real


def _bits(size: int, first: int, count: int) -> int:
    """One for each of `count` places from `first` on that lies within `size`."""
    start, end = (min(max(each - first, 0), count) for each in (0, size))
    return (1 << end) - (1 << start)
