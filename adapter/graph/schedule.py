"""Plans each step in the layout that its kernel wants, packs the constants, and inserts the reorders in between."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from adapter.core.arrays import address, host_array, numpy_dtype, raw_bytes
from adapter.core.exchange import on_host
from adapter.core.memory import allocate
from adapter.core.primitive import Primitive, copy_into, primitive
from adapter.core.problem import Problem
from adapter.core.reorder import Reorder
from adapter.core.tensor import Tensor
from adapter.graph.buffers import Buffer
from adapter.graph.steps import Foreign, Step, Value, View
from adapter.layout import MemoryDesc
from adapter.layout.desc import describe_array
from adapter.layout.tag import channels_last_tag, plain_tag
from adapter.primitives import post
from adapter.primitives.sources import ManySources
from adapter.primitives.weighted import Weighted

# By content, so that the programs for different input shapes share their weights, and none can be stale.
_packed: WeakValueDictionary[tuple[Any, ...], Tensor] = WeakValueDictionary()


class Place(NamedTuple):
    """Where a value lies: in a constant tensor, or `offset` bytes into a buffer."""

    desc: MemoryDesc
    memory: Tensor | Buffer
    offset: int = 0


@dataclass
class Task:
    """An action of None is an inserted reorder."""

    step: Step
    action: Primitive | Foreign | None
    inputs: dict[str, Place]
    outputs: dict[str, Place] = field(default_factory=dict)


def phantom(desc: MemoryDesc) -> np.ndarray:
    """An array with a descriptor's strides and no memory, on which NumPy works out views. It must not be read."""
    dtype = numpy_dtype(desc.dtype)
    strides = [stride * dtype.itemsize for stride in desc.strides or ()]
    return np.lib.stride_tricks.as_strided(np.empty(1, dtype), desc.shape, strides, writeable=False)


def _pack(tensor: Tensor, desc: MemoryDesc, device: str) -> Tensor:
    dense = on_host(tensor)
    key = (hashlib.sha256(host_array(raw_bytes(dense)).data).digest(), dense._desc, desc, device)
    if (packed := _packed.get(key)) is None:
        copy_into(packed := allocate(desc, device), dense)
        _packed[key] = packed
    return packed


def _keeping_order(desc: MemoryDesc) -> MemoryDesc:
    """A strided source gives a plain result, so a slice of channels-last data is made dense first."""
    is_slice = desc.format == "strided" and desc.ndim > 2 and desc.strides and desc.strides[1] == 1
    return desc.replace(format=channels_last_tag(desc.ndim)) if is_slice else desc


def _bound(problem: Any, descs: Mapping[str, MemoryDesc], has_constant_weights: bool) -> Problem:
    """The problem for sources that lie like this. One with weights chooses its own layouts."""
    if isinstance(problem, Weighted):
        # Depthwise kernels would choose blocks, which gain less than the reorders to and from their neighbours cost.
        tag = channels_last_tag(problem.src.ndim) if problem.groups > 1 else "any"
        free = {name: desc.replace(format=tag) for name, desc in descs.items() if name.startswith("residual")}
        post_ops = post.with_tensors(problem.post_ops, {**post.tensors_of(problem.post_ops), **free})
        weights = problem.weights.replace(format="any") if has_constant_weights else descs["weights"]
        return replace(problem, src=problem.src.replace(format=tag), weights=weights, post_ops=post_ops)  # type: ignore[type-var]
    if isinstance(problem, ManySources):
        return replace(problem, srcs=[descs[f"src{i}"] for i in range(len(descs))])  # type: ignore[type-var]
    if isinstance(problem, Reorder):
        return replace(problem, src=descs["src"], dst=descs["src"].replace(dtype=problem.dst.dtype))
    bound: Problem = replace(problem, src=descs["src"]) if "src" in descs and hasattr(problem, "src") else problem
    return bound


