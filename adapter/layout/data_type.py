"""Element types, and the mapping from each framework's dtypes."""

from __future__ import annotations

from enum import StrEnum
from typing import NoReturn

from adapter.errors import InvalidArgument


class DataType(StrEnum):
    """An element type. `DataType(x)` takes any spelling or framework dtype that `to_data_type` knows."""

    undef = "undef"
    f32 = "f32"
    bf16 = "bf16"
    f16 = "f16"
    s32 = "s32"
    s16 = "s16"
    s8 = "s8"
    u8 = "u8"
    bin = "bin"

    @classmethod
    def _missing_(cls, value: object) -> DataType:
        return require_data_type(value)

    @property
    def bits(self) -> int:
        return 1 if self is DataType.bin else int(self.lstrip("bfsu"))

    @property
    def is_float(self) -> bool:
        return self in FLOATS

    @property
    def is_integer(self) -> bool:
        return self in INTEGERS


FLOATS = (DataType.f32, DataType.bf16, DataType.f16)
INTEGERS = (DataType.s32, DataType.s16, DataType.s8, DataType.u8)

# NumPy, CuPy, Paddle and PyTorch agree on these names.
COMMON_NAMES = {
    DataType.f32: "float32",
    DataType.bf16: "bfloat16",
    DataType.f16: "float16",
    DataType.s32: "int32",
    DataType.s16: "int16",
    DataType.s8: "int8",
    DataType.u8: "uint8",
}
_BY_NAME = {
    **DataType.__members__,
    **{name: dtype for dtype, name in COMMON_NAMES.items()},
    "fp32": DataType.f32,  # Paddle's VarType
    "fp16": DataType.f16,
}
_CAFFE2_CODES = {1: "float32", 2: "int32", 6: "uint8", 7: "int8", 9: "int16", 10: "int64", 12: "float16", 13: "float64"}
_CASTS = {"float": "float32", "fp": "float32", "int": "int32", "uint": "int32", "bool": "uint8"}


def _name_of(dtype: object) -> str:
    if type(dtype) is int:
        return _CAFFE2_CODES.get(dtype, str(dtype))
    name = dtype.__name__ if isinstance(dtype, type) else getattr(dtype, "name", dtype)
    return str(name).rpartition(".")[2].lower()


def to_data_type(dtype: object) -> DataType:
    """The DataType of a name, a NumPy, Paddle or PyTorch dtype, or a Caffe2 type code; `undef` if none matches."""
    return _BY_NAME.get(_name_of(dtype), DataType.undef)


def require_data_type(dtype: object) -> DataType:
    found = to_data_type(dtype)
    return found if found is not DataType.undef else _reject(_name_of(dtype))


def _reject(name: str) -> NoReturn:
    if cast := _CASTS.get(name.rstrip("0123456789_")):
        raise InvalidArgument(f"{name} has no DataType: cast it to {cast} first")
    raise InvalidArgument(f"unknown data type {name!r}: choose from {', '.join(list(DataType)[1:])}")


def integer_range(dtype: DataType) -> tuple[int, int]:
    """The lowest and highest value of an integer type."""
    return (0, 255) if dtype is DataType.u8 else (-(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1)
