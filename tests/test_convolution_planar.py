"""Depthwise and 1x1 layers on float nchw, whose kernels have pixels in their lanes."""

import numpy as np
import pytest
from harness import ISAS, assert_close, check, desc, holding, planned, random_values, run
from hypothesis import assume, given
from hypothesis import strategies as st
from test_convolution import ONE_EACH, convolution, valid

import adapter
from adapter import Deconvolution, ops, post

MASKING = [isa for isa in ISAS if isa in ("avx2", "avx512")]
pytestmark = pytest.mark.skipif(not MASKING, reason="they need masked loads")
RELU = post.Eltwise("relu")
POST_OPS = ([], [], [RELU], [post.Sum(scale=0.5)], [post.Sum(), post.Eltwise("clamp", -1, 2)])


def check_planar(problem, family, seed=0, **given):
    """By name, since the harness leaves out a kernel that gives way to another."""
    rng = np.random.default_rng(seed)
    for direction in ONE_EACH[: 2 + (family == "planar_depthwise" and not problem._transposed)]:
        if direction not in problem.directions:
            continue
        inputs, _ = problem.arguments(adapter.Direction(direction))
        known = {name: random_values(each, rng) for name, each in inputs.items()} | given
        expected = run(problem, direction, "ref", known)
        for isa in MASKING:
            for name, actual in run(problem, direction, f"{family}:{isa}", known, seed % 2).items():
                label = f"{name} of {direction} on {isa}: {problem}"
                assert_close(actual.reshape(expected[name].shape), expected[name], label=label, floor=1)


@given(st.data())
def test_depthwise(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    channels, stride = pick(2, 3, 19, 70), pick(1, 2)
    shape = (pick(1, 2, 3), channels, pick(1, 2, 7, 8, 14, 15, 31, 60), pick(1, 3, 7, 8, 9, 16, 17, 33, 70))
    kernel = tuple(pick(*range(stride, 8), 3, 3, 5) for _ in "hw")
    dilation = tuple(pick(1, 1, 2, 5) if stride == 1 else 1 for _ in "hw")
    reaches = [(size - 1) * step for size, step in zip(kernel, dilation, strict=True)]
    options = {"groups": channels, "stride": stride, "dilation": dilation, "post_ops": pick(*POST_OPS)}
    options["padding"] = [tuple(pick(0, reach // 2, reach // 2, reach) for _ in "<>") for reach in reaches]
    if pick(0, 0, 1):
        sides = desc(shape), desc((channels, 1, *kernel)), desc((channels,))
        problem = valid(Deconvolution, *sides, output_padding=pick(0, stride - 1), **options)
    else:
        problem = valid(convolution, shape, channels, kernel, "f32:nchw", bias=pick("f32", None), **options)
    assume(min(problem.src.size, problem._dst.size) > shape[0] * channels)  # one pixel counts as channels last
    check_planar(problem, "planar_depthwise", pick(0, 1))


@given(st.data())
def test_pointwise(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    groups, inputs, outputs = pick(1, 1, 3), pick(1, 2, 5, 16, 67), pick(*range(1, 15), 32, 101)
    assume(groups == 1 or inputs * outputs > 1)
    shape = (pick(1, 2), groups * inputs, *pick((2,), (7, 7), (5, 16), (13, 5), (3, 2, 11), (14, 14), (33, 35)))
    options = {"groups": groups, "post_ops": pick(*POST_OPS)}
    if pick(0, 0, 1):
        problem = Deconvolution(desc(shape), desc((shape[1], outputs, *[1] * len(shape[2:]))), **options)
    else:
        weights = pick("f32", "f32:any", "f32:hwio" if len(shape) == 4 else "f32")
        problem = convolution(shape, groups * outputs, 1, "f32", weights=weights, bias=pick("f32", None), **options)
    check_planar(problem, "planar", pick(0, 1))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("family", "problem"),
    [
        ("planar_depthwise", convolution((1, 2, 16, 19), 2, 3, "f32", groups=2, padding=1)),
        ("planar_depthwise", convolution((2, 2, 9, 21), 2, 5, "f32", groups=2, padding=2, stride=2)),
        ("planar", convolution((1, 3, 9, 11), 14, 1, "f32")),
    ],
)
def test_each_pass(family, problem):
    check_planar(problem, family)


@pytest.mark.parametrize("direction", ONE_EACH)
def test_planes_that_outgrow_the_caches(direction):
    problem = convolution((1, 3, 300, 330), 3, 3, "f32", groups=3, padding=1)
    assert adapter.primitive(problem, direction, "cpu").impl.startswith("planar_depthwise")
    check(problem, directions=[direction])


@pytest.mark.parametrize("stride", [1, 2])
def test_an_infinity_reaches_only_its_own_windows(stride):
    """With a stride, a lone column of taps shares its vector with lanes that are not in the window."""
    problem = convolution((1, 2, 9, 21), 2, 3, "f32", groups=2, padding=1, stride=stride, bias=None)
    for direction, name, result in [("forward_inference", "src", "dst"), ("backward_data", "diff_dst", "diff_src")]:
        for column in (4, 5):
            values = np.ones(problem.arguments(adapter.Direction(direction))[0][name].shape, np.float32)
            values[..., 2, column] = np.inf
            inputs = {name: values, "weights": np.ones((2, 1, 3, 3), np.float32)}
            expected = run(problem, direction, "ref", inputs)[result]
            for isa in MASKING:
                actual = run(problem, direction, f"planar_depthwise:{isa}", inputs)[result]
                np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("family", "kernel", "groups"), [("planar_depthwise", 3, 5), ("planar", 1, 1)])
def test_it_adds_to_its_own_result_once(family, kernel, groups):
    rng, options = np.random.default_rng(0), {"groups": groups, "padding": kernel // 2}
    x, w = (rng.integers(-9, 9, size).astype(np.float32) for size in ((2, 5, 17, 21), (5, 5 // groups, kernel, kernel)))
    with adapter.config(impl="ref"):
        expected = ops.conv(x, w, **options)
    problem = convolution(x.shape, 5, kernel, "f32", bias=None, post_ops=[post.Sum()], **options)
    for isa in MASKING:
        out = holding(desc(x.shape), expected)
        planned(problem, "forward_inference", f"{family}:{isa}")(src=x, weights=w, residual=out, dst=out)
        np.testing.assert_array_equal(out.numpy(), 2 * expected)


def test_plain_weights_are_not_packed(capsys):
    x = np.ones((1, 64, 28, 28), np.float32)
    with adapter.config(verbose=True, engine="cpu"):
        ops.conv(x, np.ones((96, 64, 1, 1), np.float32))
        ops.conv(x, np.ones((64, 1, 3, 3), np.float32), groups=64)
    assert [line.split()[3].partition(":")[0] for line in capsys.readouterr().err.splitlines()] == [
        "planar",
        "planar_depthwise",
    ]


@pytest.mark.parametrize(("groups", "dtype"), [(1, "f32"), (2, "f32"), (1, "bf16")])
def test_packed_weights_are_those_of_the_direct_algorithm(groups, dtype):
    problem = convolution((1, 32, 20, 20), 48, 1, "f32", groups=groups, weights=f"{dtype}:any")
    chosen, direct = (adapter.primitive(problem, engine="cpu", impl=impl) for impl in (None, "direct"))
    assert chosen.impl.startswith("planar" if dtype == "f32" else "direct")
    assert chosen.descs == direct.descs
