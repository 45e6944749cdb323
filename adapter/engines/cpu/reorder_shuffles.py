"""The table by which reorder_shuffled.c picks each vector of a row out of a few windows of the source."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

from adapter.engines.cpu.library import Kernel
from adapter.engines.cpu.reorder_side import Side
from adapter.layout.loops import Nest


class Shuffles:
    """For rows whose columns are runs of the nest's first loop, each with its padding."""

    def __init__(self, nest: Nest, columns: Side, lanes: int) -> None:
        run = [i * nest.loops[0].src for i in range(nest.loops[0].extent)]
        row: list[int | None] = []  # offsets in the source
        for start in columns.offsets("src"):
            row += [start + at for at in run] + [None] * nest.padding
        self._nest, self._lanes = nest, lanes
        self._vectors = [row[i : i + lanes] for i in range(0, len(row), lanes)]
        self._windows = [self._cover(vector) for vector in self._vectors]
        self.steps = max(map(len, self._windows))

    def _cover(self, vector: Sequence[int | None]) -> list[int]:
        starts: list[int] = []
        for offset in sorted(each for each in vector if each is not None):
            if not starts or offset >= starts[-1] + self._lanes:
                starts.append(offset)
        return starts

    def table(self, kernel: Kernel) -> Any:
        """Its `struct shuffles`. Every vector takes as many steps, so that the processor can predict the loop."""
        windows, picks = [], []
        for vector, starts in zip(self._vectors, self._windows, strict=True):
            own = [-1] * (self.steps * self._lanes)
            for lane, offset in enumerate(vector):
                if offset is not None:
                    step = bisect_right(starts, offset) - 1
                    own[step * self._lanes + lane] = offset - starts[step]
            windows += starts + (starts[-1:] or [0]) * (self.steps - len(starts))
            picks += own
        tables = {"windows": kernel.table("int64_t", windows), "picks": kernel.table("int8_t", picks)}
        last = self._nest.src + sum(max((loop.extent - 1) * loop.src, 0) for loop in self._nest.loops)
        sizes = {"steps": self.steps, "reach": max(windows) + self._lanes, "limit": last + 1}
        return kernel.table("struct shuffles", [sizes | tables])
