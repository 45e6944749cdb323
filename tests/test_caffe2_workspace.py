import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import adapter
from adapter import InvalidArgument, Unimplemented, ops
from adapter.caffe2 import Blob, NetDef, Operator, Predictor, Workspace
from adapter.caffe2 import CreateOperator as op
from adapter.core import registry
from adapter.graph import Graph

RANDOM = np.random.default_rng(0)
X, W = (RANDOM.standard_normal(shape, np.float32) for shape in ((2, 3, 6, 6), (4, 3, 3, 3)))
CONV = [op("Conv", ["x", "w"], "c", kernel=3), op("Relu", "c", "y")]
FILL_W = op("GivenTensorFill", [], "w", shape=W.shape, values=W)


def net(*operators, **fields):
    return NetDef(name="n", op=operators, **fields)


def holding(**blobs):
    workspace = Workspace()
    for name, value in blobs.items():
        assert workspace.FeedBlob(name, value)
    return workspace


def assert_convolved(found, x=X, w=W):
    np.testing.assert_allclose(found, ops.relu(ops.conv(x, w)), atol=1e-4)


@pytest.fixture
def compilations(monkeypatch):
    calls, original = [], Graph.compile
    monkeypatch.setattr(Graph, "compile", lambda *arguments: calls.append(1) or original(*arguments))
    return calls


@pytest.fixture
def plug(monkeypatch):
    monkeypatch.setattr(registry, "_registry", None)

    def plug(*operators):
        class Plugin:
            @adapter.hookimpl
            def adapter_caffe2_operators(self):
                return operators

        adapter.register(Plugin())

    yield plug
    registry._forget()


def test_blobs_are_copied_in_and_out():
    fed = X.copy()
    workspace = holding(x=fed)
    fed[:] = 0
    workspace.FetchBlob("x")[:] = 1
    assert np.array_equal(workspace.FetchBlob("x"), X)
    assert (workspace.Blobs(), workspace.HasBlob("x"), workspace.HasBlob("y")) == (["x"], True, False)
    assert workspace.ResetWorkspace() and workspace.Blobs() == []


