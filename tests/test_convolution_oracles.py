"""The convolution family against PyTorch and Paddle, gradients included, on the kernels and on the reference."""

import sys

import numpy as np
import paddle
import pytest
import torch
from test_against_frameworks import FUNCTIONAL, both_frameworks, leaf, operator, reference_and_kernels
from test_resources import output_of

import adapter
from adapter import Quant, ops, post

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=tuple(shape)).astype(np.float32) for shape in shapes]


def close(actual, expected, tolerance=2e-5):
    """Within a fraction of the largest expected value."""
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)


def result_and_gradients(framework, function, arrays):
    leaves = [leaf(framework, each) for each in arrays]
    y = function(*leaves)
    (y * leaf(framework, *normal(y.shape, seed=99)).detach()).sum().backward()
    return [y.detach().numpy(), *(each.grad.numpy() for each in leaves)]


def agree(framework, impl, ours, theirs, arrays, tolerance=2e-5):
    with adapter.config(impl=impl):
        actual = result_and_gradients(framework, ours, arrays)
    for each, expected in zip(actual, result_and_gradients(framework, theirs, arrays), strict=True):
        close(each, expected, tolerance)


def forward_agrees(framework, impl, ours, theirs, arrays):
    tensors = [leaf(framework, each).detach() for each in arrays]
    expected = theirs(*tensors).numpy()
    with adapter.config(impl=impl):
        close(ours(*tensors).numpy(), expected)


def agrees_with_finite_differences(impl, function, arrays, step=1e-2):
    """Each input's gradient, along three random directions."""
    with adapter.config(impl=impl):
        y, *gradients = result_and_gradients(torch, function, arrays)
        (weights,) = normal(y.shape, seed=99)

        def loss(i, change):
            moved = [torch.tensor(each + change if j == i else each) for j, each in enumerate(arrays)]
            return np.sum(function(*moved).numpy() * weights, dtype=float)

        for i, gradient in enumerate(gradients):
            for direction in normal(*[gradient.shape] * 3, seed=50 + i):
                slope = (loss(i, step * direction) - loss(i, -step * direction)) / (2 * step)
                assert abs(slope - np.sum(gradient * direction)) < 5e-3 * np.linalg.norm(gradient)


