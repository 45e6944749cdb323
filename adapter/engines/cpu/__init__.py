"""The CPU engine: Python plans, and the C library runs."""

from adapter.core.protocols import Engine, Implementation, hookimpl
from adapter.engines.cpu import (
    batch_norm,
    broadcast,
    convolution,
    depthwise_triples,
    direct_runs,
    long_sums,
    lrn,
    matrix_gradient,
    movement,
    planar_depthwise,
    planar_product,
    pointwise,
    pooling,
    pooling_bands,
    pooling_gradient,
    pooling_lists,
    pooling_permutes,
    pooling_shifts,
    reorder,
    rnn,
    rnn_gradient,
    roi_pooling,
    softmax,
    weight_gradient,
    winograd,
    winograd_gradient,
)
from adapter.engines.cpu.engine import CPU
from adapter.engines.cpu.library import IMPLEMENTATIONS

__all__ = [
    "batch_norm",
    "broadcast",
    "convolution",
    "depthwise_triples",
    "direct_runs",
    "long_sums",
    "lrn",
    "matrix_gradient",
    "movement",
    "planar_depthwise",
    "planar_product",
    "pointwise",
    "pooling",
    "pooling_bands",
    "pooling_gradient",
    "pooling_lists",
    "pooling_permutes",
    "pooling_shifts",
    "reorder",
    "rnn",
    "rnn_gradient",
    "roi_pooling",
    "softmax",
    "weight_gradient",
    "winograd",
    "winograd_gradient",
]


@hookimpl
def adapter_engines() -> list[Engine]:
    return [CPU()]


@hookimpl
def adapter_implementations() -> list[Implementation]:
    return IMPLEMENTATIONS
