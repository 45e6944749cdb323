"""Repeats a call on one NumPy array. On small arrays, viewing, planning and checking take longer than the kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from adapter.core import registry
from adapter.core.arrays import address, new_array
from adapter.core.config import Settings, current
from adapter.core.primitive import Primitive
from adapter.core.tensor import Tensor


class Shortcut:
    """For one call's options, and one shape, strides and type of its array."""

    _known: tuple[Settings | None, Callable[[np.ndarray], np.ndarray | None] | None] = (None, None)

    def take(self, array: np.ndarray) -> np.ndarray | None:
        settings, again = self._known
        return again(array) if again and settings is current() else None

    def learn(self, planned: Primitive, tensors: Mapping[str, Tensor], result: Any) -> None:
        """From a call that went the long way, if that was one kernel from the array into a new contiguous one."""
        is_direct = tensors.keys() == {"src", "dst"} and all(tensors[n]._desc == d for n, d in planned._wanted.items())
        is_plain = type(result) is np.ndarray and result.flags.c_contiguous
        if not (is_direct and is_plain) or planned.engine != "cpu" or current().verbose:
            return
        run, src, dst, shape = planned._run, tensors["src"]._desc, tensors["dst"]._desc, result.shape

        def again(array: np.ndarray) -> np.ndarray | None:
            if (pointer := address(array)) % array.itemsize:
                return None
            made = new_array(shape, dst.dtype)
            run(
                {"src": Tensor(src, pointer, array, False, "cpu"), "dst": Tensor(dst, address(made), made, True, "cpu")}
            )
            return made

        self._known = current(), again


@registry.cached
def _shortcut(*key: Any) -> Shortcut:
    return Shortcut()


def shortcut(array: np.ndarray, *options: Any) -> Shortcut | None:
    try:
        return _shortcut(array.shape, array.strides, array.dtype, *options)
    except TypeError:  # an option is a list or an array
        return None
