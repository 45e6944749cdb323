"""Concatenation."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from adapter.core.call import Operation, call
from adapter.core.problem import Descs, Direction, check, logical_axis
from adapter.layout import MemoryDesc
from adapter.layout.loops import Nest, plan_part
from adapter.primitives.sources import ManySources, numbered


@dataclass(frozen=True, slots=True)
class Concat(ManySources):
    """dst = the sources, one after another along `axis`. It has the first one's format."""

    srcs: Sequence[MemoryDesc]
    axis: int = 1
    dtype: object = None  # of dst
    _dst: MemoryDesc = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._check_sources()
        first = self.srcs[0]
        axis = logical_axis(self.axis, first.shape)
        others = {(desc.ndim, desc.shape[:axis], desc.shape[axis + 1 :]) for desc in self.srcs}
        check(len(others) == 1, f"the shapes must agree on all but axis {axis}, but are {self._shapes}")
        shape = (*first.shape[:axis], sum(desc.shape[axis] for desc in self.srcs), *first.shape[axis + 1 :])
        self._set(axis=axis, _dst=first.replace(shape=shape, dtype=self.dtype))

    def _copies(self, direction: Direction, descs: Descs) -> Iterator[tuple[str, str, list[Nest]]]:
        """For each source: what is read, what is written, and the loops between them when they lie as `descs` say."""
        start = 0
        for i, count in enumerate(desc.shape[self.axis] for desc in self.srcs):
            src, dst = (f"src{i}", "dst") if direction.is_forward else ("diff_dst", f"diff_src{i}")
            if dst in descs:
                starts = (0, start) if direction.is_forward else (start, 0)
                yield src, dst, plan_part(descs[src], descs[dst], self.axis, *starts, count)
            start += count


_CONCAT = Operation(lambda descs, *options: Concat(tuple(descs.values()), *options))


def concat(
    xs: Sequence[Any],
    axis: int = 1,
    *,
    dtype: object = None,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """Join tensors of any layouts along a logical axis. If their types differ, the result is by default f32."""
    return call(_CONCAT, numbered(xs), (axis, dtype), engine, out, layout)