def draw(seed, transposed=False):
    """Shapes and options. Every twelve seeds have each rank with one group, several, depthwise and a multiplier."""
    rng, rank = np.random.default_rng(seed), 1 + seed % 3

    def some(low, high, count=rank):
        return rng.integers(low, high + 1, count).tolist()

    groups, inputs, outputs = [(1, *some(1, 35, 2)), (3, *some(2, 9, 2)), (19, 1, 1), (5, 1, 3)][seed % 4]
    options = {"stride": some(1, 3), "dilation": some(1, 2), "padding": some(0, 2), "groups": groups}
    weights = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    shapes = (*some(1, 3, 1), groups * inputs, *some(5, 24 // rank)), (*weights, *some(1, 3)), (groups * outputs,)
    return normal(*shapes, seed=seed), options


def channels_last(function):
    def wrapped(x, *rest, **options):
        layout = {3: "NWC", 4: "NHWC", 5: "NDHWC"}[x.ndim]
        return function(x.moveaxis(1, -1).contiguous(), *rest, layout=layout, **options).moveaxis(-1, 1)

    return wrapped


@both_frameworks
@reference_and_kernels
@pytest.mark.parametrize("seed", range(24))
def test_conv(seed, framework, impl):
    arrays, options = draw(seed)
    ours, theirs = ops.conv if seed < 12 else channels_last(ops.conv), operator(framework, "conv", arrays[0].shape)
    agree(framework, impl, lambda *xs: ours(*xs, **options), lambda *xs: theirs(*xs, **options), arrays)


@both_frameworks
@reference_and_kernels
@pytest.mark.parametrize("seed", range(16))
def test_conv_transpose(seed, framework, impl):
    arrays, options = draw(seed, transposed=True)
    options["output_padding"] = [seed % stride for stride in options["stride"]]
    rank = arrays[0].ndim - 2
    ours = ops.conv_transpose if seed < 12 else channels_last(ops.conv_transpose)
    theirs = getattr(
        FUNCTIONAL[framework], f"conv{rank}d_transpose" if framework is paddle else f"conv_transpose{rank}d"
    )
    agree(framework, impl, lambda *xs: ours(*xs, **options), lambda *xs: theirs(*xs, **options), arrays)


@reference_and_kernels
@pytest.mark.parametrize(
    ("framework", "ours", "theirs", "options"),
    [
        (paddle, "same", "SAME", {"stride": (2, 3)}),
        (paddle, ((0, 3), (2, 1)), [0, 3, 2, 1], {"stride": 2, "dilation": 2}),
        (paddle, "valid", "VALID", {}),
        (torch, "same", "same", {"dilation": (2, 3)}),
    ],
)
def test_uneven_padding(framework, ours, theirs, options, impl):
    def through(function, padding):
        return lambda *xs: function(*xs, padding=padding, **options)

    arrays = normal((2, 5, 8, 10), (7, 5, 3, 4))
    agree(framework, impl, through(ops.conv, ours), through(FUNCTIONAL[framework].conv2d, theirs), arrays)


@reference_and_kernels
def test_winograd(impl):
    def ours(*xs):
        return ops.conv(*xs, padding=1, algorithm="winograd")

    arrays = normal((2, 19, 13, 10), (21, 19, 3, 3), (21,))
    agree(torch, impl, ours, lambda *xs: torch.conv2d(*xs, padding=1), arrays, 1e-4)


@reference_and_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_half_precision_is_rounded_once(seed, dtype, impl):
    arrays, options = draw(seed)

    def ours(*xs):
        y = ops.conv(*(x.to(dtype) for x in xs), **options)
        assert y.dtype == dtype
        return y.float()

    def theirs(*xs):
        return operator(torch, "conv", xs[0].shape)(*(x.to(dtype).float() for x in xs), **options).to(dtype).float()

    agree(torch, impl, ours, theirs, arrays, torch.finfo(dtype).eps)


@both_frameworks
@reference_and_kernels
@pytest.mark.parametrize(("shape", "outputs"), [((1, 70), 33), ((37, 5), 1), ((3, 7, 4), 18), ((4, 17, 3, 2), 50)])
def test_linear(shape, outputs, framework, impl):
    arrays = normal(shape, (outputs, *shape[1:]), (outputs,))
    agree(framework, impl, ops.linear, lambda x, w, b: x.flatten(1) @ w.flatten(1).T + b, arrays)


@both_frameworks
@reference_and_kernels
def test_linear_on_a_channels_last_image(framework, impl):
    def ours(x, w):
        return ops.linear(x.moveaxis(1, -1).contiguous(), w, layout="NHWC")

    agree(framework, impl, ours, lambda x, w: x.flatten(1) @ w.flatten(1).T, normal((2, 5, 3, 4), (7, 5, 3, 4)))


RELU = post.Eltwise("relu")
FUSIONS = {  # of the residual r and a vector v
    "unknown": (lambda r, v: [], lambda F, y, r, v: y),
    "relu": (lambda r, v: [RELU], lambda F, y, r, v: F.relu(y)),
    "sum": (lambda r, v: [post.Sum(r)], lambda F, y, r, v: y + r),
    "sum relu": (lambda r, v: [post.Sum(r), RELU], lambda F, y, r, v: F.relu(y + r)),
    "relu sum": (lambda r, v: [RELU, post.Sum(r, -0.5)], lambda F, y, r, v: F.relu(y) - 0.5 * r),
    "by channel": (
        lambda r, v: [post.PRelu(v), post.Eltwise("gelu"), post.ScaleShift(v, -v)],
        lambda F, y, r, v: (F.gelu(F.prelu(y, v)) - 1) * v.reshape([-1, 1, 1]),
    ),
}


@both_frameworks
@reference_and_kernels
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", FUSIONS)
def test_post_ops(name, in_place, framework, impl):
    (post_ops, after), F = FUSIONS[name], FUNCTIONAL[framework]

    def ours(x, w, b, r, v):
        y = ops.conv(x, w, b, padding=1, post_ops=post_ops(r, v), out=r if in_place else None)
        return r if in_place else y

    arrays = normal((2, 5, 7, 9), (19, 5, 3, 3), (19,), (2, 19, 7, 9), (19,))
    forward_agrees(framework, impl, ours, lambda x, w, b, r, v: after(F, F.conv2d(x, w, b, padding=1), r, v), arrays)


@both_frameworks
@reference_and_kernels
@pytest.mark.parametrize("stride", [1, 2])
def test_the_depthwise_post_op(stride, framework, impl):
    F = FUNCTIONAL[framework]

    def ours(x, w, b, w2, b2):
        return ops.conv(x, w, b, post_ops=[RELU, post.DepthwiseConv(w2, b2, stride), RELU])

    def theirs(x, w, b, w2, b2):
        return F.relu(F.conv2d(F.relu(F.conv2d(x, w, b)), w2, b2, stride, 1, groups=21))

    forward_agrees(framework, impl, ours, theirs, normal((2, 6, 11, 14), (21, 6, 1, 1), (21,), (21, 1, 3, 3), (21,)))


@reference_and_kernels
@pytest.mark.parametrize("types", ["Bb", "bb", "BB", "bB"])
@pytest.mark.parametrize("seed", range(4))
def test_int8_against_an_exact_convolution(seed, types, impl):
    (*arrays, bias), options = draw(seed)
    rng = np.random.default_rng(seed)
    x, w = (rng.integers(0, 256, each.shape).astype(dtype) for each, dtype in zip(arrays, types, strict=True))
    scales = rng.uniform(0.01, 0.02, bias.shape).astype(np.float32)
    quant = {"src": Quant(0.25, 100), "weights": Quant(scales, 7)}

    def exact(x, w):
        return operator(torch, "conv", x.shape)(torch.tensor(x), torch.tensor(w), **options).numpy()

    with adapter.config(impl=impl):
        tensors = torch.tensor(x), torch.tensor(w)
        sums = ops.conv(*tensors, **options)
        real = ops.conv(*tensors, bias, quant=quant, **options)
        requantised = ops.conv(*tensors, bias, quant=quant | {"dst": Quant(2.0, 120)}, dtype="u8", **options)
    assert (sums.dtype, real.dtype, requantised.dtype) == (torch.int32, torch.float32, torch.uint8)
    np.testing.assert_array_equal(sums, exact(x.astype(float), w.astype(float)))
    expected = np.moveaxis(np.moveaxis(exact(x - 100.0, w - 7.0), 1, -1) * 0.25 * scales + bias, -1, 1)
    close(real.numpy(), expected, 1e-6)
    assert np.abs(requantised.numpy() - np.clip(expected / 2 + 120, 0, 255)).max() <= 0.5001


@reference_and_kernels
@pytest.mark.parametrize("pad_value", [-1, 0, 1])
@pytest.mark.parametrize(("channels", "stride", "dilation"), [(3, 1, 1), (33, 2, 1), (130, (1, 2), 2)])
def test_binary_conv_is_a_convolution_of_signs(channels, stride, dilation, pad_value, impl):
    def ours(x, w, thresholds):
        options = {"stride": stride, "padding": (2, 1), "dilation": dilation, "pad_value": pad_value}
        return ops.binary_conv(ops.binarize(x, thresholds), w, **options).to("torch")

    def theirs(x, w, thresholds):
        padded = FUNCTIONAL[torch].pad((x - thresholds[:, None, None]).sign(), (1, 1, 2, 2), value=pad_value)
        return torch.conv2d(padded, w.sign(), stride=stride, dilation=dilation)

    forward_agrees(torch, impl, ours, theirs, normal((2, channels, 7, 9), (19, channels, 3, 3), (channels,)))


@reference_and_kernels
@pytest.mark.parametrize("function", [ops.conv, ops.conv_transpose])
@pytest.mark.parametrize("padding", ["same", ((0, 2), (1, 0))])
def test_finite_differences(padding, function, impl):
    def ours(*xs):
        return function(*xs, stride=(2, 3), padding=padding, dilation=(2, 1), groups=2)

    agrees_with_finite_differences(impl, ours, normal((2, 6, 7, 8), (6, 3, 3, 2), (6,)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_temporary_is_the_size_of_the_input():
    code = """
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
x, out = np.ones((2, 1, 16, 1000, 1000), "f")
w = np.ones((16, 16, 3, 3), "f")
ops.conv(x[..., :8, :8], w)
before = peak()
with adapter.config(threads=2):
    for algorithm in ("direct", "winograd"):
        ops.conv(x, w, padding=1, algorithm=algorithm, out=out)
print((peak() - before) / x.nbytes, out[0, -1, -2, -2])
"""
    growth, value = map(float, output_of(code).split())
    assert growth < 0.2
    assert value == pytest.approx(144, rel=1e-4)
