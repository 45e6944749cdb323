"""Convolution and deconvolution, in one to three dimensions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from adapter.core.call import Operation
from adapter.core.problem import Descs, check, whole
from adapter.core.quant import Quant
from adapter.layout import MemoryDesc
from adapter.layout.data_type import FLOATS
from adapter.primitives.post import PostOp, with_tensors
from adapter.primitives.weighted import BYTES, Weighted, call_weighted
from adapter.primitives.window import Axis, Padding, Sizes, check_image, padding_pairs, per_axis, slide, window_fields


@dataclass(frozen=True, slots=True)
class Convolution(Weighted):
    """dst = post_ops(src correlated with weights (O, I / groups, window), + bias), summed in f32.

    On u8 and s8, the sum of (src - zero point) * (weights - zero point) is exact in s32, and an s32 bias joins it.
    """

    src: MemoryDesc
    weights: MemoryDesc
    bias: MemoryDesc | None = None
    _: KW_ONLY
    stride: Sizes = 1
    padding: Padding = 0
    dilation: Sizes = 1
    groups: int = 1
    algorithm: str = "auto"
    post_ops: Sequence[PostOp] = ()
    dtype: object = None  # of dst
    quant: Mapping[str, Quant] | None = None
    _axes: tuple[Axis, ...] = field(init=False, repr=False, compare=False)
    _dst: MemoryDesc = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_image("src", self.src, (*FLOATS, *BYTES))
        self._set(groups=whole("groups", self.groups))
        channels = self._check_weights(FLOATS if self.src.dtype.is_float else BYTES)
        axes = slide(self.src.shape, self._weights_shape[2:], self.stride, self.padding, self.dilation)
        shape = (self.src.shape[0], channels, *(axis.out for axis in axes))
        self._set(**window_fields(axes), **self._finish(axes, shape))


@dataclass(frozen=True, slots=True)
class Deconvolution(Weighted):
    """The gradient of a convolution with respect to its source. The weights are (I, O / groups, window)."""

    src: MemoryDesc
    weights: MemoryDesc
    bias: MemoryDesc | None = None
    _: KW_ONLY
    stride: Sizes = 1
    padding: Padding = 0  # taken off the result; "same" leaves size * stride
    output_padding: Sizes = 0
    dilation: Sizes = 1
    groups: int = 1
    algorithm: str = "auto"
    post_ops: Sequence[PostOp] = ()
    _transposed: ClassVar[bool] = True
    _axes: tuple[Axis, ...] = field(init=False, repr=False, compare=False)
    _dst: MemoryDesc = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_image("src", self.src, FLOATS)
        self._set(groups=whole("groups", self.groups))
        channels, rank = self._check_weights(FLOATS), self.src.ndim - 2
        steps = (per_axis(name, getattr(self, name), rank) for name in ("stride", "dilation"))
        options = zip(self.src.shape[2:], self._weights_shape[2:], *steps, strict=True)
        unpadded = [Axis(out * stride, out, kernel, stride, dilation) for out, kernel, stride, dilation in options]
        extras, axes = list(per_axis("output_padding", self.output_padding, rank, 0)), []
        for i, (axis, (before, after)) in enumerate(zip(unpadded, padding_pairs(self.padding, unpadded), strict=True)):
            if str(self.padding).lower() == "same":
                check(not extras[i], "same padding takes no output_padding")
                extras[i] = max(0, axis.stride - axis.reach)
            check(extras[i] < max(axis.stride, axis.dilation), "output_padding must be below the stride or dilation")
            size = (axis.out - 1) * axis.stride + axis.reach - before - after + extras[i]
            check(size > 0, f"padding {self.padding!r} leaves nothing of the result for src {self.src.shape}")
            axes.append(axis._replace(size=size, before=before, after=after))
        fields = self._finish(tuple(axes), (self.src.shape[0], channels, *(axis.size for axis in axes)))
        self._set(**window_fields(axes), output_padding=tuple(extras), post_ops=fields["post_ops"])


def _convolution(descs: Descs, post_ops: Any, quant: Any, *options: Any) -> Convolution:
    fields = dict(zip(("stride", "padding", "dilation", "groups", "algorithm", "dtype"), options, strict=True))
    fields |= {"post_ops": with_tensors(post_ops, descs), "quant": quant}
    return Convolution(descs["src"], descs["weights"], descs.get("bias"), **fields)


def _deconvolution(descs: Descs, post_ops: Any, quant: Any, *options: Any) -> Deconvolution:
    fields = dict(zip(("stride", "padding", "output_padding", "dilation", "groups"), options, strict=True))
    fields["post_ops"] = with_tensors(post_ops, descs)
    return Deconvolution(descs["src"], descs["weights"], descs.get("bias"), **fields)


_CONVOLUTION, _DECONVOLUTION = Operation(_convolution), Operation(_deconvolution)


def conv(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    algorithm: str = "auto",
    post_ops: Sequence[PostOp] = (),
    dtype: object = None,
    quant: Mapping[str, Quant] | None = None,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """Convolve with weights (O, I / groups, window). They are packed on each call; a `primitive` packs them once."""
    options = (stride, padding, dilation, groups, algorithm, dtype)
    return call_weighted(_CONVOLUTION, x, weights, bias, post_ops, quant, options, engine, out, layout)


def conv_transpose(
    x: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    post_ops: Sequence[PostOp] = (),
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """Deconvolve with weights (I, O / groups, window)."""
    options = (stride, padding, output_padding, dilation, groups)
    return call_weighted(_DECONVOLUTION, x, weights, bias, post_ops, None, options, engine, out, layout)
