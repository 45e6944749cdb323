"""Softmax."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from adapter.core.call import Operation, call
from adapter.core.problem import Descs, Direction, Problem, check_desc, logical_axis
from adapter.layout import MemoryDesc
from adapter.layout.data_type import FLOATS


@dataclass(frozen=True, slots=True)
class Softmax(Problem):
    """dst = exp(src - its maximum along `axis`), over the sum of those along it."""

    src: MemoryDesc
    axis: int = 1

    def __post_init__(self) -> None:
        check_desc("src", self.src, FLOATS)
        self._set(axis=logical_axis(self.axis, self.src.shape))

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        dense = self.src.replace()
        if direction is Direction.backward:
            return {"dst": dense, "diff_dst": dense}, {"diff_src": dense}
        return {"src": self.src}, {"dst": dense}

    def in_place(self, output: str) -> Collection[str]:
        return ("src", "diff_dst")


_SOFTMAX = Operation(lambda descs, axis: Softmax(descs["src"], axis))


def softmax(x: Any, axis: int = 1, *, engine: str | None = None, out: Any = None, layout: object = None) -> Any:
    """Softmax along a logical axis."""
    return call(_SOFTMAX, {"src": x}, (axis,), engine, out, layout)
