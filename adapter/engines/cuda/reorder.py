"""Reorder: one launch for each nest of loops, through tiles in shared memory where the two sides run crosswise."""

from __future__ import annotations

from adapter.core.problem import Direction
from adapter.core.protocols import Plan, require
from adapter.core.reorder import Reorder
from adapter.engines.cuda.chain import Chain, operand
from adapter.engines.cuda.chain_launch import sums
from adapter.engines.cuda.launch import Call, Launch, Step, implements, plan, scratch
from adapter.engines.cuda.reorder_cuts import cut_of
from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import PACK_BYTES, blocks_for, divisor, fills_gpu
from adapter.layout import DataType, MemoryDesc
from adapter.layout.loops import Nest, padding_loops, plan_loops

_MOVED_AS = {32: DataType.s32, 16: DataType.s16, 8: DataType.u8}


def _launch(nest: Nest, src: DataType, dst: DataType, arguments: list[str | None]) -> Launch:
    most, length, quantized = constant("max_loops") - 1, nest.loops[0].extent, arguments[2] is not None
    require(len(nest.loops) <= most, f"the formats take more than {most} loops")  # a cut may add one
    if src is dst is not DataType.bin and not quantized:
        src = dst = _MOVED_AS[src.bits]
    kernel, blocks, loops, form, fields, shared_bytes = cut_of(nest, src, dst)
    form |= {"is_quantized": quantized, "scale_varies": any(loop.scale for loop in loops), "depth": len(loops)}
    form["pads"] = nest.zeros or nest.padding > 0
    fields |= {"values": 0 if nest.zeros else length, "columns": length + nest.padding}
    fields |= {"src": nest.src, "dst": nest.dst, "scale": nest.scale}
    fields["loops"] = [(divisor(loop.extent), *loop[1:]) for loop in loops]
    return Launch(f"reorder.{kernel}", blocks, arguments, form, fields, shared_bytes=shared_bytes)


def _in_whole_packs(nest: Nest) -> list[Nest]:
    """One long run of an odd length, as its packs and what is left."""
    (run, *rest), left = nest.loops, nest.loops[0].extent % PACK_BYTES
    if rest or nest.padding or not left or not fills_gpu(run.extent):
        return [nest]
    whole = run.extent - left
    src, dst, scale = (start + whole * stride for start, stride in zip(nest[1:4], run[1:], strict=True))
    tail = nest._replace(loops=(run._replace(extent=left),), src=src, dst=dst, scale=scale)
    return [nest._replace(loops=(run._replace(extent=whole),)), tail]


def copies(
    nests: list[Nest], source: str, src: DataType, target: str, dst: DataType, quantized: bool = False
) -> list[Step]:
    tables = ("scale", "zero_point") if quantized else (None, None)
    return [_launch(nest, src, dst, [source, target, *tables]) for whole in nests for nest in _in_whole_packs(whole)]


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
        *sums(Chain.of(operand("flat", flat)), flat.shape, target, after=Chain().scaled(-128)),
    ]


@implements(Reorder, "tiled", 50)
def tiled(problem: Reorder, direction: Direction) -> Plan:
    src, dst = problem.src, problem.dst
    if src._packing and src._memory == dst._memory:
        src = dst = MemoryDesc((src.nbytes,), DataType.u8)
    require(not src._packing and not dst._packing, "only the CPU packs and unpacks an opaque format")
    nests = plan_loops(src, dst, problem.axis)
    if dst.dtype is DataType.bin:  # threads cannot share a byte, so each bit has one of its own at first
        form = dict.fromkeys(("source", "target"), (constant("u8"), 1))
        pack = Launch("reorder.pack", blocks_for(dst.nbytes), ["bits", "dst"], form, {"count": dst.nbytes})
        return plan({}, [scratch("bits", 8 * dst.nbytes), *copies(nests, "src", src.dtype, "bits", dst.dtype), pack])
    steps = copies(nests, "src", src.dtype, "dst", dst.dtype, problem.quantized)
    return plan({}, steps + (_weight_sums(dst) if dst._sums_axes else []))
