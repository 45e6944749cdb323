"""What a graph is made of: values, which are written once, and the steps between them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adapter.core.arrays import view_array
from adapter.core.problem import Problem
from adapter.core.tensor import Tensor
from adapter.layout import DataType, MemoryDesc


@dataclass(frozen=True, eq=False)
class Value:
    """`desc` is plain: where the elements really lie is chosen last. Only a constant has a `tensor`."""

    desc: MemoryDesc
    tensor: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.desc.shape

    @property
    def dtype(self) -> DataType:
        return self.desc.dtype

    @property
    def array(self) -> np.ndarray:
        assert self.tensor is not None
        return self.tensor.numpy()


def constant(data: Tensor | np.ndarray) -> Value:
    tensor = data if isinstance(data, Tensor) else view_array(data)
    return Value(MemoryDesc(tensor.shape, tensor.dtype), tensor)


@dataclass(frozen=True)
class View:
    """`of` shows an array another way. It raises ValueError if the strides would need a copy."""

    of: Callable[[np.ndarray], np.ndarray]
    order: tuple[int, ...] | None = None  # of a transpose
    is_reshape: bool = False


@dataclass(frozen=True)
class Foreign:
    """Outside code, from plain tensors on the CPU to any framework's."""

    function: Callable[[list[Tensor]], Sequence[Any]]
    reason: str


@dataclass(eq=False)
class Step:
    label: str
    action: Problem | View | Foreign
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    absorbed: tuple[str, ...] = ()  # the steps that were folded or fused into it


def needed(steps: Sequence[Step], outputs: Iterable[Value]) -> list[Step]:
    """Copies of the steps that the outputs depend on, which the passes are free to change."""
    live, kept = set(outputs), []
    for step in reversed(steps):
        if not live.isdisjoint(step.outputs.values()):
            live.update(step.inputs.values())
            kept.append(Step(step.label, step.action, dict(step.inputs), dict(step.outputs), step.absorbed))
    return kept[::-1]


def readers(steps: Sequence[Step], outputs: Iterable[Value]) -> dict[Value, list[tuple[Step | None, str]]]:
    """Who reads each value, and as which argument. The caller is None."""
    found: dict[Value, list[tuple[Step | None, str]]] = defaultdict(list)
    for step in steps:
        for name, value in step.inputs.items():
            found[value].append((step, name))
    for value in outputs:
        found[value].append((None, "output"))
    return found
