import numpy as np
import pytest
from harness import activation_tags, cases, check, desc, every_backend, using
from hypothesis import given
from hypothesis import strategies as st

import adapter
from adapter import LRN, ops
from adapter.engines.cpu.contest import TRIAL


@pytest.mark.parametrize(
    ("case", "tag", "within"),
    cases(
        [("f32", 5, 0.75), ("f32", 4, 0.6), ("bf16", 3, 0.75), ("f16", 2, 2)],
        ["nchw", "nhwc", "nChw16c"],
        [False, True],
        emulated=lambda case, tag, within: case[1] == 5 or (tag == "nhwc" and not within),
    ),
)
def test_small_problems(case, tag, within):
    dtype, size, beta = case
    check(LRN(desc((1, 19, 4, 5), f"{dtype}:{tag}"), size, 2.0, beta, 1.5, within_channel=within))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("within", [False, True])
@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c", "nChw16c"])
@pytest.mark.parametrize("shape", [(2, 21, 47, 49), (1, 300, 7, 9), (1, 3, 200, 30), (1, 70, 2, 90), (2, 1, 9, 9)])
def test_more_than_one_tile(shape, tag, within, stream, stores):
    check(LRN(desc(shape, f"f32:{tag}"), 4, 2.0, within_channel=within))


@given(st.data(), st.integers(2, 5), st.integers(0, 999))
def test_random_problems(data, rank, seed):
    draw = data.draw
    shape = (draw(st.integers(0, 3)), draw(st.integers(1, 70)), *(draw(st.integers(1, 9)) for _ in range(rank - 2)))
    spec = f"{draw(st.sampled_from(['f32', 'f32', 'bf16', 'f16']))}:{draw(st.sampled_from(activation_tags(rank)))}"
    size, beta = (
        draw(st.integers(1, 7) | st.integers(1, 200)),
        draw(st.sampled_from([0.75, 0.75, 0, 0.5, 1, -0.3, 1.7])),
    )
    options = {"within_channel": rank in (3, 4) and draw(st.booleans()), "extra_before": draw(st.booleans())}
    check(LRN(desc(shape, spec), size, draw(st.sampled_from([0, 1e-4, 3])), beta, 0.7, **options), seed=seed)


@pytest.mark.parametrize("within", [False, True])
@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
def test_nan_stays_in_its_own_windows(tag, within):
    src = np.ones((1, 8, 4, 7))
    src[0, 7, 1, 6] = np.nan
    check(LRN(desc(src.shape, f"f32:{tag}"), 3, 1.0, k=1.5, within_channel=within), src=src)


@pytest.mark.kernels
@every_backend
@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
def test_known_values(tag, backend):
    def normalised(channels, *options):
        x = np.broadcast_to(np.float32(channels)[:, None, None], (1, len(channels), 1, 2))
        return ops.lrn(adapter.reorder(x, tag), *options).numpy()[0, :, 0, 1]

    with using(backend):
        np.testing.assert_allclose(normalised([1, 2, 3, 4], 3, 1, 1, 1), [0.375, 0.3529, 0.2812, 0.4286], atol=1e-4)
        np.testing.assert_allclose(normalised([1, 2], 2, 2, 1, 0), [1 / 5, 2 / 4], rtol=1e-6)
        # A running sum would have lost the small values after the large one.
        np.testing.assert_allclose(normalised([1e15, 1, 1, 1, 1], 3, 3, 0.75, 2)[2:4], 5**-0.75, rtol=2e-6)
        np.testing.assert_array_equal(normalised([np.inf, 1, 1], 3, 1, 0.75, 1)[:2], [np.nan, 0])


def test_what_the_kernels_refuse_still_has_an_answer():
    x = np.ones((1, 1, 3, 3, 3), np.float32)
    assert ops.lrn(x, 3, 1, 1, 0, within_channel=True)[0, 0, 1, 1, 1] == 1
    assert ops.lrn(x, 1, 1, 1, -3).ravel()[0] == -0.5


@pytest.mark.kernels
@pytest.mark.parametrize(("shape", "tag"), [((1, 6, 470), "ncw"), ((1, 70, 10), "nwc")])
def test_long_rows(shape, tag):
    for size in (3, 5):
        check(LRN(desc(shape, f"f32:{tag}"), size, 2.0, k=1.5))


@pytest.mark.parametrize(
    ("shape", "size"),
    cases(
        [(2, 32, 4099), (1, 80, 4161), (3, 2048, 32), (1, 48, 1376)],
        [3, 5, 7, 15],
        emulated=lambda shape, size: (shape, size) == ((1, 48, 1376), 5),
    ),
)
def test_blocks_that_lie_far_apart_go_one_at_a_time(shape, size):
    src = np.random.default_rng(0).normal(size=shape)
    src[0, 15, 5], src[-1, 16, -1], src[0, -1, 9] = np.nan, np.nan, np.inf
    streams = [False, True][: 2 * (size == 3)]
    check(LRN(desc(shape, "f32:nCw16c"), size, 2.0, k=1.5), src=src, streams=streams)


@pytest.mark.parametrize("size", [3, 5, 7, 9])
@pytest.mark.parametrize("direction", ["forward_inference", "backward"])
def test_each_way_through_blocks_gives_the_same_bits(size, direction, fresh_plans):
    step = adapter.primitive(LRN(desc((2, 80, 75), "f32:nCw16c"), size, 2.0, k=1.5), direction, "cpu")
    rng = np.random.default_rng(0)
    inputs = {
        name: adapter.reorder(rng.normal(size=step.descs[name].shape).astype("f"), step.descs[name])
        for name in step.inputs
    }
    assert len({tensor.data.tobytes() for _ in range(4 * TRIAL) for tensor in step(**inputs).values()}) == 1


