"""Records what real Caffe2 returns for the cases below, in tests/caffe2/more.npz.

It needs Python 3.9:

    pip install --no-deps torch==1.10.2
    pip install numpy==1.23.5 protobuf==3.20.3 future six typing_extensions
"""

from pathlib import Path

import numpy as np
from caffe2.proto.caffe2_pb2 import NetDef
from caffe2.python import core, workspace

RANDOM = np.random.RandomState(0)
SHAPES = {"X": (2, 4, 7, 6), "Z": (2, 4, 7, 6), "L": (2, 7, 6, 4), "W": (6, 4, 3, 3), "WL": (6, 3, 3, 2), "b": (6,)}
SHAPES |= {"T": (4, 3, 3, 2), "c": (4,), "d": (4,), "row": (6,), "line": (2, 4, 9), "W1": (6, 4, 3), "F": (168, 6)}
SHAPES |= {"F4": (1, 1, 6, 168), "cube": (1, 2, 4, 5, 3), "point": (6, 4, 1, 1), "D": (4, 1, 3, 3), "one": (1,)}
BLOBS = {name: RANDOM.standard_normal(shape).astype(np.float32) for name, shape in SHAPES.items()}
BLOBS |= {"v": np.float32([1, 2, 0.5, 3]), "n": np.int64([[7, -7, 2**40], [1, 2, 3]]), "m": np.int64([2, -3, 5])}
BLOBS |= {
    "sizes": np.int32([0, -1, 3]),
    "lengths": np.int32([3, 1]),
    "words": np.array([b"a", b"", b"\xff", b"d"], "O"),
}
NHWC = {"order": "NHWC"}


def op(kind, inputs, outputs="Y", **arguments):
    return core.CreateOperator(kind, inputs.split(), outputs.split(), **arguments)


def scaled(scale, zero_point, **more):
    return {"Y_scale": scale, "Y_zero_point": zero_point, **more}


def int8(*operators, weights=None, engine=None):
    """From L to q, through the operators to y, and back to floats."""
    steps = [op("Int8Quantize", "L", "q", **scaled(0.03, 120)), *operators, op("Int8Dequantize", "y")]
    for step in steps if engine else ():
        step.engine = engine
    if weights:
        values = RANDOM.randint(80, 176, weights, np.uint8).tobytes()
        sums = RANDOM.randint(-2000, 2000, weights[0])
        steps.insert(0, op("Int8GivenTensorFill", "", "w", shape=weights, values=values, **scaled(0.004, 128)))
        steps.insert(0, op("Int8GivenIntTensorFill", "", "s", shape=weights[:1], values=sums, **scaled(0.00012, 0)))
    return steps


