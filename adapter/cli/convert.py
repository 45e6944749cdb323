"""Change the layout or type of the tensors in a .npy or .safetensors file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

import adapter
from adapter import DataType, InvalidArgument, Tensor
from adapter.cli import files
from adapter.cli.text import print_table
from adapter.core.exchange import channel_axis
from adapter.core.memory import layout_tag
from adapter.core.problem import check, one_of
from adapter.core.storage import Entries
from adapter.layout.tag import plain_tag


def numbers(text: str) -> list[float]:
    return [float(each) for each in text.split(",")]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path, help="it may be the input; a failure leaves it as it was")
    parser.add_argument("--from", dest="source", metavar="LAYOUT", help="the input's axes; logical order by default")
    parser.add_argument("--to", dest="target", metavar="LAYOUT", help="a layout or format tag; the input's by default")
    parser.add_argument("--dtype", help=", ".join(list(DataType)[1:]))
    parser.add_argument("--scale", type=numbers, help="one number, or one per channel with commas between")
    parser.add_argument("--zero-point", type=numbers, help="likewise")
    parser.add_argument("--axis", type=int, help="the logical axis that those run along, if not the channels")
    parser.add_argument("--name", help="convert only this entry of a .safetensors file")


def run(arguments: Namespace) -> None:
    arguments.source, arguments.target = layout_tag(arguments.source), layout_tag(arguments.target)
    arguments.dtype = arguments.dtype and DataType(arguments.dtype)
    holds_one = files.is_npy(arguments.output)
    entries, metadata = files.read(arguments.input)
    check(entries, f"{arguments.input} holds no tensor")
    if arguments.name is not None:
        names = [one_of("entry", arguments.name, entries)]
    else:
        check(len(entries) == 1 or not holds_one, f"a .npy file holds one tensor, not {len(entries)}: give --name")
        names = list(entries) if len(entries) == 1 else _applicable(entries, arguments)
    rows = {name: (name, "kept") for name in entries if not holds_one}
    for name in names:
        try:
            source = _tensor(entries[name], arguments)
            entries[name] = result = _converted(source, entries[name], arguments)
        except InvalidArgument as error:
            raise InvalidArgument(f"tensor {name!r}: {error}") from None
        rows[name] = (name, f"{source.desc} -> {result.dtype}:{result.format}")
    files.write(arguments.output, {name: entries[name] for name in rows}, metadata)
    print_table(list(rows.values()), indent="")


def _applicable(entries: Entries, arguments: Namespace) -> list[str]:
    """A checkpoint also holds biases of another rank, and counters that a cast would spoil."""
    source, target = arguments.source, arguments.target

    def has_rank(entry: Tensor | np.ndarray) -> bool:
        if source is None:
            return target is None or entry.ndim == target.rank
        return bool(entry.ndim == source.rank + len(source._blocks) * isinstance(entry, np.ndarray))

    types = {name: adapter.to_data_type(entry.dtype) for name, entry in entries.items() if has_rank(entry)}
    names = [name for name, dtype in types.items() if dtype is not DataType.undef]
    if arguments.dtype and arguments.dtype.is_float and (arguments.scale or arguments.zero_point):
        names = [name for name in names if types[name].is_integer]
    elif arguments.dtype and any(dtype.is_float for dtype in types.values()):
        names = [name for name in names if types[name].is_float or getattr(entries[name], "quant", None)]
    check(names, f"no tensor in {arguments.input} has the rank and type that these options need")
    return names


def _tensor(entry: Tensor | np.ndarray, arguments: Namespace) -> Tensor:
    source = arguments.source
    if isinstance(entry, np.ndarray) or source is None:
        return adapter.as_tensor(entry, source)
    if entry.desc._memory == entry.desc.replace(format=source)._memory:
        return entry
    # An array that was saved without a layout is recorded as being in logical order.
    check(entry.format == plain_tag(entry.ndim), f"the file says that it is {entry.format}, not {source}")
    renamed = adapter.as_tensor(entry.numpy(), source)
    renamed._quant = entry.quant
    return renamed


def _converted(source: Tensor, entry: Tensor | np.ndarray, arguments: Namespace) -> Tensor:
    # Without a layout, an array keeps its axes, even if the file has them in Fortran order.
    format = arguments.target or arguments.source or (None if source is entry else plain_tag(source.ndim))
    axis = channel_axis(format or source.format) if arguments.axis is None else arguments.axis
    options = {"dtype": arguments.dtype, "scale": arguments.scale, "zero_point": arguments.zero_point}
    if source.quant and not (arguments.scale or arguments.zero_point) and arguments.dtype and arguments.dtype.is_float:
        options |= {"scale": source.quant.scale, "zero_point": source.quant.zero_point}
    return adapter.reorder(source, format, axis=axis, **options)
