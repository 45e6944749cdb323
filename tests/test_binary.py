import numpy as np
import pytest
from harness import cases, check, desc, every_backend, using
from hypothesis import assume, given
from hypothesis import strategies as st

import adapter
from adapter import BinaryConvolution, ops, post

FORWARD = ["forward_inference"]


@pytest.mark.parametrize(
    ("shape", "tag", "pad_value"),
    cases(
        [(1, 37, 3, 4), (2, 1100, 19, 20)],
        ["OhIw8o32i", "OhIw16o32i"],
        [-1, 0, 1],
        emulated=lambda shape, tag, pad_value: shape[0] == 1 and pad_value == ("8" in tag),
    ),
)
def test_each_weight_format(shape, tag, pad_value):
    weights = desc((70, shape[1], 3, 2), f"bin:{tag}")
    check(BinaryConvolution(desc(shape, "bin:nhwc"), weights, padding=1, pad_value=pad_value), directions=FORWARD)


@given(st.integers(1, 3), st.data())
def test_random_problems(rank, data):
    def per_axis(low, high):
        return tuple(data.draw(st.integers(low, high)) for _ in range(rank))

    batch, inputs, outputs = (data.draw(st.integers(*bounds)) for bounds in ((0, 2), (1, 140), (1, 80)))
    src = desc((batch, inputs, *per_axis(1, 8)), data.draw(st.sampled_from(["bin:any", "bin"])))
    chain = data.draw(st.sampled_from([[], [post.Binarize()], [post.ScaleShift(), post.Sum(), post.PRelu()]]))
    options = {"stride": per_axis(1, 3), "padding": per_axis(0, 2), "dilation": per_axis(1, 2), "post_ops": chain}
    try:
        problem = BinaryConvolution(
            src, desc((outputs, inputs, *per_axis(1, 3)), "bin:any"), pad_value=data.draw(st.integers(-1, 1)), **options
        )
    except adapter.InvalidArgument:
        assume(False)
    check(problem, directions=FORWARD)


@every_backend
def test_layers_chain_in_bits(backend):
    rng = np.random.default_rng(0)
    x, first, second = (
        np.float32(rng.choice([-1, 1], shape)) for shape in ((1, 20, 6, 6), (35, 20, 3, 3), (4, 35, 1, 1))
    )
    expected = ops.conv(
        np.where(ops.conv(x, first, padding=1, algorithm="direct") > 2, 1, -1).astype(np.float32), second
    )
    with using(backend):
        bits = ops.binary_conv(ops.binarize(x, 0), first, padding=1, post_ops=[post.Binarize(2)])
        assert (bits.dtype, bits.data.shape) == ("bin", (1, 6, 6, 5))
        np.testing.assert_array_equal(ops.binary_conv(bits, second).numpy(), expected)
        np.testing.assert_array_equal(
            ops.binary_conv(bits.numpy("NHWC"), second, layout="NHWC"), expected.transpose(0, 2, 3, 1)
        )


@every_backend
def test_set_bits_in_the_padding_do_not_count(backend):
    src, weights = desc((1, 3, 1, 1), "bin:nhwc"), desc((1, 3, 1, 1), "bin:OhIw16o32i")
    x, w = (
        adapter.from_buffer(bytes([fill]) * each.nbytes, each)
        for fill, each in ((0b10101111, src), (0b01011111, weights))
    )
    with using(backend):
        assert ops.binary_conv(x, w, padding=(0, 1), pad_value=1).numpy().ravel().tolist() == [3, 3, 3]


def test_a_float_convolution_can_end_in_bits():
    x, w = np.float32([[[1, 2, 3]]]), np.float32([[[1]], [[-1]]])
    assert ops.conv(x, w, post_ops=[post.Binarize([1.5, -2.5])]).data.ravel().tolist() == [0b10, 0b11, 0b01]


@every_backend
def test_any_weights_stay_bits(backend):
    with using(backend):
        step = adapter.primitive(BinaryConvolution(desc((1, 4, 3), "bin:any"), desc((2, 4, 1), "bin:any")))
    assert step.descs["weights"].dtype == "bin"
