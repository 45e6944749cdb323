"""Winograd's convolution, on a 3x3 window or on the pieces of another, and the reorder that fills `wino_fmt`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import prod
from operator import attrgetter
from typing import Any

from adapter.core.memory import allocate
from adapter.core.primitive import copy_into
from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.core.reorder import Reorder
from adapter.core.tensor import Tensor
from adapter.engines.cpu.library import Isa, Kernel, chosen_isa, constant, implements
from adapter.engines.cpu.patch import Patch, sweeps
from adapter.engines.cpu.tiling import ceil_div, round_up
from adapter.engines.cpu.weighted import (
    FORWARD_OR_DATA,
    PER_WORD,
    Pass,
    fitted_width,
    image_of,
    in_panels,
    require_unfused,
)
from adapter.engines.cpu.winograd_tasks import (
    MOST_TRANSFORMED,
    CompactTasks,
    Tasks,
    TasksByRows,
    TasksInPasses,
    direct_cost,
)
from adapter.engines.cpu.winograd_window import SIDES, Window, windows_for
from adapter.layout import DataType, MemoryDesc
from adapter.layout.desc import Packing
from adapter.primitives import post
from adapter.primitives.weighted import Weighted
from adapter.primitives.window import Axis

_MOST_TAPS = 1024
_WIDTHS = (4, 8, 16, 32, 48, 64)  # of a panel of weights


def _packed(shape: tuple[int, ...], dtype: DataType, m: int, widen: int, width: int, zero_point: int) -> MemoryDesc:
    inputs, outputs = shape[:2] if widen else shape[1::-1]
    stored = (ceil_div(outputs, width), m + 2, m + 2, round_up(inputs, 32 // dtype.bits) * width)
    return MemoryDesc(shape, dtype, "wino_fmt", _packing=Packing(stored, (m, widen, width, zero_point)))


def _require_room_for_sums(problem: Weighted) -> None:
    fits = problem.src.dtype.is_float or 4 * problem._largest_sum < 2**31
    require(fits, "Winograd works out four times each sum, which could overflow s32")


def _packed_choices(work: Pass) -> list[Tasks]:
    return [Tasks(work, Window(sweeps(work.batch, work.axes, work.widen), m, (2, 3))) for m in SIDES]


def _unpacked_choices(work: Pass) -> list[Tasks]:
    kind = TasksByRows if work.problem.weights.dtype is DataType.f32 else TasksInPasses
    return [kind(work, window) for window in windows_for(sweeps(work.batch, work.axes, work.widen))]


def _fits(tasks: Tasks) -> bool:
    return tasks.transformed_words(tasks.cycles) <= MOST_TRANSFORMED


def _unless_slower(tasks: Tasks, width: int, *rivals: Callable[[Pass], list[Tasks]]) -> Plan:
    widest = Pass(tasks.work.problem, tasks.work.direction, chosen_isa())  # or narrower vectors would be next in line
    cost = max(tasks.cost, type(tasks)(widest, tasks.window).cost)
    if cost + tasks.first_touch >= direct_cost(widest):
        raise Outranked("the direct algorithm is estimated to be faster", lambda: _plan(tasks, width))
    if any(_fits(rival) and rival.cost < cost for choices in rivals for rival in choices(widest)):
        raise Outranked("another way to transform the weights is estimated to be faster", lambda: _plan(tasks, width))
    return _plan(tasks, width)


@implements(Weighted, "compact", 61, FORWARD_OR_DATA)
def compact(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """F(4,3) on weights that it transforms in registers, again for every four tiles."""
    require(isa.lanes == 16, "it needs AVX-512's registers")
    require(problem.algorithm == "auto", f"the algorithm is {problem.algorithm}")
    require(not problem._winograd_refusal, str(problem._winograd_refusal))
    require(problem.weights.format != "wino_fmt", "the weights are transformed already")
    require(problem.src.dtype.is_float and problem.weights.dtype is DataType.f32, "it takes f32 weights")
    work = Pass(problem, direction, isa)
    tasks = CompactTasks(work, Window(sweeps(work.batch, work.axes, work.widen), 4, (2, 3)))
    require(_fits(tasks), "a task's transformed source would be too large")
    work.descs["weights"] = problem.weights.replace(format="Iohw16i" if work.widen else "Oihw16o")
    width = fitted_width(isa, "floats", work.outputs)
    return _unless_slower(tasks, width, _packed_choices, _unpacked_choices)


@implements(Weighted, "winograd", 60, FORWARD_OR_DATA)
def winograd(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    require(problem.algorithm != "direct", "the algorithm is direct")
    require(not problem._winograd_refusal, str(problem._winograd_refusal))
    _require_room_for_sums(problem)
    floats, work, given = problem.src.dtype.is_float, Pass(problem, direction, isa), problem.weights
    choices = {tasks.window.m: tasks for tasks in _packed_choices(work)}
    m = given._packing.stored[1] - 2 if given._packing else min(SIDES, key=lambda m: choices[m].cost)
    zero_point: Any = problem._quants.weights.zero_point
    is_padded = given._packing and given._packing.parameters[2:3] == (work.width,)  # as some saved weights are
    width = work.width if is_padded else fitted_width(isa, "floats", work.outputs)
    packed = _packed(given.shape, DataType.f32 if floats else DataType.s16, m, int(work.widen), width, zero_point)
    require(
        not given._packing or (m in SIDES and given == packed),
        "the weights are packed for another problem or processor",
    )
    work.descs["weights"] = packed
    if problem.algorithm == "winograd" or given.format == "wino_fmt":
        return _plan(choices[m], width)
    return _unless_slower(choices[m], width, *[_unpacked_choices] * (given.dtype is DataType.f32))


@implements(Weighted, "decomposed", 55, FORWARD_OR_DATA)
def decomposed(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """Any window, in pieces. It takes the direct algorithm's weights, and transforms them in each call."""
    require(problem.algorithm == "auto", f"the algorithm is {problem.algorithm}")
    require(problem._winograd_refusal or problem.weights.dtype is DataType.f32, "the window is Winograd's as it is")
    require(problem.weights.format != "wino_fmt", "the weights are packed for a 3x3 window")
    require_unfused(problem)
    require(prod(problem._weights_shape[2:]) <= _MOST_TAPS, "the window has too many taps")
    _require_room_for_sums(problem)
    work = Pass(problem, direction, isa)
    require(not work.widen or all(axis.stride == 1 for axis in work.axes), "it takes a stride only in the forward pass")
    choices = _unpacked_choices(work)
    require(choices, "no axis of the window would need fewer products")
    choices = list(filter(_fits, choices))
    require(choices, "a task's transformed source would be too large")
    tasks, width = min(choices, key=attrgetter("cost")), fitted_width(isa, "floats", work.outputs)
    shape, dtype = problem._weights_shape, problem.weights.dtype
    work.descs["weights"] = in_panels(shape, problem.groups, dtype, width, work.widen, tasks.dot)
    if problem.groups > 1 and work.outputs <= chosen_isa().lanes and prod(shape[2:]) <= 9:
        raise Outranked(
            "a group of one vector has too few products to repay its transforms", lambda: _plan(tasks, width)
        )
    return _unless_slower(tasks, width)


