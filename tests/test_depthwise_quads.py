"""3x3 and 5x5 depthwise bytes in blocks of 16, which VNNI sums a strip of four outputs at a time."""

from itertools import product

import numpy as np
import pytest
from harness import ISAS, run
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import convolution, valid

import adapter
from adapter import Quant, post

pytestmark = pytest.mark.skipif("avx512" not in ISAS, reason="it needs AVX-512")


def compare(shape, kernel, source, seed, **options):
    """Scales are powers of two, so the results are exact, and many are ties."""
    channels, rng = shape[1], np.random.default_rng(seed)
    options = {"weights": "s8:any", "bias": "s32", "dtype": "u8", "groups": channels} | options
    problem = valid(convolution, shape, channels, kernel, f"{source}:nChw16c", **options)
    known = {
        "src": rng.integers(0, 256, shape) - 128 * (source == "s8"),
        "weights": rng.integers(-128, 128, (channels, 1, kernel, kernel)),
        "bias": rng.integers(-9999, 9999, channels),
    }
    actual = run(problem, "forward_inference", "depthwise:avx512", known, seed % 2 == 0)
    np.testing.assert_array_equal(actual["dst"], run(problem, "forward_inference", "ref", known)["dst"])


@pytest.mark.kernels
@pytest.mark.parametrize(("kernel", "stride", "dtype"), list(product([3, 5], [1, 2], ["u8", "s8"])))
def test_every_edge(kernel, stride, dtype):
    quant = {"src": Quant(1, 201 if dtype == "u8" else -100), "dst": Quant(512, 128)}
    for seed, (height, width, padding) in enumerate([(1, 1, kernel // 2), (6, 9, 0), (3, 7, kernel + 1), (5, 14, 1)]):
        compare((1, 19, height, width), kernel, dtype, seed, stride=stride, padding=padding, quant=quant)


@given(st.data(), st.integers(0, 999))
def test_any_layer(data, seed):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    channels = data.draw(st.integers(2, 150))
    shape = (pick(0, 1, 1, 3), channels, *pick((3, 3), (7, 7), (13, 18), (70, 45), (2, 1100)))
    scales = 2.0 ** np.random.default_rng(seed).integers(-2, 2, channels)
    quant = {"src": Quant(1, pick(0, 3, 127)), "weights": Quant(scales), "dst": Quant(pick(64, 1024), pick(0, 100))}
    options = {"quant": quant, "dtype": pick("u8", "s8"), "post_ops": pick([], [post.Eltwise("relu")])}
    options |= {"stride": pick(1, 2), "padding": [(pick(0, 1, 2, 6), pick(0, 1, 2, 6)) for _ in range(2)]}
    with adapter.config(threads=pick(1, 2, 7)):
        compare(shape, pick(3, 5), pick("u8", "s8"), seed, **options)
