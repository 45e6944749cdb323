"""Caffe2's conventions."""

from adapter.caffe2.fusion import ConvAlgorithm, FusionType
from adapter.plugins.caffe2 import Blob

__all__ = ["Blob", "ConvAlgorithm", "FusionType"]
