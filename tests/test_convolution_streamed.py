"""Convolutions whose results may be written past the cache."""

import numpy as np
import pytest
from harness import (
    ISAS,
    assert_close,
    check,
    desc,
    holding,
    implementations,
    planned,
    random_values,
    read,
    run,
    storing,
)
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import convolution, valid
from test_stores import assert_same_bits

import adapter
from adapter import Deconvolution, post

PASSES = ["forward_inference", "backward_data"]
ENDING = [post.Sum(scale=0.5), post.Eltwise("relu")]
ONE_OF_EACH_KERNEL = [
    convolution((1, 20, 3, 7), 80, 1, "f32:nhwc", post_ops=ENDING),
    convolution((1, 16, 4, 5), 16, 1, "f32:nhwc"),
    convolution((1, 3, 3, 7), 32, 1, "f32:nhwc"),
    convolution((1, 3, 3, 17), 16, 3, "f32:nhwc", padding=1),
    convolution((1, 16, 5, 6), 16, 3, "f32:nhwc", padding=1, post_ops=ENDING),
    convolution((1, 32, 2, 11), 32, 3, "f32:nhwc", groups=32, padding=1, post_ops=ENDING),
    convolution((1, 32, 2, 11), 32, 3, "f32:nChw16c", groups=32, padding=1, post_ops=ENDING),
    convolution((1, 16, 2, 11), 16, 3, "f32:nChw8c", groups=16, padding=1),
    convolution((1, 16, 2, 11), 16, 3, "f32:nChw16c", groups=4, padding=1),
    convolution((1, 5, 5, 16), 7, 1, "f32:nchw", post_ops=ENDING),
    convolution((1, 3, 2, 16), 16, 3, "f32:nchw", padding=1),
]


@pytest.mark.kernels
@pytest.mark.parametrize("problem", ONE_OF_EACH_KERNEL[::3])
def test_streaming_on_every_processor(problem):
    check(problem, directions=PASSES[:1], streams=[True])


@pytest.mark.parametrize("problem", ONE_OF_EACH_KERNEL)
def test_both_ways_give_the_same_bits(problem):
    has_whole_vectors = problem.src.format != "nChw8c" or not {"avx2", "portable"}.isdisjoint(ISAS)
    assert assert_same_bits(problem, directions=PASSES[: 1 + (not problem.post_ops)]) == 1 + has_whole_vectors


@pytest.mark.parametrize("problem", ONE_OF_EACH_KERNEL)
def test_a_target_may_start_anywhere_and_be_the_residual(problem):
    rng, way = np.random.default_rng(0), adapter.Direction.forward_inference
    inputs = {name: random_values(each, rng) for name, each in problem.arguments(way)[0].items()}
    expected = run(problem, way, "ref", inputs)["dst"]
    with storing(True):
        for impl in (each for each in implementations(problem, way) if not each.endswith("cuda")):
            step = planned(problem, way, impl)
            arguments = {name: holding(step.descs[name], inputs[name]) for name in step.inputs}
            for offset in (0, 4, 32):
                memory = adapter.empty(desc((step.descs["dst"].nbytes + offset,), "u8")).data
                arguments["dst"] = adapter.from_buffer(memory[offset:], step.descs["dst"])
                if "residual" in inputs:
                    arguments["residual"] = adapter.reorder(inputs["residual"], out=arguments["dst"])
                assert_close(read(step(**arguments)["dst"]), expected, label=impl)


@given(st.data())
def test_random_layers(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    inputs, outputs = pick((3, 16), (8, 48), (24, 40), (48, 48), (32, 96), (64, 64), (80, 16))
    groups, kernel = pick(1, 1, 2, max(inputs // 4, 1), inputs), pick(1, 3, 3, 4, 5)
    shape = (pick(1, 2), inputs, pick(1, 4, 9, 16), pick(4, 7, 16, 33))
    spec = f"f32:{pick('any', 'nchw', 'nhwc', 'nChw8c', 'nChw16c')}"
    options = {"groups": groups, "stride": pick(1, 1, 2), "padding": pick(0, kernel // 2)}
    options["post_ops"] = pick([], [], ENDING, [post.Eltwise("hardswish")])
    if pick(False, False, True):
        weights = desc((inputs, outputs // groups, kernel, kernel), "f32:any")
        problem = valid(Deconvolution, desc(shape, spec), weights, **options)
    else:
        problem = valid(convolution, shape, outputs, kernel, spec, **options)
    check(problem, directions=[each for each in PASSES if each in problem.directions], streams=[True])
