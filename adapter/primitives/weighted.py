"""What convolution, deconvolution, inner product and binary convolution share: weights over a sliding window."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from adapter.core.call import Operation, call
from adapter.core.memory import view
from adapter.core.problem import FORWARD, Descs, Direction, Problem, check, check_desc, one_of
from adapter.core.quant import Quant
from adapter.core.tensor import Tensor
from adapter.layout import DataType, MemoryDesc
from adapter.layout.data_type import FLOATS, integer_range, require_data_type
from adapter.layout.tag import channels_last_tag
from adapter.primitives import post
from adapter.primitives.channels import as_parameter
from adapter.primitives.window import Axis

BYTES = (DataType.s8, DataType.u8)
ALGORITHMS = ("auto", "direct", "winograd")
UNIT = Quant(1.0)


class Quants(NamedTuple):
    src: Quant = UNIT
    weights: Quant = UNIT
    dst: Quant = UNIT


def as_quants(quant: Any) -> Quants | None:
    if quant is None or isinstance(quant, Quants):
        return quant
    valid = isinstance(quant, Mapping) and all(isinstance(each, Quant) for each in quant.values())
    check(valid, f"quant must map 'src', 'weights' or 'dst' to an adapter.Quant, but is {quant!r}")
    return (
        Quants(**{one_of("quant key", key, Quants._fields): value for key, value in quant.items()}) if quant else None
    )


class Weighted(Problem):
    """The windows slide over the wide side, which is `src` unless `_transposed`, and each gives a narrow position.

    The weights are (narrow channels, wide channels / groups, window).
    """

    __slots__ = ()
    src: MemoryDesc
    weights: MemoryDesc
    bias: MemoryDesc | None = None
    groups: int = 1
    algorithm: str = "direct"
    post_ops: Any = ()
    dtype: Any = None
    quant: Any = None
    _transposed: ClassVar[bool] = False
    _axes: tuple[Axis, ...]
    _dst: MemoryDesc

    @property
    def _weights_shape(self) -> tuple[int, ...]:
        """Without the group axis that packed weights may have."""
        shape = self.weights.shape
        is_split = len(shape) == self.src.ndim + 1 and shape[0] == self.groups > 1
        return (shape[0] * shape[1], *shape[2:]) if is_split else shape

    def _check_weights(self, dtypes: Collection[DataType]) -> int:
        """Returns the channels of the result."""
        check_desc("weights", self.weights, dtypes)
        shapes = f"src {self.src.shape}, weights {self.weights.shape}"
        check(len(self._weights_shape) == self.src.ndim, f"the weights must have the rank of src: {shapes}")
        check(self.weights.size, f"the weights are empty: {shapes}")
        (narrow, wide, *_), channels, groups = self._weights_shape, self.src.shape[1], self.groups
        check(channels % groups == 0, f"{channels} channels do not divide into {groups} groups: {shapes}")
        check(narrow % groups == 0, f"{narrow} channels of the weights do not divide into {groups} groups: {shapes}")
        takes = narrow if self._transposed else wide * groups
        check(takes == channels, f"with groups={groups} the weights take {takes} channels, not {channels}: {shapes}")
        return wide * groups if self._transposed else narrow

    def _finish(self, axes: tuple[Axis, ...], shape: tuple[int, ...]) -> dict[str, Any]:
        """Check the bias, post-ops and quantisation for a result of this shape. Returns their normalised fields."""
        integers, quant = self.src.dtype.is_integer, as_quants(self.quant)
        one_of("algorithm", self.algorithm, ALGORITHMS)
        if self.bias is not None:
            check_desc("bias", self.bias, (*FLOATS, DataType.s32) if integers else FLOATS)
            check(self.bias.shape == shape[1:2], f"the bias has shape {self.bias.shape}, but needs shape {shape[1:2]}")
        usual = self.src.dtype if self.src.dtype.is_float else DataType.s32 if integers and not quant else DataType.f32
        dtype = usual if self.dtype is None else require_data_type(self.dtype)
        layout = self.src.replace(dtype=DataType.f32).format if len(shape) == self.src.ndim else None
        post_ops, dst = post.fit(self.post_ops, MemoryDesc(shape, usual if dtype is DataType.bin else dtype, layout))
        binarized = bool(post_ops) and isinstance(post_ops[-1], post.Binarize)
        if dtype is DataType.bin or (binarized and self.dtype is None):
            dst = MemoryDesc(dst.shape, DataType.bin, channels_last_tag(dst.ndim))
        if quant:
            check(integers or quant[:2] == (UNIT, UNIT), f"src and weights are {self.src.dtype}, so take no quant")
            single = not (quant.src._is_vector or quant.dst._is_vector or isinstance(quant.weights.zero_point, tuple))
            check(single, "only the weights' scale may be a vector")
            sides = zip(quant, (1, shape[1], 1), (self.src, self.weights, dst), strict=True)
            for each, length, desc in sides:
                if desc.dtype in BYTES:
                    each._arrays(length, desc.dtype)
        self._set(_axes=axes, _dst=dst)
        return {"post_ops": post_ops, "dtype": dst.dtype, "quant": quant}

    @property
    def _quants(self) -> Quants:
        quants: Quants = self.quant or Quants()
        return quants if self._dst.dtype.is_integer and self._dst.dtype.bits < 32 else quants._replace(dst=UNIT)

    def _split_shape(self, name: str) -> tuple[int, ...] | None:
        narrow, *rest = self._weights_shape
        return (self.groups, narrow // self.groups, *rest) if name == "weights" and self.groups > 1 else None

    @property
    def _largest_sum(self) -> int:
        """That an integer convolution can reach."""
        sides: Any = zip((self.src, self.weights), self._quants, strict=False)
        reaches = (max(abs(end - quant.zero_point) for end in integer_range(desc.dtype)) for desc, quant in sides)
        return int(prod(reaches) * prod(self._weights_shape[1:]))

    @property
    def _fuses_depthwise(self) -> bool:
        return any(isinstance(each, post.DepthwiseConv) for each in self.post_ops)

    @property
    def _winograd_refusal(self) -> str | None:
        if [axis.kernel for axis in self._axes] != [3, 3]:
            return f"Winograd needs a 3x3 kernel, not {self._weights_shape[2:]}"
        if any(axis.stride > 1 or axis.dilation > 1 for axis in self._axes):
            return "Winograd needs stride 1 and dilation 1"
        if self._fuses_depthwise:
            return "Winograd cannot fuse a depthwise convolution"
        return "Winograd needs groups=1" if self.groups > 1 else None

    @property
    def directions(self) -> tuple[Direction, ...]:
        plain = self.src.dtype.is_float and self._dst.dtype.is_float and not self.post_ops
        return (*FORWARD, Direction.backward_data, Direction.backward_weights) if plain else FORWARD

    def arguments(self, direction: Direction) -> tuple[Descs, Descs]:
        if direction is Direction.backward_data:
            return {"diff_dst": self._dst, "weights": self.weights}, {"diff_src": self.src.replace()}
        parameters = {"weights": self.weights} | ({"bias": self.bias} if self.bias else {})
        if direction is Direction.backward_weights:
            gradients = {f"diff_{name}": desc.replace() for name, desc in parameters.items()}
            return {"src": self.src, "diff_dst": self._dst}, gradients
        return {"src": self.src, **parameters, **post.tensors_of(self.post_ops)}, {"dst": self._dst}

    def in_place(self, output: str) -> Collection[str]:
        residuals: list[str] = []
        for post_op, names in post.named(self.post_ops):
            if isinstance(post_op, post.DepthwiseConv):  # what comes before it is read again by neighbouring tiles
                residuals.clear()
            elif isinstance(post_op, post.Sum):
                residuals.append(names["residual"])
        return residuals

    def honours(self, name: str, quant: Quant) -> bool:
        if name == "bias":  # Caffe2 gives an s32 bias the scale of the sums that it joins
            sums = np.multiply(self._quants.src.scale, self._quants.weights.scale)
            return self.src.dtype.is_integer and not quant.zero_point and np.allclose(quant.scale, sums, 1e-4, 0)
        for post_op, names in post.named(self.post_ops):
            if name == names.get("residual"):
                return bool(post_op.scale and quant == Quant(post_op.scale, post_op.zero_point))
        return name in Quants._fields and quant == getattr(self._quants, name)

    def result_quant(self, source: Quant | None) -> Quant | None:
        return self.quant.dst if self.quant and self._dst.dtype in BYTES else None


def call_weighted(
    operation: Operation,
    x: Any,
    weights: Any,
    bias: Any,
    post_ops: Any,
    quant: Any,
    options: tuple[Any, ...],
    *rest: Any,
) -> Any:
    """The operation's `build` gets the descriptors, the post-ops, the quantisation and the options."""
    inputs = {"src": x, "weights": weights} | ({} if bias is None else {"bias": as_parameter(bias)})
    if type(post_ops) is not tuple or post_ops:
        inputs |= post.tensors_of(post_ops)
        post_ops = post.with_tensors(post_ops, {})
    quants = as_quants(quant)
    for name in ("src", "weights"):  # a Caffe2 blob brings its own
        if type(inputs[name]) is not Tensor and hasattr(inputs[name], "zero_point") and name not in (quant or ()):
            own = view(inputs[name]).quant
            quants = (quants or Quants())._replace(**{name: own}) if own else quants
    return call(operation, inputs, (post_ops, quants, *options), *rest)
