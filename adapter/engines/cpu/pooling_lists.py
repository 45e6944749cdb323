"""Pooling of small planes: list once which pixels reach which, so that pooling_lists.c has no edges to work out."""

from __future__ import annotations

from math import gcd, prod

from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.library import Isa, Kernel, chosen_isa, constant, implements, type_code
from adapter.engines.cpu.pooling import (
    block_fields,
    descs_in,
    has_long_rows,
    is_disjoint,
    is_packed,
    operation_of,
    prefetches,
    shares_most_taps,
    walk_of,
)
from adapter.engines.cpu.pooling_bands import suits_bands
from adapter.engines.cpu.pooling_cells import list_cells
from adapter.engines.cpu.pooling_gradient import is_sparse
from adapter.engines.cpu.pooling_tiles import Gather
from adapter.engines.cpu.tiling import cache_bytes, ceil_div, channel_block, even_piece, few_tasks
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.pooling import Pooling

_TOGETHER = 4  # vectors
_MOST_CELLS = 4096
_MOST_READS = 1 << 18  # by all the windows of a plane
_MOST_TAPS = 256  # of one window, which f32 sums and a byte tells apart
_FEW_PIXELS = 1024  # of a plane that stays near the first-level cache
_LONG_PIXEL = 128  # channels
_NEXT_PLANES = 1 << 17  # elements, which can wait in the second-level cache
_TILE = 1 << 15  # elements, read and written


def _rival_forward(gather: Gather, block: int, tensors: list[MemoryDesc]) -> str | None:
    problem, vectors = gather.problem, ceil_div(block, gather.vector)
    if block < min(chosen_isa().lanes, 8) and (block > 4 or prod(problem.src.shape[2:]) > _FEW_PIXELS):
        return "channels takes several such short pixels in each vector"
    if block >= _TOGETHER * gather.vector:
        if prod(axis.out for axis in problem._axes) == 1 or prefetches(problem, gather.vector, True, *tensors):
            return "bands and channels read long pixels faster"
    elif vectors == 3 and block % gather.vector == 0 and prod(problem.src.shape[2:]) > _FEW_PIXELS:
        return "its groups of vectors would read each plane twice"
    if has_long_rows(gather, "channels", block):
        return "channels reads such long rows in the order of memory"
    depth, _, width = gather.axes
    if block == gather.vector == 8 and depth.kernel > max(depth.stride, 2) and width.out >= 8:
        return "it would keep too many slices of its planes in the first-level cache"
    row_bytes = problem.src.shape[-1] * block * problem.src.dtype.bits // 8
    if block == gather.vector >= 8 and problem.src.ndim > 3 and row_bytes > 2048 and (row_bytes + 64) % 4096 <= 128:
        return "the rows of its planes would share a set of the first-level cache"
    return (
        "bands reads such wide windows in the order of memory" if suits_bands(problem, block, gather.vector) else None
    )


def _rival(problem: Pooling, direction: Direction, block: int, tensors: list[MemoryDesc]) -> str | None:
    """Why another kernel is faster. Those pay to set up each row, and then save by sharing taps between its windows."""
    lanes = min(chosen_isa().lanes, 1 << (block.bit_length() - 1))  # the widest that will run
    operation, width, taps = operation_of(problem, direction), problem._axes[-1], prod(a.kernel for a in problem._axes)
    gather = Gather(problem, direction.is_forward, lanes)
    walk = walk_of(gather, operation, "channels", block)
    most_taps = min(max(block, 32), 64) if lanes == 16 else lanes * (4 if block > 2 * _LONG_PIXEL else 2)
    if width.stride == 1 and prod(problem.src.shape[2:]) > 64:  # there is little to zero, and few taps are padding
        most_taps = min(most_taps, 24)
    if operation == "max_backward" and (is_sparse(problem, block, lanes) if is_disjoint(problem) else taps > most_taps):
        return "scatter takes fewer steps"
    if shares_most_taps(gather, operation, "channels", block):
        return "its windows share most taps"
    if direction.is_forward and (reason := _rival_forward(gather, block, tensors)):
        return reason
    shares_sums = width.stride == 1 and (walk == "by_pixels" or operation == "mean_backward")
    is_thick_line = problem.src.ndim == 3 and block >= _TOGETHER * lanes and not direction.is_forward
    if walk == "sliding" and lanes < 16 and (is_thick_line if shares_sums else block >= _LONG_PIXEL):
        return None  # it would cross each row once for every cache line of a pixel
    if walk == "sliding" and sum(each.nbytes for each in tensors) > cache_bytes():
        return "channels is faster on these windows, past the cache"
    shared = taps // width.kernel * (width.kernel - width.stride) * (width.out - 1)
    row_cost = 72 if walk == "sliding" and width.kernel < 4 else 200 if direction.is_forward else 400  # in taps
    if lanes < 16 and (shares_sums or (walk, operation) == ("sliding", "max_backward")):
        row_cost = min(row_cost, (8 if shares_sums else 5 - width.stride) * width.kernel**2)
    is_long = walk not in ("by_windows", "packed") and shared > row_cost
    return "its rows are long enough to gain from sharing taps" if is_long else None


