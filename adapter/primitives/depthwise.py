"""Pointwise primitives with a parameter for each channel: scale-shift and PReLU."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from adapter.core.call import Operation, call
from adapter.core.problem import Descs, Direction, Problem
from adapter.layout import DataType, MemoryDesc
from adapter.layout.data_type import FLOATS
from adapter.primitives.channels import as_parameter, check_per_channel
from adapter.primitives.window import check_image


class _Depthwise(Problem):
    __slots__ = ()
    src: MemoryDesc
    _parameters: ClassVar[tuple[str, ...]]

    def __post_init__(self) -> None:
        check_image("src", self.src, FLOATS, range(2, 6))
        for name in self._parameters:
            self._set(**{name: getattr(self, name) or MemoryDesc(self.src.shape[1:2], DataType.f32)})
            check_per_channel(name, getattr(self, name), self.src.shape[1])

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        inputs = {name: getattr(self, name) for name in ("src", *self._parameters)}
        if direction.is_forward:
            return inputs, {"dst": self.src.replace()}
        gradients = {f"diff_{name}": desc.replace() for name, desc in inputs.items()}
        inputs.pop("shift", None)
        return inputs | {"diff_dst": self.src.replace()}, gradients

    def in_place(self, output: str) -> Collection[str]:
        return {"dst": ("src",), "diff_src": ("diff_dst",)}.get(output, ())


@dataclass(frozen=True, slots=True)
class ScaleShift(_Depthwise):
    """dst = src * scale[c] + shift[c]. Both are f32 vectors unless described."""

    src: MemoryDesc
    scale: MemoryDesc | None = None
    shift: MemoryDesc | None = None
    _parameters: ClassVar = ("scale", "shift")


@dataclass(frozen=True, slots=True)
class PRelu(_Depthwise):
    """dst = src where it is positive, and else src * slope[c]."""

    src: MemoryDesc
    slope: MemoryDesc | None = None
    _parameters: ClassVar = ("slope",)


_SCALE_SHIFT, _PRELU = Operation(lambda descs: ScaleShift(**descs)), Operation(lambda descs: PRelu(**descs))


def scale_shift(
    x: Any, scale: Any, shift: Any, *, engine: str | None = None, out: Any = None, layout: object = None
) -> Any:
    """x * scale + shift, with one of each for every channel, or one for all."""
    inputs = {"src": x, "scale": as_parameter(scale), "shift": as_parameter(shift)}
    return call(_SCALE_SHIFT, inputs, (), engine, out, layout)


def prelu(x: Any, slope: Any, *, engine: str | None = None, out: Any = None, layout: object = None) -> Any:
    """x where it is positive, and else x * slope, with a slope for every channel, or one for all."""
    return call(_PRELU, {"src": x, "slope": as_parameter(slope)}, (), engine, out, layout)
