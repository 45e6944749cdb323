"""Winograd on weights that are transformed in registers."""

from dataclasses import replace

import numpy as np
import pytest
from harness import ISAS, activation_tags, assert_close, cases, random_values, run
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import convolution

import adapter
from adapter import post

pytestmark = pytest.mark.skipif("avx512" not in ISAS, reason="it needs AVX-512")

COMPACT, DIRECTIONS = "compact:avx512", ["forward_inference", "backward_data"]


def compare(problem, direction, seed=0, **given):
    rng, (inputs, outputs) = np.random.default_rng(seed), problem.arguments(adapter.Direction(direction))
    known = {name: random_values(each, rng) for name, each in inputs.items()} | given
    ((name, expected),) = run(problem, direction, "ref", known).items()
    actual = run(problem, direction, COMPACT, known, seed % 2 == 0)[name]
    assert_close(actual, expected, outputs[name].dtype, label=str(problem))


SMALL = [
    convolution((1, 66, 7, 5), 18, 3, padding=1),  # whose right and lower tiles are cut
    convolution((1, 3, 8, 11), 5, 3, "f32:nchw", padding=1),
    convolution((3, 130, 4, 3), 70, 3, "f32:nhwc", padding=1),
    convolution((2, 20, 14, 15), 140, 3, "bf16:nChw16c", weights="f32", padding=((0, 2), (1, 0))),
]


@pytest.mark.parametrize(("problem", "direction"), cases(SMALL, DIRECTIONS, emulated=lambda each, _: each in SMALL[:2]))
def test_small_problems(problem, direction):
    compare(problem, direction)


@given(st.tuples(st.integers(0, 5), st.integers(1, 150), st.integers(3, 13), st.integers(3, 13)), st.data())
def test_random_problems(shape, data):
    spec, direction = f"f32:{data.draw(st.sampled_from(activation_tags(4)))}", data.draw(st.sampled_from(DIRECTIONS))
    padding = data.draw(st.tuples(*[st.tuples(st.integers(0, 3), st.integers(0, 3))] * 2))
    chain = data.draw(st.sampled_from([[], [post.Sum(), post.Eltwise("relu")]])) * (direction == DIRECTIONS[0])
    problem = convolution(shape, data.draw(st.integers(1, 150)), 3, spec, padding=padding, post_ops=chain)
    compare(problem, direction, data.draw(st.integers(0, 99)))


def test_it_stays_accurate_on_many_positive_channels():
    problem = convolution((1, 2048, 7, 7), 16, 3, padding=1)
    compare(problem, DIRECTIONS[0], src=np.random.default_rng(0).random(problem.src.shape))


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_weights_that_were_packed_for_another_algorithm_still_run(algorithm):
    problem, rng = (
        convolution((1, 256, 7, 7), 256, 3, weights="f32:any", bias=None, padding=1),
        np.random.default_rng(0),
    )
    x, w = random_values(problem.src, rng), random_values(problem.weights, rng)
    packed = adapter.reorder(w, adapter.primitive(replace(problem, algorithm=algorithm), engine="cpu").descs["weights"])
    step = adapter.primitive(problem, engine="cpu")
    assert step.impl == COMPACT
    assert_close(step(src=x, weights=packed)["dst"].numpy(), step(src=x, weights=w)["dst"].numpy())
