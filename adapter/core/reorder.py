"""The Reorder problem, which the core itself uses to bridge layouts and types."""

from __future__ import annotations

from dataclasses import dataclass

from adapter.core.problem import FORWARD, Descs, Direction, Problem, check, check_desc, logical_axis
from adapter.layout import DataType, MemoryDesc


@dataclass(frozen=True, slots=True)
class Reorder(Problem):
    """dst = src, in another layout and type.

    When `quantized`, it also reads `scale` and `zero_point`: one of each, or one per index of `axis`. To an integer
    type, dst = saturate(round(src / scale) + zero_point); from one to a float, dst = (src - zero_point) * scale.
    """

    src: MemoryDesc
    dst: MemoryDesc
    quantized: bool = False
    axis: int | None = None

    def __post_init__(self) -> None:
        for name, desc in (("src", self.src), ("dst", self.dst)):
            check_desc(name, desc, tuple(DataType))
            desc._require_concrete()
        src, dst = self.src, self.dst
        check(src.shape == dst.shape, f"cannot reorder shape {src.shape} into shape {dst.shape}")
        if self.quantized:
            types = (src.dtype, dst.dtype)
            fits = DataType.bin not in types and any(dtype.is_integer for dtype in types)
            check(fits, f"scale and zero_point apply to or from an integer type, not {src.dtype} to {dst.dtype}")
        if self.axis is not None:
            axis = logical_axis(self.axis, src.shape)
            self._set(axis=axis if self.quantized else None)

    @property
    def directions(self) -> tuple[Direction, ...]:
        return FORWARD

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        inputs = {"src": self.src}
        if self.quantized:
            shape = (1 if self.axis is None else self.src.shape[self.axis],)
            inputs |= {"scale": MemoryDesc(shape, DataType.f32), "zero_point": MemoryDesc(shape, DataType.s32)}
        return inputs, {"dst": self.dst}
