import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import adapter
from adapter import InvalidArgument, MemoryDesc
from adapter.core.arrays import host_array, raw_bytes

VERSION_1 = Path(__file__).parent / "version-1.safetensors"
VALUES = np.arange(-6, 6, dtype=np.float32).reshape(2, 3, 1, 2)


def samples():
    return {
        "plain": adapter.reorder(VALUES),
        "blocked": adapter.reorder(VALUES, "nChw8c", dtype="bf16"),
        "quantised": adapter.reorder(VALUES, "nhwc", dtype="u8", scale=0.5, zero_point=20),
        "sums": adapter.reorder(VALUES, "hwio_s8s8", dtype="s8"),
        "bits": adapter.reorder(VALUES, "nhwc", dtype="bin"),
        "empty": adapter.reorder(VALUES[:0]),
        "scalar": adapter.reorder(np.array(3, np.int16)),
    }


def contents(tensors):
    return {name: (each.desc, each.quant, host_array(raw_bytes(each)).tobytes()) for name, each in tensors.items()}


def test_a_version_1_file_still_loads():
    assert contents(adapter.load(VERSION_1)) == contents(samples())


def test_what_is_saved_loads_unchanged(tmp_path):
    adapter.save(tmp_path / "x", samples())
    assert contents(adapter.load(tmp_path / "x")) == contents(samples())
    assert safetensors.numpy.load_file(tmp_path / "x")["blocked"].shape == (2, 1, 1, 2, 8)


@pytest.mark.parametrize("view", [VALUES[:, ::-1], VALUES.T, np.broadcast_to(VALUES[:1], VALUES.shape)])
def test_views_are_stored_by_value(view, tmp_path):
    adapter.save(tmp_path / "x", {"x": view})
    np.testing.assert_array_equal(adapter.load(tmp_path / "x")["x"], view)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(adapter.as_tensor(view))), view)
    # Other programs do not read our metadata, so a framework's tensor keeps the axes that it had.
    np.testing.assert_array_equal(safetensors.numpy.load_file(tmp_path / "x")["x"], view)


def test_saving_leaves_a_frameworks_tensor_as_it_was(tmp_path):
    import torch

    x = torch.ones(2, 3, requires_grad=True)
    adapter.save(tmp_path / "x", {"x": x})
    assert adapter.load(tmp_path / "x")["x"].numpy().tolist() == x.tolist()
    assert x.untyped_storage().resizable()


def test_any_safetensors_file_loads(tmp_path):
    safetensors.numpy.save_file({"x": VALUES}, tmp_path / "x")
    np.testing.assert_array_equal(adapter.load(tmp_path / "x")["x"], VALUES)
    safetensors.numpy.save_file({"steps": np.arange(3)}, tmp_path / "x")
    with pytest.raises(InvalidArgument, match=r"'steps'.*int64"):
        adapter.load(tmp_path / "x")


def test_a_type_that_numpy_lacks_is_named(tmp_path):
    header = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}).encode()
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(InvalidArgument, match=r"'w'.*F8_E4M3"):
        adapter.load(tmp_path / "x")


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file(length, tmp_path):
    (tmp_path / "x").write_bytes(VERSION_1.read_bytes()[:length])
    with pytest.raises(InvalidArgument, match="truncated"):
        adapter.load(tmp_path / "x")


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"version": 2}, "version 2"),
        ([], "malformed metadata"),
        ({"version": 1, "tensors": {"y": {}}}, "does not hold"),
        ({"version": 1, "tensors": {"x": {"shape": [10**12], "dtype": "f32", "format": "x"}}}, "metadata says"),
    ],
)
def test_metadata_is_not_trusted(header, cause, tmp_path):
    safetensors.numpy.save_file({"x": VALUES}, tmp_path / "x", {"adapter": json.dumps(header)})
    with pytest.raises(InvalidArgument, match=cause):
        adapter.load(tmp_path / "x")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(arrays, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError("no space left")

    (tmp_path / "x").write_bytes(b"old")
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        adapter.save(tmp_path / "x", samples())
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_saving_to_a_folder_names_it(tmp_path):
    with pytest.raises(IsADirectoryError) as error:
        adapter.save(tmp_path, {})
    assert error.value.filename == str(tmp_path)


def test_pickles_and_copies_have_their_own_memory():
    tensors = samples()
    for clone in (pickle.loads(pickle.dumps(tensors)), copy.deepcopy(tensors)):
        assert contents(clone) == contents(tensors)
        assert clone["plain"].pointer != tensors["plain"].pointer


def test_a_pickled_primitive_is_planned_again():
    planned = adapter.primitive(adapter.Pooling(MemoryDesc(VALUES.shape, "f32"), "max"))
    result = pickle.loads(pickle.dumps(planned))(src=VALUES)["dst"]
    np.testing.assert_array_equal(result, VALUES[..., 1:])
