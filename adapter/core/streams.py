"""Which CUDA stream a call's work goes on, and how to wait for it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from adapter.errors import InvalidArgument

_LEGACY_DEFAULT = 1  # the default stream's name in DLPack and __cuda_array_interface__, where 0 is not allowed


class Stream(NamedTuple):
    handle: int  # 0 for the default stream
    owner: object  # keeps it alive

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    @property
    def exchanged(self) -> int:
        """As the exchange protocols name it."""
        return self.handle or _LEGACY_DEFAULT


def from_handle(handle: int, owner: object = None) -> Stream:
    return Stream(0 if handle == _LEGACY_DEFAULT else handle, owner)


def as_stream(obj: Any) -> Stream:
    """A bare number is refused, since a wrong one would crash the driver."""
    if isinstance(obj, Stream):
        return obj
    if hasattr(obj, "__cuda_stream__"):
        return from_handle(obj.__cuda_stream__()[1], obj)
    handle = getattr(obj, "cuda_stream", None)  # an older PyTorch's
    if not isinstance(handle, int):
        raise InvalidArgument(f"expected a CUDA stream of CuPy, PyTorch or Paddle, not {obj!r}")
    return from_handle(handle, obj)


_passed: ContextVar[Stream | None] = ContextVar("adapter stream", default=None)
passed = _passed.get


@contextmanager
def stream(stream: Any) -> Iterator[None]:
    """Queue the GPU work of this thread or task on a CuPy, PyTorch or Paddle stream, within a `with` block."""
    token = _passed.set(as_stream(stream))
    try:
        yield
    finally:
        _passed.reset(token)