def test_any_tensor_can_be_fed():
    import torch

    blocked, long = adapter.reorder(X, "nChw8c"), torch.tensor([2**40])
    workspace = holding(a=blocked, b=torch.from_numpy(X), c=X.astype(">f4")[..., ::-1], d=Blob(X, "NHWC"), e=long)
    for found, expected in zip(workspace.FetchBlobs("abcde"), (X, X, X[..., ::-1], X, long.numpy()), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("value", [[1.0], None, np.uint32([1]), np.array([1j]), np.array([None])])
def test_what_caffe2_cannot_hold_is_refused(value):
    workspace = holding(x=X)
    with pytest.raises(InvalidArgument):
        workspace.FeedBlob("x", value)
    assert np.array_equal(workspace.FetchBlob("x"), X)


def test_a_created_net_keeps_every_blob_and_compiles_once_for_each_shape(compilations):
    workspace = holding(x=X, w=W)
    assert workspace.CreateNet(net(*CONV)) and workspace.HasBlob("y")
    with pytest.raises(InvalidArgument, match="nothing has written it"):
        workspace.FetchBlob("y")
    for x in (X, -X, X[:1], 2 * X, X[:0]):
        workspace.FeedBlob("x", x)
        assert workspace.RunNet("n")
        assert_convolved(workspace.FetchBlob("y"), x)
        np.testing.assert_allclose(workspace.FetchBlob("c"), ops.conv(x, W), atol=1e-4)
    assert len(compilations) == 3


def test_packed_weights_follow_every_way_of_changing_them(compilations):
    workspace = holding(x=X, w=W, other=3 * W)
    workspace.CreateNet(net(*CONV))
    for factor, change in [
        (1, lambda: None),
        (2, lambda: workspace.FeedBlob("w", 2 * W)),
        (3, lambda: workspace.DeserializeBlob("w", workspace.SerializeBlob("other"))),
        (-3, lambda: workspace.RunOperatorOnce(op("Negative", "w", "w"))),
        (1, lambda: workspace.RunOperatorOnce(FILL_W)),
    ]:
        change()
        workspace.RunNet("n")
        assert_convolved(workspace.FetchBlob("y"), w=factor * W)
    assert len(compilations) == 3 + 2  # weights that keep changing become an input; two operators ran alone


def test_a_net_that_rewrites_its_weights():
    workspace = holding(x=X, w=W)
    workspace.CreateNet(net(*CONV, op("Scale", "w", "w", scale=2.0)))
    workspace.RunNet("n", num_iter=3)
    assert_convolved(workspace.FetchBlob("y"), w=4 * W)
    assert np.array_equal(workspace.FetchBlob("w"), 8 * W)


def test_sizes_and_integers_that_are_fed_again_take_effect():
    workspace = holding(x=X, shape=np.int64([2, -1]), step=np.int64([1]), count=np.int64([2**40]))
    workspace.CreateNet(net(op("Reshape", ["x", "shape"], ["y", "old"]), op("Add", ["count", "step"], "count")))
    for shape in ([2, 108], [108, 2], [216, 1]):
        workspace.FeedBlob("shape", np.int64(shape))
        workspace.RunNet("n")
        assert np.array_equal(workspace.FetchBlob("y"), X.reshape(shape))
    assert workspace.FetchBlob("count").tolist() == [2**40 + 3]


def test_creating_nets():
    workspace = holding(w=W)
    with pytest.raises(InvalidArgument, match=r"operator 0 \(Conv\) of net 'n': its input 'x' does not exist"):
        workspace.CreateNet(net(*CONV))
    assert workspace.Blobs() == ["w"]
    workspace.CreateNet(net(*CONV), input_blobs=["x"])
    assert workspace.RunNet("n", allow_fail=True) is False
    for call, message in [
        (lambda: workspace.RunNet("n"), "'x' has no value"),
        (lambda: workspace.RunNet("other"), "call CreateNet"),
        (lambda: workspace.CreateNet(net(*CONV)), "overwrite=True"),
        (lambda: workspace.CreateNet(NetDef()), "has a name"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()
    replacement = net(op("Negative", "w", "y"))
    workspace.CreateNet(replacement, overwrite=True)
    workspace.RunNet(replacement)
    assert np.array_equal(workspace.FetchBlob("y"), -W)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (op("Rleu", "x", "z", name="typo"), "unknown operator"),
        (op("Conv", ["x", "w"], "z", kernel=3, order="NCWH"), "unknown order 'NCWH'"),
        (op("Conv", ["x", "w"], "z", kernel=3, conv_algorithm=2), "unknown conv_algorithm 2"),
        (op("Conv", ["x", "w"], "z", kernel=3, stride=0), "stride must be from 1"),
        (op("Conv", ["x", "w"], "z", kernel=3.0), "kernel must be an integer"),
        (op("Conv", ["x", "w"], "z", kernels=[3, 3], pads=[1, 1]), "must agree"),
        (op("Conv", "x", "z", kernel=3), "1 inputs, but needs 2 or 3"),
        (op("ConvFusion", ["x", "w"], "z", kernel=3, fusion_type=0), "unknown fusion_type 0"),
        (op("ConvFusion", ["x", "w"], "z", kernel=3, fusion_type=2), "takes 3 inputs"),
        (op("MaxPool", "x", "z", kernel=2, legacy_pad=4), "unknown legacy_pad 4"),
        (op("MaxPool", "x", "z", kernel=2, legacy_pad=2, pad=1), "takes no pads"),
        (op("MaxPool", "x", "z"), "needs a kernel"),
        (op("Relu", "missing", "z"), "'missing' does not exist"),
        (op("Dropout", "x", "z"), "needs the argument is_test"),
        (op("Add", ["x", "w"], "z", broadcast=1, axis=2**31 - 1), "unknown axis"),
        (op("ConvTranspose", ["x", "w"], "z", kernel=3, strides=[2, 1], adj=1), "below the stride"),
        (op("Clip", "x", "z", min=1.0, max=0.0), "lower bound"),
        (op("Int8Quantize", "x", "z", Y_zero_point=256), "outside the range of u8"),
        (op("Int8Quantize", "x", "z", engine="DNNLOWP"), "needs the argument Y_scale"),
        (op("GivenTensorFill", [], "z", shape=[3], values=[1.0]), "needs 3 values, but it has 1"),
        (op("GivenTensorIntFill", [], "z", shape=[1], values=[2**40]), "out of the range of int32"),
        (op("ConstantFill", [], "z", shape=[2**20, 2**20]), "past the limit"),
        (op("GaussianFill", [], "z", shape=[0, 2**62]), "past the limit"),
        (op("ConstantFill", [], "z", shape=[-1]), "negative"),
        (op("ConstantFill", [], "z", dtype=99), "unknown dtype 99"),
    ],
)
def test_a_bad_operator_is_named_before_anything_runs(plug, bad, message):
    calls = []
    plug(Operator("Spy", lambda: calls.append))
    with pytest.raises(adapter.AdapterError, match=rf"operator 1 \({bad.type}.*\) of net 'n': .*{message}"):
        holding(x=X, w=W).RunNetOnce(net(op("Spy", "x", []), bad))
    assert not calls


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (op("Conv", ["x", "w"], "z", kernel=5), r"operator 3 \(Conv\).*kernel is \(5, 5\)"),
        (op("Conv", ["x", "w"], "z", kernel=3, pad=2**20), "past the limit"),
        (op("Conv", ["double", "w"], "z", kernel=3), "'double' is float64: cast it to float32"),
        (op("Relu", "text", "z"), "is a string"),
        (op("Reshape", "x", "z", shape=[5, -1]), "cannot take shape"),
        (op("Add", ["x", "w"], "z"), "do not broadcast"),
        (op("Int8Dequantize", "x", "z"), "Int8Quantize it"),
        (op("RoIPool", ["x", "rois"], "z", is_test=1), "batch index 7"),
    ],
)
def test_a_failed_run_changes_nothing(bad, message):
    workspace = holding(x=X, w=W, double=X.astype(float), text="abc", rois=np.float32([[7, 0, 0, 1, 1]]))
    before = {name: workspace.SerializeBlob(name) for name in workspace.Blobs()}
    with pytest.raises(InvalidArgument, match=message):
        workspace.RunNetOnce(net(op("Relu", "x", "x"), op("XavierFill", "w", "w"), op("Relu", "x", "new"), bad))
    assert {name: workspace.SerializeBlob(name) for name in workspace.Blobs()} == before