@pytest.mark.parametrize(
    ("shape", "size"),
    cases(
        [(2, 33, 2), (1, 2, 40), (2, 17, 5), (1, 1031, 3), (2, 83, 49), (1, 200, 110)],
        [1, 2, 3, 5, 6, 31],
        emulated=lambda shape, size: shape == (2, 17, 5) and size in (5, 6),
    ),
)
def test_small_planes_are_one_line(shape, size):
    src = np.random.default_rng(0).normal(size=shape)
    src[0, -1, -1] = np.nan
    for extra_before in (False, True):
        check(LRN(desc(shape, "f32:ncw"), size, 2.0, k=1.5, extra_before=extra_before), src=src)


@pytest.mark.parametrize(
    ("channels", "size", "stream"),
    cases(
        [2, 3, 16, 24, 50, 99, 272, 1001],
        [3, 5, 7, 15, 17],
        [False, True],
        emulated=lambda channels, size, stream: channels == 24 and size in (5, 7) and stream,
    ),
)
def test_pixels_that_share_vectors_stay_apart(channels, size, stream, stores):
    src = np.random.default_rng(0).normal(size=(1, channels, 9000 // channels + 1))
    src[0, 0, 2], src[0, -1, -2] = np.nan, np.nan
    check(LRN(desc(src.shape, "f32:nwc"), size, 2.0, k=1.5), src=src)


@pytest.mark.parametrize(
    ("size", "tag", "plane"),
    cases(
        [3, 5, 9],
        ["nChw8c", "nChw16c", "nhwc"],
        [(1, 5), (2, 2), (3, 43), (31, 33)],
        emulated=lambda size, tag, plane: plane == (1, 5),
    ),
)
def test_whole_vectors(size, tag, plane):
    check(LRN(desc((1 + (plane != (1, 5)), 80, *plane), f"f32:{tag}"), size, 1.0))


@pytest.mark.parametrize("beta", [0.5, 1.0, 0.6])
@pytest.mark.parametrize("shape", [(37, 21, 3, 5), (3, 40, 13, 13), (7, 9, 13, 13)])
def test_small_planes_of_several_images_share_a_line(shape, beta):
    for dtype in ("f32", "bf16"):
        check(LRN(desc(shape, f"{dtype}:nchw"), 4, 0.5, beta), streams=[False, True])


@pytest.mark.parametrize("shape", [(2, 9, 27, 27), (1, 70, 64, 64), (1, 6, 17, 241)])
def test_large_planes(shape):
    check(LRN(desc(shape, "f32:nchw"), 5, 1.0), streams=[False, True])


def poisoned(shape):
    """A NaN and an infinity, at the ends of the channels, which must reach their own windows and no others."""
    src = np.random.default_rng(0).normal(size=shape)
    src[0, 0, -1], src[-1, -1, 0] = np.nan, np.inf
    return src


@pytest.mark.parametrize(
    ("channels", "size", "pixels"),
    cases(
        [1, 2, 5, 12],
        [2, 3, 4, 5, 7, 8, 9, 32],
        [48, 97, 1100],
        emulated=lambda channels, size, pixels: (channels, pixels) == (5, 97) and size in (2, 3, 5, 7, 9),
    ),
)
def test_planes_go_two_at_a_time(channels, size, pixels):
    src = poisoned((2, channels, pixels))
    for extra_before in {False, size % 2 == 0}:
        check(LRN(desc(src.shape, "f32:ncw"), size, 2.0, k=1.5, extra_before=extra_before), src=src)


@pytest.mark.parametrize("size", [2, 3, 4, 5, 7, 10, 19, 70])
@pytest.mark.parametrize(
    ("tag", "channels", "pixels"),
    [
        ("nwc", 8, 7),
        ("nwc", 24, 1501),
        ("nwc", 48, 1),
        ("nwc", 8688, 3),
        ("nwc", 8704, 2),
        ("nCw4c", 12, 301),
        ("nCw8c", 24, 3),
        ("nCw8c", 88, 403),
        ("nCw16c", 32, 77),
    ],
)
def test_channels_that_fill_vectors(tag, channels, pixels, size):
    src = poisoned((2, channels, pixels))
    for extra_before in {False, size % 2 == 0}:
        problem = LRN(desc(src.shape, f"f32:{tag}"), size, 2.0, k=1.5, extra_before=extra_before)
        check(problem, src=src, streams=[size == 5])


@pytest.mark.parametrize("size", [3, 4, 5, 7])
@pytest.mark.parametrize("direction", ["forward_inference", "backward"])
def test_cutting_the_channels_changes_no_bit(direction, size):
    problem = LRN(desc((1, 333, 150), "f32:ncw"), size, 2.0)
    src, diff_dst = np.random.default_rng(0).normal(size=(2, *problem.src.shape)).astype(np.float32)
    results = set()
    for threads in (1, 3, 7):
        with adapter.config(threads=threads):
            primitive = adapter.primitive(problem, direction)
            (result,) = primitive(src=src, **{"diff_dst": diff_dst} if direction == "backward" else {}).values()
            results.add(result.numpy().tobytes())
    assert len(results) == 1
