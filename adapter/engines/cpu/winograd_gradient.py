"""The weight gradient of a 3x3 window, by the transpose of Winograd's F(4,3)."""

from __future__ import annotations

from math import prod

from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.library import Isa, chosen_isa, constant, implements
from adapter.engines.cpu.patch import Patch, choose_tile
from adapter.engines.cpu.tiling import ceil_div, even_piece, round_up
from adapter.engines.cpu.weight_gradient import WEIGHTS, Sums, group_sizes
from adapter.engines.cpu.weighted import fitted_width, in_panels
from adapter.engines.cpu.winograd_window import Window
from adapter.layout import DataType
from adapter.primitives.weighted import Weighted

_INPUTS, _OUTPUTS, _TILES = 64, 128, 64  # that a task takes at a time
# Costs, in vectors of products: of transforming a vector of one tile, and of turning one of sums back into taps.
_TRANSFORM, _RESTORE = 230, 280


@implements(Weighted, "winograd", 55, WEIGHTS)
def winograd(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    require(problem.algorithm != "direct", "the algorithm is direct")
    require(not problem._winograd_refusal, str(problem._winograd_refusal))
    sums, (inputs, outputs) = Sums(problem, isa), group_sizes(problem)
    window, width = Window(sums.axes, 4, (2, 3)), fitted_width(isa, "floats", outputs)
    sums.axes, panels = window.sweeps, ceil_div(outputs, width)
    sums.descs["diff_weights"] = in_panels(problem._weights_shape, 1, DataType.f32, width, False, "floats")
    tile_inputs, tile_panels = even_piece(inputs, _INPUTS, isa.lanes), even_piece(panels, _OUTPUTS // width)
    patch = Patch(sums.axes, choose_tile(sums.axes, _TILES, _TILES, 0), round_up(tile_inputs, isa.lanes))
    tasks = ceil_div(inputs, tile_inputs) * ceil_div(panels, tile_panels)
    sizes = {"width": width, "groups": 1, "outputs": outputs, "tile_inputs": tile_inputs, "tile_panels": tile_panels}
    plan = sums.plan(patch, tasks, {"dot": constant("floats"), "inputs": inputs}, window, **sizes)
    if problem.algorithm == "auto" and _gain(problem, window.tiles, tasks, sums.splits(patch.cycles, tasks)) < 1:
        raise Outranked("the direct algorithm is estimated to be faster", lambda: plan)
    return plan


def _gain(problem: Weighted, tiles: int, tasks: int, splits: int) -> float:
    """Over the direct algorithm, on the widest vectors."""
    isa, (inputs, outputs) = chosen_isa(), group_sizes(problem)
    across, along = ceil_div(inputs, isa.lanes), ceil_div(outputs, isa.lanes)
    transforms = across * ceil_div(outputs, _OUTPUTS) + along * ceil_div(inputs, _INPUTS)
    own = inputs * along * (36 * tiles + _RESTORE * splits) + _TRANSFORM * tiles * transforms
    direct = 9 * inputs * along * problem.src.shape[0] * prod(axis.out for axis in problem._axes)
    return direct / (2 if Sums(problem, isa).are_pairs else 1) / own / (2 if tasks * splits == 1 else 1)
