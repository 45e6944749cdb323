"""The part of `cupy` that the library and its tests use."""

import ctypes
import os
from functools import partial
from math import prod
from types import SimpleNamespace

import numpy as np

from adapter.core import dlpack
from adapter.engines.cuda.sources import constant
from adapter.engines.cuda.threads import DECLARED_BYTES
from emulator import build, cuda

__version__ = "14.0.0"
reverse = "SANITIZE" in os.environ  # the last thread and block go first


class RawKernel:
    shared_size_bytes = 0

    def __init__(self, code, name, options=()):
        assert name == "kernel"
        self.code, self.name, form, self.is_aligned = build.taken_apart(code)
        self.form = np.array(form, np.int32)
        self._most_shared = {}

    @partial(property, None)
    def max_dynamic_shared_size_bytes(self, size):
        self._most_shared[cuda.state.device] = size

    def __call__(self, grid, block, args, shared_mem=0):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 2**31
        assert shared_mem <= self._most_shared.get(cuda.state.device, 48 * 1024 - DECLARED_BYTES) <= 220 * 1024
        assert all(type(each) is np.ndarray and each.size == 1 for each in args), "only those are passed by value"
        assert sum(each.nbytes for each in args) <= 4096, "CUDA's limit on a kernel's parameters"
        (parameters,) = args
        plan, addresses = np.split(
            np.frombuffer(parameters.tobytes(), np.uint8).copy(), [-8 * constant("max_arguments")]
        )
        pointers = addresses.view(np.uint64)
        tags = set((pointers[pointers >= 2**32] >> cuda.TAG_SHIFT).tolist())
        assert tags <= {cuda.TAG + cuda.state.device}, "an address is not on the current device"
        pointers &= (1 << cuda.TAG_SHIFT) - 1
        function = build.launcher(self.code, self.name)

        def run():
            parts = plan, addresses, self.form
            values = (ctypes.c_void_p * 3)(*(each.ctypes.data for each in parts))
            sizes = (ctypes.c_long * 4)(*(each.nbytes for each in parts), shared_mem)
            fault = function(values, sizes, blocks, threads, reverse, self.is_aligned)
            assert not fault, f"{self.name}: {fault.decode()}"

        cuda.queue_of(cuda.get_current_stream().ptr).work.append(run)


def _over(pointer, shape, dtype, strides, owner):
    interface = {"version": 3, "data": (pointer, False), "shape": shape, "strides": strides}
    holder = SimpleNamespace(__array_interface__=interface | {"typestr": f"=u{dtype.itemsize}"}, owner=owner)
    return np.asarray(holder).view(dtype)


class ndarray:
    def __init__(self, shape, dtype, memptr, strides=None):
        self.data, self.dtype = memptr, np.dtype(dtype)
        self._places = _over(memptr.ptr or 1, tuple(shape), self.dtype, strides, memptr)  # never read
        self.shape, self.strides = self._places.shape, self._places.strides

    def _viewing(self, places):
        pointer = cuda.MemoryPointer(self.data.mem, places.ctypes.data - self.data.mem.ptr)
        return ndarray(places.shape, places.dtype, pointer, places.strides)

    def __getitem__(self, index):
        return self._viewing(self._places[index])

    def transpose(self, axes):
        return self._viewing(self._places.transpose(axes))

    def view(self, dtype):
        return self._viewing(self._places.view(dtype))

    def get(self):
        with cuda.Device(self.data.device_id):
            cuda.get_current_stream().synchronize()
        return _over(cuda.untagged(self.data.ptr) or 1, self.shape, self.dtype, self.strides, self).copy()

    @property
    def __cuda_array_interface__(self):
        where = {"data": (self.data.ptr, False), "stream": cuda.get_current_stream().ptr or 1}
        return {"version": 3, "shape": self.shape, "strides": self.strides, "typestr": self.dtype.str, **where}

    def __dlpack_device__(self):
        return dlpack.CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream != 0, "DLPack does not allow it"
        if stream != -1:
            cuda.Stream(_ptr=stream or 0).wait_event(cuda.get_current_stream().record())
        capsule = self._places.__dlpack__(max_version=max_version)
        inner = dlpack.open_capsule(capsule)[0]
        inner.device_type, inner.device_id = self.__dlpack_device__()
        for axis, stride in enumerate(self.strides):  # CuPy divides them unsigned
            inner.strides[axis] = stride % 2**64 // self.dtype.itemsize
        return capsule


def empty(shape, dtype):
    return ndarray(shape, dtype, cuda.alloc(max(prod(shape) * np.dtype(dtype).itemsize, 1)))


def asarray(values):
    host = np.array(values, order="C")
    array, runtime = empty(host.shape, host.dtype), cuda.runtime
    stream = cuda.get_current_stream().ptr
    runtime.memcpyAsync(array.data.ptr, host.ctypes.data, host.nbytes, runtime.memcpyDefault, stream)
    return array


def from_dlpack(obj):
    capsule = obj.__dlpack__(stream=cuda.get_current_stream().ptr or 1, max_version=(1, 0))
    inner = dlpack.open_capsule(capsule)[0]
    dtype = np.dtype(f"{dlpack.TYPE_NAMES[inner.code]}{inner.bits}")
    memory = cuda.UnownedMemory(inner.data, 0, capsule, inner.device_id)
    strides = tuple(each * dtype.itemsize for each in inner.strides[: inner.ndim]) if inner.strides else None
    return ndarray(inner.shape[: inner.ndim], dtype, cuda.MemoryPointer(memory, inner.byte_offset), strides)
