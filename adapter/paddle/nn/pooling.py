"""Max, average and adaptive pooling."""

from __future__ import annotations

from math import prod
from typing import Any, ClassVar

import paddle
from paddle.nn.functional.pooling import _update_padding_nd

from adapter import ops
from adapter.core.call import Operation, call
from adapter.core.problem import Descs, real
from adapter.paddle.nn.drop_in import FORMATS, DropIn, explicit_padding, spatial_shape
from adapter.primitives.pooling import Pooling
from adapter.primitives.window import per_axis


def _problem(descs: Descs, ceil_mode: bool, mask: bool, *window: Any) -> Pooling:
    return Pooling(descs["src"], *window, ceil_mode=ceil_mode, return_indices=mask, keep_last_window=True)


_POOL, _POOL_WITH_MASK = Operation(_problem), Operation(_problem, ("dst", "indices"))


class _Pool(DropIn):
    _rank: ClassVar[int]
    _is_max: ClassVar[bool]

    def _option(self, name: str, default: Any = None) -> Any:
        """Paddle's layers differ in which options they have, and in whether an underscore comes first."""
        return vars(self).get(name, vars(self).get(f"_{name}", default))

    @property
    def _layout(self) -> str:
        return self._option("data_format", FORMATS[self._rank][0])  # type: ignore[no-any-return]


class _Sliding(_Pool):
    def _run(self, x: Any) -> Any:
        rank, layout, mask = self._rank, self._layout, bool(self._option("return_mask"))
        kernel = per_axis("kernel_size", self.kernel_size if rank == 1 else self.ksize, rank)
        stride = kernel if self.stride is None else per_axis("stride", self.stride, rank)
        padding, spelling = _update_padding_nd(self.padding, rank, layout.endswith("C"), self.ceil_mode)
        if (shape := spatial_shape(x, layout, rank)) is None:
            return None
        pairs = explicit_padding(padding, spelling, shape, kernel, stride)
        algorithm = "max" if self._is_max else "avg_exclude_padding" if self.exclusive else "avg_include_padding"
        for size, width, (before, after) in zip(shape, kernel, pairs, strict=True):
            # Paddle allows windows that hold only padding or overhang it, and has its own divisor for uneven padding.
            miscounted = before != after and (mask or algorithm == "avg_include_padding")
            if max(before, after) >= width or size + before + after < width or miscounted:
                return None
        if mask and (spelling == "SAME" or layout.endswith("C")):
            return None
        options = (bool(self.ceil_mode), mask, algorithm, kernel, stride, pairs)
        result = call(_POOL_WITH_MASK if mask else _POOL, {"src": x}, options, None, None, layout)
        divisor = self._option("divisor")
        return result if divisor is None else result * prod(kernel) / real("divisor_override", divisor)


class _Adaptive(_Pool):
    def _run(self, x: Any) -> Any:
        if (shape := spatial_shape(x, self._layout, self._rank)) is None:
            return None
        sizes = self._option("output_size")
        if isinstance(sizes, list | tuple) and len(sizes) == len(shape):
            sizes = [whole if size is None else size for size, whole in zip(sizes, shape, strict=True)]
        sizes = per_axis("output_size", sizes, self._rank)
        if self._is_max:
            return ops.adaptive_max_pool(x, sizes, return_indices=bool(self._option("return_mask")))
        return ops.adaptive_avg_pool(x, sizes, layout=self._layout)


class MaxPool1D(_Sliding, paddle.nn.MaxPool1D):
    _rank, _is_max = 1, True


class MaxPool2D(_Sliding, paddle.nn.MaxPool2D):
    _rank, _is_max = 2, True


class MaxPool3D(_Sliding, paddle.nn.MaxPool3D):
    _rank, _is_max = 3, True


class AvgPool1D(_Sliding, paddle.nn.AvgPool1D):
    _rank, _is_max = 1, False


class AvgPool2D(_Sliding, paddle.nn.AvgPool2D):
    _rank, _is_max = 2, False


class AvgPool3D(_Sliding, paddle.nn.AvgPool3D):
    _rank, _is_max = 3, False


class AdaptiveMaxPool1D(_Adaptive, paddle.nn.AdaptiveMaxPool1D):
    _rank, _is_max = 1, True


class AdaptiveMaxPool2D(_Adaptive, paddle.nn.AdaptiveMaxPool2D):
    _rank, _is_max = 2, True


class AdaptiveMaxPool3D(_Adaptive, paddle.nn.AdaptiveMaxPool3D):
    _rank, _is_max = 3, True


class AdaptiveAvgPool1D(_Adaptive, paddle.nn.AdaptiveAvgPool1D):
    _rank, _is_max = 1, False


class AdaptiveAvgPool2D(_Adaptive, paddle.nn.AdaptiveAvgPool2D):
    _rank, _is_max = 2, False


class AdaptiveAvgPool3D(_Adaptive, paddle.nn.AdaptiveAvgPool3D):
    _rank, _is_max = 3, False
