"""The CUDA engine: Python plans, and CuPy compiles and launches the kernels. CuPy is imported on first use."""

from adapter.core.protocols import Engine, Implementation, hookimpl
from adapter.engines.cuda import (
    batch_norm,
    binary,
    convolution,
    lrn,
    movement,
    pointwise,
    pooling,
    reorder,
    rnn,
    rnn_gradient,
    roi_pooling,
    softmax,
)
from adapter.engines.cuda.engine import CUDA
from adapter.engines.cuda.launch import IMPLEMENTATIONS

__all__ = [
    "batch_norm",
    "binary",
    "convolution",
    "lrn",
    "movement",
    "pointwise",
    "pooling",
    "reorder",
    "rnn",
    "rnn_gradient",
    "roi_pooling",
    "softmax",
]


@hookimpl
def adapter_engines() -> list[Engine]:
    return [CUDA()]


@hookimpl
def adapter_implementations() -> list[Implementation]:
    return IMPLEMENTATIONS
