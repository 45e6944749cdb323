"""Recurrent layers, step by step. Each step returns its own backward pass."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from adapter.core.problem import FORWARD, Direction
from adapter.core.protocols import require
from adapter.engines.reference.algorithms import DERIVATIVES, FUNCTIONS, logistic
from adapter.engines.reference.definition import Arrays, defines
from adapter.primitives.rnn import GATES, RNN
from adapter.primitives.weighted import UNIT


def _step(problem: RNN, given: Any, state: Any, weights: Any, bias: Any) -> tuple[Any, Callable[[Any], Any]]:
    """`given` is the input's share of each gate, (G, N, H), and `weights` are the recurrent ones, (G, H, H).

    The backward pass turns the new state's gradient into those of these four.
    """
    h = state[0]
    seen = _as_u8(problem, h)
    sums = given + bias[: len(given), None] + seen @ weights

    def through_weights(gates: Any, left: Any = h) -> tuple[Any, Any]:
        return (gates @ weights.swapaxes(1, 2)).sum(0), left.swapaxes(-1, -2) @ gates

    if problem.cell == "vanilla":

        def vanilla(gradient: Any) -> Any:
            gates = gradient * DERIVATIVES[problem.activation](sums, 0, 0)
            dh, dw = through_weights(gates)
            return gates, dh[None], dw, gates.sum(1)

        return FUNCTIONS[problem.activation](sums, 0, 0), vanilla

    if problem.cell == "lstm":
        (i, f, _, o), g = logistic(sums), np.tanh(sums[2])
        c = f * state[1] + i * g

        def lstm(gradient: Any) -> Any:
            dc = gradient[1] + gradient[0] * o * (1 - np.tanh(c) ** 2)
            do = gradient[0] * np.tanh(c) * o * (1 - o)
            gates = np.stack([dc * g * i * (1 - i), dc * state[1] * f * (1 - f), dc * i * (1 - g * g), do])
            dh, dw = through_weights(gates)
            return gates, np.stack([dh, dc * f]), dw, gates.sum(1)

        return np.stack([o * np.tanh(c), c]), lstm

    (u, r), linear_first = logistic(sums[:2]), problem.cell == "lbr_gru"
    reset = h @ weights[2] + bias[3] if linear_first else h
    g = np.tanh(given[2] + bias[2] + (r * reset if linear_first else (r * reset) @ weights[2]))

    def gru(gradient: Any) -> Any:
        du, dg = gradient[0] * (h - g) * u * (1 - u), gradient[0] * (1 - u) * (1 - g * g)
        product = dg if linear_first else dg @ weights[2].T  # the gradient of r * reset
        gates = np.stack([du, product * reset * r * (1 - r), dg, product * r])
        if linear_first:
            dh, dw = through_weights(gates[[0, 1, 3]])
        else:
            dh = through_weights(gates[:3] * np.array([1, 1, 0])[:, None, None])[0] + gates[3]
            dw = through_weights(gates[:3], np.stack([h, h, r * h]))[1]
        return gates[:3], (dh + gradient[0] * u)[None], dw, gates[: len(bias)].sum(1)

    return (u * h + (1 - u) * g)[None], gru


def _as_u8(problem: RNN, values: Any) -> Any:
    """The nearest values that an int8 LSTM's data can hold."""
    if not problem.quant:
        return values
    scale, shift = problem._quants.src.scale, problem._quants.src.zero_point
    return (np.rint(np.nan_to_num(values * scale + shift)).clip(0, 255) - shift) / scale


def _real_inputs(problem: RNN, given: Arrays) -> Arrays:
    layers, directions, *_, hidden = problem.weights_layer.shape
    state = problem.arguments(Direction.forward_inference)[1]["final_state"].shape
    real = {"bias": np.zeros((layers, directions, problem._slots, hidden)), "state": np.zeros(state)} | given
    if problem.quant:
        data, scale = problem._quants.src, np.resize(np.float32(problem._quants.weights.scale), (GATES["lstm"], hidden))
        for name in ("weights_layer", "weights_iter"):
            is_float = getattr(problem, name).dtype.is_float
            real[name] = (
                np.rint(given[name].astype(np.float32) * scale).clip(-128, 127) if is_float else given[name]
            ) / scale.astype(float)
        if problem.src.dtype.is_integer:
            real["src"] = (given["src"] - data.zero_point) / data.scale
    return real


def _run(problem: RNN, given: Arrays) -> tuple[Arrays, dict[tuple[int, int], list[Any]]]:
    """The outputs, and for each (layer, direction), each step's input and backward pass."""
    final, outputs, tapes = given["state"].copy(), [], defaultdict(list)
    for d, is_reversed in enumerate(problem._reversed):
        xs = given["src"][:: -1 if is_reversed else 1]
        for layer in range(len(final)):
            into, around = (given[name][layer, d].swapaxes(0, 1) for name in ("weights_layer", "weights_iter"))
            ys = np.empty((*xs.shape[:2], final.shape[-1]))
            for t, x in enumerate(xs):
                state, back = _step(
                    problem, _as_u8(problem, x) @ into, final[layer, d].copy(), around, given["bias"][layer, d]
                )
                final[layer, d], ys[t] = state, state[0]
                tapes[layer, d].append((x, back))
            xs = ys
        outputs.append(xs[:: -1 if is_reversed else 1])
    return {
        "dst": np.sum(outputs, 0) if problem.direction == "sum" else np.concatenate(outputs, 2),
        "final_state": final,
    }, tapes


def _accepts(problem: RNN) -> None:
    require(not problem.weights_layer._packing and not problem.weights_iter._packing, "the weights are packed")


@defines(RNN, *FORWARD, accepts=_accepts)
def forward(problem: RNN, **given: np.ndarray) -> Arrays:
    results = _run(problem, _real_inputs(problem, given))[0]
    if problem.quant and (out := problem._quants.dst) != UNIT:
        results["dst"] = results["dst"] * out.scale + out.zero_point
    return results


@defines(RNN, Direction.backward, accepts=_accepts)
def backward(problem: RNN, diff_dst: np.ndarray, diff_final_state: np.ndarray, **given: np.ndarray) -> Arrays:
    given = _real_inputs(problem, given)
    tapes, found = _run(problem, given)[1], {name: np.zeros_like(values) for name, values in given.items()}
    parts = np.split(diff_dst, 2, 2) if problem.direction == "concat" else [diff_dst] * 2
    for d, is_reversed in enumerate(problem._reversed):
        dys = parts[d][:: -1 if is_reversed else 1]
        for layer in reversed(range(len(diff_final_state))):
            carried, dxs = diff_final_state[layer, d].copy(), np.empty(given["src"].shape)
            for t, (x, back) in reversed(list(enumerate(tapes[layer, d]))):
                carried[0] += dys[t]
                gates, carried, dw, db = back(carried)
                dxs[t] = np.einsum("gno,igo->ni", gates, given["weights_layer"][layer, d])
                found["weights_layer"][layer, d] += np.einsum("ni,gno->igo", x, gates)
                found["weights_iter"][layer, d] += dw.swapaxes(0, 1)
                found["bias"][layer, d] += db
            found["state"][layer, d], dys = carried, dxs
        found["src"] += dys[:: -1 if is_reversed else 1]
    return {f"diff_{name}": gradient for name, gradient in found.items()}
