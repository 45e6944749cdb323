"""Each primitive's definition in plain NumPy: the tests' oracle, and the last resort."""

from adapter.core.protocols import Implementation, hookimpl
from adapter.engines.reference import convolution, lrn, pooling, reorder
from adapter.engines.reference.definition import IMPLEMENTATIONS

__all__ = ["convolution", "lrn", "pooling", "reorder"]


@hookimpl
def adapter_implementations() -> list[Implementation]:
    return IMPLEMENTATIONS
