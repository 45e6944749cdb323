"""Paddle's operators as steps of a graph. Each refuses, with the reason, what it would not compute as Paddle does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import adapter
from adapter.core.protocols import require
from adapter.graph import Graph, Value
from adapter.primitives.sources import numbered


@dataclass
class Call:
    """One operator of a traced program. `shapes` are those of its results."""

    graph: Graph
    name: str
    label: str
    attributes: dict[str, Any]
    shapes: list[tuple[int, ...]]
    tensor: Callable[[int], Any]  # an operand, as a Value or a list of them
    number: Callable[[int], Any]  # a literal operand, as a number or a list of them

    def add(self, problem: adapter.Problem, **inputs: Value) -> Value:
        require(all(each.dtype.is_float for each in inputs.values()), "it works on integers")
        return self.graph.add(self.label, problem, **inputs)["dst"]

    def on_image(self, work: Callable[[Value], Value]) -> Value:
        """Do work that wants the channels second on the first operand."""
        x = self.tensor(0)
        if not self.attributes["data_format"].endswith("C") or len(x.shape) < 3:
            return work(x)
        y = work(self.graph.transpose(x, (0, -1, *range(1, len(x.shape) - 1))))
        return self.graph.transpose(y, (0, *range(2, len(x.shape)), 1))

    @property
    def padding(self) -> Any:
        if (algorithm := self.attributes["padding_algorithm"]) != "EXPLICIT":
            return algorithm
        given = self.attributes["paddings"]
        return given if len(given) == len(self.shapes[0]) - 2 else list(zip(given[::2], given[1::2], strict=True))


Operator = Callable[[Call], Value | list[Value]]
OPERATORS: dict[str, Operator] = {}


def _operator(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


@_operator("conv2d", "depthwise_conv2d", "conv3d", "conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def _convolution(call: Call) -> Value:
    given, weights, kind = call.attributes, call.tensor(1), adapter.Convolution
    options = {"stride": given["strides"], "padding": call.padding, "groups": given["groups"]}
    options["dilation"] = 1 if call.padding == "SAME" else given["dilations"]
    if call.name.endswith("transpose"):
        require(call.padding != "SAME", "Paddle pads a transposed convolution its own way")
        kind, options["output_padding"] = adapter.Deconvolution, given["output_padding"] or 0  # type: ignore[assignment]
    return call.on_image(lambda x: call.add(kind(x.desc, weights.desc, **options), src=x, weights=weights))


@_operator("matmul")
def _matmul(call: Call) -> Value:
    graph, x, weights = call.graph, call.tensor(0), call.tensor(1)
    require(len(weights.shape) == 2 <= len(x.shape) and not call.attributes["transpose_x"], "it is not a linear layer")
    weights = weights if call.attributes["transpose_y"] else graph.transpose(weights, (1, 0))
    rows = graph.reshape(x, (prod(x.shape[:-1]), x.shape[-1]))
    return graph.reshape(
        call.add(adapter.InnerProduct(rows.desc, weights.desc), src=rows, weights=weights), call.shapes[0]
    )


@_operator("batch_norm", "batch_norm_")
def _batch_norm(call: Call) -> Value:
    given = call.attributes
    is_frozen = given["use_global_stats"] or (given["is_test"] and not given["trainable_statistics"])
    require(is_frozen, "it uses the batch's statistics")
    operands = {name: call.tensor(i) for i, name in enumerate(("mean", "variance", "scale", "shift"), 1)}
    require((operands["scale"] is None) == (operands["shift"] is None), "it has only one of a scale and a bias")
    inputs = {name: value for name, value in operands.items() if value}
    types = tuple((value or inputs["mean"]).dtype for value in operands.values())
    flags = {"use_global_stats": True, "use_scale_shift": "scale" in inputs, "parameter_types": types}
    return call.on_image(lambda x: call.add(adapter.BatchNorm(x.desc, given["epsilon"], **flags), src=x, **inputs))  # type: ignore[arg-type]


@_operator("pool2d", "pool3d")
def _pooling(call: Call) -> Value:
    given = call.attributes
    size = given["kernel_size"] if "kernel_size" in given else call.number(1)
    mean = "avg_exclude_padding" if given["exclusive"] else "avg_include_padding"
    options = {"kernel": size, "stride": given["strides"], "padding": call.padding, "ceil_mode": given["ceil_mode"]}
    options = {} if given["global_pooling"] else {"output_size": size} if given["adaptive"] else options
    algorithm = "max" if given["pooling_type"] == "max" else mean
    return call.on_image(lambda x: call.add(adapter.Pooling(x.desc, algorithm, **options), src=x))


@_operator("mean")
def _mean(call: Call) -> Value:
    x = call.tensor(0)
    axes = call.attributes["axis"] if "axis" in call.attributes else call.number(1)
    is_spatial = len(x.shape) > 2 and sorted(axis % len(x.shape) for axis in axes) == [*range(2, len(x.shape))]
    require(is_spatial, "it is not the mean of each plane")
    return call.graph.reshape(call.add(adapter.Pooling(x.desc, "avg_exclude_padding"), src=x), call.shapes[0])


# The algorithm, and its parameters: numbers, or the names of attributes.
_ELTWISE: dict[str, tuple[Any, ...]] = {
    **{name: (name,) for name in ("relu", "tanh", "square", "abs", "sqrt", "exp", "hardswish", "swish", "gelu")},
    "sigmoid": ("logistic",),
    "silu": ("swish",),
    "relu6": ("bounded_relu", 6),
    "leaky_relu": ("relu", "negative_slope"),
    "elu": ("elu", "alpha"),
    "hardsigmoid": ("hardsigmoid", "slope", "offset"),
    "hardtanh": ("clamp", "t_min", "t_max"),
}


@_operator(*_ELTWISE)
def _eltwise(call: Call) -> Value:
    require(not call.attributes.get("approximate"), "it is the tanh approximation")
    (algorithm, *parameters), x = _ELTWISE[call.name], call.tensor(0)
    return call.add(
        adapter.Eltwise(x.desc, algorithm, *(call.attributes.get(each, each) for each in parameters)), src=x
    )


@_operator("clip")
def _clip(call: Call) -> Value:
    x = call.tensor(0)
    return call.add(adapter.Eltwise(x.desc, "clamp", call.number(1), call.number(2)), src=x)


def _linear(call: Call, x: Value, scale: float, shift: float = 0.0) -> Value:
    return x if (scale, shift) == (1, 0) else call.add(adapter.Eltwise(x.desc, "linear", scale, shift), src=x)


@_operator("scale")
def _scale(call: Call) -> Value:
    scale, given = call.number(1), call.attributes
    return _linear(call, call.tensor(0), scale, given["bias"] * (1 if given["bias_after_scale"] else scale))


@_operator("dropout")
def _dropout(call: Call) -> Value:
    require(call.attributes["is_test"], "it is random")
    return _linear(call, call.tensor(0), 1 if call.attributes["mode"] == "upscale_in_train" else 1 - call.number(2))


@_operator("prelu")
def _prelu(call: Call) -> Value:
    require(call.attributes["mode"] != "element", "it has a slope for each element")
    slope = call.tensor(1)
    return call.on_image(lambda x: call.add(adapter.PRelu(x.desc, slope.desc), src=x, slope=slope))


@_operator("add", "subtract", "multiply")
def _arithmetic(call: Call) -> Value:
    a, b = call.tensor(0), _linear(call, call.tensor(1), -1 if call.name == "subtract" else 1)
    algorithm = "multiply" if call.name == "multiply" else "add"
    return call.add(adapter.Broadcast([a.desc, b.desc], algorithm), src0=a, src1=b)


def _descs(values: Sequence[Value]) -> list[adapter.MemoryDesc]:
    return [value.desc for value in values]


@_operator("add_n")
def _sum(call: Call) -> Value:
    xs = call.tensor(0)
    return call.add(adapter.Sum(_descs(xs)), **numbered(xs))


@_operator("concat")
def _concat(call: Call) -> Value:
    xs = call.tensor(0)
    return call.add(adapter.Concat(_descs(xs), int(call.number(1))), **numbered(xs))


@_operator("softmax")
def _softmax(call: Call) -> Value:
    return call.add(adapter.Softmax((x := call.tensor(0)).desc, call.attributes["axis"]), src=x)


@_operator("channel_shuffle")
def _shuffle(call: Call) -> Value:
    return call.on_image(lambda x: call.add(adapter.Shuffle(x.desc, call.attributes["groups"]), src=x))


@_operator("reshape", "flatten", "squeeze", "unsqueeze", "assign")
def _reshape(call: Call) -> Value:
    return call.graph.reshape(call.tensor(0), call.shapes[0])


@_operator("transpose")
def _transpose(call: Call) -> Value:
    return call.graph.transpose(call.tensor(0), call.attributes["perm"])


@_operator("split", "split_with_num")
def _split(call: Call) -> list[Value]:
    axis = int(call.number(2 if call.name == "split" else 1))
    bounds = accumulate((shape[axis] for shape in call.shapes), initial=0)
    return [call.graph.slice(call.tensor(0), axis, start, stop) for start, stop in pairwise(bounds)]


@_operator("slice")
def _slice(call: Call) -> Value:
    x = call.tensor(0)
    for axis, start, stop in zip(call.attributes["axes"], call.number(1), call.number(2), strict=True):
        x = call.graph.slice(x, axis, start, stop)
    return call.graph.reshape(x, call.shapes[0])
