"""Chooses by the clock between plans that give the same bits.

How best to write a result depends on the caches that the threads have, which no file states: a virtual machine's cores
may share one last cache or have one each, and other processes take their part.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from math import inf
from time import perf_counter
from typing import Any

TRIAL = 6  # calls in a row, since the cache takes a few to fill
PERIOD = 32  # trials' worth of calls, after which the plans are tried again


class Contest:
    """Stands in for a kernel's C function, and takes all the plans where that takes one."""

    def __init__(self, function: Callable[..., int], entrants: int) -> None:
        self._function = function
        self._calls = count(-TRIAL)  # the first plan runs untimed while the inputs find their way into the cache
        self._times = [inf] * entrants  # of the best call in each plan's last trial
        self._best = 0

    def __call__(self, plans: Sequence[Any], pointers: Any, threads: int) -> int:
        call = next(self._calls) % (TRIAL * PERIOD)
        if call >= TRIAL * len(plans):
            return self._function(plans[self._best], pointers, threads)
        turn, start = call // TRIAL, perf_counter()
        status = self._function(plans[turn], pointers, threads)
        elapsed = perf_counter() - start
        self._times[turn] = min(elapsed, self._times[turn]) if call % TRIAL else elapsed
        times = self._times.copy()  # which no other thread changes between the two looks
        self._best = times.index(min(times))
        return status
