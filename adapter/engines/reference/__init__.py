"""Each primitive's definition in plain NumPy: the tests' oracle, and the last resort."""

from adapter.core.protocols import Implementation, hookimpl
from adapter.engines.reference import (
    batch_norm,
    convolution,
    lrn,
    movement,
    pointwise,
    pooling,
    reorder,
    rnn,
    roi_pooling,
    softmax,
)
from adapter.engines.reference.definition import IMPLEMENTATIONS

__all__ = [
    "batch_norm",
    "convolution",
    "lrn",
    "movement",
    "pointwise",
    "pooling",
    "reorder",
    "rnn",
    "roi_pooling",
    "softmax",
]


@hookimpl
def adapter_implementations() -> list[Implementation]:
    return IMPLEMENTATIONS
