"""Binarization, and the convolution of bits."""

from __future__ import annotations

from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import Plan
from adapter.engines.cuda.chain import Chain
from adapter.engines.cuda.chain_launch import store
from adapter.engines.cuda.formats import native_descs, strides_of
from adapter.engines.cuda.launch import implements, plan
from adapter.engines.cuda.pointwise import channel_operands
from adapter.engines.cuda.product import COLUMN, Ending, Factor, Product, Run
from adapter.engines.cuda.threads import blocks_for, ceil_div, divisor
from adapter.engines.cuda.weighted import as_signs, epilogue, pixel_strides, walks
from adapter.layout import DataType, MemoryDesc
from adapter.layout.tag import channels_last_tag
from adapter.primitives.binary import Binarization, BinaryConvolution


@implements(Binarization, "chain", 50, FORWARD)
def binarize(problem: Binarization, direction: Direction) -> Plan:
    descs = {name: as_signs(desc) for name, desc in native_descs(problem, direction).items()}
    named = channel_operands(descs)
    chain = Chain.of(named["src"]).then("threshold", named["thresholds"])
    return plan(descs, store(chain, problem.src.shape, named["dst"]))


@implements(BinaryConvolution, "popcount", 50, FORWARD)
def convolve(problem: BinaryConvolution, direction: Direction) -> Plan:
    (batch, inputs, *sizes), (outputs, _, *window) = problem.src.shape, problem.weights.shape
    descs = {name: as_signs(desc) for name, desc in native_descs(problem, direction).items()}
    descs["src"] = problem.src.replace(format=channels_last_tag(problem.src.ndim))
    descs["weights"] = problem.weights.replace(format=f"{'dhw'[-len(window) :]}Io32i")
    image, *spatial, _ = strides_of(MemoryDesc((batch, *sizes, ceil_div(inputs, 8)), DataType.u8))
    words = ceil_div(inputs, 32)
    product = Product(
        Factor("src", DataType.bin),
        Factor("weights", DataType.bin),
        rows=Run(batch, image),
        depth=Run(words, 4, outputs),
        columns=Run(outputs, 0, 1),
        walks=walks(problem._axes, spatial, [stride * words * outputs for stride in pixel_strides(window)]),
    )
    before, chain, target, after = epilogue(problem, descs)
    lanes, (form, fields) = chain.lanes(target, COLUMN, outputs, 4), product.matrix_structs()
    count = product.sides[0].count * outputs // lanes
    fields |= {"pad_value": problem.pad_value, "bits": inputs, "count": count, "extents": [divisor(outputs // lanes)]}
    launch = product.launch("binary.popcount", blocks_for(count), Ending(chain, target, COLUMN, lanes), form, fields)
    return plan(descs, [*before, launch, *after])
