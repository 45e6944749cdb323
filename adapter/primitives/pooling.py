"""Pooling: the maximum or the mean of each window."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from math import gcd, prod
from typing import Any

from adapter.core.call import Operation, call
from adapter.core.memory import layout_tag, view
from adapter.core.problem import BOTH_WAYS, FORWARD, NOTHING, Descs, Direction, Problem, check, one_of, whole
from adapter.core.quant import Quant
from adapter.layout import DataType, MemoryDesc
from adapter.layout.data_type import FLOATS, INTEGERS, integer_range
from adapter.primitives.window import Axis, Padding, Sizes, check_image, per_axis, slide, window_fields

ALGORITHMS = ("max", "avg_include_padding", "avg_exclude_padding")


@dataclass(frozen=True, slots=True)
class Pooling(Problem):
    """With neither `kernel` nor `output_size`, it pools each whole plane.

    NaN wins a maximum, and a tie goes to the first. An integer mean rounds half to even.
    """

    src: MemoryDesc
    algorithm: str
    kernel: Sizes | None = None
    stride: Sizes | None = None  # the kernel, by default
    padding: Padding = 0
    _: KW_ONLY
    dilation: Sizes = 1
    ceil_mode: bool = False
    return_indices: bool = False  # also write `indices`, the winners' flat offsets in their planes
    output_size: Sizes | None = None  # adaptive: output o covers [floor(o * size / out), ceil((o + 1) * size / out))
    keep_last_window: bool = False  # with ceil_mode, even one that starts past the input, as Paddle does
    divide_by_kernel: bool = False  # avg_include_padding also counts what ceil_mode adds, as Caffe2 does
    zero_point: int = 0  # the value of the padding that an integer mean counts
    _axes: tuple[Axis, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_image("src", self.src, (*FLOATS, *INTEGERS))
        is_max = one_of("pooling algorithm", self.algorithm, ALGORITHMS) == "max"
        check(is_max or not self.return_indices, "only max pooling has indices")
        plane = self.src.shape[2:]
        check(not self.return_indices or prod(plane) < 2**31, f"a plane of {plane} is too large for s32 indices")
        low, high = integer_range(self.src.dtype) if self.src.dtype.is_integer else (0, 0)
        check(whole("zero_point", self.zero_point, low) <= high, f"zero_point is past the range of {self.src.dtype}")
        if self.kernel is None:
            self._adapt()
        else:
            check(self.output_size is None, "give either a kernel or an output_size")
            self._slide()

    def _adapt(self) -> None:
        plane = self.src.shape[2:]
        padding = 0 if isinstance(self.padding, str) and self.padding.lower() == "valid" else self.padding
        unit = window_fields(slide(self.src.shape, 1, 1, padding, self.dilation))
        plain = not any(map(any, unit["padding"])) and max(unit["dilation"]) == 1
        check(plain, "global and adaptive pooling take no padding or dilation")
        outs = per_axis("output_size", 1 if self.output_size is None else self.output_size, len(plane))
        if all(size % out == 0 for size, out in zip(plane, outs, strict=True)):
            axes = [Axis(size, out, size // out, size // out) for size, out in zip(plane, outs, strict=True)]
            self._set(kernel=tuple(axis.kernel for axis in axes), output_size=None, **window_fields(axes))
        else:
            pairs = zip(plane, outs, strict=True)
            axes = [Axis(size, out, -(-(size + out - gcd(size, out)) // out)) for size, out in pairs]  # the widest
            self._set(output_size=outs, stride=None, padding=0, dilation=1)
        self._set(_axes=tuple(axes))

    def _slide(self) -> None:
        stride = self.kernel if self.stride is None else self.stride
        axes = list(slide(self.src.shape, self.kernel, stride, self.padding, self.dilation))
        if isinstance(self.padding, str):
            self._set(ceil_mode=False)
        for i, axis in enumerate(axes):
            outside = f"padding {self.padding!r} must be smaller than the kernel, or a window holds nothing else"
            check(max(axis.before, axis.after) < axis.reach, outside)
            is_partial = (axis.size + axis.before + axis.after - axis.reach) % axis.stride
            starts_inside = axis.out * axis.stride < axis.size + axis.before
            if self.ceil_mode and is_partial and (starts_inside or self.keep_last_window):
                axes[i] = axis._replace(out=axis.out + 1)
        self._set(kernel=tuple(axis.kernel for axis in axes), _axes=tuple(axes), **window_fields(axes))

    @property
    def directions(self) -> tuple[Direction, ...]:
        return BOTH_WAYS if self.src.dtype.is_float else FORWARD

    @property
    def _code(self) -> tuple[tuple[int, ...], DataType]:
        """A winner is recorded as the dot product of its position with these steps, wrapped to this type.

        That tells a window's taps apart, and the backward pass needs no window to work out an input's own code.
        """
        spans = [axis.size if self.return_indices else min(axis.size, axis.reach) for axis in self._axes]
        steps = tuple(prod(spans[i + 1 :]) for i in range(len(spans)))
        check(prod(spans) <= 2**32, f"a window of {spans} is past the limit of 2**32 elements")
        return steps, DataType.u8 if prod(spans) <= 256 and not self.return_indices else DataType.s32

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        dst = self.src.replace(shape=(*self.src.shape[:2], *(axis.out for axis in self._axes)))
        record = {"indices": dst.replace(dtype=DataType.s32)} if self.return_indices else {}
        if direction is not Direction.forward_inference:
            needed = self.algorithm == "max" and not self.return_indices
            record["workspace"] = dst.replace(dtype=self._code[1]) if needed else NOTHING
        if direction is Direction.backward:
            return {"diff_dst": dst, **record}, {"diff_src": self.src.replace()}
        return {"src": self.src}, {"dst": dst, **record}

    def honours(self, name: str, quant: Quant) -> bool:
        return True

    def result_quant(self, source: Quant | None) -> Quant | None:
        return source


def _problem(descs: Descs, algorithm: str, kernel: Any, stride: Any, padding: Any, *options: Any) -> Pooling:
    names = ("dilation", "ceil_mode", "output_size", "return_indices", "zero_point")
    return Pooling(descs["src"], algorithm, kernel, stride, padding, **dict(zip(names, options, strict=True)))


_POOL, _POOL_WITH_INDICES = Operation(_problem), Operation(_problem, ("dst", "indices"))


def max_pool(
    x: Any,
    kernel: Sizes | None,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """The maximum of each window, and optionally its flat offset in the plane, as s32. `kernel=None` is global."""
    options = ("max", kernel, stride, padding, dilation, ceil_mode, None, return_indices, 0)
    return call(_POOL_WITH_INDICES if return_indices else _POOL, {"src": x}, options, engine, out, layout)


def avg_pool(
    x: Any,
    kernel: Sizes | None,
    stride: Sizes | None = None,
    padding: Padding = 0,
    *,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    include_padding: bool = False,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """The mean of each window's valid taps; `include_padding` counts the declared padding too."""
    quant = view(x, layout_tag(layout)).quant if include_padding else None
    algorithm = "avg_include_padding" if include_padding else "avg_exclude_padding"
    options = (algorithm, kernel, stride, padding, dilation, ceil_mode, None, False, quant.zero_point if quant else 0)
    return call(_POOL, {"src": x}, options, engine, out, layout)


def adaptive_max_pool(
    x: Any,
    output_size: Sizes,
    *,
    return_indices: bool = False,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """Max pooling with windows that tile each plane into `output_size`."""
    options = ("max", None, None, 0, 1, False, output_size, return_indices, 0)
    return call(_POOL_WITH_INDICES if return_indices else _POOL, {"src": x}, options, engine, out, layout)


def adaptive_avg_pool(
    x: Any, output_size: Sizes, *, engine: str | None = None, out: Any = None, layout: object = None
) -> Any:
    """Average pooling with windows that tile each plane into `output_size`."""
    options = ("avg_exclude_padding", None, None, 0, 1, False, output_size, False, 0)
    return call(_POOL, {"src": x}, options, engine, out, layout)
