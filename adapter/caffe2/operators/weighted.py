"""Convolution, transposed convolution and fully connected layers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

from adapter.caffe2.definition import Arguments
from adapter.caffe2.fusion import ConvAlgorithm, FusionType
from adapter.caffe2.operators.table import Lowering, operator
from adapter.caffe2.operators.window import EXPLICIT, SAME, VALID, Window, is_all, spelt
from adapter.caffe2.trace import Operand, Trace
from adapter.core.problem import check, logical_axis
from adapter.graph import Value
from adapter.layout import MemoryDesc
from adapter.primitives.convolution import Convolution, Deconvolution
from adapter.primitives.inner_product import InnerProduct
from adapter.primitives.window import per_axis, window_fields

Layer = Callable[..., Value]  # of the trace, x, weights and bias in logical order, and further fields of the problem


def _desc(bias: Value | None) -> MemoryDesc | None:
    return bias.desc if bias else None


def _check_kernel(window: Window, weights: Value, x: Value) -> None:
    check(len(weights.shape) == len(x.shape), f"weights {weights.shape} must have the rank of the input {x.shape}")
    given = per_axis("kernel", window.kernel, len(x.shape) - 2) if window.kernel else weights.shape[2:]
    check(given == weights.shape[2:], f"the kernel is {given}, but the weights have {weights.shape[2:]}")


def convolution(arguments: Arguments) -> Layer:
    window, groups = Window(arguments), arguments.integer("group", 1, 1)
    algorithm = ConvAlgorithm(arguments.choice("conv_algorithm", 0, list(ConvAlgorithm))).algorithm
    check(not window.is_global, "a convolution takes no global_pooling")

    def layer(trace: Trace, x: Value, weights: Value, bias: Value | None, residual: Any = None, **fields: Any) -> Value:
        _check_kernel(window, weights, x)
        x, axes = window.slide(trace, x, weights.shape[2:])
        problem = Convolution(x.desc, weights.desc, _desc(bias), groups=groups, **window_fields(axes), **fields)
        if x.dtype.is_float and not problem._winograd_refusal:  # elsewhere Caffe2 takes the algorithm as a hint
            problem = replace(problem, algorithm=algorithm)
        return trace.add(problem, src=x, weights=weights, bias=bias, residual=residual)

    return layer


def deconvolution(arguments: Arguments) -> Layer:
    window, groups = Window(arguments, (EXPLICIT, VALID, SAME)), arguments.integer("group", 1, 1)
    extra = spelt(arguments, "adj", 0, 0)
    pairs = zip(*([each] * 3 if isinstance(each, int) else each for each in (extra, window.stride)), strict=False)
    check(all(adj < stride for adj, stride in pairs), f"adj {extra} must be below the stride {window.stride}")
    check(is_all(window.dilation, 1) and not window.is_global, "it takes no dilation or global_pooling")

    def layer(trace: Trace, x: Value, weights: Value, bias: Value | None) -> Value:
        _check_kernel(window, weights, x)
        options: Any = {"stride": window.stride, "padding": window.padding(len(x.shape) - 2), "output_padding": extra}
        problem = Deconvolution(x.desc, weights.desc, _desc(bias), groups=groups, **options)
        return trace.add(problem, src=x, weights=weights, bias=bias)

    return layer


def inner_product(arguments: Arguments) -> Layer:
    axis, weights_axis = arguments.integer("axis", 1), arguments.integer("axis_w", 1)
    is_transposed = arguments.type == "FCTransposed"

    def layer(trace: Trace, x: Value, weights: Value, bias: Value, **fields: Any) -> Value:
        rows, weights = as_matrix(trace, x, axis), as_matrix(trace, weights, weights_axis)
        weights = trace.graph.transpose(weights, (1, 0)) if is_transposed else weights
        bias = trace.graph.reshape(bias, (bias.desc.size,))
        y = trace.add(InnerProduct(rows.desc, weights.desc, bias.desc, **fields), src=rows, weights=weights, bias=bias)
        return trace.graph.reshape(y, (*x.shape[:axis], y.shape[1]))

    return layer


def as_matrix(trace: Trace, x: Value, axis: int) -> Value:
    axis = logical_axis(axis, x.shape)
    return trace.graph.reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:])))


def _on_floats(layer: Layer, channels_last: bool, fusion: FusionType = FusionType.FUSION_UNKNOWN) -> Lowering:
    def lower(trace: Trace, *inputs: Operand) -> Operand:
        x, weights, *rest = (trace.floats(each, channels_last) for each in inputs)
        fields: dict[str, Any] = {"residual": rest.pop()} if fusion >= FusionType.FUSION_CONV_SUM else {}
        if fusion:
            fields["post_ops"] = fusion.post_ops(fields["residual"].desc if fields else None)
        return trace.result(layer(trace, x, weights, rest[0] if rest else None, **fields), channels_last)

    return lower


@operator("Conv", "Conv1D", "Conv2D", "Conv3D", "ConvRelu", inputs=(2, 3))
def conv(arguments: Arguments) -> Lowering:
    rectifies = arguments.word("activation", "identity", ("identity", "Relu")) == "Relu" or "Relu" in arguments.type
    return _on_floats(convolution(arguments), arguments.channels_last(), FusionType(rectifies))


@operator("ConvFusion", inputs=(2, 3, 4))
def conv_fusion(arguments: Arguments) -> Lowering:
    fusion = FusionType(arguments.choice("fusion_type", None, list(FusionType)[1:]))
    least = 2 + (fusion >= FusionType.FUSION_CONV_SUM)
    check(arguments.inputs - least in (0, 1), f"{fusion.name} takes {least} inputs, and a bias as the third")
    return _on_floats(convolution(arguments), arguments.channels_last(), fusion)


@operator("ConvTranspose", inputs=(2, 3))
def conv_transpose(arguments: Arguments) -> Lowering:
    return _on_floats(deconvolution(arguments), arguments.channels_last())


@operator("FC", "FCTransposed", inputs=(3,))
def fully_connected(arguments: Arguments) -> Lowering:
    return _on_floats(inner_product(arguments), False)
