"""Binds kernels to plans. A plan is a list of steps: launches, and the scratch and constants that they need."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from adapter.core.arrays import address
from adapter.core.problem import Descs, Direction, Problem
from adapter.core.protocols import Implementation, Plan, require
from adapter.core.tensor import Tensor
from adapter.engines.cuda.engine import copy_bytes, cupy, queue
from adapter.engines.cuda.sources import OPTIONS, VARIANTS, constant, declarations, source

IMPLEMENTATIONS: list[Implementation] = []
THREADS = 256  # as in plans.h
BUSY_BLOCKS = 512  # enough to fill a large GPU
_MAX_BLOCKS = 2**31 - 1  # along x; the other axes of a grid stop at 65,535, so none is used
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

    def __init__(self, tensors: Mapping[str, Tensor], stream: Any) -> None:
        super().__init__({name: tensor._pointer for name, tensor in tensors.items()})
        self.stream = stream
        self._scratch: dict[str, Any] = {}

    def allocate(self, name: str, nbytes: int) -> int:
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


def plan(descs: Descs, steps: Sequence[Step]) -> Plan:
    def run(tensors: Mapping[str, Tensor]) -> None:
        with queue(next(iter(tensors.values()))._engine, tensors.values()) as stream:
            Call(tensors, stream).run(steps)

    return Plan(descs, run)


@cache
def _raw_kernel(file: str, variant: str, name: str) -> Any:
    """CuPy compiles it on its first launch on each device, and keeps the result in memory and on disk."""
    return cupy().RawKernel(source(file, variant), name, OPTIONS)


class Launch:
    """A kernel with its plan filled in. `arguments` name addresses of the call, and None is a null pointer."""

    def __init__(
        self, kernel: str, variant: str, blocks: int, arguments: Sequence[str | None], struct: str, **fields: Any
    ) -> None:
        file, name = kernel.split(".")
        assert variant in VARIANTS[file], f"{file}.cu is not built for {variant}"
        require(blocks <= _MAX_BLOCKS, f"it needs {blocks} blocks of threads, past CUDA's limit of {_MAX_BLOCKS}")
        ffi = declarations()[0]
        packed = ffi.buffer(ffi.new(f"struct {struct}_plan *", fields))[:]
        self._plan = np.frombuffer(packed, f"V{len(packed)}")  # CuPy passes an array of one element by value
        self._kernel, self._blocks, self._arguments = (file, str(variant), name), blocks, tuple(arguments)
        self._addresses = np.dtype([("at", np.uint64, constant("max_arguments"))])

    def __call__(self, call: Call) -> None:
        if self._blocks:
            addresses = np.zeros(1, self._addresses)
            addresses["at"][0, : len(self._arguments)] = [call[name] if name else 0 for name in self._arguments]
            _raw_kernel(*self._kernel)((self._blocks,), (THREADS,), (self._plan, addresses))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def blocks_for(threads: int) -> int:
    return ceil_div(threads, THREADS)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def divisor(value: int) -> tuple[int, int, int]:
    """See `divisor` in plans.h. An empty axis divides nothing, so it counts as 1."""
    value = max(value, 1)
    shift = (value - 1).bit_length()
    return (value, 0, 0) if value >> 31 else (value, (2**shift - value << 32) // value + 1, shift)


def team(terms: int, neighbours: int) -> tuple[int, int]:
    """The size and step of a team that shares `terms`, where `neighbours` results are adjacent in memory."""
    size = min(power_of_two(ceil_div(terms, 8)), THREADS // min(power_of_two(neighbours), 32))
    return (size, THREADS // size) if neighbours > 1 else (max(size, min(power_of_two(terms), 8)), 1)
