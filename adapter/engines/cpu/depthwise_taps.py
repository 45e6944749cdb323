"""Lists the taps of a depthwise window that has no loop of its own."""

from __future__ import annotations

from itertools import product
from typing import Any

from adapter.engines.cpu.library import Kernel, constant
from adapter.engines.cpu.patch import Patch
from adapter.engines.cpu.tiling import even_piece


def _in_sets(patch: Patch, axis: int, phase: int) -> list[tuple[int, ...]]:
    """Each `struct tap`. Along the width, those that are a stride apart read the same columns for adjacent outputs."""
    taps, stride = sorted(patch.taps_along(axis, phase), key=lambda tap: tap[1]), patch.axes[axis].stride
    if axis < 3:
        return [(*tap, 1) for tap in taps]
    chains: dict[tuple[int, int], list[tuple[int, int, int]]] = {}  # by the offset and place that would come next
    for word, offset, place in taps:
        chain = chains.pop((offset, place), [])
        chain.append((word, offset, place))
        chains[offset + stride, place + stride * patch.pitches[axis]] = chain
    return [
        (*tap, 0 if i % size else min(size, len(chain) - i))
        for chain in chains.values()
        for size in [even_piece(len(chain), constant("most_together"))]
        for i, tap in enumerate(chain)
    ]


def phases_by_axis(kernel: Kernel, patch: Patch) -> list[dict[str, Any]]:
    """Each `struct phase`."""
    tables = [
        [kernel.table("struct tap", _in_sets(patch, i, phase)) for phase in range(len(axis.phases))]
        for i, axis in enumerate(patch.axes)
    ]
    return [
        {"first": firsts, "tap_counts": list(map(len, taps)), "taps": taps}
        for firsts, taps in zip(product(*(range(len(each)) for each in tables)), product(*tables), strict=True)
    ]
