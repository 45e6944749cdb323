"""The direct algorithm for thin f32 layers with windows 3 wide, whose source is read where it lies."""

from __future__ import annotations

from adapter.core.config import current
from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.library import Isa, chosen_isa, constant, implements
from adapter.engines.cpu.patch import Patch, sweeps
from adapter.engines.cpu.stage import CHUNK, PATCH
from adapter.engines.cpu.tiling import ceil_div, even_piece, round_up
from adapter.engines.cpu.weighted import FORWARD_OR_DATA, Pass, fitted_width, image_of, in_panels, require_direct
from adapter.primitives import post
from adapter.primitives.weighted import Weighted
from adapter.primitives.window import Axis

_SHORTEST = 7  # run of outputs
_WIDEST = 64  # inputs or outputs of a group, whose weights every run reads


def refusal(work: Pass) -> str | None:
    problem, lanes, axes = work.problem, work.isa.lanes, sweeps(work.batch, work.axes, work.widen)
    (_, depth, height, width), source = axes, image_of(problem, work.descs[work.source])
    block = lanes if problem.groups > 1 and work.may_choose_blocks else source["block"]
    is_image = problem.groups == 1 and work.inputs <= 4 and block in (1, 3)
    is_blocked = block == lanes and (problem.groups == 1 or work.outputs % lanes == 0)
    padding = max(-width.offsets[0], (width.target - 1) * width.stride + width.offsets[-1] + 1 - width.source)
    is_regular = depth.axis == Axis(1, 1, 1) and all(axis.period == 1 == axis.axis.dilation for axis in axes)
    if source["type"] != constant("f32") or problem.weights.dtype != "f32":
        return "it takes f32"
    if problem._fuses_depthwise:
        return "it fuses no convolution"
    if not (is_image or is_blocked) or max(work.inputs, work.outputs) > _WIDEST:
        return "it needs an image of a few channels, or small groups in blocks, whose outputs fill vectors"
    if lanes < 16 and work.outputs > lanes:
        return "with so few registers, direct is faster on more than one vector of outputs"
    if not is_regular or width.axis.kernel != 3 or height.axis.kernel > 7 or width.stride > 2 or padding > 1:
        return "it has no loop for this window"
    return None if _SHORTEST <= width.target <= PATCH // work.outputs else "the rows are too short or too long"


def _wastes_products(work: Pass) -> bool:
    """Whether it would redo more than sharing loads saves, which is little where a group has several vectors."""
    columns = sweeps(work.batch, work.axes, work.widen)[3].target
    covered = min(round_up(columns, run) for run in (_SHORTEST, _SHORTEST + 1)) / columns
    vectors = work.outputs // work.isa.lanes
    return work.problem.groups > 1 and vectors > 1 and covered > (1.2 if vectors == 2 else 1.1)


@implements(Weighted, "sliding", 52, FORWARD_OR_DATA)
def sliding(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    require_direct(problem)
    work = Pass(problem, direction, isa)
    require(not (reason := refusal(work)), str(reason))
    if isa != chosen_isa():
        raise Outranked("direct is faster on wider vectors", lambda: _plan(work))
    if _wastes_products(work):
        raise Outranked("direct is faster where the last run of each row repeats so many outputs", lambda: _plan(work))
    return _plan(work)


def _plan(work: Pass) -> Plan:
    problem, isa, groups = work.problem, work.isa, work.problem.groups
    if groups > 1 and work.may_choose_blocks:
        work.choose_blocks()
    axes, panel = sweeps(work.batch, work.axes, work.widen), fitted_width(isa, "floats", work.outputs)
    work.descs["weights"] = in_panels(
        problem._weights_shape, groups, problem.weights.dtype, panel, work.widen, "floats"
    )
    source, (chain, bias) = image_of(problem, work.descs[work.source]), work.start_chain()
    work.add_post_ops(chain, list(post.named(problem.post_ops)))
    by_planes = image_of(problem, work.descs[work.target])["block"] == isa.lanes and work.outputs % isa.lanes == 0
    finish = work.stage(chain, "weights", bias, by_planes=by_planes)
    height, width = axes[2].target, axes[3].target
    rows, tile_groups = _tile(work, height, (PATCH // 2 if finish["in_kernel"] else CHUNK) // (width * work.outputs))
    patch = Patch(axes, [1, 1, rows, width], source["block"], in_place=True)
    fields = {
        "patch": patch.struct(work.kernel, image=source, dot=constant("floats"), inputs=work.inputs),
        "groups": groups,
        "outputs": work.outputs,
        "tile_panels": tile_groups * ceil_div(work.outputs, work.width),
        "width": panel,
        "panel_words": work.inputs * 3 * axes[2].axis.kernel,
        "sliding": True,
        "by_planes": True,
        "flip": work.widen,
    }
    return work.plan(fields | finish)


def _tile(work: Pass, height: int, most: int) -> tuple[int, int]:
    """The rows and groups of a task, which has room for `most` rows of one group."""
    tasks = 4 * current().threads
    groups = even_piece(work.problem.groups, min(most // height, work.problem.groups // tasks))
    bands = ceil_div(tasks, max(work.batch, 1) * ceil_div(work.problem.groups, groups))
    return even_piece(height, min(most, ceil_div(height, bands))), groups
