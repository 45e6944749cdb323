import numpy as np
import pytest

from adapter import AdapterError, InvalidArgument
from adapter.caffe2 import Blob, BlobProto, CreateOperator, NetDef, Workspace, files, load_net, save_net

TEXT = """name: "café"
# a comment
op { input: "x" output: "y" type: "Scale" arg { name: "scale" f: 0.1 } device_option { device_id: 1 } }
external_output: "y"
"""
NET = NetDef(name="café", op=[CreateOperator("Scale", "x", "y", scale=0.1)], external_output=["y"])
NET.op[0].ClearField("name")
NET.op[0].device_option.device_id = 1


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT,
        TEXT.replace("\n", "\r\n"),
        "\n\n" + TEXT.strip(),
        TEXT.replace("device_id", "cuda_gpu_id"),
    ],
)
def test_text_as_it_is_saved(text):
    assert load_net(text.encode()) == NET


@pytest.mark.parametrize("name", ["net.pb", "net.pbtxt"])
@pytest.mark.parametrize("net", [NET, NetDef(name="model_init", external_input=["gpu_0/data"])])
def test_a_round_trip(tmp_path, name, net):
    save_net(tmp_path / name, net)
    assert (tmp_path / name).read_bytes().startswith(b"name:") == name.endswith("txt")
    assert load_net(tmp_path / name) == load_net(str(tmp_path / name)) == net


def test_unknown_fields_survive_or_the_write_is_refused(tmp_path):
    operator = NET.op[0].SerializeToString() + b"\xa0\x06\x07"  # field 100
    data = b"\x12" + bytes([len(operator)]) + operator + b"\xaa\x06\x02hi"
    save_net(tmp_path / "net.pb", load_net(data))
    assert (tmp_path / "net.pb").read_bytes() == data
    (tmp_path / "net.pbtxt").write_text("old")
    with pytest.raises(InvalidArgument, match="text would lose"):
        save_net(tmp_path / "net.pbtxt", data)
    assert (tmp_path / "net.pbtxt").read_text() == "old"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (NET.SerializeToString()[:20], "truncated, corrupt"),
        (b"\x12\xff\xff\xff\xff\x07", "truncated, corrupt"),
        (TEXT[:60].encode(), "truncated, corrupt"),
        (TEXT.replace("input", "inptu").encode(), '3:6 .*"inptu"'),
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        (TEXT.encode("cp1252"), "in UTF-8"),
        (b"op { arg { n { " * 2000, "truncated, corrupt"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (TEXT, "encode a net's text"),
        (3, "a path or bytes"),
    ],
    ids=range(11),
)
def test_a_bad_net_file(data, message):
    with pytest.raises(InvalidArgument, match=message):
        load_net(data)


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    with open(tmp_path / "huge.pb", "wb") as file:
        file.truncate(2**31)
    with pytest.raises(InvalidArgument, match="limit of 2147483647"):
        load_net(tmp_path / "huge.pb")
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 50)
    with pytest.raises(InvalidArgument, match="limit of 50"):
        load_net(TEXT.encode())


def test_create_operator_chooses_each_arguments_field():
    given = {"a": True, "b": np.float32(2), "c": "é", "d": (1, np.int64(2)), "e": [1, 0.5], "g": ["x"], "h": None}
    operator = CreateOperator("Any", "x", ["y", "z"], engine="CUDNN", random_seed=3, k=np.eye(2, dtype=int), **given)
    found = {each.name: (each.ListFields()[1][0].name, each.ListFields()[1][1]) for each in operator.arg}
    assert found == {
        **{"a": ("i", 1), "b": ("f", 2), "c": ("s", "é".encode()), "d": ("ints", [1, 2]), "e": ("floats", [1, 0.5])},
        **{"g": ("strings", [b"x"]), "k": ("ints", [1, 0, 0, 1])},
    }
    assert (operator.input, operator.output, operator.device_option.random_seed) == (["x"], ["y", "z"], 3)
    for inputs, value in [("x", object()), ("x", 2**70), ("x", [[1]]), ([1], 1)]:
        with pytest.raises(InvalidArgument, match="cannot create operator 'Any'"):
            CreateOperator("Any", inputs, "y", a=value)


