"""What a plugin provides: frameworks, engines, implementations and Caffe2 operators."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pluggy

from adapter.core.problem import Direction, Problem
from adapter.core.quant import Quant
from adapter.core.streams import Stream
from adapter.core.tensor import Tensor
from adapter.errors import Unimplemented
from adapter.layout import DataType, FormatTag, MemoryDesc

hookimpl = pluggy.HookimplMarker("adapter")
_hookspec = pluggy.HookspecMarker("adapter")


class Framework:
    """Tensors in, tensors out. Give `name`, `takes`, `view` and `allocate`; the rest is optional."""

    name: str
    _has_own_streams = False  # so its new GPU tensors belong to the right one without being told

    def takes(self, cls: type) -> bool:
        """Whether objects of this type are this framework's tensors. Asked once per type; import nothing."""
        raise NotImplementedError

    def view(self, obj: Any, layout: FormatTag | None) -> Tensor:
        """The object's own memory, by way of `view_memory`."""
        raise NotImplementedError

    def allocate(self, shape: tuple[int, ...], dtype: DataType, engine: str, order: tuple[int, ...] | None) -> Any:
        """A new dense tensor. `order`, which may be ignored, asks for its axes in that order in memory."""
        raise NotImplementedError

    def layout(self, obj: Any) -> FormatTag | None:
        """The order of axes that the object itself declares."""
        return None

    def retain(self, obj: Any) -> object:
        """Something that keeps today's memory alive, if the object can let go of it."""
        return obj

    def share(self, tensor: Tensor) -> Any:
        """A tensor over the same memory, which has strides; None if the framework cannot hold it."""
        return None

    def deliver(self, obj: Any, layout: FormatTag | None, quant: Quant | None, like: Any) -> Any:
        """Finish what `allocate` or `share` made, once it is filled. `like` is the caller's input, or None."""
        return obj

    def tracks(self, obj: Any) -> bool:
        """Whether a gradient must flow back to this tensor."""
        return False

    def differentiate(
        self,
        forward: Callable[[Sequence[Any]], tuple[Any, ...]],
        backward: Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], tuple[Any, ...]],
        inputs: Sequence[Any],
    ) -> tuple[Any, ...]:
        """Return `forward(inputs)`, such that `backward(inputs, outputs, their gradients)` gives the inputs'."""
        raise NotImplementedError


class Engine:
    """A kind of device and its memory. `device` is the full name, such as "cuda:1"."""

    kind: str

    def unavailable(self, device: str) -> str | None:
        """Why the device cannot be used, and what would mend that; None if it can."""
        return None

    def default_device(self) -> str:
        return self.kind

    def describe(self) -> str:
        """One line for `adapter info`."""
        return "available"

    def allocate(self, nbytes: int, device: str, zeroed: bool) -> tuple[int, object]:
        """A 64-byte aligned address, and the object that owns it."""
        raise NotImplementedError

    def copy(self, dst: Tensor, src: Tensor) -> None:
        """Copy `src.desc.nbytes` bytes. One side is on this engine, and the other on it or on the CPU."""
        raise NotImplementedError

    def array(self, tensor: Tensor) -> Any:
        """What `tensor.data` returns."""
        raise Unimplemented(f"engine {self.kind} has no array type: use .numpy()")

    def synchronize(self, device: str) -> None:
        """Wait for the work queued so far."""

    def _stream(self, device: str) -> Stream | None:
        """The CUDA stream that work would go on now."""
        return None

    def _array_for(self, tensor: Tensor, consumer: Stream | None) -> Any:
        """The array, with the consumer's CUDA stream made to wait for the work queued on it."""
        return self.array(tensor)


@dataclass(frozen=True, slots=True)
class Plan:
    """The descriptors that a kernel wants, and the call that runs it on tensors that have them."""

    descs: Mapping[str, MemoryDesc]
    run: Callable[[Mapping[str, Tensor]], None]


@dataclass(frozen=True, slots=True)
class Implementation:
    """One way to solve a type of problem. `plan` refuses by raising Unimplemented with the reason."""

    problem: type[Problem]
    directions: tuple[str, ...]
    engine: str
    name: str
    priority: int  # the highest goes first; built-in kernels have 1 to 99, and `ref` has 0
    plan: Callable[[Any, Direction], Plan]


@dataclass(frozen=True, slots=True)
class Operator:
    """A Caffe2 operator. `build(**arguments)` checks them, and returns a function from the inputs to the outputs."""

    type: str
    build: Callable[..., Callable[..., Any]]


class Outranked(Unimplemented):
    """Refuses only because a later implementation should be faster, so a caller who asks by name gets the plan."""

    def __init__(self, reason: str, make_plan: Callable[[], Plan]) -> None:
        super().__init__(reason)
        self.make_plan = make_plan


def require(condition: object, reason: str) -> None:
    """Refuse a problem unless the condition holds."""
    if not condition:
        raise Unimplemented(reason)


class Hooks:
    @_hookspec
    def adapter_frameworks(self) -> Iterable[Framework]:
        return ()

    @_hookspec
    def adapter_engines(self) -> Iterable[Engine]:
        return ()

    @_hookspec
    def adapter_implementations(self) -> Iterable[Implementation]:
        return ()

    @_hookspec
    def adapter_caffe2_operators(self) -> Iterable[Operator]:
        return ()
