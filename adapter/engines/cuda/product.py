"""States one implicit GEMM: target(row, column) = chain(sum over depth of source(row, depth) * weights(depth, column)).

A row and a depth are each a lead index and up to three spatial ones. A product's chain runs over the axes (the row's
lead, group, column, pixel, split).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from adapter.core.protocols import require
from adapter.engines.cuda.chain import Chain, Operand
from adapter.engines.cuda.launch import Launch
from adapter.engines.cuda.sources import Fields, constant
from adapter.engines.cuda.threads import divisor
from adapter.layout import DataType
from adapter.primitives.window import Axis

LEAD, GROUP, COLUMN, PIXEL, SPLIT = range(5)
NO_STRIDE = 2**62  # of an axis with one step: the slowest, and a multiple of any pack

Launcher = Callable[[Chain, Operand], Launch]  # given what to do with the sums, and their target


class Run(NamedTuple):
    """`extent` steps, each moving this far in the source and the weights."""

    extent: int
    source: int = 0
    weights: int = 0


_ONCE = Run(1)


class Walk(NamedTuple):
    """One spatial axis: row r and tap t read the source at r * row_step + t * tap_step - before, if that is inside."""

    size: int = 1
    before: int = 0
    rows: int = 1
    row_step: int = 0
    taps: int = 1
    tap_step: int = 0
    source: int = 0  # the stride of a position
    weights: int = 0  # of a tap
    pixels: int = 0  # of a row, in the target's pixels

    @property
    def may_leave(self) -> bool:
        """Whether some position is outside the source."""
        reach = (self.taps - 1) * self.tap_step
        return min(reach, 0) < self.before or (self.rows - 1) * self.row_step + max(reach, 0) >= self.size + self.before

    @property
    def axis(self) -> Axis:
        """As a window. The taps of a data gradient run backwards, and are turned round."""
        before = self.before - min((self.taps - 1) * self.tap_step, 0)
        return Axis(self.size, self.rows, self.taps, max(self.row_step, 1), max(abs(self.tap_step), 1), before)

    @property
    def tap_weights(self) -> int:
        """From one tap of that window to the next."""
        return self.weights * (-1 if self.tap_step < 0 else 1) * (self.taps > 1)

    @property
    def first_tap(self) -> int:
        return self.weights * (self.taps - 1) * (self.tap_step < 0)


class Factor(NamedTuple):
    name: str
    dtype: DataType
    zero_point: int = 0

    def form(self, lanes: int, along_depth: bool = False, is_copied: bool = False) -> tuple[int, ...]:
        return constant(self.dtype), lanes, self.zero_point != 0, along_depth, is_copied


class Digit(NamedTuple):
    """One index of a side. `other` is its stride in the target's pixels, or for the depth, in the weights."""

    extent: int
    source: int
    other: int
    step: int = 0
    may_leave: bool = False


class Side:
    """The rows or the depth, counted in the order that is fastest in the source."""

    def __init__(self, lead: Digit, spatial: list[Digit]) -> None:
        self.digits = [lead, *spatial]
        moving = [digit for digit in spatial[::-1] if digit.extent > 1]
        self.lead_is_fastest = lead.extent > 1 and (not moving or lead.source < abs(moving[0].source))
        moving.insert(0 if self.lead_is_fastest else len(moving), lead)
        self.fastest, *self.slower = [digit for digit in moving if digit.extent > 1] or [Digit(1, NO_STRIDE, NO_STRIDE)]
        self.moving = [self.fastest, *self.slower]
        self.count = prod(digit.extent for digit in self.digits)

    def form(self) -> tuple[int, int]:
        return self.lead_is_fastest, sum((digit.extent > 1) << i for i, digit in enumerate(self.digits))

    def fields(self) -> Fields:
        extents, source, other, steps, _ = zip(*self.digits, strict=True)
        return {
            "count": self.count,
            "extents": list(map(divisor, extents)),
            "source": [stride % 2**64 for stride in source],
            "other": other,
            "steps": [step % 2**32 for step in steps[1:]],
        }


