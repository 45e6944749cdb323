"""The table of built-in operators.

An operator is a function that checks its `Arguments` and returns a lowering, which later states the work in a trace.
So a whole net's arguments are checked before any of it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from adapter.caffe2.definition import Arguments
from adapter.caffe2.trace import Operand

Lowering = Callable[..., Operand | Sequence[Operand]]  # of the trace and the inputs
MANY = range(1, 2**31)


@dataclass(frozen=True)
class Eager:
    """In place of a lowering: a function of arrays that is called in every run, outside the graph."""

    function: Callable[..., Any]


Builder = Callable[[Arguments], Lowering | Eager]


class Entry(NamedTuple):
    build: Builder
    inputs: Collection[int]
    outputs: Collection[int]


TABLE: dict[str, Entry] = {}


def operator(*types: str, inputs: Collection[int] = (1,), outputs: Collection[int] = (1,)) -> Callable[[Any], Any]:
    """Enter a builder under these names, with the counts of inputs and outputs that it allows."""

    def enter(build: Builder) -> Builder:
        TABLE.update(dict.fromkeys(types, Entry(build, inputs, outputs)))
        return build

    return enter
