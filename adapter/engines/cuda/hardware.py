"""What the planners know of the GPUs."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from adapter.engines.cuda.engine import CUDA, cupy

WARP_GROUPS = "sm_90a"  # the architecture that has them
_PROBE = 'extern "C" __global__ void kernel() { asm volatile("wgmma.fence.sync.aligned;"); }'


class Hardware(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # of each
    has_tensor_cores: bool  # those of sm_80 and later
    has_warp_groups: bool  # sm_90 alone


def _compiles_for_warp_groups() -> bool:
    """CuPy names the plain architecture after ours. NVRTC takes the first, but does not promise to."""
    try:
        cupy().RawKernel(_PROBE, "kernel", (f"-arch={WARP_GROUPS}",)).compile()
    except cupy().cuda.compiler.CompileException:
        return False
    return True


@cache
def least() -> Hardware:
    """What all the GPUs have, since a plan may run on any of them. Planning needs none."""
    if CUDA().unavailable("cuda"):
        return Hardware(1, 64 * 1024, False, False)
    runtime = cupy().cuda.runtime
    gpus = [runtime.getDeviceProperties(i) for i in range(runtime.getDeviceCount())]
    keys = "multiProcessorCount", "sharedMemPerMultiprocessor", "major"
    count, shared, major = (min(gpu[key] for gpu in gpus) for key in keys)
    return Hardware(count, shared, major >= 8, all(gpu["major"] == 9 for gpu in gpus) and _compiles_for_warp_groups())
