import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import adapter
from adapter import InvalidArgument, MemoryDesc, Pooling, ops
from adapter.core import registry

EXAMPLES = Path(__file__).parents[1] / "examples"
X = np.arange(96, dtype=np.float32).reshape(2, 3, 4, 4)


def python(*arguments, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_the_photograph():
    output = python(EXAMPLES / "photograph.py").stdout
    assert "(1, 255, 255, 3), order NHWC" in output
    assert all(name in output for name in ("tiled:", "across:", "strips:"))


def test_the_example_plugin_once_installed(tmp_path):
    python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", tmp_path, EXAMPLES / "plugin")
    code = """
import adapter, array, adapter_example
grid = adapter_example.Grid(array.array("f", range(8)), (1, 2, 2, 2))
with adapter.config(verbose=True):
    print(adapter.ops.max_pool(grid, None), adapter.ops.avg_pool(grid, 2).values.tolist())
"""
    result = python("-c", code, path=tmp_path)
    assert result.stdout == "Grid(values=array('f', [3.0, 7.0]), shape=(1, 2, 1, 1)) [1.5, 5.5]\n"
    assert result.stderr.count("global_max") == 1


@pytest.mark.parametrize(
    "source",
    [
        "import a_module_that_is_absent",
        "raise SystemExit('no licence')",
        "@adapter.hookimpl\ndef adapter_frameworks(): return [42]",
        "@adapter.hookimpl\ndef adapter_framework(): return []",
        "@adapter.hookimpl\ndef adapter_engines(unknown): return []",
        "@adapter.hookimpl\ndef adapter_frameworks(): return [adapter.Framework()]",
        "@adapter.hookimpl\ndef adapter_implementations(): return [adapter.Implementation(*[None] * 6)]",
    ],
)
def test_a_broken_plugin_is_named_and_the_rest_work(source, tmp_path):
    (tmp_path / "broken.py").write_text(f"import adapter\n{source}")
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1")
    (info / "entry_points.txt").write_text("[adapter]\nfaulty = broken\nsound = adapter_example")
    code = """
import adapter, numpy
print(adapter.ops.max_pool(adapter.reorder(numpy.ones((1, 1, 2), "f")).to("grid"), 2))
"""
    result = python("-c", code, path=f"{tmp_path}{os.pathsep}{EXAMPLES / 'plugin'}")
    assert "adapter plugin 'faulty' failed to load" in result.stderr
    assert "'sound'" not in result.stderr
    assert "array('f', [1.0])" in result.stdout


def as_host(tensor):
    return adapter.from_buffer((ctypes.c_char * tensor.desc.nbytes).from_address(tensor.pointer), tensor.desc)


class Toy(adapter.Engine):
    """Host memory that plays a device. It can only copy and pool."""

    kind = "toy"

    def __init__(self):
        self.copies = []

    def unavailable(self, device):
        return "there is only one" if device == "toy:1" else None

    def allocate(self, nbytes, device, zeroed):
        owner = np.zeros(nbytes + 63, np.uint8)
        return (owner.ctypes.data + 63) & -64, owner

    def copy(self, dst, src):
        self.copies.append((src.engine, dst.engine))
        ctypes.memmove(dst.pointer, src.pointer, src.desc.nbytes)

    def plan(self, problem, direction):
        inputs, outputs = problem.arguments(direction)
        descs = {name: desc.replace(format="nhwc") for name, desc in (inputs | outputs).items()}

        def run(tensors):
            assert {each.engine for each in tensors.values()} == {"toy"}
            adapter.primitive(problem, engine="cpu")(**{name: as_host(each) for name, each in tensors.items()})

        return adapter.Plan(descs, run)

    @adapter.hookimpl
    def adapter_engines(self):
        return [self]

    @adapter.hookimpl
    def adapter_implementations(self):
        return [adapter.Implementation(Pooling, ("forward_inference",), "toy", "toy_pool", 1, self.plan)]


@pytest.fixture
def toy(monkeypatch, fresh_plans):
    monkeypatch.setattr(registry, "_registry", None)
    adapter.register(engine := Toy())
    return engine


def test_an_engine_gets_transfers_both_ways(toy, capsys):
    expected = ops.max_pool(X, 2)
    with adapter.config(engine="toy", verbose=True):
        np.testing.assert_array_equal(ops.max_pool(X, 2), expected)
    assert toy.copies == [("cpu", "toy"), ("toy", "cpu")]
    assert "transfer from cpu to toy" in capsys.readouterr().err


def test_work_runs_where_the_data_is(toy, tmp_path):
    result = ops.max_pool(adapter.reorder(X, "nhwc", engine="toy"), 2)
    assert (result.engine, toy.copies) == ("toy", [("cpu", "toy")])
    adapter.save(tmp_path / "x", {"x": result})
    for back in (result.numpy(), adapter.reorder(result, engine="cpu"), adapter.load(tmp_path / "x")["x"]):
        np.testing.assert_array_equal(back, ops.max_pool(X, 2))


def test_an_engine_without_a_reorder_still_quantises_on_the_way(toy):
    there = adapter.reorder(X, "nhwc", dtype="u8", scale=0.5, engine="toy")
    back = adapter.reorder(there, "nchw", dtype="f32", scale=0.5, engine="cpu")
    assert (there.engine, back.engine) == ("toy", "cpu")
    np.testing.assert_array_equal(back, X)


def test_an_engine_without_a_reorder_is_bridged_by_the_cpu(toy):
    planar, out = adapter.reorder(X, engine="toy"), adapter.empty(MemoryDesc((2, 3, 2, 2), "f32"), "toy")
    np.testing.assert_array_equal(ops.max_pool(planar, 2, out=out).numpy(), ops.max_pool(X, 2))

    def every_other_column():
        return planar._as(MemoryDesc((2, 3, 4, 2), "f32", strides=(48, 16, 4, 2)))

    np.testing.assert_array_equal(ops.max_pool(every_other_column(), 2).numpy(), ops.max_pool(X[..., ::2], 2))
    ops.max_pool(adapter.reorder(-X, engine="toy"), (1, 2), out=every_other_column())
    np.testing.assert_array_equal(planar.numpy(), X * [-1, 1, -1, 1])


def test_what_an_engine_cannot_do(toy):
    problem = Pooling(MemoryDesc(X.shape, "f32"), "max", 2)
    assert adapter.explain(problem, engine="toy:1") == [("toy_pool", "there is only one")]
    with pytest.raises(adapter.EngineUnavailable, match="only one"):
        ops.max_pool(X, 2, engine="toy:1")
    with pytest.raises(adapter.Unimplemented, match="no implementation on toy"):
        ops.lrn(X, 3, engine="toy")
    with pytest.raises(InvalidArgument, match="different devices"):
        ops.max_pool(X, 2, out=adapter.empty(MemoryDesc((2, 3, 2, 2), "f32"), "toy"))


def test_registering_twice_is_refused_and_harmless(toy):
    with pytest.raises(InvalidArgument, match="already registered"):
        adapter.register(toy)
    assert ops.max_pool(X, 2, engine="toy").shape == (2, 3, 2, 2)