class Schedule:
    def __init__(
        self, inputs: Mapping[Value, str], steps: Sequence[Step], outputs: Sequence[Value], device: str
    ) -> None:
        self.device = device
        self.tasks: list[Task] = []
        self.buffers: list[Buffer] = []
        self._places: dict[Value, list[Place]] = {}  # as it was written, and then each copy in another layout
        for step in steps:
            if isinstance(step.action, View):
                self._view(step, step.action)
            else:
                self._plan(step, step.action)
        self.outputs = [self._read(None, value, self._desc(value)) for value in outputs]
        self.inputs = [(name, value.desc, self._places.get(value, [None])[0]) for value, name in inputs.items()]
        del self._places  # it would keep the unpacked weights

    def _desc(self, value: Value) -> MemoryDesc:
        return self._places[value][0].desc if value in self._places else value.desc

    def _new(self, desc: MemoryDesc, first: int) -> Place:
        self.buffers.append(Buffer(desc.nbytes, first, first))
        return Place(desc, self.buffers[-1])

    def _read(self, step: Step | None, value: Value, desc: MemoryDesc) -> Place:
        """The value as `desc`, for the next task. An input is copied in as its first reader wants it."""
        if value.tensor:
            return Place(desc, _pack(value.tensor, desc, self.device))
        if value not in self._places:
            self._places[value] = [
                self._new(desc if desc.shape == value.shape and not desc._packing else value.desc, -1)
            ]
        places = self._places[value]
        place = next((each._replace(desc=desc) for each in places if each.desc._memory == desc._memory), None)
        if place is None:
            assert step
            source, place = self._read(step, value, places[0].desc), self._new(desc, len(self.tasks))
            self.tasks.append(Task(_bare(step), None, {"src": source}, {"dst": place}))
            places.append(place)
        return self._keep(place)

    def _keep(self, place: Place) -> Place:
        if isinstance(place.memory, Buffer):
            place.memory.last = len(self.tasks)
        return place

    def _view(self, step: Step, view: View) -> None:
        value = step.inputs["src"]
        desc = self._desc(value) if self._desc(value).strides is not None else value.desc
        try:
            seen = view.of(whole := phantom(desc))
        except ValueError:
            seen = view.of(whole := phantom(desc := value.desc))
        place, strides = self._read(step, value, desc), [stride // seen.itemsize for stride in seen.strides]
        desc = describe_array(seen.shape, strides, value.dtype, plain_tag(seen.ndim))
        offset = place.offset + (address(seen) - address(whole) if seen.size else 0)
        self._places[step.outputs["dst"]] = [Place(desc, place.memory, offset)]

    def _plan(self, step: Step, action: Problem | Foreign) -> None:
        planned: Primitive | Foreign
        if isinstance(action, Foreign):
            planned, wanted = action, {name: value.desc for name, value in (step.inputs | step.outputs).items()}
        else:
            descs = {name: _keeping_order(self._desc(value)) for name, value in step.inputs.items()}
            is_constant = "weights" in step.inputs and bool(step.inputs["weights"].tensor)
            planned = primitive(_bound(action, descs, is_constant), engine=self.device)
            wanted = planned._wanted
        task = Task(_bare(step), planned, {name: self._read(step, v, wanted[name]) for name, v in step.inputs.items()})
        for place in task.inputs.values():  # reorders may have come between its reading and this task
            self._keep(place)
        for name, value in step.outputs.items():
            task.outputs[name] = self._new(wanted[name], len(self.tasks))
            self.buffers[-1].replaces = _replaceable(task, name)
            self._places[value] = [task.outputs[name]]
        self.tasks.append(task)
        for name, value in step.outputs.items():
            if wanted[name].dtype != value.dtype:
                self._places[value] = [self._read(step, value, wanted[name].replace(dtype=value.dtype))]


def _bare(step: Step) -> Step:
    """What the report needs of a step, without its unpacked weights."""
    return replace(step, inputs={}, outputs={})


def _replaceable(task: Task, output: str) -> list[Buffer]:
    """The buffers that an output may be written over, if nothing reads them later."""
    if not isinstance(task.action, Primitive):
        return []
    allowed, desc, found = task.action.problem.in_place(output), task.outputs[output].desc, []
    for name, place in task.inputs.items():
        is_alone = sum(other.memory is place.memory for other in task.inputs.values()) == 1
        is_same = place.desc._memory == desc._memory and not place.offset
        if name in allowed and is_alone and is_same and isinstance(place.memory, Buffer):
            found.append(place.memory)
    return found
