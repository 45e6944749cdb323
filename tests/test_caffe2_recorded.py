"""Against what real Caffe2 (PyTorch 1.10.2) returned. tools/record-caffe2.py makes more.npz."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import adapter
from adapter.caffe2 import NetDef, Predictor, Workspace, load_net

HERE = Path(__file__).parent / "caffe2"
GRAPHS = Path(__file__).parents[2] / "shared/data/caffe2"
RECORDS = {key: value for name in ("operators", "more") for key, value in np.load(HERE / f"{name}.npz").items()}
CASES = [key.removesuffix("/net") for key in RECORDS if key.endswith("/net")]
BLOBS = dict(np.load(HERE / "blobs.npz"))
pytestmark = pytest.mark.filterwarnings("error")  # no argument of these nets is ignored


def recorded(case, side):
    prefix = f"{case}/{side}/"
    return {key.removeprefix(prefix): value for key, value in RECORDS.items() if key.startswith(prefix)}


def compare(net, name, found, expected):
    assert (found.shape, found.dtype) == (expected.shape, object if expected.dtype.kind == "S" else expected.dtype), (
        name
    )
    if expected.dtype.kind != "f":
        assert found.tolist() == expected.tolist(), name
        return
    steps = [argument.f for op in net.op for argument in op.arg if argument.name == "Y_scale"]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=steps[-1] * 1.01 if steps else 1e-4, err_msg=name)
    assert not steps or np.isclose(found, expected, atol=1e-5).mean() > 0.7


@pytest.mark.parametrize("impl", ["any", "ref"])
@pytest.mark.parametrize("case", CASES)
def test_an_operator_in_a_workspace(case, impl):
    workspace, net = Workspace(), load_net(RECORDS[f"{case}/net"].tobytes())
    for name, value in recorded(case, "in").items():
        workspace.FeedBlob(name, value)
    with adapter.config(impl=impl):
        assert workspace.RunNetOnce(net)
    for name, expected in recorded(case, "out").items():
        compare(net, name, workspace.FetchBlob(name), expected)


@pytest.mark.parametrize("case", CASES)
def test_an_operator_in_a_predictor(case):
    """Here the weights are inputs too, and only the last result is kept."""
    net, expected = load_net(RECORDS[f"{case}/net"].tobytes()), recorded(case, "out")
    (found,) = Predictor(NetDef(), net).run(recorded(case, "in"))
    compare(net, case, found, expected[net.op[-1].output[0]])


@pytest.mark.parametrize("dtype", [key.removesuffix("/blob") for key in BLOBS if key.endswith("/blob")])
def test_a_serialized_blob_is_read_and_written_byte_for_byte(dtype):
    workspace, serialized, value = Workspace(), BLOBS[f"{dtype}/blob"].tobytes(), BLOBS[f"{dtype}/value"]
    name = adapter.caffe2.BlobProto.FromString(serialized).name
    workspace.DeserializeBlob(name, serialized)
    np.testing.assert_array_equal(workspace.FetchBlob(name), value, strict=True)
    assert workspace.SerializeBlob(name) == serialized


@pytest.mark.skipif(not GRAPHS.exists(), reason="the published graphs are not beside the project")
@pytest.mark.parametrize("model", ["bvlc_alexnet", "inception_v1", "resnet50"])
def test_a_published_graph(model):
    blobs = runpy.run_path(str(GRAPHS / "weights.py"))["blobs"](GRAPHS / f"{model}.shapes.json")
    workspace, net, expected = (
        Workspace(),
        load_net(GRAPHS / f"{model}.pbtxt"),
        np.load(GRAPHS / f"{model}.expected.npz"),
    )
    for name, value in blobs.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(net)
    for name, value in expected.items():
        np.testing.assert_allclose(workspace.FetchBlob(name), value, rtol=2e-3, atol=1e-4 * np.abs(value).max())
