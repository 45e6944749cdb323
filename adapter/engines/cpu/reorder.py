"""Reorder: the kernel that runs nests of loops, whether it streams, and the sums that follow int8 weights."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from adapter.core.arrays import host_array, raw_bytes
from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.core.reorder import Reorder
from adapter.core.tensor import Tensor
from adapter.engines.cpu.library import Isa, Kernel, Run, implements, in_turn, type_code, unless_narrower
from adapter.engines.cpu.reorder_nests import nest_choices
from adapter.engines.cpu.reorder_side import Side
from adapter.engines.cpu.reorder_tiles import TILE, Move, Tile
from adapter.engines.cpu.tiling import cache_bytes, stream_choices
from adapter.layout import DataType, MemoryDesc
from adapter.layout.loops import Loop, Nest, padding_loops, plan_loops

_SHARED = 1 << 17  # bytes, which take long enough to share among threads, and to time
_SAME_BITS = {DataType.f32: DataType.s32, DataType.bf16: DataType.s16, DataType.f16: DataType.s16}


def _fitting(nests: list[Nest]) -> list[Nest]:
    """Padding goes out with its run only where both fit in a tile."""
    fitting = []
    for nest in nests:
        first, *rest = nest.loops
        if nest.padding and first.extent + nest.padding > TILE // 16:
            loops = (Loop(each.extent, 0, each.dst) for each in (Loop(nest.padding, 0, 1), *rest))
            fitting.append(Nest(tuple(loops), dst=nest.dst + first.extent, zeros=True))
            nest = nest._replace(padding=0)
        fitting.append(nest)
    return fitting


def _weight_sums(desc: MemoryDesc, isa: Isa) -> Run:
    sizes = {axis: desc.padded_shape[axis] for axis in desc._sums_axes}
    steps = {axis: prod(size for other, size in sizes.items() if other > axis) for axis in sizes}
    loops = [Loop(dim.extent, dim.stride, dim.weight * steps.get(dim.axis, 0)) for dim in reversed(desc._dims)]
    inner = Side("run", [loops.pop(0)])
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


def _in_words(nest: Nest, ways: int) -> Nest | None:
    """The same moves, of words of so many elements, if it moves nothing but whole ones."""
    first, *rest = nest.loops
    counts = [first.extent, nest.padding, nest.src, nest.dst, *(step for loop in rest for step in (loop.src, loop.dst))]
    if first.dst != 1 or first.src != (not nest.zeros) or any(count % ways for count in counts):
        return None
    loops = [Loop(loop.extent, loop.src // ways, loop.dst // ways) for loop in rest]
    if first.extent > ways or nest.padding or not loops:
        loops.insert(0, first._replace(extent=first.extent // ways))
    return Nest(tuple(loops), nest.src // ways, nest.dst // ways, 0, nest.padding // ways, nest.zeros)


def _as_transposed_words(nests: list[Nest], dtype: DataType) -> list[Nest] | None:
    """Runs of four bytes are slow to copy one by one, and quick to transpose."""
    ways = 32 // dtype.bits
    if ways not in (2, 4) or not nests or nests[0].loops[0].extent != ways:
        return None
    words = [each for nest in nests if (each := _in_words(nest, ways))]
    return words if len(words) == len(nests) and any(loop.src == 1 for loop in words[0].loops) else None


def _cuts_most_lines(nest: Nest, dst: DataType) -> bool:
    """Whether it writes short rows with gaps between, whose ends share their lines with what lies there."""
    first, *free = nest.loops
    row = Side("columns", [first._replace(extent=first.extent + nest.padding)])
    row.grow(free, TILE, "dst")
    return first.dst == 1 and row.size * dst.bits < 8192 and any(loop.dst * dst.bits % 512 for loop in free)


def _is_in_order(tile: Tile) -> bool:
    """Whether it follows few enough streams to be bound by writing them."""
    return min(tile.rows.size, tile.columns.size) <= 16 or tile.run.size > 1


def _are_quads_doubtful(cuts: list[Tile]) -> bool:
    """Whole squares always win on tiny matrices, short of AVX-512's shuffles. Elsewhere only the clock can tell."""
    for cut in cuts:
        (src, dst, *_), rows = cut.move, cut.rows.size
        most = 256 if src is dst and dst.bits < 32 else 128  # those would stop in lanes
        is_sure = cut.fills_eights and rows <= 64
        if cut.in_quads and not is_sure and (rows < 4 or cut.columns.size * rows > most or cut.move.lanes == 16):
            return True
    return False


