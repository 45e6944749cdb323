import numpy as np
import pytest
from harness import ISAS, activation_tags, check, desc, every_backend, using
from hypothesis import given
from hypothesis import strategies as st

import adapter
from adapter import BatchNorm, Binarization, Broadcast, Eltwise, PRelu, ScaleShift, Softmax, Sum, ops
from adapter.engines.reference.algorithms import FUNCTIONS
from adapter.primitives.algorithms import DEFAULTS

BOUNDS = {"bounded_relu": (1.5,), "clamp": (-1, 2)}
FLOATS = ["f32", "f32", "bf16", "f16"]


def problems_on(src):
    variances = {"variance": np.linspace(0.5, 2, src.shape[1])}
    yield Eltwise(src, "elu", 0.5), {}
    yield ScaleShift(src), {}
    yield PRelu(src), {}
    yield Binarization(src), {}
    yield Sum([src] * 3, [0.5, -1, 2]), {}
    yield BatchNorm(src, use_global_stats=True, use_scale_shift=True), variances
    yield BatchNorm(src, 0.01, use_scale_shift=True, fuse_bn_relu=True), {}
    yield Broadcast([src, desc((*src.shape[:2], *[1] * (src.ndim - 2)))], "multiply"), {}
    yield from ((Softmax(src, axis), {}) for axis in (1, -1))


@pytest.mark.kernels
@pytest.mark.parametrize("spec", ["f32:nchw", "bf16:nhwc", "f32:nChw16c"])
def test_small_problems(spec):
    for problem, inputs in problems_on(desc((2, 19, 3, 6), spec)):
        check(problem, directions=problem.directions[1:], **inputs)


@pytest.mark.parametrize("spec", [pytest.param("f32:nChw8c", marks=pytest.mark.kernels), "bf16:nChw8c", "f32:nChw4c"])
def test_blocks_of_half_a_vector(spec):
    for problem, inputs in problems_on(desc((2, 24, 3, 6), spec)):
        check(problem, directions=problem.directions[1:], **inputs)


@pytest.mark.parametrize(
    ("shape", "spec"),
    [
        pytest.param((2, 3, 35), "f32:nwc", marks=pytest.mark.kernels),
        ((2, 3, 1400), "f32:nwc"),
        ((2, 20, 213), "f32:nwc"),
        ((1, 31, 1), "f32:nwc"),
        ((1, 255, 19), "f32:nwc"),
        ((2, 8, 49), "bf16:nwc"),
        ((2, 16, 525), "f32:nCw8c"),
        ((2, 48, 2), "f32:ncw"),
        ((2, 37, 3), "f32:ncw"),
        pytest.param((2, 11, 7), "f32:ncw", marks=pytest.mark.kernels),
        ((2, 700, 15), "f32:ncw"),
        ((2, 21, 9), "f32:ncw"),
        ((2, 21, 17), "f32:ncw"),
        ((2, 100, 49), "f32:ncw"),
        ((1, 19, 255), "f16:ncw"),
        ((450, 10), "f32"),
    ],
)
def test_short_pixels_and_planes_adjoin_in_vectors(shape, spec):
    for problem, inputs in problems_on(desc(shape, spec)):
        check(problem, 1e-4, directions=problem.directions[1:], **inputs)


@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
@pytest.mark.parametrize("shape", [(2, 19, 71, 73), (3, 144, 8, 16), (2, 4200, 2, 3)])
def test_more_than_one_piece(shape, tag):
    for problem, inputs in problems_on(desc(shape, f"f32:{tag}")):
        check(problem, streams=[False, True], **inputs)


@st.composite
def images(draw, shape=None, types=FLOATS):
    shape = shape or (draw(st.integers(0, 5)), draw(st.integers(1, 70)), *draw(st.lists(st.integers(1, 9), max_size=3)))
    return desc(shape, f"{draw(st.sampled_from(types))}:{draw(st.sampled_from(activation_tags(len(shape))))}")


