import numpy as np
import pytest
from harness import activation_tags, cases, check, desc, every_backend, holding, using
from hypothesis import given
from hypothesis import strategies as st

import adapter
from adapter import Concat, ROIPooling, Shuffle, ops

TYPES = ["f32", "f32", "bf16", "f16", "s32", "u8"]
shapes = st.tuples(st.integers(0, 3), st.integers(1, 40), st.lists(st.integers(1, 7), max_size=3)).map(
    lambda s: [*s[:2], *s[2]]
)


def any_layout(data, shape, types=TYPES):
    return desc(shape, f"{data.draw(st.sampled_from(types))}:{data.draw(st.sampled_from(activation_tags(len(shape))))}")


@given(shapes, st.lists(st.integers(0, 40), min_size=1, max_size=4), st.data())
def test_random_concats(shape, sizes, data):
    axis = data.draw(st.integers(0, len(shape) - 1) | st.just(1))
    check(Concat([any_layout(data, [*shape[:axis], size, *shape[axis + 1 :]]) for size in sizes], axis))


@given(shapes, st.integers(1, 5), st.data())
def test_random_shuffles(shape, groups, data):
    axis = data.draw(st.integers(0, len(shape) - 1) | st.just(1))
    shape[axis] *= groups
    check(Shuffle(any_layout(data, shape), groups, axis))


@pytest.mark.parametrize(
    ("shape", "tag", "stream"),
    cases(
        [(1, 48, 3, 7), (2, 144, 23, 25)],
        ["nchw", "nhwc", "nChw8c", "nChw16c"],
        [False, True],
        emulated=lambda shape, tag, stream: shape[0] == 1 and stream,
    ),
)
def test_each_layout(shape, tag, stream, stores):
    src = desc(shape, f"f32:{tag}")
    check(Shuffle(src, 3), directions=["forward_inference", "backward"])
    check(Shuffle(src, 2), directions=["forward_inference"])
    check(Shuffle(src, 4), directions=["forward_inference"])
    check(Concat([src, src]), directions=["forward_inference", "backward"])


@every_backend
def test_known_values(backend):
    halves = np.arange(48, dtype=np.float32).reshape(2, 1, 24, 1, 1)
    with using(backend):
        joined = ops.concat([holding(desc((1, 24, 1, 1), "f32:nChw16c"), half) for half in halves])
        assert joined.data.ravel().tolist() == list(range(48))
        assert ops.shuffle(np.int8([[0, 1, 2, 3, 4, 5]]), 2).tolist() == [[0, 3, 1, 4, 2, 5]]
        assert ops.concat([np.uint8([200]), np.float16([-0.5])], 0).tolist() == [200, -0.5]


WILD = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2**31, -(2**31), 2**63]


@pytest.mark.kernels
@pytest.mark.parametrize("algorithm", ["max", "bilinear"])
@pytest.mark.parametrize("spec", ["f32:nchw", "bf16:nhwc", "f32:nChw8c"])
def test_regions_with_wild_coordinates_stay_in_bounds(spec, algorithm):
    rois = np.random.default_rng(0).choice([0, 0.5, 1, 3, *WILD], (12, 5))
    rois[:, 0], rois[0] = 1, [0, 0, 0.25, 1, 1]
    check(
        ROIPooling(desc((2, 19, 4, 5), spec), desc(rois.shape), 2, 1, algorithm),
        directions=["forward_inference"],
        rois=rois,
    )


@given(st.data(), st.integers(1, 150), st.integers(0, 9), st.sampled_from(["max", "bilinear"]), st.integers(0, 999))
def test_random_regions(data, channels, count, algorithm, seed):
    rng = np.random.default_rng(seed)
    rois = np.column_stack(
        [rng.integers(0, 2, count), rng.integers(-2, 18, (count, 4)) * (1.5 if algorithm == "max" else 1 / 16)]
    )
    src = any_layout(data, (2, channels, *rng.integers(1, 12, 2)), TYPES[:4])
    check(
        ROIPooling(src, desc(rois.shape), tuple(rng.integers(1, 8, 2)), rng.choice([1, 0.5, 0.3]), algorithm), rois=rois
    )


@every_backend
def test_known_regions(backend):
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    with using(backend):
        pooled = ops.roi_pool(x, [[0, 0, 0, 3, 3], [0, 2.5, 2.5, 9, 9], [-1, 0, 0, 3, 3], [7, 0, 0, 3, 3]], 2)
        assert pooled.reshape(4, 4).tolist() == [[5, 7, 13, 15], [15, 0, 0, 0], [0] * 4, [0] * 4]
        assert ops.roi_pool(x, [[0, 0, 0, 1, 1]], 1, algorithm="bilinear").item() == 7.5
        assert ops.roi_pool(x, [[0, 0, 0, 1, 2]], 2, algorithm="bilinear").ravel().tolist() == [0, 3, 0, 0]


@every_backend
@pytest.mark.parametrize("batch", [2, -2, 0.5, np.nan, 1e30])
def test_a_batch_index_out_of_range_writes_nothing(batch, backend):
    out = np.zeros((2, 1, 1, 1), np.float32)
    with using(backend), pytest.raises(adapter.InvalidArgument, match="ROI 1 has batch index"):
        ops.roi_pool(np.ones((2, 1, 4, 4), np.float32), [[0, 0, 0, 1, 1], [batch, 0, 0, 1, 1]], 1, out=out)
    assert not out.any()


def test_bad_input_quotes_the_shapes():
    x = np.ones((2, 6, 4), np.float32)
    with pytest.raises(adapter.InvalidArgument, match=r"all but axis 1.*\(2, 6, 4\), \(2, 6, 3\)"):
        ops.concat([x, x[..., :3]])
    with pytest.raises(adapter.InvalidArgument, match=r"\(2, 6, 4\) does not divide into 4 groups"):
        ops.shuffle(x, 4)
    with pytest.raises(adapter.InvalidArgument, match=r"\(regions, 5\), not \(1, 4\)"):
        ops.roi_pool(x[None], [[0, 0, 1, 1]], 2)


def test_blobs_of_both_orders_join():
    x = np.arange(12, dtype=np.float32).reshape(1, 3, 2, 2)
    joined = ops.concat([adapter.caffe2.Blob(x.transpose(0, 2, 3, 1).copy(), "NHWC"), adapter.caffe2.Blob(x)])
    np.testing.assert_array_equal(joined.data, np.concatenate([x, x], 1).transpose(0, 2, 3, 1))