def _tiles(nests: list[Nest], move: Move) -> list[Tile]:
    leaders = [Tile(nest, move) for nest in nests[:1]]  # the whole blocks come first
    return leaders + [Tile(nest, move, leaders[0]) for nest in nests[1:]]


def copier(isa: Isa, nests: list[Nest], src: DataType, dst: MemoryDesc, quantized: bool = False) -> Kernel:
    """The kernel that runs these nests."""
    return _copier(isa, nests, src, dst, quantized)[0]


def _copier(isa: Isa, nests: list[Nest], src: DataType, dst: MemoryDesc, quantized: bool) -> tuple[Kernel, bool]:
    """And whether narrower vectors would be faster."""
    source, target = (same_bits(src),) * 2 if src is dst.dtype else (src, dst.dtype)
    sizes = [prod(loop.extent for loop in nest.loops) for nest in nests]
    kernel = Kernel("reorder", isa, sum(sizes))
    moved = dst.nbytes + dst.size * src.bits // 8
    streams, fitting = stream_choices(moved), _fitting(nests)
    if any(streams) and nests and _cuts_most_lines(nests[sizes.index(max(sizes))], dst.dtype):
        streams = [False]
    is_copy = source is target and not quantized and not any(streams)  # streamed words would have to be aligned
    if is_copy and (words := _as_transposed_words(fitting, source)):
        fitting, source, target = words, DataType.s32, DataType.s32
    both_orders = not any(streams) and moved >= _SHARED
    moves = [Move(source, target, quantized, stream, isa.lanes, not any(streams)) for stream in streams]
    ways, rivals = [_tiles(fitting, move) for move in moves], []
    if _are_quads_doubtful(ways[0]):
        rivals = nest_choices(kernel, moves[0], ways[0], False) if both_orders else []
        ways = [_tiles(fitting, moves[0]._replace(tries_quads=False))]
    if both_orders:
        others = _tiles(fitting, runner_up := ways[0][0].move._replace(is_runner_up=True)) if fitting else []
        rivals += [] if all(map(Tile.is_like, ways[0], others)) else nest_choices(kernel, runner_up, others, False)
    choices = [
        each for move, cuts in zip(moves, ways, strict=True) for each in nest_choices(kernel, move, cuts, both_orders)
    ]
    if both_orders and target.bits == 32 and any(cut.gather == "transpose" for cut in ways[0]):
        choices += [each | {"staggers": True} for each in choices]
    choices += rivals
    if len(moves) > 1 and target.bits == 32 and len(ways[0]) == 1 and _is_in_order(ways[0][0]):
        choices.append(choices[0] | {"keeps_half": True})  # some cores are slow to write memory
    kernel.fill(
        choices,
        src_type=type_code(source),
        dst_type=type_code(target),
        quantized=quantized,
        is_cached=moved <= cache_bytes() // 2,
    )
    largest = max(ways[0], key=lambda cut: prod(loop.extent for loop in cut.nest.loops), default=None)
    return kernel, largest is not None and largest.suits_halves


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
    kernel, suits_halves = _copier(isa, plan_loops(src, dst, problem.axis), src.dtype, dst, quantized)
    move = kernel.on("src", "dst", *(("scale", "zero_point") if quantized else (None, None)))
    return unless_narrower(suits_halves, Plan({}, in_turn([move, _weight_sums(dst, isa)]) if dst._sums_axes else move))
