"""The launches that store a chain over a shape, or sum it."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from adapter.core.protocols import require
from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.launch import Launch, Step, scratch
from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import (
    THREADS,
    Team,
    blocks_for,
    ceil_div,
    divisor,
    power_of_two,
    team,
    threads_to_fill,
    turns_for,
    width_of,
)

_BLOCKS_OF_SUMS = 4  # for each multiprocessor
_LONG_CHAIN = 6  # operands; one with more has enough loads in flight, and no registers to spare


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
