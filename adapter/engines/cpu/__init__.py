"""The CPU engine: Python plans, and the C library runs."""

from adapter.core.protocols import Engine, Implementation, hookimpl
from adapter.engines.cpu import convolution, lrn, pooling, reorder, weight_gradient, winograd
from adapter.engines.cpu.engine import CPU
from adapter.engines.cpu.library import IMPLEMENTATIONS

__all__ = ["convolution", "lrn", "pooling", "reorder", "weight_gradient", "winograd"]


@hookimpl
def adapter_engines() -> list[Engine]:
    return [CPU()]


@hookimpl
def adapter_implementations() -> list[Implementation]:
    return IMPLEMENTATIONS
