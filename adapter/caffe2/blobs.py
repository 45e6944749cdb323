"""What a workspace holds, how it is fed and fetched, and its serialized form."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

from adapter.caffe2.files import BYTES, check_length, decode
from adapter.caffe2.schema import is_message, message, protobuf
from adapter.core.memory import as_tensor
from adapter.core.problem import check
from adapter.core.tensor import Tensor
from adapter.errors import InvalidArgument, Unimplemented
from adapter.plugins.caffe2 import Blob

# A tensor, a string, or a name that nothing has written. A tensor is never changed, only replaced: that is how a
# compiled net knows that its packed weights are current.
Stored = Blob | bytes | None

MAX_BLOB_BYTES = 2**32
MAX_RANK = 12
_NAMES = {1: "f4", 2: "i4", 4: "O", 5: "?", 6: "u1", 7: "i1", 8: "u2", 9: "i2", 10: "i8", 12: "f2", 13: "f8"}
DTYPES = {code: np.dtype(name) for code, name in _NAMES.items()}
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_FIELDS = {1: "float_data", 4: "string_data", 10: "int64_data", 13: "double_data"}  # the others use int32_data
_BYTE, _BFLOAT16_FORMAT = 3, 1


def checked_shape(dims: Iterable[int], dtype: np.dtype[Any]) -> tuple[int, ...]:
    """Refuses a shape that is past the limits, before any memory is taken for it."""
    shape = tuple(map(int, dims))
    check(len(shape) <= MAX_RANK, f"rank {len(shape)} is past the limit of {MAX_RANK}")
    check(min(shape, default=0) >= 0, f"shape {shape} has a negative size")
    fits = prod(max(size, 1) for size in shape) * dtype.itemsize <= MAX_BLOB_BYTES
    check(fits, f"a {dtype} blob of shape {shape} is past the limit of {MAX_BLOB_BYTES} bytes")
    return shape


def exactly(values: Any, dtype: np.dtype[Any]) -> np.ndarray:
    """Numbers or strings from a message, as an array. An integer that the type cannot hold is an error."""
    if dtype.kind not in "iub":
        with np.errstate(over="ignore"):
            return np.array(list(values) if dtype.hasobject else values, dtype)
    wide = np.array(values, np.int64)
    narrow = wide.astype(dtype)
    check(np.array_equal(narrow, wide), f"a value is out of the range of {dtype}")
    return narrow


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray | np.generic | Blob):
        return np.asarray(value)
    try:
        return as_tensor(value).numpy()
    except InvalidArgument:
        if not hasattr(value, "__array__"):
            raise
        return np.asarray(value)  # a framework's int64, float64 or bool


def _encoded(item: Any) -> bytes:
    check(isinstance(item, str | bytes), f"an array of objects must hold strings, not {type(item).__name__}")
    return item.encode(errors="surrogateescape") if isinstance(item, str) else bytes(item)


def store(value: Any) -> Stored:
    """A copy of any framework's tensor, a TensorProto or a string."""
    if isinstance(value, str | bytes):
        return _encoded(value)
    if is_message(value, "TensorProto"):
        return Blob(_from_tensor(value))
    array = _as_array(value)
    dtype = np.dtype(object) if array.dtype.kind in "OSUT" else array.dtype.newbyteorder("=")
    check(dtype in _CODES, f"Caffe2 has no {dtype} tensors: cast to one of {', '.join(map(str, _CODES))}")
    checked_shape(array.shape, dtype)
    if dtype.hasobject:
        return Blob(exactly(map(_encoded, array.flat), dtype).reshape(array.shape))
    quant = value.quant if isinstance(value, Tensor) else value if isinstance(value, Blob) else None
    data = np.array(array, dtype, order="C")
    if quant is None or (quant.scale is None and not quant.zero_point):
        return Blob(data)
    return Blob(data, "NCHW", 1.0 if quant.scale is None else quant.scale, quant.zero_point)  # type: ignore[arg-type]


def fetch(name: str, blob: Stored) -> Any:
    """A copy: an array, the bytes of a string, or a Blob if it has a scale."""
    check(blob is not None, f"blob {name!r} has been created, but nothing has written it")
    if not isinstance(blob, Blob):
        return blob
    return blob.data.copy() if blob.scale is None else Blob(blob.data.copy(), "NCHW", blob.scale, blob.zero_point)


