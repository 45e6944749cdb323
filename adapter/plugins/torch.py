"""PyTorch tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from adapter.core.protocols import Framework, hookimpl
from adapter.core.streams import Stream, from_handle
from adapter.core.tensor import Tensor, view_memory
from adapter.errors import InvalidArgument
from adapter.layout import DataType, FormatTag
from adapter.layout.data_type import COMMON_NAMES
from adapter.plugins import LARGE, ask_for_huge_pages, load_framework, unless_overwritten


@cache
def _torch() -> Any:
    return load_framework("torch", "torch")


@cache
def _device(engine: str) -> Any:
    """The CPU for an engine that PyTorch cannot reach."""
    return _torch().device(engine if engine.startswith("cuda") and _torch().cuda.is_available() else "cpu")


def _current_stream(engine: str) -> Stream:
    stream = _torch().cuda.current_stream(_device(engine).index)
    return from_handle(stream.cuda_stream, stream)


def _watch(tensor: Any) -> Any:
    """An empty tensor that counts the changes made to this one, without keeping its memory."""
    watch = tensor.detach()
    watch.data = tensor.new_empty(0)
    return watch


@cache
def _function() -> Any:
    class Adapter(_torch().autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, forward: Any, backward: Any, *inputs: Any) -> Any:
            outputs = forward(inputs)
            context.mark_non_differentiable(*(each for each in outputs if not each.is_floating_point()))
            context.save_for_backward(*inputs, *(each.data for each in outputs))  # `data` escapes PyTorch's own check
            context.watches = [_watch(each) for each in outputs]
            context.versions = [each._version for each in outputs]
            context.gradient_of, context.count = backward, len(inputs)
            return outputs

        @staticmethod
        @_torch().autograd.function.once_differentiable  # type: ignore[untyped-decorator]
        def backward(context: Any, *gradients: Any) -> Any:
            saved, versions = context.saved_tensors, [each._version for each in context.watches]
            outputs = unless_overwritten(saved[context.count :], context.versions, versions)
            resolved = [each.resolve_neg() for each in gradients]
            return None, None, *context.gradient_of(saved[: context.count], outputs, resolved)

    return Adapter


class Torch(Framework):
    name, _has_own_streams = "torch", True

    def takes(self, cls: type) -> bool:
        return "torch" in sys.modules and issubclass(cls, _torch().Tensor)

    def view(self, obj: Any, layout: FormatTag | None) -> Tensor:
        if obj.layout is not _torch().strided or obj.is_nested or obj.is_quantized:
            raise InvalidArgument("the tensor is sparse, mkldnn, nested or quantised: make it a plain one first")
        if obj.is_neg():
            raise InvalidArgument("the tensor is a lazily negated view: call resolve_neg() first")
        if not (obj.is_cpu or obj.is_cuda):
            raise InvalidArgument(f"device {obj.device} has no engine: move the tensor to the CPU")
        engine = "cpu" if obj.is_cpu else f"cuda:{obj.get_device()}"
        tensor = view_memory(obj.data_ptr(), tuple(obj.shape), obj.stride(), obj.dtype, layout, obj, True, engine)
        end = obj.storage_offset() * obj.element_size() + tensor._desc._span[1]
        if tensor._desc.size and end > obj.untyped_storage().nbytes():
            raise InvalidArgument("the tensor's storage has been shrunk below its shape")
        if engine != "cpu":
            tensor._stream = _current_stream
        return tensor

    def retain(self, obj: Any) -> object:
        # Lending a storage to NumPy pins it: resize_() then raises rather than frees what we point to.
        if obj.is_cpu:
            _torch().empty(0, dtype=_torch().uint8, device="cpu").set_(obj.untyped_storage()).numpy()
        return obj.untyped_storage()

    def allocate(self, shape: tuple[int, ...], dtype: DataType, engine: str, order: tuple[int, ...] | None) -> Any:
        torch = _torch()
        options = {"dtype": getattr(torch, COMMON_NAMES[dtype]), "device": _device(engine)}
        made = torch.empty(shape, **options) if order is None else torch.empty_permuted(shape, order, **options)
        if made.nbytes >= LARGE and made.is_cpu:
            ask_for_huge_pages(made.data_ptr(), made.nbytes)
        return made

    def share(self, tensor: Tensor) -> Any:
        # PyTorch ignores DLPack's read-only flag, and aborts on a negative stride.
        reachable = tensor.engine == "cpu" or _device(tensor.engine).type == "cuda"
        shareable = reachable and tensor._writable and min(tensor.desc.strides or (0,)) >= 0
        return _torch().from_dlpack(tensor) if shareable else None

    def tracks(self, obj: Any) -> bool:
        return isinstance(obj, _torch().Tensor) and obj.requires_grad and _torch().is_grad_enabled()

    def differentiate(
        self, forward: Callable[..., tuple[Any, ...]], backward: Callable[..., tuple[Any, ...]], inputs: Sequence[Any]
    ) -> tuple[Any, ...]:
        return tuple(_function().apply(forward, backward, *inputs))


@hookimpl
def adapter_frameworks() -> list[Framework]:
    return [Torch()]
