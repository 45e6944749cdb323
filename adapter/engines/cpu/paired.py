"""Plans paired.c, which trades a third of a convolution's multiplications for additions."""

from __future__ import annotations

from math import prod

from adapter.core.config import current
from adapter.core.problem import Direction
from adapter.core.protocols import Outranked, Plan, require
from adapter.engines.cpu.library import Isa, has, implements
from adapter.engines.cpu.patch import choose_tile, share_evenly, sweeps
from adapter.engines.cpu.stage import PATCH, Stage
from adapter.engines.cpu.weighted import FORWARD_OR_DATA, Pass, image_of, in_panels
from adapter.primitives import post
from adapter.primitives.weighted import Weighted
from adapter.primitives.window import Axis

_FEWEST, _MOST = 96, 256  # positions in a tile: enough to repay scaling the weights
_MOST_WORDS = 16384  # in a sum
_WORTHWHILE = 0.89  # of the direct algorithm's time; on a core that another thread shares, it loses a tenth


def _share_of_direct_time(work: Pass) -> float:
    """Fitted on Zen 5: the products, scaling the weights, measuring the rows, and checking their sums."""
    taps, rest = prod(axis.kernel for axis in work.axes), work.outputs % work.width
    rows = work.batch * prod(axis.out for axis in work.axes) / (2 if taps > 1 else 1)  # many skip the padding
    thin = rest if rest <= work.width // 2 else 0  # outputs, whose panel gains little
    words = work.inputs * (taps if work.axes[-1].out >= 7 else 1)  # a small plane has a chunk for each tap
    return 0.8 + 0.03 * (taps > 9) + 4.5 / max(rows, 1) + (10 + thin / 5) / work.outputs + 10 / words


@implements(Weighted, "paired", 52, FORWARD_OR_DATA)
def paired(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    require(isa.lanes == 16, "it needs AVX-512's registers")
    require(problem.algorithm == "auto" and problem._axes, "it needs a convolution whose algorithm is auto")
    require(problem.weights.format != "wino_fmt", "the weights are packed for Winograd")
    work = Pass(problem, direction, isa)
    source = work.descs[work.source]
    require(source.dtype == problem.weights.dtype == "f32", "it takes f32")
    require(
        source.size >= isa.lanes and source.padded_shape == source.shape, "its source is tiny, or has padded channels"
    )
    require(problem.groups == 1 and work.outputs >= work.width, f"it needs one group, of {work.width} outputs or more")
    require(not any(isinstance(each, post.DepthwiseConv) for each in problem.post_ops), "it fuses no convolution")
    require(prod(axis.kernel for axis in work.axes) * work.inputs <= _MOST_WORDS, "its sums would be too long to check")
    is_pointwise = all(axis == Axis(axis.size, axis.size, 1) for axis in work.axes)
    require(is_pointwise or not work.widen, "it takes a window only in the forward pass")
    if not has("adders"):
        raise Outranked("it is faster only on Zen 5, whose adders would stand idle", lambda: _plan(work))
    if _share_of_direct_time(work) > _WORTHWHILE:
        raise Outranked("direct is as fast with so few positions, inputs or outputs", lambda: _plan(work))
    return _plan(work)


def _plan(work: Pass) -> Plan:
    problem, axes = work.problem, sweeps(work.batch, work.axes, work.widen)
    stage = Stage(work, axes, "floats", "weights", 1, work.inputs, work.outputs)
    work.descs["weights"] = in_panels(
        problem._weights_shape, 1, problem.weights.dtype, work.width, work.widen, "floats"
    )
    source, (chain, bias) = image_of(problem, work.descs[work.source]), work.start_chain()
    finish = work.stage(work.add_post_ops(chain, list(post.named(problem.post_ops))), "weights", bias)
    cycles = choose_tile(axes, _FEWEST, _MOST, 2 * PATCH // work.inputs)
    cycles = share_evenly(axes, cycles, work.outputs / work.width, current().threads)
    return work.plan(stage.fields(cycles, 1, source) | finish | {"paired": True})
