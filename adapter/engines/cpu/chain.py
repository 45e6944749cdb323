"""Builds a chain of pointwise steps, and the list of arguments that it reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import inf, prod
from typing import Any

import numpy as np

from adapter.core.problem import Descs, Direction, Problem, is_activation
from adapter.engines.cpu.library import Argument, Kernel, constant, type_code
from adapter.engines.cpu.tiling import channel_block, round_up
from adapter.layout import DataType, MemoryDesc
from adapter.layout.tag import channels_last_tag, plain_tag

Parameter = float | str | np.ndarray  # a constant, the name of a per-channel argument, or constants by channel
Image = dict[str, int]


def native(desc: MemoryDesc) -> MemoryDesc:
    """The nearest format that kernels read as an image. `any` is channels-last."""
    if desc.ndim == 2 or desc.dtype is DataType.bin or desc.format == "any":
        return desc.replace(format=channels_last_tag(desc.ndim))
    return desc.replace(format=channel_block(desc, 8)[0])


def native_descs(problem: Problem, direction: Direction) -> Descs:
    inputs, outputs = problem.arguments(direction)
    return {name: native(desc) if is_activation(name) else desc for name, desc in (inputs | outputs).items()}


def along_axis(desc: MemoryDesc, axis: int) -> tuple[MemoryDesc, int | None]:
    """For work along one axis: the nearest dense format, and the axis's place in it; None if it is blocked channels."""
    if 3 <= desc.ndim <= 5 and desc.size and not desc.format.is_plain:
        desc = native(desc)
    elif not desc.format.is_plain:
        desc = MemoryDesc(desc.shape, desc.dtype)
    return desc, None if desc.format.is_blocked and axis == 1 else desc.format._order.index(axis)


def image(desc: MemoryDesc) -> Image:
    """Of a native descriptor. The rows of a matrix are its pixels."""
    channels, pixels = desc.shape[1], desc.shape[0] if desc.ndim == 2 else prod(desc.shape[2:])
    is_planar = desc.format == plain_tag(desc.ndim) and desc.ndim > 2 and pixels > 1
    block = desc.format._blocks[0][1] if desc.format.is_blocked else 1 if is_planar else channels
    block = channels if pixels == 1 and channels % max(block, 1) == 0 else block
    block = round_up(channels, 8) if desc.dtype is DataType.bin else block
    return {"type": type_code(desc.dtype), "channels": channels, "block": block, "pixels": pixels}


@dataclass
class Chain:
    """`descs` has the arguments as they are wanted; it and `arguments` may be shared with other chains."""

    descs: Descs
    arguments: list[Argument] = field(default_factory=lambda: [None, None])  # the source and the target lead
    steps: list[dict[str, Any]] = field(default_factory=list)
    floats: bool = True  # its result

    def index(self, argument: Argument) -> int:
        self.arguments.append(argument)
        return len(self.arguments) - 1

    def _parameter(self, value: Parameter, image_step: int) -> dict[str, Any]:
        if not isinstance(value, str | np.ndarray):
            return {"value": value}
        single = False
        if isinstance(value, str) and value in self.descs:
            self.descs[value] = MemoryDesc(self.descs[value].shape, DataType.f32)
            single = self.descs[value].size == 1
        return {"arg": self.index(value), "single": single, "image_step": image_step}

    def add(
        self,
        kind: str,
        *parameters: Parameter,
        operand: str | None = None,
        algorithm: str = "relu",
        image_step: int = 0,
    ) -> Chain:
        """See `step_kind` in adapter.h."""
        step = {"kind": constant(kind), "algorithm": constant(algorithm), "operand": operand}
        self.steps.append(step | {"parameters": [self._parameter(each, image_step) for each in parameters]})
        self.floats = kind not in ("quantise", "integer_relu")
        return self

    def scale(self, source: str, factor: Parameter) -> Chain:
        """A first step, which also makes integers floats."""
        return self.add("affine" if self.descs[source].dtype.is_float else "dequantise", 0.0, factor, -0.0)

    def eltwise(self, algorithm: str, alpha: float | None = None, beta: float | None = None) -> Chain:
        if algorithm == "bounded_relu" or (algorithm == "relu" and not alpha):
            algorithm, alpha, beta = "clamp", 0.0, alpha if algorithm == "bounded_relu" else inf
        return self.add("eltwise", alpha or 0.0, beta or 0.0, algorithm=algorithm)

    @property
    def operands(self) -> list[str]:
        return [step["operand"] for step in self.steps if step["operand"]]

    @property
    def tells_images(self) -> bool:
        return any(parameter.get("image_step") for step in self.steps for parameter in step["parameters"])

    def struct(self, kernel: Kernel, images: dict[str, Image]) -> tuple[int, Any]:
        steps = [
            step
            | ({"operand": self.index(name), "image": images[name]} if (name := step["operand"]) else {"operand": 0})
            for step in self.steps
        ]
        return len(steps), kernel.table("struct step", steps)