@given(images(), st.integers(0, 999))
def test_random_problems(src, seed):
    problem, inputs = list(problems_on(src))[seed % 10]
    check(problem, 1e-4, seed=seed, **inputs)


@given(images(), st.data())
def test_random_sums_of_mixed_layouts_and_types(first, data):
    types = [*FLOATS, "s8", "u8", "s16"]
    sources = [data.draw(images(first.shape, types)) for _ in range(data.draw(st.integers(1, 4)))]
    scales = [data.draw(st.sampled_from([1, 0.5, -2])) for _ in sources]
    check(Sum(sources, scales, data.draw(st.sampled_from([None, "f32", "s8"]))), rounded=True)


@pytest.mark.parametrize("spec", ["f32:nchw", "bf16:nhwc", "f32:nChw8c"])
@pytest.mark.parametrize(
    "small", [(3, 1, 11, 130), (19, 11, 130), (3, 19, 1, 1), (3, 1, 1, 130), (130,), (3, 1, 11, 1)]
)
def test_broadcasts_of_many_pieces(small, spec):
    for algorithm in ("add", "multiply"):
        check(Broadcast([desc((3, 19, 11, 130), spec), desc(small, "f32")], algorithm), 1e-4)


@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
@pytest.mark.parametrize("small", [(2, 16, 1, 1), (16, 1, 1), (1,)])
def test_a_plain_parameter_is_broadcast_as_it_is_spelt(small, tag):
    planned = adapter.primitive(Broadcast([desc((2, 16, 3, 5), f"f32:{tag}"), desc(small)], "add"), engine="cpu")
    assert planned._wanted == planned.descs


@pytest.mark.parametrize(("problem", "is_bound"), [(Eltwise, True), (Softmax, True), (BatchNorm, False)])
@pytest.mark.parametrize(("channels", "is_alike"), [(1, True), (3, False)])
def test_repeating_a_call_on_another_spelling(problem, is_bound, channels, is_alike, monkeypatch):
    src = desc((2, channels, 3, 5), "f32:nchw")
    planned = adapter.primitive(problem(src, *{Eltwise: ["abs"], Softmax: [2]}.get(problem, [])), engine="cpu")
    arguments = {
        name: adapter.empty(each) for name, each in (planned.descs | {"src": src.replace(format="nhwc")}).items()
    }
    for seed in range(3):
        values = np.random.default_rng(seed).standard_normal(src.shape, np.float32)
        adapter.reorder(values, out=arguments["src"])
        assert np.array_equal(planned(**arguments)["dst"].numpy(), planned(src=values)["dst"].numpy())
        if is_bound and is_alike:
            monkeypatch.setattr(planned, "_execute_bridged", None)


@pytest.mark.parametrize("spec", ["f32:nchw", "f32:nChw8c", "bf16:nChw16c"])
def test_images_of_one_pixel_are_rows(spec):
    for problem, inputs in problems_on(desc((70, 144, 1, 1), spec)):
        check(problem, 1e-4, directions=problem.directions[1:], **inputs)


@given(images(), st.data(), st.sampled_from(["add", "multiply"]))
def test_random_broadcasts(full, data, algorithm):
    shapes = [[data.draw(st.sampled_from([size] * odds + [1])) for size in full.shape] for odds in (5, 1)]
    small = desc(shapes[1][data.draw(st.integers(0, full.ndim)) :], data.draw(st.sampled_from(FLOATS)))
    check(Broadcast(data.draw(st.permutations([data.draw(images(shapes[0])), small])), algorithm), 1e-4)


@given(st.lists(st.integers(0, 6) | st.integers(0, 70), min_size=1, max_size=3), st.integers(0, 3), st.data())
def test_any_rank_and_axis(shape, more, data):
    src = desc([*shape, *[2] * more], data.draw(st.sampled_from(FLOATS)))
    if 2 <= src.ndim <= 5:
        src = data.draw(images(src.shape))
    if src.size:
        check(Softmax(src, data.draw(st.integers(-src.ndim, src.ndim - 1))))
    check(Eltwise(src, "logistic"))


