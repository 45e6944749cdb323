"""Cuts the weights of a direct convolution into chunks that stay in the first-level cache."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

from adapter.engines.cpu.library import Kernel
from adapter.engines.cpu.patch import Patch, Sweep
from adapter.engines.cpu.tiling import ceil_div, even_piece

_RESUMING = 8  # words that take as long as loading and storing a row's sums
_STARTING = 100  # and, of one row, as setting up a product


class _Segment(NamedTuple):
    patch: int
    panel: int
    length: int


def _segments(taps: list[tuple[int, int]], words: int, most: int, joins: bool) -> list[_Segment]:
    """The taps, joined where they are adjacent, in pieces of at most `most` words."""
    runs: list[list[int]] = []
    for index, offset in taps:
        if joins and runs and (runs[-1][0] + runs[-1][2], sum(runs[-1][1:])) == (offset, index * words):
            runs[-1][2] += words
        else:
            runs.append([offset, index * words, words])
    return [
        _Segment(offset + first, word + first, min(piece, length - first))
        for offset, word, length in runs
        for piece in [even_piece(length, most, 2)]
        for first in range(0, length, piece)
    ]


def _chunks(segments: list[_Segment], most: int) -> list[dict[str, Any]]:
    chunks, filled = [{"segment": 0, "segment_count": 0}], 0
    for i, segment in enumerate(segments):
        if (filled := filled + segment.length) > most:
            chunks.append({"segment": i, "segment_count": 0})
            filled = segment.length
        chunks[-1]["segment_count"] += 1
    return chunks


def _skipping_padding(
    segments: list[_Segment], most: int, axes: Sequence[Sweep], taps: dict[int, Any], words: int
) -> tuple[int, list[_Segment], list[dict[str, Any]]]:
    """The cost of these segments, the segments, and their chunks with the cycles that each reaches.

    The two chunks that would skip least start and finish the sums, so they skip none.
    """
    chunks, whole = _chunks(segments, most), prod(axis.cycles for axis in axes)
    reached, lengths = [], []
    for chunk in chunks:
        own = segments[chunk["segment"] : chunk["segment"] + chunk["segment_count"]]
        spans = (range(each.panel // words, ceil_div(each.panel + each.length, words)) for each in own)
        cycles = list(map(Sweep.reaching, axes, zip(*(taps[tap] for span in spans for tap in span), strict=True)))
        reached.append(prod(map(len, cycles)))
        lengths.append(sum(each.length for each in own))
        chunk |= {"first": [each.start for each in cycles], "end": [each.stop for each in cycles]}
        chunk["skips"] = reached[-1] < whole
    ends = sorted(sorted(range(len(chunks)), key=lambda i: (reached[i], i in (0, len(chunks) - 1)))[-2:])
    cost = sum(_STARTING + (whole if i in ends else reached[i]) * (_RESUMING + n) for i, n in enumerate(lengths))
    first, *last = (chunks[i] | {"skips": False} for i in ends)
    return cost, segments, [first, *(chunk for i, chunk in enumerate(chunks) if i not in ends), *last]


def _around_padding(
    axes: Sequence[Sweep], taps: list[tuple[int, int]], offsets: dict[int, Any], words: int, most: int
) -> tuple[list[_Segment], list[dict[str, Any]]]:
    """A source that is read where it lies has no zeros around it, so a chunk's taps must all reach the same cycles."""
    alike: dict[tuple[range, ...], list[tuple[int, int]]] = {}
    for tap in taps:
        cycles = tuple(axis.reaching([at]) for axis, at in zip(axes, offsets[tap[0]], strict=True))
        alike.setdefault(cycles, []).append(tap)
    segments: list[_Segment] = []
    whole: list[dict[str, Any]] = []
    partial: list[dict[str, Any]] = []
    for cycles, own in alike.items():
        skips = any(len(each) < axis.cycles for each, axis in zip(cycles, axes, strict=True))
        size = most if skips else min(most, ceil_div(len(own) * words, 2))  # one to start the sums, one to finish them
        pieces = _segments(own, words, size, True)
        reach = {"skips": skips, "first": [each.start for each in cycles], "end": [each.stop for each in cycles]}
        for chunk in _chunks(pieces, size):
            (partial if skips else whole).append(chunk | reach | {"segment": len(segments) + chunk["segment"]})
        segments += pieces
    return segments, [*whole[:-1], *partial, whole[-1]]


def _cut(
    patch: Patch, firsts: Sequence[int], dot: str, words: int, most: int, may_skip: bool
) -> tuple[list[_Segment], list[dict[str, Any]]]:
    """Chunks of a row of taps, or of one tap, take longer to resume, but skip more of the padding."""
    taps = patch.taps(firsts)
    if not (may_skip and taps and words) or all(axis.stays_inside for axis in patch.axes):
        segments = _segments(taps, words, most, dot != "nibbles")
        return segments, _chunks(segments, most)
    along = [[offset for _, offset in axis.phases[i]] for axis, i in zip(patch.axes, firsts, strict=True)]
    offsets = {index: each for (index, _), each in zip(taps, product(*along), strict=True)}
    if patch.in_place:
        return _around_padding(patch.axes, taps, offsets, words, most)
    sizes = [most, *(size for size in (words * len(along[-1]), words) if 2 * _RESUMING < size < most)]
    cuts = (_skipping_padding(_segments(taps, words, size, True), size, patch.axes, offsets, words) for size in sizes)
    return min(cuts, key=itemgetter(0))[1:]


def phases_of(kernel: Kernel, patch: Patch, dot: str, words: int, most: int, may_skip: bool) -> list[dict[str, Any]]:
    """Each `struct phase`, for taps of `words` words and chunks of at most `most`, which `may_skip` the padding."""
    phases = []
    for firsts in product(*(range(len(axis.phases)) for axis in patch.axes)):
        segments, chunks = _cut(patch, firsts, dot, words, most, may_skip)
        phases.append(
            {
                "first": firsts,
                "chunk_count": len(chunks),
                "segment_count": len(segments),
                "chunks": kernel.table("struct chunk", chunks),
                "segments": kernel.table("struct segment", segments),
            }
        )
    return phases
