"""GPU memory and streams, by way of CuPy."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

from adapter.core import streams
from adapter.core.arrays import numpy_dtype, stored_layout
from adapter.core.protocols import Engine
from adapter.core.streams import Stream
from adapter.core.tensor import Tensor

_INSTALL = "pip install 'dnn-adapter[cuda]', or for CUDA 13, 'cupy-cuda13x[ctk]'"
_OLDEST_CUPY = 14


@cache
def cupy() -> Any:
    return import_module("cupy")


class _Allocation(NamedTuple):
    """Once this is dropped, CuPy's pool hands the memory to later work on `stream`, without waiting."""

    memory: Any
    stream: Stream


@cache
def _index(device: str) -> int:
    return int(device.partition(":")[2])


def _of_cupy(stream: Any) -> Stream:
    return streams.from_handle(stream.ptr, stream)


def _current() -> Stream:
    return _of_cupy(cupy().cuda.get_current_stream())


def _in_cupy(stream: Stream) -> Any:
    known = cupy().cuda.Stream
    return stream.owner if isinstance(stream.owner, known) else known.from_external(stream)


def _streams_of(tensors: Collection[Tensor]) -> tuple[list[Stream], list[Stream]]:
    """Of tensors on one device: their frameworks' streams, and those on which their memory may be reused."""
    found, allocated, asked = [], [], None
    for each in tensors:
        if each._stream and (each._stream is not asked):
            asked = each._stream
            found.append(asked(each._engine))
        if type(each._owner) is _Allocation:
            allocated.append(each._owner.stream)
    return found, allocated


class Queue:
    """Makes the device and the caller's stream CuPy's current ones, for work on these tensors.

    If a tensor belongs to another stream, the work follows what is queued there, and what is queued there next follows
    the work. So the other stream sees the results, and cannot reuse the memory too soon. The host never waits.
    """

    __slots__ = ("_device", "_entered", "_others", "_stream", "_tensors")

    def __init__(self, device: str, tensors: Collection[Tensor] = ()) -> None:
        self._device, self._tensors = device, tensors
        self._entered: list[Any] = []  # only what is not current already, since this is on the path of every call
        self._others: dict[int, Stream] = {}

    def __enter__(self) -> Any:
        try:
            cuda, index = cupy().cuda, _index(self._device)
            if cuda.runtime.getDevice() != index:
                self._entered.append(cuda.Device(index).__enter__())
            stream, (theirs, allocated) = cuda.get_current_stream(), _streams_of(self._tensors)
            chosen, handle = streams.passed() or (theirs[0] if theirs else None), stream.ptr
            if chosen and chosen.handle != handle:
                stream, handle = _in_cupy(chosen).__enter__(), chosen.handle
                self._entered.append(stream)
            for each in theirs + allocated:
                if each.handle != handle and each.handle not in self._others:
                    stream.wait_event(_in_cupy(each).record())
                    self._stream, self._others[each.handle] = stream, each
            return stream
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            for other in self._others.values():
                _in_cupy(other).wait_event(self._stream.record())
        finally:
            while self._entered:
                self._entered.pop().__exit__(None, None, None)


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
        with Queue(device) as stream:
            memory = cupy().cuda.alloc(max(nbytes, 1))
            if zeroed:
                cupy().cuda.runtime.memsetAsync(memory.ptr, 0, nbytes, stream.ptr)
            return memory.ptr, _Allocation(memory, _of_cupy(stream))

    def copy(self, dst: Tensor, src: Tensor) -> None:
        nbytes, sides = src.desc.nbytes, [each for each in (src, dst) if each.engine != "cpu"]
        if not nbytes:
            return
        if sides[0].engine != sides[-1].engine:
            return self._copy_between_devices(dst, src)
        with Queue(sides[0].engine, sides) as stream:
            copy_bytes(dst.pointer, src.pointer, nbytes, stream)
            # The caller is free to read or change host memory on return, and a copy from pinned memory is still queued.
            is_pinned = src.engine == "cpu" and cupy().cuda.runtime.pointerGetAttributes(src.pointer).type
            if dst.engine == "cpu" or is_pinned:
                stream.synchronize()

    def _copy_between_devices(self, dst: Tensor, src: Tensor) -> None:
        with Queue(src.engine, [src]) as source:
            written = source.record()
            with Queue(dst.engine, [dst]) as target:
                target.wait_event(written)
                copy_bytes(dst.pointer, src.pointer, src.desc.nbytes, target)
                copied = target.record()
            source.wait_event(copied)

    def array(self, tensor: Tensor) -> Any:
        with cupy().cuda.Device(_index(tensor.engine)):
            return self._array_for(tensor, _current())

    def synchronize(self, device: str) -> None:
        with Queue(device) as stream:
            (stream if streams.passed() else cupy().cuda.Device()).synchronize()

    def _stream(self, device: str) -> Stream:
        with Queue(device) as stream:
            return _of_cupy(stream)

    def _array_for(self, tensor: Tensor, consumer: Stream | None) -> Any:
        cuda, (low, high) = cupy().cuda, tensor.desc._span
        shape, strides = stored_layout(tensor.desc)
        with cuda.Device(_index(tensor.engine)):
            for each in chain(*_streams_of([tensor])):
                if consumer and each.handle != consumer.handle:
                    _in_cupy(consumer).wait_event(_in_cupy(each).record())
            memory = cuda.UnownedMemory(tensor.pointer + low, high - low, tensor._owner, _index(tensor.engine))
            return cupy().ndarray(shape, numpy_dtype(tensor.dtype), cuda.MemoryPointer(memory, -low), strides)
