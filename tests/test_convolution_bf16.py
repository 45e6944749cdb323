"""bf16 that is read where it lies, or multiplied in pairs. Small integers make every sum exact, so no tap can hide."""

import ml_dtypes
import numpy as np
import pytest
from harness import cases, desc, implementations, run, using
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import ONE_EACH, convolution, valid, windows

import adapter
from adapter import Convolution, Deconvolution, InnerProduct, ops, post
from adapter.engines.cpu.library import has, supported_isas

needs_pairs = pytest.mark.skipif(not has("bf16_pairs"), reason="this processor does not multiply pairs of bf16")


def assert_exact(problem):
    rng = np.random.default_rng(0)
    for direction in (each for each in ONE_EACH if each in problem.directions):
        inputs, _ = problem.arguments(adapter.Direction(direction))
        values = {name: rng.integers(-8, 9, each.shape) for name, each in inputs.items()}
        expected = run(problem, direction, "ref", values)
        for impl in implementations(problem, direction):
            if impl.startswith(("winograd", "decomposed", "compact")) or impl.endswith("cuda"):
                continue
            for name, actual in run(problem, direction, impl, values).items():
                label = f"{name} of {direction} on {impl}: {problem}"
                np.testing.assert_array_equal(actual.astype("f4").ravel(), expected[name].astype("f4").ravel(), label)


@pytest.mark.parametrize(
    ("layer", "spec"),
    cases(
        [
            ((1, 6, 3, 5), 18, 1, {}),
            ((2, 64, 9, 7), 130, 1, {}),
            ((1, 48, 7, 7), 33, 3, {"padding": 1}),
            ((3, 18, 9, 11), 48, 3, {"stride": 2, "padding": 1}),
            ((1, 24, 30, 31), 20, 3, {"dilation": 3, "padding": 2, "groups": 2}),
            ((1, 1100, 5, 3), 64, 1, {}),
            ((1, 3, 17, 15), 16, 5, {"stride": 2}),
            ((3, 4, 3, 5, 3), 96, 2, {}),
            ((1, 48, 4, 5), 48, 3, {"groups": 48, "padding": 1}),
            ((2, 101, 19, 9), 101, 5, {"groups": 101, "stride": 2, "padding": 2}),
        ],
        ["bf16:any", "bf16:nchw", "bf16:nChw16c", "bf16:nChw3c"],
        emulated=lambda layer, spec: layer[0][1] == 6 or (layer[0] == (1, 48, 4, 5) and spec == "bf16:any"),
    ),
)
def test_layers(layer, spec):
    shape, outputs, kernel, options = layer
    assert_exact(convolution(shape, outputs, kernel, spec.replace("hw", "dhw"[5 - len(shape) :]), **options))


@given(st.sampled_from([Convolution, Deconvolution]), st.data())
def test_random_layers(kind, data):
    src, weights, bias, options = data.draw(windows(["bf16"], transposed=kind is Deconvolution))
    assert_exact(valid(kind, src, weights, bias, **options))


@pytest.mark.parametrize("rows", [6, 7, 50])
def test_inner_products(rows):
    assert_exact(InnerProduct(desc((rows, 70), "bf16"), desc((90, 70), "bf16:any"), desc((90,))))


@pytest.mark.parametrize(
    ("layer", "dtype"),
    cases(
        [
            (16, 16, 1, 1),
            (16, 34, 1, 1),
            (16, 80, 1, 1),
            (16, 112, 3, 1),
            (16, 7, 1, 1),
            *((32, 32, k, 32) for k in (3, 5, 7)),
        ],
        ["bf16", "f32"],
        emulated=lambda layer, dtype: layer[2:] == (3, 32) and dtype == "bf16",
    ),
)
def test_a_residual_and_a_clamp(layer, dtype):
    inputs, outputs, kernel, groups = layer
    chain = [post.Sum(scale=2.0), post.Eltwise("clamp", -90, 120)]
    options = {"groups": groups, "padding": kernel // 2, "post_ops": chain, "dtype": dtype}
    for stride in (1, 2):
        assert_exact(convolution((1, inputs, 3, 19), outputs, kernel, "bf16:nhwc", stride=stride, **options))


def test_a_source_may_start_within_a_word():
    x = np.arange(1 + 40 * 8).astype(ml_dtypes.bfloat16)[1:].reshape(40, 8)
    np.testing.assert_array_equal(ops.linear(x, np.eye(8, dtype=x.dtype)), x)


def test_a_nan_reaches_only_its_own_weights():
    """Positions share words in the weights' gradient, and an odd row has no partner."""
    problem, gradient = convolution((1, 4, 9, 9), 16, 3, "bf16:nhwc", bias=None), np.ones((1, 16, 7, 7))
    for row in range(9):
        x = np.ones(problem.src.shape)
        x[0, 1, row, 8] = np.nan
        inputs = {"src": x, "diff_dst": gradient}
        expected = np.isnan(run(problem, "backward_weights", "ref", inputs)["diff_weights"])
        for impl in (f"direct:{isa}" for isa in supported_isas()):
            assert (np.isnan(run(problem, "backward_weights", impl, inputs)["diff_weights"]) == expected).all()


@needs_pairs
def test_only_pairs_take_subnormals_as_zero():
    x, w = np.full((8, 2), 2.0**-130, ml_dtypes.bfloat16), np.full((16, 2), 2.0**100, ml_dtypes.bfloat16)
    assert (ops.linear(x, w) == 0).all()
    with using("avx2"):
        assert (ops.linear(x, w) == 2.0**-29).all()
