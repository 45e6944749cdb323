"""A plugin that adds a framework, `Grid`, and an implementation of global max pooling."""

from array import array
from dataclasses import dataclass
from math import prod

import adapter

_TYPECODES = {"f32": "f", "s32": "i", "s16": "h", "s8": "b", "u8": "B"}
_DTYPES = {code: dtype for dtype, code in _TYPECODES.items()}


@dataclass
class Grid:
    """Someone else's tensor: a standard-library array, and a shape."""

    values: array
    shape: tuple[int, ...]


class Grids(adapter.Framework):
    name = "grid"

    def takes(self, cls):
        return issubclass(cls, Grid)

    def view(self, obj, layout):
        address, count = obj.values.buffer_info()
        if count != prod(obj.shape):  # the kernels trust what a plugin says about memory
            raise adapter.InvalidArgument(f"{count} values do not fill a grid of shape {obj.shape}")
        strides = tuple(prod(obj.shape[axis + 1 :]) for axis in range(len(obj.shape)))
        owner = memoryview(obj.values)  # an array cannot be resized while one of these exists
        return adapter.view_memory(address, obj.shape, strides, _DTYPES.get(obj.values.typecode), layout, owner)

    def allocate(self, shape, dtype, engine, order):
        adapter.require(dtype in _TYPECODES, f"a grid cannot hold {dtype}")
        return Grid(array(_TYPECODES[dtype], [0]) * prod(shape), shape)


def plan_global_max(problem, direction):
    inputs, outputs = problem.arguments(direction)
    adapter.require(problem.algorithm == "max" and not problem.return_indices, "it finds only the maximum")
    is_global = problem.kernel == problem.src.shape[2:] and not any(map(any, problem.padding))
    adapter.require(is_global, "the window is not the whole plane")

    def run(tensors):
        src, dst = tensors["src"].data, tensors["dst"].data
        src.max(axis=tuple(range(2, src.ndim)), keepdims=True, out=dst)

    # Ask for logical order. The core reorders any argument that has another format.
    return adapter.Plan({name: adapter.MemoryDesc(d.shape, d.dtype) for name, d in (inputs | outputs).items()}, run)


@adapter.hookimpl
def adapter_frameworks():
    return [Grids()]


@adapter.hookimpl
def adapter_implementations():
    return [adapter.Implementation(adapter.Pooling, ("forward_inference",), "cpu", "global_max", 100, plan_global_max)]
