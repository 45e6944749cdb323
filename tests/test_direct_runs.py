"""Thin layers that are read where they lie. Each instruction set has its own block, so these plan for one at a time."""

import numpy as np
import pytest
from harness import ISAS, assert_close, cases, check, desc, holding, random_values, run, using
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import convolution, post_ops, valid

import adapter
from adapter import Convolution, Deconvolution, Direction, post

LANES = {isa: lanes for isa, lanes in {"avx512": 16, "avx2": 8, "portable": 4}.items() if isa in ISAS}
RELU, SUM = post.Eltwise("relu"), post.Sum(scale=0.5)
every_isa = pytest.mark.parametrize(("isa", "lanes"), LANES.items())


def compare(problem, isa, direction="forward_inference", seed=0, tolerance=None, **given):
    rng, (inputs, _) = np.random.default_rng(seed), problem.arguments(Direction(direction))
    values = {name: random_values(each, rng) for name, each in inputs.items()} | given
    ((name, expected),) = run(problem, direction, "ref", values).items()
    with using(isa):
        actual = run(problem, direction, f"sliding:{isa}", values, at_end=seed % 2 == 0)[name]
    assert_close(actual, expected, "f32", tolerance, f"{isa}: {problem}")


def widest(lanes):
    return 64 if lanes == 16 else lanes


@every_isa
@pytest.mark.parametrize(
    ("width", "stride", "tag"),
    cases([7, 8, 9, 10, 14, 15, 29], [1, 2], ["nchw", "nhwc", "blocks"], emulated=lambda width, *_: width in (7, 29)),
)
def test_every_run(width, stride, tag, isa, lanes):
    for seed, outputs in enumerate({lanes - 1, min(2 * lanes, widest(lanes))}):
        spec = f"f32:nChw{lanes}c" if tag == "blocks" else f"f32:{tag}"
        shape = (1, 3, 2 * stride, width * stride - seed * (stride - 1))
        problem = convolution(shape, outputs, 3, spec, stride=stride, padding=1, post_ops=[SUM, RELU] * seed)
        compare(problem, isa, seed=seed)


