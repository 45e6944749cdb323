"""What the layers share: the choice between our kernels and Paddle's, and Paddle's spellings of a window."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import paddle
from paddle.base.dygraph.base import in_sot_simulation_mode
from paddle.jit.sot.utils import no_eval_frame

from adapter.core.problem import one_of
from adapter.primitives.window import Axis, padding_pairs

FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}


def _is_ours(tensor: Any) -> bool:
    is_dense = isinstance(tensor, paddle.Tensor) and tensor.is_dense()
    return bool(is_dense and tensor.dtype == paddle.float32 and tensor.place.is_cpu_place() and all(tensor.shape))


def _kernels_or(theirs: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(theirs)  # so it has Paddle's signature, and `paddle.jit` unwraps it and converts Paddle's source
    def forward(self: DropIn, *args: Any, **kwargs: Any) -> Any:
        is_eager = paddle.in_dynamic_mode() and not in_sot_simulation_mode()
        result = self._try_kernels(args, kwargs) if is_eager else None
        return theirs(self, *args, **kwargs) if result is None else result

    return forward


class DropIn(paddle.nn.Layer):
    """Goes before one of Paddle's layers among a class's bases. It has no state, so `swap` need only set the class."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        base: Any
        for base in cls.__bases__:
            if not issubclass(base, DropIn) and base.__module__.startswith("paddle."):
                cls.forward = _kernels_or(base.forward)

    # Where `to_static` gives up on a frame and runs it as it is, it would still trace what that frame calls.
    @no_eval_frame  # type: ignore[untyped-decorator]
    def _try_kernels(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        options = dict(kwargs)
        x = args[0] if args else options.pop("x" if "x" in options else "input", None)
        held = (getattr(self, name, None) for name in ("weight", "bias", "_mean", "_variance"))
        if paddle.is_autocast_enabled() or not _is_ours(x) or not all(each is None or _is_ours(each) for each in held):
            return None
        return self._run(x, *args[1:], **options)

    def _run(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """The result, or None where Paddle has a rule or an error of its own."""
        raise NotImplementedError


def spatial_shape(x: Any, data_format: str, rank: int) -> list[int] | None:
    """None if `x` has the wrong rank."""
    channels_last = one_of("data_format", data_format, FORMATS[rank]).endswith("C")
    return None if x.ndim != rank + 2 else x.shape[1:-1] if channels_last else x.shape[2:]


def explicit_padding(
    padding: Sequence[int], algorithm: str, shape: Sequence[int], kernel: Sequence[int], stride: Sequence[int]
) -> tuple[tuple[int, ...], ...]:
    """(before, after) for each axis, from what Paddle's `_update_padding_nd` makes of the user's spelling."""
    axes = [Axis(size, 0, *window) for size, *window in zip(shape, kernel, stride, strict=True)]
    pairs = padding if len(padding) == len(shape) else list(zip(padding[::2], padding[1::2], strict=True))
    return padding_pairs("same" if algorithm == "SAME" else pairs, axes)
