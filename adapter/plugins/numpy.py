"""NumPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from adapter.core.arrays import host_array, new_array, view_array
from adapter.core.protocols import Framework, hookimpl
from adapter.core.tensor import Tensor
from adapter.errors import InvalidArgument
from adapter.layout import DataType


class NumPy(Framework):
    name = "numpy"

    def takes(self, cls: type) -> bool:
        if issubclass(cls, np.ndarray) and hasattr(cls, "mask"):
            raise InvalidArgument("a masked array would lose its mask: call filled() first")
        return issubclass(cls, np.ndarray)

    view = staticmethod(view_array)  # type: ignore[assignment]

    def allocate(self, shape: tuple[int, ...], dtype: DataType, engine: str, order: tuple[int, ...] | None) -> Any:
        if order is None:
            return new_array(shape, dtype)
        return new_array(tuple(shape[axis] for axis in order), dtype).transpose(np.argsort(order))

    def share(self, tensor: Tensor) -> Any:
        return host_array(tensor) if tensor.engine == "cpu" else None


@hookimpl
def adapter_frameworks() -> list[Framework]:
    return [NumPy()]
