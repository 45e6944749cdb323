"""PaddlePaddle tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from adapter.core.problem import check
from adapter.core.protocols import Framework, hookimpl
from adapter.core.streams import Stream, as_stream
from adapter.core.tensor import Tensor, view_memory
from adapter.errors import InvalidArgument
from adapter.layout import DataType, FormatTag
from adapter.layout.data_type import COMMON_NAMES
from adapter.plugins import load_framework, unless_overwritten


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
        def forward(context: Any, forward: Any, backward: Any, *inputs: Any) -> Any:
            outputs = forward(inputs)
            context.mark_non_differentiable(*(each for each in outputs if not each.is_floating_point()))
            # An output itself would own this context and be owned by it, and never be freed.
            saved = [each.detach() for each in (*inputs, *outputs)]
            context.save_for_backward(*saved)
            context.versions = [each.inplace_version for each in saved]
            context.gradient_of, context.count = backward, len(inputs)
            return outputs

        @staticmethod
        def backward(context: Any, *gradients: Any) -> Any:
            saved = context.saved_tensor()
            saved = unless_overwritten(saved, context.versions, [each.inplace_version for each in saved])
            return context.gradient_of(saved[: context.count], saved[context.count :], gradients)

    return Adapter


class Paddle(Framework):
    name = "paddle"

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
        return _paddle()._C_ops.empty(list(shape), getattr(_paddle(), COMMON_NAMES[dtype]), _place(engine))

    def share(self, tensor: Tensor) -> Any:
        # Paddle ignores DLPack's read-only flag, and some of its operators ignore strides.
        shareable = tensor._writable and tensor.desc.size and tensor.format != "strided"
        return _paddle().from_dlpack(tensor) if shareable and _engine(_place(tensor.engine)) == tensor.engine else None

    def tracks(self, obj: Any) -> bool:
        return not getattr(obj, "stop_gradient", True) and _paddle().is_grad_enabled()

    def differentiate(
        self, forward: Callable[..., tuple[Any, ...]], backward: Callable[..., tuple[Any, ...]], inputs: Sequence[Any]
    ) -> tuple[Any, ...]:
        outputs = _layer().apply(forward, backward, *inputs)
        return tuple(outputs) if isinstance(outputs, tuple | list) else (outputs,)


@hookimpl
def adapter_frameworks() -> list[Framework]:
    return [Paddle()]
