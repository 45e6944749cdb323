"""Binds kernels to plans. A plan is a list of steps: launches, and the scratch and constants that they need."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from operator import or_
from struct import Struct
from typing import Any, TypeVar

import numpy as np

from adapter.core.arrays import address
from adapter.core.problem import Descs, Direction, Problem
from adapter.core.protocols import Implementation, Plan, require
from adapter.core.tensor import Tensor
from adapter.engines.cuda import hardware
from adapter.engines.cuda.engine import Queue, copy_bytes, cupy
from adapter.engines.cuda.sources import FILES, Variant, constant, options, packed, source
from adapter.engines.cuda.threads import DECLARED_BYTES, PACK_BYTES, THREADS
from adapter.layout import MemoryDesc

IMPLEMENTATIONS: list[Implementation] = []
_MAX_BLOCKS = 2**31 - 1  # along x; the other axes of a grid stop at 65,535, so none is used
_LARGE = 2**30  # elements. Below it, indices are ints, with room for a tile to run past the end.
_USUAL_SHARED_BYTES = 48 * 1024 - DECLARED_BYTES  # a block gets no more without asking
_Planner = TypeVar("_Planner", bound=Callable[..., Plan])


def implements(
    problem_type: type[Problem], name: str, priority: int, directions: Sequence[Direction] = tuple(Direction)
) -> Callable[[_Planner], _Planner]:
    def register(planner: _Planner) -> _Planner:
        IMPLEMENTATIONS.append(
            Implementation(problem_type, tuple(directions), "cuda", f"{name}:cuda", priority, planner)
        )
        return planner

    return register


class Call(dict[str, int]):
    """The addresses of one run, by name. Scratch comes from its stream's pool, so only later work reuses it."""

    __slots__ = ("_scratch", "device", "is_large", "stream")

    def __init__(self, tensors: Mapping[str, Tensor], device: str, stream: Any, is_large: bool) -> None:
        for name, tensor in tensors.items():
            self[name] = tensor._pointer
        self.device, self.stream, self.is_large = device, stream, is_large
        self._scratch: dict[str, Any] = {}

    def allocate(self, name: str, nbytes: int) -> int:
        self.is_large |= nbytes >= _LARGE
        self._scratch[name] = cupy().cuda.alloc(max(nbytes, 1))
        self[name] = self._scratch[name].ptr
        return self[name]

    def zero(self, pointer: int, nbytes: int) -> None:
        if nbytes:
            cupy().cuda.runtime.memsetAsync(pointer, 0, nbytes, self.stream.ptr)

    def move(self, dst: int, src: int, nbytes: int) -> None:
        copy_bytes(dst, src, nbytes, self.stream)

    def run(self, steps: Sequence[Step], **addresses: int) -> None:
        self.update(addresses)
        for step in steps:
            step(self)


Step = Callable[[Call], object]


def scratch(name: str, nbytes: int) -> Step:
    return lambda call: call.allocate(name, nbytes)


def upload(name: str, values: Any) -> Step:
    array = np.array(values, np.float32)
    return lambda call: call.move(call.allocate(name, array.nbytes), address(array), array.nbytes)


def _is_large(desc: MemoryDesc) -> bool:
    return max(desc.size, (desc._span[1] - desc._span[0]) * 8 // desc.dtype.bits) >= _LARGE


def plan(descs: Descs, steps: Sequence[Step]) -> Plan:
    is_large = None  # every run has the same descriptors

    def run(tensors: Mapping[str, Tensor]) -> None:
        nonlocal is_large
        if is_large is None:
            is_large = any(_is_large(tensor._desc) for tensor in tensors.values())
        device = next(iter(tensors.values()))._engine
        with Queue(device, tensors.values()) as stream:
            call = Call(tensors, device, stream, is_large)
            for step in steps:
                step(call)

    return Plan(descs, run)


@cache
def _raw_kernel(variant: Variant) -> Any:
    """CuPy compiles it on its first launch on each device, and keeps the result in memory and on disk."""
    return cupy().RawKernel(source(variant), "kernel", options(variant))


class Launch:
    """A kernel with its form and plan filled in. `arguments` name addresses of the call, and None is a null pointer."""

    def __init__(
        self,
        kernel: str,
        blocks: int,
        arguments: Sequence[str | None],
        form: dict[str, Any],
        fields: dict[str, Any],
        real: str = "float",
        sum: str = "float",
        shared_bytes: int = 0,
        resident: int = 2,
        architecture: str = "",
        threads: int = THREADS,
    ) -> None:
        file, name = kernel.split(".")
        require(blocks <= _MAX_BLOCKS, f"it needs {blocks} blocks of threads, past CUDA's limit of {_MAX_BLOCKS}")
        numbers = np.frombuffer(packed(f"{FILES[file]}_form", form), np.int32)
        self._variant = Variant(
            file, name, tuple(np.trim_zeros(numbers, "b").tolist()), real, sum, (threads, resident), architecture
        )
        plan, most = packed(f"{FILES[file]}_plan", fields), constant("max_arguments")
        slots = "".join("Q" if name else "8x" for name in arguments)
        parameters = Struct(f"={len(plan)}s{slots}{8 * (most - len(arguments))}x")
        self._pack, self._by_value = partial(parameters.pack, plan), np.dtype(f"V{parameters.size}")
        self._grid, self._block, self._shared_bytes = (blocks,), (threads,), shared_bytes
        self._arguments = tuple(filter(None, arguments))
        self._kernels: dict[tuple[bool, bool, str], Any] = {}

    def _kernel(self, is_large: bool, is_aligned: bool, device: str) -> Any:
        kernel = _raw_kernel(self._variant._replace(is_large=is_large, is_aligned=is_aligned))
        if self._shared_bytes > _USUAL_SHARED_BYTES:  # all that this device allows, since other plans share the kernel
            kernel.max_dynamic_shared_size_bytes = hardware.least().shared_bytes - 1024 - kernel.shared_size_bytes
        return self._kernels.setdefault((is_large, is_aligned, device), kernel)

    def __call__(self, call: Call) -> None:
        if self._grid[0]:
            addresses = tuple(map(call.__getitem__, self._arguments))
            key = call.is_large, not reduce(or_, addresses) % PACK_BYTES, call.device
            parameters = np.frombuffer(self._pack(*addresses), self._by_value)  # CuPy passes one element by value
            kernel = self._kernels.get(key) or self._kernel(*key)
            kernel(self._grid, self._block, (parameters,), shared_mem=self._shared_bytes)
