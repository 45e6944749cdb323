"""The CPU engine: Python plans, and the C library runs."""

from adapter.core.protocols import Engine, Implementation, hookimpl
from adapter.engines.cpu import lrn, pooling, reorder
from adapter.engines.cpu.engine import CPU
from adapter.engines.cpu.library import IMPLEMENTATIONS

__all__ = ["lrn", "pooling", "reorder"]


@hookimpl
def adapter_engines() -> list[Engine]:
    return [CPU()]


@hookimpl
def adapter_implementations() -> list[Implementation]:
    return IMPLEMENTATIONS