@pytest.mark.kernels
@pytest.mark.parametrize("name", DEFAULTS)
def test_every_algorithm(name):
    values = np.float32([*np.linspace(-5, 5, 41), -1.5, 1.5, np.nan])
    problem = Eltwise(desc(values.shape), name, *BOUNDS.get(name, ()))
    check(problem, directions=["forward_inference"], src=values)
    check(problem, directions=["backward"], src=np.nan_to_num(values))


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("count", [pytest.param(300, marks=pytest.mark.kernels), 300_000])
@pytest.mark.parametrize(("name", "ulps"), [("exp", 2), ("tanh", 4), ("logistic", 4), ("soft_relu", 4), ("elu", 3)])
def test_functions_are_within_a_few_ulp(name, ulps, count, isa):
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, count), np.linspace(0, 110, count), [np.inf, np.nan]])
    x = np.float32([sizes, -sizes])
    with using(isa), np.errstate(all="ignore"):
        actual, exact = ops.eltwise(x, name), FUNCTIONS[name](x.astype(float), 1, 0)
        rounded = exact.astype(np.float32)
    if isa == "cuda":  # it flushes subnormals
        normal = ~((np.abs(x) < 2**-126) | (np.abs(rounded) < 2**-126))
        actual, exact, rounded = actual[normal], exact[normal], rounded[normal]
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    assert (np.abs(actual[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))).max() <= ulps


@every_backend
def test_known_values(backend):
    limits = np.float32([-np.inf, np.inf, np.nan])
    with using(backend):
        for name in ("relu", "swish", "gelu", "hardswish", "soft_relu"):
            np.testing.assert_array_equal(ops.eltwise(limits, name), [0, np.inf, np.nan])
        assert ops.relu(np.int32([-5, 2**31 - 1, 2**24 + 1])).tolist() == [0, 2**31 - 1, 2**24 + 1]
        assert ops.eltwise(np.int8([-128, -5, 7]), "relu", 0.5).tolist() == [-64, -2, 7]
        assert ops.sum([np.int32([2**24 + 1]), np.int32([2])]).item() == 2**24 + 3
        assert ops.sum([np.uint8([200]), np.uint8([100])]).item() == 255
        assert ops.softmax(np.float32([[1e30, 1e30, -np.inf, -1e30]])).tolist() == [[0.5, 0.5, 0, 0]]
        assert np.isnan(ops.softmax(np.float32([[1, np.nan, 2]]))).all()
        assert ops.binarize(np.float32([[1, 2, 3, np.nan]]), [0, 2, 2.5, 0]).data.tolist() == [[0b0101]]
        assert ops.multiply(np.float16([[1, 2]]), 3).tolist() == [[3, 6]]


@every_backend
def test_the_channels_of_a_shared_slope_are_added_before_they_are_rounded(backend):
    x, gradient = -np.ones((8192, 2), np.float32), np.zeros((8192, 2), np.float32)
    gradient[0], gradient[-1, 0] = [2**25, -(2**25)], 1
    with using(backend):
        step = adapter.primitive(PRelu(desc(x.shape), desc((1,))), "backward")
        assert step(src=x, diff_dst=gradient, slope=np.float32([0.1]))["diff_slope"].numpy() == -1


@every_backend
@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
@pytest.mark.parametrize("shape", [(2, 5, 3, 4), (2, 32, 3, 4), (3, 5, 70, 70)])
def test_the_mean_of_a_channel_with_an_infinity(shape, tag, backend):
    x = np.ones(shape, np.float32)
    x[0, :4, 0, 0], x[-1, 2, -1, -1] = [np.inf, -np.inf, np.inf, np.nan], -np.inf
    src = adapter.reorder(x, tag)
    with using(backend):
        results = adapter.primitive(BatchNorm(src.desc), "forward_training")(src=src)
    np.testing.assert_array_equal(results["mean"].data[:5], [np.inf, -np.inf, np.nan, np.nan, 1])
    np.testing.assert_allclose(results["variance"].data[:5], [np.nan] * 4 + [0], atol=1e-30)


