"""safetensors files. Each entry holds the stored elements, and the metadata says what they are."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from adapter.core.arrays import host_array, numpy_dtype, raw_bytes, stored_layout, view_array
from adapter.core.exchange import on_host, reorder, restore
from adapter.core.memory import view
from adapter.core.problem import check
from adapter.core.quant import Quant
from adapter.core.registry import framework_for
from adapter.core.tensor import Tensor
from adapter.errors import InvalidArgument
from adapter.layout import DataType, MemoryDesc, to_data_type
from adapter.layout.desc import Packing
from adapter.layout.tag import OPAQUE, plain_tag

VERSION = 1
_KEY = "adapter"
Entries = dict[str, Tensor | np.ndarray]  # an array is an entry that no Tensor of ours describes


def save(path: str | os.PathLike[str], tensors: Mapping[str, Any]) -> None:
    """Write tensors of any framework and format. If it fails, the old file is left whole."""
    check(isinstance(tensors, Mapping), f"save takes a mapping of names to tensors, not {type(tensors).__name__}")
    write(path, {name: _in_own_order(value) for name, value in tensors.items()}, {})


def _in_own_order(obj: Any) -> Tensor:
    """Other programs ignore our metadata, so a transposed array is stored with the axes that its user sees."""
    tensor = view(obj)
    if type(obj) is Tensor:
        return tensor
    tag = framework_for(type(obj)).layout(obj) or plain_tag(tensor.ndim)
    return tensor if tensor.format == tag else reorder(tensor, tag)


def load(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """Read a file from `save`, or any other safetensors file, whose tensors are then in logical order."""
    tensors = {}
    for name, entry in read(path)[0].items():
        if isinstance(entry, np.ndarray):
            with _blaming(f"tensor {name!r} of {path}"):
                entry = restore(view_array(entry).desc, entry, None)
        tensors[name] = entry
    return tensors


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise InvalidArgument(f"{what} is truncated, corrupt or not in safetensors format: {error}") from None
    except InvalidArgument as error:
        raise InvalidArgument(f"{what}: {error}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise InvalidArgument(f"{what} has malformed metadata: {error!r}") from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A new file that takes the place of `path` only once it is complete."""
    target = Path(path).resolve()
    partial = target.parent / f".{os.urandom(8).hex()}.partial"
    try:
        try:
            if target.is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            partial.touch(exist_ok=False)
        except OSError as error:
            raise type(error)(error.errno, error.strerror, str(path)) from None
        mode = (target if target.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write(path: str | os.PathLike[str], entries: Entries, metadata: Mapping[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    arrays, records = {}, {}
    for name, entry in entries.items():
        check(isinstance(name, str) and name != "__metadata__", f"{name!r} cannot be the name of a tensor")
        if isinstance(entry, Tensor):
            dense = on_host(entry)
            records[name] = _record(dense.desc, entry.quant)
            entry = host_array(raw_bytes(dense) if dense.desc._sums_axes else dense)
        arrays[name] = entry
    with replacing(path) as partial:
        try:
            save_file(arrays, partial, {**metadata, _KEY: json.dumps({"version": VERSION, "tensors": records})})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None


def _record(desc: MemoryDesc, quant: Quant | None) -> dict[str, Any]:
    record: dict[str, Any] = {"shape": desc.shape, "dtype": desc.dtype, "format": desc.format}
    if desc._packing:
        record["packing"] = desc._packing
    if quant:
        record["quant"] = (quant.scale, quant.zero_point)
    return record


def read(path: str | os.PathLike[str]) -> tuple[Entries, dict[str, str]]:
    """A file's entries, and the metadata that is not ours."""
    from safetensors import safe_open

    numpy_dtype(DataType.bf16)  # teaches NumPy the name
    Path(path).open("rb").close()  # for Python's own errors about missing files and folders
    entries: Entries = {}
    with _blaming(str(path)), safe_open(path, "np") as file:
        metadata = dict(file.metadata() or {})
        header: Any = json.loads(metadata.pop(_KEY)) if _KEY in metadata else {"version": VERSION, "tensors": {}}
        check(header["version"] == VERSION, f"it has format version {header['version']}: upgrade dnn-adapter")
        names = file.keys()
        check(set(header["tensors"]) <= set(names), "its metadata lists a tensor that it does not hold")
        for name in names:
            array, record = _array(file, name), header["tensors"].get(name)
            entries[name] = array if record is None else _from_record(name, record, array)
    return entries, metadata


def _array(file: Any, name: str) -> np.ndarray:
    try:
        array: np.ndarray = file.get_tensor(name)
    except (AttributeError, TypeError):
        raise InvalidArgument(f"tensor {name!r} is {file.get_slice(name).get_dtype()}, which NumPy lacks") from None
    return array


def _from_record(name: str, record: dict[str, Any], array: np.ndarray) -> Tensor:
    packing = Packing(*(tuple(map(int, part)) for part in record["packing"])) if "packing" in record else None
    desc = MemoryDesc(record["shape"], record["dtype"], record["format"], _packing=packing)
    check((desc.format in OPAQUE) == (packing is not None), f"tensor {name!r} has a wrong packing")
    is_bytes = desc._sums_axes or desc.dtype is DataType.bin
    shape = (desc.nbytes,) if desc._sums_axes else stored_layout(desc)[0]
    matches = array.shape == shape and to_data_type(array.dtype) is (DataType.u8 if is_bytes else desc.dtype)
    check(matches, f"tensor {name!r} is {array.dtype} of shape {array.shape}, but its metadata says {desc}")
    return restore(desc, array, Quant(*record["quant"]) if "quant" in record else None)