@st.composite
def layers(draw, lanes, transposed=False, is_strided=True):
    """Narrow and wide are the sides of the kernel: for a gradient, its source is the problem's result."""
    rank, tag = draw(st.sampled_from([1, 2, 2, 2, 3])), draw(st.sampled_from(["nc{}", "n{}c", "nC{}3c", "", ""]))
    groups = 1 if tag else draw(st.sampled_from([1, 2, 5]))
    inputs = draw(st.sampled_from([1, 3]) if tag == "n{}c" else st.integers(1, 4 if tag else 64 // groups))
    outputs = draw(st.integers(1, widest(lanes)) if groups == 1 else st.integers(1, widest(lanes) // lanes))
    tag = (tag or f"nC{{}}{lanes}c").format("dhw"[3 - rank :])
    kernel = (1, draw(st.integers(1, 7)), 3)[3 - rank :]
    stride = (1, draw(st.integers(1, 4)), draw(st.integers(1, 2)))[3 - rank :] if is_strided else 1
    edges = st.integers(1, 2) if transposed else st.integers(0, 1)
    padding = [(0, 0), (draw(st.integers(0, 8)), draw(st.integers(0, 8))), (draw(edges), draw(edges))][3 - rank :]
    size = (1, draw(st.integers(1, 30)), draw(st.integers(15 if is_strided else 9, 70)))[3 - rank :]
    channels = inputs, outputs * (lanes if groups > 1 else 1)
    options = {"groups": groups, "stride": stride, "padding": padding, "algorithm": "direct"}
    return draw(st.integers(0, 3)), channels, size, kernel, f"f32:{tag}", options


@every_isa
@given(data=st.data(), chain=st.sampled_from([[], [RELU], [SUM], [SUM, RELU]]) | post_ops(), seed=st.integers(0, 999))
def test_random_layers(isa, lanes, data, chain, seed):
    batch, (inputs, outputs), size, kernel, spec, options = data.draw(layers(lanes))
    chain, groups = [each for each in chain if not isinstance(each, post.DepthwiseConv)], options["groups"]
    shape, bias = (batch, groups * inputs, *size), "f32" if seed % 3 else None
    problem = valid(convolution, shape, groups * outputs, kernel, spec, bias=bias, post_ops=chain, **options)
    compare(problem, isa, seed=seed, tolerance=2e-4 if chain else None)


@every_isa
@given(data=st.data(), seed=st.integers(0, 999))
def test_random_gradients_and_deconvolutions(isa, lanes, data, seed):
    batch, (inputs, outputs), size, kernel, spec, options = data.draw(layers(lanes, transposed=True, is_strided=False))
    groups, _ = options["groups"], options.pop("algorithm")
    weights = desc((groups * inputs, outputs, *kernel), "f32:any")
    problem = valid(Deconvolution, desc((batch, groups * inputs, *size), spec), weights, **options)
    compare(problem, isa, seed=seed)
    if f"{lanes}c" in spec:
        src = problem.arguments(Direction.forward_inference)[1]["dst"]
        compare(Convolution(src, weights, **options), isa, "backward_data", seed)


@every_isa
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_more_than_one_task(threads, isa, lanes):
    with adapter.config(threads=threads):
        compare(convolution((2, 3, 131, 225), lanes, 3, "f32:nhwc", stride=2, padding=1, post_ops=[RELU]), isa)
        compare(convolution((1, 1, 50, 1500), lanes, 3, "f32:nchw", post_ops=[post.Eltwise("tanh")]), isa)
        compare(convolution((2, 33 * 6, 9, 11), 33 * lanes, 3, groups=33, padding=1, post_ops=[SUM]), isa)


@every_isa
@pytest.mark.kernels
def test_the_residual_may_be_the_result_where_runs_overlap(isa, lanes):
    problem = convolution((1, 3, 2, 17), lanes, 3, "f32:nhwc", bias=None, padding=1, post_ops=[post.Sum()])
    with using(isa):
        step = adapter.primitive(problem, impl=f"sliding:{isa}")
    arguments = {name: holding(step.descs[name], np.ones(step.descs[name].shape)) for name in step.inputs}
    result = step(**arguments, dst=arguments["residual"])["dst"].numpy("nchw")
    assert (result == [13, *[19] * 15, 13]).all()


@every_isa
def test_padding_is_skipped_beside_an_infinity(isa, lanes):
    problem = convolution((2, 3, 9, 16), lanes, 3, "f32:nhwc", padding=1)
    src = np.ones(problem.src.shape)
    src[0, 2, 4, -1] = src[1, 0, 0, 0] = np.inf
    compare(problem, isa, src=src)


@pytest.mark.parametrize(("size", "stride"), cases([2, 4, 8], [1, 2], emulated=lambda size, step: size * step == 8))
def test_smaller_groups_are_read_in_blocks_too(size, stride):
    for tag in ("any", *(f"nChw{lanes}c" for lanes in LANES.values())):
        options = {"groups": 5, "stride": stride, "padding": 1, "post_ops": [SUM, RELU if tag == "any" else SUM]}
        check(convolution((2, 5 * size, 3, 15), 5 * size, 3, f"f32:{tag}", **options), directions=["forward_inference"])


@every_isa
def test_auto_takes_it_for_first_layers_and_groups_of_a_vector(isa, lanes):
    first = convolution((1, 3, 224, 224), lanes, 3, "f32:nchw", stride=2, padding=1)
    groups = convolution((1, 32 * lanes, 28, 28), 32 * lanes, 3, groups=32, stride=2, padding=1)
    with using(isa):
        steps = [adapter.primitive(problem, engine="cpu") for problem in (first, groups)]
        assert adapter.primitive(groups, impl="grouped").impl == f"grouped:{isa}"
    assert [step.impl for step in steps] == [f"sliding:{isa}"] * 2
    assert steps[1].descs["src"].format == steps[1].descs["dst"].format == f"nChw{lanes}c"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"spec": "bf16:nchw"}, "takes f32"),
        ({"shape": (1, 5, 9, 20)}, "a few channels"),
        ({"kernel": 5}, "no loop"),
        ({"padding": 2}, "no loop"),
        ({"dilation": 2}, "no loop"),
        ({"shape": (1, 3, 9, 8)}, "too short"),
        ({"post_ops": [post.DepthwiseConv()]}, "fuses no"),
    ],
)
def test_it_refuses_with_the_reason(change, reason):
    problem = convolution(**{"shape": (1, 3, 9, 20), "outputs": 4, "kernel": 3, "spec": "f32:nchw"} | change)
    with pytest.raises(adapter.Unimplemented, match=reason):
        adapter.primitive(problem, engine="cpu", impl="sliding")
