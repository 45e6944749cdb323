"""Paddle's layers on our kernels: the same arguments, state dicts and results, forward and backward."""

from typing import TypeVar as _TypeVar

import paddle as _paddle

from adapter.core.problem import check as _check
from adapter.paddle.nn.convolution import (
    Conv1D,
    Conv1DTranspose,
    Conv2D,
    Conv2DTranspose,
    Conv3D,
    Conv3DTranspose,
    Linear,
)
from adapter.paddle.nn.normalisation import BatchNorm, BatchNorm1D, BatchNorm2D, BatchNorm3D, LocalResponseNorm
from adapter.paddle.nn.pooling import (
    AdaptiveAvgPool1D,
    AdaptiveAvgPool2D,
    AdaptiveAvgPool3D,
    AdaptiveMaxPool1D,
    AdaptiveMaxPool2D,
    AdaptiveMaxPool3D,
    AvgPool1D,
    AvgPool2D,
    AvgPool3D,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
)

__all__ = [
    "AdaptiveAvgPool1D",
    "AdaptiveAvgPool2D",
    "AdaptiveAvgPool3D",
    "AdaptiveMaxPool1D",
    "AdaptiveMaxPool2D",
    "AdaptiveMaxPool3D",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "BatchNorm",
    "BatchNorm1D",
    "BatchNorm2D",
    "BatchNorm3D",
    "Conv1D",
    "Conv1DTranspose",
    "Conv2D",
    "Conv2DTranspose",
    "Conv3D",
    "Conv3DTranspose",
    "Linear",
    "LocalResponseNorm",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "swap",
]
_DROP_INS = {getattr(_paddle.nn, name): globals()[name] for name in __all__ if name != "swap"}
_Model = _TypeVar("_Model", bound=_paddle.nn.Layer)


def swap(model: _Model) -> _Model:
    """Turn each of Paddle's layers in `model` into its drop-in, in place, and return the model.

    Only their class changes, so parameters, hooks and optimizers stay valid. A subclass of the user's is left alone.
    """
    _check(isinstance(model, _paddle.nn.Layer), f"swap takes a paddle.nn.Layer, not {type(model).__name__}")
    for layer in model.sublayers(include_self=True):
        layer.__class__ = _DROP_INS.get(type(layer), type(layer))
    return model
