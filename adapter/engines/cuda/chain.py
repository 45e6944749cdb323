"""Builds a chain of pointwise steps, and the launches that store it or sum it over a shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from adapter.core.protocols import require
from adapter.engines.cuda.formats import strides_of
from adapter.engines.cuda.launch import Launch, Step, scratch
from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import (
    THREADS,
    Team,
    blocks_for,
    ceil_div,
    divisor,
    lanes_for,
    power_of_two,
    team,
    threads_to_fill,
    turns_for,
    width_of,
)
from adapter.layout import DataType, MemoryDesc

_BLOCKS_OF_SUMS = 4  # for each multiprocessor
_LONG_CHAIN = 6  # operands; one with more has enough loads in flight, and no registers to spare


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


class _Pointwise:
    """A chain over a shape, whose threads go through memory as `lead` does."""

    def __init__(self, chain: Chain, shape: Sequence[int], target: Operand, lead: Operand, *first: str | None) -> None:
        extents = _merged(shape, [*chain.operands, target], lead)
        self.arguments, self.real = list(first), chain.real(target)
        self.lanes, self.width = 1, width_of(lead.dtype)
        for axis in list(extents)[:1]:
            self.lanes = chain.lanes(lead, axis, extents[axis])
        form, numbers = chain.structs(target, extents, self.lanes, self.arguments)
        self.packs = {axis: size // (1 if i else self.lanes) for i, (axis, size) in enumerate(extents.items())}
        self.form = {"rank": len(extents), "chain": form}
        self.fields = {"extents": list(map(divisor, self.packs.values())), "chain": numbers}
        self.most_turns = 1 if len(chain.operands) > _LONG_CHAIN else 8

    def launch(self, name: str, blocks: int, form: dict[str, Any], **fields: Any) -> Launch:
        return Launch(f"pointwise.{name}", blocks, self.arguments, self.form | form, self.fields | fields, self.real)


def store(chain: Chain, shape: Sequence[int], target: Operand) -> list[Step]:
    work = _Pointwise(chain, shape, target, target)
    count = prod(work.packs.values())
    turns = turns_for(count, work.lanes, work.width, work.most_turns)
    return [work.launch("map", blocks_for(ceil_div(count, turns)), {"turns": turns}, count=count)]


class Second(NamedTuple):
    """Another sum of the same pass, into an argument that is laid out as the first target is."""

    name: str
    chain: Chain | None = None  # with none, it is the variance of the first's terms
    lost: str | None = None  # beside a variance, gets what rounding took from the mean


def sums(
    chain: Chain,
    shape: Sequence[int],
    target: Operand,
    denominator: int = 1,
    second: Second | None = None,
    after: Chain | None = None,
) -> list[Step]:
    """target = after(the sum along the axes where it repeats / denominator)."""
    lead, both = chain.operands[0], chain + (second.chain if second and second.chain else Chain())
    others = (second.lost, second.name) if second else (None, None)
    work = _Pointwise(both + (after or Chain()), shape, target, lead, "partial sums", *others)
    if target.dtype.is_integer:  # f32 could round a mean to a tie
        work.real = "double"
    summed = [not target.strides[axis] for axis in work.packs]
    count, terms = (
        prod(size for size, is_summed in zip(work.packs.values(), summed, strict=True) if is_summed == side)
        for side in (False, True)
    )
    turns = turns_for(count * terms, work.lanes, work.width, work.most_turns)
    if turns > 1 and len(both.operands) == 1 and not second:  # nothing is written to keep the memory busy
        turns = 8
    is_kept = bool(summed) and not summed[0]
    share = min(max(count * terms // threads_to_fill(_BLOCKS_OF_SUMS), 16), 64)
    threads = team(terms, next(iter(work.packs.values())) if is_kept else 1, work.lanes * work.width, share)
    turns = min(turns, power_of_two(ceil_div(terms, threads.size)))
    blocks = blocks_for(count * threads.size)
    waves = _BLOCKS_OF_SUMS * (1 if second or work.lanes > 4 else 4)  # a block ends by joining each of its lanes
    splits = max(1, min(threads_to_fill(waves) // THREADS // max(blocks, 1), terms // (16 * threads.size)))
    kind = "no_second" if not second else "other_term" if second.chain else "variance"
    form: dict[str, Any] = {"summed": sum(is_summed << i for i, is_summed in enumerate(summed)), "turns": turns}
    form |= {"term_steps": len(chain.steps), "other_steps": len(both.steps), "second": constant(kind)}
    form |= {"is_split": splits > 1, "team": threads, "joins_turns": lead.dtype.bits == 16 and kind != "variance"}
    fields = {"count": count, "terms": terms, "splits": divisor(splits)}
    fields |= {"factor": 1 / denominator, "denominator": denominator}
    if splits == 1:
        work.arguments[0] = None
        return [work.launch("sum", blocks, form, **fields)]
    joiners = Team(THREADS if splits > THREADS // 2 else 32, 1)
    return [
        scratch("partial sums", 8 * count * work.lanes * splits * (1 + bool(second))),
        work.launch("sum", blocks * splits, form, **fields),
        work.launch("join_splits", blocks_for(joiners.size * count), form | {"team": joiners}, **fields),
    ]
