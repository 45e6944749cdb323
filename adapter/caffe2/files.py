"""Reads and writes NetDefs, binary and text."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from adapter.caffe2.schema import is_message, message, protobuf
from adapter.core.problem import check
from adapter.core.storage import replacing
from adapter.errors import InvalidArgument

MAX_BINARY_BYTES = 2**31 - 1  # protobuf's own
MAX_TEXT_BYTES = 2**26  # its text parser is written in Python
_TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txt")
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x1f]")  # never in text; the tag of every binary operator is one
BYTES = bytes | bytearray | memoryview


def load_net(path_or_bytes: str | os.PathLike[str] | bytes) -> Any:
    """A NetDef from a file or from its bytes, binary or text. Its operators are checked when it is used."""
    if isinstance(path_or_bytes, BYTES):
        source, data = "the net", bytes(path_or_bytes)
    else:
        check(
            isinstance(path_or_bytes, str | os.PathLike),
            f"a net is a path or bytes, not {type(path_or_bytes).__name__}",
        )
        source = os.fspath(path_or_bytes)
        check(not re.search("[\n\0]", source), "a str is taken as a path: encode a net's text to bytes")
        check_length(source, Path(source).stat().st_size)
        with open(source, "rb") as file:
            data = file.read() if Path(source).is_file() else file.read(MAX_BINARY_BYTES + 1)  # a pipe has no size
    check_length(source, len(data))
    check(not data.startswith(b"version https://git-lfs"), f"{source} is a Git LFS pointer: run `git lfs pull`")
    net = _from_binary(data, source) if _CONTROL.search(data) else _from_binary_or_text(data, source)
    check(net.ListFields(), f"{source} is empty, or is not a Caffe2 NetDef")
    return net


def check_length(source: str, length: int) -> None:
    check(length <= MAX_BINARY_BYTES, f"{source} has {length} bytes, past protobuf's limit of {MAX_BINARY_BYTES}")


def decode(name: str, data: bytes, source: str) -> Any:
    try:
        return message(name).FromString(data)
    except (protobuf("message").DecodeError, UnicodeDecodeError) as error:
        raise InvalidArgument(f"{source} is truncated, corrupt or not a Caffe2 {name}: {error}") from None


def _from_binary(data: bytes, source: str) -> Any:
    check(not data.startswith((b"\xff\xfe", b"\xfe\xff")), f"{source} is UTF-16 text: save it as UTF-8")
    return decode("NetDef", data, source)


def _from_binary_or_text(data: bytes, source: str) -> Any:
    """A binary net with no operators can look like text, as one that has only a name does."""
    try:
        net = decode("NetDef", data, source)
        if not len(protobuf("unknown_fields").UnknownFieldSet(net)):
            return net
    except InvalidArgument:
        pass
    check(len(data) <= MAX_TEXT_BYTES, f"{source} has {len(data)} bytes of text, past the limit of {MAX_TEXT_BYTES}")
    text_format = protobuf("text_format")
    try:
        text = re.sub(r"\bcuda_gpu_id(?=\s*:\s*\d)", "device_id", data.decode("utf-8-sig"))  # its name until 2018
        return text_format.Parse(text, message("NetDef")())
    except (text_format.ParseError, ValueError, RecursionError) as error:
        reason = str(error) if len(str(error)) < 300 else f"{str(error)[:150]} ... {str(error)[-150:]}"
        raise InvalidArgument(f"{source} is truncated, corrupt or not a Caffe2 NetDef in UTF-8: {reason}") from None


def as_net(net: Any) -> Any:
    """A NetDef, from one, from an object with Caffe2's `Proto` method, or from whatever `load_net` takes."""
    if isinstance(net, BYTES) and not net:  # how a net with nothing in it is serialized
        return message("NetDef")()
    net = net.Proto() if hasattr(net, "Proto") else net
    return net if is_message(net, "NetDef") else load_net(net)


def save_net(path: str | os.PathLike[str], net: Any) -> None:
    """Write text if the suffix is .pbtxt, .prototxt or .txt, and otherwise binary. A failure leaves the old file."""
    check(isinstance(path, str | os.PathLike), f"save_net takes the path first, not {type(path).__name__}")
    net = as_net(net)
    data = net.SerializeToString()
    check_length("the net", len(data))
    if Path(path).suffix.lower() in _TEXT_SUFFIXES:
        known = decode("NetDef", data, "the net")
        known.DiscardUnknownFields()
        check(known.ByteSize() == len(data), "the net has fields with no name, which text would lose: write binary")
        data = protobuf("text_format").MessageToString(known).encode()
        check(len(data) <= MAX_TEXT_BYTES, f"the text would pass the limit of {MAX_TEXT_BYTES} bytes: write binary")
    with replacing(path) as partial:
        partial.write_bytes(data)
