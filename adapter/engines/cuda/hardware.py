"""What the planners know of the GPUs."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from adapter.engines.cuda.engine import CUDA, cupy


class Hardware(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # of each
    has_tensor_cores: bool  # those of sm_80 and later


@cache
def least() -> Hardware:
    """What all the GPUs have, since a plan may run on any of them. Planning needs none."""
    if CUDA().unavailable("cuda"):
        return Hardware(1, 64 * 1024, False)
    runtime = cupy().cuda.runtime
    gpus = [runtime.getDeviceProperties(i) for i in range(runtime.getDeviceCount())]
    keys = "multiProcessorCount", "sharedMemPerMultiprocessor", "major"
    count, shared, major = (min(gpu[key] for gpu in gpus) for key in keys)
    return Hardware(count, shared, major >= 8)
