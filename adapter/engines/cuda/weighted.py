"""What the convolution family's planners share: formats, operands, and the chain from sums to results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from adapter.core.problem import Descs
from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.formats import image_strides, native, strides_of
from adapter.engines.cuda.gemm import multiply
from adapter.engines.cuda.launch import Step, scratch, upload
from adapter.engines.cuda.product import Factor, Product, Run, Walk
from adapter.layout import DataType, MemoryDesc
from adapter.primitives import post
from adapter.primitives.weighted import UNIT, Weighted
from adapter.primitives.window import Axis


def as_signs(desc: MemoryDesc) -> MemoryDesc:
    """A kernel writes bits as s8 of +1 and -1, which the core then packs."""
    return native(desc.replace(dtype=DataType.s8)) if desc.dtype is DataType.bin else desc


def walks(axes: Sequence[Axis], source: Sequence[int], weights: Sequence[int]) -> list[Walk]:
    """From the wide side to the narrow one, given the spatial strides of the source and the weights."""
    pixels = pixel_strides([axis.out for axis in axes])
    return [
        Walk(axis.size, axis.before, axis.out, axis.stride, axis.kernel, axis.dilation, *strides)
        for axis, *strides in zip(axes, source, weights, pixels, strict=True)
    ]


def pixel_strides(sizes: Sequence[int]) -> tuple[int, ...]:
    return strides_of(MemoryDesc(sizes, DataType.u8))


class Results:
    """Operands for a product whose results have `columns` channels to a group."""

    def __init__(self, descs: Descs, columns: int) -> None:
        self.descs, self.columns = descs, columns

    def image(self, name: str, desc: MemoryDesc | None = None) -> Operand:
        desc = desc or self.descs[name]
        image, channel, pixel = image_strides(desc)
        return Operand(name, desc.dtype, (image, channel * self.columns, channel, pixel, 0))

    def vector(self, name: str, desc: MemoryDesc | None = None) -> Operand:
        desc = desc or self.descs[name]
        return Operand(name, desc.dtype, (0, self.columns, 1, 0, 0) if desc.size > 1 else (0,) * 5)

    def with_post_ops(self, chain: Chain, post_ops: Sequence[tuple[Any, dict[str, str]]]) -> Chain:
        for post_op, names in post_ops:
            if isinstance(post_op, post.Sum):
                chain = chain.plus(self.image(names["residual"]), post_op.scale, post_op.zero_point)
            elif isinstance(post_op, post.Eltwise):
                chain = chain.eltwise(post_op.algorithm, post_op.alpha, post_op.beta)
            elif isinstance(post_op, post.ScaleShift):
                chain = chain.times(self.vector(names["scale"])).plus(self.vector(names["shift"]))
            else:
                kind = "prelu" if isinstance(post_op, post.PRelu) else "threshold"
                chain = chain.then(kind, self.vector(next(iter(names.values()))))
        return chain


def _real_values(problem: Weighted, results: Results, steps: list[Step]) -> Chain:
    """The sums, scaled and with their bias."""
    chain, quants, bias = Chain(), problem._quants, results.vector("bias") if problem.bias else None
    scale = np.array(quants.src.scale, np.float32) * np.array(quants.weights.scale, np.float32)
    if bias and bias.dtype is DataType.s32:
        chain, bias = chain.plus(bias), None
    if scale.ndim:
        steps.append(upload("sum scales", scale))
        chain = chain.times(results.vector("sum scales", MemoryDesc(scale.shape, DataType.f32)))
    else:
        chain = chain.scaled(float(scale))
    return chain.plus(bias) if bias else chain


def _quantised(problem: Weighted, chain: Chain) -> Chain:
    quant: Any = problem._quants.dst
    if quant == UNIT:
        return chain
    # The division takes the scale's reciprocal and a remainder, and the GPU would flush either if it were subnormal.
    factor = 2.0**-64 if abs(quant.scale) > 2**64 else 2.0**64 if abs(quant.scale) < 2**-64 else 1
    return chain.scaled(factor).then("quantise", None, quant.scale * factor, quant.zero_point)


def epilogue(problem: Weighted, descs: Descs) -> tuple[list[Step], Chain, Operand, list[Step]]:
    """For a forward pass: the steps before its products, their chain and target, and the steps after."""
    channels, post_ops = problem._dst.shape[1], list(post.named(problem.post_ops))
    results = Results(descs, channels // problem.groups)
    before: list[Step] = []
    chain = _real_values(problem, results, before)
    cut = next((i for i, (each, _) in enumerate(post_ops) if isinstance(each, post.DepthwiseConv)), None)
    if cut is None:
        return before, _quantised(problem, results.with_post_ops(chain, post_ops)), results.image("dst"), []

    # A depthwise post-op is a second convolution, of an f32 image in scratch.
    sizes = [axis.size if problem._transposed else axis.out for axis in problem._axes]
    middle = MemoryDesc((problem.src.shape[0], channels, *sizes), DataType.f32, descs["dst"].format)
    (fused, names), strides, singles = post_ops[cut], strides_of(middle), Results(descs, 1)
    second = Product(
        Factor("middle", middle.dtype),
        Factor(names["weights"], descs[names["weights"]].dtype),
        rows=Run(middle.shape[0], strides[0]),
        depth=Run(1),
        columns=Run(1),
        groups=Run(channels, strides[1], 9),
        walks=walks(fused._axes(middle.shape), strides[2:], (3, 1)),
    )
    rest = Chain().plus(singles.vector(names["bias"])) if fused.bias else Chain()
    after = multiply(
        second, _quantised(problem, singles.with_post_ops(rest, post_ops[cut + 1 :])), singles.image("dst")
    )
    before.append(scratch("middle", middle.nbytes))
    return before, results.with_post_ops(chain, post_ops[:cut]), results.image("middle", middle), after
