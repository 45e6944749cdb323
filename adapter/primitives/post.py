"""Post-ops. A function in `ops` takes them with their tensors. A problem keeps only the tensors' descriptors, and
its primitive takes the tensors by name: `residual`, `slope` and so on, and for a repeated post-op `residual_2`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from adapter.core.memory import view
from adapter.core.problem import MAX_OPTION, Descs, check, check_desc, real, whole
from adapter.layout import DataType, MemoryDesc
from adapter.layout.data_type import FLOATS, INTEGERS
from adapter.primitives.algorithms import eltwise_parameters
from adapter.primitives.channels import as_parameter, check_per_channel
from adapter.primitives.window import Axis, slide

MAX_POST_OPS = 32


@dataclass(frozen=True)
class PostOp:
    _tensors: ClassVar[dict[str, str]] = {}  # the argument that each tensor field is passed as

    def _fitted(self, dst: MemoryDesc) -> PostOp:
        """Checked against the result so far, with a default descriptor for each tensor that has none."""
        descs = {name: getattr(self, name) or MemoryDesc(dst.shape[1:2], DataType.f32) for name in self._tensors}
        for name, desc in descs.items():
            check_per_channel(name, desc, dst.shape[1])
        return replace(self, **descs)


@dataclass(frozen=True)
class Sum(PostOp):
    """Add scale * (residual - zero_point). The result may be written over the residual."""

    residual: Any = None
    scale: float = 1.0
    zero_point: int = 0
    _tensors: ClassVar = {"residual": "residual"}

    def __post_init__(self) -> None:
        vars(self).update(scale=real("scale", self.scale), zero_point=whole("zero_point", self.zero_point, -MAX_OPTION))

    def _fitted(self, dst: MemoryDesc) -> PostOp:
        residual = self.residual or dst
        check_desc("residual", residual, (*FLOATS, *INTEGERS))
        check(residual.shape == dst.shape, f"the residual has shape {residual.shape}, but the result has {dst.shape}")
        return replace(self, residual=residual)


@dataclass(frozen=True)
class Eltwise(PostOp):
    algorithm: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        alpha, beta = eltwise_parameters(self.algorithm, self.alpha, self.beta)
        vars(self).update(alpha=alpha, beta=beta)


@dataclass(frozen=True)
class ScaleShift(PostOp):
    scale: Any = None
    shift: Any = None
    _tensors: ClassVar = {"scale": "scale", "shift": "shift"}


@dataclass(frozen=True)
class PRelu(PostOp):
    slope: Any = None
    _tensors: ClassVar = {"slope": "slope"}


@dataclass(frozen=True)
class Binarize(PostOp):
    """+1 above the channel's threshold, or else -1. As the last post-op, it makes the result `bin`."""

    thresholds: Any = None
    _tensors: ClassVar = {"thresholds": "thresholds"}


@dataclass(frozen=True)
class DepthwiseConv(PostOp):
    """A 3x3 depthwise convolution with padding 1; its weights are (C, 1, 3, 3)."""

    weights: Any = None
    bias: Any = None
    stride: int = 1
    _tensors: ClassVar = {"weights": "depthwise_weights", "bias": "depthwise_bias"}

    def __post_init__(self) -> None:
        vars(self).update(stride=whole("stride", self.stride))

    def _axes(self, shape: tuple[int, ...]) -> tuple[Axis, ...]:
        return slide(shape, 3, self.stride, 1, 1)

    def _fitted(self, dst: MemoryDesc) -> PostOp:
        check(dst.ndim == 4, f"a depthwise post-op needs a result of rank 4, not shape {dst.shape}")
        shape = (dst.shape[1], 1, 3, 3)
        weights = self.weights or MemoryDesc(shape, DataType.f32, "any")
        check_desc("the depthwise weights", weights, FLOATS)
        check(weights.shape == shape, f"the depthwise weights have shape {weights.shape}, but need shape {shape}")
        if self.bias is not None:
            check_desc("the depthwise bias", self.bias, FLOATS)
            check(self.bias.shape == shape[:1], f"the depthwise bias has shape {self.bias.shape}, not {shape[:1]}")
        return replace(self, weights=weights)


def named(post_ops: Sequence[PostOp]) -> Iterator[tuple[Any, dict[str, str]]]:
    """Each post-op, with the argument name of each of its tensor fields."""
    valid = isinstance(post_ops, list | tuple) and all(isinstance(each, PostOp) for each in post_ops)
    check(valid, "post_ops must be a list of adapter.post objects, such as [post.Eltwise('relu')]")
    check(len(post_ops) <= MAX_POST_OPS, f"{len(post_ops)} post-ops are past the limit of {MAX_POST_OPS}")
    seen: Counter[type] = Counter()
    for post_op in post_ops:
        seen[type(post_op)] += 1
        suffix = f"_{seen[type(post_op)]}" if seen[type(post_op)] > 1 else ""
        yield post_op, {field: name + suffix for field, name in post_op._tensors.items()}


def tensors_of(post_ops: Sequence[PostOp]) -> dict[str, Any]:
    found = {name: getattr(each, field) for each, names in named(post_ops) for field, name in names.items()}
    return {name: as_parameter(value) for name, value in found.items() if value is not None}


def with_tensors(post_ops: Sequence[PostOp], tensors: Descs) -> tuple[PostOp, ...]:
    """The same post-ops, with only these in their tensor fields."""
    return tuple(
        replace(each, **{field: tensors.get(name) for field, name in names.items()}) if names else each
        for each, names in named(post_ops)
    )


def fit(post_ops: Sequence[PostOp], dst: MemoryDesc) -> tuple[tuple[PostOp, ...], MemoryDesc]:
    """The post-ops as a problem keeps them, and the descriptor of their result."""
    descs = {
        name: each if isinstance(each, MemoryDesc) else view(each).desc for name, each in tensors_of(post_ops).items()
    }
    check(sum(isinstance(each, DepthwiseConv) for each in post_ops) <= 1, "only one post-op may be a DepthwiseConv")
    fitted = []
    for post_op in with_tensors(post_ops, descs):
        fitted.append(post_op._fitted(dst))
        if isinstance(post_op, DepthwiseConv):
            dst = dst.replace(shape=(*dst.shape[:2], *(axis.out for axis in post_op._axes(dst.shape))))
    return tuple(fitted), dst
