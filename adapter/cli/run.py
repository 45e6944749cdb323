"""Run a Caffe2 net, and print its report and outputs."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np

import adapter
from adapter.cli import files
from adapter.cli.text import print_table
from adapter.core.problem import check


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("predict_net", type=Path, help="a binary or text NetDef")
    parser.add_argument("init_net", type=Path, help="the NetDef that fills the weights")
    parser.add_argument("input", type=Path, help="a .npy file, or a .safetensors file with an entry for each input")
    parser.add_argument("--name", help="the blob to feed, if the file holds one tensor and the net has several inputs")
    parser.add_argument("--output", type=Path, help="save the outputs in this .npy or .safetensors file")
    parser.add_argument("--engine", help="such as cpu")


def run(arguments: Namespace) -> None:
    from adapter.caffe2 import Predictor  # the other commands should start without it

    output, sources = arguments.output, (arguments.predict_net, arguments.init_net, arguments.input)
    holds_one = output and files.is_npy(output)
    if output and output.exists():
        check(not any(map(output.samefile, sources)), f"the output would overwrite the input {output}")
    entries, _ = files.read(arguments.input)
    check(entries, f"{arguments.input} holds no tensor")
    check(len(entries) == 1 or not arguments.name, f"--name needs one tensor, but the file holds {len(entries)}")
    # A saved tensor knows its logical order, but the net wants the axes as they were stored.
    tensors = {name: _as_stored(entry) for name, entry in entries.items()}
    inputs: Any = tensors if len(tensors) > 1 else list(tensors.values())
    predictor = Predictor(arguments.init_net, arguments.predict_net, engine=arguments.engine)
    count = len(predictor.outputs)
    check(count == 1 or not holds_one, f"a .npy file holds one tensor, not {count}: write a .safetensors file")
    results = predictor.run({arguments.name: inputs[0]} if arguments.name else inputs)
    named = dict(zip(predictor.outputs, results, strict=True))
    if output:
        files.write(output, {name: _savable(name, result) for name, result in named.items()}, {})
    print(predictor.report())
    print_table([(name, *_summary(np.asarray(result))) for name, result in named.items()], indent="")


def _as_stored(entry: adapter.Tensor | np.ndarray) -> Any:
    return entry.to("caffe2", entry.format) if isinstance(entry, adapter.Tensor) else entry


def _savable(name: str, result: Any) -> adapter.Tensor | np.ndarray:
    check(np.asarray(result).dtype.kind in "fiub", f"output {name!r} holds strings, which the file cannot")
    return result if isinstance(result, np.ndarray) else adapter.as_tensor(result)


def _summary(array: np.ndarray) -> tuple[str, str]:
    """The shape and type, and the largest elements of the first item: a classifier's best guesses."""
    described = f"{'x'.join(map(str, array.shape))} {array.dtype}"
    if not array.size or array.dtype.kind not in "fiu":
        return described, ""
    first = (array[0] if array.ndim > 1 else array).reshape(-1)
    best = np.argsort(-first.astype(np.float64), kind="stable")[:5]
    return described, "largest: " + ", ".join(f"[{index}] {first[index]:.4g}" for index in best)