def test_many_fills_have_a_limit_together():
    with pytest.raises(InvalidArgument, match=r"operator 2 .*fills pass the limit"):
        Workspace().RunOperatorsOnce([op("GaussianFill", [], f"w{i}", shape=[2**30]) for i in range(9)])


def test_the_results_to_keep_have_a_limit_together():
    wide = [op("Conv", ["x", "w"], f"y{i}", kernel=3, pad=5000) for i in range(20)]
    with pytest.raises(InvalidArgument, match="results to keep pass the limit"):
        holding(x=X, w=W).RunOperatorsOnce(wide)


def test_an_argument_that_has_no_effect_is_pointed_out():
    with pytest.warns(UserWarning, match=r"operator 0 \(MaxPool\) of the net ignores \['ceil_mode', 'pad_t'\]") as seen:
        holding(x=X).RunOperatorOnce(op("MaxPool", "x", "y", kernel=2, pad_t=1, ceil_mode=1, use_cudnn=1))
    assert seen[0].filename == __file__


def test_a_last_window_past_the_input_keeps_caffes_shape():
    workspace = holding(x=X)
    workspace.RunOperatorOnce(op("MaxPool", "x", "y", kernels=[1, 2], stride=3, pads=[0, 1, 0, 1], legacy_pad=3))
    assert workspace.FetchBlob("y").shape == (2, 3, 3, 3)
    assert np.array_equal(workspace.FetchBlob("y")[:, :, :2, 0], X[:, :, ::3, 0])


