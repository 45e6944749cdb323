"""The gradients of the weights and the bias, for convolution, deconvolution and inner product."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu import pieces
from adapter.engines.cpu.chain import Chain, native_descs
from adapter.engines.cpu.convolution import is_depthwise
from adapter.engines.cpu.library import Isa, Kernel, chosen_isa, constant, has, implements, in_turn
from adapter.engines.cpu.patch import Patch, choose_tile, sweeps, tile_count
from adapter.engines.cpu.tiling import ceil_div, even_piece, round_up
from adapter.engines.cpu.weighted import fitted_width, image_of, in_panels, panel_width, window_axes
from adapter.engines.cpu.winograd_window import Window
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.weighted import Weighted

_GRADIENT = 3584  # words of one panel of a tile's gradient: half of the first-level cache
_PATCH = 49152
_ROWS, _TILE_CHANNELS = 432, 128  # of the weights that one task sums
_FEW_TASKS, _FEWEST_TASKS = 16, 4
_SMALL_TASK = 1 << 19  # products
_LOADING = 0.7  # a word for a row of products takes as long as this many of them
_BIAS_CALL = 30_000  # and so does summing the bias gradient in a call of its own
WEIGHTS = [Direction.backward_weights]


class Sums:
    """Products of the tensor that the windows cover with the other one; or if `widen`, of the reverse."""

    def __init__(self, problem: Weighted, isa: Isa, widen: bool = False) -> None:
        self.problem, self.isa, self.descs = problem, isa, native_descs(problem, Direction.backward_weights)
        self.sides = ("src", "diff_dst") if problem._transposed == widen else ("diff_dst", "src")
        self.images = [image_of(problem, self.descs[name]) for name in self.sides]
        self.axes, self.taps = sweeps(*window_axes(problem), widen), prod(problem._weights_shape[2:])

    def splits(self, cycles: Sequence[int], tasks: int) -> int:
        """Of the positions, each with sums of its own."""
        tiles = tile_count(self.axes, cycles)
        return max(1, min(ceil_div(_FEW_TASKS, tasks), tiles // 2 if tasks > 1 else tiles))

    @property
    def are_pairs(self) -> bool:
        are_bf16 = all(each["type"] == constant("bf16") for each in self.images)
        return are_bf16 and self.isa.lanes == 16 and has("bf16_pairs")

    def plan(
        self, patch: Patch, tasks: int, words: dict[str, Any], window: Window | None = None, **fields: int
    ) -> Plan:
        """`words` are the patch's own fields. A `window` is Winograd's."""
        problem, descs = self.problem, self.descs
        products = descs[self.sides[1]].size * words["inputs"] * self.taps
        kernel = Kernel("weight_gradient", self.isa, products / 4 + problem.weights.size)
        if window:
            fields["winograd"] = kernel.table(
                "struct winograd_weights_plan", [window.struct(kernel, patch, DataType.f32)]
            )
        kernel.fill(
            patch=patch.struct(kernel, image=self.images[0], **words),
            gradient=self.images[1],
            taps=self.taps,
            splits=self.splits(patch.cycles, tasks),
            tap_offsets=kernel.table("int64_t", [offset for _, offset in patch.taps([0] * 4)]),
            **fields,
        )
        if problem.bias:
            descs["diff_bias"] = MemoryDesc(problem.bias.shape, DataType.f32)
        sums_bias = problem.bias and self.sides[1] == "diff_dst" and fields.get("group_size", 1) == 1
        sum_weights = kernel.on(*self.sides, "diff_weights", "diff_bias" if sums_bias else None)
        if sums_bias or not problem.bias:
            return Plan(descs, sum_weights)
        return Plan(descs, in_turn([sum_weights, pieces.sums(self.isa, Chain(descs), "diff_dst", ["diff_bias"])]))


def group_sizes(problem: Weighted) -> tuple[int, int]:
    """A group's channels in the tensor that the windows cover, and in the other."""
    return problem._weights_shape[1], problem._weights_shape[0] // problem.groups


