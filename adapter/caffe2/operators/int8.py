"""The Int8 operators, on u8 tensors with a scale and a zero point. Y_scale and Y_zero_point give the result's."""

from __future__ import annotations

from typing import Any

import numpy as np

from adapter.caffe2.definition import Arguments
from adapter.caffe2.operators import fill, normalization, pointwise, pooling, shapes, weighted
from adapter.caffe2.operators.table import MANY, TABLE, Lowering, operator
from adapter.caffe2.trace import Operand, Trace, as_list, known
from adapter.core.problem import check
from adapter.core.quant import Quant
from adapter.core.reorder import Reorder
from adapter.graph import Value
from adapter.layout import DataType
from adapter.plugins.caffe2 import Blob
from adapter.primitives import post
from adapter.primitives.eltwise import Eltwise


def _stated(arguments: Arguments, dtype: DataType = DataType.u8) -> Quant:
    """The DNNLOWP engine would measure a missing scale from the data, so there its default would be wrong."""
    scale = arguments.number("Y_scale", None if _is_dnnlowp(arguments) else 1.0)
    check(scale > 0, f"Y_scale must be positive, not {scale}")
    quant = Quant(scale, arguments.integer("Y_zero_point", 0))
    quant._arrays(1, dtype)
    return quant


def _is_dnnlowp(arguments: Arguments) -> bool:
    return arguments.engine.startswith("DNNLOWP")


def _output(arguments: Arguments) -> Quant | None:
    """None for a float result."""
    if arguments.flag("dequantize_output"):
        arguments.unread -= {"Y_scale", "Y_zero_point"}
        return None
    return _stated(arguments)


def _quant(x: Operand) -> Quant:
    check(x.quant, f"its input {f'{x.source!r} ' if x.source else ''}is {x.dtype} with no scale: Int8Quantize it")
    assert x.quant
    return x.quant


def _convert(trace: Trace, x: Value, dtype: DataType, quant: Quant) -> Value:
    scale, zero_point = map(trace.graph.constant, quant._arrays(1, dtype if dtype.is_integer else x.dtype))
    return trace.add(Reorder(x.desc, x.desc.replace(dtype=dtype), True), src=x, scale=scale, zero_point=zero_point)


def _dequantized(trace: Trace, x: Operand) -> Operand:
    quant = _quant(x)
    return trace.result(_convert(trace, trace.value(x, x.channels_last), DataType.f32, quant), x.channels_last)


def _quantized(trace: Trace, x: Operand, quant: Quant | None, rectifies: bool = False) -> Operand:
    y = trace.floats(x, x.channels_last)
    y = trace.add(Eltwise(y.desc, "relu"), src=y) if rectifies else y
    return trace.result(_convert(trace, y, DataType.u8, quant) if quant else y, x.channels_last, quant)


@operator("Int8GivenTensorFill", "Int8GivenIntTensorFill", inputs=(0,))
def given_tensor(arguments: Arguments) -> Lowering:
    dtype = np.dtype(np.int32 if "IntTensor" in arguments.type else np.uint8)
    quant: Any = _stated(arguments, DataType(dtype.name))
    blob = Blob(fill.given_values(arguments, dtype), "NCHW", quant.scale, quant.zero_point)
    return lambda trace: known(blob)


@operator("Int8Quantize")
def quantize(arguments: Arguments) -> Lowering:
    quant = _stated(arguments)
    return lambda trace, x: _quantized(trace, x, quant)


@operator("Int8Dequantize")
def dequantize(arguments: Arguments) -> Lowering:
    return _dequantized