class Ending(NamedTuple):
    """What becomes of the sums. A thread takes `lanes` of them along `axis`."""

    chain: Chain
    target: Operand
    axis: int
    lanes: int
    splits: int = 1


@dataclass(frozen=True)
class Product:
    source: Factor
    weights: Factor
    rows: Run
    depth: Run
    columns: Run
    groups: Run = _ONCE
    walks: Sequence[Walk] = ()
    first_weight: int = 0
    first_pixel: int = 0
    overflows: bool = False  # integer sums may pass s32

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        """The rows and the depth."""
        require(all(w.size < 2**31 for w in self.walks), "a spatial axis is past the limit of 2**31 - 1")
        rows = [Digit(w.rows, w.row_step * w.source, w.pixels, w.row_step, w.may_leave) for w in self._three_walks]
        depth = [Digit(w.taps, w.tap_step * w.source, w.weights, w.tap_step, w.may_leave) for w in self._three_walks]
        return Side(Digit(*self.rows[:2], 0), rows), Side(Digit(*self.depth), depth)

    @property
    def _three_walks(self) -> list[Walk]:
        return [*[Walk()] * (3 - len(self.walks)), *self.walks]

    @property
    def first_source(self) -> int:
        return -sum(each.before * each.source for each in self.walks)

    @property
    def pixels(self) -> int:
        return prod(walk.rows for walk in self.walks)

    @property
    def has_every_pixel(self) -> bool:
        """Whether its rows are the target's first pixels, in their order."""
        dense = (prod(each.rows for each in self.walks[i + 1 :]) for i in range(len(self.walks)))
        return not self.first_pixel and all(
            w.rows == 1 or w.pixels == d for w, d in zip(self.walks, dense, strict=True)
        )

    def launch(self, kernel: str, blocks: int, end: Ending, form: Fields, fields: Fields, **options: Any) -> Launch:
        """Adds the ending to its form and plan."""
        arguments: list[str | None] = [self.source.name, self.weights.name]
        extents = self.rows.extent, self.groups.extent, self.columns.extent, self.pixels + self.first_pixel, end.splits
        ordered = {end.axis: extents[end.axis]} | dict(enumerate(extents))
        chain, numbers = end.chain.structs(end.target, ordered, end.lanes, arguments)
        form, fields = form | {"chain": chain, "axes": list(ordered)}, fields | {"chain": numbers}
        sums = "float" if self.source.dtype.is_float else "double" if self.overflows else "int"
        return Launch(kernel, blocks, arguments, form, fields, end.chain.real(end.target), sums, **options)

    def factor_fields(self) -> Fields:
        """What the plan of every kernel that multiplies has."""
        fields = {"source_zero": self.source.zero_point, "weights_zero": self.weights.zero_point}
        fields |= {"first_pixel": self.first_pixel, "first_weight": self.first_weight}
        return fields | {"group_source": self.groups.source, "group_weights": self.groups.weights}

    def matrix_structs(self) -> tuple[Fields, Fields]:
        """What `product_form` and `product_plan` say of the two matrices."""
        (rows, depth), walks = self.sides, self._three_walks
        form = {
            "rows": rows.form(),
            "depth": depth.form(),
            "checked": sum(w.may_leave << i for i, w in enumerate(walks)),
        }
        return form, self.factor_fields() | {
            "sizes": [each.size for each in walks],
            "before": [each.before % 2**32 for each in walks],
            "first_source": self.first_source % 2**64,
            "columns": self.columns.extent,
            "column_stride": self.columns.weights,
            "groups": self.groups.extent,
            "rows": rows.fields(),
            "depth": depth.fields(),
        }


def matrix(name: str, row: int, column: int = 1, dtype: DataType = DataType.f32) -> Operand:
    """An operand of a product that has no groups or pixels."""
    return Operand(name, dtype, (row, 0, column, 0, 0))
