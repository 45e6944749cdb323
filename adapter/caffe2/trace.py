"""Trace: states a run of operators as a graph, and notes what that assumed of the blobs it read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from adapter.caffe2.blobs import Stored, checked_shape
from adapter.core.arrays import numpy_dtype
from adapter.core.problem import Direction, Problem, check
from adapter.core.quant import Quant
from adapter.errors import InvalidArgument
from adapter.graph import Graph, Value
from adapter.layout import DataType, MemoryDesc, to_data_type
from adapter.plugins.caffe2 import Blob

MAX_RESULT_BYTES = 2**33


class NotComputedYet(Exception):
    """An operator needs the elements of a result, so the graph must end before it."""


@dataclass(eq=False)
class Operand:
    """A blob during a trace: a `blob` that exists, a `value` that the graph will compute, or both."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    quant: Quant | None = None
    blob: Blob | None = None
    value: Value | None = None
    source: str | None = None  # its name, if it was there before the trace
    channels_last: bool = False  # an NHWC operator wrote it, so the next one fuses if it too works on the transpose

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def fits_graph(self) -> bool:
        return to_data_type(self.dtype) is not DataType.undef


def as_list(results: Operand | Sequence[Operand]) -> Sequence[Operand]:
    return [results] if isinstance(results, Operand) else results


def computed(value: Value, quant: Quant | None = None) -> Operand:
    return Operand(value.shape, numpy_dtype(value.dtype), quant, value=value)


def known(data: Blob | np.ndarray | np.generic, source: str | None = None) -> Operand:
    blob = data if isinstance(data, Blob) else Blob(np.asarray(data))
    quant = None if blob.scale is None else Quant(blob.scale, blob.zero_point)
    return Operand(blob.shape, blob.dtype, quant, blob, source=source)


def tensor_named(blobs: Mapping[str, Stored], name: str) -> Blob:
    blob = blobs.get(name)
    if not isinstance(blob, Blob):
        raise InvalidArgument(f"its input {name!r} {'has no value' if blob is None else 'is a string, not a tensor'}")
    return blob


class Trace:
    """The blobs in `varying` become the graph's inputs. The others are constants, which it folds and packs."""

    def __init__(self, blobs: Mapping[str, Stored], varying: Collection[str]) -> None:
        self.graph, self.label = Graph(), ""
        self.operands: dict[str, Operand] = {}
        self.seen: dict[str, Blob] = {}  # each blob whose shape and type the graph depends on
        self.constants: dict[str, Blob] = {}  # those whose elements it depends on too
        self.inputs: list[str] = []
        self._blobs, self._varying, self._held = blobs, varying, 0

    def operand(self, name: str) -> Operand:
        if name not in self.operands:
            self.seen[name] = tensor_named(self._blobs, name)
            self.operands[name] = known(self.seen[name], name)
        return self.operands[name]

    def array(self, x: Operand) -> np.ndarray:
        """The elements, now."""
        if x.blob is None:
            raise NotComputedYet
        if x.source is not None:
            self.constants[x.source] = x.blob
        return x.blob.data

    def value(self, x: Operand, channels_last: bool = False) -> Value:
        """In the graph. With `channels_last`, the blob's last axis is its channels, which this puts second."""
        if x.value is None:
            check(x.fits_graph, f"{_describe(x)} is {x.dtype}: cast it to float32")
            if x.source is not None and x.source in self._varying:
                x.value = self.graph.input(x.source, x.shape, x.dtype)
                self.inputs.append(x.source)
            else:
                x.value = self.graph.constant(self.array(x))
        if channels_last and x.ndim > 2:
            return self.graph.transpose(x.value, (0, x.ndim - 1, *range(1, x.ndim - 1)))
        return x.value

    def floats(self, x: Operand, channels_last: bool = False) -> Value:
        advice = "Int8Dequantize it" if x.quant else "cast it to float32"
        check(x.dtype.kind == "f", f"{_describe(x)} is {x.dtype}: {advice}")
        return self.value(x, channels_last)

    def result(self, value: Value, channels_last: bool = False, quant: Quant | None = None) -> Operand:
        """The reverse of `value`."""
        rank = len(value.shape)
        if channels_last and rank > 2:
            value = self.graph.transpose(value, (0, *range(2, rank), 1))
        operand = computed(value, quant)
        operand.channels_last = channels_last
        return operand

    def hold(self, nbytes: int) -> None:
        """Count memory that no later step will reuse."""
        self._held += nbytes
        check(self._held <= MAX_RESULT_BYTES, f"the results to keep pass the limit of {MAX_RESULT_BYTES} bytes in all")

    def _make_room(self, result: MemoryDesc, inputs: Iterable[Value]) -> None:
        checked_shape(result.shape, numpy_dtype(result.dtype))
        if all(value.tensor for value in inputs):  # the graph computes it at once
            self.hold(result.nbytes)

    def add_all(self, problem: Problem, **inputs: Value | None) -> dict[str, Value]:
        given = {name: value for name, value in inputs.items() if value}
        for desc in problem.arguments(Direction.forward_inference)[1].values():
            self._make_room(desc, given.values())
        return self.graph.add(self.label, problem, **given)

    def add(self, problem: Problem, **inputs: Value | None) -> Value:
        return self.add_all(problem, **inputs)["dst"]

    def in_numpy(self, reason: str, function: Callable[..., Any], inputs: Sequence[Value], like: MemoryDesc) -> Value:
        """A step that no primitive does."""
        self._make_room(like, inputs)

        def call(tensors: list[Any]) -> list[np.ndarray]:
            with np.errstate(all="ignore"):
                return [np.asarray(function(*(each.numpy() for each in tensors))).astype(numpy_dtype(like.dtype))]

        return self.graph.foreign(self.label, reason, call, inputs, [like])[0]

    def reshape(self, x: Operand, shape: Sequence[int]) -> Operand:
        shape = checked_shape(shape, x.dtype)
        check(prod(shape) == x.size, f"{_describe(x)} of shape {x.shape} cannot take shape {shape}")
        if not x.fits_graph:
            return known(self.array(x).reshape(shape))
        return computed(self.graph.reshape(self.value(x), shape), x.quant)

    def transpose(self, x: Operand, order: Sequence[int]) -> Operand:
        check(sorted(order) == list(range(x.ndim)), f"axes {list(order)} are not an order of shape {x.shape}")
        if not x.fits_graph:
            return known(self.array(x).transpose(order))
        return computed(self.graph.transpose(self.value(x), order), x.quant)

    def slice(self, x: Operand, axis: int, start: int, stop: int) -> Operand:
        if not x.fits_graph:
            return known(self.array(x).take(np.arange(start, stop), axis))
        return computed(self.graph.slice(self.value(x), axis, start, stop), x.quant)


def _describe(x: Operand) -> str:
    return "its input" if x.source is None else f"its input {x.source!r}"
