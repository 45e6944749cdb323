"""Scales and zero points: real value = (integer - zero_point) * scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from adapter.errors import InvalidArgument
from adapter.layout.data_type import DataType, integer_range


@dataclass(frozen=True, init=False)
class Quant:
    """A scale and a zero point, each one number or one per channel."""

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]

    def __init__(self, scale: Any, zero_point: Any = 0) -> None:
        with np.errstate(over="ignore"):
            scales, zeros = _numbers("scale", scale).astype(np.float32), _numbers("zero_point", zero_point)
        if not (np.isfinite(scales) & (scales != 0)).all():
            raise InvalidArgument(f"scale must be finite and not zero in f32, not {scale!r}")
        if not ((zeros == np.rint(zeros)) & (zeros >= -(2**31)) & (zeros < 2**31)).all():
            raise InvalidArgument(f"zero_point must be a whole number within s32, not {zero_point!r}")
        for name, values in (("scale", scales), ("zero_point", zeros.astype(np.int32))):
            object.__setattr__(self, name, values.item() if values.size == 1 else tuple(values.tolist()))

    @property
    def _is_vector(self) -> bool:
        return isinstance(self.scale, tuple) or isinstance(self.zero_point, tuple)

    @property
    def _keeps_sign(self) -> bool:
        """Whether each integer has the sign of the value that it stands for."""
        return self.zero_point == 0 and bool(np.min(self.scale) > 0)

    def _arrays(self, length: int, dtype: DataType) -> tuple[np.ndarray, np.ndarray]:
        """Both as vectors of this length, for integers of type `dtype`."""
        for name, values in (("scale", self.scale), ("zero_point", self.zero_point)):
            if isinstance(values, tuple) and len(values) != length:
                raise InvalidArgument(f"{name} has {len(values)} values, but needs 1 or {length}")
        scales, zeros = np.full(length, self.scale, np.float32), np.full(length, self.zero_point, np.int32)
        low, high = integer_range(dtype)
        if ((zeros < low) | (zeros > high)).any():
            raise InvalidArgument(f"zero_point {self.zero_point} is outside the range of {dtype}, {low} to {high}")
        return scales, zeros


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(None if isinstance(value, str | bytes) else value, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgument(f"{name} must be a number or a vector of numbers, not {value!r}") from None
    if array.ndim > 2:  # a matrix is a recurrent layer's scales, by gate and output
        raise InvalidArgument(f"{name} must be a number or a vector, but has shape {array.shape}")
    return array.reshape(-1)
