"""Cuts a nest of loops into tiles that are long in both the source and the destination."""

from __future__ import annotations

from math import gcd, prod
from typing import NamedTuple

from adapter.engines.cpu.library import constant
from adapter.engines.cpu.reorder_shuffles import Shuffles
from adapter.engines.cpu.reorder_side import Side
from adapter.engines.cpu.tiling import shared_piece
from adapter.layout import DataType
from adapter.layout.loops import Loop, Nest

TILE = 8192  # elements; as 32-bit lanes they fill a first-level cache
_ROW = 128  # elements in a row of a transpose
_TINY_COPY, _TINY_CONVERSION = 96, 27  # elements in a matrix
_LEAST_TASK = 512  # elements, which take about as long to move as a tile takes to find
_SHUFFLED_ROW = 256  # elements, whose table shares the first-level cache


class Move(NamedTuple):
    """What all the nests of a reorder share."""

    src: DataType
    dst: DataType
    quantized: bool
    stream: bool
    lanes: int
    tries_quads: bool = False
    is_runner_up: bool = False  # where either of two cuts may be the faster, it takes the less likely


def _contiguous(loops: list[Loop]) -> int:
    side = Side("rows")
    side.grow(list(loops), TILE, "src")
    return side.size


def _rows_needed(free: list[Loop], run: int, pitch: int, tile: int, src: DataType) -> int:
    """For a tile of runs to be long in the source too. One will do if the columns use up the lines that they read."""
    columns = Side("columns")
    columns.grow(list(free), tile // pitch, "dst", pitch)
    after = next((loop for loop in free if loop.src == run), None)
    needed = min(after.extent if after else 16, 16)
    is_nearest = not after and columns.loops and columns.loops[0].src == free[0].src and columns.size >= needed
    fewest = 2 if run * src.bits >= 512 else needed
    return 1 if is_nearest or any(loop.src == run and loop.extent >= fewest for loop in columns.loops) else needed


def _in_source_order(loops: list[Loop]) -> list[Loop]:
    return sorted(loops, key=lambda loop: abs(loop.src))


class Tile:
    """Each way to cut one takes loops from `free` into its sides and names its `enum gather`, or takes none."""

    def __init__(self, nest: Nest, move: Move, leader: Tile | None = None) -> None:
        """The rows follow a `leader`'s where they can, so that one thread writes the lines that both nests share."""
        self.nest, self.move = nest, move
        fills_lines = nest.zeros and nest.loops[0].extent * move.dst.bits >= 1024
        pieces = leader._pieces if leader and not fills_lines else {}
        self.first, self.free = nest.loops[0], _in_source_order(list(nest.loops[1:]))
        self.run, self.columns, self.rows = Side("run"), Side("columns"), Side("rows", pieces=pieces)
        self.repeats = Side("repeats", pieces=pieces)
        only_moves = not (move.quantized or move.stream or nest.padding or nest.zeros) and self.first.dst == 1
        in_registers = only_moves and (
            self._cut_words()
            or self._cut_split_words()
            or self._cut_windows()
            or self._cut_slabs()
            or self._cut_unpacked_windows()
        )
        self.packs_windows = not in_registers and self._cut_packed_windows()
        if self.packs_windows:
            self.gather = "runs"
        else:
            self.gather = in_registers or self._cut_singles() or self._cut_transpose() or self._cut_runs()
        self.in_quads = move.tries_quads and only_moves and self._may_suit_quads
        self.shuffles = None if self.in_quads else self._recut_for_shuffles()

    def is_like(self, other: Tile) -> bool:
        return (self.gather, self.run, self.columns, self.rows) == (other.gather, other.run, other.columns, other.rows)

    @property
    def _pieces(self) -> dict[int, int]:
        """How much of its outermost loop and of each that it cuts is in a tile, by their strides in the destination."""
        cut = (side.loops[-1] for side in (self.run, self.columns, self.rows, self.repeats) if side.steps)
        return {loop.dst: 1 for loop in self.free[-1:]} | {loop.dst: loop.extent for loop in cut}

    @property
    def _starts_with_words(self) -> bool:
        """Whether its first loop fills 32 bits with narrow elements, and its second puts those side by side."""
        word, bits = self.first, self.move.dst.bits
        is_word = bits in (8, 16) and word.extent * bits == 32 and word.dst == 1
        return is_word and self.nest.loops[:2][-1].dst == word.extent

    def _cut_words(self) -> str | None:
        """A few runs of whole vectors that are interleaved, as in packed weights. Narrow ones make 32-bit words."""
        src, dst, word, run = self.move.src, self.move.dst, self.first, self.nest.loops[:2][-1]
        is_narrowed = src is dst or (src is DataType.f32 and dst is not DataType.s16)
        is_wide = src is dst is DataType.s32 and word.extent == run.dst in (2, 4) and run.extent <= 64
        has_loop = is_wide or (is_narrowed and self._starts_with_words)
        if not has_loop or run.src != 1 or run.extent % self.move.lanes or run.extent > TILE // 4:
            return None
        self.free.remove(run)
        self.columns.take(word, word.extent)
        self.run.take(run, run.extent)
        self.rows.grow(self.free, 2 * TILE // (word.extent * run.extent))
        return "words"

    def _cut_split_words(self) -> str | None:
        """The reverse, within one narrow type. Runs too long for a block are the few channels of an image."""
        first, ways = self.first, 32 // self.move.dst.bits
        word, unit = next((loop for loop in self.free if (loop.extent, loop.src) == (ways, 1)), None), 4 * ways
        is_narrow = self.move.src is self.move.dst and ways in (2, 4)
        if not (word and is_narrow) or first.src != ways or first.extent % unit or first.extent > 64:
            return None
        self.free.remove(word)
        self.run.take(word, ways)
        self.columns.take(Loop(first.extent // unit, unit * ways, unit), first.extent)
        self.columns.grow(self.free, 32, "dst", unit)
        self.rows.grow(self.free, TILE // (16 * self.columns.size))
        return "split_words"

    def _cut_windows(self) -> str | None:
        """Adjacent windows of 32-bit weights that go to a vector for each tap: 3x3, or 2 to 4 taps either way."""
        first, lanes = self.first, self.move.lanes
        other = next((loop for loop in self.free if loop.src == 1), None)
        if not (other and self.move.src is self.move.dst is DataType.s32):
            return None
        joins = other.dst == first.extent <= 4
        taps, windows = (first, other) if joins else (other, first)
        is_few = (
            2 <= taps.extent <= 4 and windows.extent <= 64 and not self.move.is_runner_up
        )  # more are the pixels of an image
        if windows.extent % lanes or not (is_few or taps.extent == 9) or not (joins or first.src == taps.extent):
            return None
        self.free.remove(other)
        vectors = Loop(windows.extent // lanes, windows.src * lanes, windows.dst * lanes)
        self.free = _in_source_order([vectors, *self.free])
        self.run.take(taps, taps.extent)
        if joins or taps.dst >= 1024:  # or a line would leave the cache before the rest of it came
            self.rows.grow(self.free, 128 // lanes, "dst", vectors.dst)
        self.rows.grow(self.free, TILE // (taps.extent * lanes))
        return "joined_windows" if joins else "windows"

    @property
    def _pads_few_apart(self) -> bool:
        """Whether a few 32-bit elements make each block, and a transpose would not write those in their order."""
        first, pitch = self.first, self.first.extent + self.nest.padding
        is_copy = self.move.src is self.move.dst is DataType.s32 and not (self.move.quantized or self.move.stream)
        is_in_order = any(loop[1:3] == (1, pitch) and loop.extent >= 32 for loop in self.free)
        return is_copy and 2 <= first.extent <= 4 and pitch in (8, 16) and not (is_in_order or self.move.is_runner_up)

    def _loop_to_repeat(self, elements: int) -> Loop:
        """The nearest free one that makes a small matrix worth a task, or else the longest."""
        loop = max(self.free, key=lambda loop: min(loop.extent * elements, _LEAST_TASK))
        self.free.remove(loop)
        return loop

    def _cut_slabs(self) -> str | None:
        """Planes of 32-bit elements, to or from blocks of 8 or 16."""
        first, other = self.first, next((loop for loop in self.free if loop.src == 1), None)
        if not (other and self.move.src is self.move.dst is DataType.s32):
            return None
        for gather, channels, pixels, step, across, along in (
            ("to_blocks", first, other, other.dst, self.columns, self.rows),
            ("from_blocks", other, first, first.src, self.rows, self.columns),
        ):
            are_adjacent = 1 < pixels.extent == max(channels.src, channels.dst)
            has_vectors = step >= self.move.lanes and (are_adjacent or pixels.extent >= self.move.lanes)
            if channels.extent == step in (8, 16) and has_vectors:
                self.free.remove(other)
                across.take(channels, step)
                along.take(pixels, TILE // step)
                size = step * along.size
                onward = next((loop for loop in self.free if loop.dst == pixels.extent < 16), None)
                if onward and gather == "from_blocks" and not are_adjacent:  # or it would write parts of lines
                    self.free.remove(onward)
                    self.run.take(onward, TILE // 8 // size)
                    if self.free:
                        self.repeats.take(
                            self._loop_to_repeat(size * self.run.size), TILE // 2 // (size * self.run.size)
                        )
                elif self.free and not along.steps:
                    self.run.take(self._loop_to_repeat(size), TILE // size)
                    size *= self.run.size
                    if self.free and not self.run.steps and size <= TILE // 8:
                        self.repeats.take(self._loop_to_repeat(size), TILE // 2 // size)
                return gather
        return None

    def _cut_packed_windows(self) -> bool:
        """A few adjacent windows whose taps are interleaved into 32-bit words, for each of 8 or more outputs."""
        (src, dst, *_), word, outputs = self.move, self.first, self.nest.loops[:2][-1]
        taps = next((loop for loop in self.free if (loop.extent, loop.src) == (word.src, 1)), None)
        is_word = self._starts_with_words and not self.nest.padding
        has_loop = src is dst or (src.is_float and dst.bits == 8) or (src is DataType.f32 and dst.is_float)
        most = constant("most_window_rows") * 2 // 3  # a side may take half as many again
        if not (is_word and has_loop and taps) or taps is outputs or taps.extent > most:
            return False
        is_whole = not any(loop.dst % word.extent for loop in self.free)
        if not is_whole or outputs.extent % 8 or word.scale or taps.scale:
            return False
        rest = [loop for loop in self.free if loop is not taps and loop is not outputs]
        inputs = [loop for loop in rest if not loop.scale]
        self.run.take(word, word.extent)
        self.rows.take(taps, taps.extent)
        self.rows.grow(inputs, most, "src", word.extent)
        self.free = _in_source_order([loop for loop in rest if loop.scale] + inputs)
        self.columns.take(outputs, 32)
        self.columns.grow(self.free, 16, "dst", word.extent)
        return True

    def _cut_unpacked_windows(self) -> str | None:
        """The reverse, within one type: the source has a word for each of 8 or more outputs."""
        ways, loops = 32 // self.move.dst.bits, self.nest.loops
        if self.move.src is not self.move.dst or ways not in (2, 4):
            return None
        word = next((loop for loop in loops if (loop.extent, loop.src) == (ways, 1)), None)
        outputs = next((loop for loop in self.free if loop.src == ways and loop.extent in range(8, 129, 8)), None)
        if not (word and outputs) or outputs.dst % ways or any(loop.src % ways for loop in loops if loop is not word):
            return None
        columns, free = Side("columns"), [loop for loop in loops if loop is not outputs]
        columns.grow(free, 2 * TILE // outputs.extent, "dst")
        if word not in columns.loops or columns.size < 8 * ways or any(loop.src < 0 for loop in columns.loops):
            return None
        self.columns, self.free = columns, _in_source_order(free)
        self.rows.take(outputs, outputs.extent)
        return "from_words"

    def _cut_singles(self) -> str | None:
        """Many tiny matrices, each transposed by itself, are faster as one list of elements than as a call for each."""
        (src, dst, quantized, _, lanes, *_), first, loops = self.move, self.first, self.nest.loops
        if len(loops) < 3 or self.nest.padding or DataType.bin in (src, dst):
            return None
        sides, is_copy = (first.extent, loops[1].extent), src is dst and not quantized
        is_crosswise = first.dst == loops[1].src == 1 != first.src and loops[1].dst == sides[0]
        is_tiny = _contiguous(self.free) == sides[1] and prod(sides) <= (_TINY_COPY if is_copy else _TINY_CONVERSION)
        has_few_long_lines = min(sides) <= 4 and max(sides) * src.bits >= 32 * max(lanes, 8)  # which are shuffled
        is_eights = sides == (8, 8) and self.move.tries_quads and lanes >= 8 and is_copy
        if not (is_crosswise and is_tiny) or (is_copy and has_few_long_lines) or is_eights:
            return None
        self.run.take(Loop(1, 1, 1), 1)
        self.columns.take(first, TILE)
        self.columns.grow(self.free, TILE // 8, "dst")
        self.rows.grow(self.free, TILE // self.columns.size)
        return "copy" if is_copy else "runs"

    @property
    def _rows_crowd(self) -> bool:
        """Whether short rows would push each other's lines out of the cache, before the rows that finish those came."""
        inner, bits = self.free[0], self.move.dst.bits
        in_a_set = inner.extent * gcd(inner.dst * bits // 8, 4096) // 4096
        return self.first.extent * bits < 512 and in_a_set >= (8 if self.move.is_runner_up else 32)

    def _cut_transpose(self) -> str | None:
        (src, dst, quantized, stream, *_), padding = self.move, self.nest.padding
        columns, rows, along_source = self.columns, self.rows, _contiguous(self.free)
        if (
            self.first.dst != 1
            or self.first.src == 1
            or along_source == 1
            or src is DataType.bin
            or self._pads_few_apart
        ):
            return None
        # The ends of a streamed row share their lines with other tiles, and are slow, so such rows are longer.
        is_ragged = stream and any(loop.dst > 64 and loop.dst * dst.bits % 512 for loop in self.free)
        # A window's taps may lie pages apart, as in hwio. Each should then be a long burst.
        is_scattered = any(loop.src == 1 and loop.extent < along_source and loop.dst >= TILE for loop in self.free)
        is_long = is_ragged or (is_scattered and dst.bits == 32 and not stream)
        tile = TILE * (2 if is_long else 1)
        most = max(_ROW * (4 if is_long else 1) * 32 // max(dst.bits, 16), TILE // along_source)
        if len(self.nest.loops) == 2 and self.first.extent * along_source <= 8 * TILE:  # a few tasks in all
            most = shared_piece(self.first.extent, most, 16)
        columns.take(self.first, TILE if padding else most)
        if not padding:
            is_word = self.first.extent <= 4 and not any(loop[1:3] == (1, columns.size) for loop in self.free)
            of_rows = min(along_source, 8 if is_word or self._rows_crowd else _ROW)
            beyond = [loop for loop in self.free if not 0 < loop.src < of_rows]
            for_rows = [loop for loop in self.free if loop not in beyond]
            columns.grow(beyond, most, "dst")
            self.free = _in_source_order(for_rows + beyond)
        row = columns.size + padding
        is_narrowed = (src is dst and not quantized) or (src is DataType.f32 and self._has_one_scale and dst.bits > 1)
        if is_narrowed and not padding:  # in narrowing.c, with no stop in lanes
            tile *= 32 // dst.bits
        rows.grow(self.free, max(tile // max(row, 4), 16), "src")
        if self.free and not (rows.steps or columns.steps) and row * rows.size <= TILE // 4:
            self.repeats.follow(self._loop_to_repeat(row * rows.size), TILE // (row * rows.size))
        if 2 <= row <= 4 and not padding and not columns.steps:
            return "interleave"
        is_few = rows.size <= 4 and not padding and not rows.steps and columns.step("src") == rows.size
        return "deinterleave" if is_few else "transpose"

    @property
    def _is_in_lines(self) -> bool:
        """Whether lines.c takes it, with no stop in lanes."""
        first = self.first
        has_loop = first.src == first.dst == 1 and (first.extent in (8, 16) or first.extent >= 16 * TILE)
        return (
            has_loop
            and not self.nest.padding
            and self._has_one_scale
            and {self.move.src, self.move.dst} <= {"f32", "bf16", "s8", "u8"}
        )

    @property
    def _has_one_scale(self) -> bool:
        return not any(loop.scale for loop in self.nest.loops)

    def _take_row_pair(self) -> bool:
        """The two runs in each line of the source, if they go to different rows of the destination, and long ones."""
        after = next((loop for loop in self.free if loop.src == self.first.extent != loop.dst), None)
        row = next((loop.extent for loop in self.free if loop.dst == self.first.extent), 1)
        if not after or after.extent % 2 or after.extent > 8 * row or row < 16:
            return False
        self.free.remove(after)
        self.rows.take(after._replace(extent=2), 2)
        if after.extent > 2:
            self.free = _in_source_order([*self.free, Loop(after.extent // 2, 2 * after.src, 2 * after.dst)])
        return True

    def _columns_in_a_set(self, pitch: int) -> int:
        """Few, if they are many blocks whose runs lie so far apart that they crowd the first-level cache's sets."""
        across = (loop for loop in self.free if loop.dst == pitch and loop.extent > 32)
        apart = next((loop.src * self.move.src.bits // 8 for loop in across), 0)
        if pitch not in (8, 16):  # a run that ends within a line needs it to stay until the next row
            is_cut = 16 <= pitch * self.move.src.bits // 8 < 64 and not self.move.stream
            return 8 if is_cut and apart and apart % 4096 == 0 else 4 * TILE
        cuts_lines = self.move.stream and pitch * min(self.move.src.bits, self.move.dst.bits) < 512
        return 4 * TILE if apart % 1024 or not apart or cuts_lines else (256 if apart % 2048 else 128) // pitch

    def _cut_runs(self) -> str:
        (src, dst, quantized, stream, lanes, *_), nest, first, run = self.move, self.nest, self.first, self.run
        is_copy = src is dst is not DataType.bin and first.src == first.dst == 1 and not quantized and not nest.padding
        gather = "zeros" if nest.zeros else "copy" if is_copy else "runs"
        tile = TILE * 32 // src.bits if gather == "copy" or (self._is_in_lines and not stream) else TILE
        # Runs of less than a vector come back to each line of the source, which should stay in the first-level cache.
        fills_vectors = is_copy and first.extent * src.bits >= 32 * min(lanes, 8)
        has_many_tiles = fills_vectors and prod(loop.extent for loop in nest.loops) >= 32 * tile
        if (stream or has_many_tiles) and first.extent <= 16 and not quantized:
            tile *= 4  # the ends of a streamed row are slow, and the processor only fetches ahead in a long one
        run.take(first, tile)
        pitch = run.size + nest.padding
        if is_copy and first.extent * src.bits == 256 <= 32 * lanes and self._take_row_pair():
            self.columns.grow(self.free, min(tile // 2 // pitch, self._columns_in_a_set(pitch)), "dst", pitch)
        elif first.dst == 1 and not run.steps:
            most = tile // _rows_needed(self.free, run.size, pitch, tile, src) // pitch
            uncrowded = self._columns_in_a_set(pitch)
            most = min(max(most, 16 if pitch * 16 <= tile else 1), uncrowded)
            if most == uncrowded < TILE and pitch not in (8, 16):
                tile = 64 * most * pitch  # its short rows share lines with the next tile's, which must come soon
            self.columns.grow(self.free, most, "dst", pitch)
        if not run.steps:
            row = self.columns.size * pitch
            needs_even_rows = row <= 12 and (nest.zeros or src.bits < dst.bits == 32)  # or each is a call
            fewest = 24 if needs_even_rows else 64
            if self.free and row < self.free[0].dst <= 128 and self.free[0].extent >= fewest and not stream:
                self.rows.follow(self.free.pop(0), tile // row)  # evenly spaced, short rows can go a column at a time
                if self.free and self.rows.size < 64 and not self.rows.steps:
                    self.repeats.follow(self.free.pop(0), tile // (row * self.rows.size))
            else:
                self.rows.grow(self.free, tile // row)
        return gather

    @property
    def fills_eights(self) -> bool:
        """Whether each eight rows of its transpose are a block of 8x8 in the destination, in any tile."""
        if self.gather != "transpose" or self.columns.size != 8 or self.columns.steps or self.move.lanes < 8:
            return False
        first, last = self.rows.loops[0], sum(step["last"] for step in self.rows.steps)
        return first.dst == 8 and first.extent % 8 == last % 8 == 0

    @property
    def _may_suit_quads(self) -> bool:
        """Whether it is a transpose that would leave vectors part empty, of types that reorder_quads.c has."""
        (src, dst, *_), columns, rows = self.move, self.columns.size, self.rows.size
        converts = DataType.f32 in (src, dst) and {src, dst} <= {"f32", "bf16", "f16", "s8", "u8"}
        has_loop = (converts or src is dst is not DataType.bin) and columns >= 4
        is_awkward = rows < 8 or (columns <= 12 and columns != 8) or columns * rows <= 256 or self.fills_eights
        return self.gather in ("transpose", "interleave", "deinterleave") and has_loop and is_awkward

    @property
    def _most_shuffles(self) -> float:
        """How many windows for each vector would be as fast as the present cut."""
        (src, dst, quantized, stream, lanes, *_), run, padding = self.move, self.run.size, self.nest.padding
        if DataType.bin in (src, dst) or self.first.dst != 1 or self.packs_windows or lanes < 8:
            return 0
        if self.gather == "runs" and run < 8 and run + padding < lanes:
            row = self.columns.size * (run + padding)
            is_short = row < 32 if padding else run < min(row, 4) and lanes == 16
            return lanes if self.first.src != 1 else lanes // 2 if stream or is_short else 0
        if self.gather == "copy":
            return lanes // 4 if run == 1 and src.bits == 32 else 0
        sides = self.columns.size + padding, self.rows.size
        if self.gather == "transpose":
            start = 80 if min(sides) >= 8 and max(sides) >= lanes else 160  # a thinner matrix goes through masks
        elif self.gather in ("interleave", "deinterleave"):
            first_rows = self.rows.offsets("dst")[:16]
            if self.gather == "interleave" and first_rows != [i * sides[0] for i in range(len(first_rows))]:
                return 6  # each few rows that adjoin would be a call
            is_staged = (src is not dst or quantized) and dst is not DataType.f32
            start = 128 if is_staged or max(sides) < lanes or prod(sides) <= 32 else 0
        else:
            return 0
        is_masked = self.gather == "transpose" and self.rows.size <= 4 and not self.columns.step("src")
        # Four windows take as long as starting and storing a vector.
        return max(start * lanes / prod(sides) - 4, 4 * is_masked)

    def _recut_for_shuffles(self) -> Shuffles | None:
        """Small matrices and short runs take longer to start than to move, so many go in one row, by a table."""
        first, most, pitch = self.first, self._most_shuffles, self.first.extent + self.nest.padding
        runs_backwards = any(loop.src < 0 for loop in self.nest.loops)  # windows stop only at the source's end
        if most < 1 or pitch > _SHUFFLED_ROW or runs_backwards:
            return None
        free, columns = _in_source_order(list(self.nest.loops[1:])), Side("columns")
        columns.grow(free, _SHUFFLED_ROW // pitch, "dst", pitch)
        columns.give_back_steps(free)
        shuffles = Shuffles(self.nest, columns, self.move.lanes)
        if shuffles.steps > most:
            return None
        self.gather, self.free, self.columns = "runs", free, columns
        self.run, self.rows, self.repeats = Side("run", [first]), Side("rows", pieces=self.rows.pieces), Side("repeats")
        self.rows.grow(free, TILE // (columns.size * pitch))
        return shuffles

    @property
    def suits_halves(self) -> bool:
        """Whether vectors of 8 lanes would keep it in registers, or fill them, while these of 16 cannot."""
        (src, dst, quantized, stream, lanes, *_), row = self.move, self.columns.size * self.move.dst.bits // 8
        if lanes < 16 or self.nest.zeros or self.gather not in ("transpose", "runs"):
            return False
        if self.nest.padding:
            is_image = self.gather == "transpose" and self.columns.size <= 4 <= self.nest.padding
            return is_image and dst.bits == 32 and not stream
        if (self.run.size, src.bits, dst.bits) == (4, 8, 32):
            return True
        if src is dst is DataType.s32:
            if stream or all(loop.extent != 8 for loop in self.nest.loops):
                return False
            return Tile(self.nest, self.move._replace(lanes=8)).gather in ("to_blocks", "from_blocks")
        is_narrowed = dst.bits in (8, 16) and (src is DataType.f32 or (src is dst and not quantized))
        is_short = 32 < row < 64 or (row == 32 and dst.bits == 8 and self.rows.step("dst") != self.columns.size)
        return self.gather == "transpose" and is_narrowed and (is_short or (src is dst and row == 9))
