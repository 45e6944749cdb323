"""Fits a program's buffers into one block of memory, so that those which are never needed together share it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

_ALIGNMENT = 256


@dataclass(eq=False)
class Buffer:
    """It is needed from task `first` to task `last`."""

    nbytes: int
    first: int
    last: int
    replaces: list[Buffer] = field(default_factory=list)  # inputs of its writer, which can work in place
    offset: int = 0


def arrange(buffers: Sequence[Buffer]) -> int:
    """Give each its offset, the largest first in the lowest gap, and return the size of the block."""
    shared: dict[Buffer, Buffer] = {}
    for buffer in buffers:
        old = next((shared[each] for each in buffer.replaces if shared[each].last == buffer.first), None)
        shared[buffer] = old or Buffer(-(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT, buffer.first, buffer.last)
        shared[buffer].last = buffer.last
    placed: list[Buffer] = []
    for buffer in sorted(dict.fromkeys(shared.values()), key=lambda each: -each.nbytes):
        rivals = [other for other in placed if other.first <= buffer.last and buffer.first <= other.last]
        for other in sorted(rivals, key=lambda each: each.offset):
            if buffer.offset + buffer.nbytes <= other.offset:
                break
            buffer.offset = max(buffer.offset, other.offset + other.nbytes)
        placed.append(buffer)
    for buffer in buffers:
        buffer.offset = shared[buffer].offset
    return max((buffer.offset + buffer.nbytes for buffer in placed), default=0)
