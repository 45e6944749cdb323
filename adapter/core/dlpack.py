"""DLPack capsules, read and relabelled in place."""

from __future__ import annotations

import ctypes
from math import prod
from typing import Any

from adapter.errors import InvalidArgument

CPU, CUDA = 1, 2
_HOST_DEVICES, _CUDA_DEVICES = (CPU, 3), (CUDA, 13)  # pinned host memory, and managed memory
TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
BFLOAT = 4


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)((name, ctypes.pythonapi))


_is_named = _capsule_function("PyCapsule_IsValid", ctypes.c_int)
_contents = _capsule_function("PyCapsule_GetPointer", ctypes.c_void_p)


def open_capsule(capsule: Any) -> tuple[DLTensor, bool]:
    """The tensor inside, and whether it is writable. The capsule stays unconsumed, so it frees the memory itself."""
    if _is_named(capsule, b"dltensor"):
        return DLTensor.from_address(_contents(capsule, b"dltensor")), True
    if not _is_named(capsule, b"dltensor_versioned"):
        raise InvalidArgument(f"__dlpack__ returned {capsule!r}, not an unused DLPack capsule")
    managed = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
    if managed.major != 1:
        raise InvalidArgument(f"DLPack version {managed.major} is not supported")
    return managed.tensor, not managed.flags & 1


def strides_of(tensor: DLTensor) -> tuple[int, ...]:
    """In elements. CuPy divides a negative stride in bytes as if it were unsigned, which is undone here."""
    if not tensor.strides:
        return tuple(prod(tensor.shape[i + 1 : tensor.ndim]) for i in range(tensor.ndim))
    wrap = 2**64 // max(tensor.bits // 8, 1)
    return tuple(stride - wrap * (wrap // 2 <= stride < wrap) for stride in tensor.strides[: tensor.ndim])


def device_name(device_type: int, index: int) -> str:
    if device_type not in (*_HOST_DEVICES, *_CUDA_DEVICES):
        raise InvalidArgument(f"DLPack device type {device_type} has no engine: move the tensor to the CPU")
    return "cpu" if device_type in _HOST_DEVICES else f"cuda:{index}"
