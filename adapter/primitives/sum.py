"""A scaled sum of tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from adapter.core.call import Operation, call
from adapter.core.problem import check, real
from adapter.layout import MemoryDesc
from adapter.primitives.sources import ManySources, numbered


@dataclass(frozen=True, slots=True)
class Sum(ManySources):
    """dst = the sum of scales[i] * srcs[i]. It has the first one's format; integers round and saturate."""

    srcs: Sequence[MemoryDesc]
    scales: Sequence[float] | None = None
    dtype: object = None  # of dst
    _dst: MemoryDesc = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._check_sources()
        check(len({desc.shape for desc in self.srcs}) == 1, f"the shapes must be the same, but are {self._shapes}")
        given = [1.0] * len(self.srcs) if self.scales is None else self.scales
        scales = tuple(real("a scale", each) for each in given) if isinstance(given, Iterable) else ()
        check(len(scales) == len(self.srcs), f"{len(self.srcs)} sources need as many scales, not {self.scales!r}")
        self._set(scales=scales, _dst=self.srcs[0].replace(dtype=self.dtype))

    def in_place(self, output: str) -> Collection[str]:
        return numbered(self.srcs)


_SUM = Operation(lambda descs, *options: Sum(tuple(descs.values()), *options))


def sum(
    xs: Sequence[Any],
    scales: Sequence[float] | None = None,
    *,
    dtype: object = None,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """Add tensors of one shape, in any layouts and types. `out` may be one of them."""
    return call(_SUM, numbered(xs), (scales, dtype), engine, out, layout)
