"""GPU memory and streams, by way of CuPy."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple

from adapter.core import streams
from adapter.core.arrays import numpy_dtype, stored_layout
from adapter.core.protocols import Engine
from adapter.core.streams import Stream
from adapter.core.tensor import Tensor

_INSTALL = "pip install 'dnn-adapter[cuda]', or for CUDA 13, 'cupy-cuda13x[ctk]'"
_OLDEST_CUPY = 14


def cupy() -> Any:
    return import_module("cupy")


class _Allocation(NamedTuple):
    """Once this is dropped, CuPy's pool hands the memory to later work on `stream`, without waiting."""

    memory: Any
    stream: Stream


def _index(device: str) -> int:
    return int(device.partition(":")[2])


def _current() -> Stream:
    return streams.as_stream(cupy().cuda.get_current_stream())


def _in_cupy(stream: Stream) -> Any:
    known = cupy().cuda.Stream
    return stream.owner if isinstance(stream.owner, known) else known.from_external(stream)


def _streams_of(tensors: Collection[Tensor]) -> list[Stream]:
    """Where these tensors may have been written, and where their memory may be reused. Their frameworks' lead."""
    found = [each._stream(each._engine) for each in tensors if each._stream]
    return found + [each._owner.stream for each in tensors if isinstance(each._owner, _Allocation)]


def _wait(waiter: Any, others: Collection[Stream]) -> None:
    for other in others:
        waiter.wait_event(_in_cupy(other).record())


@contextmanager
def queue(device: str, tensors: Collection[Tensor] = ()) -> Iterator[Any]:
    """Make the device and the caller's stream CuPy's current ones, for work on these tensors.

    If a tensor belongs to another stream, the work follows what is queued there, and what is queued there next follows
    the work. So the other stream sees the results, and cannot reuse the memory too soon. The host never waits.
    """
    with cupy().cuda.Device(_index(device)):
        own = _streams_of(tensors)
        chosen = streams.passed() or (own[0] if any(each._stream for each in tensors) else _current())
        others = {each.handle: each for each in own if each.handle != chosen.handle}.values()
        with _in_cupy(chosen) as stream:
            _wait(stream, others)
            try:
                yield stream
            finally:
                for other in others:
                    _wait(_in_cupy(other), [chosen])


def copy_bytes(dst: int, src: int, nbytes: int, stream: Any) -> None:
    """From ordinary host memory, it has read the source by the time it returns."""
    runtime = cupy().cuda.runtime
    if nbytes:
        runtime.memcpyAsync(dst, src, nbytes, runtime.memcpyDefault, stream.ptr)


class CUDA(Engine):
    kind = "cuda"

    def unavailable(self, device: str) -> str | None:
        try:
            version = cupy().__version__
        except ImportError as error:
            missing = error.name == "cupy" and isinstance(error, ModuleNotFoundError)
            cause = "is not installed" if missing else f"cannot be imported ({' '.join(str(error).split())})"
            return f"CuPy {cause}: {_INSTALL}"
        if int(version.partition(".")[0]) < _OLDEST_CUPY:
            return f"CuPy {version} is older than {_OLDEST_CUPY}: {_INSTALL}"
        try:
            names, cause = [f"cuda:{i}" for i in range(cupy().cuda.runtime.getDeviceCount())], "CUDA lists none"
        except RuntimeError as error:
            names, cause = [], str(error)
        if not names:
            return (
                f"CuPy finds no GPU ({cause}): it needs an NVIDIA GPU and driver, and CUDA_VISIBLE_DEVICES to allow it"
            )
        return None if device in ("cuda", *names) else f"there is no such GPU: choose from {', '.join(names)}"

    def default_device(self) -> str:
        return f"cuda:{cupy().cuda.runtime.getDevice()}"

    def describe(self) -> str:
        runtime = cupy().cuda.runtime
        names = [runtime.getDeviceProperties(i)["name"].decode() for i in range(runtime.getDeviceCount())]
        return f"CuPy {cupy().__version__}; " + ", ".join(f"cuda:{i} is {name}" for i, name in enumerate(names))

    def allocate(self, nbytes: int, device: str, zeroed: bool) -> tuple[int, object]:
        with queue(device) as stream:
            memory = cupy().cuda.alloc(max(nbytes, 1))
            if zeroed:
                cupy().cuda.runtime.memsetAsync(memory.ptr, 0, nbytes, stream.ptr)
            return memory.ptr, _Allocation(memory, streams.as_stream(stream))

    def copy(self, dst: Tensor, src: Tensor) -> None:
        nbytes, sides = src.desc.nbytes, [each for each in (src, dst) if each.engine != "cpu"]
        if not nbytes:
            return
        if sides[0].engine != sides[-1].engine:
            return self._copy_between_devices(dst, src)
        with queue(sides[0].engine, sides) as stream:
            copy_bytes(dst.pointer, src.pointer, nbytes, stream)
            # The caller is free to read or change host memory on return, and a copy from pinned memory is still queued.
            is_pinned = src.engine == "cpu" and cupy().cuda.runtime.pointerGetAttributes(src.pointer).type
            if dst.engine == "cpu" or is_pinned:
                stream.synchronize()

    def _copy_between_devices(self, dst: Tensor, src: Tensor) -> None:
        with queue(src.engine, [src]) as source:
            written = source.record()
            with queue(dst.engine, [dst]) as target:
                target.wait_event(written)
                copy_bytes(dst.pointer, src.pointer, src.desc.nbytes, target)
                copied = target.record()
            source.wait_event(copied)

    def array(self, tensor: Tensor) -> Any:
        with cupy().cuda.Device(_index(tensor.engine)):
            return self._array_for(tensor, _current())

    def synchronize(self, device: str) -> None:
        with queue(device) as stream:
            (stream if streams.passed() else cupy().cuda.Device()).synchronize()

    def _stream(self, device: str) -> Stream:
        with queue(device) as stream:
            return streams.as_stream(stream)

    def _array_for(self, tensor: Tensor, consumer: Stream | None) -> Any:
        cuda, (low, high) = cupy().cuda, tensor.desc._span
        shape, strides = stored_layout(tensor.desc)
        with cuda.Device(_index(tensor.engine)):
            if consumer:
                _wait(_in_cupy(consumer), [each for each in _streams_of([tensor]) if each.handle != consumer.handle])
            memory = cuda.UnownedMemory(tensor.pointer + low, high - low, tensor._owner, _index(tensor.engine))
            return cupy().ndarray(shape, numpy_dtype(tensor.dtype), cuda.MemoryPointer(memory, -low), strides)