@every_backend
@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
def test_batch_statistics_survive_a_large_mean(tag, backend):
    x = (np.random.default_rng(0).normal(size=(8, 3, 40, 40)) + 1e6).astype(np.float32)
    src, exact = adapter.reorder(x, tag), x.astype(float)
    with using(backend):
        results = adapter.primitive(BatchNorm(src.desc), "forward_training")(src=src)
    mean, variance = exact.mean((0, 2, 3), keepdims=True), exact.var((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(results["variance"].data, variance.ravel(), rtol=1e-5)
    np.testing.assert_allclose(results["dst"].numpy(), (exact - mean) / np.sqrt(variance + 1e-5), atol=1e-4)


@every_backend
@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
@pytest.mark.parametrize(
    "operation",
    [
        lambda x, y, **out: ops.eltwise(x, "tanh", **out),
        lambda x, y, **out: ops.prelu(x, 0.25, **out),
        lambda x, y, **out: ops.softmax(x, **out),
        lambda x, y, **out: ops.batch_norm(x, relu=True, **out),
        lambda x, y, **out: ops.sum([y, x, x], [1, 2, 3], **out),
        lambda x, y, **out: ops.multiply(y, x, **out),
    ],
)
def test_in_place(operation, tag, backend):
    x, y = (
        adapter.reorder(each, tag) for each in np.random.default_rng(0).random((2, 2, 20, 24, 24), np.float32) - 0.5
    )
    with using(backend):
        expected = operation(x, y).numpy()
        assert operation(x, y, out=x) is x
    np.testing.assert_array_equal(x.numpy(), expected)


X = np.ones((2, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.eltwise(X, "sigmoid"), "sigmoid.*logistic"),
        (lambda: ops.eltwise(X, "clamp", 0), "needs beta"),
        (lambda: ops.eltwise(X, "clamp", 2, 1), "above its upper bound"),
        (lambda: ops.eltwise(X, "tanh", 2), "takes no alpha"),
        (lambda: ops.eltwise(X.astype(np.int8), "tanh"), "tanh is s8"),
        (lambda: ops.relu(adapter.caffe2.Blob(X.astype(np.uint8), scale=0.5, zero_point=9)), "zero point"),
        (lambda: ops.prelu(X, [1, 2]), r"\(2,\).*\(3,\)"),
        (lambda: ops.softmax(X, 3), "axis 3"),
        (lambda: ops.batch_norm(X, mean=[0, 0, 0]), "both mean and variance"),
        (lambda: ops.batch_norm(X, scale=[1, 1]), r"\(2,\).*\(3,\)"),
        (lambda: ops.sum([X, X[:1]]), r"\(2, 3, 4\), \(1, 3, 4\)"),
        (lambda: ops.sum([X, X], [1]), "as many scales"),
        (lambda: ops.sum([]), "empty"),
        (lambda: ops.add(X, X[:, :2]), r"\(2, 3, 4\), \(2, 2, 4\) do not broadcast"),
        (lambda: ops.relu(X[:, 1:], out=X[:, :2]), "overlaps"),
    ],
)
def test_bad_input_names_the_cause(call, message):
    with pytest.raises(adapter.InvalidArgument, match=message):
        call()


@pytest.mark.parametrize("shape", [(2, 35, 17, 17), (1, 19, 55, 55), (3, 5, 1000), (1, 33, 4095), (2, 1, 258)])
def test_long_ragged_planes_adjoin_in_a_piece(shape):
    src = desc(shape)
    for problem in (PRelu(src), ScaleShift(src), BatchNorm(src, use_scale_shift=True, fuse_bn_relu=True)):
        check(problem, streams=[False, True])
