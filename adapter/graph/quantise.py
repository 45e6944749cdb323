"""Runs convolutions and inner products in int8: u8 activations over their observed range, s8 weights by channel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from adapter.core.exchange import reorder
from adapter.core.quant import Quant
from adapter.core.reorder import Reorder
from adapter.graph.steps import Step, Value, constant, readers
from adapter.layout import DataType
from adapter.primitives import post
from adapter.primitives.convolution import Convolution
from adapter.primitives.inner_product import InnerProduct
from adapter.primitives.weighted import Quants

Ranges = dict[str, tuple[float, float]]  # by a step's label, the least and greatest value of its source
_FEWEST_INPUTS = 8  # a first or depthwise layer gains little speed, and loses the most accuracy
_MOST_TERMS = 1 << 16  # of a sum that cannot overflow s32


def can_quantise(step: Step) -> bool:
    problem = step.action
    if not isinstance(problem, Convolution | InnerProduct) or not (weights := step.inputs["weights"]).tensor:
        return False
    is_plain = problem.src.dtype is weights.dtype is problem.dtype is DataType.f32
    return is_plain and weights.shape[1] >= _FEWEST_INPUTS and weights.desc.size < _MOST_TERMS * weights.shape[0]


def _covering(low: float, high: float) -> Quant:
    """Zero is always exact, since padding and ReLU rely on it."""
    low, high = min(low, 0.0), max(high, 0.0)
    scale = max((high - low) / 255, 1e-20)
    return Quant(scale, round(-low / scale))


def quantise(steps: list[Step], outputs: Sequence[Value], ranges: Ranges) -> list[Step]:
    chosen = {step for step in steps if step.label in ranges and can_quantise(step)}
    quants = {step.inputs["src"]: _covering(*ranges[step.label]) for step in steps if step in chosen}
    read_by, as_bytes, result = readers(steps, outputs), dict[Value, Value](), []
    only_bytes = {
        value
        for value in quants
        if all(reader in chosen and name.startswith(("src", "residual")) for reader, name in read_by[value])
    }
    for step in steps:
        if step in chosen:
            src = step.inputs["src"]
            if src not in as_bytes:
                result.append(_quantising(step.label, src, quants[src]))
                as_bytes[src] = result[-1].outputs["dst"]
            _to_bytes(step, {value: (as_bytes[value], quants[value]) for value in only_bytes & as_bytes.keys() | {src}})
        dst, problem = step.outputs.get("dst"), step.action
        if dst in only_bytes and isinstance(problem, Convolution | InnerProduct):
            quant: Any = problem._quants._replace(dst=quants[dst])
            step.action = replace(problem, dtype=DataType.u8, quant=quant)
            as_bytes[dst] = step.outputs["dst"] = Value(dst.desc.replace(dtype=DataType.u8))
        result.append(step)
    return result


def _quantising(label: str, src: Value, quant: Quant) -> Step:
    dst = Value(src.desc.replace(dtype=DataType.u8))
    scale, zero_point = map(constant, quant._arrays(1, DataType.u8))
    inputs = {"src": src, "scale": scale, "zero_point": zero_point}
    return Step(f"quantise for {label}", Reorder(src.desc, dst.desc, quantized=True), inputs, {"dst": dst})


def _to_bytes(step: Step, known: dict[Value, tuple[Value, Quant]]) -> None:
    problem: Any = step.action
    inputs, floats, post_ops = step.inputs, step.inputs["weights"].array, []
    scales = np.maximum(np.abs(floats).reshape(len(floats), -1).max(1) / 127, 1e-15)
    inputs["weights"] = constant(reorder(floats, dtype=DataType.s8, scale=scales, axis=0, engine="cpu"))
    for post_op, names in post.named(problem.post_ops):
        if isinstance(post_op, post.Sum) and inputs[names["residual"]] in known:
            residual, own = known[inputs[names["residual"]]]
            inputs[names["residual"]] = residual
            post_op = post.Sum(residual.desc, post_op.scale * own.scale, own.zero_point)  # type: ignore[arg-type, operator]
        post_ops.append(post_op)
    inputs["src"], quant = known[inputs["src"]]
    descs = {name: inputs[name].desc for name in ("src", "weights")}
    step.action = replace(problem, **descs, post_ops=post_ops, quant=Quants(quant, Quant(scales)))
