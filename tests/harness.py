"""Runs a problem on every implementation that takes it, and compares each with the reference."""

import ctypes
import mmap
import os
import weakref
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from itertools import product
from unittest import mock

import gpu
import numpy as np
import pytest

import adapter
from adapter import MemoryDesc
from adapter.core import registry
from adapter.core.arrays import host_array, raw_bytes
from adapter.engines.cpu import tiling
from adapter.engines.cpu.library import PART_EMPTY, supported_isas
from adapter.engines.reference.definition import cast
from adapter.engines.reference.reorder import read, write

# An emulated run names the instruction set that it is for, or cuda, and fails if that did not run.
ONLY_ISA = os.environ.get("ONLY_ISA")
ISAS = [ONLY_ISA] if ONLY_ISA else supported_isas()
TOLERANCE = {"f32": 2e-5, "bf16": 2**-7, "f16": 2**-10}
only_kernels = False  # Set by conftest. An emulator is slow even to collect the tests that it then leaves out.
_spare_mappings = defaultdict(list)
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)

every_backend = pytest.mark.parametrize("backend", ISAS if ONLY_ISA else [*ISAS, *["cuda"] * gpu.IS_PRESENT, "ref"])


class Producer:
    """A framework that the library knows only by DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


def cases(*axes, emulated):
    """Every combination. An emulated processor is slow, so it gets only those that `emulated` picks."""
    picked = ((each, bool(emulated(*each))) for each in product(*axes))
    marked = [pytest.param(*each, marks=[pytest.mark.kernels] * is_picked) for each, is_picked in picked]
    return [each for each in marked if each.marks or not only_kernels]


def using(backend):
    return adapter.config(**{{"ref": "impl", "cuda": "engine"}.get(backend, "isa"): backend})


def _between_guards(pages):
    """Small mappings are used again, since an emulator is slow to make them."""
    page, spare = mmap.PAGESIZE, _spare_mappings[pages]
    if spare:
        mapping = spare.pop()
    else:
        mapping = mmap.mmap(-1, (pages + 2) * page)
        for guard in (0, pages + 1):
            assert _protect(np.frombuffer(mapping, np.uint8).ctypes.data + guard * page, page, 0) == 0
    memory = np.frombuffer(mapping, np.uint8, pages * page, page)
    if pages <= 32:
        weakref.finalize(memory, spare.append, mapping)
    return memory


def guarded(desc, at_end=True):
    """A tensor full of NaN bytes that ends, or starts, against a page that cannot be touched."""
    size = desc.nbytes
    memory = _between_guards(-(-size // mmap.PAGESIZE))
    data = memory[(memory.size - size) * at_end :][:size]
    data[:] = 0xFF
    return adapter.from_buffer(data, desc)


def random_values(desc, rng):
    if desc.dtype == "bin":
        return rng.choice(np.int8([-1, 1]), desc.shape)
    if desc.dtype.is_float:
        return cast(np.asarray(rng.normal(size=desc.shape)), desc.dtype)
    bound = 2 ** (desc.dtype.bits - 1)
    return cast(np.asarray(rng.integers(-bound, bound, desc.shape) + bound * (desc.dtype == "u8")), desc.dtype)


def holding(desc, values, at_end=True):
    """A guarded tensor with these values. Its padding stays dirty, as a caller's may be."""
    tensor = guarded(desc, at_end)
    if desc._packing:
        return adapter.reorder(np.asarray(values).reshape(desc.shape), out=tensor)
    values = np.asarray(values).reshape(desc.shape)
    write(tensor, values > 0 if desc.dtype == "bin" else cast(values, desc.dtype))
    if desc.padded_shape != desc.shape and desc.dtype != "bin" and not desc._sums_axes:
        marks = guarded(desc.replace(dtype="u8"))
        write(marks, np.ones(desc.shape, np.uint8))
        host_array(tensor).view(f"i{desc.dtype.bits // 8}")[host_array(marks) == 0] = -1
    return tensor


def _takes(problem, direction, impl):
    """Unless it would give way to another kernel. The plan stays in the cache, for the call that follows."""
    try:
        with mock.patch("adapter.core.primitive.Outranked", ()):
            planned(problem, direction, impl)
    except adapter.Unimplemented as refusal:
        return str(refusal).endswith(PART_EMPTY)  # those still run by name
    return True