@implements(Weighted, "grouped", 65, WEIGHTS)
def grouped(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """Several small groups in each vector."""
    inputs, outputs = group_sizes(problem)
    is_small = problem.groups > 1 and 1 < inputs < isa.lanes and isa.lanes % inputs == 0 and outputs <= inputs
    require(is_small, "it needs groups with no more outputs than inputs, of which several fill a vector")
    return _plan_in_lanes(problem, isa, inputs)


@implements(Weighted, "multiplied", 60, WEIGHTS)
def multiplied(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """A few outputs from each channel: depthwise, on as many copies of it."""
    inputs, outputs = group_sizes(problem)
    is_few = problem.groups > 1 and inputs == 1 < outputs < isa.lanes and isa.lanes % outputs == 0
    require(is_few, "it needs groups of one input, whose outputs divide its vectors")
    return _plan_in_lanes(problem, isa, copies=outputs)


@implements(Weighted, "lengthwise", 62, WEIGHTS)
def lengthwise(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """Too few outputs to fill a panel, so the tensors change places."""

    def cost(pixels: Iterable[int], rows: int, lanes: int) -> float:
        return prod(pixels) * rows * (ceil_div(lanes, widest.lanes) + _LOADING * ceil_div(lanes, panel_width(widest)))

    (inputs, outputs), axes, widest = group_sizes(problem), problem._axes, chosen_isa()
    require(all(axis.stride == 1 for axis in axes), "it needs a stride of 1")
    saved = 0.8 * cost((a.out for a in axes), inputs, outputs) - cost((a.size for a in axes), outputs, inputs)
    require(saved > 0, "it needs few outputs in a group, and many inputs")
    plan = _plan_in_panels(problem, isa, widen=True)
    saved *= problem.src.shape[0] * problem.groups * prod(problem._weights_shape[2:])
    if problem.bias and not problem._transposed and saved < _BIAS_CALL:
        raise Outranked("it is too small to repay summing the bias gradient apart", lambda: plan)
    return plan


@implements(Weighted, "direct", 50, WEIGHTS)
def direct(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    return _plan_in_lanes(problem, isa) if is_depthwise(problem) else _plan_in_panels(problem, isa)


class _Share(NamedTuple):
    """The weights that one task sums."""

    groups: int
    inputs: int
    panels: int

    def halved(self, whole: _Share, taps: int, width: int) -> _Share:
        """On its longer side, since each half stages the other again."""
        if self.groups > 1:
            return self._replace(groups=even_piece(whole.groups, ceil_div(self.groups, 2)))
        rows = constant("block_rows")
        if self.inputs >= 4 * rows and (self.inputs * taps >= self.panels * width or self.panels == 1):
            return self._replace(inputs=even_piece(whole.inputs, round_up(self.inputs // 2, rows), rows))
        return self._replace(panels=even_piece(whole.panels, ceil_div(self.panels, 2)))


def _pitch(channels: int) -> int:
    return channels + 16 * (channels % 64 == 0)  # or a column of pixels would share a few cache sets


def _plan_in_panels(problem: Weighted, isa: Isa, widen: bool = False) -> Plan:
    """On the micro-kernel, one group at a time."""
    sums, groups = Sums(problem, isa, widen), problem.groups
    inputs, outputs = group_sizes(problem)[:: -1 if widen else 1]
    width = fitted_width(isa, "floats", outputs)
    sums.descs["diff_weights"] = in_panels(problem._weights_shape, groups, DataType.f32, width, widen, "floats")
    whole = _Share(groups, inputs, ceil_div(outputs, width))
    share = _Share(
        even_piece(groups, _TILE_CHANNELS // max(inputs, outputs)),
        even_piece(inputs, min(max(_ROWS // sums.taps, 24), 192), 24),
        even_piece(whole.panels, _TILE_CHANNELS * (2 if sums.taps == 1 else 1) // width),
    )
    most, positions = max(_GRADIENT // width, 112) * (1 + sums.are_pairs), prod(axis.cycles for axis in sums.axes)
    cycles = choose_tile(sums.axes, most // 4, most, _PATCH // _pitch(share.inputs))
    while True:  # Where the positions are too few to split, the threads can only share out the weights.
        tasks = prod(map(ceil_div, whole, share))
        splits, half = sums.splits(cycles, tasks), share.halved(whole, sums.taps, width)
        is_small = prod(share) * sums.taps * width * positions < _SMALL_TASK * splits
        if tasks * splits >= _FEWEST_TASKS or is_small or half == share:
            break
        share = half
    return sums.plan(
        Patch(sums.axes, cycles, _pitch(share.inputs)),
        tasks,
        {"dot": constant("floats"), "inputs": inputs},
        width=width,
        groups=groups,
        outputs=outputs,
        tile_inputs=share.inputs,
        tile_panels=share.panels * share.groups,
        in_pairs=sums.are_pairs,
    )


def _plan_in_lanes(problem: Weighted, isa: Isa, group_size: int = 1, copies: int = 1) -> Plan:
    """On depthwise_gradient.c, with a lane for each copy of each channel."""
    sums, width, groups = Sums(problem, isa), panel_width(isa), problem.groups
    lanes, outputs = groups * group_size * copies, group_sizes(problem)[1] // copies
    shape, axes, most = problem._weights_shape, sums.axes, max(_GRADIENT // width, 112)
    sums.descs["diff_weights"] = in_panels(shape, groups, DataType.f32, width, group_size > 1, "depthwise")
    types = ("f32", "bf16") if group_size == 1 and isa.lanes == 16 else ("f32",)  # narrower ones gain by staging
    forms = {(each["type"], each["channels"], each["block"]) for each in sums.images}
    is_plain = any(forms == {(constant(each), lanes, lanes)} for each in types)
    fills_vectors = lanes % isa.lanes == 0 or (lanes > isa.lanes and group_size == 1)  # the last may overlap
    if is_plain and fills_vectors and axes[3].axis.kernel <= constant("most_in_place"):
        # Each vector of channels walks the tile again, a cache line to a pixel.
        pixels = min(max(prod(axis.cycles for axis in axes) // 4, most // 4), 14 * isa.lanes)
        tile_panels, patch = ceil_div(lanes, width), Patch(axes, choose_tile(axes, pixels, pixels, 0), lanes, True)
    else:
        tile_panels = even_piece(ceil_div(lanes, width), 2 * _TILE_CHANNELS // width)
        pitch = _pitch(round_up(min(tile_panels * width, lanes), isa.lanes))
        patch = Patch(axes, choose_tile(axes, most // 4, most, _PATCH // pitch), pitch)
    return sums.plan(
        patch,
        ceil_div(lanes, tile_panels * width),
        {"dot": constant("depthwise"), "inputs": outputs, "copies": copies},
        width=width,
        groups=1,
        outputs=lanes,
        tile_inputs=outputs,
        tile_panels=tile_panels,
        group_size=group_size,
    )
