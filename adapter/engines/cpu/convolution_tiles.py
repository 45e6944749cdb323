"""Chooses how many positions and channels one task of a direct or depthwise convolution takes.

Only streams may choose their panels by the number of threads. Elsewhere that would change results, since a last vector
of outputs is summed in one order when it joins the panel before it, and in another alone.
"""

from __future__ import annotations

from math import prod

from adapter.core.config import current
from adapter.engines.cpu.library import constant
from adapter.engines.cpu.patch import choose_tile, share_evenly, tile_count
from adapter.engines.cpu.stage import CHUNK, PATCH, Stage
from adapter.engines.cpu.tiling import ceil_div, even_piece, few_tasks, round_up, shared_piece
from adapter.layout.tag import channels_last_tag

_FEWEST, _MOST = 48, 256  # positions in a tile: enough to repay fetching the weights
_FEWEST_LIGHT = 8 * _FEWEST  # positions in all, for tasks that take every output
_TILE_CHANNELS = 64
_BUNDLE_COLUMNS = 64
_FEW_TASKS = 24
_SHORT = 48  # words in a sum
_SLIGHT_TIMES = {"floats": 3, "bf16_pairs": 3, "pairs": 4, "quads": 4}  # as many positions, for such sums
_TASK_WEIGHTS = 16384  # words, enough to repay starting a task
_SHARED_LINE = 256  # words in a sum, which hide the wait for a line that another thread has written
_BRIEF = 16384  # vectors of products, which are quicker waited for than the lines of a plane that two threads write
_Tile = tuple[list[int], int]  # cycles on each axis, and panels


