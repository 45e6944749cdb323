"""1x1 convolution of f32 nchw where it lies, and its data gradient."""

from __future__ import annotations

from math import prod

import numpy as np

from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.convolution import is_depthwise
from adapter.engines.cpu.library import Isa, Kernel, chosen_isa, constant, implements
from adapter.engines.cpu.planar import ending, require_planes
from adapter.engines.cpu.tiling import ceil_div, even_piece, few_tasks, stream_choices
from adapter.engines.cpu.weighted import (
    FORWARD_OR_DATA,
    Pass,
    fitted_width,
    in_panels,
    is_pointwise,
    panel_width,
)
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.weighted import Weighted

_MOST_INPUTS = 4096  # whose staged pixels fit the second-level cache
_TILE_PIXELS, _FEWEST_OUTPUTS = 512, 48  # the latter repay staging the source again
# Costs, in vectors of products: of transposing or packing one element, and of the call that packs.
_TRANSPOSING, _PACKING, _REORDER = 0.65, 1.5, 100_000
_UNALIGNED = 1.06  # its own products take so much longer than the micro-kernel's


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
    problem, outputs = work.problem, work.outputs
    if _has_plain_weights(problem):
        width = outputs if work.widen else 1
        work.descs["weights"] = MemoryDesc(problem._weights_shape, DataType.f32)
    else:
        width = fitted_width(work.isa, "floats", outputs)
        work.descs["weights"] = in_panels(
            problem._weights_shape, problem.groups, DataType.f32, width, work.widen, "floats"
        )
    return Plan(work.descs, _kernel(work, width).on(*work.arguments))


def _kernel(work: Pass, width: int) -> Kernel:
    """The weights are (groups, panels, inputs, `width` outputs)."""
    isa, groups, inputs, outputs = work.isa, work.problem.groups, work.inputs, work.outputs
    matrices, pixels = max(work.batch, 1) * groups, prod(work.problem.src.shape[2:])
    tile_pixels = even_piece(pixels, min(pixels * matrices // few_tasks(), _TILE_PIXELS), panel_width(isa))
    share = min(outputs * matrices * ceil_div(pixels, tile_pixels) // few_tasks(), outputs)
    kernel = Kernel("planar_product", isa, work.products / 4 + 2 * matrices * outputs * pixels)
    panels, lanes = np.divmod(np.arange(outputs), width)
    panels = panels + np.arange(groups)[:, None] * ceil_div(outputs, width)
    may_stream = pixels % isa.lanes == 0 and any(stream_choices(4 * matrices * (inputs + outputs) * pixels))
    return kernel.fill(
        [{"stream": may_stream}, {"stream": False}],
        images=work.batch,
        groups=groups,
        inputs=inputs,
        outputs=outputs,
        pixels=pixels,
        input_step=width,
        output_places=kernel.table("int64_t", (panels * inputs * width + lanes).ravel().tolist()),
        tile_pixels=tile_pixels,
        tile_outputs=even_piece(outputs, max(share, _FEWEST_OUTPUTS), constant("block_rows")),
        ending=ending(work),
    )