@pytest.mark.parametrize(
    ("kind", "arguments", "mean", "deviation"),
    [
        ("XavierFill", {}, 0, 1800**-0.5),
        ("MSRAFill", {}, 0, (2 / 450) ** 0.5),
        ("GaussianFill", {"mean": 3.0, "std": 0.5}, 3, 0.5),
        ("UniformFill", {"min": 1.0, "max": 3.0}, 2, 3**-0.5),
        ("UniformIntFill", {"min": 1, "max": 3}, 2, (2 / 3) ** 0.5),
    ],
)
def test_random_fills(kind, arguments, mean, deviation):
    workspace, draws = Workspace(), []
    for overwrite in (False, True):
        workspace.CreateNet(net(op(kind, [], "y", shape=[50, 200, 3, 3], random_seed=1, **arguments)), overwrite)
        draws += [workspace.RunNet("n") and workspace.FetchBlob("y") for _ in range(2)]
    assert (draws[0].mean(), draws[0].std()) == pytest.approx((mean, deviation), abs=deviation / 50)
    assert np.array_equal(draws[0], draws[2]) and not np.array_equal(draws[0], draws[1])


def test_dropout_in_training():
    workspace = holding(x=X)
    workspace.RunOperatorOnce(op("Dropout", "x", ["y", "mask"], is_test=0, ratio=0.75, random_seed=0))
    y, mask = workspace.FetchBlobs(["y", "mask"])
    assert 0.15 < mask.mean() < 0.35 and np.array_equal(y, np.where(mask, 4 * X, 0))


def test_an_int8_blob_carries_its_scale():
    workspace = holding(q=Blob(np.uint8([0, 3, 255]), scale=0.5, zero_point=3))
    workspace.RunOperatorsOnce([op("Int8Relu", "q", "r"), op("Int8Dequantize", "r", "y")])
    data, scale, zero_point = workspace.FetchInt8Blob("r")
    assert (data.tolist(), scale, zero_point, workspace.FetchBlob("r").scale) == ([3, 3, 255], 0.5, 3, 0.5)
    assert workspace.FetchBlob("y").tolist() == [0, 0, 126]


def test_a_predictor_fuses_and_reports(compilations):
    predictor = Predictor(net(FILL_W).SerializeToString(), net(*CONV, external_input=["x", "w"], external_output=["y"]))
    first, second = predictor.run([X])[0], predictor.run({"x": -X})[0]
    assert_convolved(first)
    assert_convolved(second, -X)
    assert re.search(r"\d\.\d+ +convolution .* 0 Conv c \+ 1 Relu y", predictor.report())
    assert len(compilations) == 2  # the init net, and this one
    assert_convolved(predictor.run([X, 2 * W])[0], w=2 * W)
    assert_convolved(predictor.run([X])[0], w=2 * W)  # what was fed stays, as in Caffe2


@pytest.mark.parametrize("placeholder", [[], *([op("ConstantFill", [], "x", shape=shape)] for shape in ([1], X.shape))])
def test_a_predictor_finds_an_image_that_is_listed_after_the_weights(placeholder):
    predictor = Predictor(net(FILL_W, *placeholder), net(*CONV, external_input=["w", "x", "unread_queue"]))
    assert_convolved(predictor.run([X])[0])


def test_a_predictor_keeps_what_its_net_rewrites():
    init = net(op("ConstantFill", [], "total", shape=[2], value=1.0))
    predictor = Predictor(init, net(op("Sum", ["total", "x"], "total"), op("Negative", "total", "y")))
    assert [predictor.run([np.float32([1, 2])])[0].tolist() for _ in range(2)] == [[-2, -3], [-3, -5]]


