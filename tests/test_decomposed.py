"""Winograd on the pieces of other windows. `auto` leaves problems this small to `direct`, so these ask by name."""

from unittest import mock

import numpy as np
import pytest
from harness import ISAS, activation_tags, assert_close, cases, desc, random_values, run
from hypothesis import assume, given
from hypothesis import strategies as st
from test_convolution import convolution, post_ops, valid

import adapter
from adapter import Convolution, Deconvolution, Direction, Quant, post
from adapter.core import registry
from adapter.engines.cpu import winograd_tasks
from adapter.engines.cpu.winograd_tasks import TasksByRows, TasksInPasses

NAMES = [f"decomposed:{isa}" for isa in ISAS if isa != "cuda"]
pytestmark = pytest.mark.usefixtures("fresh_plans")


def takes(problem, direction):
    try:
        return bool(adapter.primitive(problem, direction, "cpu", NAMES[0]))
    except adapter.Unimplemented:
        return False


def compare(problem, direction="forward_inference", m=4, tolerance=None, seed=0, **given):
    """With tiles of m, where the window allows them."""
    rng, (inputs, outputs) = np.random.default_rng(seed), problem.arguments(Direction(direction))
    values = {name: random_values(each, rng) for name, each in inputs.items()} | given
    ((name, expected),) = run(problem, direction, "ref", values).items()
    registry._forget()
    cost = property(lambda tasks: tasks.window.m != m)
    with mock.patch.object(TasksByRows, "cost", cost), mock.patch.object(TasksInPasses, "cost", cost):
        for impl in NAMES:
            actual = run(problem, direction, impl, values, at_end=seed % 4 != 3)[name]
            assert_close(actual, expected, outputs[name].dtype, tolerance, f"{impl}, m={m}: {problem}")


SMALL = [
    convolution((1, 5, 6, 7), 18, 5, padding=2),
    convolution((1, 3, 11, 13), 5, (7, 4), "bf16:nchw", stride=2, padding=3),
    convolution((2, 18, 19), 6, 8, "f32:ncw", groups=2),
    convolution((1, 2, 3, 5, 6), 3, 3, "f16:nCdhw8c", padding=1),
    convolution((1, 3, 9, 10), 4, 3, dilation=2, padding=2, post_ops=[post.Sum(), post.Eltwise("relu")]),
    convolution((1, 5, 6, 7), 7, 5, "u8:nhwc", weights="s8:any", bias=None, padding=2),
]


@pytest.mark.parametrize(("problem", "m"), cases(SMALL, [4, 2], emulated=lambda case, m: m == 4 or case is SMALL[0]))
def test_small_problems(problem, m):
    compare(problem, m=m)


@pytest.mark.parametrize("spec", ["f32", "f32:any"])
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "options"),
    [
        ((2, 70, 23, 29), 140, 5, {"padding": 2}),
        ((1, 3, 75, 81), 70, 11, {"padding": 2, "stride": 4}),
        ((2, 20, 41, 37), 20, 7, {"padding": ((3, 0), (1, 6)), "stride": 2}),
        ((1, 130, 33, 35), 17, 3, {"padding": 6, "dilation": 6}),
        ((1, 9, 33, 35), 17, 3, {"padding": 12, "dilation": 12}),
        ((2, 120, 15, 17), 120, 3, {"padding": 1, "groups": 5}),
        ((1, 60, 15, 17), 270, 3, {"padding": 1, "groups": 3}),
        ((1, 20, 7, 13, 18), 40, 3, {"padding": 1}),
        ((2, 150, 15, 13), 130, 3, {"padding": 1}),
        ((3, 40, 700), 80, 9, {"padding": 4}),
        ((2, 40, 17, 17), 80, (7, 1), {"padding": (3, 0)}),
    ],
)
def test_more_than_one_task(shape, outputs, kernel, options, spec):
    problem = convolution(shape, outputs, kernel, spec, **options)
    compare(problem)
    if "stride" not in options:
        compare(problem, "backward_data", m=2)


