"""The paired algorithm: as accurate as the direct one for each pixel and each output, or else it is not used."""

import numpy as np
import pytest
from harness import ISAS, assert_close, planned, random_values, run
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import convolution, valid

import adapter
from adapter import post
from adapter.engines.cpu.library import has

pytestmark = pytest.mark.skipif("avx512" not in ISAS, reason="it needs AVX-512")

PAIRED, FORWARD = "paired:avx512", "forward_inference"
LAYER = convolution((1, 200, 30), 100, 1, bias=None)


def compare(problem, direction=FORWARD, seed=0):
    rng = np.random.default_rng(seed)
    known = {
        name: random_values(each, rng) for name, each in problem.arguments(adapter.Direction(direction))[0].items()
    }
    (actual,), (expected,) = (run(problem, direction, impl, known, seed % 2 == 0).values() for impl in (PAIRED, "ref"))
    assert_close(actual, expected, label=str(problem))


def sample():
    """LAYER's (inputs, positions) and (outputs, inputs)."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(200, 30)).astype("f").clip(0), rng.normal(0, 0.05, (100, 200)).astype("f")


def multiplied(x, w, impl=PAIRED):
    return run(LAYER, FORWARD, impl, {"src": x, "weights": w})["dst"][0]


def assert_accurate(x, w, axis):
    """Beside the largest result of each position, for an axis of 0, or of each output."""
    exact = w.astype(float) @ x
    assert (np.abs(multiplied(x, w) - exact) <= 1e-4 * np.abs(exact).max(axis, keepdims=True)).all()


@pytest.mark.kernels
@pytest.mark.parametrize(
    "problem",
    [
        convolution((1, 100, 5), 70, 1),
        convolution((1, 7, 3), 113, 1, "f32:ncw", bias=None),
        convolution((2, 50, 4, 5), 90, 3, stride=2, padding=1, post_ops=[post.Sum(), post.Eltwise("relu")]),
        convolution((1, 16, 3, 4), 100, 2, "f32:nChw8c", padding=1, post_ops=[post.Eltwise("tanh")]),
    ],
)
def test_every_block(problem):
    compare(problem)


@given(st.data(), st.integers(0, 999))
def test_any_layer(data, seed):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    plane, kernel = pick((1,), (300,), (3, 3), (7, 7), (19, 23), (3, 4, 5)), pick(1, 1, 2, 3)
    shape = (pick(1, 1, 3), pick(16, 17, 64, 97, 98, 200), *plane)
    spec, options = pick("f32:any", "f32"), {"stride": pick(1, 2), "padding": pick(0, 1, 3), "dilation": pick(1, 1, 4)}
    options["post_ops"] = pick([], [post.Sum(scale=2), post.Eltwise("relu")], [post.Eltwise("abs"), post.Sum()])
    compare(valid(convolution, shape, pick(64, 65, 81, 96, 111, 200), kernel, spec, **options), seed=seed)
    compare(convolution((shape[0], pick(64, 90, 150), *plane), shape[1], 1, spec), "backward_data", seed)


@pytest.mark.kernels
def test_ordinary_data_goes_in_pairs_and_loses_little():
    x, w = sample()
    paired, direct = multiplied(x, w), multiplied(x, w, "direct:avx512")
    assert (paired != direct).mean() > 0.5
    assert np.abs(paired - direct).max() < 1e-6 * np.abs(direct).max()


@pytest.mark.parametrize("spread", [1e1, 1e3, 1e15])
def test_positions_and_outputs_of_any_size_keep_their_accuracy(spread):
    x, w = sample()
    assert_accurate(x * np.geomspace(1 / spread, spread, 30, dtype="f"), w, 0)
    assert_accurate(x, w * np.geomspace(1 / spread, spread, 100, dtype="f")[:, None], 1)


@pytest.mark.parametrize("size", [1e-30, 1e-12, 1e12, 1e30])
def test_tensors_of_any_size_keep_their_accuracy(size):
    x, w = sample()
    for scaled in [(x * size, w), (x, w * size), (x * size, w / size)]:
        assert_accurate(*scaled, 0)


@pytest.mark.parametrize("channels", [slice(0, 1), slice(0, None, 2), slice(0, 100), slice(150, None)])
@pytest.mark.parametrize("size", [1e2, 1e5])
def test_large_inputs_with_small_weights_keep_their_accuracy(channels, size):
    x, w = sample()
    x[channels] *= size
    w[:, channels] /= size
    assert_accurate(x, w, 0)


def test_one_output_of_the_large_inputs_does_not_vouch_for_the_others():
    x, w = sample()
    x[::2] *= 1e5
    w[1::8, ::2], w[1::8, 1::2] = w[1::8, ::2] / 1e5, 0
    w[np.arange(100) % 8 != 1, ::2] = 0
    assert_accurate(x, w, 0)


@pytest.mark.parametrize("words", [96, 1000, 4608, 16384])
def test_equal_terms_that_all_round_alike_stay_within_the_bound(words):
    x = np.float32(np.ones((words, 1)) * np.linspace(1, 3, 40))
    for excess in (0.0075, 0.012, 0.02):
        w = np.float32((np.resize([1, 1, 0, -1, -1, 0], words) + excess) * np.linspace(1, 2, 64)[:, None])
        result = run(convolution((1, words, 40), 64, 1, bias=None), FORWARD, PAIRED, {"src": x, "weights": w})["dst"][0]
        exact = w.astype(float) @ x
        assert (np.abs(result - exact) <= 1e-4 * np.abs(exact).max(0)).all()


def test_an_output_whose_weights_start_small_keeps_its_accuracy():
    x, w = sample()
    w[3, :100], w[70] = 1e-9, 1e-9 * (np.arange(200) >= 100)
    assert_accurate(x, w, 1)


@pytest.mark.kernels
def test_zeros_give_zeros():
    x, w = sample()
    x[:, 4], w[9] = 0, 0
    result = multiplied(x, w)
    assert not result[:, 4].any()
    assert not result[9].any()
    assert_accurate(x, w, 0)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("channel", [0, 1, 2, 199])
def test_what_is_not_finite_spreads_as_in_the_direct_algorithm(special, channel):
    for which, place in [(0, (channel, 7)), (1, (70, channel))]:
        tensors = sample()
        tensors[which][place] = special
        assert_close(multiplied(*tensors), multiplied(*tensors, "direct:avx512"))


def test_a_residual_in_place_is_added_once_to_a_row_that_is_done_again():
    x, w = sample()
    x[0, ::3], w[:, 0], w[64:, 1:] = 60, 0, w[64:, 1:] * 1e-3  # whose sums are then small beside their terms
    x[1:, ::3] *= 1e-3
    step = planned(convolution((1, 200, 30), 100, 1, bias=None, post_ops=[post.Sum()]), FORWARD, PAIRED)
    out = adapter.reorder(np.ones((1, 100, 30), "f"), step.descs["dst"])
    step(src=x[None], weights=w[..., None], residual=out, dst=out)
    assert_close(out.numpy()[0], w.astype(float) @ x + 1)


def test_the_number_of_threads_changes_no_bit():
    problem, rng = convolution((2, 60, 21, 21), 150, 3, stride=2, padding=1, bias=None), np.random.default_rng(0)
    known = {
        "src": rng.normal(size=(2, 60, 21, 21)) * np.geomspace(1e-4, 1, 21),
        "weights": rng.normal(size=(150, 540)),
    }
    results = set()
    for threads in (1, 2, 7, 40):
        with adapter.config(threads=threads):
            results.add(run(problem, FORWARD, PAIRED, known)["dst"].tobytes())
    assert len(results) == 1


def test_only_auto_takes_it_and_only_where_it_is_faster():
    def chosen(*arguments, **options):
        return adapter.primitive(convolution(*arguments, **options), engine="cpu").impl

    assert chosen((1, 512, 14, 14), 512, 1) == (PAIRED if has("adders") else "direct:avx512")
    assert chosen((1, 512, 14, 14), 512, 1, algorithm="direct") == chosen((1, 512, 3, 3), 512, 1) == "direct:avx512"


def test_long_sums_of_one_sign_lose_little():
    rng = np.random.default_rng(0)
    x, w = np.float32(rng.normal(size=(8192, 20)).clip(0) + 1), np.float32(rng.normal(size=(64, 8192)))
    result = run(convolution((1, 8192, 20), 64, 1, bias=None), FORWARD, PAIRED, {"src": x, "weights": w})["dst"][0]
    exact = w.astype(float) @ x
    assert np.abs(result - exact).max() < 1e-6 * np.abs(exact).max()
