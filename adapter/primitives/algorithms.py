"""The eltwise algorithms and their parameters, which the primitive and the post-op share."""

from __future__ import annotations

from typing import Any

from adapter.core.problem import check, one_of, real

# The defaults of alpha and beta, as far as an algorithm has them. A bound has no default.
DEFAULTS: dict[str, tuple[float | None, ...]] = {
    **dict.fromkeys(("tanh", "square", "abs", "sqrt", "soft_relu", "logistic", "exp", "not", "hardswish", "gelu"), ()),
    "relu": (0.0,),
    "elu": (1.0,),
    "swish": (1.0,),
    "linear": (1.0, 0.0),
    "hardsigmoid": (1 / 6, 0.5),
    "bounded_relu": (None,),
    "clamp": (None, None),
}


def eltwise_parameters(algorithm: Any, alpha: Any, beta: Any) -> tuple[float | None, float | None]:
    """alpha and beta with their defaults filled in; None for one that the algorithm does not have."""
    defaults, values = DEFAULTS[one_of("eltwise algorithm", algorithm, DEFAULTS)], []
    for position, (name, value) in enumerate((("alpha", alpha), ("beta", beta))):
        if position >= len(defaults):
            check(value is None or real(name, value) == 0, f"{algorithm} takes no {name}")
            continue
        value = defaults[position] if value is None else value
        check(value is not None, f"{algorithm} needs {name}: a bound has no default")
        values.append(real(name, value, finite=defaults[position] is not None))
    if None in defaults:
        low, high = [0.0, *values][-2:]
        check(low <= high, f"{algorithm}'s lower bound {low} is above its upper bound {high}")
    padded: list[float | None] = [*values, None, None]
    return padded[0], padded[1]
