"""Add or multiply two tensors, broadcasting their logical shapes as NumPy does."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from adapter.core.arrays import Constant
from adapter.core.call import Operation, call
from adapter.core.memory import view
from adapter.core.problem import Descs, Direction, check, check_desc, one_of, real
from adapter.layout import MemoryDesc
from adapter.layout.data_type import FLOATS
from adapter.primitives.sources import ManySources, numbered


@dataclass(frozen=True, slots=True)
class Broadcast(ManySources):
    """dst = src0 + src1, or src0 * src1. It has the format of the larger."""

    srcs: Sequence[MemoryDesc]
    algorithm: str  # "add" or "multiply"
    dtype: object = None  # of dst
    _dst: MemoryDesc = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._check_sources()
        one_of("algorithm", self.algorithm, ("add", "multiply"))
        check(len(self.srcs) == 2, f"{self.algorithm} takes two sources, not {len(self.srcs)}")
        for name, desc in numbered(self.srcs).items():
            check_desc(name, desc, FLOATS)
        pairs = list(zip(*map(self._aligned, self.srcs), strict=True))
        check(all(a == b or 1 in (a, b) for a, b in pairs), f"shapes {self._shapes} do not broadcast")
        larger = max(self.srcs, key=lambda desc: (desc.ndim, desc.size))
        self._set(_dst=larger.replace(shape=[b if a == 1 else a for a, b in pairs], dtype=self.dtype))

    def _aligned(self, desc: MemoryDesc) -> tuple[int, ...]:
        return (1,) * (max(each.ndim for each in self.srcs) - desc.ndim) + desc.shape

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        inputs, outputs = ManySources.arguments(self, direction)
        return inputs | (numbered(self.srcs) if self.algorithm == "multiply" else {}), outputs

    def in_place(self, output: str) -> Collection[str]:
        return numbered(self.srcs) if output == "dst" else ()


_BROADCAST = Operation(lambda descs, *options: Broadcast(tuple(descs.values()), *options))


def _combine(algorithm: str, a: Any, b: Any, *rest: Any) -> Any:
    dtype = None
    if isinstance(b, Real):
        tensor = view(a)
        b, dtype = np.full((1,) * tensor.ndim, real("b", b, finite=False), np.float32).view(Constant), tensor.dtype
    return call(_BROADCAST, {"src0": a, "src1": b}, (algorithm, dtype), *rest)


def add(a: Any, b: Any, *, engine: str | None = None, out: Any = None, layout: object = None) -> Any:
    """a + b, broadcast. `b` may be a number."""
    return _combine("add", a, b, engine, out, layout)


def multiply(a: Any, b: Any, *, engine: str | None = None, out: Any = None, layout: object = None) -> Any:
    """a * b, broadcast. `b` may be a number."""
    return _combine("multiply", a, b, engine, out, layout)