@pytest.mark.parametrize(
    ("value", "serialized"),  # as real Caffe2 wrote them
    [
        (b"by", b'\n\x01v\x12\x0bstd::string"\x02by'),
        (
            np.array([True, False]),
            b'\n\x01v\x12\x06Tensor\x1a\x15\x08\x02\x10\x05"\x02\x01\x00:\x01vB\x02\x08\x00Z\x04\x08\x00\x10\x02',
        ),
        (
            np.array([b"a", b"bc"], object),
            b"\n\x01v\x12\x06Tensor\x1a\x18\x08\x02\x10\x042\x01a2\x02bc:\x01vB\x02\x08\x00Z\x04\x08\x00\x10\x02",
        ),
        (
            np.zeros((0, 3), "f"),
            b"\n\x01v\x12\x06Tensor\x1a\x15\x08\x00\x08\x03\x10\x01:\x01vB\x02\x08\x00Z\x04\x08\x00\x10\x00x\x00",
        ),
        (
            Blob(np.arange(3, 19, 2, np.uint8).reshape(1, 2, 2, 2), scale=0.5, zero_point=3),
            b"\n\x01v\x12\rInt8TensorCPU*-\x08\x01\x08\x02\x08\x02\x08\x02\x10\x08\x19\x00\x00\x00\x00\x00\x00\xe0?"
            b"!\x00\x00\x00\x00\x00\x00\x08@(\x002\x08\x03\x05\x07\t\x0b\r\x0f\x11:\x01v@\x06",
        ),
    ],
    ids=["string", "bool", "strings", "empty", "int8"],
)
def test_other_kinds_of_blob(value, serialized):
    workspace = Workspace()
    workspace.FeedBlob("v", value)
    assert workspace.SerializeBlob("v") == serialized
    workspace.DeserializeBlob("copy", serialized)
    assert repr(workspace.FetchBlob("copy")) == repr(value)


def tensor(**fields):
    return BlobProto(type="Tensor", tensor=fields).SerializeToString()


@pytest.mark.parametrize(
    "fields", [{"raw_data": np.float32([1, -2]).tobytes()}, {"raw_data": b"\x80\x3f\x00\xc0", "data_format": 1}]
)
def test_raw_and_bfloat16_data(fields):
    workspace = Workspace()
    workspace.DeserializeBlob("x", tensor(dims=[2], **fields))
    np.testing.assert_array_equal(workspace.FetchBlob("x"), np.float32([1, -2]), strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tensor(dims=[2], float_data=[1, 2])[:-1], "truncated"),
        (b"", "holds no value"),
        (tensor(dims=[3], float_data=[1, 2]), "needs 3 values, but it has 2"),
        (tensor(dims=[2**20, 2**20]), "past the limit"),
        (tensor(dims=[1] * 13, float_data=[1]), "rank 13"),
        (tensor(dims=[-1]), "negative"),
        (tensor(dims=[1], raw_data=b"abc"), "3 bytes"),
        (tensor(dims=[1], data_type=6, int32_data=[256]), "out of the range of uint8"),
        (tensor(dims=[4], float_data=[1, 2], segment={"begin": 0, "end": 2}), "only the chunk"),
        (b"\x12\x06Tensor\x1a\x04\x08\x00\x10\x63", "data type"),
        (BlobProto(type="DBReader").SerializeToString(), "DBReader"),
    ],
    ids=range(11),
)
def test_a_bad_blob_leaves_the_old_one(data, message):
    workspace = Workspace()
    workspace.FeedBlob("x", "old")
    with pytest.raises(AdapterError, match=message):
        workspace.DeserializeBlob("x", data)
    assert workspace.FetchBlob("x") == b"old"