def implementations(problem, direction):
    """The kernels that take a problem. There must be one for each instruction set under test."""
    on_gpu = gpu.takes(problem)
    wanted = {*ISAS, "cuda"} if on_gpu else set(ISAS) - {"cuda"}
    way, kernels = adapter.Direction(direction), []
    for kind in ("cpu", "cuda")[: 1 + on_gpu]:
        for each in registry.implementations(type(problem), way, kind):
            # `explain` would plan the others too, which is slow to emulate
            if each.name.partition(":")[2] in wanted and _takes(problem, direction, each.name):
                kernels.append(each.name)
    assert {name.partition(":")[2] for name in kernels} == wanted, adapter.explain(problem, direction)
    return kernels


def planned(problem, direction, impl):
    primitive = adapter.primitive(problem, direction, "cuda" if impl.endswith(":cuda") else "cpu", impl)
    assert primitive.impl == impl
    return primitive


def call(primitive, arguments, at_end=True):
    """On a GPU, tensors that would start at a page are off their alignment instead."""
    return primitive(**arguments) if primitive.engine == "cpu" else gpu.call(primitive, arguments, aligned=at_end)


def run(problem, direction, impl, inputs, at_end=True):
    primitive = planned(problem, direction, impl)
    arguments = {name: guarded(desc, at_end) for name, desc in primitive.descs.items() if name in primitive.outputs}
    arguments |= {name: holding(primitive.descs[name], inputs[name], at_end) for name in primitive.inputs}
    results = call(primitive, arguments, at_end)
    for name, tensor in results.items():
        if tensor.desc.padded_shape != tensor.shape:
            clean = guarded(tensor.desc)
            write(clean, read(tensor) > 0 if tensor.dtype == "bin" else read(tensor))
            assert host_array(raw_bytes(clean)).tobytes() == host_array(raw_bytes(tensor)).tobytes(), f"{name}: padding"
    return {name: read(tensor).copy() for name, tensor in results.items()}


def assert_close(actual, expected, dtype="f32", tolerance=None, label="", floor=0):
    """Beside the largest expected value, or if all of them cancel to less, beside `floor`."""
    actual, expected = (np.asarray(each).astype(float) for each in (actual, expected))
    assert actual.shape == expected.shape, label
    tolerance = max(tolerance or 0, TOLERANCE.get(dtype, 0))
    bound = tolerance * np.abs(expected).max(initial=floor, where=np.isfinite(expected))
    with np.errstate(invalid="ignore"):
        if not np.abs(actual - expected).max(initial=0) <= bound:  # the slow way, which matches infinities and NaNs
            np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=label)


@contextmanager
def storing(stream):
    """Plans made meanwhile stream their stores past the cache, or do not, whatever their size."""
    registry._forget()
    with mock.patch.multiple(tiling, _last_cache_bytes=lambda: 0 if stream else 1 << 30, has=lambda feature: False):
        yield
    registry._forget()


def _results(problem, direction, inputs, at_end, streams):
    for policy in [storing(stream) for stream in streams] or [nullcontext()]:
        with policy:
            kernels = implementations(problem, direction)
            results = {impl: run(problem, direction, impl, inputs, at_end) for impl in kernels}
        yield from results.items()


def check(problem, tolerance=None, directions=None, seed=0, rounded=False, streams=(), floor=0, **given):
    """Compare every kernel with the reference in every direction. Inputs that are not given are random."""
    rng, known = np.random.default_rng(seed), dict(given)
    for direction in directions or problem.directions:
        inputs, outputs = problem.arguments(adapter.Direction(direction))
        known |= {name: random_values(desc, rng) for name, desc in inputs.items() if name not in known}
        expected = run(problem, direction, "ref", known)
        for impl, results in _results(problem, direction, known, seed % 4 != 3, streams):
            for name, actual in results.items():
                label = f"{name} of {direction} on {impl}: {problem}"
                dtype = outputs[name].dtype
                actual = actual.reshape(expected[name].shape)
                if rounded and not dtype.is_float:  # f32 and f64 may fall either side of a step
                    off = np.abs(actual.astype(float) - expected[name])
                    assert off.max(initial=0) <= 1 + (dtype == "bin") and (off > 0).sum() <= 1 + off.size / 100, label
                else:
                    assert_close(actual, expected[name], dtype, tolerance, label, floor)
        known |= expected
    return known


def activation_tags(rank):
    spatial = "dhw"[5 - rank :]
    return [f"nc{spatial}", f"n{spatial}c", *(f"nC{spatial}{block}c" for block in (8, 16, 4, 3)), f"c{spatial}n", "any"]


def desc(shape, spec="f32"):
    dtype, _, tag = spec.partition(":")
    return MemoryDesc(shape, dtype, tag or None)
