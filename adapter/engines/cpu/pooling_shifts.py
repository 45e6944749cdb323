"""Pooling that keeps the size of its planes: tabulate in which pixels each tap exists, for pooling_shifts.c."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from math import prod

import numpy as np

from adapter.core.problem import Descs, Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.library import Isa, Kernel, constant, implements, type_code
from adapter.engines.cpu.pooling import operation_of, suits_strips
from adapter.engines.cpu.pooling_masks import LANES, masked_planes
from adapter.engines.cpu.tiling import even_piece, few_tasks, outgrows_cache, round_up, stream_choices
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import Axis

_GROUP = 4 * LANES
_MOST_TABLE = 1 << 21  # bytes
_MOST_REACH = 1 << 16  # elements
_TILE = 16384  # elements


def _moves(axis: Axis, direction: Direction) -> list[int]:
    """From a position of the target to its taps in the source, nearest first."""
    moves = range(-axis.before, axis.reach - axis.before, axis.dilation)
    return sorted((move if direction.is_forward else -move for move in moves), key=lambda move: (abs(move), move))


def _offset(plane: tuple[int, ...], moves: Sequence[int]) -> int:
    return sum(move * prod(plane[i + 1 :]) for i, move in enumerate(moves))


def _has_tap(size: int, move: int) -> np.ndarray:
    return (np.arange(size) >= -move) & (np.arange(size) < size - move)


def _bits(plane: tuple[int, ...], taps: list[tuple[int, ...]], length: int) -> bytes:
    """Which pixels have each of some taps, given how far along each axis those lie."""
    exist = []
    for moves in taps:
        exist.append(np.resize(reduce(np.logical_and.outer, map(_has_tap, plane, moves)), 8 * length + 8))
    bits = np.array(exist)
    return b"".join(np.packbits(bits[:, i : i + 8 * length], bitorder="little").tobytes() for i in range(8))


def _divisors(problem: Pooling, axis: Axis) -> np.ndarray:
    if problem.algorithm == "avg_include_padding":
        return np.full(axis.size, axis.kernel)
    return np.asarray(
        np.sum([_has_tap(axis.size, move) for move in _moves(axis, Direction.forward_inference)], 0).clip(1)
    )


def _numbers(problem: Pooling) -> bytes:
    """For each pixel, a mean's divisor, or the code that a maximum records if it wins."""
    if problem.algorithm == "max":
        codes = (np.arange(axis.size) * step for axis, step in zip(problem._axes, problem._code[0], strict=True))
        numbers = reduce(np.add.outer, codes)
    else:
        numbers = reduce(np.multiply.outer, (_divisors(problem, axis) for axis in problem._axes))
    return np.resize(numbers.astype(np.uint8), numbers.size + _GROUP).tobytes()


def _rival(problem: Pooling, direction: Direction) -> str | None:
    """Why another kernel is faster, as measured on Zen 5."""
    width, operation = problem._axes[-1], operation_of(problem, direction)
    if operation == "max_backward" and prod(axis.kernel for axis in problem._axes) > 27:
        return "scatter takes fewer steps"
    if width.kernel >= 9 and width.size < 3 * width.kernel:
        return "planes skip the many taps that are padding"
    has_strips = problem.src.ndim == 4 and suits_strips(problem, width) and width.size >= 3 * LANES
    if operation == "mean_backward" and has_strips and not outgrows_cache(problem.src.replace(format="nchw")):
        return "strips are faster in the cache"
    return None


@implements(Pooling, "shifted", 72)
def shifted(problem: Pooling, direction: Direction, isa: Isa) -> Plan:
    descs, plane = masked_planes(problem, direction, isa), problem.src.shape[2:]
    keeps_size = all(axis.stride == 1 and axis.out == axis.size for axis in problem._axes) and not problem.output_size
    require(keeps_size, "it needs a stride of 1, and padding that keeps the size")
    *outer, along = (_moves(axis, direction) for axis in problem._axes)
    require(abs(along[-1]) <= LANES, "a window is wider than its vectors")
    is_near = _offset(plane, [abs(moves[-1]) for moves in (*outer, along)]) <= _MOST_REACH
    require(
        is_near and prod(plane) * (prod(map(len, outer)) + len(along)) <= _MOST_TABLE,
        "its planes are too large to list",
    )
    plan = partial(_plan, problem, direction, isa, descs, outer, along)
    if reason := _rival(problem, direction):
        raise Outranked(reason, plan)
    return plan()


def _plan(
    problem: Pooling, direction: Direction, isa: Isa, descs: Descs, outer: list[list[int]], along: list[int]
) -> Plan:
    plane, operation = problem.src.shape[2:], operation_of(problem, direction)
    names = ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
    kernel = Kernel("shifted", isa, problem.src.size * (1 + len(along)))
    lines, taps = [(*moves, 0) for moves in product(*outer)], [(*[0] * len(outer), move) for move in along]
    offsets = [_offset(plane, moves) for moves in lines + taps]
    reach, length = round_up(max(map(abs, offsets)), _GROUP) + _GROUP, (prod(plane) + _GROUP) // 8 + 1
    tile = min(max(_TILE, 8 * reach), 2 * _MOST_REACH, problem.src.size // few_tasks())
    kernel.fill(
        [{"stream": stream} for stream in stream_choices(2 * descs[names[0]].nbytes)],
        op=constant(operation),
        type=type_code(problem.src.dtype),
        side=len(along) if [along] == outer and sorted(along) == list(range(-along[-1], along[-1] + 1)) else 0,
        size=problem.src.size,
        pixels=prod(plane),
        advance=_GROUP % prod(plane),
        tile=round_up(even_piece(problem.src.size, max(tile, 1024)), _GROUP),
        reach=reach,
        line_count=len(lines),
        tap_count=len(taps),
        offsets=kernel.table("int64_t", offsets),
        bits=kernel.table("uint8_t", _bits(plane, lines + taps, length)),
        length=length,
        numbers=kernel.table("uint8_t", _numbers(problem)),
    )
    return Plan(descs, kernel.on(*names, "workspace" if operation == "max_backward" else None))