def tile_of_planes(stage: Stage, in_kernel: bool) -> _Tile:
    """Whole planes, or a band of one panel's. Their sums, if they wait for the post-ops, stay in the cache."""
    room, (batch, depth, height, width), panel = PATCH // 2 if in_kernel else CHUNK, stage.axes, stage.work.width
    if in_kernel and stage.work.problem.src.dtype.is_integer and stage.work.isa.lanes == 16:
        room *= 4  # as many bytes
    panels = stage.tile_panels(min(room // (height.target * width.target), stage.outputs // 8))
    rows = even_piece(height.cycles, room // (height.period * width.target * panels * panel), 2)
    images, threads = batch.cycles * depth.cycles, current().threads
    if stage.groups == 1:
        panels = shared_piece(stage.panels, panels, repeats=images * ceil_div(height.cycles, rows))
    tasks = images * ceil_div(stage.panels, panels)
    some_idle = tasks < 2 * threads and (tasks % threads or stage.outputs % (panels * panel))
    products = height.target * width.target * stage.taps * stage.group_size * panels * panel // stage.work.isa.lanes
    if some_idle and (tasks < threads or products > _BRIEF):
        rows = even_piece(height.cycles, min(rows, ceil_div(height.cycles, threads)))
    return [1, 1, rows, even_piece(width.cycles, PATCH // panel // width.period)], panels


def tile_of_bundles(stage: Stage, in_kernel: bool) -> _Tile:
    """For channels-last bytes: so few pixels that a cache line of each stays near the first-level cache."""
    _, _, height, width = stage.axes
    columns = even_piece(width.cycles, _BUNDLE_COLUMNS, 8)
    rows = even_piece(height.cycles, (2 * _MOST if in_kernel else _MOST) // width.stride // columns)
    tiles = stage.work.batch * ceil_div(height.cycles, rows) * ceil_div(width.cycles, columns)
    channels = min(stage.outputs * tiles // few_tasks(), (PATCH if in_kernel else CHUNK) // (rows * columns))
    return [1, 1, rows, columns], ceil_div(even_piece(stage.outputs, channels, _TILE_CHANNELS), stage.width)


def _tile_of_outputs(stage: Stage) -> _Tile:
    """For depthwise kernels on channels-last data. Nothing is staged, so only outputs count."""
    axes, room = stage.axes, CHUNK * (2 if stage.work.problem.src.dtype.is_float else 1)
    if stage.slides:
        panels = stage.tile_panels(4 * _TILE_CHANNELS)
        most = max(room // stage.pitch(panels), min(axes[3].target, _MOST))
        images, slices, rows, columns = choose_tile(axes, most, most, 0)
        if axes[0].cycles * axes[1].cycles == 1:  # each thread keeps its own rows, with all their channels
            share = ceil_div(axes[2].cycles, current().threads)
            rows = even_piece(share, 2 * rows) if columns == axes[3].cycles else rows
        return [images, slices, rows, columns], panels
    # Each task copies its weights and lists its taps, for every phase.
    panels = 1 if stage.taps * stage.group_size > constant("few_taps") else stage.tile_panels(4 * _TILE_CHANNELS)
    most = min(_share(stage, panels), 4 * room // stage.pitch(panels) // prod(axis.period for axis in axes))
    most = max(most, min(axes[3].cycles, 8))
    return choose_tile(axes, most, most, 0), panels


def _tile_of_overlaps(stage: Stage) -> _Tile:
    """For a depthwise window whose rows overlap. Few channels leave room for many rows, so few are staged twice."""
    panels = stage.tile_panels(_TILE_CHANNELS)
    room = PATCH // stage.pitch(panels)
    most = min(_share(stage, panels), room // prod(axis.period for axis in stage.axes))
    return choose_tile(stage.axes, 6, max(most, 6), 2 * room), panels


def _share(stage: Stage, panels: int) -> int:
    """The cycles in a tile that leave two tasks for each thread."""
    return stage.positions * ceil_div(stage.panels, panels) // (2 * current().threads)


def _tile_of_one_block(stage: Stage) -> _Tile:
    """All the positions, and as many panels as are read at once, unless that leaves a thread idle."""
    panel_words = stage.words * stage.taps * stage.width
    rows, panels = constant("block_rows"), ceil_div(_TASK_WEIGHTS, panel_words or 1)
    if stage.streams:
        is_long = panel_words * stage.panels > 4 * _TASK_WEIGHTS
        share = ceil_div(stage.panels, current().threads if is_long else 1)
        panels = min(round_up(panels, constant("streams")), share)
    return choose_tile(stage.axes, rows, rows, 0), min(panels, stage.panels)


def _tile_of_plain_weights(stage: Stage) -> _Tile:
    """All the positions, so that each weight is read once. Lines across the outputs are read in long pieces."""
    panels = ceil_div(_TASK_WEIGHTS, stage.words * stage.width)
    if stage.reads_weights_in_place and stage.plain_steps[0] > 1:
        panels = max(panels, even_piece(ceil_div(stage.panels, current().threads), CHUNK // stage.width // 2))
    return [max(axis.cycles, 1) for axis in stage.axes], min(panels, stage.panels)


def _would_share_lines(stage: Stage, panels: int) -> bool:
    """Whether threads that each took some outputs of the same pixels would take their cache lines from each other."""
    target, threads = stage.work.descs[stage.work.target], current().threads
    is_ragged = target.format == channels_last_tag(target.ndim) and target.shape[1] * target.dtype.bits % 512 > 0
    is_short = stage.words * stage.taps <= _SHARED_LINE and stage.positions >= _FEWEST * threads
    return is_ragged and is_short and 1 < stage.panels / panels <= threads


def tile_of_pixels(stage: Stage, in_place: bool) -> _Tile:
    axes, work, is_depthwise = stage.axes, stage.work, stage.dot == "depthwise"
    if stage.plain_steps:
        return _tile_of_plain_weights(stage)
    if stage.is_one_block:
        return _tile_of_one_block(stage)
    if in_place and is_depthwise:
        return _tile_of_outputs(stage)
    if is_depthwise and axes[2].period == 1 and axes[2].axis.reach > axes[2].stride:
        return _tile_of_overlaps(stage)
    if in_place and stage.is_light and stage.positions >= _FEWEST_LIGHT:
        # Each task reads whole rows of the source and writes whole rows of the target.
        most = min(max(ceil_div(stage.positions, few_tasks()), _FEWEST), 2 * _MOST)
        *cycles, rows = choose_tile(axes, most, most, 0)
        block, others = constant("block_rows"), tile_count(axes[:3], cycles)
        return [*cycles, shared_piece(axes[3].target, round_up(rows, block), block, others)], stage.panels
    panels, phases = stage.tile_panels(_TILE_CHANNELS * (1 + is_depthwise)), prod(len(axis.phases) for axis in axes)
    words = stage.words * stage.taps
    if in_place and words <= _SHORT:
        # Stores dominate, and all the weights fit the first-level cache: write whole rows of the target in order.
        panels = stage.tile_panels(CHUNK // 2 // words)
    is_slight = not in_place and words <= _SHORT  # a tile's set-up and halo would count
    most = max(_MOST * (_SLIGHT_TIMES.get(stage.dot, 1) if is_slight else 1) // phases, _FEWEST if phases <= 16 else 6)
    room = PATCH * (2 if in_place and axes[3].stride > 1 else 1)  # a stride leaves few positions to repay the weights
    cycles = choose_tile(axes, min(_FEWEST, most), most, room // stage.pitch(panels))
    tiles = tile_count(axes, cycles)
    is_few = tiles * stage.panels < _FEW_TASKS * panels
    share = stage.positions * ceil_div(stage.panels, panels) * 2 // _FEW_TASKS
    is_pair = stage.per_group == 2 and stage.positions >= _FEWEST  # apart, half the tasks would be the slow vector
    cuts_lines = stage.width < 64 and work.descs[work.target].dtype.bits == 8  # which two threads would then write
    keeps_panels = (stage.joins_last_panel or cuts_lines) if share >= _FEWEST else stage.joins_last_panel and is_pair
    if is_few and keeps_panels:
        fewest = min(_FEWEST, stage.positions // 2)
        cycles = choose_tile(axes, fewest, min(max(share, fewest), most), PATCH // stage.pitch(panels))
    elif is_few:
        panels = stage.tile_panels(_TILE_CHANNELS if is_depthwise else work.width)
    if _would_share_lines(stage, panels):
        most = min(prod(cycles), ceil_div(stage.positions, current().threads))
        return share_evenly(axes, choose_tile(axes, most, most, 0), 1, current().threads), panels
    repeats = round_up(stage.outputs, work.isa.lanes) / (panels * stage.width)
    repeats = max(repeats, 1) if stage.groups == 1 else ceil_div(stage.panels, panels)
    return share_evenly(axes, cycles, repeats, current().threads), panels


def fused_tile(first: Stage, second: Stage) -> tuple[list[int], list[int]]:
    """The second stage's cycles, and the panels of each."""
    # The second's channels must be whole panels of the first, as they are unless that has groups.
    panels = [second.tile_panels(_TILE_CHANNELS)] * 2 if first.groups == 1 else [first.panels, second.panels]
    room = 2 * PATCH // (first.pitch(panels[0]) + 2 * second.pitch(panels[1]))
    cycles = choose_tile(second.axes, 4 * _FEWEST, 4 * _MOST, room)
    return cycles, panels
