"""The GPU that the tests run on: a real one if CuPy finds it, and otherwise the emulator."""

import os
import platform
import shutil
import sys
from contextlib import contextmanager
from math import prod
from unittest import mock

import numpy as np

import adapter
from adapter.core import registry
from adapter.core.arrays import spanned_bytes
from adapter.core.primitive import copy_into
from adapter.engines.cuda import hardware
from adapter.engines.cuda.engine import CUDA

_WANTED = os.environ.get("ONLY_ISA", "cuda") == "cuda"
IS_SANITIZED = "SANITIZE" in os.environ  # always emulated, and each problem runs in both orders of the threads
IS_REAL = _WANTED and not IS_SANITIZED and CUDA().unavailable("cuda") is None
IS_EMULATED = _WANTED and not IS_REAL and platform.machine() == "x86_64" and bool(shutil.which("g++"))
IS_PRESENT = IS_REAL or IS_EMULATED
MOST_EMULATED_WORK = int(os.environ.get("EMULATED_WORK", "150000"))

if IS_EMULATED:
    from emulator import cupy

    sys.modules["cupy"] = cupy


@contextmanager
def pretending(multiprocessors, major=None):
    """Plans made meanwhile are for another GPU. With one multiprocessor, small problems are cut as large ones are."""
    real = hardware.least()
    other = real._replace(multiprocessors=multiprocessors)
    if major is not None:
        other = other._replace(has_tensor_cores=major >= 8, has_warp_groups=major == 9)
    registry._forget()
    with mock.patch.object(hardware, "least", lambda: other):
        yield
    registry._forget()


def takes(problem):
    """The emulator is slow, so it is spared the problems that are large enough to span the CPU's tiles."""
    inputs, outputs = problem.arguments(adapter.Direction.forward_inference)
    work = sum(desc.size for desc in (inputs | outputs).values())
    for name in inputs.keys() & {"weights", "weights_layer", "weights_iter"}:
        work += inputs[name].size * prod(outputs["dst"].shape) // max(outputs["dst"].shape[1], 1) // 30
    return IS_REAL or (IS_EMULATED and work <= MOST_EMULATED_WORK)


def _run(primitive, hosts, aligned):
    """Returns the bytes of the outputs."""
    there = {}
    for name, host in hosts.items():
        low, high = host.desc._span
        skew = 0 if aligned else 4 if host.desc._sums_axes else max(host.dtype.bits // 8, 1)
        memory = adapter.empty(adapter.MemoryDesc((high - low + skew,), "u8"), "cuda")
        there[name] = memory._as(host.desc, skew - low)
        copy_into(spanned_bytes(there[name]), spanned_bytes(host))
    return {name: spanned_bytes(there[name]).numpy() for name in primitive(**there)}


def call(primitive, arguments, aligned=True):
    """Run a primitive on copies of host tensors, dirty bytes and all, and bring its outputs back into theirs."""
    hosts = {name: adapter.as_tensor(each) for name, each in arguments.items()}
    results = _run(primitive, hosts, aligned)
    if IS_SANITIZED:
        with mock.patch.object(cupy, "reverse", not cupy.reverse):
            for name, again in _run(primitive, hosts, aligned).items():
                assert np.array_equal(again, results[name]), f"{name} depends on the order of the threads"
    for name, values in results.items():
        spanned_bytes(hosts[name]).data[:] = values
    return {name: hosts[name] for name in results}
