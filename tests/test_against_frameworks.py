"""The reference is the kernels' oracle, and Paddle and PyTorch are the reference's. Gradients flow through both."""

import weakref

import numpy as np
import paddle
import pytest
import torch

import adapter
from adapter import LRN, MemoryDesc, ops

FUNCTIONAL = {paddle: paddle.nn.functional, torch: torch.nn.functional}
WINDOWS = [
    ((2, 3, 11), 3, 2, 1, False),
    ((2, 3, 9, 10), (3, 2), (2, 1), (1, 0), False),
    ((1, 4, 8, 10), 3, 2, 0, True),
    ((1, 2, 8, 8), 3, 2, 1, True),
    ((1, 2, 5, 6, 7), 2, 2, 1, False),
]
both_frameworks = pytest.mark.parametrize("framework", [paddle, torch], ids=["paddle", "torch"])
reference_and_kernels = pytest.mark.parametrize("impl", ["ref", "any"])


def leaf(framework, values):
    if framework is paddle:
        return paddle.to_tensor(values, stop_gradient=False)
    return torch.tensor(values, requires_grad=True)


def random(shape):
    return np.random.default_rng(0).normal(size=tuple(shape)).astype(np.float32)


def result_and_gradient(framework, function, shape):
    x = leaf(framework, random(shape))
    y = function(x)
    (y * leaf(framework, random(y.shape)).detach()).sum().backward()
    return y.detach().numpy(), x.grad.numpy()


def agree(framework, shape, ours, theirs, impl="ref"):
    with adapter.config(impl=impl):
        actual = result_and_gradient(framework, ours, shape)
    for each, expected in zip(actual, result_and_gradient(framework, theirs, shape), strict=True):
        np.testing.assert_allclose(each, expected, rtol=1e-4, atol=1e-5)


def operator(framework, name, shape):
    return getattr(FUNCTIONAL[framework], f"{name}{len(shape) - 2}d")


@both_frameworks
@reference_and_kernels
@pytest.mark.parametrize(("shape", "kernel", "stride", "padding", "ceil_mode"), WINDOWS)
def test_max_pool(shape, kernel, stride, padding, ceil_mode, framework, impl):
    def through(function):
        return lambda x: function(x, kernel, stride, padding, ceil_mode=ceil_mode)

    agree(framework, shape, through(ops.max_pool), through(operator(framework, "max_pool", shape)), impl)


@both_frameworks
@pytest.mark.parametrize("included", [False, True])
@pytest.mark.parametrize(("shape", "kernel", "stride", "padding", "ceil_mode"), WINDOWS)
def test_avg_pool(shape, kernel, stride, padding, ceil_mode, included, framework):
    def through(function, **options):
        return lambda x: function(x, kernel, stride, padding, ceil_mode=ceil_mode, **options)

    option = {"exclusive": not included} if framework is paddle else {"count_include_pad": included}
    theirs = through(operator(framework, "avg_pool", shape), **option)
    agree(framework, shape, through(ops.avg_pool, include_padding=included), theirs)


@both_frameworks
@pytest.mark.parametrize("name", ["adaptive_avg_pool", "adaptive_max_pool"])
@pytest.mark.parametrize(("shape", "size"), [((2, 3, 11), 4), ((2, 3, 7, 10), (3, 4)), ((1, 2, 4, 5, 6), 1)])
def test_adaptive_pool(shape, size, name, framework):
    agree(framework, shape, lambda x: getattr(ops, name)(x, size), lambda x: operator(framework, name, shape)(x, size))


def test_dilation():
    theirs = torch.nn.MaxPool2d(3, 2, 1, dilation=(2, 3))
    agree(torch, (2, 3, 11, 12), lambda x: ops.max_pool(x, 3, 2, 1, dilation=(2, 3)), theirs)


@pytest.mark.parametrize(("ours", "theirs"), [("same", "SAME"), (((0, 1), (2, 1)), [0, 1, 2, 1])])
def test_uneven_padding(ours, theirs):
    agree(paddle, (2, 3, 8, 10), lambda x: ops.max_pool(x, 3, 2, ours), paddle.nn.MaxPool2D(3, 2, theirs))