SAME, OTHER = scaled(0.03, 120), scaled(0.025, 100)
CASES = {
    "conv_1d": [op("Conv", "line W1 b", kernels=[3], pads=[2, 0], strides=[2])],
    "conv_nhwc_groups": [op("Conv", "L WL b", kernel=3, group=2, pad=1, **NHWC), op("Relu", "Y")],
    "conv_valid": [op("Conv", "X W", kernel=3, stride=2, legacy_pad=1)],
    "conv_same_sparse": [op("Conv", "X point", kernel=1, stride=4, legacy_pad=2)],
    "conv_winograd_hint": [op("Conv", "X point", kernel=1, conv_algorithm=1)],
    "conv_transpose_nhwc": [op("ConvTranspose", "L T", kernel=3, strides=[2, 1], adjs=[1, 0], **NHWC)],
    "conv_transpose_groups": [op("ConvTranspose", "X T b", kernel_h=3, kernel_w=2, group=2, pads=[1, 0, 0, 1])],
    "fc_transposed": [op("FCTransposed", "X F b")],
    "fc_axis_w": [op("FC", "X F4 b", axis_w=3)],
    "pool_3d": [op("AveragePool", "cube", kernels=[2, 3, 2], strides=[2, 1, 1], pads=[0, 1, 0, 1, 1, 0])],
    "pool_same": [op("AveragePool", "X", kernel=4, stride=3, legacy_pad=2, count_include_pad=1)],
    "pool_caffe_whole_kernel": [op("AveragePool", "X", kernel=3, stride=2, legacy_pad=3, count_include_pad=1)],
    "pool_caffe_drops_last": [op("MaxPool", "X", kernel=2, stride=2, pad=1, legacy_pad=3)],
    "pool_caffe_wide": [op("MaxPool", "X", kernel=8, stride=3, legacy_pad=3)],
    "pool_global_translated": [op("MaxPool", "L", global_pooling=1, kernel=0, stride=1, pad=0, legacy_pad=3, **NHWC)],
    "lrn_nhwc_scale": [op("LRN", "L", "Y scale", size=3, alpha=0.4, beta=0.75, **NHWC)],
    "bn_nhwc": [op("SpatialBN", "L c d c v", is_test=1, **NHWC), op("PRelu", "Y c", "P", **NHWC)],
    "softmax_axis": [op("Softmax", "X", axis=-2)],
    "activations": [
        *(op(kind, "X", kind) for kind in ("Abs", "Elu", "Exp", "HardSigmoid", "LeakyRelu", "Negative", "Softplus")),
        *(op(kind, "v", kind) for kind in ("Sqr", "Sqrt", "Swish", "Tanh")),
        *(op("Clip", "X", "low", min=-0.5), op("Clip", "X", min=0.0, max=1.0), op("Scale", "X", "S", scale=-2.5)),
        *(op("ReluN", "X", "N", n=1.5), op("PRelu", "X one", "P")),
    ],
    "arithmetic": [
        *(op(kind, "X row", kind) for kind in ("Add", "Sub", "Mul", "Div")),
        *(op("Sub", "row X", "left"), op("Sub", "X Z", "same"), op("Add", "X row", "last", broadcast=1)),
        *(op("Mul", "L c", "named", broadcast=1, axis_str="C", **NHWC), op("Div", "X one", "scalar", broadcast=1)),
    ],
    "integers": [*(op(kind, "n m", kind) for kind in ("Add", "Sub", "Mul", "Div")), op("Sum", "lengths lengths")],
    "casts": [
        op("Scale", "X", scale=3.0),
        op("Cast", "Y", "i", to=2),
        op("Cast", "Y", "l", to=10),
        op("Cast", "l", to=1),
    ],
    "reshapes": [
        *(op("Reshape", "X", "A old", shape=[0, -1, 2]), op("Reshape", "X sizes", "B old32"), op("Shape", "A", "S")),
        *(op("Flatten", "X", "C"), op("Flatten", "X", "E", axis=4), op("FlattenToVec", "X", "V")),
        *(op("ExpandDims", "c", "G", dims=[1, 2]), op("Squeeze", "G", "H", dims=[2]), op("Copy", "H")),
    ],
    "computed_shape": [
        op("Concat", "sizes lengths", "s parts", axis=0),
        op("Relu", "W", "R"),
        op("Reshape", "R s", "Y old"),
    ],
    "moves": [
        *(op("Transpose", "X", "A"), op("Transpose", "X", "B", axes=[0, 2, 1, 3]), op("Split", "X", "C E")),
        *(op("Split", "L lengths", "G H", **NHWC), op("Concat", "X Z", "I parts", axis=2, add_axis=1)),
        *(op("Split", "I", "J K", axis=2, add_axis=1), op("Slice", "X", starts=[0, 1, 0, 0], ends=[-1, -2, -1, -1])),
        op("ChannelShuffle", "L", "M", group=2, kernel=1, **NHWC),
    ],
    "other_types": [
        *(op("Reshape", "words", "A old", shape=[2, 2]), op("Transpose", "n", "B"), op("Flatten", "n", "C", axis=0)),
        *(op("Concat", "n n", "E parts", axis=0), op("Split", "n", "G H", split=[1, 2], axis=1)),
    ],
    "fills": [
        op("GivenTensorFill", "", "A", shape=[2, 1], values=[1.5, -2.0]),
        op("GivenTensorFill", "", "B", shape=[1], values=[2**40], dtype=10),
        *(
            op(f"GivenTensor{kind}Fill", "", kind, shape=[2], values=[1, 0])
            for kind in ("Int", "Int16", "Int64", "Bool")
        ),
        op("GivenTensorDoubleFill", "", "C", shape=[], values=[0.25]),
        op("GivenTensorStringFill", "", "E", shape=[2], values=["a", "bc"]),
        op("GivenTensorByteStringToUInt8Fill", "", "G", shape=[3], values=[b"\x00\xffa"]),
        *(op("ConstantFill", "", "H", shape=[1]), op("ConstantFill", "c", "I", value=3, extra_shape=[2])),
        *(op("ConstantFill", "", "J", shape=[2], value="x", dtype=4), op("Shape", "W", "S")),
        op("ConstantFill", "S", "K", input_as_shape=1, value=7, dtype=6),
    ],
    "densenet_unit": [
        *(op("SpatialBN", "X c d c v", "bn", is_test=1), op("Mul", "bn d", "inner", broadcast=1, axis=1)),
        *(op("Add", "inner c", "bn", broadcast=1, axis=1), op("Relu", "bn", "bn")),
        *(op("Conv", "bn W", "new", kernel=3, pad=1), op("Concat", "X new", "Y dims")),
    ],
    "mobile_unit": [
        op("Conv", "X D c", "a", kernel=3, pad=1, group=4, engine="DEPTHWISE_3x3", ws_nbytes_limit=2**26),
        *(op("Clip", "a", "a", min=0.0, max=6.0), op("Reshape", "a", "g old", shape=[0, 2, 2, 7, 6])),
        *(op("Transpose", "g", "t", axes=[0, 2, 1, 3, 4]), op("Reshape", "t", "s old", shape=[0, 4, 7, 6])),
        *(op("Add", "s X", "s"), op("AveragePool", "s", global_pooling=1)),
    ],
    "int8_depthwise": int8(op("Int8ConvRelu", "q w s", "y", kernel=3, group=4, **OTHER, **NHWC), weights=[4, 3, 3, 1]),
    "int8_add": int8(op("Int8Relu", "q", "r", **SAME), op("Int8Add", "q r", "y", **OTHER)),
    "int8_sum_relu": int8(op("Int8SumRelu", "q q", "y", **OTHER)),
    "int8_average": int8(op("Int8AveragePool", "q", "y", kernel=3, stride=2, pad=1, **OTHER, **NHWC)),
    "int8_global": int8(op("Int8AveragePoolRelu", "q", "y", global_pooling=1, **scaled(0.005, 90), **NHWC)),
    "int8_max_relu": int8(op("Int8MaxPoolRelu", "q", "y", kernel=2, **SAME, **NHWC)),
    "int8_softmax": int8(op("Int8Softmax", "q", "y", **scaled(1 / 256, 0))),
    "int8_sigmoid": int8(op("Int8Sigmoid", "q", "y", **scaled(1 / 256, 0))),
    "int8_leaky": int8(op("Int8LeakyRelu", "q", "y", alpha=0.2, **OTHER)),
    "int8_moves": int8(
        *(
            op("Int8ChannelShuffle", "q", "a", group=2, kernel=1, **SAME, **NHWC),
            op("Int8Concat", "q a", "e", **SAME, **NHWC),
        ),
        *(op("Int8Reshape", "e", "g old", shape=[2, 8, 42], **SAME), op("Int8Flatten", "g", "y", **SAME)),
    ),
    "int8_dnnlowp": int8(
        op("Int8ConvRelu", "q w s", "a", kernel=3, pad=1, **OTHER, **NHWC),
        op("Int8MaxPool", "a", "p", kernel=3, stride=2, pad=1, **NHWC),
        op("Int8AveragePool", "p", "y", kernel=3, pad=1, **SAME, **NHWC),
        weights=[4, 3, 3, 4],
        engine="DNNLOWP",
    ),
}


def main():
    entries = {}
    for case, operators in CASES.items():
        workspace.ResetWorkspace()
        written = {name for operator in operators for name in operator.output}
        for name in sorted({name for operator in operators for name in operator.input} - written):
            workspace.FeedBlob(name, BLOBS[name])
            entries[f"{case}/in/{name}"] = BLOBS[name]
        net = NetDef(name=case, op=operators)
        workspace.RunNetOnce(net)
        entries[f"{case}/net"] = np.frombuffer(net.SerializeToString(), np.uint8)
        for name in ["Y"] if case.startswith("int8") else sorted(written):
            entries[f"{case}/out/{name}"] = workspace.FetchBlob(name)
    arrays = {key: value.astype("S") if value.dtype.hasobject else value for key, value in entries.items()}
    np.savez_compressed(Path(__file__).parents[1] / "tests/caffe2/more.npz", **arrays)


if __name__ == "__main__":
    main()
