"""Inner product: a convolution whose window is the whole input."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from adapter.core.call import Operation
from adapter.core.problem import Descs, check
from adapter.core.quant import Quant
from adapter.layout import MemoryDesc
from adapter.layout.data_type import FLOATS
from adapter.primitives.post import PostOp, with_tensors
from adapter.primitives.weighted import BYTES, Weighted, call_weighted
from adapter.primitives.window import Axis, check_image


@dataclass(frozen=True, slots=True)
class InnerProduct(Weighted):
    """dst (N, O) = post_ops(src (N, I, ...) times weights (O, I, ...), + bias). Types are as for Convolution."""

    src: MemoryDesc
    weights: MemoryDesc
    bias: MemoryDesc | None = None
    _: KW_ONLY
    post_ops: Sequence[PostOp] = ()
    dtype: object = None  # of dst
    quant: Mapping[str, Quant] | None = None
    _axes: tuple[Axis, ...] = field(init=False, repr=False, compare=False)
    _dst: MemoryDesc = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_image("src", self.src, (*FLOATS, *BYTES), range(2, 6))
        channels = self._check_weights(FLOATS if self.src.dtype.is_float else BYTES)
        shapes = f"src {self.src.shape}, weights {self.weights.shape}"
        check(self.weights.shape[1:] == self.src.shape[1:], f"the shapes must agree after the first axis: {shapes}")
        axes = tuple(Axis(size, 1, size, size) for size in self.src.shape[2:])
        self._set(**self._finish(axes, (self.src.shape[0], channels)))


def _inner_product(descs: Descs, post_ops: Any, quant: Any, dtype: object) -> InnerProduct:
    fitted = with_tensors(post_ops, descs)
    return InnerProduct(descs["src"], descs["weights"], descs.get("bias"), post_ops=fitted, dtype=dtype, quant=quant)


_INNER_PRODUCT = Operation(_inner_product)


def linear(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    post_ops: Sequence[PostOp] = (),
    dtype: object = None,
    quant: Mapping[str, Quant] | None = None,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """x (N, I, ...) times weights (O, I, ...), plus the bias."""
    return call_weighted(_INNER_PRODUCT, x, weights, bias, post_ops, quant, (dtype,), engine, out, layout)
