"""The gradients of a depthwise layer's weights and bias, whose taps are summed in sets of up to 3x3."""

import numpy as np
import pytest
from harness import cases, check
from test_convolution import convolution

import adapter

WINDOWS = [
    {"kernel": 3, "padding": 1},
    {"kernel": 5, "stride": 2, "padding": 2},
    {"kernel": (7, 4), "padding": [(6, 0), (1, 3)]},
    {"kernel": (2, 3), "stride": (3, 1), "dilation": (2, 4), "padding": (2, 4)},
]


@pytest.mark.parametrize(
    ("channels", "window", "spec"),
    cases(
        [17, 58, 128], WINDOWS, ["f32:nhwc", "bf16:nchw"], emulated=lambda *case: case == (17, WINDOWS[1], "f32:nhwc")
    ),
)
def test_any_channels_and_window(channels, window, spec):
    problem = convolution((2, channels, 9, 11), channels, spec=spec, groups=channels, **window)
    check(problem, directions=["backward_weights"])


@pytest.mark.parametrize("shape", [(1, 20, 2, 700), (2, 35, 40, 23), (3, 20, 4, 5, 6), (2, 19, 500)])
def test_tiles_of_part_of_a_row_or_of_several_images(shape):
    spec = f"f32:n{'dhw'[5 - len(shape) :]}c"
    check(convolution(shape, shape[1], 3, spec, groups=shape[1], padding=1), directions=["backward_weights"])


def test_an_infinity_stays_in_its_channel():
    """The last vector of a pixel overlaps the one before it."""
    problem = convolution((1, 20, 4, 4), 20, 3, "f32:nhwc", groups=20)
    gradient = np.ones((1, 20, 2, 2), np.float32)
    gradient[0, 15] = np.inf
    results = adapter.primitive(problem, "backward_weights", "cpu")(
        src=np.ones((1, 20, 4, 4), np.float32), diff_dst=gradient
    )
    expected = np.where(np.arange(20) == 15, np.inf, 4)
    assert np.array_equal(results["diff_bias"].numpy(), expected)
    assert np.array_equal(results["diff_weights"].numpy().reshape(20, 9), np.repeat(expected[:, None], 9, 1))
