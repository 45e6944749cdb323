"""Reorder: cut each nest of loops into tiles that are long in both the source and the destination."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from adapter.core.arrays import host_array, raw_bytes
from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.core.reorder import Reorder
from adapter.core.tensor import Tensor
from adapter.engines.cpu.library import Isa, Kernel, Run, constant, implements, in_turn, type_code
from adapter.engines.cpu.tiling import cache_bytes, ceil_div, even_piece
from adapter.layout import DataType, MemoryDesc
from adapter.layout.loops import Loop, Nest, padding_loops, plan_loops

_TILE = 8192  # elements; as 32-bit lanes they fill a first-level cache
_ROW = 128  # elements in a row of a transpose
_SAME_BITS = {DataType.f32: DataType.s32, DataType.bf16: DataType.s16, DataType.f16: DataType.s16}


@dataclass
class _Side:
    """The loops inside one side of a tile, innermost first."""

    name: str
    loops: list[Loop] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list)  # the loop from tile to tile, if the last one is cut

    @property
    def size(self) -> int:
        return prod(loop.extent for loop in self.loops)

    def take(self, loop: Loop, most: int) -> None:
        room = max(most // self.size, 1)
        piece = loop.extent if loop.extent <= room * 1.5 else even_piece(loop.extent, room, 16 if room >= 32 else 1)
        if piece < loop.extent:
            step = (ceil_div(loop.extent, piece), *(stride * piece for stride in loop[1:]))
            last = ((loop.extent - 1) % piece + 1) * self.size
            self.steps.append({"step": step, "cuts": constant(self.name), "last": last})
        self.loops.append(loop._replace(extent=piece))

    def grow(self, free: list[Loop], most: int, stride: str = "", unit: int = 1) -> None:
        """Take loops from `free`: those that keep one `stride` contiguous, or without one, any."""
        while not self.steps and self.size * 2 <= most:
            loop = next((each for each in free if not stride or getattr(each, stride) == self.size * unit), None)
            if loop is None:
                return
            free.remove(loop)
            self.take(loop, most)

    def step(self, stride: str) -> int:
        """From each offset to the next, or 0 if that varies."""
        return getattr(self.loops[0], stride) if len(self.loops) == 1 else 0

    def offsets(self, stride: str) -> list[int]:
        offsets = [0]
        for loop in self.loops:
            offsets = [i * getattr(loop, stride) + offset for i in range(loop.extent) for offset in offsets]
        return offsets


def _contiguous(loops: list[Loop]) -> int:
    side = _Side("rows")
    side.grow(list(loops), _TILE, "src")
    return side.size


def _rows_needed(free: list[Loop], run: int, pitch: int, tile: int) -> int:
    """For a tile of runs to be long in the source too. One will do if the columns go on where each run ends."""
    columns = _Side("columns")
    columns.grow(list(free), tile // pitch, "dst", pitch)
    if any(loop.src == run and loop.extent > 1 for loop in columns.loops):
        return 1
    return min(next((loop.extent for loop in free if loop.src == run), 16), 16)


def _fills_words(nest: Nest, src: DataType, dst: DataType, lanes: int) -> bool:
    """Whether a few runs of whole vectors are interleaved into 32-bit words, as in packed weights."""
    if len(nest.loops) < 2 or nest.padding or nest.zeros:
        return False
    word, run = nest.loops[:2]
    is_narrowed = src is dst or (src is DataType.f32 and dst is not DataType.s16)
    is_word = dst.bits in (8, 16) and word.dst == 1 and word.extent * dst.bits == 32 and run.dst == word.extent
    return is_narrowed and is_word and run.src == 1 and run.extent % lanes == 0 and run.extent <= _TILE // 4


def _window_taps(nest: Nest, src: DataType, dst: DataType, lanes: int) -> Loop | None:
    """The loop over a 3x3 window of weights, if the windows are adjacent and go to whole vectors, tap by tap."""
    first, *rest = nest.loops
    is_adjacent = src is dst is DataType.s32 and (first.src, first.dst) == (9, 1) and first.extent % lanes == 0
    return next((loop for loop in rest if (loop.extent, loop.src) == (9, 1) and is_adjacent and not nest.padding), None)


def _tile(
    nest: Nest, kernel: Kernel, src: DataType, dst: DataType, quantized: bool, stream: bool, lanes: int
) -> dict[str, Any]:
    first, *free = nest.loops
    run, columns, rows = _Side("run"), _Side("columns"), _Side("rows")
    free.sort(key=lambda loop: abs(loop.src))
    along_source = _contiguous(free)
    if not quantized and not stream and _fills_words(nest, src, dst, lanes):
        gather, pitch = "words", nest.loops[1].extent
        free.remove(nest.loops[1])
        columns.take(first, first.extent)
        run.take(nest.loops[1], pitch)
        row = columns.size * pitch
        rows.grow(free, 2 * _TILE // row)
    elif not quantized and not stream and (taps := _window_taps(nest, src, dst, lanes)):
        gather, pitch, row = "windows", 9, 9
        free.remove(taps)
        run.take(taps, pitch)
        free = sorted([Loop(first.extent // lanes, 9 * lanes, lanes), *free], key=lambda loop: abs(loop.src))
        rows.grow(free, _TILE // (9 * lanes))
    elif first.dst == 1 and first.src != 1 and along_source > 1 and src is not DataType.bin:
        gather, pitch = "transpose", 1
        # The ends of a streamed row share their lines with other tiles, and are slow, so such rows are longer.
        is_ragged = stream and any(loop.dst > 64 and loop.dst * dst.bits % 512 for loop in free)
        tile = _TILE * (2 if is_ragged else 1)
        most = max(_ROW * (4 if is_ragged else 1) * 32 // max(dst.bits, 16), _TILE // along_source)
        columns.take(first, _TILE if nest.padding else most)
        if not nest.padding:
            beyond = [loop for loop in free if not 0 < loop.src < min(along_source, _ROW)]  # the rows need the others
            free = [loop for loop in free if loop not in beyond]
            columns.grow(beyond, most, "dst")
            free = sorted(free + beyond, key=lambda loop: abs(loop.src))
        row = columns.size + nest.padding
        is_joined = src is dst and not quantized and not nest.padding  # in narrowing.c, with no stop in lanes
        rows.grow(free, max(tile * (32 // src.bits if is_joined else 1) // max(row, 4), 16), "src")
        if 2 <= row <= 4 and not nest.padding and not columns.steps:
            gather = "interleave"
        elif rows.size <= 4 and not nest.padding and not rows.steps and columns.loops[0].src == rows.size:
            gather = "deinterleave" if len(columns.loops) == 1 else gather
    else:
        is_copy = src is dst is not DataType.bin and first.src == first.dst == 1 and not quantized and not nest.padding
        gather = "zeros" if nest.zeros else "copy" if is_copy else "runs"
        tile = _TILE * 32 // src.bits if gather == "copy" else _TILE
        has_many_tiles = is_copy and prod(loop.extent for loop in nest.loops) >= 32 * tile
        if (stream or has_many_tiles) and first.extent <= 16 and not quantized:
            tile *= 4  # the ends of a streamed row are slow, and the processor only fetches ahead in a long one
        run.take(first, tile)
        pitch = run.size + nest.padding
        if first.dst == 1 and not run.steps:
            most = tile // _rows_needed(free, run.size, pitch, tile) // pitch
            columns.grow(free, max(most, 16 if pitch * 16 <= tile else 1), "dst", pitch)
        row = columns.size * pitch
        if not run.steps:
            rows.grow(free, tile // row)
    row_dst, row_scale = rows.offsets("dst"), rows.offsets("scale")
    whole_rows = not run.steps and not columns.steps and first.dst == 1
    dense = whole_rows and row_dst == list(range(0, row * rows.size, row))
    outer = [*run.steps, *columns.steps, *rows.steps, *({"step": loop, "cuts": constant("whole")} for loop in free)]
    outer.sort(key=lambda loop: abs(loop["step"][2 if nest.zeros else 1]))
    inner = run.loops[0] if run.loops else Loop(1, 1, 1)
    tables = {"column_src": columns.offsets("src"), "column_scale": columns.offsets("scale")}
    tables |= {"row_src": rows.offsets("src"), "row_dst": row_dst, "row_scale": row_scale}
    return {
        "gather": constant(gather),
        "dense": dense,
        "rows_on_lines": not any(offset % 16 for offset in row_dst),
        "scale_varies": bool(inner.scale or any(tables["column_scale"]) or (dense and any(row_scale))),
        "one_scale": not (inner.scale or any(tables["column_scale"]) or any(row_scale)),
        "start": (0, nest.src, nest.dst, nest.scale),
        "run": inner,
        "padding": nest.padding,
        "columns": columns.size,
        "rows": rows.size,
        "column_step": columns.step("src"),
        "row_step": rows.step("dst"),
        "depth": len(outer),
        "tiles": prod(loop["step"][0] for loop in outer),
        "loops": kernel.table("struct tile_loop", outer),
        **{name: kernel.table("int64_t", offsets) for name, offsets in tables.items()},
    }


def _fitting(nests: list[Nest]) -> list[Nest]:
    """Padding goes out with its run only where both fit in a tile."""
    fitting = []
    for nest in nests:
        first, *rest = nest.loops
        if nest.padding and first.extent + nest.padding > _TILE // 16:
            loops = (Loop(each.extent, 0, each.dst) for each in (Loop(nest.padding, 0, 1), *rest))
            fitting.append(Nest(tuple(loops), dst=nest.dst + first.extent, zeros=True))
            nest = nest._replace(padding=0)
        fitting.append(nest)
    return fitting


def _weight_sums(desc: MemoryDesc, isa: Isa) -> Run:
    sizes = {axis: desc.padded_shape[axis] for axis in desc._sums_axes}
    steps = {axis: prod(size for other, size in sizes.items() if other > axis) for axis in sizes}
    loops = [Loop(dim.extent, dim.stride, dim.weight * steps.get(dim.axis, 0)) for dim in reversed(desc._dims)]
    inner = _Side("run", [loops.pop(0)])
    while loops and inner.size * loops[0].extent <= 256:
        inner.loops.append(loops.pop(0))
    kernel = Kernel("weight_sums", isa, desc.size / 4)
    targets = kernel.table("int64_t", inner.offsets("dst"))
    table = kernel.table("struct loop", sorted(loops, key=lambda loop: loop.dst != 0))
    kernel.fill(count=prod(sizes.values()), width=inner.size, targets=targets, depth=len(loops), loops=table)

    def run(tensors: Mapping[str, Tensor]) -> None:
        dst = tensors["dst"]
        host_array(raw_bytes(dst))[prod(desc._stored_shape) : desc._sums_offset] = 0
        kernel([dst._pointer, dst._pointer + desc._sums_offset])

    return run


def same_bits(dtype: DataType) -> DataType:
    """The type to move elements as, so that not even a NaN changes."""
    return _SAME_BITS.get(dtype, dtype)


def _cuts_most_lines(nest: Nest, dst: DataType) -> bool:
    """Whether it writes short rows with gaps between, whose ends share their lines with what lies there."""
    first, *free = nest.loops
    row = _Side("columns", [first._replace(extent=first.extent + nest.padding)])
    row.grow(free, _TILE, "dst")
    return first.dst == 1 and row.size * dst.bits < 8192 and any(loop.dst * dst.bits % 512 for loop in free)


def copier(isa: Isa, nests: list[Nest], src: DataType, dst: MemoryDesc, quantized: bool = False) -> Kernel:
    """The kernel that runs these nests."""
    source, target = (same_bits(src),) * 2 if src is dst.dtype else (src, dst.dtype)
    sizes = [prod(loop.extent for loop in nest.loops) for nest in nests]
    kernel = Kernel("reorder", isa, sum(sizes))
    moved = dst.nbytes + dst.size * src.bits // 8
    stream = moved > cache_bytes() and not (nests and _cuts_most_lines(nests[sizes.index(max(sizes))], dst.dtype))
    tiles = [_tile(nest, kernel, source, target, quantized, stream, isa.lanes) for nest in _fitting(nests)]
    lays_out_scales = quantized and any(tile["scale_varies"] for tile in tiles)  # which another nest would overwrite
    return kernel.fill(
        src_type=type_code(source),
        dst_type=type_code(target),
        quantized=quantized,
        stream=stream,
        is_cached=moved <= cache_bytes() // 2,
        count=len(tiles),
        together=1 if lays_out_scales else len(tiles),
        nests=kernel.table("struct reorder_nest", tiles),
    )


def zero_padding(isa: Isa, desc: MemoryDesc, name: str) -> list[Run]:
    """The step, if one is needed, for a kernel that leaves a tensor's padding as it finds it."""
    nests = padding_loops(desc, desc.shape)
    return [copier(isa, nests, desc.dtype, desc).on(name, name, None, None)] if nests else []


@implements(Reorder, "tiled", 50)
def tiled(problem: Reorder, direction: Direction, isa: Isa) -> Plan:
    src, dst, quantized = problem.src, problem.dst, problem.quantized
    if src._packing and src._memory == dst._memory:
        src = dst = MemoryDesc((src.nbytes,), DataType.u8)
    require(not src._packing and not dst._packing, "an opaque format has a reorder of its own")
    kernel = copier(isa, plan_loops(src, dst, problem.axis), src.dtype, dst, quantized)
    move = kernel.on("src", "dst", *(("scale", "zero_point") if quantized else (None, None)))
    return Plan({}, in_turn([move, _weight_sums(dst, isa)]) if dst._sums_axes else move)
