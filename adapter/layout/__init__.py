"""Where each element of a tensor lies in memory. Pure arithmetic, standard library only."""

from adapter.layout.data_layout import DataLayout, to_data_layout, to_format_tag
from adapter.layout.data_type import DataType, to_data_type
from adapter.layout.desc import MemoryDesc
from adapter.layout.tag import FormatTag

__all__ = ["DataLayout", "DataType", "FormatTag", "MemoryDesc", "to_data_layout", "to_data_type", "to_format_tag"]
