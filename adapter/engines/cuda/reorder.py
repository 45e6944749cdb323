"""Reorder: one launch for each nest of loops, through tiles in shared memory where the two sides run crosswise."""

from __future__ import annotations

from math import prod

from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.core.reorder import Reorder
from adapter.engines.cuda.chain import Chain, operand, sums
from adapter.engines.cuda.launch import (
    Call,
    Launch,
    Step,
    blocks_for,
    ceil_div,
    divisor,
    implements,
    plan,
    power_of_two,
    scratch,
)
from adapter.engines.cuda.sources import constant
from adapter.layout import DataType, MemoryDesc
from adapter.layout.loops import Nest, padding_loops, plan_loops

_MOVED_AS = {32: "s32", 16: "s16", 8: "u8"}
_SMALLEST_TRANSPOSE = 256  # elements; below it, a tile's threads would mostly idle


def _tile_width(columns: int, rows: int) -> int:
    """Square, unless one side is too short for that."""
    size = constant("tile_elements")
    return min(max(power_of_two(columns), 4), max(64, size // max(power_of_two(rows), 4)))


def _launch(nest: Nest, src: DataType, dst: DataType, arguments: list[str | None]) -> Launch:
    first, *rest = nest.loops
    require(len(nest.loops) <= constant("max_loops"), f"the formats take more than {constant('max_loops')} loops")
    quantized, columns = arguments[2] is not None, first.extent + nest.padding
    variant = _MOVED_AS[src.bits] if src is dst is not DataType.bin and not quantized else "mixed"
    down = min((loop for loop in rest if loop.src), key=lambda loop: abs(loop.src), default=None)
    fields = {"values": 0 if nest.zeros else first.extent, "columns": columns, "quantized": quantized}
    if down and abs(down.src) < abs(first.src) and columns * down.extent >= _SMALLEST_TRANSPOSE:
        rest.remove(down)
        width = _tile_width(columns, down.extent)
        tiles = ceil_div(columns, width), ceil_div(down.extent, constant("tile_elements") // width)
        name, loops = "transpose", [first._replace(extent=tiles[0]), down._replace(extent=tiles[1]), *rest]
        fields |= {"rows": down.extent, "column_bits": width.bit_length() - 1}
    else:
        name, loops = "copy", [first._replace(extent=ceil_div(columns, 4)), *rest]
    count = prod(loop.extent for loop in loops)
    return Launch(
        f"reorder.{name}",
        variant,
        count if name == "transpose" else blocks_for(count),
        arguments,
        "reorder",
        **fields,
        src_type=constant(src),
        dst_type=constant(dst),
        count=count,
        src=nest.src,
        dst=nest.dst,
        scale=nest.scale,
        depth=len(loops),
        loops=[(divisor(loop.extent), *loop[1:]) for loop in loops],
    )


def copies(
    nests: list[Nest], source: str, src: DataType, target: str, dst: DataType, quantized: bool = False
) -> list[Step]:
    tables = ("scale", "zero_point") if quantized else (None, None)
    return [_launch(nest, src, dst, [source, target, *tables]) for nest in nests]


def zero_padding(name: str, desc: MemoryDesc) -> list[Step]:
    return copies(padding_loops(desc, desc.shape), name, desc.dtype, name, desc.dtype)


def _weight_sums(desc: MemoryDesc) -> list[Step]:
    """The tail of an `_s8s8` format, from a plain copy of the weights before it."""
    stored = MemoryDesc(desc.padded_shape, desc.dtype, desc.format.removesuffix("_s8s8"))
    flat = MemoryDesc(desc.padded_shape, desc.dtype)
    kept = [size if axis in desc._sums_axes else 1 for axis, size in enumerate(flat.shape)]
    target = operand("sums", MemoryDesc(kept, DataType.s32))

    def start(call: Call) -> None:
        call.zero(call["dst"] + stored.nbytes, desc.nbytes - stored.nbytes)
        call["sums"] = call["dst"] + desc._sums_offset

    return [
        start,
        scratch("flat", flat.nbytes),
        *copies(plan_loops(stored, flat), "dst", desc.dtype, "flat", desc.dtype),
        *sums(Chain.of(operand("flat", flat)), flat.shape, target, factor=-128),
    ]


@implements(Reorder, "tiled", 50)
def tiled(problem: Reorder, direction: Direction) -> Plan:
    src, dst = problem.src, problem.dst
    if src._packing and src._memory == dst._memory:
        src = dst = MemoryDesc((src.nbytes,), DataType.u8)
    require(not src._packing and not dst._packing, "only the CPU packs and unpacks an opaque format")
    nests = plan_loops(src, dst, problem.axis)
    if dst.dtype is DataType.bin:  # threads cannot share a byte, so each bit has one of its own at first
        pack = Launch("reorder.pack", "mixed", blocks_for(dst.nbytes), ["bits", "dst"], "reorder", count=dst.nbytes)
        return plan({}, [scratch("bits", 8 * dst.nbytes), *copies(nests, "src", src.dtype, "bits", dst.dtype), pack])
    steps = copies(nests, "src", src.dtype, "dst", dst.dtype, problem.quantized)
    return plan({}, steps + (_weight_sums(dst) if dst._sums_axes else []))
