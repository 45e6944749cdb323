"""One side of a reorder's tile, which takes loops from the nest until it is long enough."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import Any

from adapter.engines.cpu.library import constant
from adapter.engines.cpu.tiling import ceil_div, even_piece
from adapter.layout.loops import Loop


@dataclass
class Side:
    """The loops inside one side of a tile, innermost first."""

    name: str
    loops: list[Loop] = field(default_factory=list)
    steps: list[dict[str, Any]] = field(default_factory=list)  # the loop from tile to tile, if the last one is cut
    pieces: dict[int, int] = field(default_factory=dict)  # to follow, by a loop's stride in the destination

    @property
    def size(self) -> int:
        return prod(loop.extent for loop in self.loops)

    def take(self, loop: Loop, most: int) -> None:
        room = max(most // self.size, 1)
        piece = loop.extent if loop.extent <= room * 1.5 else even_piece(loop.extent, room, 16 if room >= 32 else 1)
        if piece < loop.extent:
            step = (ceil_div(loop.extent, piece), *(stride * piece for stride in loop[1:]))
            last = ((loop.extent - 1) % piece + 1) * self.size
            self.steps.append({"step": step, "cuts": constant(self.name), "last": last})
        self.loops.append(loop._replace(extent=piece))

    def follow(self, loop: Loop, most: int) -> None:
        """Sharing out a loop as the leader does is worth a tile of several times the usual size."""
        followed = self.pieces.get(loop.dst, 0) * self.size
        self.take(loop, followed if 0 < followed <= 4 * most else most)

    def grow(self, free: list[Loop], most: int, stride: str = "", unit: int = 1) -> None:
        """Take loops from `free`: those that keep one `stride` contiguous, or without one, any."""
        while not self.steps and self.size * 2 <= most:
            loop = next((each for each in free if not stride or getattr(each, stride) == self.size * unit), None)
            if loop is None:
                return
            free.remove(loop)
            (self.take if stride else self.follow)(loop, most)

    def give_back_steps(self, free: list[Loop]) -> None:
        """Cut its last loop into equal pieces, if those are not much shorter, so that another side can take several."""
        if not self.steps:
            return
        cut, (step,) = self.loops[-1], self.steps
        extent = (step["step"][0] - 1) * cut.extent + step["last"] * cut.extent // self.size
        piece = max(n for n in range(1, cut.extent + 1) if extent % n == 0)
        if 3 * piece >= cut.extent:
            self.loops[-1], self.steps = cut._replace(extent=piece), []
            free.insert(0, Loop(extent // piece, *(stride * piece for stride in cut[1:])))

    def step(self, stride: str) -> int:
        """From each offset to the next, or 0 if that varies."""
        steps = [getattr(loop, stride) for loop in self.loops]
        follow_on = all(steps[i + 1] == steps[i] * loop.extent for i, loop in enumerate(self.loops[:-1]))
        return steps[0] if steps and follow_on else 0

    def offsets(self, stride: str) -> list[int]:
        offsets = [0]
        for loop in self.loops:
            offsets = [i * getattr(loop, stride) + offset for i in range(loop.extent) for offset in offsets]
        return offsets
