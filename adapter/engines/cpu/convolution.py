"""Direct and depthwise convolution, forward and for the data gradient; deconvolution and inner product too."""

from __future__ import annotations

from math import prod
from typing import Any

from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.chain import Chain
from adapter.engines.cpu.convolution_tiles import fused_tile, tile_of_bundles, tile_of_pixels, tile_of_planes
from adapter.engines.cpu.direct_runs import refusal
from adapter.engines.cpu.library import AVX2, Isa, chosen_isa, constant, has, implements, unless_narrower
from adapter.engines.cpu.patch import sweeps
from adapter.engines.cpu.stage import PATCH, PLANE_TYPES, Stage
from adapter.engines.cpu.tiling import ceil_div
from adapter.engines.cpu.weighted import (
    FORWARD_OR_DATA,
    PER_WORD,
    Pass,
    has_signed_weights,
    image_of,
    in_panels,
    matrix_steps,
    require_direct,
    require_unfused,
)
from adapter.layout import DataType, MemoryDesc
from adapter.primitives import post
from adapter.primitives.weighted import Weighted

_ADDING_LANES = 3  # of one sum takes as long as this many products
_MOST_ROWS, _FEW_ROWS = 256, 24  # on plain weights; so few take any
_ROWS_AS_FLOATS = 8  # that wait for their bf16 weights, in pairs or not
_MOST_STAGED = 1 << 20  # elements of those rows, all of which each thread may stage


def is_depthwise(problem: Weighted) -> bool:
    has_numbers = problem.src.dtype is not DataType.bin
    return has_numbers and problem._weights_shape[:2] == (problem.groups, 1) and problem.groups > 1


def dot_of(problem: Weighted, isa: Isa) -> str:
    """How the micro-kernel multiplies: see `enum dot` in adapter.h."""
    if problem.src.dtype is DataType.bin:
        return "nibbles"
    if problem.src.dtype.is_float:
        return "floats"
    sums_fit = prod(problem._weights_shape[1:]) < 2**17  # times -128, in s32
    has_vnni = isa.lanes >= 8 and has("vnni" if isa.lanes == 16 else "avx_vnni")
    return "quads" if has_vnni and has_signed_weights(problem) and sums_fit else "pairs"


def direct_dot(work: Pass) -> str:
    """The same, for the direct algorithm. A few rows only wait for their weights, which they read as they are."""
    are_bf16 = work.descs[work.source].dtype is work.problem.weights.dtype is DataType.bf16
    has_rows = work.batch * prod(axis.out for axis in work.axes) > constant("block_rows")
    in_pairs = are_bf16 and has_rows and work.inputs % 2 == 0  # a weight in the padding could be NaN
    return "bf16_pairs" if in_pairs and work.isa.lanes == 16 and has("bf16_pairs") else dot_of(work.problem, work.isa)


def unfolds(work: Pass) -> bool:
    """Whether a few channels of bytes share words across a window's width, since they would leave them part empty."""
    width, pixels = work.axes[-1], work.batch * prod(axis.out for axis in work.axes)
    few = {"pairs": (1, 3, 5, 7), "quads": (1,)}.get(dot_of(work.problem, work.isa), ())
    is_odd = work.problem.groups == 1 and work.inputs in few
    is_dense = width.dilation == 1 < width.kernel >= width.stride and not work.widen
    return is_odd and is_dense and pixels > constant("block_rows")


