"""Dilated 3x3 depthwise windows on blocked channels, whose planes are cut wherever a tap meets the padding."""

import pytest
from harness import check
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import assert_depthwise_adds_in_place, check_all, convolution, valid

import adapter
from adapter import post


@given(st.data())
def test_any_dilation_and_padding(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    channels = pick(8, 16, 19, 48, 160)
    shape = (pick(1, 2), channels, pick(1, 2, 7, 12, 61), pick(1, 3, 7, 14, 70))
    dilation = pick((2, 2), (1, 3), (5, 1), (12, 12), (40, 6))
    padding = [(pick(0, each, each, 2 * each + 3), pick(1, each, each, 2 * each + 1)) for each in dilation]
    relu = post.Eltwise("relu")
    post_ops = pick([], [], [relu], [post.Sum(scale=0.5), relu], [post.Eltwise("hardswish")])
    options = {"groups": channels, "dilation": dilation, "padding": padding, "post_ops": post_ops}
    check_all(
        valid(convolution, shape, channels, 3, f"f32:{pick('any', 'nChw8c', 'nChw16c')}", **options), seed=pick(0, 3)
    )


@pytest.mark.kernels
@pytest.mark.parametrize("dilation", [2, 6])
def test_forward_and_the_data_gradient(dilation):
    problem = convolution((1, 19, 7, 11), 19, 3, "f32:any", groups=19, dilation=dilation, padding=dilation)
    assert adapter.primitive(problem, engine="cpu").descs["src"].format.is_blocked
    check(problem, directions=["forward_inference"])
    blocked = convolution((1, 19, 7, 11), 19, 3, "f32:nChw16c", groups=19, dilation=dilation, padding=dilation)
    check(blocked, directions=["backward_data"])


def test_it_adds_to_its_own_result_once():
    assert_depthwise_adds_in_place((1, 16, 9, 21), 3, dilation=3, padding=3)
