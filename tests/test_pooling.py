from itertools import product

import numpy as np
import pytest
from harness import ONLY_ISA, activation_tags, cases, check, desc, every_backend, implementations, run, storing, using
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import adapter
from adapter import MemoryDesc, Pooling, ops
from adapter.engines.cpu.library import chosen_isa, supported_isas
from adapter.primitives.pooling import ALGORITHMS

SMALL = [
    ((1, 19, 7, 9), {"kernel": 3, "stride": 2, "padding": 1}),
    ((1, 70, 3, 4), {"kernel": 2, "stride": 1, "padding": ((0, 1), (1, 0))}),
    ((2, 5, 6, 6), {}),
    ((1, 3, 5, 7), {"output_size": (3, 4)}),
]
LARGER = [
    ((2, 40, 57, 61), {"kernel": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    ((1, 9, 3, 9000), {"kernel": (2, 3), "stride": (1, 2), "padding": (0, 1), "dilation": (1, 3)}),
    ((1, 8, 9, 20, 21), {"kernel": 3, "stride": (1, 2, 2), "padding": 1}),
    ((3, 1100, 3, 3), {}),
    ((1, 5, 70, 75), {"output_size": (2, 2)}),
    ((1, 5, 40, 41), {"kernel": (3, 41), "stride": 2, "padding": (1, 0)}),
    ((70, 33, 4, 5), {"kernel": 2, "stride": 1}),
    ((1, 50, 40, 41), {"kernel": 7, "stride": 1, "padding": 3}),
    ((1, 17, 5, 30, 31), {"kernel": (3, 4, 5), "stride": (2, 3, 2), "padding": (1, 0, 2), "ceil_mode": True}),
    ((1, 8, 2, 9000), {"kernel": (1, 5), "stride": (1, 7), "padding": (0, 4)}),
    ((1, 2, 3, 40001), {"kernel": (1, 3), "stride": 2, "padding": (0, 1)}),
    ((50, 9, 5, 35), {"kernel": 2, "padding": 1, "ceil_mode": True}),
    ((1, 2, 4, 6, 66), {"kernel": 2}),
    ((2, 20, 70, 75), {}),
    ((1, 3, 90, 200), {"kernel": (30, 201), "stride": (7, 1), "padding": (5, 1)}),
    ((1, 16, 5, 17, 18), {"kernel": (2, 17, 18), "stride": 1}),
    ((2, 9, 70000), {"kernel": 300, "stride": 200, "padding": 100}),
    ((1, 24, 33, 41), {"kernel": 8}),
    ((1, 2, 300, 130), {"kernel": (2, 2), "dilation": (290, 120), "stride": 1}),
    ((2, 24, 5000), {"kernel": 7, "stride": 2, "padding": 3, "ceil_mode": True}),
    ((1, 72, 19, 30, 30), {"kernel": 3, "stride": (2, 3, 3), "padding": 1}),
]


@pytest.mark.parametrize(
    ("case", "tag", "algorithm"),
    cases(
        SMALL,
        ["nchw", "nhwc", "nChw16c"],
        ["max", "avg_exclude_padding"],
        emulated=lambda case, tag, algorithm: (
            case is SMALL[0] or (tag, algorithm) in [("nhwc", "max"), ("nchw", "avg_exclude_padding")]
        ),
    ),
)
def test_small_problems(case, tag, algorithm):
    shape, options = case
    check(Pooling(desc(shape, f"f32:{tag}"), algorithm, **options))


@pytest.mark.parametrize(
    ("dtype", "tag"),
    cases(
        ["bf16", "f16", "s32", "s16", "s8", "u8"],
        ["ncw", "nwc"],
        emulated=lambda *case: case in [("bf16", "ncw"), ("s32", "ncw"), ("u8", "nwc")],
    ),
)
def test_types(dtype, tag):
    for algorithm, kernel in [("max", 3), ("avg_include_padding", 2), ("max", 33), ("avg_include_padding", 33)]:
        check(Pooling(desc((1, 19, 35), f"{dtype}:{tag}"), algorithm, kernel, 8, 1))


@pytest.mark.parametrize("layout", [0, 1, 2])
@pytest.mark.parametrize(("shape", "options"), LARGER)
def test_more_than_one_tile(shape, options, layout):
    src = desc(shape, f"f32:{activation_tags(len(shape))[layout]}")
    for algorithm in ALGORITHMS[:2]:
        check(Pooling(src, algorithm, **options), streams=[False, True])


@st.composite
def problems(draw):
    rank = draw(st.integers(1, 3))

    def per_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    shape = (draw(st.integers(0, 3)), draw(st.integers(1, 70)), *per_axis(1, (60, 20, 7)[rank - 1]))
    dtype = draw(st.sampled_from(["f32", "f32", "bf16", "f16", "s32", "s8", "u8"]))
    src = desc(shape, f"{dtype}:{draw(st.sampled_from(activation_tags(rank + 2)))}")
    algorithm = draw(st.sampled_from(ALGORITHMS))
    options = {"return_indices": algorithm == "max" and draw(st.booleans())}
    if draw(st.integers(0, 4)) == 0:
        return Pooling(src, algorithm, output_size=per_axis(1, 8), **options)
    kernel = per_axis(1, (40, 5, 3)[rank - 1])
    options |= {name: draw(st.booleans()) for name in ("ceil_mode", "keep_last_window", "divide_by_kernel")}
    options |= {"dilation": per_axis(1, draw(st.sampled_from([1, 3]))), "zero_point": 7 * src.dtype.is_integer}
    padding = [(draw(st.integers(0, k - 1)), draw(st.integers(0, k - 1))) for k in kernel]
    try:
        return Pooling(src, algorithm, kernel, per_axis(1, 4), padding, **options)
    except adapter.InvalidArgument:
        assume(False)


@given(problems(), st.integers(0, 999))
def test_random_problems(problem, seed):
    given_inputs = {}
    if seed % 2 and problem.algorithm == "max":  # ties, and where they exist, NaN and -inf
        choices = [0, 1, 1, 2, *([np.nan, -np.inf, -np.inf] if problem.src.dtype.is_float else [])]
        given_inputs["src"] = np.random.default_rng(seed).choice(choices, problem.src.shape)
    check(problem, seed=seed, **given_inputs)


@pytest.mark.kernels
@every_backend
@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
def test_known_values(tag, backend):
    def tensor(values, dtype=np.float32):
        planes = np.broadcast_to(np.array(values, dtype), (1, 2, *np.shape(values)))
        return adapter.reorder(planes, tag)

    with using(backend):
        assert ops.max_pool(tensor(np.ones((6, 7))), 1, 2, ceil_mode=True).shape == (1, 2, 3, 4)
        values, indices = ops.max_pool(tensor([[1, np.nan, -np.inf, -np.inf]] * 2), 2, return_indices=True)
        np.testing.assert_array_equal(values.numpy()[0, 1], [[np.nan, -np.inf]])
        assert indices.numpy()[0, 1].tolist() == [[1, 2]]
        pooled = ops.max_pool(tensor(np.arange(24).reshape(4, 6) - 12, np.int8), 2)
        assert pooled.numpy()[0, 1].ravel().tolist() == [-5, -3, -1, 7, 9, 11]
        assert ops.avg_pool(tensor([[1, 2, 2, 3]], np.uint8), (1, 2)).numpy()[0, 1].tolist() == [[2, 2]]
        assert ops.avg_pool(tensor([[2**31 - 1] * 2], np.int32), None).numpy()[0, 1].item() == 2**31 - 1

        source = tensor(np.arange(289).reshape(17, 17))
        problem = Pooling(source.desc, "max", kernel=17)
        workspace = adapter.primitive(problem, "forward_training")(src=source)["workspace"]
        gradient = adapter.primitive(problem, "backward")(diff_dst=tensor([[1]]), workspace=workspace)["diff_src"]
        assert np.flatnonzero(gradient.numpy()[0, 1]).tolist() == [288]


@every_backend
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_a_mean_of_a_million_values_stays_accurate(layout, backend):
    size = 60 if backend == "ref" else 1000
    x = np.full((1, 2, size, size) if layout == "NCHW" else (1, size, size, 2), 0.1, np.float32)
    with using(backend):
        np.testing.assert_allclose(ops.avg_pool(x, None, layout=layout).ravel(), [0.1, 0.1], rtol=1e-6)


@every_backend
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_an_integer_mean_of_extreme_values_does_not_wrap(dtype, layout, backend):
    for extreme in (np.iinfo(dtype).min, np.iinfo(dtype).max):
        x = np.full((1, 9, 35, 35) if layout == "NCHW" else (1, 35, 35, 9), extreme, dtype)
        with using(backend):
            assert ops.avg_pool(x, None, layout=layout).ravel().tolist() == [extreme] * 9


def test_same_padding_puts_the_odd_one_after():
    x = np.arange(6, dtype=np.float32).reshape(1, 1, 6)
    assert ops.max_pool(x, 3, 2, "same").ravel().tolist() == [2, 4, 5]
    assert ops.max_pool(x, 3, 2, "valid").ravel().tolist() == [2, 4]


def test_each_convention_for_the_last_window():
    x = np.ones((1, 1, 4), np.float32)

    def pooled(kernel, stride, **options):
        problem = Pooling(desc(x.shape), "avg_include_padding", kernel, stride, ceil_mode=True, **options)
        return adapter.primitive(problem)(src=x)["dst"].numpy().ravel().tolist()

    assert pooled(3, 2) == [1, 1]
    assert pooled(3, 2, divide_by_kernel=True) == pytest.approx([1, 2 / 3])
    assert len(pooled(1, 2)) == 2
    assert len(pooled(1, 2, keep_last_window=True)) == 3


@settings(max_examples=settings().max_examples // 3)
@given(st.data())
def test_sliding_windows_over_several_tiles(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    (kernel, stride), tag = (
        pick((2, 1), (2, 2), (3, 1), (3, 2), (3, 3), (4, 4), (5, 1), (5, 3), (3, 4), (8, 2)),
        pick("nchw", "nhwc", "nChw8c", "nChw16c"),
    )
    shape = (pick(1, 2), *pick((16, 9, 700), (64, 40, 33), (21, 8, 8), (48, 300, 9)))
    padding, algorithm = (
        [(pick(0, 1), pick(0, kernel - 1)) for _ in "hw"],
        pick("max", "avg_include_padding", "avg_exclude_padding"),
    )
    options = {"ceil_mode": pick(False, True), "return_indices": algorithm == "max" and pick(False, True)}
    src = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    src.flat[:: pick(997, src.size)] = pick(np.nan, -np.inf, 0) if algorithm == "max" else 0
    with storing(pick(True, False)):
        check(Pooling(MemoryDesc(shape, "f32", tag), algorithm, kernel, stride, padding, **options), src=src)


@pytest.mark.kernels
@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw16c"])
@pytest.mark.parametrize(
    ("algorithm", "window"),
    [
        ("max", (3, 2, 1)),
        ("max", (5, 2, 2)),
        ("max", (1, 2)),
        ("avg_exclude_padding", (5, 2, 2)),
        ("avg_include_padding", ()),
    ],
)
def test_whole_vectors(tag, algorithm, window):
    check(Pooling(MemoryDesc((1, 32, 3, 7), "f32", tag), algorithm, *window))


@pytest.mark.parametrize("tag", ["ncdhw", "ndhwc", "nCdhw8c"])
def test_a_workspace_of_noise_writes_nothing_outside_the_gradient(tag):
    problem = Pooling(MemoryDesc((1, 9, 4, 50, 51), "f32", tag), "max", (2, 5, 5), 2, 1)
    shape = problem.arguments(adapter.Direction.backward)[0]["diff_dst"].shape
    inputs = {"diff_dst": np.ones(shape), "workspace": np.random.default_rng(0).integers(0, 256, shape)}
    for impl in implementations(problem, "backward"):
        for at_end in (False, True):
            assert np.isfinite(run(problem, "backward", impl, inputs, at_end)["diff_src"]).all()


@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw8c"])
@pytest.mark.parametrize("window", [(), (8,), (9, 1, 4), (16,), (20, 4)])
def test_the_widest_vectors_are_chosen(tag, window):
    for algorithm, direction in product(ALGORITHMS[:2], ["forward_inference", "backward"]):
        chosen = adapter.primitive(Pooling(MemoryDesc((2, 32, 32, 32), "f32", tag), algorithm, *window), direction)
        fills_block = tag == "nChw8c" and chosen.impl.endswith("avx2")
        assert chosen.impl.endswith(supported_isas()[0]) or fills_block


@pytest.mark.parametrize(
    ("algorithm", "stride", "kernel", "before", "width"),
    cases(ALGORITHMS[::2], [1, 2], [2, 3], [0, 1], [32, 33, 67], emulated=lambda *case: case[3:] == (case[2] - 2, 33)),
)
def test_strips_mask_the_neighbouring_rows(algorithm, stride, kernel, before, width):
    problem = Pooling(MemoryDesc((1, 2, 7, width), "f32"), algorithm, kernel, stride, [(before, 0), (before, 1)])
    assert adapter.primitive(problem, "backward").impl.startswith("strips")
    shape = problem.arguments(adapter.Direction.backward)[0]["diff_dst"].shape
    src, diff_dst = (np.random.default_rng(0).normal(size=each) for each in (problem.src.shape, shape))
    src[0, 0, 2:4, [0, -1]] = diff_dst[0, 0, 1, [0, -1]] = np.inf
    for seed in (0, 3):
        check(problem, seed=seed, src=src, diff_dst=diff_dst)


def test_an_outranked_implementation_still_runs_by_name():
    x = np.random.default_rng(0).normal(size=(1, 16, 3, 50)).astype(np.float32)
    problem = Pooling(MemoryDesc(x.shape, "f32"), "max", (1, 33), 1)
    chosen, named = (adapter.primitive(problem, impl=name) for name in (None, "wide"))
    assert (chosen.impl[:6], named.impl[:4]) == ("planes", "wide")
    np.testing.assert_array_equal(chosen(src=x)["dst"].numpy(), named(src=x)["dst"].numpy())


@pytest.mark.parametrize("tag", ["nchw", "nhwc"])
@pytest.mark.parametrize("window", [(2, 1), (3, 1, 1), (3, 2, 1), (5, 3), ((1, 5), 1, (0, 2)), ()])
def test_one_nan_is_found_wherever_it_lies(tag, window):
    """The kernels look for NaN only once in each tap that windows share."""
    shape, step = (1, 83, 8, 35), 37
    problem = Pooling(MemoryDesc(shape, "f32", tag), "max", *window)
    kernels = [name for name in implementations(problem, "forward_inference") if not name.endswith(":cuda")]
    for i, (y, x) in enumerate(product(range(8), (0, 1, 16, 33, 34))):
        src = np.ones(shape, np.float32)
        src[0, i * step % 83, y, x] = np.nan
        expected, *results = (
            run(problem, "forward_inference", name, {"src": src})["dst"] for name in ("ref", *kernels)
        )
        for name, result in zip(kernels, results, strict=True):
            np.testing.assert_array_equal(result, expected, name)


@pytest.mark.kernels
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(5, 1, 2), (5, 2, 0)])
def test_nan_is_found_anywhere_in_a_single_line(kernel, stride, padding):
    problem = Pooling(desc((1, 16, 25), "f32:nCw16c"), "max", kernel, stride, padding)
    for column in range(26):  # and last, nowhere
        src = np.random.default_rng(column).normal(size=(1, 16, 25)).astype(np.float32)
        src[0, 3, column : column + 1] = np.nan
        check(problem, directions=["forward_inference"], src=src)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_a_global_maximum_scatters_plane_by_plane(dtype):
    problem = Pooling(desc((2, 3, 6, 7), dtype), "max")
    assert adapter.primitive(problem, "backward", engine="cpu").impl.startswith("scatter")
    check(problem)


@pytest.mark.parametrize(
    ("channels", "algorithm", "stream"),
    cases(
        [32, 80, 83, 96, 105, 112, 127], ALGORITHMS[::2], [False, True], emulated=lambda *case: case[::2] == (112, True)
    ),
)
def test_pixels_of_several_vectors(channels, algorithm, stream, stores):
    src = MemoryDesc((1, channels, 5, 5), "f32", "nhwc")
    for window in ((3, 2, 1), ()):
        check(Pooling(src, algorithm, *window))


@pytest.mark.parametrize("stream", [True])
@pytest.mark.parametrize(
    ("channels", "algorithm"),
    cases([128, 147, 192, 256, 303, 320], ALGORITHMS[::2], emulated=lambda *case: case == (256, "max")),
)
def test_pixels_that_fill_the_registers(channels, algorithm, stores):
    shape = (1, channels, 4, 5)
    for window in ((2, 2), (3, 2, 1), (4, 2, 1)):
        problem = Pooling(MemoryDesc(shape, "f32", "nhwc"), algorithm, *window)
        check(problem, directions=["forward_inference"])
        for channel in range(0, channels * (algorithm == "max" and not ONLY_ISA), 16):
            src = np.ones(shape, np.float32)
            src[0, channel, 1, 2] = np.nan
            check(problem, directions=["forward_inference"], src=src)


@pytest.mark.parametrize("stream", [True])
@pytest.mark.parametrize(
    ("window", "algorithm"),
    cases(
        [(2, 1, 0), (2, 2, 0), (3, 1, 1), (3, 2, 1), (3, 3, 1)],
        ALGORITHMS[::2],
        emulated=lambda window, algorithm: window == (3, 2, 1),
    ),
)
def test_gradients_of_pixels_a_power_of_two_apart_stream_in_bursts(window, algorithm, stores):
    for shape in [(1, 128, 4, 9)] + [(2, 384, 9, 14)] * (not ONLY_ISA):
        check(Pooling(desc(shape, "f32:nhwc"), algorithm, *window))


@pytest.mark.parametrize(
    ("channels", "algorithm", "stream"),
    cases([64, 80, 176], ALGORITHMS, [False, True], emulated=lambda *case: case == (80, "max", False)),
)
def test_dense_windows_slide_along_long_pixels(channels, algorithm, stream, stores):
    shape = (1, channels, 3, 10) if channels == 80 else (2, channels, 13, 15)
    problem = Pooling(desc(shape, "f32:nhwc"), algorithm, 3, 1, 1)
    check(problem)
    for channel in (0, 63, -1):
        src = np.ones(shape)
        src[0, channel, 1, 4] = np.nan
        check(problem, src=src)


@pytest.mark.parametrize(
    ("channels", "spec", "algorithm"),
    cases(
        [16, 21, 40, 48, 64, 70, 105],
        ["f32:nhwc", "f32:nChw16c", "bf16:nChw8c", "f16:nhwc"],
        ALGORITHMS,
        emulated=lambda *case: case[:2] in [(105, "f32:nhwc"), (70, "f32:nChw16c")] and case[2] != ALGORITHMS[1],
    ),
)
def test_small_planes_are_pooled_from_lists(channels, spec, algorithm):
    src = np.random.default_rng(0).normal(size=(1, channels, 5, 7))
    src[0, -1, 2, 3] = np.nan if algorithm == "max" else 0
    for window in [(3, 2, 1), ((2, 3), (2, 4))]:
        problem = Pooling(desc(src.shape, spec), algorithm, *window)
        for direction in ("forward_inference", "backward"):
            # On four lanes, a list scatters the maxima of eight taps at most, and a block of bf16 stays packed.
            is_scattered = (algorithm, direction, window[0]) == ("max", "backward", 3)
            has_rival = chosen_isa().lanes == 4 and (is_scattered or (direction != "backward" and "bf16" in spec))
            assert adapter.primitive(problem, direction, engine="cpu").impl.startswith("listed") != has_rival
        check(problem, src=src)


@pytest.mark.parametrize("channels", [3, 21, 43, 90])
@pytest.mark.parametrize("spec", ["f32:nChw16c", "bf16:nChw8c", "f32:nChw64c"])
def test_lists_zero_the_padding_of_every_image(channels, spec):
    for algorithm in ("max", "avg_exclude_padding"):
        check(Pooling(desc((7, channels, 4, 5), spec), algorithm, 2))


@pytest.mark.parametrize(
    ("dtype", "tag", "channels"),
    cases(
        ["u8", "s8", "bf16"],
        ["nhwc", "nChw4c", "nChw16c", "nchw"],
        [3, 16, 70, 300],
        emulated=lambda *case: case in [("s8", "nChw4c", 3), ("u8", "nhwc", 70), ("bf16", "nhwc", 3)],
    ),
)
def test_narrow_types_stay_packed(dtype, tag, channels):
    src = desc((1, channels, 3, 35 if channels < 70 else 11), f"{dtype}:{tag}")
    for algorithm, window in product(["max", "avg_include_padding"], [(3, 1, 1), (2, 2)]):
        problem = Pooling(src, algorithm, *window, zero_point=101 * src.dtype.is_integer)
        check(problem, directions=["forward_inference"])


@pytest.mark.parametrize("tag", ["ncw", "nwc"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_mean_of_bytes_rounds_ties_to_even_and_their_neighbours_away(dtype, tag):
    low = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max)[:, None, None]
    for taps in [*range(1, 257, 5), 254, 255, 257]:
        raised = np.arange(taps // 2 - 1, taps // 2 + 2).clip(0)[:, None]
        src = (low + (np.arange(taps) < raised)).astype(dtype)
        expected = np.rint(src.sum(2, keepdims=True) / taps)
        problem = Pooling(desc(src.shape, f"{'u8' if dtype is np.uint8 else 's8'}:{tag}"), "avg_exclude_padding")
        for impl in implementations(problem, "forward_inference"):
            if not impl.endswith(":cuda"):
                result = run(problem, "forward_inference", impl, {"src": src})["dst"]
                np.testing.assert_array_equal(result, expected, f"{impl} over {taps}")


@every_backend
def test_a_maximum_orders_every_bf16(backend):
    first = np.arange(1 << 16, dtype=np.uint16)
    bits = np.stack([first, first[::-1], np.random.default_rng(0).permutation(first)]).reshape(3, 1024, 64)
    for pair in (bits[:2], bits[::2], bits[:1]):
        x = np.moveaxis(pair, 0, 1).copy().view(bfloat16)
        with using(backend), np.errstate(invalid="ignore"):
            result = ops.max_pool(x, None, layout="NWC").astype(np.float32)
            np.testing.assert_array_equal(result, x.astype(np.float32).max(1, keepdims=True))


@pytest.mark.parametrize("tag", ["ncw", "nwc"])
@pytest.mark.parametrize("kernel", [2, 65, 300])
def test_a_mean_of_s32_is_exact_over_their_whole_range(kernel, tag):
    src = np.random.default_rng(0).integers(-(2**31), 2**31, (1, 19, 600))
    src[0, :2] = [[-(2**31)], [2**31 - 1]]
    check(Pooling(desc(src.shape, f"s32:{tag}"), "avg_exclude_padding", kernel), src=src)


@pytest.mark.parametrize("channels", [6, 12, 24])
def test_dilated_windows_that_step_backwards_read_nothing_past_the_end(channels):
    problem = Pooling(desc((1, channels, 3), "u8:nwc"), "max", 3, 1, [(4, 1)], dilation=3)
    check(problem)


def test_lists_still_take_bf16_by_name():
    x = adapter.reorder(np.random.default_rng(0).normal(size=(1, 40, 5, 7)).astype(np.float32), "nhwc", dtype="bf16")
    chosen, named = (adapter.primitive(Pooling(x.desc, "max", 3, 2, 1), engine="cpu", impl=i) for i in (None, "listed"))
    assert (chosen.impl[:8], named.impl[:6]) == ("channels", "listed")
    np.testing.assert_array_equal(chosen(src=x)["dst"].numpy(), named(src=x)["dst"].numpy())


@pytest.mark.parametrize(
    ("shape", "window", "dtype"),
    cases(
        [(1, 3, 4, 5), (3, 701, 2, 2), (2, 130, 13, 13), (1, 9, 3, 4, 7), (1, 37, 300), (1, 5, 62, 61)],
        [(2, 2, 0), (3, 2, 1), (5, 4, 2)],
        ["f32", "bf16"],
        emulated=lambda shape, window, dtype: shape == (1, 3, 4, 5) and window == (3, 2, 1),
    ),
)
def test_small_planes_scatter_their_gradients_together(shape, window, dtype):
    kernel, stride, padding = window
    problem = Pooling(desc(shape, dtype), "max", kernel=kernel, stride=stride, padding=padding)
    if shape[-1] <= 7 and ONLY_ISA != "cuda":  # with longer rows, it depends on the processor
        assert any(name.startswith("scatter") for name in implementations(problem, "backward"))
    check(problem)


@pytest.mark.parametrize(
    ("shape", "stride"), [((1, 90, 7, 7), 4), ((1, 300, 9), 9), ((1, 4, 9), 2**31 - 1), ((1, 4, 12, 20), 2**30)]
)
def test_a_window_past_the_input_sends_its_gradient_nowhere(shape, stride):
    problem = Pooling(desc(shape), "max", kernel=2, stride=stride, ceil_mode=True, keep_last_window=True)
    forward = adapter.primitive(problem, "forward_training")(src=np.ones(shape, np.float32))
    ones = np.ones(forward["dst"].shape, np.float32)
    gradient = adapter.primitive(problem, "backward")(diff_dst=ones, workspace=forward["workspace"])["diff_src"]
    expected = np.zeros(shape, np.float32)
    expected[(..., *[slice(None, None, stride)] * (len(shape) - 2))] = 1
    np.testing.assert_array_equal(gradient.numpy(), expected)


@every_backend
@pytest.mark.parametrize("is_global", [True, False])
def test_a_long_integer_mean_just_past_a_tie(backend, is_global):
    count = 2**18 + 1  # the mean is 100.500002, which f32 would round to the tie
    x = np.full((1, 1, count + (not is_global)), 100, np.uint8)
    x[..., 1 : count // 2 + 2] = 101
    with using(backend):
        assert (ops.avg_pool(x, count, 1) == 101).all()
