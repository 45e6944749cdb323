"""Direct and depthwise convolution, forward and for the data gradient; deconvolution and inner product too."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import Any

from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.engines.cpu.library import Isa, Kernel, constant, has, implements, type_code
from adapter.engines.cpu.patch import Patch, Sweep, choose_tile, sweeps
from adapter.engines.cpu.tiling import ceil_div, even_piece, few_tasks, round_up
from adapter.engines.cpu.weighted import FORWARD_OR_DATA, PER_WORD, Pass, image_of, in_panels
from adapter.layout import DataType, MemoryDesc
from adapter.primitives import post
from adapter.primitives.weighted import Weighted
from adapter.primitives.window import Axis

_CHUNK = 6144  # words of weights, which stay in the first-level cache while a tile's positions pass
_PATCH = 65536  # words, for the second-level cache
_FEWEST, _MOST = 48, 256  # positions in a tile: enough to repay fetching the weights
_TILE_CHANNELS = 64
_FEW_TASKS = 24
_BLOCK_ROWS = 6  # of the micro-kernel
_MOST_NIBBLE_WORDS = 62


def is_depthwise(problem: Weighted) -> bool:
    is_exact = problem.src.dtype.is_float or (
        problem.src.dtype.is_integer and problem._largest_sum < 2**24
    )  # summed in f32
    return is_exact and problem._weights_shape[:2] == (problem.groups, 1) and problem.groups > 1


def dot_of(problem: Weighted, isa: Isa) -> str:
    """How the micro-kernel multiplies: see `enum dot` in adapter.h."""
    if problem.src.dtype is DataType.bin:
        return "nibbles"
    if is_depthwise(problem) or problem.src.dtype.is_float:
        return "depthwise" if is_depthwise(problem) else "floats"
    is_symmetric = problem.weights.dtype is DataType.s8 and not problem._quants.weights.zero_point
    sums_fit = prod(problem._weights_shape[1:]) < 2**17  # times -128, in s32
    return "quads" if isa.name == "avx512" and has("vnni") and is_symmetric and sums_fit else "pairs"


@implements(Weighted, "depthwise", 70, FORWARD_OR_DATA)
def depthwise(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    require(
        is_depthwise(problem),
        "it needs one input and one output channel in each group, and for int8 sums that f32 holds exactly",
    )
    return _plan(Pass(problem, direction, isa))


@implements(Weighted, "direct", 50, FORWARD_OR_DATA)
def direct(problem: Weighted, direction: Direction, isa: Isa) -> Plan:
    require(not is_depthwise(problem), "the convolution is depthwise")
    return _plan(Pass(problem, direction, isa))


def _phases(kernel: Kernel, patch: Patch, words: int, most: int, joins: bool) -> list[dict[str, Any]]:
    """Each phase's taps as segments, joined where they are adjacent and cut into chunks of at most `most` words."""
    phases = []
    for firsts in product(*(range(len(axis.phases)) for axis in patch.axes)):
        runs: list[list[int]] = []
        for index, offset in patch.taps(firsts):
            if joins and runs and (runs[-1][0] + runs[-1][2], sum(runs[-1][1:])) == (offset, index * words):
                runs[-1][2] += words
            else:
                runs.append([offset, index * words, words])
        segments, chunks, filled = [], [0], 0
        for offset, word, length in runs:
            piece = even_piece(length, most, 2)
            for first in range(0, length, piece):
                segments.append((offset + first, word + first, min(piece, length - first)))
                if (filled := filled + segments[-1][2]) > most:
                    chunks, filled = [*chunks, len(segments) - 1], segments[-1][2]
        tables = {"chunks": kernel.table("int64_t", [*chunks, len(segments)]), "chunk_count": len(chunks)}
        phases.append({"first": firsts, "segments": kernel.table("struct segment", segments), **tables})
    return phases