@operator("Int8Conv", "Int8ConvRelu", inputs=(2, 3))
@operator("Int8FC", "Int8FCRelu", inputs=(3,))
def multiply_bytes(arguments: Arguments) -> Lowering:
    is_convolution, quant = "Conv" in arguments.type, _output(arguments)
    layer = (weighted.convolution if is_convolution else weighted.inner_product)(arguments)
    last, post_ops = is_convolution and arguments.channels_last(), [post.Eltwise("relu")] * ("Relu" in arguments.type)

    def lower(trace: Trace, x: Operand, weights: Operand, bias: Operand | None = None) -> Operand:
        quants = {"src": _quant(x), "weights": _quant(weights), **({"dst": quant} if quant else {})}
        values = (trace.value(x, last), trace.value(weights, last), bias and trace.value(bias))
        y = layer(trace, *values, post_ops=post_ops, quant=quants, dtype="u8" if quant else "f32")
        return trace.result(y, last, quant)

    return lower


def _in_floats(lowering: Lowering, arguments: Arguments) -> Lowering:
    """An operator's float form, between a dequantisation and a quantisation."""
    quant, rectifies = _output(arguments), arguments.type.endswith("Relu") and "Leaky" not in arguments.type

    def lower(trace: Trace, *inputs: Operand) -> list[Operand]:
        y, *rest = as_list(lowering(trace, *(_dequantized(trace, x) for x in inputs)))
        return [_quantized(trace, y, quant, rectifies), *rest]

    return lower


@operator("Int8Sum", "Int8SumRelu", "Int8Add", "Int8AddRelu", inputs=MANY)
def add(arguments: Arguments) -> Lowering:
    return _in_floats(pointwise.sum_all(arguments), arguments)


@operator("Int8Sigmoid", "Int8LeakyRelu")
def activation(arguments: Arguments) -> Lowering:
    return _in_floats(pointwise.eltwise(arguments), arguments)


@operator("Int8Softmax")
def softmax(arguments: Arguments) -> Lowering:
    return _in_floats(normalization.softmax(arguments), arguments)


@operator("Int8AveragePool", "Int8AveragePoolRelu")
def average_pool(arguments: Arguments) -> Lowering:
    # Unlike the float operator and DNNLOWP's, the default one counts the padding.
    layer, last = pooling.pooling(arguments, not _is_dnnlowp(arguments)), arguments.channels_last()
    return _in_floats(lambda trace, x: trace.result(layer(trace, trace.floats(x, last)), last), arguments)


@operator("Int8Concat", inputs=MANY, outputs=(1, 2))
def concat(arguments: Arguments) -> Lowering:
    lowering: Lowering = shapes.concat(arguments)
    return _in_floats(lowering, arguments) if "Y_scale" in arguments else lowering


def _keeping_scale(lowering: Lowering, arguments: Arguments) -> Lowering:
    """An operator that only selects or moves elements. DNNLOWP's ignores a stated scale; the default one checks it."""
    stated = _stated(arguments) if "Y_scale" in arguments else None
    is_checked, rectifies = stated and not _is_dnnlowp(arguments), arguments.type.endswith("Relu")

    def lower(trace: Trace, x: Operand, *rest: Operand) -> Any:
        quant = _quant(x)
        check(not is_checked or quant == stated, f"its result must keep the input's {quant}, not take {stated}")
        y: Any = lowering(trace, x, *rest)
        return _quantized(trace, _dequantized(trace, y), quant, True) if rectifies else y

    return lower


@operator("Int8MaxPool", "Int8MaxPoolRelu")
def max_pool(arguments: Arguments) -> Lowering:
    layer, last = pooling.pooling(arguments), arguments.channels_last()
    return _keeping_scale(lambda trace, x: trace.result(layer(trace, trace.value(x, last)), last, x.quant), arguments)


@operator("Int8Relu")
def relu(arguments: Arguments) -> Lowering:
    return _keeping_scale(lambda trace, x: x, arguments)


def _move(arguments: Arguments) -> Lowering:
    lowering: Any = TABLE[arguments.type.removeprefix("Int8")].build(arguments)
    return _keeping_scale(lowering, arguments)


for _name in ("ChannelShuffle", "Flatten", "Reshape", "Slice", "Transpose"):
    TABLE[f"Int8{_name}"] = TABLE[_name]._replace(build=_move)
