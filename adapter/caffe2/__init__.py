"""Caffe2's workspace, operators and files. Only nets and serialized blobs need the protobuf library."""

from typing import Any as _Any

from adapter.caffe2.definition import CreateOperator
from adapter.caffe2.files import load_net, save_net
from adapter.caffe2.fusion import ConvAlgorithm, FusionType
from adapter.caffe2.predictor import Predictor
from adapter.caffe2.schema import message as _message
from adapter.caffe2.workspace import Workspace
from adapter.core.protocols import Operator
from adapter.plugins.caffe2 import Blob

__all__ = [
    "Blob",
    "ConvAlgorithm",
    "CreateOperator",
    "FusionType",
    "Operator",
    "Predictor",
    "Workspace",
    "load_net",
    "save_net",
]


def __getattr__(name: str) -> _Any:
    # These are public too, but in __all__ they would make `import *` need protobuf.
    if name in ("NetDef", "OperatorDef", "Argument", "DeviceOption", "BlobProto", "TensorProto"):
        return _message(name)
    raise AttributeError(f"module 'adapter.caffe2' has no attribute {name!r}")
