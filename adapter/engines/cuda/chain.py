"""Builds a chain of pointwise steps, and the launches that store it or sum it over a shape."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from adapter.core.protocols import require
from adapter.engines.cuda.formats import strides_of
from adapter.engines.cuda.launch import BUSY_BLOCKS, Launch, Step, blocks_for, ceil_div, divisor, scratch, team
from adapter.engines.cuda.sources import constant
from adapter.layout import DataType, MemoryDesc

_MOST_SPLITS = 256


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

    def struct(self, target: Operand, axes: Sequence[int], arguments: list[str | None]) -> dict[str, Any]:
        """For a kernel that counts these axes, in this order. The operands' names are added to `arguments`."""
        patterns: dict[tuple[int, ...], int] = {}

        def place(each: Operand) -> tuple[int, int, int]:
            arguments.append(each.name)
            pattern = patterns.setdefault(tuple(each.strides[axis] for axis in axes), len(patterns))
            return len(arguments) - 1, constant(each.dtype), pattern

        steps = [
            (constant(kind), constant(algorithm), place(other) if other else (), alpha, beta)
            for kind, other, alpha, beta, algorithm in self.steps
        ]
        fields = {"rank": len(axes), "count": len(steps), "target": place(target), "steps": steps}
        return fields | {"patterns": list(patterns)}


def _merged(shape: Sequence[int], operands: list[Operand], lead: Operand) -> dict[int, int]:
    """Extents by axis, the fastest in `lead` first. Axes that all operands run through as one are one."""
    extents: dict[int, int] = {}
    for axis in sorted(range(len(shape)), key=lambda axis: (not lead.strides[axis], lead.strides[axis], -axis)):
        inner = next(reversed(extents), None)
        if shape[axis] == 1:
            continue
        if inner is not None and all(each.strides[axis] == each.strides[inner] * extents[inner] for each in operands):
            extents[inner] *= shape[axis]
        else:
            extents[axis] = shape[axis]
    most = constant("max_axes")
    require(len(extents) <= most, f"the tensors differ in their order or sizes along more than {most} axes")
    return extents


def _fields(
    chain: Chain, shape: Sequence[int], target: Operand, lead: Operand, arguments: list[str | None]
) -> tuple[str, dict[int, int], dict[str, Any]]:
    """The variant, the extents with the first in quads, and the plan's fields."""
    operands = [*chain.operands, target]
    extents, types = _merged(shape, operands, lead), {each.dtype for each in operands}
    variant = "wide" if DataType.s32 in types else "f32" if types == {DataType.f32} else "mixed"
    width = next(iter(extents.values()), 1)
    extents |= {axis: ceil_div(width, 4) for axis in list(extents)[:1]}
    struct = chain.struct(target, list(extents), arguments)
    return variant, extents, {"width": width, "extents": list(map(divisor, extents.values())), "chain": struct}


def store(chain: Chain, shape: Sequence[int], target: Operand) -> list[Step]:
    arguments: list[str | None] = []
    variant, extents, fields = _fields(chain, shape, target, target, arguments)
    count = prod(extents.values())
    return [Launch("pointwise.map", variant, blocks_for(count), arguments, "pointwise", count=count, **fields)]


def sums(
    chain: Chain, shape: Sequence[int], target: Operand, factor: float = 1.0, lost: str | None = None
) -> list[Step]:
    """target = factor * the sum along the axes where it repeats. `lost` gets what rounding took from that."""
    arguments = ["partial sums", lost]
    variant, extents, fields = _fields(chain, shape, target, chain.operands[0], arguments)
    summed = [not target.strides[axis] for axis in extents]
    count, terms = (
        prod(size for size, is_summed in zip(extents.values(), summed, strict=True) if is_summed == side)
        for side in (False, True)
    )
    size, step = team(terms, 1 if not summed or summed[0] else next(iter(extents.values())))
    blocks = blocks_for(count * size)
    splits = max(1, min(BUSY_BLOCKS // max(blocks, 1), terms // (8 * size), _MOST_SPLITS))
    fields |= {"count": count, "terms": terms, "splits": splits, "factor": factor, "team": (size, step)}
    fields["summed"] = sum(is_summed << i for i, is_summed in enumerate(summed))
    return [
        scratch("partial sums", 32 * count * splits * (splits > 1)),
        Launch("pointwise.sum", variant, blocks * splits, arguments, "pointwise", **fields),
        Launch("pointwise.join_splits", variant, blocks_for(count) * (splits > 1), arguments, "pointwise", **fields),
    ]
