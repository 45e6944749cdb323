"""Pooling: a reduction for whole planes, then quads of channels, then one element to a thread."""

from __future__ import annotations

from math import prod

from adapter.core.problem import Descs, Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cuda.formats import is_planar, native
from adapter.engines.cuda.launch import Launch, blocks_for, ceil_div, divisor, implements, plan, team
from adapter.engines.cuda.sources import constant
from adapter.layout import MemoryDesc
from adapter.layout.tag import channels_blocked_tag
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import in_three_dimensions


def _layout(src: MemoryDesc) -> tuple[MemoryDesc, int]:
    """The format to work in, and how many channels are adjacent in it. Whole blocks are read as they are."""
    block = src.format._blocks[0][1] if src.format.is_blocked else 0
    if block and src.format == channels_blocked_tag(src.ndim, block) and src.shape[1] % block == 0:
        return src, block
    return native(src), 1 if is_planar(src) else src.shape[1]


def _kind(problem: Pooling) -> str:
    if problem.algorithm == "avg_include_padding":
        return "mean_of_kernel" if problem.divide_by_kernel else "mean_of_padded"
    return "maximum" if problem.algorithm == "max" else "mean_of_valid"


def _plan(problem: Pooling, direction: Direction, name: str) -> Plan:
    (src, inner), axes = _layout(problem.src), in_three_dimensions(problem._axes)
    longest = max(axis.size + axis.before + axis.after + axis.reach + axis.stride for axis in axes)
    require(longest < 2**31, "an axis with its padding, window and stride is past the limit of 2**31 - 1")
    inputs, outputs = problem.arguments(direction)
    descs: Descs = {
        key: desc.replace(format=src.format) if desc.ndim == src.ndim else desc
        for key, desc in (inputs | outputs).items()
    }
    source, target = ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
    winners = "indices" if problem.return_indices else "workspace"
    records = problem.algorithm == "max" and winners in descs
    codes = (0, 0, *problem._code[0])[-3:] if records else (0, 0, 0)
    count, plane, width = descs[target].size, prod(src.shape[2:]), 4 if name == "channels" else 1
    size, step = team(plane, inner)
    if name == "global":
        threads = count * size if direction.is_forward else ceil_div(count, 4)
    else:
        threads = count = count // width
    launch = Launch(
        f"pooling.{name}_{'forward' if direction.is_forward else 'backward'}",
        src.dtype if src.dtype.is_float else "wide",
        blocks_for(threads),
        [source, target, winners if records else None],
        "pooling",
        type=constant(src.dtype),
        winner_type=constant(descs[winners].dtype) if records else 0,
        kind=constant(_kind(problem)),
        adaptive=problem.output_size is not None,
        is_usual=len(problem._axes) < 3 and all(a.kernel <= 3 and a.dilation == 1 for a in axes),
        zero_point=problem.zero_point,
        count=count,
        inner=inner,
        extents=[divisor(inner // width), *(divisor(a.out if direction.is_forward else a.size) for a in axes[::-1])],
        plane=divisor(plane),
        axes=[
            (a.size, a.out, a.kernel, a.dilation, a.before, a.after, code % 2**32, divisor(a.stride))
            for a, code in zip(axes, codes, strict=True)
        ],
        team=(size, step),
    )
    return plan(descs, [launch])


@implements(Pooling, "global", 70)
def whole_planes(problem: Pooling, direction: Direction) -> Plan:
    whole = all(a.out == 1 and a.kernel == a.size == a.reach and not a.before for a in problem._axes)
    require(whole, "the window is not the whole plane")
    return _plan(problem, direction, "global")


@implements(Pooling, "channels", 60)
def channels(problem: Pooling, direction: Direction) -> Plan:
    require(_layout(problem.src)[1] % 4 == 0, "the channels are not innermost, in a multiple of 4")
    return _plan(problem, direction, "channels")


@implements(Pooling, "general", 50)
def general(problem: Pooling, direction: Direction) -> Plan:
    return _plan(problem, direction, "general")
