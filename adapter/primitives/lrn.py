"""Local response normalisation."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from adapter.core.call import Operation, call
from adapter.core.problem import NOTHING, Descs, Direction, Problem, real, whole
from adapter.layout import MemoryDesc
from adapter.layout.data_type import FLOATS
from adapter.primitives.window import check_image


@dataclass(frozen=True, slots=True)
class LRN(Problem):
    """dst = src / (k + alpha / n * sum of squares in the window) ** beta.

    The window is `size` channels, or within a channel, `size` along each spatial axis; n is its whole count.
    """

    src: MemoryDesc
    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0
    _: KW_ONLY
    within_channel: bool = False
    extra_before: bool = False  # where an even window has its odd tap: Paddle and PyTorch have it before the centre

    def __post_init__(self) -> None:
        check_image("src", self.src, FLOATS, range(3 if self.within_channel else 2, 6))
        numbers = {name: real(name, getattr(self, name)) for name in ("alpha", "beta", "k")}
        self._set(size=whole("size", self.size), **numbers)

    @property
    def _axes(self) -> range:
        return range(2, self.src.ndim) if self.within_channel else range(1, 2)

    @property
    def _scaled_alpha(self) -> float:
        return float(self.alpha / self.size ** len(self._axes))

    def _reach(self, axis: int) -> tuple[int, int]:
        """How many taps before and after the centre can fall inside an axis."""
        before = (self.size - (not self.extra_before)) // 2
        return min(before, self.src.shape[axis] - 1), min(self.size - 1 - before, self.src.shape[axis] - 1)

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        # The workspace is empty: summing the windows again is faster than writing the sums and reading them back.
        dense, workspace = (
            self.src.replace(),
            {} if direction is Direction.forward_inference else {"workspace": NOTHING},
        )
        if direction is Direction.backward:
            return {"src": self.src, "diff_dst": dense, **workspace}, {"diff_src": dense}
        return {"src": self.src}, {"dst": dense, **workspace}


_LRN = Operation(lambda descs, within, *options: LRN(descs["src"], *options, within_channel=within))


def lrn(
    x: Any,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 1.0,
    *,
    within_channel: bool = False,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """x / (k + alpha / n * sum of squares in the window) ** beta. An even window has its odd tap after the centre."""
    return call(_LRN, {"src": x}, (within_channel, size, alpha, beta, k), engine, out, layout)
