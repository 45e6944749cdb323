"""Fills in the plan of one convolution, given its tile."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Any

from adapter.engines.cpu.chunks import phases_of
from adapter.engines.cpu.depthwise_taps import phases_by_axis
from adapter.engines.cpu.library import constant, has, type_code
from adapter.engines.cpu.patch import Patch, Sweep, sweeps
from adapter.engines.cpu.tiling import ceil_div, even_piece, outgrows_cache, round_up
from adapter.engines.cpu.weighted import PER_WORD, Pass, fitted_width, has_signed_weights, pads_with_zeros
from adapter.layout import DataType
from adapter.primitives.weighted import Weighted
from adapter.primitives.window import Axis

CHUNK = 6144  # words of weights, which stay in the first-level cache while a tile's positions pass
_LONG_CHUNK = 32768
PATCH = 65536  # words, for the second-level cache
PLANE_TYPES = ("f32", "u8", "s8")  # whose blocks a depthwise kernel reads where they lie
FLOAT_DOTS = {"floats": "f32", "bf16_pairs": "bf16"}  # and the type of which a source has such words
_MOST_NIBBLE_WORDS = 62
_FEWEST_PLANE_TAPS = 200
_NEAR, _FAR = 1 << 19, 2 << 20  # bytes that stay in a second-level cache, and that outgrow two
_CACHED = 12 << 20  # bytes; not the real size, since the choice changes how results are rounded


class Stage:
    """One convolution. A fused depthwise post-op is a second, whose source the first produces."""

    def __init__(
        self,
        work: Pass,
        axes: list[Sweep],
        dot: str,
        weights: str,
        groups: int,
        inputs: int,
        outputs: int,
        is_lengthwise: bool = False,
        unfolds: bool = False,
        plain_steps: tuple[int, ...] = (),
    ) -> None:
        """If it `unfolds`, each window's row is staged as one pixel. For `plain_steps`, see adapter.h."""
        self.plain_steps = plain_steps
        self.unfolded = axes[3].axis if unfolds else Axis(0, 0, 0)
        if unfolds:
            axes = [*axes[:3], sweeps(1, [Axis(axes[3].target, axes[3].target, 1)], False)[3]]
        self.work, self.axes, self.dot, self.weights, self.is_lengthwise = work, axes, dot, weights, is_lengthwise
        self.group_size = inputs if dot == "depthwise" else 1
        self.copies = outputs // inputs if dot == "depthwise" else 1  # of each channel, as it is staged
        sizes = (1, 1, groups * outputs) if dot == "depthwise" else (groups, inputs, outputs)
        self.groups, self.inputs, self.outputs = sizes
        staged = self.inputs * (self.unfolded.kernel or 1)
        self.words = 2 * ceil_div(staged, 32) if dot == "nibbles" else ceil_div(staged, PER_WORD[dot])
        self.width = fitted_width(work.isa, dot, self.outputs)
        self.per_group = ceil_div(self.outputs, self.width)
        self.panels = self.groups * self.per_group
        self._on_floats = work.problem.src.dtype.is_float or weights != "weights"
        self.taps = prod(axis.axis.kernel for axis in axes)

    @property
    def slides(self) -> bool:
        """Whether the kernel for channels-last data has a loop for this window."""
        is_exact = self._on_floats or self.taps * self.group_size <= constant("exact_taps")
        lanes = self.work.isa.lanes
        sides = (3, 5, 7) if self.group_size == 1 else (3,) if lanes // 4 <= self.group_size < lanes else ()
        width = self.axes[3]
        return self._is_regular_depthwise and is_exact and width.axis.kernel in sides and width.stride < 3

    @property
    def _slides_on_planes(self) -> bool:
        """Whether a kernel for blocked channels has a loop for this window."""
        _, depth, height, width = self.axes
        is_square = (height.axis.kernel, height.stride) == (width.axis.kernel, width.stride)
        side = width.axis.kernel
        if self._on_floats:
            padding = max(-width.offsets[0], (width.target - 1) * width.stride + width.offsets[-1] + 1 - width.source)
            has_loop = self._is_regular_depthwise and side in (1, 2, 3, 4, 5, 7) and padding <= side // 2
            has_loop &= width.stride <= (2 if side < 3 else 3)
            has_loop = (has_loop or self._is_dilated_three) and self.group_size == 1
        else:
            sides = (3, 5, 7) if self.group_size == 1 else (3,) if self.group_size < self.work.isa.lanes else ()
            has_loop = self._is_regular_depthwise and side in sides and width.stride < 3
        return has_loop and is_square and depth.axis == Axis(1, 1, 1)

    @property
    def _is_dilated_three(self) -> bool:
        plane = [each.axis for each in self.axes[2:]]
        is_three = all((axis.kernel, axis.stride) == (3, 1) for axis in plane)
        return self.dot == "depthwise" and is_three and any(axis.dilation > 1 for axis in plane)

    @property
    def _is_regular_depthwise(self) -> bool:
        return self.dot == "depthwise" and all(axis.period == 1 == axis.axis.dilation for axis in self.axes)

    @property
    def is_light(self) -> bool:
        """Whether it is a product of matrices whose weights all stay in the second-level cache."""
        is_pointwise = all(axis.axis == Axis(axis.source, axis.source, 1) for axis in self.axes)
        is_packed = self.groups == 1 and self.dot in FLOAT_DOTS and not self.plain_steps
        return is_pointwise and is_packed and self.words * self.outputs <= PATCH // 2

    @property
    def positions(self) -> int:
        """Of one phase."""
        return prod(axis.cycles for axis in self.axes)

    @property
    def is_one_block(self) -> bool:
        """Whether it is a product of so few rows that it waits for its weights, of which it has several panels."""
        is_product = self.dot in ("floats", "pairs", "quads") and not self.is_lengthwise
        return is_product and self.groups == 1 < self.panels and self.positions <= constant("block_rows")

    @property
    def streams(self) -> bool:
        """Whether product_streams.c takes it."""
        word_bits = self.work.descs[self.weights].dtype.bits * PER_WORD.get(self.dot, 0)
        wide_rows = constant("wide_stream_rows") if self.work.isa.lanes < 16 else 1  # on Zen 5, two rows lose by it
        return self.is_one_block and not self.plain_steps and (word_bits < 32 or self.positions <= wide_rows)

    @property
    def is_short(self) -> bool:
        """Whether product_bytes.c takes it, if its post-ops are plain."""
        is_product = self.dot == "quads" and not (self.is_lengthwise or self.work.widen) and self.groups == 1
        has_rows = self.positions > constant("block_rows") and self.work.descs[self.work.target].dtype.bits == 8
        return is_product and has_rows and self.words * self.taps <= constant("short_words")

    @property
    def reads_weights_in_place(self) -> bool:
        return bool(self.plain_steps) and self.positions <= constant("unpacked_rows")

    def writes(self, source: dict[str, int]) -> DataType | None:
        """The floats that its kernel can store: those that it reads."""
        if self.reads_weights_in_place:
            return None
        if self.dot == "bf16_pairs":
            return None if self.outputs % 2 else DataType.bf16  # the micro-kernel counts them in words
        return DataType.bf16 if source["type"] == constant("bf16") and self.reads_in_place(source) else DataType.f32

    @property
    def joins_last_panel(self) -> bool:
        """Whether a group's last panel is one vector, which is quicker done in one task with the panel before."""
        lanes = self.work.isa.lanes
        return self.dot == "floats" and self.width == 2 * lanes < self.outputs and -self.outputs % self.width >= lanes

    @property
    def takes_planes(self) -> bool:
        """Whether it can read blocked channels where they lie."""
        is_alone = not self.work.problem._fuses_depthwise
        is_plain = self.dot == "depthwise" and self.copies == 1
        return is_plain and is_alone and (self._on_floats or self._slides_on_planes)

    @property
    def prefers_planes(self) -> bool:
        """Whether that is faster too. A tiny plane takes longer to start than to sum."""
        is_tiny = self.taps * prod(axis.target for axis in self.axes[1:]) < _FEWEST_PLANE_TAPS
        is_tiny |= self._has_tiny_planes
        is_tiny &= self._on_floats or self._vnni_dot != constant("quads")  # channels last, those would be copied
        return self.takes_planes and not (is_tiny and self.slides and self.outputs % self.work.isa.lanes == 0)

    @property
    def _has_tiny_planes(self) -> bool:
        """Whether depthwise_pixels.c is the faster on channels-last data: the outputs have few columns to share."""
        outputs = prod(axis.target for axis in self.axes[1:])
        widest = 4 if self.taps <= 9 else 3  # a larger window shares more of its loads along a row
        is_plain = self.dot == "depthwise" and self._on_floats and self.group_size == 1
        is_plain &= self.outputs % self.work.isa.lanes == 0
        return is_plain and outputs <= constant("few_outputs") and self.axes[3].target <= widest

    def by_planes(self, source: dict[str, int] | None) -> bool:
        fits = source and source["block"] == self.work.isa.lanes and source["type"] in map(constant, PLANE_TYPES)
        return bool(fits) and self.takes_planes

    def in_words(self, source: dict[str, int] | None) -> bool:
        """Whether depthwise_words.c takes it."""
        return not self._on_floats and self.takes_planes and self.reads_in_place(source)

    @property
    def _is_crowded(self) -> bool:
        """Whether f32 pixels fall in so few cache sets that a large depthwise window would push out its own rows."""
        width = self.axes[3]
        is_long = width.source >= (14 if self.outputs % 1024 == 0 else 28)
        return self.outputs % 512 == 0 and is_long and self.taps >= 25 and self.slides

    @property
    def _takes_ragged_pixels(self) -> bool:
        """Where they lie, their vectors span cache lines. A large window loads each so often that staging repays."""
        width = self.axes[3]
        has_loop = self._on_floats and self.slides and self.group_size == 1 and self.work.isa.lanes > 4
        return has_loop and (self.taps <= 9 or width.stride > 1 or width.source <= 14)

    def reads_in_place(self, source: dict[str, int] | None) -> bool:
        if self.by_planes(source):
            return True
        if not source or source["block"] != source["channels"] or self.copies > 1:
            return False
        if self.dot == "depthwise":
            is_read = {
                constant("f32"): not self._is_crowded,
                constant("bf16"): self.slides and self.group_size == 1 and self.work.isa.lanes > 4,
                constant("u8"): self.takes_planes or self.group_size == 1,
                constant("s8"): self.takes_planes,
            }.get(source["type"], False)
            return is_read and (self._takes_ragged_pixels or source["channels"] % self.work.isa.lanes == 0)
        if self.dot == "quads":  # many outputs repay the staging
            has_words = source["type"] == constant("u8") and self.inputs % 4 == 0 and self.outputs <= 2 * self.inputs
        else:
            has_words = self.dot in FLOAT_DOTS and source["type"] == constant(FLOAT_DOTS[self.dot])
        return has_words and (all(axis.stays_inside for axis in self.axes) or self._goes_around_padding)

    @property
    def _may_skip_padding(self) -> bool:
        """Whether its words there are zeros, and its sums may take several chunks."""
        return pads_with_zeros(self.work.problem, self.dot) and not self.is_short

    @cached_property
    def _goes_around_padding(self) -> bool:
        """Whether a chunk for each edge and corner of the window is quicker than staging the source among zeros."""
        # Short runs are slow where they lie apart, come from memory, or each end in adding up a vector's lanes.
        is_far = self.work.descs[self.work.source].nbytes > _CACHED
        fewest = 24 * min(self.groups, 2) * 5 ** (is_far + self.is_lengthwise)
        if self.words < fewest or not self._may_skip_padding or any(axis.period > 1 for axis in self.axes):
            return False
        reaches = [{axis.reaching([offset]) for offset in axis.offsets} for axis in self.axes]
        has_centre = all(range(axis.cycles) in each for axis, each in zip(self.axes, reaches, strict=True))
        more_chunks = prod(map(len, reaches)) + 1 - ceil_div(self.taps * self.words * self.width, CHUNK)
        lanes = self.work.isa.lanes
        resumed = 2 * self.outputs * lanes if self.is_lengthwise else round_up(self.outputs, lanes)
        # Resuming one sum takes about as long as staging one word.
        staged = self.words * prod(min(axis.stride, axis.axis.kernel) for axis in self.axes)
        return has_centre and max(more_chunks, 1) * resumed <= staged

    def tile_panels(self, channels: int) -> int:
        """Several groups only if they are whole."""
        if self.groups > 1 and self.outputs <= channels:
            return self.per_group * even_piece(self.groups, channels // max(self.outputs, self.inputs))
        wanted = even_piece(self.per_group, channels // self.width)
        return wanted if self.groups == 1 else max(n for n in range(1, wanted + 1) if self.per_group % n == 0)

    def pitch(self, tile_panels: int) -> int:
        if self.dot == "depthwise":
            return round_up(min(tile_panels * self.width, self.outputs), self.work.isa.lanes)
        return self.words * ceil_div(tile_panels, self.per_group)

    @property
    def _vnni_dot(self) -> int:
        fills_quads = has_signed_weights(self.work.problem) and self.group_size != 2
        return constant("quads" if fills_quads else "pairs") if has("vnni") and self.work.isa.lanes == 16 else 0

    def _prefetches(self, source: dict[str, int] | None, tile_panels: int, sliding: bool) -> bool:
        """Whether fetching the next part of the source repays its instructions."""
        if not source:
            return False
        if self.dot == "depthwise":
            return self.reads_in_place(source) and self._depthwise_prefetches(tile_panels, sliding)
        # The micro-kernel does so in place of its weights, which must stay near. It only follows the order of memory.
        is_in_order = source["block"] == source["channels"] and self.dot != "nibbles" and not self.unfolded.kernel
        is_in_order &= all(each.period == 1 and each.stride <= each.axis.kernel for each in self.axes)
        descs = self.work.descs
        return is_in_order and descs[self.work.source].nbytes > _FAR and descs[self.weights].nbytes <= _NEAR

    def _depthwise_prefetches(self, tile_panels: int, sliding: bool) -> bool:
        source, target, width = self.work.descs[self.work.source], self.work.descs[self.work.target], self.axes[3]
        is_large = source.nbytes > _FAR // 2
        if sliding:
            return is_large and tile_panels == self.panels
        is_cheap = is_large and self.group_size > 1  # beside so many products
        return (is_cheap or outgrows_cache(source, target)) and width.stride <= 2 * width.axis.kernel

    def _chunk(self, in_place: bool) -> int:
        """AVX-512's whole panels come from the second-level cache for less than it costs to resume their sums."""
        is_wide = self.work.descs[self.weights].dtype == FLOAT_DOTS.get(self.dot) and self.width == 64
        is_unstaged = not (self.is_lengthwise or self.plain_steps) and (in_place or self.taps == 1)
        return _LONG_CHUNK if is_wide and is_unstaged else CHUNK

    def fields(self, cycles: Sequence[int], tile_panels: int, source: dict[str, int] | None) -> dict[str, Any]:
        """`source` is None where another stage produces it."""
        work, dot, kernel, in_place = self.work, self.dot, self.work.kernel, self.reads_in_place(source)
        pitch = source["block"] // PER_WORD[dot] if source and in_place else self.pitch(tile_panels)
        patch = Patch(self.axes, cycles, pitch, in_place)
        width = self.outputs if self.is_lengthwise else self.width
        most = _MOST_NIBBLE_WORDS if dot == "nibbles" else self._chunk(in_place) // width
        sliding = self._slides_on_planes if self.by_planes(source) or self.in_words(source) else self.slides
        if dot == "depthwise":
            phases = [] if sliding else phases_by_axis(kernel, patch)
            work.descs[self.weights] = work.descs[self.weights].replace(dtype=DataType.f32)
        else:
            phases = phases_of(kernel, patch, dot, self.words, most, self._may_skip_padding)
        weights, reads_f32 = work.descs[self.weights], in_place and work.descs[work.source].dtype is DataType.f32
        in_batches = in_place and self.is_light and tile_panels == self.panels
        integers = {} if self._on_floats else _integer_fields(work.problem, dot)
        return {
            "patch": patch.struct(
                kernel,
                image=source or {},
                dot=constant(dot),
                inputs=self.inputs,
                words=self.words,
                copies=self.copies,
                unfolded=self.unfolded,
                **integers,
            ),
            "groups": self.groups,
            "outputs": self.outputs,
            "tile_panels": tile_panels,
            "width": width,
            "plain_steps": self.plain_steps,
            "weights_in_place": self.reads_weights_in_place,
            "lengthwise": self.is_lengthwise,
            "streams": self.streams,
            "panel_words": self.words * self.group_size * self.taps,
            "chunk_words": most,
            "sliding": sliding,
            "group_size": self.group_size,
            "by_planes": self.by_planes(source),
            "by_pixels": sliding and reads_f32 and not self.by_planes(source) and self._has_tiny_planes,
            "in_words": self.in_words(source),
            "prefetch": in_batches or self._prefetches(source, tile_panels, sliding),
            "in_batches": in_batches,
            "flip": sliding and work.widen and self.weights == "weights",
            "phase_count": len(phases),
            "phases": kernel.table("struct phase", phases),
            "weights_type": type_code(weights.dtype),
            "integers": not self._on_floats,
            "vnni": self._vnni_dot,
            "weights_zero_point": 0 if self._on_floats else work.problem._quants.weights.zero_point,
            "bit_block": weights.format._blocks[0][1] if dot == "nibbles" else 0,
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
