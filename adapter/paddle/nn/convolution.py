"""Convolution, transposed convolution and Linear."""

from __future__ import annotations

from typing import Any

import paddle
from paddle.nn.functional.conv import _update_padding_nd

from adapter import ops
from adapter.core.problem import check
from adapter.paddle.nn.drop_in import DropIn, explicit_padding, spatial_shape
from adapter.primitives.window import per_axis


class _Windowed(DropIn):
    def _window(self, x: Any, padding: Any) -> dict[str, Any] | None:
        """The options that `conv` and `conv_transpose` share."""
        rank, layout = len(self._stride), self._data_format
        if (shape := spatial_shape(x, layout, rank)) is None or self.weight.ndim != x.ndim:
            return None
        stride, (padding, algorithm) = (
            per_axis("stride", self._stride, rank),
            _update_padding_nd(padding, layout.endswith("C"), rank),
        )
        return {
            "stride": stride,
            # Even a transposed convolution takes its SAME padding from the input's size.
            "padding": explicit_padding(padding, algorithm, shape, self.weight.shape[2:], stride),
            "dilation": (1,) * rank if algorithm == "SAME" else tuple(self._dilation),
            "groups": self._groups,
            "layout": layout,
        }


class _Conv(_Windowed):
    def _run(self, x: Any) -> Any:
        with_zeros = self._padding_mode == "zeros"
        if (options := self._window(x, self._padding if with_zeros else 0)) is None:
            return None
        if not with_zeros:
            padding = self._reversed_padding_repeated_twice
            x = paddle.nn.functional.pad(x, padding, self._padding_mode, data_format=self._data_format)
        return ops.conv(x, self.weight, self.bias, **options)


class _ConvTranspose(_Windowed):
    def _run(self, x: Any, output_size: Any = None) -> Any:
        if (options := self._window(x, self._padding)) is None:
            return None
        extra = self.output_padding if output_size is None else self._padding_for(output_size, x, options)
        return ops.conv_transpose(x, self.weight, self.bias, output_padding=extra, **options)

    def _padding_for(self, output_size: Any, x: Any, options: dict[str, Any]) -> tuple[int, ...]:
        """The output_padding that gives this size."""
        rank, strides = x.ndim - 2, options["stride"]
        check(rank > 1 or self.output_padding == 0, "give either output_size or output_padding")  # as Paddle has it
        shape = spatial_shape(x, self._data_format, rank) or ()
        axes = zip(shape, self.weight.shape[2:], strides, options["dilation"], options["padding"], strict=True)
        least = [(size - 1) * stride + (kernel - 1) * step + 1 - sum(pair) for size, kernel, stride, step, pair in axes]
        extra = tuple(size - low for size, low in zip(per_axis("output_size", output_size, rank), least, strict=True))
        fits = all(0 <= each < stride for each, stride in zip(extra, strides, strict=True))
        check(
            fits, f"output_size {output_size} must be at least {least}, and past it by less than the stride {strides}"
        )
        return extra


class Linear(DropIn, paddle.nn.Linear):
    def _run(self, x: Any) -> Any:
        weight, bias = self.weight, self.bias
        if (
            weight.ndim != 2
            or x.shape[-1:] != weight.shape[:1]
            or (bias is not None and bias.shape != weight.shape[1:])
        ):
            return None
        # Paddle's weights are (I, O), as a deconvolution's are: so neither they nor their gradient need transposing.
        rows = ops.conv_transpose(x.reshape([1, -1, weight.shape[0]]), weight.unsqueeze(2), bias, layout="NLC")
        return rows.reshape([*x.shape[:-1], weight.shape[1]])


class Conv1D(_Conv, paddle.nn.Conv1D): ...


class Conv2D(_Conv, paddle.nn.Conv2D): ...


class Conv3D(_Conv, paddle.nn.Conv3D): ...


class Conv1DTranspose(_ConvTranspose, paddle.nn.Conv1DTranspose): ...


class Conv2DTranspose(_ConvTranspose, paddle.nn.Conv2DTranspose): ...


class Conv3DTranspose(_ConvTranspose, paddle.nn.Conv3DTranspose): ...
