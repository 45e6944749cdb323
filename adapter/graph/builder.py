"""Graph: states the steps of a model for inputs of known shapes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from adapter.core.config import choose_device, current
from adapter.core.exchange import on_host, reorder
from adapter.core.memory import as_tensor
from adapter.core.primitive import primitive
from adapter.core.problem import Direction, Problem, check, logical_axis
from adapter.core.tensor import Tensor
from adapter.errors import InvalidArgument
from adapter.graph.fusion import fuse
from adapter.graph.program import Program, call_foreign
from adapter.graph.quantise import Ranges, quantise
from adapter.graph.schedule import Schedule, phantom
from adapter.graph.steps import Foreign, Step, Value, View, constant, needed
from adapter.layout import MemoryDesc
from adapter.primitives.broadcast import Broadcast
from adapter.primitives.eltwise import Eltwise
from adapter.primitives.sum import Sum


class Graph:
    """A step that reads only constants runs at once, and gives constants."""

    def __init__(self) -> None:
        self._inputs: dict[Value, str] = {}
        self._steps: list[Step] = []
        self._transposes: dict[Value, tuple[Value, tuple[int, ...]]] = {}

    def input(self, name: str, shape: Iterable[int], dtype: object) -> Value:
        value = Value(MemoryDesc(shape, dtype))
        self._inputs[value] = name
        return value

    def constant(self, data: Any) -> Value:
        """`compile` takes a copy."""
        return constant(on_host(as_tensor(data)))

    def add(self, label: str, problem: Problem, /, **inputs: Value) -> dict[str, Value]:
        reads, writes = problem.arguments(Direction.forward_inference)
        check(inputs.keys() == reads.keys(), f"{label} reads {', '.join(reads)}, not {', '.join(inputs)}")
        for name, value in inputs.items():
            fits = (value.shape, value.dtype) == (reads[name].shape, reads[name].dtype)
            check(fits, f"{name} of {label} is {value.desc}, but must be {reads[name]}")
        if all(value.tensor for value in inputs.values()):
            results = primitive(problem, engine="cpu")(**{name: value.tensor for name, value in inputs.items()})
            return {name: constant(tensor) for name, tensor in results.items()}
        orders = [self._transposes[value][1] for value in inputs.values() if value in self._transposes]
        if isinstance(problem, Eltwise | Broadcast | Sum) and orders and len(orders[0]) == writes["dst"].ndim:
            return self._before_transpose(label, problem, inputs, orders[0])
        return self._append(label, problem, inputs)

    def _append(self, label: str, problem: Problem, inputs: dict[str, Value]) -> dict[str, Value]:
        writes = problem.arguments(Direction.forward_inference)[1]
        outputs = {name: Value(MemoryDesc(desc.shape, desc.dtype)) for name, desc in writes.items()}
        self._steps.append(Step(label, problem, inputs, outputs))
        return dict(outputs)

    def _before_transpose(
        self, label: str, problem: Any, inputs: dict[str, Value], order: tuple[int, ...]
    ) -> dict[str, Value]:
        """Channels-last models transpose around each convolution, which would part it from what it can fuse."""
        for name, x in inputs.items():
            inputs[name] = self.transpose(
                self.reshape(x, (1,) * (len(order) - len(x.shape)) + x.shape), np.argsort(order)
            )
        descs = [inputs[name].desc for name in problem.arguments(Direction.forward_inference)[0]]
        moved = replace(problem, src=descs[0]) if isinstance(problem, Eltwise) else replace(problem, srcs=descs)
        return {"dst": self.transpose(self._append(label, moved, inputs)["dst"], order)}

    def foreign(
        self,
        label: str,
        reason: str,
        function: Callable[[list[Tensor]], Sequence[Any]],
        inputs: Sequence[Value],
        output_descs: Sequence[MemoryDesc],
        *,
        is_pure: bool = True,
    ) -> list[Value]:
        """What no primitive does. One that is not pure, such as a random fill, runs every time."""
        action, descs = Foreign(function, reason), [MemoryDesc(desc.shape, desc.dtype) for desc in output_descs]
        if is_pure and all(value.tensor for value in inputs):
            results = call_foreign(label, action, [value.tensor for value in inputs if value.tensor], descs)
            return [constant(reorder(each, desc, engine="cpu")) for each, desc in zip(results, descs, strict=True)]
        outputs = [Value(desc) for desc in descs]
        sides = (("src", inputs), ("dst", outputs))
        reads, writes = ({f"{side}{i}": value for i, value in enumerate(values)} for side, values in sides)
        self._steps.append(Step(label, action, reads, writes))
        return outputs

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        """One size may be -1."""
        sizes = tuple(shape)
        return self._view(
            f"reshape to {sizes}", x, View(lambda array: np.reshape(array, sizes, copy=False), is_reshape=True)
        )

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        axes = tuple(logical_axis(axis, x.shape) for axis in order)
        if x in self._transposes and len(axes) == len(x.shape):
            x, earlier = self._transposes[x]
            axes = tuple(earlier[axis] for axis in axes)
        if axes == tuple(range(len(x.shape))):
            return x
        result = self._view(f"transpose to {axes}", x, View(lambda array: array.transpose(axes), axes))
        if not x.tensor:
            self._transposes[result] = x, axes
        return result

    def slice(self, x: Value, axis: int, start: int, stop: int) -> Value:
        index = (*[np.s_[:]] * logical_axis(axis, x.shape), np.s_[start:stop])
        return self._view(f"slice {start}:{stop} of axis {axis}", x, View(lambda array: array[index]))

    def _view(self, label: str, x: Value, view: View) -> Value:
        try:
            shape = view.of(phantom(x.desc)).shape
        except ValueError as error:
            raise InvalidArgument(f"shape {x.shape} has no {label}: {error}") from None
        if shape == x.shape and not view.order:
            return x
        if x.tensor:
            return constant(view.of(x.array if view.order else np.asarray(x.array, order="C")))
        result = Value(MemoryDesc(shape, x.dtype))
        self._steps.append(Step(label, view, {"src": x}, {"dst": result}))
        return result

    def compile(self, outputs: Sequence[Value], engine: str | None = None, int8: Ranges | None = None) -> Program:
        """`int8` has the ranges that `Program.run` observed; the steps that it names then multiply bytes."""
        steps = needed(fuse(needed(self._steps, outputs), outputs), outputs)
        if int8:
            steps = quantise(steps, outputs, int8)
        return Program(Schedule(self._inputs, steps, outputs, choose_device(engine, current())))
