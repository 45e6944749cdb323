"""Any framework's tensor, into any layout and type, through fast deep-learning primitives, and back."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from adapter import ops, post
from adapter.core.config import config
from adapter.core.exchange import convert, reorder
from adapter.core.memory import as_tensor, empty, from_buffer
from adapter.core.primitive import Primitive, explain, primitive
from adapter.core.problem import Direction, Problem
from adapter.core.protocols import Engine, Framework, Implementation, Plan, hookimpl, require
from adapter.core.quant import Quant
from adapter.core.registry import register
from adapter.core.reorder import Reorder
from adapter.core.storage import load, save
from adapter.core.tensor import Tensor, view_memory
from adapter.errors import AdapterError, EngineUnavailable, InvalidArgument, Unimplemented
from adapter.layout import DataLayout, DataType, FormatTag, MemoryDesc, to_data_layout, to_data_type, to_format_tag
from adapter.primitives.convolution import Convolution, Deconvolution
from adapter.primitives.inner_product import InnerProduct
from adapter.primitives.lrn import LRN
from adapter.primitives.pooling import Pooling

__version__ = "0.1.0"
__all__ = [
    "LRN",
    "AdapterError",
    "Convolution",
    "DataLayout",
    "DataType",
    "Deconvolution",
    "Direction",
    "Engine",
    "EngineUnavailable",
    "FormatTag",
    "Framework",
    "Implementation",
    "InnerProduct",
    "InvalidArgument",
    "MemoryDesc",
    "Plan",
    "Pooling",
    "Primitive",
    "Problem",
    "Quant",
    "Reorder",
    "Tensor",
    "Unimplemented",
    "as_tensor",
    "config",
    "convert",
    "empty",
    "explain",
    "from_buffer",
    "hookimpl",
    "load",
    "ops",
    "post",
    "primitive",
    "register",
    "reorder",
    "require",
    "save",
    "to_data_layout",
    "to_data_type",
    "to_format_tag",
    "view_memory",
]


def __getattr__(name: str) -> _ModuleType:
    if name in ("caffe2",):  # loaded on first use
        return _import_module(f"adapter.{name}")
    raise AttributeError(f"module 'adapter' has no attribute {name!r}")
