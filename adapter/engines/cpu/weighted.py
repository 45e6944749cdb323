"""What the direct and Winograd planners share: a pass's sides and arguments, its weights' format, and its post-ops."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from adapter.core.problem import Direction, is_activation
from adapter.core.protocols import Plan, require
from adapter.engines.cpu.chain import Chain, image, native_descs
from adapter.engines.cpu.large_bias import unless_bias_is_large
from adapter.engines.cpu.library import Argument, Isa, Kernel, constant, type_code
from adapter.engines.cpu.tiling import round_up, stream_choices
from adapter.layout import DataType, FormatTag, MemoryDesc
from adapter.layout.tag import channels_blocked_tag, spell
from adapter.primitives import post
from adapter.primitives.weighted import UNIT, Weighted
from adapter.primitives.window import Axis

FORWARD_OR_DATA = (Direction.forward_inference, Direction.forward_training, Direction.backward_data)
_PLAIN_ENDINGS = [["dequantise", *clamp, *end] for clamp in ([], ["clamp"]) for end in ([], ["quantise"])]
PER_WORD = {"floats": 1, "depthwise": 1, "pairs": 2, "bf16_pairs": 2, "quads": 4}


def panel_width(isa: Isa) -> int:
    return isa.lanes * (4 if isa.lanes == 16 else 2)


def fitted_width(isa: Isa, dot: str, outputs: int) -> int:
    """A group's only panel is no wider than its outputs, or it would use a fraction of the caches' sets."""
    return panel_width(isa) if dot in ("depthwise", "nibbles") else min(panel_width(isa), round_up(outputs, isa.lanes))


def has_signed_weights(problem: Weighted) -> bool:
    """Whether they are s8 with no zero point, which VNNI multiplies four at a time."""
    return problem.weights.dtype is DataType.s8 and not problem._quants.weights.zero_point


def pads_with_zeros(problem: Weighted, dot: str) -> bool:
    """Whether taps in the padding add nothing. VNNI's source keeps its zero point, and s8 is raised by 128."""
    if dot == "quads":
        return problem.src.dtype is DataType.u8 and not problem._quants.src.zero_point
    return dot != "nibbles"


