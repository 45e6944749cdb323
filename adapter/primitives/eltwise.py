"""Eltwise: one function of each element."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from adapter.core.call import Operation, call
from adapter.core.problem import BOTH_WAYS, FORWARD, Descs, Direction, Problem, check_desc
from adapter.core.quant import Quant
from adapter.layout import MemoryDesc
from adapter.layout.data_type import FLOATS, INTEGERS
from adapter.primitives.algorithms import eltwise_parameters


@dataclass(frozen=True, slots=True)
class Eltwise(Problem):
    """dst = f(src). Only relu takes integers. The backward pass reads src, so an in-place pass has none."""

    src: MemoryDesc
    algorithm: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        alpha, beta = eltwise_parameters(self.algorithm, self.alpha, self.beta)
        check_desc(
            f"the src of {self.algorithm}", self.src, (*FLOATS, *INTEGERS) if self.algorithm == "relu" else FLOATS
        )
        self._set(alpha=alpha, beta=beta)

    @property
    def directions(self) -> tuple[Direction, ...]:
        return BOTH_WAYS if self.src.dtype.is_float else FORWARD

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        dense = self.src.replace()
        if direction is Direction.backward:
            return {"src": self.src, "diff_dst": dense}, {"diff_src": dense}
        return {"src": self.src}, {"dst": dense}

    def in_place(self, output: str) -> Collection[str]:
        return ("src", "diff_dst")

    def honours(self, name: str, quant: Quant) -> bool:
        return quant._keeps_sign

    def result_quant(self, source: Quant | None) -> Quant | None:
        return source


_ELTWISE = Operation(lambda descs, *options: Eltwise(descs["src"], *options))


def eltwise(
    x: Any,
    algorithm: str,
    alpha: float | None = None,
    beta: float | None = None,
    *,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """Apply an algorithm such as "tanh" or "gelu" to each element. `out` may be `x`."""
    return call(_ELTWISE, {"src": x}, (algorithm, alpha, beta), engine, out, layout)


def relu(x: Any, *, engine: str | None = None, out: Any = None, layout: object = None) -> Any:
    """max(x, 0), which keeps NaN."""
    return call(_ELTWISE, {"src": x}, ("relu",), engine, out, layout)
