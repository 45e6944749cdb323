"""Caffe2's conventions."""

from adapter.plugins.caffe2 import Blob

__all__ = ["Blob"]
