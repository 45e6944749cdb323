"""Times contestants side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

import adapter

Call = Callable[[], object]
Case = tuple[str, Call, dict[str, dict[str, Call]]]  # its name, our call, and groups of rivals


def _wait_until_idle() -> None:
    """Thread pools spin after a call, Paddle's for 200 ms, and would take a core from the next contestant."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.01:
            return
    raise RuntimeError("a contestant's threads never stop spinning: unset OMP_WAIT_POLICY and KMP_BLOCKTIME")


def race(calls: Mapping[str, Call], rounds: int) -> dict[str, float]:
    """Seconds for each: the median call of its best burst."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            _wait_until_idle()
            call()
            samples: list[float] = []
            while len(samples) < 3 or sum(samples) < 0.03:
                start = time.perf_counter()
                call()
                samples.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median(samples))
    return best


def bound(problem: adapter.Problem, direction: str = "forward_inference") -> Call:
    """The primitive's call on random data, with its weights packed and its outputs allocated beforehand."""
    primitive, rng = adapter.primitive(problem, direction), np.random.default_rng(0)
    declared, arguments = problem.arguments(primitive.direction)[0], {}
    for name, desc in primitive.descs.items():
        arguments[name] = adapter.empty(desc)
        if name in declared and desc.size:
            values: Any = rng.random(desc.shape, np.float32) - (name != "variance") / 2
            values = values * 200 if declared[name].dtype.is_integer else values / (20 if "weights" in name else 1)
            adapter.reorder(adapter.reorder(values, dtype=declared[name].dtype), out=arguments[name])
    return lambda: primitive(**arguments)


def random_tensor(desc: adapter.MemoryDesc) -> adapter.Tensor:
    values = np.random.default_rng(0).normal(0, 20, desc.shape).astype(np.float32)
    return adapter.reorder(np.abs(values) if desc.dtype == "u8" else values, desc)


def streaming_copy(nbytes: int) -> Call:
    """Our own, which reads and writes this many bytes in all, on every thread and past the cache."""
    source = random_tensor(adapter.MemoryDesc((nbytes // 8,), "f32"))
    return partial(adapter.reorder, source, out=adapter.empty(source.desc))