def _slice(problem: Pooling, block: int) -> int:
    """So few channels that the taps which windows share stay in the first-level cache."""
    is_wide = problem._axes[-1].kernel >= 4
    size = 512 if block % 512 == 0 and block > 1024 else 256 if block % 512 == 256 and is_wide else block
    return block if is_disjoint(problem) else size


@implements(Pooling, "listed", 66)
def listed(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    (tag, block), operation = channel_block(problem.src, max(isa.lanes, 8)), operation_of(problem, direction)
    require(block >= isa.lanes, "the channels are not innermost, or do not fill its vectors")
    require(problem.src.dtype.is_float, "it takes floats")
    require(operation != "max_record", "it records no winners")
    require(operation != "max_backward" or problem._code[1] is DataType.u8, "the winners are not recorded in bytes")
    descs = descs_in(problem, direction, tag)
    names = ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
    source, target = (descs[name] for name in names)
    source_plane, target_plane = (prod(each.shape[2:]) * block for each in (source, target))
    reads = prod(axis.out * axis.kernel for axis in problem._axes)
    require(prod(axis.kernel for axis in problem._axes) <= _MOST_TAPS, "its windows are too large to list")
    is_small = target_plane <= _MOST_CELLS * block and reads <= _MOST_READS
    require(is_small and max(source_plane, target_plane) < 1 << 30, "its planes are too large to list")

    def plan() -> Plan:
        cells, taps = list_cells(problem, direction.is_forward, block)
        blocks, vectors = problem.src.shape[0] * ceil_div(problem.src.shape[1], block), ceil_div(block, isa.lanes)
        group = 1 if block >= _TOGETHER * isa.lanes else _TOGETHER // gcd(vectors, _TOGETHER)  # of blocks
        tasks = max(few_tasks(), blocks * (source_plane + target_plane) // _TILE)
        tile_blocks = even_piece(blocks, ceil_div(blocks, tasks), group)
        kernel = Kernel("listed", isa, blocks * (target_plane + reads * block)).fill(
            op=constant(operation),
            type=type_code(problem.src.dtype),
            prefetch=prefetches(problem, isa.lanes, True, source, target)
            and source_plane * max(group, 2) <= _NEXT_PLANES,
            **block_fields(problem, block),
            slice=_slice(problem, block),
            source_plane=source_plane,
            target_plane=target_plane,
            cells=len(cells),
            tile_blocks=tile_blocks,
            tile_cells=ceil_div(len(cells), ceil_div(few_tasks(), max(ceil_div(blocks, tile_blocks), 1))),
        )
        return Plan(descs, kernel.on(*names, "workspace" if operation == "max_backward" else None, cells, taps))

    if is_packed(problem.src.dtype, operation, block):
        raise Outranked("channels need not widen its elements", plan)
    if reason := _rival(problem, direction, block, [source, target]):
        raise Outranked(reason, plan)
    return plan()
