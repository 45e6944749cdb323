import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import adapter
from adapter.cli import main

IMAGE = np.arange(24, dtype=np.uint8).reshape(1, 2, 4, 3)
WEIGHTS = np.arange(24, dtype=np.float32).reshape(4, 3, 2, 1)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, fails=False):
        try:
            status = main(command.split())
        except SystemExit as exit:
            status = exit.code
        output, error = capsys.readouterr()
        assert (bool(status), error.count("\n")) == (fails, int(fails)), error
        return error if fails else output

    return run


def test_info_says_where_each_setting_came_from(tmp_path):
    (tmp_path / "adapter.toml").write_text("threads = 3")
    environment = os.environ | {"ADAPTER_ISA": "portable"}
    output = subprocess.check_output(
        [sys.executable, "-m", "adapter", "info"], cwd=tmp_path, env=environment, text=True
    )
    rows = [line.split() for line in output.splitlines()]
    assert ["threads", "3", str(tmp_path / "adapter.toml")] in rows
    assert ["isa", "portable", "ADAPTER_ISA"] in rows
    assert ["engine", "any", "default"] in rows
    assert ["adapter.plugins.paddle", "loaded"] in rows
    assert "instruction set portable" in output


@pytest.mark.parametrize("stored", [IMAGE, np.asfortranarray(IMAGE), IMAGE.astype(">i2")])
def test_convert_npy(stored, run):
    with open("in.NPY", "wb") as file:
        np.save(file, stored)
    run("convert in.NPY out.Npy --from NHWC --to NCHW --dtype f32 --scale 1,2,3 --zero-point 1")
    np.testing.assert_array_equal(np.load("out.Npy"), ((IMAGE - 1.0) * [1, 2, 3]).transpose(0, 3, 1, 2))
    run("convert in.NPY in.NPY --dtype f16")
    np.testing.assert_array_equal(np.load("in.NPY"), IMAGE.astype(np.float16), strict=True)


def test_convert_there_and_back(run):
    np.save("w.npy", WEIGHTS)
    run("convert w.npy w.SafeTensors --to OIhw4i16o4i --dtype s8 --scale 0.5")
    assert adapter.load("w.SafeTensors")["w"].format == "OIhw4i16o4i"
    run("convert w.SafeTensors back.npy --to oihw --dtype f32")
    np.testing.assert_array_equal(np.load("back.npy"), WEIGHTS, strict=True)


def test_a_checkpoint_keeps_what_does_not_apply(run):
    others = {"bias": np.ones(4, np.float32), "steps": np.array(7), "ids": np.full((1, 1, 1, 2), 70001, np.int32)}
    save_file({"weight": WEIGHTS, **others}, "a.safetensors", {"author": "me"})
    assert run("convert a.safetensors b.safetensors --from oihw --to hwio --dtype f16").count("kept") == 3
    stored = load_file("b.safetensors")
    np.testing.assert_array_equal(stored["weight"], WEIGHTS.transpose(2, 3, 1, 0).astype(np.float16), strict=True)
    for name, array in others.items():
        np.testing.assert_array_equal(stored[name], array, strict=True)
    assert safe_open("b.safetensors", "np").metadata()["author"] == "me"
    assert "give --name" in run("convert b.safetensors w.npy", fails=True)
    assert "it is hwio" in run("convert b.safetensors w.npy --name weight --from ohwi", fails=True)
    run("convert b.safetensors w.npy --name weight --to oihw")
    np.testing.assert_array_equal(np.load("w.npy"), WEIGHTS)


def test_from_names_the_axes_of_an_array_that_was_saved_without_a_layout(run):
    adapter.save("a.safetensors", {"image": IMAGE})
    run("convert a.safetensors b.npy --from NHWC --to NCHW")
    np.testing.assert_array_equal(np.load("b.npy"), IMAGE.transpose(0, 3, 1, 2))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("convert absent.npy old.npy", "absent.npy"),
        ("convert cut.npy old.npy", "truncated"),
        ("convert empty.npy old.npy", "truncated"),
        ("convert pickle.npy old.npy", "Python objects"),
        ("convert in.npy old.txt", ".safetensors"),
        ("convert in.npy nowhere/new.npy", "nowhere/new.npy"),
        ("convert in.npy old.npy --dtype bf16", "cannot hold"),
        ("convert in.npy old.npy --dtype f64", "f64"),
        ("convert in.npy old.npy --from NCDHW", "rank"),
        ("convert in.npy old.npy --scale big", "--scale"),
        ("layout nchw8c 1x2x3x4", "block size"),
        ("layout nchw 1x2xbig", "a shape is"),
        ("explain poling src=1x2x3", "choose from"),
        ("explain lrn src=1x2x3", "needs size="),
        ("explain lrn src=1x2x3 sise=3", "unknown field 'sise'"),
        ("explain lrn src=1x2x3 size=three", "size must be an integer"),
        ("explain lrn src=1x2x3 size=3 within_channel=maybe", "within_channel"),
        ("", "required"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(command, cause, run):
    np.save("in.npy", IMAGE)
    np.save("pickle.npy", np.array([{}]))
    for name, data in {"old.npy": b"old", "empty.npy": b"", "cut.npy": Path("in.npy").read_bytes()[:-1]}.items():
        Path(name).write_bytes(data)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in run(command, fails=True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_explain(run):
    output = run("explain Pooling src=1x16x9x9:f16:nhwc algorithm=max kernel=3,2 ceil_mode=true --direction backward")
    assert "refuses: the channels are innermost" in output
    assert "backward runs on listed:" in output
    assert "1x16x3x5 f16:nhwc" in output
    assert "runs on tiled:" in run("explain reorder --engine cpu src=2x3 dst=2x3:s8:cn")


def test_layout_draws_elements_and_padding(run):
    rows = [line.split() for line in run("layout nCw4c 1x3x2").splitlines()]
    assert rows[-2:] == [["0:", "0,0,0", "0,1,0", "0,2,0", "."], ["4:", "0,0,1", "0,1,1", "0,2,1", "."]]
    assert len(run("layout nChw16c 1000,1000,10000,10000")) < 5000
    assert "0 elements" in run("layout NHWC 0 3 2 2")
