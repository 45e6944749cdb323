"""Products of plain f32 matrices: 1x1 convolution of nchw and its data gradient, and a few rows' weight gradient."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.chain import image, native_descs
from adapter.engines.cpu.convolution import is_depthwise
from adapter.engines.cpu.library import Argument, Isa, Kernel, Run, chosen_isa, constant, implements, in_turn
from adapter.engines.cpu.planar import ending, plain_ending, require_planes
from adapter.engines.cpu.tiling import ceil_div, even_piece, few_tasks, stream_choices
from adapter.engines.cpu.weighted import (
    FORWARD_OR_DATA,
    Pass,
    fitted_width,
    in_panels,
    is_pointwise,
    matrix_steps,
    panel_width,
)
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.weighted import Weighted

_MOST_INPUTS = 4096  # whose staged pixels fit the second-level cache
_TILE_PIXELS, _FEWEST_OUTPUTS = 512, 48  # the latter repay staging the source again
# Costs, in vectors of products: of transposing or packing one element, and of the call that packs.
_TRANSPOSING, _PACKING, _REORDER = 0.65, 1.5, 100_000
_UNALIGNED = 1.06  # its own products take so much longer than the micro-kernel's
_MOST_ROWS = 128  # of a weight gradient, with more of which it costs little to unpack the direct algorithm's


class _Sizes(NamedTuple):
    images: int
    groups: int
    inputs: int
    outputs: int
    pixels: int


@implements(Weighted, "planar", 68, FORWARD_OR_DATA)
def planar(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    require(is_pointwise(problem), "it needs a 1x1 window with no stride or padding")
    work = Pass(problem, direction, isa)
    require_planes(problem, work.descs, isa)
    require(work.inputs <= _MOST_INPUTS, f"it takes up to {_MOST_INPUTS} inputs")
    require(
        problem.weights.dtype is DataType.f32 and not is_depthwise(problem),
        "it needs f32 weights, and no depthwise layer",
    )
    plan = _plan(work)
    if not _is_faster(work):
        raise Outranked("direct is faster with many channels, and few pixels for the lanes", lambda: plan)
    return plan


def _has_plain_weights(problem: Weighted) -> bool:
    return (
        problem.weights.format != "any" and problem.weights._memory == MemoryDesc(problem.weights.shape, "f32")._memory
    )


def _is_faster(work: Pass) -> bool:
    """Than transposing for the direct algorithm, which would also have to pack plain weights."""
    pixels, matrices = prod(work.problem.src.shape[2:]), work.batch * work.problem.groups
    own = matrices * work.inputs * work.outputs * ceil_div(pixels, work.isa.lanes) * _UNALIGNED
    rival = work.inputs * ceil_div(work.outputs, chosen_isa().lanes) + _TRANSPOSING * (work.inputs + work.outputs)
    packing = _REORDER + _PACKING * work.problem.weights.size
    return own < matrices * pixels * rival + packing * _has_plain_weights(work.problem)


def _plan(work: Pass) -> Plan:
    """Weights that are not plain are packed as for the direct algorithm, so that they suit images of any size."""
    problem, inputs, outputs = work.problem, work.inputs, work.outputs
    if _has_plain_weights(problem):
        width = outputs if work.widen else 1
        work.descs["weights"] = MemoryDesc(problem._weights_shape, DataType.f32)
    else:
        width = fitted_width(work.isa, "floats", outputs)
        work.descs["weights"] = in_panels(
            problem._weights_shape, problem.groups, DataType.f32, width, work.widen, "floats"
        )
    sizes = _Sizes(work.batch, problem.groups, inputs, outputs, prod(problem.src.shape[2:]))
    return Plan(work.descs, _kernel(work.isa, sizes, width, ending(work), outputs).on(*work.arguments))


@implements(Weighted, "unpacked", 63, [Direction.backward_weights])
def unpacked_gradient(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    """Of a plain matrix, from a few rows. Those are the inputs, and the matrix's columns are the pixels."""
    require(isa.lanes >= 8, "it needs masked loads")
    input_step, _ = matrix_steps(problem, problem._transposed)
    descs, weights = native_descs(problem, direction), problem.weights
    are_rows = all(image(descs[name])["block"] == descs[name].shape[1] for name in ("src", "diff_dst"))
    require(are_rows and problem.src.dtype is weights.dtype is DataType.f32, "it needs f32, with the channels last")
    rows = problem.src.size // problem.src.shape[1]
    require(0 < rows <= _MOST_ROWS, f"it takes 1 to {_MOST_ROWS} rows")
    descs["diff_dst"] = descs["diff_dst"].replace(dtype=DataType.f32)
    along, down = ("src", "diff_dst") if input_step == 1 else ("diff_dst", "src")

    def product(source: str, target: str, factors: Argument, outputs: int) -> Run:
        sizes = _Sizes(1, 1, rows, outputs, descs[source].shape[1])
        return _kernel(isa, sizes, outputs, plain_ending(2), 2 * _FEWEST_OUTPUTS).on(source, target, factors)

    steps = [product(along, "diff_weights", down, descs[down].shape[1])]
    if problem.bias:
        descs["diff_bias"] = MemoryDesc(problem.bias.shape, DataType.f32)
        steps.append(product("diff_dst", "diff_bias", np.ones(rows, np.float32), 1))
    plan = Plan(descs, in_turn(steps))
    if descs[along].shape[1] < chosen_isa().lanes < rows:
        raise Outranked("the matrix's lines are too short for its vectors", lambda: plan)
    return plan


def _kernel(isa: Isa, sizes: _Sizes, width: int, ends: dict[str, float], most_outputs: int) -> Kernel:
    """The weights are (groups, panels, inputs, `width` outputs)."""
    matrices, (*_, inputs, outputs, pixels) = max(sizes.images, 1) * sizes.groups, sizes
    tile_pixels = even_piece(pixels, min(pixels * matrices // few_tasks(), _TILE_PIXELS), panel_width(isa))
    share = min(outputs * matrices * ceil_div(pixels, tile_pixels) // few_tasks(), most_outputs)
    kernel = Kernel("planar_product", isa, prod(sizes) / 4 + 2 * matrices * outputs * pixels)
    panels, lanes = np.divmod(np.arange(outputs), width)
    panels = panels + np.arange(sizes.groups)[:, None] * ceil_div(outputs, width)
    may_stream = pixels % isa.lanes == 0 and any(stream_choices(4 * matrices * (inputs + outputs) * pixels))
    return kernel.fill(
        [{"stream": may_stream}, {"stream": False}],
        **sizes._asdict(),
        input_step=width,
        output_places=kernel.table("int64_t", (panels * inputs * width + lanes).ravel().tolist()),
        tile_pixels=tile_pixels,
        tile_outputs=even_piece(outputs, max(share, _FEWEST_OUTPUTS), constant("block_rows")),
        ending=ends,
    )
