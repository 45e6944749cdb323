"""Problem: what a primitive computes, apart from any data, and the checks that problems share."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Collection
from enum import StrEnum
from typing import Any

from adapter.core.quant import Quant
from adapter.errors import InvalidArgument
from adapter.layout import DataType, MemoryDesc

MAX_OPTION = 2**31 - 1
_LARGEST_F32 = 3.4028235e38


class Direction(StrEnum):
    forward_inference = "forward_inference"
    forward_training = "forward_training"
    backward = "backward"
    backward_data = "backward_data"
    backward_weights = "backward_weights"

    @property
    def is_forward(self) -> bool:
        return self in FORWARD


FORWARD = (Direction.forward_inference, Direction.forward_training)
BOTH_WAYS = (*FORWARD, Direction.backward)
Descs = dict[str, MemoryDesc]
NOTHING = MemoryDesc((0,), DataType.u8)  # the workspace of a problem whose backward pass needs none


class Problem:
    """A frozen, hashable statement of one computation. Subclasses are dataclasses that check their fields."""

    __slots__ = ()

    @property
    def directions(self) -> tuple[Direction, ...]:
        return BOTH_WAYS

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        """What it reads and what it writes, by name. The gradient of `x` is `diff_x`."""
        raise NotImplementedError

    def _split_shape(self, name: str) -> tuple[int, ...] | None:
        """An argument's shape in groups. It may have been packed that way, for another implementation."""
        return None

    def in_place(self, output: str) -> Collection[str]:
        """The inputs whose memory this output may be."""
        return ()

    def honours(self, name: str, quant: Quant) -> bool:
        """Whether the result is right for an argument whose framework gives it this scale and zero point."""
        return False

    def result_quant(self, source: Quant | None) -> Quant | None:
        """The scale and zero point of `dst`, given those of the first input."""
        return None

    def _set(self, **fields: Any) -> None:
        """Store normalised fields, so that equal problems are equal however they were spelt."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)


def is_activation(name: str) -> bool:
    """Whether `layout=` applies to an argument; it never does to weights."""
    return name.removeprefix("diff_").startswith(("src", "dst", "residual", "indices"))


def check(condition: object, message: str) -> None:
    if not condition:
        raise InvalidArgument(message)


def check_desc(name: str, desc: object, dtypes: Collection[DataType], ranks: Collection[int] | None = None) -> None:
    if not isinstance(desc, MemoryDesc):
        raise InvalidArgument(f"{name} must be a MemoryDesc, not {type(desc).__name__}")
    check(desc.dtype in dtypes, f"{name} is {desc.dtype}, but must be one of {', '.join(dtypes)}")
    if ranks is not None and desc.ndim not in ranks:
        wanted = " to ".join(map(str, sorted({min(ranks), max(ranks)})))
        raise InvalidArgument(f"{name} must have rank {wanted}, but shape {desc.shape} has rank {desc.ndim}")


def whole(name: str, value: Any, minimum: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgument(f"{name} must be an integer, not {value!r}") from None
    check(minimum <= number <= MAX_OPTION, f"{name} must be from {minimum} to {MAX_OPTION}, not {number}")
    return number


def real(name: str, value: Any, finite: bool = True) -> float:
    """A number; past the range of f32 it counts as infinite."""
    number: Any = value if isinstance(value, numbers.Real) else math.nan
    in_range = abs(number) <= _LARGEST_F32
    check(in_range or (number == number and not finite), f"{name} must be a {'finite ' * finite}number, not {value!r}")
    return float(number) if in_range else math.inf if number > 0 else -math.inf


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgument(f"unknown {name} {value!r}: choose from {', '.join(choices)}")
    return str(value)


def logical_axis(axis: Any, shape: tuple[int, ...]) -> int:
    axis = whole("axis", axis, -MAX_OPTION)
    check(-len(shape) <= axis < len(shape), f"axis {axis} is out of range for shape {shape}")
    return int(axis % len(shape))