def _plan(tasks: Tasks, width: int) -> Plan:
    work, window, cycles, words, pitch = tasks.work, tasks.window, tasks.shared_cycles(), tasks.words, tasks.pixel_words
    problem, kernel, quants = work.problem, work.kernel, work.problem._quants
    tile_panels = tasks.shared_panels(cycles)
    patch = Patch(window.sweeps, cycles, round_up(pitch, work.isa.lanes) if pitch > work.isa.lanes else pitch)
    source, offset = image_of(problem, work.descs[work.source]), -quants.src.zero_point  # type: ignore[operator]
    run, dot = PER_WORD[tasks.dot] * words * width, constant(tasks.dot)
    transform = window.struct(kernel, patch, problem.weights.dtype, zero_point=quants.weights.zero_point, run=run)
    chain, bias = work.start_chain()
    fields = {
        "patch": patch.struct(kernel, image=source, dot=dot, inputs=work.inputs, words=words, offset=offset),
        "groups": problem.groups,
        "outputs": work.outputs,
        "tile_panels": tile_panels,
        "width": width,
        "winograd": kernel.table("struct winograd_weights_plan", [transform]),
        "transformed": window.transformed,
        **tasks.fields(tile_panels, width),
        "chunk_words": tasks.round_words,
    }
    return work.plan(fields | work.stage(work.add_post_ops(chain, list(post.named(problem.post_ops))), "weights", bias))


@implements(Reorder, "winograd_weights", 40)
def pack(problem: Reorder, direction: Direction, isa: Isa) -> Plan:
    src, dst = problem.src, problem.dst
    require(dst.format == "wino_fmt" and not src._packing, "it only packs ordinary weights into wino_fmt")
    require(not problem.quantized, "quantise the weights before packing them")
    assert dst._packing
    integers, parameters = dst.dtype is DataType.s16, dst._packing.parameters
    known = len(parameters) == 4 and parameters[0] in SIDES and parameters[2] in _WIDTHS and dst.shape[2:] == (3, 3)
    require(
        known and dst.dtype in ("f32", "s16") and dst == _packed(dst.shape, dst.dtype, *parameters),
        "the packing is unknown",
    )
    m, widen, width, zero_point = parameters
    require(width % isa.lanes == 0, "the weights are packed for narrower vectors")
    require(not integers or src.dtype in ("s8", "u8"), f"integer Winograd needs s8 or u8 weights, not {src.dtype}")
    dtype, dot = (src.dtype, "pairs") if integers else (DataType.f32, "floats")
    in_order = in_panels(dst.shape, 1, dtype, width, bool(widen), dot)
    window = Window(sweeps(1, [Axis(3, 1, 3)] * 2, bool(widen)), m, (2, 3))
    kernel, (panels, *_, run_length) = Kernel("winograd_weights", isa, 4 * dst.size), dst._stored_shape
    patch = Patch(window.sweeps, [1] * 4, 1)
    kernel.fill(**window.struct(kernel, patch, dtype, zero_point=zero_point, panels=panels, run=run_length))

    def run(tensors: Mapping[str, Tensor]) -> None:
        panels = allocate(in_order, "cpu")
        copy_into(panels, tensors["src"])
        kernel([panels._pointer, tensors["dst"]._pointer])

    return Plan({}, run)
