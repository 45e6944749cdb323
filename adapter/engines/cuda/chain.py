"""Builds a chain of pointwise steps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from adapter.engines.cuda.formats import strides_of
from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import lanes_for
from adapter.layout import DataType, MemoryDesc


class Operand(NamedTuple):
    """An argument, with a stride for each axis of the shape that a chain runs over. It repeats where that is 0."""

    name: str
    dtype: DataType
    strides: tuple[int, ...]


def operand(name: str, desc: MemoryDesc, rank: int = 0) -> Operand:
    """A tensor, broadcast as NumPy would to a shape of this rank."""
    strides = (stride * (size != 1) for stride, size in zip(strides_of(desc), desc.shape, strict=True))
    return Operand(name, desc.dtype, (*[0] * (rank - desc.ndim), *strides))


def by_channel(name: str, desc: MemoryDesc, rank: int) -> Operand:
    return Operand(name, desc.dtype, (0, int(desc.size > 1), *[0] * (rank - 2)))


class _Step(NamedTuple):
    kind: str
    operand: Operand | None
    alpha: float
    beta: float
    algorithm: str

    @property
    def numbers(self) -> tuple[float, float, float]:
        return self.alpha, self.beta, 1 / float(np.float32(self.alpha)) if self.kind == "quantise" else 0.0


@dataclass(frozen=True)
class Chain:
    steps: tuple[_Step, ...] = ()

    @staticmethod
    def of(source: Operand) -> Chain:
        return Chain().then("load", source)

    def then(
        self,
        kind: str,
        other: Operand | None = None,
        alpha: float | None = None,
        beta: float | None = None,
        algorithm: str = "relu",
    ) -> Chain:
        """See `step_kind` in plans.h."""
        return Chain((*self.steps, _Step(kind, other, alpha or 0.0, 0.0 if beta is None else beta, algorithm)))

    def eltwise(self, algorithm: str, alpha: float | None = None, beta: float | None = None) -> Chain:
        return self.then("eltwise", None, alpha, beta, algorithm)

    def scaled(self, factor: float) -> Chain:
        return self if factor == 1 else self.eltwise("linear", factor, -0.0)

    def plus(self, other: Operand, factor: float = 1.0, zero_point: float = 0.0) -> Chain:
        return self.then("add", other, factor, zero_point)

    def times(self, other: Operand) -> Chain:
        return self.then("multiply", other)

    @property
    def operands(self) -> list[Operand]:
        return [step.operand for step in self.steps if step.operand]

    def with_operands(self, change: Callable[[Operand], Operand]) -> Chain:
        return Chain(tuple(step._replace(operand=step.operand and change(step.operand)) for step in self.steps))

    def __add__(self, other: Chain) -> Chain:
        return Chain(self.steps + other.steps)

    def lanes(self, target: Operand, axis: int, *multiples: int) -> int:
        """The most that a thread can take along an axis."""
        dtypes = [each.dtype for each in self.operands if each.strides[axis]]
        return lanes_for([target.dtype, *dtypes], *multiples)

    def real(self, target: Operand) -> str:
        return "double" if any(each.dtype is DataType.s32 for each in (*self.operands, target)) else "float"

    def structs(
        self, target: Operand, extents: Mapping[int, int], lanes: int, arguments: list[str | None]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its form and plan, for a kernel that counts these axes in this order. The operands join `arguments`."""
        patterns: dict[tuple[int, ...], int] = {}

        def place(each: Operand) -> tuple[int, ...]:
            arguments.append(each.name)
            strides = tuple(each.strides[axis] * (extent > 1) for axis, extent in extents.items())
            axes = sum(bool(stride) << i for i, stride in enumerate(strides))
            is_packed = strides[:1] == (1,) and lanes_for([each.dtype], *strides[1:]) >= lanes
            return (
                len(arguments) - 1,
                constant(each.dtype),
                patterns.setdefault(strides, len(patterns)),
                axes,
                is_packed,
            )

        steps = [(constant(s.kind), constant(s.algorithm), place(s.operand) if s.operand else ()) for s in self.steps]
        form = {"lanes": lanes, "count": len(steps), "target": place(target), "steps": steps}
        return form, {"patterns": list(patterns), "numbers": [step.numbers for step in self.steps]}
