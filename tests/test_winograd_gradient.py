"""The weight gradient by Winograd's algorithm."""

import numpy as np
import pytest
from harness import ISAS, assert_close, check, desc, run
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import convolution, valid

import adapter
from adapter import Deconvolution

WEIGHTS = {"directions": ["backward_weights"]}


@given(st.data())
def test_any_size_and_padding(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    shape = (pick(0, 1, 1, 2, 5), pick(1, 3, 16, 19, 70, 130), pick(1, 3, 4, 9, 18), pick(1, 4, 7, 13, 40))
    outputs, spec = pick(1, 8, 17, 48, 65, 150), f"{pick('f32', 'f32', 'bf16', 'f16')}:{pick('nchw', 'any', 'nChw8c')}"
    options = {"algorithm": "winograd", "padding": [(pick(0, 1, 1, 5), pick(0, 1, 2)) for _ in "hw"]}
    if pick(0, 0, 1):
        problem = valid(Deconvolution, desc(shape, spec), desc((shape[1], outputs, 3, 3)), desc((outputs,)), **options)
    else:
        problem = valid(convolution, shape, outputs, 3, spec, bias=pick("f32", None), **options)
    check(problem, seed=pick(0, 3), floor=1, **WEIGHTS)


@pytest.mark.kernels
def test_ragged_tiles_and_channels():
    check(convolution((1, 19, 5, 7), 21, 3, padding=1, algorithm="winograd"), **WEIGHTS)


def test_a_long_row_in_several_boxes():
    check(convolution((1, 5, 3, 601), 7, 3, padding=1, algorithm="winograd"), **WEIGHTS)


@pytest.mark.parametrize(
    ("side", "algorithm", "impl"), [(28, "auto", "winograd"), (2, "auto", "direct"), (28, "direct", "direct")]
)
def test_auto_takes_it_where_there_are_tiles_to_repay_it(side, algorithm, impl):
    problem = convolution((1, 64, side, side), 64, 3, padding=1, algorithm=algorithm)
    assert adapter.primitive(problem, "backward_weights", "cpu").impl.startswith(impl)


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa != "cuda"])
@pytest.mark.parametrize("mean", [0, 1])
def test_long_sums_over_a_positive_source_keep_the_stated_error(isa, mean):
    problem, rng = convolution((16, 8, 112, 112), 8, 3, padding=1, bias=None), np.random.default_rng(0)
    inputs = {"src": rng.random(problem.src.shape) + 3, "diff_dst": rng.normal(mean, size=problem.src.shape)}
    results = [run(problem, "backward_weights", impl, inputs)["diff_weights"] for impl in (f"winograd:{isa}", "ref")]
    assert_close(*results, tolerance=1e-4)