def in_panels(shape: tuple[int, ...], groups: int, dtype: DataType, width: int, widen: bool, dot: str) -> MemoryDesc:
    """Weights as the micro-kernel reads them: (group, panel, window, words of inputs, the panel's outputs)."""
    if dot == "depthwise" and shape[:2] == (groups, 1):
        groups, widen = 1, False
    letters = "g" * (groups > 1) + "oi" + "dhw"[5 - len(shape) :]
    inputs, outputs = (letters.index(letter) for letter in ("oi" if widen else "io"))
    order = (*range(groups > 1), outputs, *range(2 + (groups > 1), len(letters)), inputs)
    blocks = ((outputs, width), (inputs, PER_WORD[dot]))[: 1 + (PER_WORD[dot] > 1)]
    if dot == "depthwise" and groups > 1:  # a panel's outputs are those of several groups
        size = shape[1] if widen else shape[0] // groups
        blocks = ((0, width // size), (outputs, size))
    tag = spell(FormatTag(letters), order, blocks) + "_s8s8" * (dot == "quads")
    return MemoryDesc((groups, shape[0] // groups, *shape[1:]) if groups > 1 else shape, dtype, tag)


def is_pointwise(problem: Weighted) -> bool:
    return all(axis == Axis(axis.size, axis.size, 1) for axis in problem._axes)


def matrix_steps(problem: Weighted, widen: bool) -> tuple[int, int]:
    """Between the inputs of a pass and between its outputs, in weights that must be a plain matrix."""
    weights, is_product = problem.weights, is_pointwise(problem) and problem.groups == 1
    require(is_product and problem.src.dtype.is_float, "it needs floats, one group, and a 1x1 window with no stride")
    require(weights.format.is_plain and min(weights.shape[:2]) > 1, "it needs a plain matrix of weights")
    narrow, wide, *_ = weights.strides or ()
    return (narrow, wide) if widen else (wide, narrow)


def require_unfused(problem: Weighted) -> None:
    require(not problem._fuses_depthwise, "it fuses no convolution")


def window_axes(problem: Weighted) -> tuple[int, Sequence[Axis]]:
    """The batch and the window's axes. The rows of a matrix, and all the pixels under a 1x1 window, are one axis."""
    batch, pixels = problem.src.shape[0], prod(problem.src.shape[2:])
    if not problem._axes:
        return 1, [Axis(batch, batch, 1)]
    return batch, [Axis(pixels, pixels, 1)] if is_pointwise(problem) and not problem._fuses_depthwise else problem._axes


def image_of(problem: Weighted, desc: MemoryDesc) -> dict[str, int]:
    return image(desc) | ({"pixels": 1} if desc.ndim < problem.src.ndim else {})


def require_direct(problem: Weighted) -> None:
    require(problem.algorithm != "winograd", problem._winograd_refusal or "the algorithm asked for is winograd")
    require(problem.weights.format != "wino_fmt", "the weights are packed for Winograd")


def _kinds(chain: Chain) -> list[str]:
    """The names of those steps that a kernel may take over, and "" for the others."""
    names = {constant(kind): kind for kind in ("dequantise", "add", "quantise")}
    clamp = (constant("eltwise"), constant("clamp"))
    return [
        "clamp" if (step["kind"], step["algorithm"]) == clamp else names.get(step["kind"], "") for step in chain.steps
    ]


def only_adds_and_clamps(chain: Chain) -> bool:
    kinds = _kinds(chain)
    adds = kinds[:1] == ["add"] and not chain.steps[0]["parameters"][0]["value"]
    return kinds[adds:] in ([], ["clamp"])


class Pass:
    """A forward pass or a data gradient: from `source` through the weights to `target`."""

    def __init__(self, problem: Weighted, direction: Direction, isa: Isa) -> None:
        self.problem, self.direction, self.isa, self.width = problem, direction, isa, panel_width(isa)
        self.source, self.target = ("src", "dst") if direction.is_forward else ("diff_dst", "diff_src")
        self.widen = problem._transposed == direction.is_forward
        self.descs = native_descs(problem, direction)
        self.arguments: list[Argument] = [self.source, self.target]
        self.batch, self.axes = window_axes(problem)
        narrow, wide = problem._weights_shape[0] // problem.groups, problem._weights_shape[1]
        self.inputs, self.outputs = (narrow, wide) if self.widen else (wide, narrow)  # of one group
        self.products = self.batch * prod(axis.out for axis in self.axes) * problem.weights.size
        self.kernel = Kernel("convolution", isa, self.products / 4 + 2 * self.descs[self.target].size)

    @property
    def may_choose_blocks(self) -> bool:
        return self.direction is Direction.forward_inference and self.problem.src.format == "any"

    def choose_blocks(self) -> None:
        """Have the activations whose format is `any` in blocks of one vector, and not channels-last."""
        inputs, outputs = self.problem.arguments(self.direction)
        for name, desc in (inputs | outputs).items():
            if is_activation(name) and desc.format == "any" and desc.dtype is not DataType.bin:
                self.descs[name] = desc.replace(format=channels_blocked_tag(desc.ndim, self.isa.lanes))

    def new_chain(self) -> Chain:
        return Chain(self.descs, self.arguments)

    def start_chain(self) -> tuple[Chain, str | None]:
        """The steps from the sums to real values, and the bias if it joins the sums."""
        problem, chain, bias = self.problem, self.new_chain(), "bias" if "bias" in self.descs else None
        joins = bias and (self.descs[bias].dtype is DataType.s32 or problem.src.dtype.is_float)
        if bias:
            self.descs[bias] = MemoryDesc(
                self.descs[bias].shape, DataType.s32 if joins and problem.src.dtype.is_integer else DataType.f32
            )
        shift = bias if bias and not joins else -0.0
        if problem.src.dtype.is_integer:
            quants, chain.floats = problem._quants, False
            scale = np.array(quants.src.scale, np.float32) * np.array(quants.weights.scale, np.float32)
            if (scale != 1).any() or shift or problem.post_ops or quants.dst != UNIT:
                chain.add("dequantise", 0.0, scale if scale.ndim else float(scale), shift)
        return chain, bias if joins else None

    def add_post_ops(self, chain: Chain, post_ops: Sequence[tuple[Any, dict[str, str]]]) -> Chain:
        for post_op, names in post_ops:
            match post_op:
                case post.Sum():
                    chain.add("add", post_op.zero_point, post_op.scale, operand=names["residual"])
                case post.Eltwise():
                    chain.eltwise(post_op.algorithm, post_op.alpha, post_op.beta)
                case post.ScaleShift():
                    chain.add("affine", 0.0, names["scale"], names["shift"])
                case post.PRelu():
                    chain.add("prelu", names["slope"])
                case post.Binarize():
                    chain.add("threshold", names["thresholds"])
        return chain

    def stage(
        self,
        chain: Chain,
        weights: str,
        bias: str | None,
        is_last: bool = True,
        by_planes: bool = False,
        can_requantise: bool = False,
        writes: DataType | None = DataType.f32,
    ) -> dict[str, Any]:
        """The fields of a plan that say what to do with its sums.

        Its algorithm writes channels last, or in blocks, and can finish sums of floats into the type that it `writes`.
        """
        quant, dtype = self.problem._quants.dst, self.descs[self.target].dtype
        if is_last and chain.floats and dtype.is_integer and dtype.bits <= 16:
            chain.add("quantise", quant.scale, quant.zero_point)  # type: ignore[arg-type]
        images = {name: image_of(self.problem, self.descs[name]) for name in (self.target, *chain.operands)}
        target = images[self.target]
        block = self.isa.lanes if by_planes else target["channels"]
        is_in_order = all(each["block"] == block for each in images.values())
        is_its_type = all(each["type"] == type_code(writes) for each in images.values())
        sums_are_floats = self.problem.src.dtype.is_float or weights != "weights"
        requantises = is_last and self._requantises(chain, list(images.values()))
        finishes_floats = is_in_order and is_its_type and sums_are_floats and only_adds_and_clamps(chain)
        finishes_sums = requantises and can_requantise and is_in_order and _kinds(chain) in _PLAIN_ENDINGS
        in_kernel = is_last and (finishes_floats or finishes_sums)
        return {
            "weights": chain.index(weights),
            "bias": chain.index(bias) if bias else 0,
            "chain": chain.struct(self.kernel, images),
            "floats": chain.floats,
            "in_kernel": in_kernel,
            "requantises": requantises,
            "target": target,
        }

    def _requantises(self, chain: Chain, images: list[dict[str, int]]) -> bool:
        """Whether requantise.c can end the chain, given its target and operands."""
        target, kinds = images[0], _kinds(chain)
        is_in_vectors = target["block"] == target["channels"] or target["block"] % self.isa.lanes == 0
        if target["type"] == constant("f32"):
            return is_in_vectors and kinds in (["dequantise"], ["dequantise", "clamp"])
        if not is_in_vectors and target["block"] > 1:
            return False
        is_bytes = self.descs[self.target].dtype.bits == 8 and kinds[-1:] == ["quantise"]
        are_alike = all(each["block"] == target["block"] for each in images)
        # Its estimate cannot tell that a real value has overflowed.
        return is_bytes and are_alike and bool(np.abs(self.problem._quants.dst.scale) < 1e30)

    def plan(self, fields: dict[str, Any]) -> Plan:
        choices = [{"target": fields["target"] | {"stream": each}} for each in (self._may_stream(fields), False)]
        run = self.kernel.fill(choices, **fields).on(*self.arguments)
        return Plan(self.descs, unless_bias_is_large(self.problem, self.isa, run))

    def _may_stream(self, fields: dict[str, Any]) -> bool:
        """Whether to try writing past the cache, which takes whole vectors of f32."""
        target, lanes = fields["target"], self.isa.lanes
        if target["type"] != constant("f32"):
            return False
        are_planes = target["block"] == 1 < target["channels"] and target["pixels"] % 16 == 0
        is_whole = are_planes or target["block"] % lanes == 0 == fields["outputs"] % lanes
        return is_whole and any(stream_choices(self.descs[self.source].nbytes + self.descs[self.target].nbytes))
