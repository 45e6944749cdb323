"""Binarization, and the convolution of the bits that it makes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from adapter.core import registry
from adapter.core.call import Operation, call
from adapter.core.exchange import reorder
from adapter.core.memory import layout_tag, view
from adapter.core.problem import FORWARD, Descs, Direction, Problem, check
from adapter.core.tensor import Tensor
from adapter.layout import DataType, FormatTag, MemoryDesc
from adapter.layout.data_type import FLOATS
from adapter.layout.tag import channels_last_tag
from adapter.primitives.channels import as_parameter, check_per_channel
from adapter.primitives.post import PostOp, with_tensors
from adapter.primitives.weighted import BYTES, Weighted, call_weighted
from adapter.primitives.window import Axis, Padding, Sizes, check_image, slide, window_fields


@dataclass(frozen=True, slots=True)
class Binarization(Problem):
    """bit = src > thresholds[c]. dst is `bin`, with the channels last."""

    src: MemoryDesc
    thresholds: MemoryDesc | None = None

    def __post_init__(self) -> None:
        check_image("src", self.src, (*FLOATS, *BYTES), range(2, 6))
        thresholds = self.thresholds or MemoryDesc(self.src.shape[1:2], DataType.f32)
        check_per_channel("thresholds", thresholds, self.src.shape[1])
        self._set(thresholds=thresholds)

    @property
    def directions(self) -> tuple[Direction, ...]:
        return FORWARD

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        assert self.thresholds
        dst = MemoryDesc(self.src.shape, DataType.bin, channels_last_tag(self.src.ndim))
        return {"src": self.src, "thresholds": self.thresholds}, {"dst": dst}


@dataclass(frozen=True, slots=True)
class BinaryConvolution(Weighted):
    """The convolution of +1 and -1 values, as f32. Padding holds `pad_value`: +1, -1, or 0 to skip it."""

    src: MemoryDesc
    weights: MemoryDesc
    _: KW_ONLY
    stride: Sizes = 1
    padding: Padding = 0
    dilation: Sizes = 1
    pad_value: int = 0
    post_ops: Sequence[PostOp] = ()
    dtype: object = None  # of dst
    _axes: tuple[Axis, ...] = field(init=False, repr=False, compare=False)
    _dst: MemoryDesc = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_image("src", self.src, [DataType.bin])
        check(self.pad_value in (-1, 0, 1), f"pad_value must be -1, 0 or 1, not {self.pad_value!r}")
        channels = self._check_weights([DataType.bin])
        axes = slide(self.src.shape, self.weights.shape[2:], self.stride, self.padding, self.dilation)
        fields = self._finish(axes, (self.src.shape[0], channels, *(axis.out for axis in axes)))
        self._set(
            **window_fields(axes), pad_value=int(self.pad_value), post_ops=fields["post_ops"], dtype=fields["dtype"]
        )


def _binary_convolution(descs: Descs, post_ops: Any, quant: Any, *options: Any) -> BinaryConvolution:
    fields = dict(zip(("stride", "padding", "dilation", "pad_value"), options, strict=True))
    return BinaryConvolution(descs["src"], descs["weights"], post_ops=with_tensors(post_ops, descs), **fields)


_BINARIZE, _BINARY_CONV = Operation(lambda descs: Binarization(**descs)), Operation(_binary_convolution)


def binarize(x: Any, thresholds: Any, *, engine: str | None = None, out: Any = None, layout: object = None) -> Any:
    """x > thresholds, by channel. No framework has `bin`, so the result is always a Tensor."""
    return call(_BINARIZE, {"src": x, "thresholds": as_parameter(thresholds)}, (), engine, out, layout)


def _bits(obj: Any, tag: FormatTag | None = None) -> Tensor:
    tensor = view(obj, tag)
    quant = tensor.quant if tensor is not obj else None
    check(
        not quant or quant._keeps_sign, "an input has a zero point that its signs would ignore: convert it to f32 first"
    )
    check_image("a binary convolution's input", tensor.desc, DataType)
    if tensor.dtype is DataType.bin:
        return tensor
    return reorder(tensor, channels_last_tag(tensor.ndim), dtype="bin", engine=tensor.engine)


def binary_conv(
    x: Any,
    weights: Any,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    pad_value: int = 0,
    post_ops: Sequence[PostOp] = (),
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """Convolve bits. An input of another type counts as +1 where it is positive, and else as -1."""
    framework = None if type(x) is Tensor else registry.framework_for(type(x))
    tag = layout_tag(layout) or (framework.layout(x) if framework else None)
    options = (stride, padding, dilation, pad_value)
    result = call_weighted(_BINARY_CONV, _bits(x, tag), _bits(weights), None, post_ops, None, options, engine, out, tag)
    return result.to(framework.name, tag) if framework and out is None and result.dtype != "bin" else result