def serialize(name: str, blob: Blob | bytes) -> bytes:
    proto = message("BlobProto")(name=name)
    if isinstance(blob, bytes):
        proto.type, proto.content = "std::string", blob
        return bytes(proto.SerializeToString())
    check_length(f"blob {name!r}", blob.data.nbytes)
    code, flat = _CODES[blob.dtype], blob.data.reshape(-1)
    if blob.scale is None:
        proto.type, tensor = "Tensor", proto.tensor
        field = getattr(tensor, _FIELDS.get(code, "int32_data"))
        tensor.device_detail.device_type, tensor.segment.begin, tensor.segment.end = 0, 0, flat.size
        if blob.dtype == np.float32:
            tensor.data_format = 0
    else:
        proto.type, tensor, field = "Int8TensorCPU", proto.qtensor, proto.qtensor.data
        tensor.precision, tensor.is_signed = 8, False
        tensor.scale, tensor.bias = float(np.float32(blob.scale)), blob.zero_point
    tensor.name, tensor.data_type = name, code
    tensor.dims.extend(blob.shape)
    flat = flat.view({"float16": np.uint16, "bool": np.uint8}.get(flat.dtype.name, flat.dtype))
    for start in range(0, flat.size, 2**20):  # a list takes many times the array's memory
        field.extend(flat[start : start + 2**20].tolist())
    return bytes(proto.SerializeToString())


def deserialize(data: Any) -> Blob | bytes:
    data = data.SerializeToString() if is_message(data, "BlobProto") else data
    check(isinstance(data, BYTES), f"a serialized blob is bytes, not {type(data).__name__}")
    check_length("the blob", len(data))
    proto = decode("BlobProto", bytes(data), "the blob")
    if proto.type == "std::string" and proto.HasField("content"):
        return bytes(proto.content)
    if proto.type == "Tensor" and proto.HasField("tensor"):
        return Blob(_from_tensor(proto.tensor))
    if proto.type == "Int8TensorCPU" and proto.HasField("qtensor"):
        tensor = proto.qtensor
        check(tensor.bias.is_integer(), f"the blob's zero point {tensor.bias} is not a whole number")
        check(not tensor.is_multiparam, "the blob has a scale for each channel, but may have only one")
        return Blob(_shaped(tensor, tensor.data, _dtype(tensor)), "NCHW", tensor.scale, int(tensor.bias))
    if proto.type in ("", "std::string", "Tensor", "Int8TensorCPU"):
        raise InvalidArgument("the blob is truncated, corrupt or not a Caffe2 BlobProto: it holds no value")
    raise Unimplemented(f"the blob is a {proto.type!r}, not a Tensor, Int8TensorCPU or std::string")


def _dtype(tensor: Any) -> np.dtype[Any]:
    # protobuf sets aside a code that the schema lacks, and the field then reads as its default.
    is_known = tensor.HasField("data_type") or not _has_unknown(tensor, tensor.DESCRIPTOR.fields_by_name["data_type"])
    check(is_known and tensor.data_type in (*DTYPES, _BYTE), "the blob's data type is not one that a tensor can have")
    return DTYPES.get(tensor.data_type, np.dtype(np.uint8))


def _has_unknown(proto: Any, field: Any) -> bool:
    return any(each.field_number == field.number for each in protobuf("unknown_fields").UnknownFieldSet(proto))


def _shaped(tensor: Any, values: Any, dtype: np.dtype[Any]) -> np.ndarray:
    shape = checked_shape(tensor.dims, dtype)
    check(len(values) == prod(shape), f"the blob's shape {shape} needs {prod(shape)} values, but it has {len(values)}")
    return exactly(values, dtype).reshape(shape)


def _from_bytes(data: bytes, dtype: np.dtype[Any]) -> np.ndarray:
    check(not dtype.hasobject and len(data) % dtype.itemsize == 0, f"the blob's {len(data)} bytes are not {dtype}")
    return np.frombuffer(data, dtype)


def _from_tensor(tensor: Any) -> np.ndarray:
    dtype = _dtype(tensor)
    size, segment = prod(checked_shape(tensor.dims, dtype)), tensor.segment
    is_whole = not tensor.HasField("segment") or (segment.begin, segment.end) == (0, size)
    check(is_whole, f"the blob is only the chunk from {segment.begin} to {segment.end} of {size} values")
    if tensor.data_format == _BFLOAT16_FORMAT and dtype == np.float32:
        halves = _from_bytes(tensor.raw_data, np.dtype(np.uint16))
        return _shaped(tensor, (halves.astype(np.uint32) << 16).view(dtype), dtype)
    check(not tensor.data_format, f"the blob's data_format {tensor.data_format} is unknown for {dtype}")
    if packed := tensor.raw_data or tensor.byte_data:
        return _shaped(tensor, _from_bytes(packed, dtype), dtype)
    values = getattr(tensor, _FIELDS.get(tensor.data_type, "int32_data"))
    return _shaped(tensor, values, np.dtype(np.uint16) if dtype == np.float16 else dtype).view(dtype)
