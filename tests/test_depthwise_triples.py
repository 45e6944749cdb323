"""3x3 depthwise bytes on AVX2, whose taps are split so that products of bytes cannot saturate."""

from itertools import product

import numpy as np
import pytest
from harness import ISAS, check, run
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import convolution

import adapter
from adapter import Quant, post

pytestmark = pytest.mark.skipif("avx2" not in ISAS, reason="it needs AVX2")
FORWARD = "forward_inference"


def depthwise(shape, spec, stride=1, padding=1, **options):
    options = {"weights": "s8:any", "bias": "s32", "dtype": "u8", "stride": stride, "padding": padding} | options
    return convolution(shape, shape[1], 3, spec, groups=shape[1], **options)


def compare(problem, seed=0):
    """Scales are powers of two, so the results are exact."""
    bias = np.random.default_rng(seed).integers(-9999, 9999, problem.src.shape[1])
    known = check(problem, directions=[FORWARD], seed=seed, bias=bias)
    np.testing.assert_array_equal(run(problem, FORWARD, "triples:avx2", known, seed % 2 == 0)["dst"], known["dst"])


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("layout", "dtype", "stride", "padding"), list(product(["nChw8c", "nhwc"], ["u8", "s8"], [1, 2], [0, 1]))
)
def test_every_edge(layout, dtype, stride, padding):
    quant = {"src": Quant(1, 201 if dtype == "u8" else -100), "weights": Quant(1), "dst": Quant(512, 128)}
    channels, fewest = (19, 4) if layout == "nChw8c" else (40, 2)
    for seed, (rows, columns) in enumerate([(1, fewest), (2, fewest), (21, fewest + 1), (3, 11), (41, 8), (5, 9)]):
        size = [(n - 1) * stride + 3 - 2 * padding + seed % 2 * (stride - 1) for n in (rows, columns)]
        compare(depthwise((2, channels, *size), f"{dtype}:{layout}", stride, padding, quant=quant), seed)


@given(st.data(), st.integers(0, 999))
def test_any_layer(data, seed):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    layout, weights, dtype = pick("nChw8c", "nhwc", "any"), pick("s8", "u8"), pick("u8", "s8")
    channels = 8 * data.draw(st.integers(4, 30)) if layout == "nhwc" else data.draw(st.integers(2, 70))
    shape = (pick(0, 1, 1, 3, 9), channels, data.draw(st.integers(3, 45)), data.draw(st.integers(9, 33)))
    scales = 2.0 ** np.random.default_rng(seed).integers(-2, 2, channels)
    quant = {
        "src": Quant(1, pick(0, 3, 127)),
        "weights": Quant(scales, 128 * (weights == "u8")),
        "dst": Quant(pick(64, 1024), pick(0, 100)),
    }
    padding = [(pick(0, 1), pick(0, 1)) for _ in range(2)]
    options = {"quant": quant, "weights": weights, "dtype": dtype, "post_ops": pick([], [post.Eltwise("relu")])}
    with adapter.config(threads=pick(1, 2, 7)):
        compare(depthwise(shape, f"{pick('u8', 's8')}:{layout}", pick(1, 2), padding, **options), seed)


@pytest.mark.parametrize("first", [-128, -127, -1, 0, 1, 127])
def test_no_row_of_taps_saturates(first):
    """Every second and third tap, on the most telling pixels. The bias takes away all but 77 of one sum."""
    second, third = np.indices((256, 256)).reshape(2, -1) - 128
    weights = np.zeros((second.size, 1, 3, 3), np.int8)
    weights[:, 0, 1] = np.stack([np.full_like(second, first), second, third], 1)
    problem = depthwise((1, second.size, 3, 4), "u8:nhwc", padding=0, quant={"src": Quant(2), "dst": Quant(2)})
    primitive = adapter.primitive(problem, engine="cpu", impl="triples:avx2")
    weights = adapter.reorder(weights, primitive.descs["weights"])
    for pixels in ([255, 255, 255], [255, 255, 0], [0, 255, 255], [0, 1, 0]):
        x = np.broadcast_to(np.uint8([*pixels, 0]), problem.src.shape)
        bias = np.int32(77 - first * pixels[0] - second * pixels[1] - third * pixels[2])
        assert (primitive(src=x, weights=weights, bias=bias)["dst"].numpy()[0, :, 0, 0] == 77).all()
