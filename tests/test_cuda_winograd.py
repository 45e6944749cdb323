"""Winograd on the GPU, in every direction and layout, whole and in parts of the batch."""

import gpu
import harness
import pytest
from harness import check, desc
from test_convolution import convolution

import adapter
from adapter import post
from adapter.engines.cuda import winograd

pytestmark = pytest.mark.skipif(not gpu.IS_PRESENT, reason="there is neither a GPU nor an emulator")
WAYS = ["forward_inference", "backward_data", "backward_weights"]


@pytest.fixture(autouse=True)
def only_this_kernel(monkeypatch, fresh_plans):
    monkeypatch.setattr(harness, "implementations", lambda problem, direction: ["winograd:cuda"])


@pytest.mark.parametrize("weights", ["any", "oihw", "ohwi", "hwio"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize(
    ("shape", "outputs", "padding"),
    [((2, 5, 9, 7), 6, 1), ((1, 8, 6, 10), 4, 0), ((3, 1, 1, 3), 1, ((2, 0), (1, 4)))],
)
def test_every_direction(shape, outputs, padding, layout, weights):
    problem = convolution(shape, outputs, 3, f"f32:{layout}", weights=f"f32:{weights}", padding=padding)
    check(problem, directions=WAYS, seed=len(weights))


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_deconvolution(layout):
    check(adapter.Deconvolution(desc((2, 5, 6, 7), f"f32:{layout}"), desc((5, 3, 3, 3)), padding=1), directions=WAYS)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("images", [1, 2])
def test_a_batch_in_parts(layout, images, monkeypatch):
    monkeypatch.setattr(winograd, "_SCRATCH_BYTES", images * 4 * 36 * 4 * (5 + 6))
    shape, spec, post_ops = (
        (5, 5, 7, 8),
        f"f32:{layout}",
        [post.Sum(scale=0.5), post.Eltwise("relu"), post.ScaleShift()],
    )
    check(convolution(shape, 6, 3, spec, padding=1), directions=WAYS)
    check(convolution(shape, 6, 3, spec, padding=1, post_ops=post_ops), directions=WAYS[:1])


@pytest.mark.parametrize("direction", WAYS)
def test_it_is_chosen_where_it_saves_time_or_is_asked_for(direction):
    def chosen(shape, spec="f32:nhwc", **options):
        with gpu.pretending(132):
            return adapter.primitive(convolution(shape, shape[1], 3, spec, **options), direction, "cuda").impl

    large, small = (64, 256, 28, 28), (1, 256, 7, 7)
    assert chosen(large) == chosen(small, algorithm="winograd") == "winograd:cuda"
    assert chosen(small) == chosen((64, 3, 28, 28)) == chosen((1, 64, 4000, 4000)) == "gemm:cuda"
    assert chosen(large, algorithm="direct") == chosen(large, stride=2) == chosen(large, "f16:nhwc") == "gemm:cuda"


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_a_narrow_result_is_written_but_its_gradient_is_refused(dtype):
    problem = convolution((1, 2, 5, 5), 3, 3, "f32:nchw", algorithm="winograd", dtype=dtype)
    check(problem, directions=WAYS[:1])
    for direction in WAYS[1:]:
        assert adapter.explain(problem, direction, "cuda") == [
            ("winograd:cuda", "what it multiplies is not all f32"),
            ("gemm:cuda", None),
        ]
