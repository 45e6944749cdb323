"""Repeats a call on one NumPy array. On small arrays, viewing, planning and checking take longer than the kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from adapter.core import registry
from adapter.core.arrays import SMALL_BYTES, address, new_array
from adapter.core.config import current
from adapter.core.primitive import Primitive
from adapter.core.tensor import Tensor


class Shortcut:
    """For one call's options, and one shape, strides and type of its array."""

    take: Callable[[np.ndarray], np.ndarray | None] = staticmethod(lambda array: None)

    def learn(self, planned: Primitive, tensors: Mapping[str, Tensor], result: Any) -> None:
        """From a call that went the long way, if that was one kernel from the array into a new contiguous one."""
        is_direct = tensors.keys() == {"src", "dst"} and all(tensors[n]._desc == d for n, d in planned._wanted.items())
        is_plain = type(result) is np.ndarray and result.flags.c_contiguous
        if not (is_direct and is_plain) or planned.engine != "cpu" or current().verbose:
            return
        src, dst, settings = tensors["src"]._desc, tensors["dst"]._desc, current()
        width, is_small = src.dtype.bits // 8, result.nbytes < SMALL_BYTES
        new = partial(np.empty, result.shape, result.dtype) if is_small else partial(new_array, result.shape, dst.dtype)
        run, between = planned._run, getattr(planned._run, "between", None)

        def take(array: np.ndarray) -> np.ndarray | None:
            if (pointer := address(array)) % width or current() is not settings:
                return None
            made: np.ndarray = new()
            if between:
                between(pointer, address(made))
            else:
                source = Tensor(src, pointer, array, False, "cpu")
                run({"src": source, "dst": Tensor(dst, address(made), made, True, "cpu")})
            return made

        self.take = take


@registry.cached
def _shortcut(*key: Any) -> Shortcut:
    return Shortcut()


def shortcut(array: np.ndarray, *options: Any) -> Shortcut | None:
    try:
        return _shortcut(array.shape, array.strides, array.dtype, *options)
    except TypeError:  # an option is a list or an array
        return None
