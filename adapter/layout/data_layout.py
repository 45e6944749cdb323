"""The layout names that frameworks use, and their format tags."""

from __future__ import annotations

from enum import StrEnum

from adapter.errors import InvalidArgument
from adapter.layout.tag import FormatTag


class DataLayout(StrEnum):
    """A framework's name for the order of an activation's axes, in any letter case."""

    ANY = "ANY"
    NC = "NC"
    NCW = "NCW"
    NWC = "NWC"
    NCHW = "NCHW"
    NHWC = "NHWC"
    NCDHW = "NCDHW"
    NDHWC = "NDHWC"
    NCL = "NCW"
    NLC = "NWC"

    @classmethod
    def _missing_(cls, value: object) -> DataLayout:
        return to_data_layout(value)


_BY_NAME = {
    **DataLayout.__members__,
    "ANYLAYOUT": DataLayout.ANY,  # Paddle
    "ALL_LAYOUT": DataLayout.ANY,
    "CHANNELS_LAST": DataLayout.NHWC,  # PyTorch's memory formats
    "CHANNELS_LAST_3D": DataLayout.NDHWC,
}
_CAFFE2_ORDERS = {1: "NHWC", 2: "NCHW"}


def _find(layout: object) -> DataLayout | None:
    name = _CAFFE2_ORDERS.get(layout) if type(layout) is int else layout
    text = name.decode("latin-1") if isinstance(name, bytes) else str(name)
    return _BY_NAME.get(text.rpartition(".")[2].upper())


def to_data_layout(layout: object) -> DataLayout:
    """The DataLayout of a name, a PyTorch memory format, or a Caffe2 `order` or StorageOrder code."""
    if found := _find(layout):
        return found
    raise InvalidArgument(f"unknown layout {layout!r}: choose from {', '.join(DataLayout.__members__)}")


def to_format_tag(layout: object) -> FormatTag:
    """The tag of a layout, or of a string that spells one."""
    tag = parse_format(_find(layout) or layout)
    if tag.rank is None:
        raise InvalidArgument(f"layout {str(layout).upper()} names no order of axes, so it has no format tag")
    return tag


def parse_format(format: object) -> FormatTag:
    """A tag, `any` included. Case matters in tags, so only a name all in one case is read as a layout."""
    if not isinstance(format, str):
        format = to_data_layout(format)
    if format.isalpha() and (format.isupper() or format.islower()):
        format = (_find(format) or format).lower()
    return FormatTag(format)
