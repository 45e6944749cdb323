"""Caffe2-style tensors: an array with its `order`, and for int8 its scale and zero point."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from adapter.core.arrays import host_array, new_array, view_array
from adapter.core.problem import check, one_of
from adapter.core.protocols import Framework, hookimpl
from adapter.core.quant import Quant
from adapter.core.tensor import Tensor
from adapter.layout import DataType, FormatTag, to_data_layout
from adapter.layout.tag import channels_last_tag, plain_tag


@dataclass(frozen=True, eq=False)
class Blob:
    """`order` is "NCHW" or "NHWC" at any rank, as in Caffe2. An integer blob may have a scale and a zero point."""

    data: np.ndarray
    order: str = "NCHW"
    scale: float | None = None
    zero_point: int = 0

    def __post_init__(self) -> None:
        check(isinstance(self.data, np.ndarray), f"a Blob holds a NumPy array, not {type(self.data).__name__}")
        object.__setattr__(self, "order", one_of("order", to_data_layout(self.order), ("NCHW", "NHWC")))
        if self.scale is not None or self.zero_point:
            check(self.data.dtype.kind in "iu", f"a scale and a zero point need integers, not {self.data.dtype}")
            check(not _quant_of(self)._is_vector, "a blob has one scale and one zero point, not one per channel")
            _quant_of(self)._arrays(1, DataType(self.data.dtype.name))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.data.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.data, dtype, copy=copy)


def _quant_of(blob: Blob) -> Quant:
    return Quant(1.0 if blob.scale is None else blob.scale, blob.zero_point)


class Caffe2(Framework):
    name = "caffe2"

    def takes(self, cls: type) -> bool:
        return issubclass(cls, Blob)

    def layout(self, obj: Blob) -> FormatTag:
        rank = obj.data.ndim
        return channels_last_tag(rank) if obj.order == "NHWC" and rank > 2 else plain_tag(rank)

    def view(self, obj: Blob, layout: FormatTag | None) -> Tensor:
        own = self.layout(obj)
        check(not layout or layout._order == own._order, f"the blob's order is {obj.order}, not {layout}")
        tensor = view_array(obj.data, layout or own)
        if obj.scale is not None or obj.zero_point:
            tensor._quant = _quant_of(obj)
        return tensor

    def allocate(self, shape: tuple[int, ...], dtype: DataType, engine: str, order: tuple[int, ...] | None) -> Any:
        return new_array(shape, dtype)

    def share(self, tensor: Tensor) -> Any:
        return host_array(tensor) if tensor.engine == "cpu" and tensor.format != "strided" else None

    def deliver(self, obj: Any, layout: FormatTag | None, quant: Quant | None, like: Any) -> Blob:
        order = "NCHW"
        if layout and (layout.is_blocked or layout._order != plain_tag(obj.ndim)._order):
            last = layout.is_plain and layout._order == channels_last_tag(obj.ndim)._order
            check(last, f"a Caffe2 blob is NCHW or NHWC, not {layout}")
            order = "NHWC"
        return Blob(obj, order, quant.scale, quant.zero_point) if quant else Blob(obj, order)  # type: ignore[arg-type]


@hookimpl
def adapter_frameworks() -> list[Framework]:
    return [Caffe2()]
