"""Pooling of planes where they lie: cut a row into pieces whose taps pooling_permutes.c picks out of a few vectors."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from math import gcd, prod
from typing import Any

from adapter.core.problem import Descs, Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.library import Isa, Kernel, constant, implements, type_code
from adapter.engines.cpu.pooling import has_usual_window, operation_of, suits_strips
from adapter.engines.cpu.pooling_cells import Cell, cells_along, list_cells
from adapter.engines.cpu.pooling_gradient import gathers_faster
from adapter.engines.cpu.pooling_masks import LANES, masked_planes
from adapter.engines.cpu.tiling import ceil_div, even_piece, few_tasks, outgrows_cache, stream_choices
from adapter.layout import DataType
from adapter.primitives.pooling import Pooling

_TOGETHER = 4  # planes
_MOST_LINES, _MOST_COLUMNS = 1 << 15, 4096
_TILE = 1 << 15  # elements, read and written


def _columns(cell: Cell) -> list[int]:
    return [cell.source + at for at, _ in cell.taps]


def _cut(cells: list[Cell], vectors: int) -> Iterator[tuple[int, int, list[Cell]]]:
    """The longest runs of cells whose taps lie in so many vectors, each with its first source and target columns."""
    first = 0
    while first < len(cells):
        end = first
        reached: list[int] = []
        for cell in cells[first : first + LANES]:
            wider = reached + _columns(cell)
            if wider and max(wider) - min(wider) >= vectors * LANES:
                break
            end, reached = end + 1, [min(wider), max(wider)] if wider else []
        yield min(reached, default=0), first, cells[first:end]
        first = end


def _pieces(kernel: Kernel, cuts: list[tuple[int, int, list[Cell]]], is_forward: bool) -> list[dict[str, Any]]:
    """Each `struct row_piece`. Those that lie alike share their tables."""
    tables: dict[tuple[Any, ...], Any] = {}

    def table(ctype: str, values: list[Any]) -> Any:
        if (key := (ctype, *values)) not in tables:
            tables[key] = kernel.table(ctype, values)
        return tables[key]

    pieces = []
    for source, target, cells in cuts:
        taps = max(len(cell.taps) for cell in cells)
        picks, weights = [-1] * (taps * LANES), [1.0] * LANES
        for lane, cell in enumerate(cells):
            for tap, (at, weight) in enumerate(cell.taps):
                picks[tap * LANES + lane] = pick = cell.source + at - source
                weights[lane if is_forward else pick] = cell.divisor if is_forward else weight
        loads = sum(1 << lane for lane in set(picks) - {-1})
        masks = {"loads": divmod(loads, 1 << LANES)[::-1], "stores": (1 << len(cells)) - 1}
        shared = {"picks": table("int32_t", picks), "weights": table("float", weights)}
        shared["end"] = shared["picks"] + len(picks)
        pieces.append({"source": source, "target": target, "count": len(cells)} | masks | shared)
    return pieces


def _tile(planes: int, rows: int, source_plane: int, target_plane: int, stream: bool) -> dict[str, int]:
    unit = LANES // gcd(target_plane, LANES) if stream else 1
    apart = planes // _TOGETHER // unit * unit
    if apart > 8 * unit and any(
        apart * plane % 1024 == 0 < unit * plane % 1024 for plane in (source_plane, target_plane)
    ):
        apart -= unit  # or the four runs would crowd one set of the cache
    tasks = max(few_tasks(), planes * (source_plane + target_plane) // _TILE)
    tile_planes = even_piece(apart, ceil_div(apart, tasks))
    bands = ceil_div(tasks, max(planes // _TOGETHER, 1)) if tile_planes == 1 else 1
    return {
        "stream": stream and apart > 0,
        "apart": apart,
        "tile_planes": tile_planes,
        "tile_rows": ceil_div(rows, bands),
    }


def _rival(problem: Pooling, direction: Direction) -> str | None:
    """Why another kernel is faster, as measured on Zen 5."""
    width, operation, is_flat = problem._axes[-1], operation_of(problem, direction), problem.src.ndim == 4
    has_strips = suits_strips(problem, width)
    if width.size < (8 if direction.is_forward else 10) or prod(axis.out for axis in problem._axes) == 1:
        return "such short rows, or single windows, would leave most of its lanes empty"
    if (has_strips or width.stride == 1) and prod(problem.src.shape[:2]) < _TOGETHER:
        return "it takes four planes at once"
    if is_flat and width.stride == 1 and operation != "max" and (has_strips or width.size < 96):
        return "strips and planes share more taps between such windows"
    if direction.is_forward:
        return None
    if is_flat and has_strips and width.size >= 2 * LANES and not outgrows_cache(problem.src.replace(format="nchw")):
        return "strips are faster in the cache"
    is_dense = has_usual_window(problem, width) and prod(axis.kernel for axis in problem._axes) <= 9
    is_dense |= gathers_faster(problem, 1, LANES)
    is_dense |= problem.src.ndim == 3 or problem.output_size is not None or width.kernel < width.stride
    return None if operation != "max_backward" or is_dense else "scatter takes fewer steps"


@implements(Pooling, "permuted", 69)
def permuted(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    descs, (*outer, width) = masked_planes(problem, direction, isa), problem._axes
    is_small = prod(max(axis.size, axis.out) * axis.kernel for axis in outer) <= _MOST_LINES
    require(is_small and max(width.size, width.out) <= _MOST_COLUMNS, "its planes are too large to list")
    cells = cells_along(problem, width, direction.is_forward)
    reach = max((cell.taps[-1][0] + 1 for cell in cells if cell.taps), default=1)
    require(reach <= (1 + direction.is_forward) * LANES, "a window is wider than its vectors")
    plan = partial(_plan, problem, direction, isa, descs, cells, reach)
    if reason := _rival(problem, direction):
        raise Outranked(reason, plan)
    return plan()


def _plan(problem: Pooling, direction: Direction, isa: Isa, descs: Descs, cells: list[Cell], reach: int) -> Plan:
    *outer, width = problem._axes
    cuts = {each: list(_cut(cells, each)) for each in range(ceil_div(reach, LANES), 2 + direction.is_forward)}
    lines, operation = prod(axis.kernel for axis in outer), operation_of(problem, direction)
    vectors = min(cuts, key=lambda each: len(cuts[each]) * (each * lines + width.kernel / 2 + 2))  # in cycles
    names = ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
    planes, source_plane, target_plane = prod(problem.src.shape[:2]), *(prod(descs[name].shape[2:]) for name in names)
    rows, taps = list_cells(problem, direction.is_forward, 1, whole_rows=True)
    kernel = Kernel("permuted", isa, planes * (source_plane + target_plane))
    pieces = kernel.table("struct row_piece", _pieces(kernel, cuts[vectors], direction.is_forward))
    may_stream = not direction.is_forward and problem.src.dtype is DataType.f32
    streams = stream_choices(sum(each.nbytes for each in descs.values())) if may_stream else [False]
    kernel.fill(
        [_tile(planes, len(rows), source_plane, target_plane, stream) for stream in streams],
        op=constant(operation),
        type=type_code(problem.src.dtype),
        vectors=vectors,
        planes=planes,
        source_plane=source_plane,
        target_plane=target_plane,
        rows=len(rows),
        pieces=pieces,
        end=pieces + len(pieces),
    )
    return Plan(descs, kernel.on(*names, "workspace" if operation == "max_backward" else None, rows, taps))
