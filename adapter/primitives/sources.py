"""What the primitives with a list of sources share. The sources are the arguments src0, src1 and so on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from adapter.core.problem import BOTH_WAYS, FORWARD, Descs, Direction, Problem, check, check_desc
from adapter.layout import DataType, MemoryDesc
from adapter.layout.data_type import FLOATS, INTEGERS, require_data_type


def numbered(sources: Any) -> dict[str, Any]:
    check(isinstance(sources, list | tuple) and sources, "the sources must be a list or tuple, and not an empty one")
    return {f"src{i}": source for i, source in enumerate(sources)}


class ManySources(Problem):
    __slots__ = ()
    srcs: Sequence[MemoryDesc]
    dtype: Any
    _dst: MemoryDesc

    def _check_sources(self) -> None:
        """The result's type is by default the sources', or f32 if they differ."""
        for name, desc in numbered(self.srcs).items():
            check_desc(name, desc, (*FLOATS, *INTEGERS))
        types = {desc.dtype for desc in self.srcs}
        dtype = (
            require_data_type(self.dtype)
            if self.dtype is not None
            else types.pop()
            if len(types) == 1
            else DataType.f32
        )
        check(dtype is not DataType.bin, "the result cannot be bin")
        self._set(srcs=tuple(self.srcs), dtype=dtype)

    @property
    def _shapes(self) -> str:
        return ", ".join(str(desc.shape) for desc in self.srcs)

    @property
    def directions(self) -> tuple[Direction, ...]:
        return BOTH_WAYS if self._dst.dtype.is_float and any(desc.dtype.is_float for desc in self.srcs) else FORWARD

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        sources = numbered(self.srcs)
        if direction.is_forward:
            return sources, {"dst": self._dst}
        return {"diff_dst": self._dst}, {
            f"diff_{name}": each.replace() for name, each in sources.items() if each.dtype.is_float
        }