@st.composite
def windows(draw, types, transposed=False):
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 2, 5]))

    def per_axis(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    kernel = per_axis(*range(1, (14, 9, 5)[rank - 1]))
    options = {"groups": groups, "padding": list(zip(per_axis(0, 1, 2, 4), per_axis(0, 1, 3), strict=True))}
    if step := draw(st.sampled_from([None, "dilation", "dilation" if transposed else "stride"])):
        options[step] = per_axis(1, 2, 2, 3)
    spans = np.multiply(kernel, options.get("dilation", 1)) + per_axis(*range((40, 14, 7)[rank - 1]))
    inputs, outputs = (draw(st.integers(1, (70, 40, 10)[rank - 1] // groups)) for _ in range(2))
    spec = f"{draw(st.sampled_from(types))}:{draw(st.sampled_from(activation_tags(rank + 2)))}"
    channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    weights = desc((*channels, *kernel), draw(st.sampled_from(types)))
    return desc((draw(st.integers(0, 2)), inputs * groups, *spans.tolist()), spec), weights, options


@given(st.booleans(), st.sampled_from(["forward_inference", "backward_data"]), st.integers(0, 999), st.data())
def test_random_windows(transposed, direction, seed, data):
    src, weights, options = data.draw(windows(["f32", "f32", "bf16", "f16"], transposed))
    problem = valid(Deconvolution if transposed else Convolution, src, weights, **options)
    assume(takes(problem, direction))
    compare(problem, direction, m=(4, 4, 2)[seed % 3], seed=seed)


@given(windows(["f32", "bf16"]) | windows(["u8"]), post_ops(), st.integers(0, 999))
def test_random_post_ops(window, chain, seed):
    src, weights, options = window
    quant = {"src": Quant(0.001, 128), "weights": Quant(0.002, 128)} if src.dtype == "u8" else None
    chain = [each for each in chain if not isinstance(each, post.DepthwiseConv)]
    problem = valid(Convolution, src, weights, desc(weights.shape[:1]), **options, post_ops=chain, quant=quant)
    assume(takes(problem, "forward_inference"))
    compare(problem, m=(4, 4, 2)[seed % 3], tolerance=2e-4, seed=seed)


@given(windows(["u8", "s8"]), st.lists(st.sampled_from([0, 0, 5, 127]), min_size=2, max_size=2), st.integers(0, 999))
def test_random_integer_sums_are_exact(window, zero_points, seed):
    src, weights, options = window
    quant = {"src": Quant(1, zero_points[0]), "weights": Quant(1, zero_points[1])}
    problem = valid(Convolution, src, weights, desc(weights.shape[:1], "s32"), **options, quant=quant, dtype="s32")
    assume(takes(problem, "forward_inference"))
    compare(problem, m=(4, 4, 2)[seed % 3], seed=seed, bias=np.arange(weights.shape[0]))


@pytest.mark.parametrize("types", ["u8 s8", "s8 u8"])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [((1, 29, 9, 9), 5, 1), ((1, 115, 9, 9), 7, 1), ((1, 70, 15, 15), 6, 2), ((1, 400, 21), 9, 1)],
)
def test_integers_are_exact_at_the_largest_sums(shape, kernel, stride, types):
    src, weights = types.split()
    quant = {"src": Quant(1, 0 if src == "u8" else 127), "weights": Quant(1)}
    options = {"weights": weights, "bias": None, "padding": 1, "stride": stride, "quant": quant, "dtype": "s32"}
    problem, ends = convolution(shape, 3, kernel, src, **options), {"u8": (255, 0), "s8": (-128, 127)}
    distance, extreme = np.indices(shape)[2:].sum(0), np.full(problem.weights.shape, ends[weights][0])
    for pattern in (0 * distance, distance % 2, distance // 2 % 2):
        compare(problem, src=np.take(ends[src], pattern), weights=extreme)


@pytest.mark.parametrize("groups", [1, 3])
def test_narrow_weights_are_transformed_in_passes(groups, monkeypatch):
    monkeypatch.setattr(winograd_tasks, "_PASS", 1)
    compare(convolution((1, 12, 9, 11), 330, 5, "bf16", weights="bf16", groups=groups, padding=2))


@pytest.mark.parametrize("kernel", [5, 7, 9])
def test_it_stays_accurate_on_many_positive_channels(kernel):
    problem = convolution((1, 512, 16, 16), 16, kernel, padding=kernel // 2)
    compare(problem, src=np.random.default_rng(0).random(problem.src.shape))


def test_auto_takes_it_where_it_gains_and_direct_forbids_it():
    def chosen(*arguments, **options):
        return adapter.primitive(convolution(*arguments, **options), engine="cpu").impl.partition(":")[0]

    assert chosen((4, 64, 40, 40), 64, 5) == chosen((1, 64, 16, 28, 28), 64, 3) == "decomposed"
    assert chosen((4, 64, 40, 40), 64, 5, algorithm="direct") == chosen((1, 256, 7, 7), 256, 3, stride=2) == "direct"


@pytest.mark.skipif("avx2" not in ISAS, reason="other instruction sets weigh it otherwise")
def test_auto_counts_a_transformed_source_that_outgrows_the_cache():
    with adapter.config(isa="avx2"):
        problem = convolution((2, 512, 112, 112), 24, 4, "f32:any", stride=2, padding=2)
        assert adapter.primitive(problem, engine="cpu").impl == "direct:avx2"


@pytest.mark.skipif("avx2" not in ISAS, reason="other instruction sets weigh it otherwise")
def test_auto_counts_the_input_that_pads_an_odd_count_of_integers(without_vnni):
    def chosen(kernel):
        src, weights = desc((1, 3, 224, 224), "u8:any"), desc((64, 3, kernel, kernel), "s8:any")
        with adapter.config(isa="avx2"):
            return adapter.primitive(Convolution(src, weights, stride=2, padding=kernel // 2), engine="cpu").impl

    assert (chosen(7), chosen(3)) == ("decomposed:avx2", "direct:avx2")


@pytest.mark.parametrize(
    ("options", "direction", "reason"),
    [
        ({"kernel": 3, "weights": "bf16"}, "forward_inference", "as it is"),
        ({"kernel": 1}, "forward_inference", "fewer products"),
        ({"dilation": 10**6, "padding": 2 * 10**6}, "forward_inference", "fewer products"),
        ({"stride": 10**6}, "forward_inference", "fewer products"),
        ({"stride": 2}, "backward_data", "forward pass"),
        ({"kernel": 33, "padding": 16}, "forward_inference", "too many taps"),
    ],
)
def test_it_refuses_with_the_reason(options, direction, reason):
    with pytest.raises(adapter.Unimplemented, match=reason):
        adapter.primitive(convolution((1, 8, 9, 9), 8, **{"kernel": 5} | options), direction, "cpu", "decomposed")


@pytest.mark.parametrize(("shape", "outputs"), [((8, 512, 7, 7), 512), ((1, 128, 20, 20), 256)])
def test_plain_weights_are_not_transformed_whole_in_every_call(shape, outputs):
    problem = convolution(shape, outputs, 3, "f32", weights="f32", padding=1)
    assert adapter.primitive(problem, engine="cpu").impl.startswith(("decomposed", "compact"))
