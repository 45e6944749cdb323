"""The number of threads changes how the work is cut, and must not change a bit of the result."""

import numpy as np
import pytest
from harness import ISAS, desc, random_values, run, using
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import convolution, valid, windows

import adapter
from adapter import LRN, Convolution, InnerProduct


def assert_same_bits(problem, isa, directions=("forward_inference",), counts=(1, 2, 7, 40)):
    for direction in directions:
        rng, results = np.random.default_rng(0), set()
        inputs = problem.arguments(adapter.Direction(direction))[0]
        values = {name: random_values(each, rng) for name, each in inputs.items()}
        for threads in counts:
            with using(isa), adapter.config(threads=threads):
                outputs = run(problem, direction, adapter.primitive(problem, direction, "cpu").impl, values)
            results.add(b"".join(each.tobytes() for each in outputs.values()))
        assert len(results) == 1, f"{direction} of {problem}"


def test_each_count_has_its_own_plan():
    plans = []
    for threads in (1, 9, 1):
        with adapter.config(threads=threads):
            plans.append(adapter.primitive(convolution((1, 8, 9, 9), 8, 1)))
    assert plans[0] is plans[2] is not plans[1]


@pytest.mark.kernels
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    "problem",
    [
        convolution((1, 32, 25), 24, 1),  # twins for a long tile, and not for a short one
        convolution((1, 32, 61), 32, 1),
        convolution((1, 16, 25), 8, 1),
        convolution((1, 3, 5, 7), 4, 3, "f32:nChw8c", padding=1, algorithm="direct"),  # segments of odd length
        InnerProduct(desc((9, 72)), desc((10, 72), "f32:any")),
    ],
)
def test_the_micro_kernel_sums_in_one_order(problem, isa):
    assert_same_bits(problem, isa, counts=(1, 3))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(
    "problem",
    [
        *(InnerProduct(desc((rows, 1200)), desc((150, 1200), "f32:any")) for rows in (1, 3, 5, 400)),
        convolution((1, 24, 7, 9), 24, 3),
        convolution((1, 100, 5, 5), 40, 1),
        convolution((1, 100, 9, 5), 16, 1, "bf16:any", dtype="f32"),
        convolution((2, 48, 11, 12), 80, 3, "bf16:any", dtype="f32", stride=2, padding=1),
        convolution((2, 96, 29, 30), 24, 3, stride=2, padding=1),
        convolution((1, 64, 57, 3), 64, 3, algorithm="winograd"),
        convolution((1, 40, 13, 13), 200, 3, algorithm="winograd"),  # so few tasks that their panels are cut to suit
        convolution((1, 32, 57, 30, 3), 32, 3, groups=2),
        convolution((1, 40, 30, 30), 70, 5),
        convolution((2, 48, 20, 20), 48, 3, groups=48),
    ],
)
def test_every_pass(problem, isa):
    assert_same_bits(problem, isa, ["forward_inference", "backward_data", "backward_weights"])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("spec", ["f32:ncw", "f32:nwc", "f32:nCw16c"])
@pytest.mark.parametrize("size", [2, 5, 9])
def test_lrn(size, spec, isa):
    problem = LRN(desc((2, 80, 1024), spec), size, 2.0)
    assert_same_bits(problem, isa, ["forward_inference", "backward"], (1, 4, 40))


@given(windows(["f32"]), st.sampled_from(ISAS))
def test_random_convolutions(window, isa):
    *descs, options = window
    assert_same_bits(valid(Convolution, *descs, **options), isa, ["forward_inference", "backward_data"])
