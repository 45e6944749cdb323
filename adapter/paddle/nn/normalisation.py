"""Batch normalisation and local response normalisation."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from paddle.base.dygraph_utils import _append_activation_in_dygraph

from adapter import ops
from adapter.core.call import Operation, call
from adapter.core.memory import view
from adapter.core.problem import check, real
from adapter.layout import FormatTag
from adapter.layout.tag import channels_last_tag
from adapter.paddle.nn.drop_in import FORMATS, DropIn
from adapter.primitives.batch_norm import _BATCH_NORM
from adapter.primitives.lrn import LRN

_WITH_STATISTICS = Operation(_BATCH_NORM.build, ("dst", "mean", "variance"))
_LRN = Operation(lambda descs, *options: LRN(descs["src"], *options, extra_before=True))


def _layout(x: Any, data_format: str) -> FormatTag | None:
    """These layers take any rank in any format, which only says where the channels are."""
    return channels_last_tag(x.ndim) if data_format.endswith("C") else None


class _Normalising(DropIn):
    def _normalise(self, x: Any, data_format: str, trainable_statistics: bool) -> Any:
        layout, scale, shift = _layout(x, data_format), self.weight, self.bias
        if self._use_global_stats or not (self.training or trainable_statistics):
            return ops.batch_norm(x, self._mean, self._variance, scale, shift, epsilon=self._epsilon, layout=layout)
        channels, momentum = x.shape[-1 if layout else 1], real("momentum", self._momentum)
        fits = self._mean.shape == self._variance.shape == [channels]
        check(fits, f"the layer has {self._mean.shape[0]} channels, but the input {x.shape} has {channels}")
        # Paddle passes a lone value through, and in eval mode takes the gradient from the running statistics.
        if x.size == channels or not self.training:
            return None
        inputs = {"src": x, "scale": np.ones(channels, np.float32) if scale is None else scale}
        inputs["shift"] = np.zeros(channels, np.float32) if shift is None else shift
        result, *statistics = call(_WITH_STATISTICS, inputs, (self._epsilon, False), None, None, layout)
        for running, batch in zip((self._mean, self._variance), statistics, strict=True):
            values = view(running).data
            values[:] = momentum * values + (1 - momentum) * view(batch).data
        return result


class BatchNorm(_Normalising, paddle.nn.BatchNorm):
    def _run(self, x: Any) -> Any:
        if self._data_layout not in FORMATS[2] or not 2 <= x.ndim <= 5:
            return None
        result = self._normalise(x, self._data_layout, self._trainable_statistics)
        return None if result is None else _append_activation_in_dygraph(result, act=self._act)


class _BatchNormOfRank(_Normalising):
    def _run(self, x: Any) -> Any:
        self._check_data_format(self._data_format)
        self._check_input_dim(x)
        return self._normalise(x, self._data_format, self._use_global_stats is not None)


class BatchNorm1D(_BatchNormOfRank, paddle.nn.BatchNorm1D): ...


class BatchNorm2D(_BatchNormOfRank, paddle.nn.BatchNorm2D): ...


class BatchNorm3D(_BatchNormOfRank, paddle.nn.BatchNorm3D): ...


class LocalResponseNorm(DropIn, paddle.nn.LocalResponseNorm):
    def _run(self, x: Any) -> Any:
        if not any(self.data_format in pair for pair in FORMATS.values()) or not 3 <= x.ndim <= 5:
            return None
        options = (self.size, self.alpha, self.beta, self.k)
        return call(_LRN, {"src": x}, options, None, None, _layout(x, self.data_format))