@implements(Weighted, "depthwise", 70, FORWARD_OR_DATA)
def depthwise(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    require(is_depthwise(problem), "it needs one input and one output channel in each group")
    plan = _plan(Pass(problem, direction, isa), "depthwise")
    return unless_narrower(isa.lanes == 16 and _reads_halves(Pass(problem, direction, AVX2)), plan)


def _depthwise_stage(work: Pass) -> Stage:
    axes = sweeps(work.batch, work.axes, work.widen)
    return Stage(work, axes, "depthwise", "weights", work.problem.groups, work.inputs, work.outputs)


def _reads_halves(work: Pass) -> bool:
    """Whether these narrower vectors would read blocks where they lie, which wider ones would have to stage."""
    source = image_of(work.problem, work.descs[work.source])
    return _depthwise_stage(work).by_planes(source)


def _sums_in_words(work: Pass) -> bool:
    """Whether depthwise_words.c would take these groups."""
    problem, stage = work.problem, _depthwise_stage(work)
    if work.may_choose_blocks:
        return problem.src.dtype.is_integer and stage.takes_planes
    return stage.in_words(image_of(problem, work.descs[work.source]))


@implements(Weighted, "grouped", 65, FORWARD_OR_DATA)
def grouped(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """Several small groups in each vector, on the depthwise kernel."""
    work = Pass(problem, direction, isa)
    is_small = 1 < work.inputs == work.outputs and isa.lanes % work.outputs == 0
    require(problem.groups > 1 and is_small, "it needs groups of as many inputs as outputs, which divide its vectors")
    require(problem.src.dtype is not DataType.bin, "it takes numbers")
    is_narrow = work.outputs * PER_WORD[dot_of(problem, isa)] <= isa.lanes
    require(is_narrow or _sums_in_words(work), "so many integers are faster on the direct kernel")
    width, plan = work.axes[-1], _plan(work, "depthwise")
    shares = width.kernel >= 3 and width.stride == width.dilation == 1
    if not shares and work.outputs == isa.lanes:
        raise Outranked("a group that fills a vector needs windows that share their columns", lambda: plan)
    if not refusal(Pass(problem, direction, chosen_isa())):
        raise Outranked("sliding is faster on a group that fills a vector", lambda: plan)
    return plan


@implements(Weighted, "multiplied", 60, FORWARD_OR_DATA)
def multiplied(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """A few outputs from each channel: depthwise, on as many copies of it."""
    work = Pass(problem, direction, isa)
    is_few = work.inputs == 1 < work.outputs < chosen_isa().lanes and problem.groups > 1 and not work.widen
    require(is_few and isa.lanes % work.outputs == 0, "it needs groups of one input, whose outputs divide its vectors")
    require(problem.src.dtype is not DataType.bin, "it takes numbers")
    require_unfused(problem)
    return _plan(work, "depthwise")


@implements(Weighted, "folded", 63, [Direction.backward_data])
def folded(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """One output from a few channels: depthwise on those, whose sums are then added."""
    work = Pass(problem, direction, isa)
    is_few = work.outputs == 1 < work.inputs < chosen_isa().lanes and problem.groups > 1
    require(is_few and isa.lanes % work.inputs == 0, "it needs groups of one input, whose outputs divide its vectors")
    require_direct(problem)
    shape, axes = problem._weights_shape, sweeps(work.batch, work.axes, work.widen)
    stage = Stage(work, axes, "depthwise", "weights", problem.groups * work.inputs, 1, 1)
    work.descs["weights"] = in_panels(shape, problem.groups, DataType.f32, stage.width, not work.widen, "depthwise")
    finish = work.stage(work.new_chain(), "weights", None, is_last=False) | {"folds": work.inputs}
    return _plan_tiles(stage, image_of(problem, work.descs[work.source]), finish)


@implements(Weighted, "lengthwise", 62, FORWARD_OR_DATA)
def lengthwise(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """Too few outputs to fill a vector, so each one sums a vector of its inputs at a time."""
    work = Pass(problem, direction, isa)
    require(problem.src.dtype is not DataType.bin, "it takes numbers")
    require_unfused(problem)
    taps = prod(axis.kernel / (axis.stride if work.widen else 1) for axis in work.axes)
    dot = dot_of(problem, chosen_isa())
    per_vector = chosen_isa().lanes * PER_WORD[dot]
    cost = work.outputs * (taps * ceil_div(work.inputs, per_vector) + _ADDING_LANES)
    rival_is_direct = problem._winograd_refusal or problem.algorithm == "direct" or dot == "quads"
    rival = taps * work.inputs * (0.75 if rival_is_direct else 0.45) / PER_WORD[dot]
    require(work.outputs < isa.lanes and cost < rival, "it needs few outputs in a group, and many inputs")
    plan = _plan(work, dot_of(problem, isa), is_lengthwise=True)
    is_ragged = problem.groups > 1 and work.inputs % per_vector > 0  # only without groups do adjacent taps join
    if is_ragged and cost + work.outputs * taps >= rival:
        raise Outranked("direct is faster where a group's inputs end within a vector", lambda: plan)
    return plan


@implements(Weighted, "unpacked", 51, FORWARD_OR_DATA)
def unpacked(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """Direct, on weights that are a plain matrix, for too few rows to repay packing them."""
    work = Pass(problem, direction, isa)
    steps, rows = matrix_steps(problem, work.widen), work.products // problem.weights.size
    require_unfused(problem)
    require(rows <= min(_MOST_ROWS, max(_MOST_STAGED // work.inputs, _FEW_ROWS)), "it takes few rows")
    dot = direct_dot(work) if steps[0] == 1 else "floats"  # pairs need adjacent inputs
    plan, widest = _plan(work, dot, plain_steps=steps), Pass(problem, direction, chosen_isa())
    if dot != direct_dot(widest) and rows > _ROWS_AS_FLOATS:
        raise Outranked("so many rows repay packing the weights in pairs", lambda: plan)
    if rows > _FEW_ROWS and (problem.weights.size <= PATCH // 2 or work.outputs < 4 * widest.width):
        raise Outranked("the weights are too few for the threads to share out", lambda: plan)
    return plan


@implements(Weighted, "direct", 50, FORWARD_OR_DATA)
def direct(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    work = Pass(problem, direction, isa)
    return _plan(work, direct_dot(work))


def _bit_weights(desc: MemoryDesc, width: int) -> MemoryDesc:
    """Either block of outputs is read as it is."""
    window = "dhw"[5 - desc.ndim :]
    tags = [f"O{window[:-1]}Iw{block}o32i" for block in (8, 16)]
    return (
        desc if desc.format in tags and (width > 8 or desc.format == tags[0]) else desc.replace(format=tags[width > 8])
    )


def _plan(work: Pass, dot: str, is_lengthwise: bool = False, plain_steps: tuple[int, ...] = ()) -> Plan:
    problem, descs = work.problem, work.descs
    require_direct(problem)
    require(
        not problem.src.dtype.is_integer or problem._largest_sum < 2**31, "a sum of so many terms could overflow s32"
    )
    weights, axes = problem.weights, sweeps(work.batch, work.axes, work.widen)
    is_unfolded = not is_lengthwise and unfolds(work)
    sizes = (problem.groups, work.inputs, work.outputs)
    first = Stage(work, axes, dot, "weights", *sizes, is_lengthwise, is_unfolded, plain_steps)
    if is_lengthwise:
        dtype = DataType.f32 if dot == "floats" else weights.dtype
        descs["weights"] = in_panels(problem._weights_shape, problem.groups, dtype, 1, work.widen, dot)
    elif dot == "nibbles":
        descs["weights"] = _bit_weights(weights, first.width)
    elif is_unfolded and dot == "quads":
        window = "dhw"[5 - weights.ndim :]
        descs["weights"] = weights.replace(format=f"O{window[:-1]}Wi{first.width}o4w_s8s8")
    elif not plain_steps:
        order = "floats" if is_unfolded else dot  # direct.c pairs up bytes that lie as floats do
        descs["weights"] = in_panels(
            problem._weights_shape, problem.groups, weights.dtype, first.width, work.widen, order
        )
    if work.may_choose_blocks and first.prefers_planes and problem.src.dtype in PLANE_TYPES:
        work.choose_blocks()
    source, (chain, bias) = image_of(problem, descs[work.source]), work.start_chain()
    post_ops = list(post.named(problem.post_ops))
    fused = next((i for i, (each, _) in enumerate(post_ops) if isinstance(each, post.DepthwiseConv)), None)
    work.add_post_ops(chain, post_ops[:fused])
    if fused is not None:
        return _plan_fused(first, source, chain, bias, post_ops[fused:])
    can_requantise = first.in_words(source) or first.is_short
    by_planes, writes = first.by_planes(source), first.writes(source)
    finish = work.stage(chain, "weights", bias, by_planes=by_planes, can_requantise=can_requantise, writes=writes)
    return _plan_tiles(first, source, finish)


def _plan_tiles(stage: Stage, source: dict[str, int], finish: dict[str, Any]) -> Plan:
    if stage.by_planes(source):
        tile = tile_of_planes(stage, finish["in_kernel"])
    elif stage.in_words(source):
        tile = tile_of_bundles(stage, finish["in_kernel"])
    else:
        tile = tile_of_pixels(stage, stage.reads_in_place(source))
    return stage.work.plan(stage.fields(*tile, source) | finish)


def _plan_fused(
    first: Stage, source: dict[str, int], chain: Chain, bias: str | None, post_ops: list[tuple[Any, dict[str, str]]]
) -> Plan:
    """`post_ops` start with a depthwise convolution, for which `first` makes the source tile by tile."""
    work, (post_op, names) = first.work, post_ops[0]
    require(not work.widen or all(axis.period == 1 for axis in first.axes), "the deconvolution before it has a stride")
    descs, channels = work.descs, work.problem.groups * work.outputs
    made = (work.batch, channels, *(axis.target for axis in first.axes[2:]))
    descs[names["weights"]] = in_panels((channels, 1, 3, 3), 1, post_op.weights.dtype, work.width, False, "depthwise")
    if post_op.bias:
        descs[names["bias"]] = MemoryDesc((channels,), DataType.f32)
    second = Stage(work, sweeps(work.batch, post_op._axes(made), False), "depthwise", names["weights"], channels, 1, 1)
    cycles, panels = fused_tile(first, second)
    reads = [(n - 1) * axis.stride + axis.axis.kernel for axis, n in zip(second.axes, cycles, strict=True)]
    producer = first.fields(reads, panels[0], source) | work.stage(chain, "weights", bias, is_last=False)
    rest = work.add_post_ops(work.new_chain(), post_ops[1:])
    fields = second.fields(cycles, panels[1], None)
    fields |= work.stage(rest, names["weights"], names["bias"] if post_op.bias else None)
    return work.plan(fields | {"producer": work.kernel.table("struct convolution_plan", [producer])})
