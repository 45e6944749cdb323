"""Program: a compiled graph. It runs, and reports what ran."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from adapter.core.config import current
from adapter.core.exchange import on_host
from adapter.core.memory import allocate, view
from adapter.core.primitive import Primitive, copy_into, reorder_between
from adapter.core.problem import check, is_activation
from adapter.core.tensor import Tensor
from adapter.graph.buffers import arrange
from adapter.graph.quantise import Ranges
from adapter.graph.schedule import Place, Schedule, Task
from adapter.graph.steps import Foreign
from adapter.layout import DataType, MemoryDesc
from adapter.primitives.weighted import Weighted


class _Frame(NamedTuple):
    """One block of memory, and the tasks bound to it. Each run at one time has its own."""

    at: Callable[[Place], Tensor]
    calls: list[Callable[[], None]]


def call_foreign(label: str, action: Foreign, inputs: Sequence[Tensor], descs: Sequence[MemoryDesc]) -> list[Tensor]:
    results = [view(each) for each in action.function([on_host(tensor) for tensor in inputs])]
    found, stated = ([(each.shape, str(each.dtype)) for each in side] for side in (results, descs))
    check(found == stated, f"{label} returned {found}, but should return {stated}")
    return results


def _run_foreign(task: Task, action: Foreign, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    results = call_foreign(task.step.label, action, inputs, [tensor._desc for tensor in outputs])
    for tensor, result in zip(outputs, results, strict=True):
        copy_into(tensor, result)


def _call_of(task: Task, at: Callable[[Place], Tensor], is_kept: bool) -> Callable[[], None]:
    """One that `is_kept` is bound to its addresses: between kernels Python is out of the cache, and threads wait."""
    inputs, outputs = ({name: at(place) for name, place in side.items()} for side in (task.inputs, task.outputs))
    action, tensors = task.action, inputs | outputs
    if isinstance(action, Foreign):
        return partial(_run_foreign, task, action, [*inputs.values()], [*outputs.values()])
    if action is None:
        src, dst = tensors["src"], tensors["dst"]
        if not is_kept or src.shape != dst.shape:
            return partial(copy_into, dst, src)
        action = reorder_between(src._desc, dst._desc, "cpu")
    return action._repeater(tensors) if is_kept else partial(action._execute, tensors)


class Program:
    """Any number of threads may run it at once."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self.device = schedule, schedule.device
        self.activation_bytes = arrange(schedule.buffers)
        self._idle: list[_Frame] = []
        self._seconds: list[float] = []

    def _frame(self, is_kept: bool) -> _Frame:
        block = allocate(MemoryDesc((self.activation_bytes,), DataType.u8), self.device)

        def at(place: Place) -> Tensor:
            memory = place.memory
            return memory if isinstance(memory, Tensor) else block._as(place.desc, memory.offset + place.offset)

        return _Frame(at, [_call_of(task, at, is_kept) for task in self._schedule.tasks])

    def run(
        self, inputs: Sequence[Any], outputs: Sequence[Tensor] | None = None, ranges: Ranges | None = None
    ) -> list[Tensor]:
        """The outputs are by default new and plain, and where the inputs are. `ranges` widens to the values seen."""
        schedule, tensors = self._schedule, [view(each) for each in inputs]
        check(len(tensors) == len(schedule.inputs), f"it takes {len(schedule.inputs)} inputs, not {len(tensors)}")
        is_kept = self.device == "cpu" and not current().verbose  # a device's pool knows which stream may reuse a block
        idle = self._idle if is_kept else []
        try:
            frame = idle.pop()
        except IndexError:
            frame = self._frame(is_kept)
        for tensor, (name, desc, place) in zip(tensors, schedule.inputs, strict=True):
            if tensor.shape != desc.shape or tensor.dtype != desc.dtype:
                check(False, f"input {name} is {tensor._desc}, but must be {desc}")
            if place:
                copy_into(frame.at(place), tensor)
        clock = [time.perf_counter()]
        for task, call in zip(schedule.tasks, frame.calls, strict=True):
            if ranges is not None and isinstance(task.step.action, Weighted):
                _observe(ranges, task.step.label, frame.at(task.inputs["src"]))
            call()
            clock.append(time.perf_counter())
        if outputs is None:
            home = tensors[0]._engine if tensors else "cpu"
            outputs = [allocate(MemoryDesc(each.desc.shape, each.desc.dtype), home) for each in schedule.outputs]
        for tensor, place in zip(outputs, schedule.outputs, strict=True):
            copy_into(tensor, frame.at(place))
        self._seconds = clock
        if not idle:
            idle.append(frame)
        return list(outputs)

    def report(self) -> str:
        """Each step with its implementation, layouts, and time in the last run."""
        tasks, times = self._schedule.tasks, np.diff(self._seconds) * 1e3
        rows = [("ms", "implementation", "layouts", "step")]
        rows += [(f"{times[i]:.3f}" if len(times) else "-", *_describe(task)) for i, task in enumerate(tasks)]
        a, b, c = (max(len(row[column]) for row in rows) for column in range(3))
        lines = [f"{ms:>{a}}  {impl:{b}}  {layouts:{c}}  {step}" for ms, impl, layouts, step in rows]
        counts = [sum(isinstance(task.action, kind) for task in tasks) for kind in (Primitive, type(None), Foreign)]
        total = "{} primitives, {} inserted reorders, {} outside steps".format(*counts)
        took = f"; {times.sum():.3f} ms{'' if self.device == 'cpu' else ' to launch'}" if len(times) else ""
        return "\n".join(
            [*lines, f"{total} on {self.device}{took}; {self.activation_bytes / 1e6:.1f} MB of activations"]
        )


def _observe(ranges: Ranges, label: str, tensor: Tensor) -> None:
    if tensor._desc.size:
        values = tensor.numpy()
        low, high = float(values.min()), float(values.max())
        check(np.isfinite([low, high]).all(), f"the input of {label} is not finite on a calibration batch")
        known = ranges.get(label, (low, high))
        ranges[label] = min(low, known[0]), max(high, known[1])


def _describe(task: Task) -> tuple[str, str, str]:
    sides = (task.inputs, task.outputs)
    shown = ([str(place.desc) for name, place in side.items() if is_activation(name)][:1] for side in sides)
    layouts, label = " -> ".join(map("".join, shown)), " + ".join((task.step.label, *task.step.absorbed))
    if isinstance(task.action, Primitive):
        return f"{type(task.action.problem).__name__.lower()} {task.action.impl}", layouts, label
    return (
        ("outside", layouts, f"{label}: {task.action.reason}")
        if task.action
        else ("inserted reorder", layouts, f"for {label}")
    )
