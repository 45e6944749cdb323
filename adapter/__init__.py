"""Any framework's tensor, into any layout and type, through fast deep-learning primitives, and back."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from adapter import ops, post
from adapter.core.config import config
from adapter.core.exchange import convert, reorder
from adapter.core.memory import as_tensor, empty, from_buffer, synchronize
from adapter.core.primitive import Primitive, explain, primitive
from adapter.core.problem import Direction, Problem
from adapter.core.protocols import Engine, Framework, Implementation, Plan, hookimpl, require
from adapter.core.quant import Quant
from adapter.core.registry import register
from adapter.core.reorder import Reorder
from adapter.core.storage import load, save
from adapter.core.streams import stream
from adapter.core.tensor import Tensor, view_memory
from adapter.errors import AdapterError, EngineUnavailable, InvalidArgument, Unimplemented
from adapter.layout import DataLayout, DataType, FormatTag, MemoryDesc, to_data_layout, to_data_type, to_format_tag
from adapter.primitives.batch_norm import BatchNorm
from adapter.primitives.binary import Binarization, BinaryConvolution
from adapter.primitives.broadcast import Broadcast
from adapter.primitives.concat import Concat
from adapter.primitives.convolution import Convolution, Deconvolution
from adapter.primitives.depthwise import PRelu, ScaleShift
from adapter.primitives.eltwise import Eltwise
from adapter.primitives.inner_product import InnerProduct
from adapter.primitives.lrn import LRN
from adapter.primitives.pooling import Pooling
from adapter.primitives.rnn import RNN
from adapter.primitives.roi_pooling import ROIPooling
from adapter.primitives.shuffle import Shuffle
from adapter.primitives.softmax import Softmax
from adapter.primitives.sum import Sum

__version__ = "0.1.0"
__all__ = [
    "LRN",
    "RNN",
    "AdapterError",
    "BatchNorm",
    "Binarization",
    "BinaryConvolution",
    "Broadcast",
    "Concat",
    "Convolution",
    "DataLayout",
    "DataType",
    "Deconvolution",
    "Direction",
    "Eltwise",
    "Engine",
    "EngineUnavailable",
    "FormatTag",
    "Framework",
    "Implementation",
    "InnerProduct",
    "InvalidArgument",
    "MemoryDesc",
    "PRelu",
    "Plan",
    "Pooling",
    "Primitive",
    "Problem",
    "Quant",
    "ROIPooling",
    "Reorder",
    "ScaleShift",
    "Shuffle",
    "Softmax",
    "Sum",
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
    "stream",
    "synchronize",
    "to_data_layout",
    "to_data_type",
    "to_format_tag",
    "view_memory",
]


def __getattr__(name: str) -> _ModuleType:
    if name in ("caffe2", "paddle"):  # loaded on first use
        return _import_module(f"adapter.{name}")
    raise AttributeError(f"module 'adapter' has no attribute {name!r}")
