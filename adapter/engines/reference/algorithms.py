"""The eltwise algorithms and their derivatives, as functions of (x, alpha, beta)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np


def logistic(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _logistic_slope(x: Any) -> Any:
    return logistic(x) * logistic(-x)


def _normal(x: Any) -> Any:
    return np.vectorize(math.erfc, [float])(-x / math.sqrt(2)) / 2


def _gated(x: Any, factor: Any) -> Any:
    """0 where the factor is, even if x is infinite."""
    return np.where(factor == 0, 0, x * factor)


Function = Callable[[Any, Any, Any], Any]
FUNCTIONS: dict[str, Function] = {
    "relu": lambda x, a, b: np.where(x < 0, _gated(x, a), x),
    "tanh": lambda x, a, b: np.tanh(x),
    "elu": lambda x, a, b: np.where(x < 0, a * np.expm1(x), x),
    "square": lambda x, a, b: x * x,
    "abs": lambda x, a, b: np.abs(x),
    "sqrt": lambda x, a, b: np.sqrt(x),
    "linear": lambda x, a, b: a * x + b,
    "bounded_relu": lambda x, a, b: np.clip(x, 0, a),
    "soft_relu": lambda x, a, b: np.logaddexp(0, x),
    "logistic": lambda x, a, b: logistic(x),
    "clamp": lambda x, a, b: np.clip(x, a, b),
    "exp": lambda x, a, b: np.exp(x),
    "not": lambda x, a, b: np.where(x == 0, 1.0, 0.0),
    "hardswish": lambda x, a, b: _gated(x, np.clip((x + 3) / 6, 0, 1)),
    "hardsigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "swish": lambda x, a, b: _gated(x, logistic(a * x)),
    "gelu": lambda x, a, b: _gated(x, _normal(x)),
}
DERIVATIVES: dict[str, Function] = {
    "relu": lambda x, a, b: np.where(x > 0, 1, a),
    "tanh": lambda x, a, b: 4 * _logistic_slope(2 * x),
    "elu": lambda x, a, b: np.where(x > 0, 1, a * np.exp(x)),
    "square": lambda x, a, b: 2 * x,
    "abs": lambda x, a, b: 1 * (x > 0) - (x < 0),
    "sqrt": lambda x, a, b: 0.5 / np.sqrt(x),
    "linear": lambda x, a, b: a,
    "bounded_relu": lambda x, a, b: (x > 0) & (x < a),
    "soft_relu": lambda x, a, b: logistic(x),
    "logistic": lambda x, a, b: _logistic_slope(x),
    "clamp": lambda x, a, b: (x > a) & (x < b),
    "exp": lambda x, a, b: np.exp(x),
    "not": lambda x, a, b: 0,
    "hardswish": lambda x, a, b: np.where(x > -3, np.where(x < 3, x / 3 + 0.5, 1), 0),
    "hardsigmoid": lambda x, a, b: a * ((a * x + b > 0) & (a * x + b < 1)),
    "swish": lambda x, a, b: logistic(a * x) + _gated(a * x, _logistic_slope(a * x)),
    "gelu": lambda x, a, b: _normal(x) + _gated(x, np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
}
