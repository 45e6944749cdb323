"""Channels-last depthwise windows on planes of a few pixels, whose outputs each list their real taps."""

import pytest
from harness import check
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import assert_depthwise_adds_in_place, check_all, convolution, valid

from adapter import post


@given(st.data())
def test_any_window_and_padding(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    channels, rank = pick(16, 48, 112, 304), pick(1, 2, 2, 3)
    shape = (pick(1, 3, 70), channels, *(pick(1, 2, 3, 4, 5) for _ in range(rank)))
    kernel = (*(pick(1, 2, 3) for _ in range(rank - 1)), pick(3, 5, 7))
    padding = [(pick(0, side // 2, side // 2), pick(side // 2, side // 2, side)) for side in kernel]
    relu = post.Eltwise("relu")
    post_ops = pick([], [], [relu], [post.Sum(scale=0.5), relu], [post.Eltwise("hardswish")])
    options = {"groups": channels, "stride": pick(1, 1, 2), "padding": padding, "post_ops": post_ops}
    layout = pick("any", f"n{'dhw'[-rank:]}c")
    check_all(
        valid(convolution, shape, channels, kernel, f"f32:{layout}", bias=pick("f32", None), **options), seed=pick(0, 3)
    )


@pytest.mark.kernels
@pytest.mark.parametrize(("side", "kernel", "stride"), [(2, 7, 1), (7, 3, 2), (3, 5, 1)])
def test_forward_and_the_data_gradient(side, kernel, stride):
    problem = convolution((2, 208, side, side), 208, kernel, "f32:nhwc", groups=208, stride=stride, padding=kernel // 2)
    check(problem, directions=["forward_inference", "backward_data"])


def test_it_adds_to_its_own_result_once():
    assert_depthwise_adds_in_place((3, 112, 3, 4), 3, padding=1)
