"""Sliding windows, which pooling and convolution share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from adapter.core.problem import check, check_desc, one_of, whole
from adapter.layout import DataType, MemoryDesc

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


class Axis(NamedTuple):
    """Output `o` reads the inputs at o * stride - before + tap * dilation, for each of `kernel` taps."""

    size: int
    out: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


def in_three_dimensions(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    return (Axis(1, 1, 1),) * (3 - len(axes)) + tuple(axes)


def check_image(name: str, desc: MemoryDesc, dtypes: Iterable[DataType], ranks: range = range(3, 6)) -> None:
    check_desc(name, desc, tuple(dtypes), ranks)
    check(all(desc.shape[1:]), f"only the batch of {name} may be empty, but its shape is {desc.shape}")


def _each(name: str, value: Any, rank: int) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        return [value] * rank
    values = list(value)
    check(len(values) == rank, f"{name} {value!r} has {len(values)} values for an input of spatial rank {rank}")
    return values


def per_axis(name: str, value: Any, rank: int, minimum: int = 1) -> tuple[int, ...]:
    return tuple(whole(name, each, minimum) for each in _each(name, value, rank))


def padding_pairs(padding: Any, axes: Sequence[Axis]) -> tuple[tuple[int, ...], ...]:
    """(before, after) for each axis."""
    if isinstance(padding, str):
        same = one_of("padding", padding.lower(), ("same", "valid")) == "same"
        totals = [max(0, (a.size - 1) // a.stride * a.stride + a.reach - a.size) * same for a in axes]
        return tuple((total // 2, total - total // 2) for total in totals)
    pairs = [tuple(each) if isinstance(each, list | tuple) else each for each in _each("padding", padding, len(axes))]
    for pair in pairs:
        check(not isinstance(pair, tuple) or len(pair) == 2, f"padding {pair} is not a (before, after) pair")
    return tuple(per_axis("padding", pair, 2, 0) for pair in pairs)


def slide(shape: tuple[int, ...], kernel: Any, stride: Any, padding: Any, dilation: Any) -> tuple[Axis, ...]:
    """The windows that fit wholly in the padded spatial axes of `shape`."""
    rank = len(shape) - 2
    options = (per_axis(*each, rank) for each in (("kernel", kernel), ("stride", stride), ("dilation", dilation)))
    unpadded = [Axis(size, 0, *rest) for size, *rest in zip(shape[2:], *options, strict=True)]
    axes = []
    for axis, (before, after) in zip(unpadded, padding_pairs(padding, unpadded), strict=True):
        room = axis.size + before + after - axis.reach
        window = tuple(each.reach for each in unpadded)
        check(room >= 0, f"the kernel's window {window} is larger than the input {shape} with padding {padding!r}")
        axes.append(axis._replace(out=room // axis.stride + 1, before=before, after=after))
    return tuple(axes)


def window_fields(axes: Sequence[Axis]) -> dict[str, Any]:
    """A problem's stride, dilation and padding in their one spelling."""
    return {
        "stride": tuple(axis.stride for axis in axes),
        "dilation": tuple(axis.dilation for axis in axes),
        "padding": tuple((axis.before, axis.after) for axis in axes),
    }