class _Stage:
    """One convolution. A fused depthwise post-op is a second, whose source the first produces."""

    def __init__(
        self, work: Pass, axes: list[Sweep], dot: str, weights: str, groups: int, inputs: int, outputs: int
    ) -> None:
        self.work, self.axes, self.dot, self.weights = work, axes, dot, weights
        self.groups, self.inputs, self.outputs = (1, 1, groups) if dot == "depthwise" else (groups, inputs, outputs)
        self.words = 2 * ceil_div(self.inputs, 32) if dot == "nibbles" else ceil_div(self.inputs, PER_WORD[dot])
        self.per_group = ceil_div(self.outputs, work.width)
        self.panels = self.groups * self.per_group

    @property
    def slides(self) -> bool:
        """Whether the depthwise kernel has a loop for this window."""
        width = self.axes[3]
        is_usual = (width.axis.kernel, width.stride) in ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1))
        is_regular = all(axis.period == 1 == axis.axis.dilation for axis in self.axes)
        return self.dot == "depthwise" and is_usual and is_regular

    @property
    def is_light(self) -> bool:
        """Whether it is a product of matrices whose weights all stay in the second-level cache."""
        is_pointwise = all(axis.axis == Axis(axis.source, axis.source, 1) for axis in self.axes)
        return is_pointwise and self.groups == 1 and self.dot == "floats" and self.words * self.outputs <= _PATCH // 2

    @property
    def takes_planes(self) -> bool:
        """Whether the kernel for blocked channels has a loop for this window."""
        _, depth, height, width = self.axes
        is_square = (height.axis.kernel, height.stride) == (width.axis.kernel, width.stride)
        is_alone = not any(isinstance(each, post.DepthwiseConv) for each in self.work.problem.post_ops)
        return self.slides and is_square and is_alone and depth.axis == Axis(1, 1, 1)

    def by_planes(self, source: dict[str, int] | None) -> bool:
        fits = source and source["block"] == self.work.isa.lanes and source["type"] in (constant("f32"), constant("u8"))
        return bool(fits) and self.takes_planes

    def reads_in_place(self, source: dict[str, int] | None) -> bool:
        if self.by_planes(source):
            return True
        if not source or source["block"] != source["channels"]:
            return False
        if self.slides:
            return source["type"] in (constant("f32"), constant("u8")) and source["channels"] % self.work.isa.lanes == 0
        return (
            self.dot == "floats" and source["type"] == constant("f32") and all(axis.stays_inside for axis in self.axes)
        )

    def tile_panels(self, channels: int) -> int:
        """Several groups only if they are whole."""
        if self.groups > 1 and self.outputs <= channels:
            return self.per_group * even_piece(self.groups, channels // max(self.outputs, self.inputs))
        wanted = even_piece(self.per_group, channels // self.work.width)
        return wanted if self.groups == 1 else max(n for n in range(1, wanted + 1) if self.per_group % n == 0)

    def pitch(self, tile_panels: int) -> int:
        if self.dot == "depthwise":
            return round_up(min(tile_panels * self.work.width, self.outputs), self.work.isa.lanes)
        return self.words * ceil_div(tile_panels, self.per_group)

    def fields(self, cycles: Sequence[int], tile_panels: int, source: dict[str, int] | None) -> dict[str, Any]:
        """`source` is None where another stage produces it."""
        work, dot, kernel, in_place = self.work, self.dot, self.work.kernel, self.reads_in_place(source)
        patch = Patch(
            self.axes, cycles, source["channels"] if source and in_place else self.pitch(tile_panels), in_place
        )
        most = _MOST_NIBBLE_WORDS if dot == "nibbles" else _CHUNK // work.width
        phases = _phases(kernel, patch, self.words, most, dot not in ("nibbles", "depthwise"))
        if dot == "depthwise":
            work.descs[self.weights] = work.descs[self.weights].replace(dtype=DataType.f32)
        weights = work.descs[self.weights]
        is_large = work.descs[work.source].nbytes > 4 * _PATCH * 4
        on_floats = work.problem.src.dtype.is_float or self.weights != "weights"
        integers = {} if on_floats else _integer_fields(work.problem, dot)
        return {
            "patch": patch.struct(
                kernel, image=source or {}, dot=constant(dot), inputs=self.inputs, words=self.words, **integers
            ),
            "groups": self.groups,
            "outputs": self.outputs,
            "tile_panels": tile_panels,
            "panel_words": self.words * prod(axis.axis.kernel for axis in self.axes),
            "chunk_words": most,
            "sliding": self.slides,
            "by_planes": self.by_planes(source),
            "prefetch": in_place
            and tile_panels == self.panels
            and (self.is_light or (dot == "depthwise" and is_large)),
            "flip": self.slides and work.widen and self.weights == "weights",
            "phase_count": len(phases),
            "phases": kernel.table("struct phase", phases),
            "weights_type": type_code(weights.dtype),
            "integers": not on_floats,
            "weights_zero_point": 0 if on_floats else work.problem._quants.weights.zero_point,
            "bit_block": weights.format._blocks[0][1],
            "sums_offset": weights._sums_offset,
        }


def _integer_fields(problem: Weighted, dot: str) -> dict[str, int]:
    if dot == "nibbles":
        return {"fill": {1: 0x0F0F0F0F, -1: 0, 0: 0x80808080 - 2**32}[getattr(problem, "pad_value", 0)]}
    zero_point: Any = problem._quants.src.zero_point
    if dot != "quads":
        return {"offset": -zero_point}
    offset = 128 * (problem.src.dtype is DataType.s8)
    return {"offset": offset, "fill": int.from_bytes(bytes([zero_point + offset] * 4), "little", signed=True)}


def _bit_weights(desc: MemoryDesc, width: int) -> MemoryDesc:
    """Either block of outputs is read as it is."""
    window = "dhw"[5 - desc.ndim :]
    tags = [f"O{window[:-1]}Iw{block}o32i" for block in (8, 16)]
    return (
        desc if desc.format in tags and (width > 8 or desc.format == tags[0]) else desc.replace(format=tags[width > 8])
    )


def _plan(work: Pass) -> Plan:
    problem, descs = work.problem, work.descs
    require(problem.algorithm != "winograd", problem._winograd_refusal or "the algorithm asked for is winograd")
    require(problem.weights.format != "wino_fmt", "the weights are packed for Winograd")
    require(
        not problem.src.dtype.is_integer or problem._largest_sum < 2**31, "a sum of so many terms could overflow s32"
    )
    dot, weights = dot_of(problem, work.isa), problem.weights
    if dot == "nibbles":
        descs["weights"] = _bit_weights(weights, work.width)
    else:
        descs["weights"] = in_panels(problem._weights_shape, problem.groups, weights.dtype, work.width, work.widen, dot)
    first = _Stage(
        work, sweeps(work.batch, work.axes, work.widen), dot, "weights", problem.groups, work.inputs, work.outputs
    )
    is_free = work.direction is Direction.forward_inference and problem.src.format == "any"
    if is_free and first.takes_planes and problem.src.dtype in ("f32", "u8"):
        work.choose_blocks()
    source, (chain, bias) = image_of(problem, descs[work.source]), work.start_chain()
    post_ops = list(post.named(problem.post_ops))
    fused = next((i for i, (each, _) in enumerate(post_ops) if isinstance(each, post.DepthwiseConv)), None)
    work.add_post_ops(chain, post_ops[:fused])
    if first.by_planes(source):
        finish = work.stage(chain, "weights", bias, by_planes=True)
        # A task is whole planes, or a band of one panel's. Its sums, if they wait for the post-ops, stay in the cache.
        room, (_, _, height, width) = _PATCH // 2 if finish["in_kernel"] else _CHUNK, first.axes
        tile_panels = first.tile_panels(min(room // (height.target * width.target), problem.groups // 8))
        rows = even_piece(height.target, room // (width.target * tile_panels * work.width), 2)
        cycles = [1, 1, rows, even_piece(width.target, _PATCH // work.width)]
        return work.plan(first.fields(cycles, tile_panels, source) | finish)
    if fused is None and first.slides and first.reads_in_place(source):  # nothing is staged, so only outputs count
        tile_panels = first.tile_panels(4 * _TILE_CHANNELS)
        most = max(
            _CHUNK * (2 if problem.src.dtype.is_float else 1) // first.pitch(tile_panels),
            min(first.axes[3].target, _MOST),
        )
        cycles = choose_tile(first.axes, most, most, 0)
        return work.plan(first.fields(cycles, tile_panels, source) | work.stage(chain, "weights", bias))
    if fused is None and first.is_light and first.reads_in_place(source):
        rows = work.batch * first.axes[3].target
        if (
            rows >= 2 * few_tasks() * _FEWEST
        ):  # each task reads whole rows of the source and writes whole rows of the target
            most = min(rows // (2 * few_tasks()), 2 * _MOST)
            cycles = choose_tile(first.axes, most, most, 0)
            cycles[3] = min(round_up(cycles[3], _BLOCK_ROWS), first.axes[3].target)
            return work.plan(first.fields(cycles, first.panels, source) | work.stage(chain, "weights", bias))
    if fused is None:
        tile_panels = first.tile_panels(_TILE_CHANNELS * (1 + (dot == "depthwise")))
        phases = prod(len(axis.phases) for axis in first.axes)
        most = max(_MOST // phases, _FEWEST if phases <= 16 else 6)
        if (
            first.reads_in_place(source)
            and (words := first.words * prod(axis.axis.kernel for axis in first.axes)) <= 48
        ):
            # Stores dominate, and all the weights fit the first-level cache: write whole rows of the target in order.
            tile_panels = first.tile_panels(_CHUNK // 2 // words)
        cycles = choose_tile(first.axes, min(_FEWEST, most), most, _PATCH // first.pitch(tile_panels))
        if (
            prod(ceil_div(axis.cycles, n) for axis, n in zip(first.axes, cycles, strict=True)) * first.panels
            < _FEW_TASKS * tile_panels
        ):
            tile_panels = first.tile_panels(_TILE_CHANNELS if dot == "depthwise" else work.width)
        return work.plan(first.fields(cycles, tile_panels, source) | work.stage(chain, "weights", bias))

    require(not work.widen or all(axis.period == 1 for axis in first.axes), "the deconvolution before it has a stride")
    (post_op, names), channels = post_ops[fused], problem.groups * work.outputs
    made = (work.batch, channels, *(axis.target for axis in first.axes[2:]))
    descs[names["weights"]] = in_panels((channels, 1, 3, 3), 1, post_op.weights.dtype, work.width, False, "depthwise")
    if post_op.bias:
        descs[names["bias"]] = MemoryDesc((channels,), DataType.f32)
    second = _Stage(work, sweeps(work.batch, post_op._axes(made), False), "depthwise", names["weights"], channels, 1, 1)
    # The second's channels must be whole panels of the first, as they are unless that has groups.
    panels = [second.tile_panels(_TILE_CHANNELS)] * 2 if first.groups == 1 else [first.panels, second.panels]
    room = 2 * _PATCH // (first.pitch(panels[0]) + 2 * second.pitch(panels[1]))
    cycles = choose_tile(second.axes, 4 * _FEWEST, 4 * _MOST, room)
    reads = [(n - 1) * axis.stride + axis.axis.kernel for axis, n in zip(second.axes, cycles, strict=True)]
    producer = first.fields(reads, panels[0], source) | work.stage(chain, "weights", bias, is_last=False)
    chain = work.add_post_ops(work.new_chain(), post_ops[fused + 1 :])
    fields = second.fields(cycles, panels[1], None) | work.stage(
        chain, names["weights"], names["bias"] if post_op.bias else None
    )
    return work.plan(fields | {"producer": work.kernel.table("struct convolution_plan", [producer])})