@both_frameworks
@reference_and_kernels
def test_indices(framework, impl):
    indices = []

    def through(function, **options):
        def pool(x):
            values, found = function(x, 3, 2, 1, **options)
            indices.append(found.numpy())
            return values

        return pool

    option = {"return_mask" if framework is paddle else "return_indices": True}
    theirs = through(FUNCTIONAL[framework].max_pool2d, **option)
    agree(framework, (2, 3, 9, 10), through(ops.max_pool, return_indices=True), theirs, impl)
    np.testing.assert_array_equal(*indices)


@both_frameworks
@reference_and_kernels
@pytest.mark.parametrize(("shape", "size", "beta"), [((2, 7, 5), 3, 0.75), ((2, 7, 4, 5), 5, 0.6)])
def test_lrn(shape, size, beta, framework, impl):
    def through(function):
        return lambda x: function(x, size, 2.0, beta, 1.5)

    agree(framework, shape, through(ops.lrn), through(FUNCTIONAL[framework].local_response_norm), impl)


@both_frameworks
def test_an_even_lrn_window_on_the_frameworks_side(framework):
    x = random((2, 7, 3, 3))
    problem = LRN(MemoryDesc(x.shape, "f32"), 4, 2.0, extra_before=True)
    expected = FUNCTIONAL[framework].local_response_norm(leaf(framework, x), 4, 2.0).detach().numpy()
    np.testing.assert_allclose(adapter.primitive(problem, impl="ref")(src=x)["dst"], expected, rtol=1e-5)


def test_lrn_within_a_channel():
    def theirs(x):
        return x / (1 + 2 * torch.nn.functional.avg_pool2d(x * x, 3, 1, 1)) ** 0.75

    agree(torch, (2, 3, 5, 6), lambda x: ops.lrn(x, 3, 2.0, within_channel=True), theirs)


@both_frameworks
def test_gradients_through_a_chain_of_views(framework):
    def ours(x):
        y = ops.max_pool(ops.lrn(x.moveaxis(1, 3)[:, 1:], 3, 2.0, layout="NHWC"), 2, layout="NHWC")
        return y.moveaxis(3, 1)

    def theirs(x):
        return FUNCTIONAL[framework].max_pool2d(FUNCTIONAL[framework].local_response_norm(x[:, :, 1:], 3, 2.0), 2)

    agree(framework, (2, 5, 7, 6), ours, theirs, "any")


@both_frameworks
def test_nothing_is_recorded_without_gradients(framework):
    x, out = leaf(framework, random((1, 2, 4, 4))), np.zeros((1, 2, 2, 2), np.float32)
    with pytest.raises(adapter.InvalidArgument, match="gradient is recorded"):
        ops.max_pool(x, 2, out=out)
    with framework.no_grad():
        assert not ops.max_pool(x, 2).requires_grad


@both_frameworks
def test_a_result_may_be_changed_in_place(framework):
    F = FUNCTIONAL[framework]
    agree(framework, (2, 3, 4, 4), lambda x: F.relu_(ops.max_pool(x, 2)), lambda x: F.relu(F.max_pool2d(x, 2)), "any")


@both_frameworks
def test_what_the_gradient_needs_may_not(framework):
    x = leaf(framework, random((1, 4, 2, 2))) * 1
    y = ops.lrn(x, 3)
    FUNCTIONAL[framework].relu_(x)
    with pytest.raises(Exception, match=r"in ?place"):  # each framework has its own type
        y.sum().backward()


@both_frameworks
def test_a_graph_that_is_dropped_frees_its_tensors(framework):
    memory = random((1, 4, 2, 2))
    alive, x = weakref.ref(memory), framework.from_dlpack(memory)
    x.requires_grad = True
    y = ops.lrn(x, 3)
    del memory, x
    assert alive() is not None
    del y
    assert alive() is None
