import os
import re
import threading

import numpy as np
import pytest

import adapter
from adapter import InvalidArgument, MemoryDesc, Pooling, ops
from adapter.core.config import _process_settings, current

X = np.ones((1, 8, 4, 4), np.float32)
PROBLEM = Pooling(MemoryDesc(X.shape, "f32"), "max", 2)


@pytest.fixture(autouse=True)
def new_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("ADAPTER_")]:
        monkeypatch.delenv(name)
    _process_settings.cache_clear()
    yield
    _process_settings.cache_clear()


def test_argument_beats_context_beats_environment_beats_file(tmp_path, monkeypatch):
    (tmp_path / "adapter.toml").write_text('impl = "planes"\nisa = "portable"')
    assert adapter.primitive(PROBLEM).impl == "planes:portable"
    monkeypatch.setenv("ADAPTER_IMPL", "channels")
    _process_settings.cache_clear()
    assert adapter.primitive(PROBLEM).impl == "channels:portable"
    with adapter.config(impl="ref"):
        assert adapter.primitive(PROBLEM).impl == "ref"
        assert adapter.primitive(PROBLEM, impl="planes").impl == "planes:portable"
    assert current().origins == {"impl": "ADAPTER_IMPL", "isa": str(tmp_path / "adapter.toml")}


def test_a_named_file_as_windows_saves_it(tmp_path, monkeypatch):
    (tmp_path / "other.toml").write_bytes(b'\xef\xbb\xbfThreads = "3"\r\nverbose = true\r\n')
    monkeypatch.setenv("ADAPTER_CONFIG", "other.toml")
    assert (current().threads, current().verbose) == (3, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("thread = 2", "did you mean 'threads'"),
        ("threads = 0", "from 1 to"),
        ('isa = "sse"', "unknown isa 'sse'"),
        ('engine = "tpu"', "unknown engine 'tpu'"),
        ('impl = "fast"', "unknown impl 'fast'"),
        ("isa = avx2", "TOML"),
    ],
)
def test_a_wrong_file_is_named(text, cause, tmp_path):
    (tmp_path / "adapter.toml").write_text(text)
    with pytest.raises(InvalidArgument, match=rf"adapter\.toml.*{cause}"):
        ops.max_pool(X, 2)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("ADAPTER_THREAD", "did you mean ADAPTER_THREADS"), ("ADAPTER_ISA", "unknown isa"), ("ADAPTER_CONFIG", "read")],
)
def test_a_wrong_variable_is_named(name, cause, monkeypatch):
    monkeypatch.setenv(name, "2")
    with pytest.raises(InvalidArgument, match=cause):
        ops.max_pool(X, 2)


def test_a_misspelt_context():
    with pytest.raises(InvalidArgument, match="did you mean 'engine'"), adapter.config(engin="cpu"):
        pass


def test_a_context_belongs_to_its_thread_and_ends_with_its_block():
    seen = []
    with adapter.config(impl="ref"), adapter.config(threads=7):
        other = threading.Thread(target=lambda: seen.append(current().impl))
        other.start()
        other.join()
        seen.append((current().impl, current().threads))
    assert (*seen, current().impl) == ("any", ("ref", 7), "any")


def test_explain_gives_the_order_and_the_reasons():
    with adapter.config(isa="portable"):
        answers = adapter.explain(PROBLEM)
        assert adapter.primitive(PROBLEM).impl == next(name for name, refusal in answers if refusal is None)
        with pytest.raises(adapter.Unimplemented, match="too short"):
            adapter.primitive(PROBLEM, impl="wide")
    assert answers[-1] == ("ref", None)
    assert "too short" in dict(answers)["wide:portable"]
    assert re.search("setting is portable|lacks avx2", dict(answers)["planes:avx2"])


def test_plans_are_reused_however_the_problem_is_spelt():
    assert adapter.primitive(PROBLEM) is adapter.primitive(Pooling(PROBLEM.src, "max", [2, 2], (2, 2), "valid"))


def test_the_log_shows_inserted_reorders(capsys):
    ops.max_pool(X, 2)
    assert not capsys.readouterr().err
    with adapter.config(verbose=True, isa="portable"):
        ops.max_pool(X[:, :, ::2], 2)
    reorder, pooling = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"adapter: inserted reorder .* src 1x8x2x4 f32:strided, dst .*; [\d.]+ ms", reorder)
    assert re.fullmatch(r"adapter: pooling forward_inference \w+:portable; src .*, dst 1x8x1x2 .* ms", pooling)
