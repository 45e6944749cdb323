""".npy and .safetensors files, both as named entries and metadata."""

from __future__ import annotations

from pathlib import Path
from tokenize import TokenError

import numpy as np

from adapter.core import storage
from adapter.core.problem import check, one_of
from adapter.errors import InvalidArgument


def is_npy(path: Path) -> bool:
    return one_of(f"suffix of {path}:", path.suffix.lower(), (".npy", ".safetensors")) == ".npy"


def read(path: Path) -> tuple[storage.Entries, dict[str, str]]:
    if not is_npy(path):
        return storage.read(path)
    try:
        array = np.asarray(np.lib.format.open_memmap(path, "r"))  # this never unpickles
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise InvalidArgument(f"{path} is truncated, corrupt or not a .npy file of numbers: {error}") from None
    return {path.stem: array.astype(array.dtype.newbyteorder("="), copy=False)}, {}


def write(path: Path, entries: storage.Entries, metadata: dict[str, str]) -> None:
    if not is_npy(path):
        return storage.write(path, entries, metadata)
    (entry,) = entries.values()
    if not isinstance(entry, np.ndarray):
        fits = entry.dtype not in ("bf16", "bin") and not entry.desc._sums_axes
        check(fits, f"a .npy file cannot hold {entry.desc}: write a .safetensors file")
    with storage.replacing(path) as partial, partial.open("wb") as file:
        np.save(file, entry if isinstance(entry, np.ndarray) else entry.data, allow_pickle=False)
