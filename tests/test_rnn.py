import numpy as np
import pytest
from harness import assert_close, check, desc, random_values
from hypothesis import given
from hypothesis import strategies as st

import adapter
from adapter import RNN, Quant, ops
from adapter.primitives.rnn import GATES


def recurrent(
    cell, steps, batch, inputs, hidden, layers=1, direction="forward", spec="f32", weights="f32:any", **options
):
    """A problem, and weights small enough to keep it from saturating."""
    outer, gates = (layers, 1 + (direction in ("concat", "sum"))), GATES[cell]
    matrices = [desc((*outer, size, gates, hidden), weights) for size in (inputs, hidden)]
    others = {
        "bias": desc((*outer, gates + (cell == "lbr_gru"), hidden)),
        "state": desc((*outer, 1 + (cell == "lstm"), batch, hidden)),
    }
    problem = RNN(desc((steps, batch, inputs), spec), *matrices, cell=cell, direction=direction, **others | options)
    values = [random_values(each, np.random.default_rng(each.size)) for each in matrices]
    if matrices[0].dtype.is_float:
        values = [(each / np.sqrt(len(each[0, 0]))).astype(each.dtype) for each in values]
    return problem, dict(zip(("weights_layer", "weights_iter"), values, strict=True))


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize(
    "sizes", [pytest.param((2, 2, 3, 18), marks=pytest.mark.kernels), (9, 100, 410, 70), (3, 7, 5, 400)]
)
def test_each_cell(cell, sizes):
    problem, weights = recurrent(cell, *sizes)
    check(problem, directions=["forward_inference", "backward"], **weights)


@given(st.sampled_from(list(GATES)), st.sampled_from(["forward", "reverse", "concat", "sum"]), st.data())
def test_random_problems(cell, direction, data):
    draw = data.draw
    layers, hidden = draw(st.integers(1, 3)), draw(st.integers(1, 40))
    sizes = (
        draw(st.integers(0, 5)),
        draw(st.integers(0, 8)),
        hidden if layers > 1 else draw(st.integers(1, 40)),
        hidden,
    )
    spec, weights = (
        draw(st.sampled_from(["f32:tnc", "f32:ntc", "bf16:any", "f16"])),
        draw(st.sampled_from(["f32:any", "f32:ldgoi", "bf16:ldigo"])),
    )
    options = dict.fromkeys(draw(st.sets(st.sampled_from(["bias", "state"]))))
    options["activation"] = draw(st.sampled_from(["tanh", "relu", "logistic"] if cell == "vanilla" else ["tanh"]))
    problem, values = recurrent(cell, *sizes, layers, direction, spec, weights, **options)
    check(problem, floor=0.01, **values)


@pytest.mark.kernels
@pytest.mark.parametrize(("spec", "weights", "direction"), [("u8", "s8:any", "forward"), ("f32", "f32", "sum")])
def test_int8_lstm(spec, weights, direction):
    quant = {"src": Quant(60, 128), "weights": Quant(np.linspace(200, 300, 4 * 9).reshape(4, 9))}
    quant |= {"dst": Quant(50, 120)} if direction == "sum" else {}
    problem, values = recurrent("lstm", 3, 2, 9, 9, 2, direction, spec, weights, quant=quant)
    check(problem, directions=["forward_inference"], rounded=True, **values)


def test_int8_lstm_follows_the_float_one():
    problem, weights = recurrent("lstm", 12, 4, 32, 32)
    x = np.random.default_rng(0).uniform(-1, 1, problem.src.shape).astype(np.float32)
    quant = {"src": Quant(127, 128), "weights": Quant(127 / max(np.abs(each).max() for each in weights.values()))}
    exact, rounded = ops.rnn(x, **weights)[0], ops.rnn(x, **weights, quant=quant)[0]
    assert 0 < np.abs(exact - rounded).max() < 0.02


def test_packed_weights_can_be_saved_passed_and_unpacked(tmp_path):
    problem, weights = recurrent("lbr_gru", 3, 2, 5, 7, direction="concat")
    descs, x = adapter.primitive(problem).descs, random_values(problem.src, np.random.default_rng(0))
    adapter.save(
        tmp_path / "rnn.safetensors", {name: adapter.reorder(each, descs[name]) for name, each in weights.items()}
    )
    packed = adapter.load(tmp_path / "rnn.safetensors")
    assert packed["weights_iter"].format == "rnn_packed"
    np.testing.assert_array_equal(packed["weights_iter"].numpy(), weights["weights_iter"])
    options = {"cell": "lbr_gru", "direction": "concat"}
    batch_first = ops.rnn(x.transpose(1, 0, 2).copy(), **packed, **options, layout="ntc")[0]
    assert_close(batch_first.transpose(1, 0, 2), ops.rnn(x, **weights, **options)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": np.zeros((1, 1, 1, 2, 7), np.float32)}, r"state has shape \(1, 1, 1, 2, 7\).*\(1, 1, 2, 2, 7\)"),
        ({"bias": np.zeros((1, 1, 3, 7), np.float32)}, r"bias has shape \(1, 1, 3, 7\)"),
        ({"direction": "concat"}, r"weights_layer has shape \(1, 1, 5, 4, 7\).*\(1, 2, 5, 4, 7\)"),
        ({"cell": "gru"}, r"\(1, 1, 5, 3, 7\)"),
        ({"cell": "elman"}, "elman"),
        ({"activation": "relu"}, "only a vanilla cell"),
        ({"quant": {"weights": Quant([1, 2, 3])}}, "3 values"),
    ],
)
def test_bad_input_names_the_cause(options, message):
    problem, weights = recurrent("lstm", 3, 2, 5, 7)
    with pytest.raises(adapter.InvalidArgument, match=message):
        ops.rnn(np.zeros(problem.src.shape, np.float32), **weights, **options)
