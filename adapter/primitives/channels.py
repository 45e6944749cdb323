"""Parameters that hold one value per channel."""

from __future__ import annotations

from numbers import Real
from typing import Any

import numpy as np

from adapter.core.arrays import Constant
from adapter.core.problem import check, check_desc
from adapter.errors import InvalidArgument
from adapter.layout import MemoryDesc
from adapter.layout.data_type import FLOATS


def as_parameter(value: Any) -> Any:
    """A tensor as it is, and a Python number or list as f32."""
    if not isinstance(value, Real | list | tuple):
        return value
    try:
        return np.array(value, np.float32, ndmin=1).view(Constant)
    except (TypeError, ValueError, OverflowError):
        raise InvalidArgument(f"{value!r} is not a tensor or a list of numbers") from None


def check_per_channel(name: str, desc: MemoryDesc, channels: int) -> None:
    """It may also hold one value for all channels, and have further axes of size 1."""
    check_desc(name, desc, FLOATS)
    fits = desc.size == 1 or (desc.size == channels and channels in desc.shape)
    check(fits, f"{name} has shape {desc.shape}, but needs shape {(channels,)}: one value per channel")
