"""Batch normalisation."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from adapter.core.arrays import Constant
from adapter.core.call import Operation, call
from adapter.core.memory import view
from adapter.core.problem import Descs, Direction, Problem, check, check_desc, real
from adapter.layout import DataType, MemoryDesc
from adapter.layout.data_type import FLOATS
from adapter.primitives.channels import as_parameter
from adapter.primitives.window import check_image


@dataclass(frozen=True, slots=True)
class BatchNorm(Problem):
    """dst = (src - mean) / sqrt(variance + epsilon) * scale + shift, by channel.

    With `use_global_stats` it reads `mean` and `variance`; without, it writes the batch's mean and biased variance.
    """

    src: MemoryDesc
    epsilon: float = 1e-5
    _: KW_ONLY
    use_global_stats: bool = False
    use_scale_shift: bool = False
    fuse_bn_relu: bool = False  # the backward pass then reads dst
    parameter_types: tuple[DataType, ...] = (DataType.f32,) * 4  # of mean, variance, scale and shift

    def __post_init__(self) -> None:
        check_image("src", self.src, FLOATS, range(2, 6))
        check(real("epsilon", self.epsilon) >= 0, f"epsilon must not be negative, but is {self.epsilon}")
        types = tuple(map(DataType, self.parameter_types))
        check(len(types) == 4 and set(types) <= set(FLOATS), "parameter_types must be four float types")
        self._set(epsilon=float(self.epsilon), parameter_types=types)

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        dense = self.src.replace()
        mean, variance, scale, shift = (MemoryDesc(dense.shape[1:2], dtype) for dtype in self.parameter_types)
        statistics = {"mean": mean, "variance": variance}
        affine = {"scale": scale, "shift": shift} if self.use_scale_shift else {}
        if direction is Direction.backward:
            inputs = {"src": self.src, **statistics, "diff_dst": dense}
            inputs |= ({"scale": scale} if affine else {}) | ({"dst": dense} if self.fuse_bn_relu else {})
            return inputs, {"diff_src": dense} | {f"diff_{name}": desc for name, desc in affine.items()}
        if self.use_global_stats:
            return {"src": self.src, **statistics, **affine}, {"dst": dense}
        return {"src": self.src, **affine}, {"dst": dense, **statistics}

    def in_place(self, output: str) -> Collection[str]:
        return {"dst": ("src",), "diff_src": ("diff_dst",)}.get(output, ())


def _problem(descs: Descs, epsilon: float, relu: bool) -> BatchNorm:
    src, names = descs["src"], ("mean", "variance", "scale", "shift")
    check_image("src", src, FLOATS, range(2, 6))
    for name in descs.keys() & names:
        check_desc(name, descs[name], FLOATS)
        shapes = f"{name} has shape {descs[name].shape}, but src {src.shape} needs shape {src.shape[1:2]}"
        check(descs[name].shape == src.shape[1:2], shapes)
    types = tuple(descs[name].dtype if name in descs else DataType.f32 for name in names)
    flags = {"use_global_stats": "mean" in descs, "use_scale_shift": "scale" in descs, "fuse_bn_relu": relu}
    return BatchNorm(src, epsilon, parameter_types=types, **flags)


_BATCH_NORM = Operation(_problem)


def batch_norm(
    x: Any,
    mean: Any = None,
    variance: Any = None,
    scale: Any = None,
    shift: Any = None,
    *,
    epsilon: float = 1e-5,
    relu: bool = False,
    engine: str | None = None,
    out: Any = None,
    layout: object = None,
) -> Any:
    """Normalise each channel by the given statistics, or without them, by the batch's own."""
    check((mean is None) == (variance is None), "give both mean and variance, or neither")
    given = {"mean": mean, "variance": variance, "scale": scale, "shift": shift}
    inputs = {name: as_parameter(value) for name, value in given.items() if value is not None}
    if (scale is None) != (shift is None):
        shape = view(inputs["shift" if scale is None else "scale"]).shape
        inputs = {
            name: np.full(shape, name == "scale", np.float32).view(Constant) for name in ("scale", "shift")
        } | inputs
    return call(_BATCH_NORM, {"src": x, **inputs}, (epsilon, relu), engine, out, layout)
