"""Channel shuffle, along any axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from adapter.core.call import Operation, call
from adapter.core.problem import BOTH_WAYS, FORWARD, Descs, Direction, Problem, check, check_desc, logical_axis, whole
from adapter.core.quant import Quant
from adapter.layout import MemoryDesc
from adapter.layout.data_type import FLOATS, INTEGERS


@dataclass(frozen=True, slots=True)
class Shuffle(Problem):
    """Views the axis as (groups, size / groups), and transposes that."""

    src: MemoryDesc
    groups: int
    axis: int = 1

    def __post_init__(self) -> None:
        check_desc("src", self.src, (*FLOATS, *INTEGERS))
        axis, groups = logical_axis(self.axis, self.src.shape), whole("groups", self.groups)
        check(
            self.src.shape[axis] % groups == 0, f"axis {axis} of {self.src.shape} does not divide into {groups} groups"
        )
        self._set(axis=axis, groups=groups)

    @property
    def directions(self) -> tuple[Direction, ...]:
        return BOTH_WAYS if self.src.dtype.is_float else FORWARD

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        dense = self.src.replace()
        return (
            ({"src": self.src}, {"dst": dense}) if direction.is_forward else ({"diff_dst": dense}, {"diff_src": dense})
        )

    def honours(self, name: str, quant: Quant) -> bool:
        return True

    def result_quant(self, source: Quant | None) -> Quant | None:
        return source


_SHUFFLE = Operation(lambda descs, *options: Shuffle(descs["src"], *options))


def shuffle(
    x: Any, groups: int, axis: int = 1, *, engine: str | None = None, out: Any = None, layout: object = None
) -> Any:
    """View a logical axis as (groups, size / groups), and transpose that."""
    return call(_SHUFFLE, {"src": x}, (groups, axis), engine, out, layout)
