"""The gradients of the weights and the bias, for convolution, deconvolution and inner product."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from adapter.core.arrays import host_array
from adapter.core.problem import Direction
from adapter.core.protocols import Plan
from adapter.core.tensor import Tensor
from adapter.engines.cpu import pieces
from adapter.engines.cpu.chain import Chain, native_descs
from adapter.engines.cpu.convolution import is_depthwise
from adapter.engines.cpu.library import Isa, Kernel, constant, implements
from adapter.engines.cpu.patch import Patch, choose_tile, sweeps
from adapter.engines.cpu.tiling import ceil_div, even_piece, round_up
from adapter.engines.cpu.weighted import fitted_width, image_of, in_panels, window_axes
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.weighted import Weighted

_GRADIENT = 3584  # words of one panel of a tile's gradient: half of the first-level cache
_PATCH = 49152
_ROWS, _TILE_CHANNELS = 432, 128  # of the weights that one task sums
_FEW_TASKS = 16


@implements(Weighted, "direct", 50, [Direction.backward_weights])
def weight_gradient(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    descs, shape = native_descs(problem, direction), problem._weights_shape
    dot = "depthwise" if is_depthwise(problem) else "floats"
    wide, narrow = ("diff_dst", "src") if problem._transposed else ("src", "diff_dst")
    groups = 1 if dot == "depthwise" else problem.groups
    inputs, outputs, taps = shape[1], shape[0] // groups, prod(shape[2:])
    width = fitted_width(isa, dot, outputs)
    descs["diff_weights"] = in_panels(shape, problem.groups, DataType.f32, width, False, dot)
    tile_inputs = even_piece(inputs, min(max(_ROWS // taps, 24), 192), 24)
    axes, most = sweeps(*window_axes(problem), False), max(_GRADIENT // width, 112)
    images = [image_of(problem, descs[name]) for name in (wide, narrow)]
    is_plain = all((each["type"], each["block"]) == (constant("f32"), outputs) for each in images)
    if (
        dot == "depthwise"
        and is_plain
        and outputs % isa.lanes == 0
        and axes[3].axis.kernel <= constant("most_in_place")
    ):
        tile_panels, patch = ceil_div(outputs, width), Patch(axes, choose_tile(axes, most, most, 0), outputs, True)
    else:
        channels = _TILE_CHANNELS * (2 if dot == "depthwise" or taps == 1 else 1)
        tile_panels = even_piece(ceil_div(outputs, width), channels // width)
        pitch = round_up(min(tile_panels * width, outputs), isa.lanes) if dot == "depthwise" else tile_inputs
        pitch += 16 * (pitch % 64 == 0)  # or a column of pixels would share a few cache sets
        patch = Patch(axes, choose_tile(axes, most // 4, most, _PATCH // pitch), pitch)
    tiles = prod(ceil_div(axis.cycles, n) for axis, n in zip(axes, patch.cycles, strict=True))
    tile_groups = even_piece(groups, _TILE_CHANNELS // max(inputs, outputs))
    tasks = ceil_div(groups, tile_groups) * ceil_div(inputs, tile_inputs) * ceil_div(outputs, tile_panels * width)
    kernel = Kernel("weight_gradient", isa, descs[narrow].size * inputs * taps / 4 + problem.weights.size)
    kernel.fill(
        patch=patch.struct(kernel, image=images[0], dot=constant(dot), inputs=inputs),
        gradient=images[1],
        width=width,
        groups=groups,
        outputs=outputs,
        taps=taps,
        tile_inputs=tile_inputs,
        tile_panels=tile_panels * tile_groups,
        splits=max(1, min(ceil_div(_FEW_TASKS, tasks), tiles // 2 if tasks > 1 else tiles)),
        tap_offsets=kernel.table("int64_t", [offset for _, offset in patch.taps([0] * 4)]),
    )
    sum_weights = kernel.on(wide, narrow, "diff_weights")
    if not problem.bias:
        return Plan(descs, sum_weights)
    descs["diff_bias"] = MemoryDesc(problem.bias.shape, DataType.f32)
    sum_bias = pieces.sums(isa, Chain(descs), "diff_dst")

    def run(tensors: Mapping[str, Tensor]) -> None:
        sum_weights(tensors)
        host_array(tensors["diff_bias"])[:] = sum_bias(tensors)[0]

    return Plan(descs, run)
