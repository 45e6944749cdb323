"""PaddlePaddle tensors."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import compress
from math import prod
from types import SimpleNamespace
from typing import Any

from adapter.core.problem import check
from adapter.core.protocols import Framework, hookimpl
from adapter.core.streams import Stream, as_stream
from adapter.core.tensor import Tensor, view_memory
from adapter.errors import InvalidArgument, Unimplemented
from adapter.layout import DataType, FormatTag
from adapter.layout.data_type import COMMON_NAMES
from adapter.plugins import LARGE, ask_for_huge_pages, load_framework, unless_overwritten


@cache
def _paddle() -> Any:
    return load_framework("paddle", "paddlepaddle")


@cache
def _place(engine: str) -> Any:
    kind, _, index = engine.partition(":")
    on_gpu = kind == "cuda" and _paddle().is_compiled_with_cuda()
    return _paddle().CUDAPlace(int(index)) if on_gpu else _paddle().CPUPlace()


def _engine(place: Any) -> str:
    if place.is_cpu_place() or place.is_cuda_pinned_place():
        return "cpu"
    check(place.is_gpu_place(), f"{place} has no engine: move the tensor to the CPU")
    return f"cuda:{place.gpu_device_id()}"


def _current_stream(engine: str) -> Stream:
    return as_stream(_paddle().device.current_stream(_place(engine)))


@cache
def _layer() -> Any:
    class Adapter(_paddle().autograd.PyLayer):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tracked: list[Any], call: SimpleNamespace) -> Any:
            forward, backward, inputs = call.forward, call.backward, call.inputs
            outputs = forward(inputs)
            context.mark_non_differentiable(*(each for each in outputs if not each.is_floating_point()))
            # An output itself would own this context and be owned by it, and never be freed.
            saved = [each.detach() for each in (*inputs, *outputs)]
            context.save_for_backward(*saved)
            context.versions = [each.inplace_version for each in saved]
            context.gradient_of, context.tracked = backward, [not each.stop_gradient for each in inputs]
            return outputs

        @staticmethod
        def backward(context: Any, *gradients: Any) -> Any:
            if _paddle().is_grad_enabled():  # or the terms that pass through this gradient would be lost unseen
                raise Unimplemented("adapter's gradients have no gradients of their own: create_graph=True cannot work")
            saved = context.saved_tensor()
            saved = unless_overwritten(saved, context.versions, [each.inplace_version for each in saved])
            inputs, outputs = saved[: len(context.tracked)], saved[len(context.tracked) :]
            return (list(compress(context.gradient_of(inputs, outputs, gradients), context.tracked)),)

    return Adapter


def _refuse_once_freed(backward: weakref.ref[Any], gradient: Any) -> None:
    """`backward()` frees a PyLayer's context, even with retain_graph, and the next crashes. A hook runs before that."""
    if backward() is None:
        raise Unimplemented(
            "Paddle cannot run a second backward pass through adapter's functions or layers, even with "
            "retain_graph=True: add the losses and call backward once, or run the forward pass again"
        )


class Paddle(Framework):
    name, _has_own_streams = "paddle", True

    def takes(self, cls: type) -> bool:
        return "paddle" in sys.modules and issubclass(cls, _paddle().Tensor)

    def view(self, obj: Any, layout: FormatTag | None) -> Tensor:
        if not obj.is_dense():
            raise InvalidArgument("the Paddle tensor is sparse, distributed or uninitialised, not plain memory")
        shape, strides = tuple(obj.shape), tuple(obj.strides)
        pointer = obj.data_ptr() if obj._is_initialized() else 0
        tensor = view_memory(pointer, shape, strides, obj.dtype, layout, obj, True, _engine(obj.place))
        if tensor._engine != "cpu":
            tensor._stream = _current_stream
        return tensor

    def retain(self, obj: Any) -> object:
        # contiguous() and others swap the memory under a tensor and all its detached copies, but not under a capsule.
        return _paddle().to_dlpack(obj.detach()) if obj._is_initialized() else obj

    def allocate(self, shape: tuple[int, ...], dtype: DataType, engine: str, order: tuple[int, ...] | None) -> Any:
        made = _paddle()._C_ops.empty(list(shape), getattr(_paddle(), COMMON_NAMES[dtype]), _place(engine))
        if (nbytes := prod(shape) * dtype.bits // 8) >= LARGE and made.place.is_cpu_place():
            ask_for_huge_pages(made.data_ptr(), nbytes)
        return made

    def share(self, tensor: Tensor) -> Any:
        # Paddle ignores DLPack's read-only flag, and some of its operators ignore strides.
        shareable = tensor._writable and tensor.desc.size and tensor.format != "strided"
        return _paddle().from_dlpack(tensor) if shareable and _engine(_place(tensor.engine)) == tensor.engine else None

    def tracks(self, obj: Any) -> bool:
        return not getattr(obj, "stop_gradient", True) and _paddle().is_grad_enabled()

    def differentiate(
        self, forward: Callable[..., tuple[Any, ...]], backward: Callable[..., tuple[Any, ...]], inputs: Sequence[Any]
    ) -> tuple[Any, ...]:
        # Only in one list of tracked tensors does Paddle accept a gradient that `paddle.grad` did not ask for.
        tracked = [each for each in inputs if not each.stop_gradient]
        outputs = _layer().apply(tracked, SimpleNamespace(forward=forward, backward=backward, inputs=inputs))
        outputs = tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)
        outputs[0].register_hook(partial(_refuse_once_freed, weakref.ref(backward)))  # only the context holds it
        return outputs


@hookimpl
def adapter_frameworks() -> list[Framework]:
    return [Paddle()]
