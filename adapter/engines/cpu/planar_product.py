"""1x1 convolution of float nchw where it lies, and its data gradient. It reads plain weights."""

from __future__ import annotations

from math import prod

from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.library import Isa, Kernel, chosen_isa, constant, implements
from adapter.engines.cpu.planar import ending, require_planes
from adapter.engines.cpu.tiling import ceil_div, even_piece, few_tasks
from adapter.engines.cpu.weighted import FORWARD_OR_DATA, Pass
from adapter.layout import MemoryDesc
from adapter.primitives.weighted import Weighted
from adapter.primitives.window import Axis

_MOST_INPUTS = 4096  # whose staged pixels fit the second-level cache
_TILE_PIXELS, _FEWEST_OUTPUTS = 512, 48  # the latter repay staging the source again
# Costs, in vectors of products: of transposing or packing one element, and of the call that packs.
_TRANSPOSING, _PACKING, _REORDER = 0.65, 1.5, 100_000
_UNALIGNED = 1.06  # its own products take so much longer than the micro-kernel's


@implements(Weighted, "planar", 68, FORWARD_OR_DATA)
def planar(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    is_pointwise = all(axis == Axis(axis.size, axis.size, 1) for axis in problem._axes)
    require(is_pointwise, "it needs a 1x1 window with no stride or padding")
    work = Pass(problem, direction, isa)
    require_planes(problem, work.descs, isa)
    require(work.inputs <= _MOST_INPUTS, f"it takes up to {_MOST_INPUTS} inputs")
    plan = _plan(work)
    if not _is_faster(work):
        raise Outranked("direct is faster with many channels, and few pixels for the lanes", lambda: plan)
    return plan


def _is_faster(work: Pass) -> bool:
    """Than transposing for the direct algorithm. Whichever cannot read the weights as they are also packs them."""
    weights, pixels = work.problem.weights, prod(work.problem.src.shape[2:])
    matrices, lanes, widest = work.batch * work.problem.groups, work.isa.lanes, chosen_isa().lanes
    own = matrices * work.inputs * work.outputs * ceil_div(pixels, lanes) * _UNALIGNED
    rival = work.inputs * ceil_div(work.outputs, widest) + _TRANSPOSING * (work.inputs + work.outputs)
    rival *= matrices * pixels
    packing = _REORDER + _PACKING * weights.size
    are_plain = weights.format != "any" and weights._memory == MemoryDesc(weights.shape, "f32")._memory
    return own + packing * weights.format.is_blocked < rival + packing * are_plain


def _plan(work: Pass) -> Plan:
    problem, pixels = work.problem, prod(work.problem.src.shape[2:])
    matrices = max(work.batch, 1) * problem.groups
    tile_pixels = even_piece(pixels, min(pixels * matrices // few_tasks(), _TILE_PIXELS), work.width)
    share = work.outputs * matrices * ceil_div(pixels, tile_pixels) // few_tasks()
    kernel = Kernel("planar_product", work.isa, work.products / 4 + 2 * work.descs[work.target].size)
    kernel.fill(
        images=work.batch,
        groups=problem.groups,
        inputs=work.inputs,
        outputs=work.outputs,
        pixels=pixels,
        input_step=work.outputs if work.widen else 1,
        output_step=1 if work.widen else work.inputs,
        tile_pixels=tile_pixels,
        tile_outputs=even_piece(work.outputs, max(share, _FEWEST_OUTPUTS), constant("block_rows")),
        ending=ending(work),
    )
    return Plan(work.descs, kernel.on(*work.arguments))