def test_a_predictor_refuses_what_it_cannot_feed():
    predictor = Predictor(net(FILL_W), net(*CONV))
    for inputs, message in [
        (X, "list or a dict"),
        ([X] * 3, "2 inputs, not 3"),
        ({"z": X}, "no input 'z'"),
        ([], "'x'"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            predictor.run(inputs)
    with pytest.raises(InvalidArgument, match="writes its output 'prob'"):
        Predictor(net(FILL_W), net(*CONV, external_output=["prob"]))


def test_threads_share_a_predictor():
    predictor, images = Predictor(net(FILL_W), net(*CONV)), [X[: 1 + i % 2] * i for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(images, pool.map(lambda x: predictor.run([x]), images), strict=True):
            np.testing.assert_allclose(y, ops.relu(ops.conv(x, W)), atol=1e-3)


def test_a_plugin_adds_an_operator_whose_shape_depends_on_the_data(plug):
    model = net(*CONV, op("Above", "y", "big", threshold=4.0), op("Scale", "big", "out", scale=2.0))
    with pytest.raises(Unimplemented, match=r"operator 2 \(Above\).*a plugin can add it"):
        Predictor(net(FILL_W), model)
    plug(Operator("Above", lambda threshold=0.0: lambda x: x[x > threshold]))
    predictor = Predictor(net(FILL_W), model)
    for x in (X, -X):
        y = ops.conv(x, W)
        np.testing.assert_allclose(predictor.run([x])[0], 2 * y[y > 4], atol=1e-4)
    assert "outside the graph: 2 Above big" in predictor.report()
    with pytest.raises(InvalidArgument, match=r"operator 0 \(Above\).*'limit'"):
        holding(x=X).RunOperatorOnce(op("Above", "x", "y", limit=1.0))
    with pytest.raises(InvalidArgument, match="gave 1 of its 2 outputs"):
        holding(x=X).RunOperatorOnce(op("Above", "x", ["y", "z"]))
    with pytest.raises(InvalidArgument, match="lacks a required part"):
        plug(Operator("Broken", None))


def test_blobs_work_without_protobuf():
    code = """
import sys
sys.modules["google"] = sys.modules["google.protobuf"] = None
import numpy, adapter
from adapter.caffe2 import *
print(adapter.ops.relu(Blob(numpy.float32([[-1, 2]]))).data)
CreateOperator("Relu", "x", "y")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "[[0. 2.]]\n" and "pip install 'dnn-adapter[caffe2]'" in result.stderr.splitlines()[-1]


def test_the_example_and_its_files_on_the_command_line(tmp_path, monkeypatch, capsys):
    from adapter.cli import main

    example = Path(__file__).parents[1] / "examples/caffe2_net.py"
    printed = subprocess.run([sys.executable, example, tmp_path], capture_output=True, text=True, check=True).stdout
    assert len(re.findall(r"noisy (\w+) stripes look \1 ", printed)) == 4
    monkeypatch.chdir(tmp_path)
    adapter.save("images.safetensors", {"images": np.load("images.npy")})
    nets = ["run", "predict_net.pbtxt", "init_net.pb"]
    assert main([*nets, "images.npy", "--output", "prob.npy"]) == 0
    assert re.search(
        r"convolution .*Conv conv \+ 1 Relu conv.*prob +4x4 float32 +largest: \[0\]", capsys.readouterr().out, re.S
    )
    assert main([*nets, "images.safetensors", "--name", "data", "--output", "prob.safetensors"]) == 0
    assert np.load("prob.npy").argmax(1).tolist() == [0, 1, 2, 3]
    assert np.array_equal(adapter.load("prob.safetensors")["prob"], np.load("prob.npy"))
    for arguments, message in [
        ([*nets, "images.npy", "--output", "images.npy"], "would overwrite"),
        ([*nets, "prob.npy"], "operator 0 (Conv)"),
        (["run", "init_net.pb", "predict_net.pbtxt", "images.npy"], "'data' does not exist"),
        (["run", "images.npy", "init_net.pb", "images.npy"], "not a Caffe2 NetDef"),
    ]:
        assert main(arguments) == 1
        assert message in capsys.readouterr().err
