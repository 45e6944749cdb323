"""How work is cut among threads: packs, turns, teams and blocks."""

from __future__ import annotations

from collections.abc import Iterable
from math import gcd
from typing import NamedTuple

from adapter.engines.cuda import hardware
from adapter.layout import DataType

THREADS, PACK_BYTES, MAX_HELD = 256, 16, 32  # as in plans.h
DECLARED_BYTES = 11 * 1024  # of shared memory, by any kernel; the 64-bit build of a product declares most
_LINE_BYTES = 128
_BYTES_IN_FLIGHT = 64  # for each thread, which keeps the memory busy


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_part(size: int, most: int) -> int:
    """The length of the fewest equal parts that are no longer than `most`."""
    return ceil_div(size, ceil_div(size, most)) if size else 1


def blocks_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def divisor(value: int) -> tuple[int, int, int]:
    """See `divisor` in plans.h. An empty axis divides nothing, so it counts as 1."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    return (value, 0, 0) if value >> 31 else (value, (2**shift - value << 32) // value + 1, shift)


def width_of(*dtypes: DataType) -> int:
    """The widest, in bytes. A kernel spends one on a bit."""
    return max(8, *(dtype.bits for dtype in dtypes)) // 8


def lanes_for(dtypes: Iterable[DataType], *multiples: int) -> int:
    """The most that a pack of each type can have, if these lengths and offsets must all be whole packs."""
    return gcd(PACK_BYTES // width_of(*dtypes), *multiples)


def threads_to_fill(waves: int = 1) -> int:
    """Those that give each multiprocessor this many blocks."""
    return max(waves * THREADS * hardware.least().multiprocessors, 1)


def fills_gpu(threads: int) -> bool:
    return threads >= threads_to_fill()


def turns_for(packs: int, lanes: int, width: int, most: int = 8) -> int:
    """How many packs a thread takes at once."""
    turns = max(min(_BYTES_IN_FLIGHT // (lanes * width), MAX_HELD // lanes, most), 1)
    return turns if fills_gpu(packs // turns) else 1


class Team(NamedTuple):
    size: int
    step: int


def team(terms: int, neighbours: int, pack_bytes: int, share: int = 16) -> Team:
    """One in which each member has about `share` of the `terms`, which are packs.

    If `neighbours` results are adjacent in memory, enough teams work side by side to read whole cache lines.
    """
    abreast = min(power_of_two(neighbours), _LINE_BYTES // pack_bytes, 32)
    size = min(power_of_two(ceil_div(terms, share)), THREADS // abreast)
    return Team(max(size, min(power_of_two(terms), 4)), 1) if neighbours == 1 else Team(size, THREADS // size)
