from functools import partial
from itertools import permutations, product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from harness import (
    ONLY_ISA,
    call,
    cases,
    desc,
    every_backend,
    guarded,
    holding,
    implementations,
    planned,
    random_values,
    using,
)
from hypothesis import given
from hypothesis import strategies as st

import adapter
from adapter import DataType, MemoryDesc
from adapter.core.arrays import host_array, raw_bytes
from adapter.core.exchange import on_host
from adapter.engines.cpu.library import supported_isas
from adapter.engines.cpu.reorder import _tiles, same_bits
from adapter.engines.cpu.reorder_tiles import Move, Tile
from adapter.layout.loops import plan_loops
from adapter.layout.tag import plain_tag, spell

TYPES = ["f32", "bf16", "f16", "s32", "s16", "s8", "u8", "bin"]
TAGS = [tag for tag in (Path(__file__).parent / "format-tags.txt").read_text().split() if adapter.FormatTag(tag).rank]
SPECIAL = [np.nan, np.inf, -np.inf, -0.0, 0.5, 1.5, 2.5, -2.5, 65504, 65520, 1e-5, 5e-8, 1e-40, 2**31, -(2**31), 3e38]


def compare(src, dst, axis=None, quantized=False, seed=0):
    """Every kernel writes the very bytes that the reference does, padding included."""
    rng = np.random.default_rng(seed)
    values = np.array(random_values(src, rng))
    if src.dtype.is_float:
        with np.errstate(over="ignore"):
            values = np.asarray(values.astype(np.float32) * 100)
            values.reshape(-1)[::3] = rng.choice(SPECIAL, values.reshape(-1)[::3].size)
            values = values.astype(random_values(src, rng).dtype)
    problem = adapter.Reorder(src, dst, quantized, axis)
    arguments = {"src": holding(src, values, seed % 4 != 3)}
    if quantized:
        count = 1 if axis is None else src.shape[axis]
        arguments["scale"] = rng.uniform(0.1, 3, count).astype(np.float32)
        arguments["zero_point"] = rng.integers(0, 100, count, np.int32)
    results = {}
    for impl in ["ref", *implementations(problem, "forward_inference")]:
        step = planned(problem, "forward_inference", impl)
        out = call(step, arguments | {"dst": guarded(dst, seed % 4 != 3)}, seed % 4 != 3)["dst"]
        if dst.dtype.is_float:
            out.data[np.isnan(out.data)] = np.nan  # which NaN is not specified
        results[impl] = host_array(raw_bytes(out))
        np.testing.assert_array_equal(results[impl], results["ref"], f"{impl}: {problem}")


@pytest.mark.parametrize(("source", "target"), cases(TYPES, TYPES, emulated=lambda *pair: "f32" in pair))
def test_every_pair_of_types(source, target):
    if ONLY_ISA == "avx512" and (source, target) == ("s16", "f16"):
        pytest.skip("these values include ties, which Bochs rounds away from zero")
    compare(desc((1, 19, 3, 7), f"{source}:nchw"), desc((1, 19, 3, 7), f"{target}:nhwc"))
    compare(desc((77,), source), desc((77,), target))
    if "bin" not in (source, target) and "s" in (source[0] + target[0]).replace("u", "s"):
        compare(desc((2, 19, 5), f"{source}:nwc"), desc((2, 19, 5), f"{target}:nCw8c"), 1, True)


@pytest.mark.parametrize(
    ("channels", "tags"),
    cases(
        [1, 2, 3, 4, 5, 7, 16, 20, 35],
        [("nchw", "nhwc"), ("nhwc", "nchw"), ("nchw", "nChw16c"), ("nChw8c", "nhwc")],
        emulated=lambda channels, tags: channels == 35 or (channels in (2, 3, 4, 5) and set(tags) == {"nchw", "nhwc"}),
    ),
)
def test_channel_counts(channels, tags):
    for dtype in ("u8", "f32"):
        compare(desc((2, channels, 5, 7), f"{dtype}:{tags[0]}"), desc((2, channels, 5, 7), f"f32:{tags[1]}"))


@pytest.mark.parametrize("tag", TAGS)
def test_every_listed_tag(tag):
    shape = [3, 19, 18, 2, 3, 2][6 - adapter.FormatTag(tag).rank :] if tag[0] in "gG" else [19, 35, 2, 3, 2, 2]
    blocked = MemoryDesc(shape[: adapter.FormatTag(tag).rank], "s8" if "s8s8" in tag else "f32", tag)
    compare(MemoryDesc(blocked.shape, "f32"), blocked)
    compare(blocked, MemoryDesc(blocked.shape, "f32"))


@st.composite
def tags(draw, rank):
    blocks = st.tuples(st.integers(0, rank - 1), st.sampled_from([1, 2, 3, 4, 5, 8, 16]))
    order = tuple(draw(st.permutations(range(rank))))
    return spell(plain_tag(rank), order, tuple(draw(st.lists(blocks, max_size=3))))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.usefixtures("stores")
@given(st.data(), st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 999))
def test_any_two_formats(data, shape, seed):
    shape = [size if i < 3 else size % 4 + 1 for i, size in enumerate(shape)]
    src, dst = (MemoryDesc(shape, data.draw(st.sampled_from(TYPES)), data.draw(tags(len(shape)))) for _ in range(2))
    types = (src.dtype, dst.dtype)
    quantized = "bin" not in types and any(each.is_integer for each in types) and data.draw(st.booleans())
    if max(src.nbytes, dst.nbytes) < 1 << 22:
        compare(src, dst, data.draw(st.none() | st.integers(0, len(shape) - 1)) if quantized else None, quantized, seed)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("shape", "source", "target", "axis"),
    [
        ((2, 300, 17, 19), "f32:nchw", "f32:nhwc", None),
        ((2, 300, 17, 19), "f32:nhwc", "s8:nchw", 1),
        ((2, 300, 17, 19), "f32:nChw8c", "f32:nhwc", None),
        ((2, 300, 17, 19), "f16:nhwc", "f16:nChw16c", None),
        ((2, 3, 99, 101), "u8:nhwc", "f32:nchw", 1),
        ((2, 3, 99, 101), "f32:nchw", "u8:nhwc", 1),
        ((3, 20001), "f32:nc", "bf16:nc", None),
        ((3, 20001), "s8:nc", "f32:nc", 1),
        ((3, 20001), "u8:nc", "u8:nc", None),
        ((3, 20001), "f32:nc", "bin:nc", None),
        ((3, 700), "f32:nc", "f32:nC1024c", None),
        ((3, 3200, 2, 2), "f32:nchw", "f32:nChw16c", None),
        ((3, 3200, 2, 2), "f32:nchw", "s8:nChw16c", 1),
        ((301, 19, 3, 3), "u8:nhwc", "f32:nchw", 0),
        ((130, 70, 3, 3), "f32:oihw", "s8:OIhw4i16o4i_s8s8", 0),
        ((130, 70, 3, 3), "f32:oihw", "f32:hwio", None),
    ],
)
def test_more_than_one_tile(shape, source, target, axis, stream, stores):
    compare(desc(shape, source), desc(shape, target), axis, axis is not None)


simple_reorders = pytest.mark.parametrize(
    ("channels", "source", "target"),
    [
        (32, "f32:ncw", "f32:nCw16c"),
        (32, "f32:nCw16c", "f32:ncw"),
        (3, "u8:nwc", "f32:ncw"),
        (24, "f32:nCw8c", "f32:nwc"),
    ],
)


@pytest.mark.skipif(ONLY_ISA == "cuda", reason="only the CPU engine streams")
@pytest.mark.parametrize("stream", [True])
@simple_reorders
def test_half_of_a_result_is_streamed_and_half_kept(channels, source, target, stores):
    shape, halved = (20, channels, 300_007 // channels // 8), []

    def last_plan_wins(function, entrants):
        def call(plans, *arguments):
            halved.append(plans[-1].keeps_half)
            return function(plans[-1], *arguments)

        return call

    with (
        mock.patch("adapter.engines.cpu.reorder.stream_choices", return_value=[True, False]),
        mock.patch("adapter.engines.cpu.library.Contest", last_plan_wins),
    ):
        compare(desc(shape, source), desc(shape, target))
    assert halved and all(halved)


@pytest.mark.parametrize("source", ["f32", "u8"])
@pytest.mark.parametrize("channels", [2, 3, 4, 8, 16])
@pytest.mark.parametrize("stream", [True])
def test_short_rows_stream_within_their_bounds(channels, source, stores):
    for width in (4, 8, 12, 16, 24, 32):
        for tags in (("nwc", "ncw"), ("ncw", "nwc"), ("ncw", "nCw8c")):
            shape = (3, channels, width)
            compare(desc(shape, f"{source}:{tags[0]}"), desc(shape, f"f32:{tags[1]}"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("channels", "source"),
    cases([8, 17, 70], ["f32:nwc", "u8:nwc", "bf16:nCw16c"], emulated=lambda channels, source: source == "f32:nwc"),
)
def test_planes_that_start_anywhere_in_a_line(channels, source, stores):
    for width in (1025, 1103):
        compare(desc((1, channels, width), source), desc((1, channels, width), "f32:ncw"))


@pytest.mark.parametrize("stream", [True])
@pytest.mark.parametrize(
    ("channels", "source"),
    cases(
        [7, 8, 13, 16, 41, 200], ["f32", "u8", "bf16", "s32"], emulated=lambda *case: case in ((13, "u8"), (41, "f32"))
    ),
)
def test_rows_a_power_of_two_apart_stream_in_bursts(channels, source, stores):
    for width in [128] + [384, 1408] * (not ONLY_ISA):
        compare(desc((2, channels, width), f"{source}:nwc"), desc((2, channels, width), "f32:ncw"))


JOINED = ["f32", "bf16", "f16", "s8", "u8"]
each_joined_pair = pytest.mark.parametrize(
    ("source", "target", "stream"),
    cases(JOINED, JOINED, [False, True], emulated=lambda *case: case[2] == ("f32" in case) and "f16" not in case),
)


@each_joined_pair
def test_blocks_of_channels_join_into_lines(source, target, stores):
    for seed, tags in enumerate([("nwc", "nCw8c"), ("nCw16c", "nwc"), ("nCw8c", "nCw16c"), ("nwc", "nCw4c")]):
        src, dst = desc((1, 48, 19), f"{source}:{tags[0]}"), desc((1, 48, 19), f"{target}:{tags[1]}")
        for quantized in {False, "8" in source + target}:
            compare(src, dst, None, quantized, seed)


@each_joined_pair
def test_long_runs_start_and_end_anywhere_in_a_line(source, target, stores):
    for seed, length in [(0, 531), (3, 577)] + [(1, 512), (2, 40_001)] * (not ONLY_ISA):
        rows, spaced = MemoryDesc((3, length), target), MemoryDesc((3, length), source, strides=(length + 5, 1))
        for quantized in {False, "8" in source + target}:
            compare(spaced, rows, None, quantized, seed)


@every_backend
@pytest.mark.parametrize("source", JOINED)
@pytest.mark.parametrize(("target", "zero_point"), [("s8", -128), ("s8", 127), ("u8", 0), ("u8", 255)])
def test_a_zero_point_at_either_end_saturates(source, target, zero_point, backend):
    steps = np.tile([-1e38, -1e10, -4e4, *range(-400, 401), 4e4, 1e10, 1e38, np.nan], 2)
    with np.errstate(over="ignore"):
        values = adapter.reorder(steps.astype(np.float32) / 4, dtype=source)
        rounded = np.rint(np.nan_to_num(values.numpy().astype(np.float32) * 4)).astype(np.float64)
    limits = np.iinfo({"s8": np.int8, "u8": np.uint8}[target])
    with using(backend):
        result = on_host(adapter.reorder(values, dtype=target, scale=0.25, zero_point=zero_point))
    np.testing.assert_array_equal(result.data, np.clip(rounded + zero_point, limits.min, limits.max))


VIEWS = {
    "offset": lambda x: x[1:, 2:-1, :, 3:],
    "stepped": lambda x: x[:, ::2, ::3, ::2],
    "reversed": lambda x: x[::-1, ::-1, :, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:, :1, :, :1], x.shape),
    "transposed": lambda x: x.transpose(3, 1, 0, 2)[:, 1:],
}


@pytest.mark.kernels
@every_backend
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_gives_the_same_as_its_copy(name, backend):
    for dtype in (np.float32, np.int16, np.uint8):
        view = VIEWS[name](np.random.default_rng(0).integers(0, 200, (3, 9, 4, 21)).astype(dtype))
        with using(backend):
            for tag in ("nchw", "nhwc", "nChw8c"):
                stored = [on_host(adapter.reorder(each, tag)).data for each in (view, view.copy())]
                np.testing.assert_array_equal(*stored)
                np.testing.assert_array_equal(adapter.reorder(view, tag).numpy(), view)


@every_backend
@pytest.mark.parametrize("name", ["offset", "stepped", "reversed", "transposed"])
def test_a_strided_out_gets_its_elements_and_nothing_else(name, backend):
    whole, expected = np.full((2, 3, 9, 4, 21), -1, np.float16)
    source = np.random.default_rng(0).integers(0, 200, VIEWS[name](whole).shape).astype(np.float32)
    VIEWS[name](expected)[...] = source
    with using(backend):
        adapter.reorder(source, out=VIEWS[name](whole))
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.kernels
@every_backend
def test_known_values(backend):
    def converted(values, dtype, source=np.float32, **options):
        return on_host(adapter.reorder(np.array(values, source), dtype=dtype, **options)).data

    with using(backend):
        assert converted([1e-5, 0.333, 5e-8], "f16").view(np.uint16).tolist() == [0x00A8, 0x3554, 0x0001]
        assert converted([-129, 2.5, np.inf], "s8").tolist() == [-128, 2, 127]
        assert converted([2.25], "s8", scale=0.3).tolist() == [7]
        assert converted([np.nan, 0.5, 1.5], "u8", scale=1, zero_point=3).tolist() == [3, 3, 5]
        assert converted([2**31, -3e38, 2**31 + 256], "s32").tolist() == [2**31 - 1, -(2**31), 2**31 - 1]
        assert converted([2**31 + 256], "s32", zero_point=-1000).tolist() == [2**31 - 744]
        assert converted([2**24 + 1], "s32", np.int32).tolist() == [2**24 + 1]
        assert converted([70000, -70000], "s16", np.int32).tolist() == [32767, -32768]
        assert converted([0, 130], "f32", np.uint8, scale=0.5, zero_point=128).tolist() == [-64, 1]
        assert converted([1, 0, -1, np.nan, 2, 0, 0, 0, 3], "bin").tolist() == [0b10001, 1]
        assert converted([1 + 2**-8, 1 + 3 * 2**-8], "bf16").astype(float).tolist() == [1, 1 + 2**-6]


@every_backend
def test_every_half_precision_value_survives_a_round_trip(backend):
    for dtype in ("f16", "bf16"):
        every = adapter.from_buffer(np.arange(65536, dtype=np.uint16), MemoryDesc((65536,), dtype))
        with using(backend):
            wide = on_host(adapter.reorder(every, dtype="f32"))
            back = on_host(adapter.reorder(wide, dtype=dtype)).data
        numbers = ~np.isnan(wide.data)
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(wide.data, every.data.astype(np.float32))
        np.testing.assert_array_equal(back.view(np.uint16)[numbers], every.data.view(np.uint16)[numbers])


@every_backend
def test_s8s8_sums_follow_the_weights(backend):
    weights = np.arange(-7, 8, dtype=np.int8).reshape(5, 3, 1, 1)
    with using(backend):
        raw = host_array(raw_bytes(on_host(adapter.reorder(weights, "hwio_s8s8"))))
    assert raw[:16].view(np.int8).tolist() == [*weights[:, :, 0, 0].T.ravel(), 0]
    assert raw[16:].view(np.int32).tolist() == [2304, 1152, 0, -1152, -2304]


@every_backend
def test_empty_and_scalar_tensors(backend):
    with using(backend):
        assert adapter.convert(np.ones((0, 4, 5, 3), np.uint8), "NHWC", "NCHW", dtype="f32").shape == (0, 3, 4, 5)
        assert adapter.reorder(np.ones((0, 3, 4, 5), np.float32), "nChw8c").data.shape == (0, 1, 4, 5, 8)
        assert adapter.reorder(np.array(2.5, np.float32), dtype="s8").numpy() == 2


@pytest.mark.parametrize("shape", [(2, 1, 4, 4), (2, 8, 1, 1)])
def test_the_layout_is_never_guessed_from_strides(shape):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    channels_last = np.ascontiguousarray(values.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(adapter.reorder(channels_last, "nChw8c").numpy(), values)


def test_past_two_to_the_31_elements():
    row = np.arange(1, 251, dtype=np.uint8)
    source = np.broadcast_to(row[:, None], (250, 2**23 + 3))
    stored = adapter.reorder(source, "Ab16a").data  # only the padding takes it past 2**31
    assert stored.size > 2**31
    assert stored[-1, -1].tolist() == [*range(241, 251), *[0] * 6]
    assert stored[0, 0].tolist() == list(range(1, 17))


def test_repeating_a_reorder_into_one_tensor_follows_every_change(capsys):
    first, second = (adapter.as_tensor(np.full((2, 3), value, np.float32)) for value in (1, 2))
    out = adapter.empty(MemoryDesc((2, 3), "s8", "ba"))
    for src, options, expected in [(first, {}, 1), (first, {}, 1), (second, {}, 2), (second, {"scale": 0.5}, 4)]:
        assert (adapter.reorder(src, out=out, **options).numpy() == expected).all()
    second.data[:] = 5
    assert (adapter.reorder(second, out=out).numpy() == 5).all() and out.quant is None
    with adapter.config(verbose=True):
        adapter.reorder(second, out=out)
    assert "reorder" in capsys.readouterr().err


@every_backend
@pytest.mark.parametrize("spec", ["bin:nwc", "f32:nCw1104c", "s8:nCw1104c"])
def test_the_padding_after_a_long_transposed_run_is_zero(spec, backend):
    out = guarded(desc((1, 1100, 3), spec))
    with using(backend):
        adapter.reorder(np.ones(out.shape, np.float32), out=out)
    assert (out.data[..., -1] == (15 if out.dtype == "bin" else 0)).all()


@pytest.mark.parametrize(
    ("types", "shape", "stream"),
    cases(
        ["f32 s8", "f32 u8", "f32 bf16", "f32 f16", "bf16 bf16", "s8 s8"],
        [(1, 67, 17), (2, 300, 333)],
        [False, True],
        emulated=lambda types, shape, stream: shape[0] == 1 and not stream,
    ),
)
def test_transposes_into_narrow_types(types, shape, stream, stores):
    source, target = types.split()
    for tags in (("ncw", "nwc"), ("nwc", "ncw"), ("ncw", "nCw64c"))[: 1 if shape[0] == 1 else 3]:
        src, dst = desc(shape, f"{source}:{tags[0]}"), desc(shape, f"{target}:{tags[1]}")
        compare(src, dst)
        if dst.dtype.is_integer:
            compare(src, dst, quantized=True)
            compare(src, dst, 0, True)


@pytest.mark.parametrize("stream", [True])
@pytest.mark.parametrize(
    "types", cases(["f32 bf16", "f32 s8", "f16 f16", "u8 u8"], emulated=lambda types: types == "f32 bf16")
)
def test_narrow_rows_of_whole_lines_stream_from_registers(types, stores):
    source, target = types.split()
    for channels, tag in [(64, "nwc"), (192, "nwc"), (256, "nwc"), (32, "nCw16c"), (64, "nCw32c"), (16, "nCw8c")]:
        for width in [67] + [1001, 1024] * (not ONLY_ISA):
            compare(desc((1, channels, width), f"{source}:ncw"), desc((1, channels, width), f"{target}:{tag}"))


@pytest.mark.parametrize(
    ("types", "stream"),
    cases(
        ["f32 bf16", "f32 f16", "f32 s8", "f32 u8", "f16 f16", "u8 u8"],
        [False, True],
        emulated=lambda *case: case in (("f32 bf16", True), ("u8 u8", False)),
    ),
)
def test_planes_narrow_into_blocks_shorter_than_a_vector(types, stream, stores):
    source, target = types.split()
    for block in (4, 8, 16, 32):
        for width in [21, 32] + [3, 16, 5001, 9216] * (not ONLY_ISA):
            shape = (2, block + 3, width)
            src, dst = desc(shape, f"{source}:ncw"), desc(shape, f"{target}:nCw{block}c")
            compare(src, dst, seed=width)
            if source == "f32" and target.endswith("8"):
                compare(src, dst, None, True)


@pytest.mark.parametrize(
    ("types", "stream"),
    cases(
        ["f32 bf16", "f32 f16", "f32 u8", "f32 s32", "s32 s16", "bf16 f32", "s8 f32", "f16 s8"],
        [False, True],
        emulated=lambda *case: case == ("f32 bf16", False),
    ),
)
def test_runs_of_a_few_elements_change_type(types, stream, stores):
    source, target = types.split()
    for run in [2, 3] + [4, 5, 7] * (not ONLY_ISA):
        for shape in [(19, 5, run)] + [(16, 33, run), (301, 70, run)] * (not ONLY_ISA):
            compare(desc(shape, f"{source}:abc"), desc(shape, f"{target}:bac"), seed=run)
    compare(desc((35, 50), f"{source}:oi"), desc((35, 50), f"{target}:OI8i16o2i"))


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "stream"), [("u8", False), ("f16", False), ("f16", True)])
def test_narrow_transposes_end_anywhere_in_a_piece(dtype, stores):
    lengths = [(64, 64), (65, 97), (129, 70), (96, 191)] + [(33, 32), (160, 159), (300, 257)] * (not ONLY_ISA)
    for shape in lengths:
        compare(desc(shape, f"{dtype}:ab"), desc(shape, f"{dtype}:ba"))


@pytest.mark.parametrize(
    ("channels", "source", "axis"),
    cases([2, 3, 4], ["u8", "s8", "s16"], [None, 0, 1, 2], emulated=lambda *case: case == (3, "u8", 1)),
)
def test_images_are_scaled_as_their_channels_part_or_join(channels, source, axis):
    for tags in (("nwc", "ncw"), ("ncw", "nwc")):
        compare(desc((2, channels, 37), f"{source}:{tags[0]}"), desc((2, channels, 37), f"f32:{tags[1]}"), axis, True)


@pytest.mark.parametrize("shape", [(2, 3, 2, 16), (3, 8, 17, 4)])
@pytest.mark.parametrize(("source", "target"), [("u8", "f32"), ("f32", "s8")])
@pytest.mark.parametrize("axis", range(4))
def test_a_scale_follows_its_axis_through_every_transpose(shape, source, target, axis):
    """Also where that axis is an outer loop of a tile's side."""
    for order in map("".join, permutations("abcd")):
        compare(desc(shape, f"{source}:{order}"), desc(shape, f"{target}:abcd"), axis, True)


@pytest.mark.parametrize(
    ("channels", "types", "stream"),
    cases(
        [2, 3, 4],
        ["u8 u8", "f16 f16", "f32 f32", "f32 s8", "f32 bf16", "s32 s16", "u8 f16"],
        [False, True],
        emulated=lambda channels, types, stream: types in ("u8 u8", "f16 f16", "f32 f32") and not stream,
    ),
)
def test_images_keep_or_narrow_their_type_as_their_channels_part_or_join(channels, types, stream, stores):
    source, target = types.split()
    for pixels in [15, 31, 64, 131] + [9001, 40000] * (not ONLY_ISA):
        for tags in (("nwc", "ncw"), ("ncw", "nwc")):
            shape = (2, channels, pixels)
            compare(desc(shape, f"{source}:{tags[0]}"), desc(shape, f"{target}:{tags[1]}"), seed=pixels)


@pytest.mark.parametrize(
    ("types", "tag"),
    cases(
        ["f32 s8", "f32 u8", "s8 s8", "f32 bf16", "f32 f16", "f16 f16", "s16 s16", "f32 s16", "f32 f32"],
        ["OIw4i16o4i", "OIw8i16o2i", "OIw2i8o4i"],
        emulated=lambda types, tag: tag == ("OIw4i16o4i" if "8" in types else "OIw8i16o2i"),
    ),
)
def test_inputs_are_interleaved_into_words(types, tag):
    source, target = types.split()
    for shape in [(32, 16, 1), (40, 22, 2)] + [(272, 130, 3)] * (not ONLY_ISA):
        compare(desc(shape, f"{source}:wio"), desc(shape, f"{target}:{tag}"))


@pytest.mark.parametrize("types", ["f32 f32", "f32 bf16", "bf16 bf16", "f32 s8", "s8 s8"])
@pytest.mark.parametrize("tag", ["OIw8i16o2i", "OwI64o4i", "Owi8o"])
@pytest.mark.parametrize("plain", ["iow", "wio"])
def test_weights_that_do_not_start_with_outputs_are_packed_and_unpacked(types, tag, plain):
    source, target = types.split()
    for shape in [(72, 20, 9), (128, 136, 9), (40, 6, 25)]:
        unpacked, packed = desc(shape, f"{source}:{plain}"), desc(shape, f"{target}:{tag}")
        compare(unpacked, packed)
        compare(packed, unpacked)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("types", "tag"),
    cases(
        ["u8 u8", "f16 f16", "f32 s8", "f32 bf16", "s8 bf16", "s32 s16", "f32 bin"],
        ["nCw8c", "nCw16c"],
        emulated=lambda *case: case in [("u8 u8", "nCw16c"), ("f32 bf16", "nCw8c")],
    ),
)
def test_blocks_are_split_into_narrow_planes(types, tag, stream, stores):
    source, target = types.split()
    for pixels in [67] + [15, 16, 32, 5003] * (not ONLY_ISA):
        src, dst = desc((1, 19, pixels), f"{source}:{tag}"), desc((1, 19, pixels), f"{target}:ncw")
        compare(src, dst, seed=pixels)
        for axis in (None, 1) * (src.dtype.is_integer != dst.dtype.is_integer and target != "bin"):
            compare(src, dst, axis, True)


@pytest.mark.parametrize(
    ("types", "channels"),
    cases(
        ["f32 f32", "u8 u8", "bf16 bf16", "u8 f32", "f16 f32", "s8 s32", "f32 u8", "bf16 s8"],
        [1, 3, 9, 15, 24, 100],
        emulated=lambda *case: case in [("u8 f32", 3), ("f32 u8", 100)],
    ),
)
def test_channels_that_end_inside_a_block(types, channels):
    source, target = types.split()
    for first, second in permutations(["nwc", "nCw8c", "nCw16c"], 2):
        shape = (1, channels, 18 if ONLY_ISA else 531)
        src, dst = desc(shape, f"{source}:{first}"), desc(shape, f"{target}:{second}")
        compare(src, dst)
        if src.dtype.is_float != dst.dtype.is_float:
            compare(src, dst, None, True)


@pytest.mark.parametrize(
    ("pixels", "block"), cases(range(2, 17), [8, 16], emulated=lambda pixels, block: pixels in (3, 5, 9) and block > 8)
)
def test_planes_shorter_than_a_vector_to_and_from_blocks(pixels, block):
    for channels in (2 * block, block + 3):
        planes, blocks = (desc((2, channels, pixels), f"f32:{tag}") for tag in ("ncw", f"nCw{block}c"))
        compare(planes, blocks)
        compare(blocks, planes)


@pytest.mark.parametrize("types", ["f32 f32", "u8 u8", "bf16 bf16", "f32 f16", "u8 f32", "f32 s8"])
@pytest.mark.parametrize("shape", [(1301, 2, 4), (700, 3, 9), (3, 5, 4), (150, 9, 9)])
def test_many_tiny_transposes(types, shape):
    source, target = types.split()
    for first, second in permutations(["ncw", "nwc"]):
        src, dst = desc(shape, f"{source}:{first}"), desc(shape, f"{target}:{second}")
        compare(src, dst)
        for axis in (None, 0, 1) * (src.dtype.is_float != dst.dtype.is_float):
            compare(src, dst, axis, True)


@pytest.mark.parametrize(
    ("types", "shape", "tags"),
    cases(
        ["f32 f32", "bf16 bf16", "f32 s8", "u8 f32", "s16 s32", "f16 bf16"],
        [(7, 9, 6), (61, 3, 5), (9, 13, 2)],
        [("ncw", "nwc"), ("ncw", "nCw8c"), ("nCw16c", "ncw")],
        emulated=lambda types, shape, tags: "f32" in types and shape[0] == 7 and tags[1] == "nCw8c",
    ),
)
def test_small_matrices_are_shuffled_by_a_table(types, shape, tags):
    """The last windows would pass the source's end. Rows of a whole number of matrices leave a shorter last tile."""
    src, dst = (desc(shape, f"{dtype}:{tag}") for dtype, tag in zip(types.split(), tags, strict=True))
    for seed in (0, 3):
        compare(src, dst, seed=seed)
    for axis in (None, 0, 1) * (src.dtype.is_float != dst.dtype.is_float):
        compare(src, dst, axis, True)


@pytest.mark.parametrize("channels", [2, 3])
def test_few_planes_of_just_over_a_vector(channels):
    for tags in (("ncw", "nwc"), ("nwc", "ncw")):
        compare(*(desc((61, channels, 9), f"f32:{tag}") for tag in tags))


@pytest.mark.parametrize("lanes", [8, 16])
def test_only_small_matrices_take_a_table(lanes):
    def is_shuffled(shape):
        [nest] = plan_loops(desc(shape, "f32:ncw"), desc(shape, "bf16:nwc"))
        return bool(Tile(nest, Move(adapter.DataType.f32, adapter.DataType.bf16, False, False, lanes)).shuffles)

    assert is_shuffled((7, 9, 6)) and not is_shuffled((7, 64, 49))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("strides", [(15, 5, 1), (-15, 5, 1), (15, -5, -1), (0, 5, 1), (40, 0, 1), (64, 10, 2)])
@pytest.mark.parametrize("at_end", [False, True])
def test_small_matrices_of_a_view_are_read_within_it(strides, at_end, stores):
    shape = (1103, 3, 5)
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    memory = guarded(desc((sum(map(abs, steps)) + 1,), "s16"), at_end).data
    memory[:] = np.arange(memory.size) % 30011
    view = np.lib.stride_tricks.as_strided(
        memory[-sum(min(step, 0) for step in steps) :], shape, np.multiply(strides, 2)
    )
    for isa, tag in product(supported_isas(), ["nwc", "nCw8c"]):
        with using(isa):
            np.testing.assert_array_equal(adapter.reorder(view, tag, dtype="f32").numpy(), view)


@pytest.mark.parametrize(
    ("types", "taps"),
    cases(
        ["f32 s8", "bf16 u8", "s8 s8", "f32 bf16", "f32 f16", "f16 f16", "s16 s16", "f32 s16", "s32 s8"],
        [2, 5, 9, 12, 13, 17, 49, 256, 257],
        emulated=lambda *case: case in [("f32 s8", 9), ("f32 bf16", 13)],
    ),
)
def test_windows_are_interleaved_into_words(types, taps):
    source, target = types.split()
    tags = ["OIw4i16o4i", "OIw2i8o4i", "OwI64o4i"] if "8" in target else ["OIw8i16o2i", "wIo2i"]
    shapes = [(16, 16, taps)] + [(72, 4, taps), (41, 2 + 2400 // taps, taps)] * (not ONLY_ISA)
    for shape, tag in product(shapes, tags):
        src, dst = desc(shape, f"{source}:oiw"), desc(shape, f"{target}:{tag}")
        compare(src, dst)
        for axis in (None, 0, 1, 2)[: 2 if ONLY_ISA else None] * dst.dtype.is_integer:
            compare(src, dst, axis, True)


@pytest.mark.parametrize(
    ("packed", "shape"),
    cases(
        ["s8:OIw4i16o4i", "u8:OIw2i8o4i", "s8:OwI64o4i", "bf16:OIw8i16o2i", "f16:wIo2i"],
        [(16, 16, 9), (24, 48, 1), (72, 36, 5), (40, 30, 3), (64, 600, 3), (16, 16, 300)],
        emulated=lambda *case: case in [("u8:OIw2i8o4i", (16, 16, 9)), ("f16:wIo2i", (24, 48, 1))],
    ),
)
def test_words_are_unpacked_into_windows(packed, shape):
    for tag in ("oiw", "owi"):
        for seed in (0, 3):  # against a guard page at either end
            compare(desc(shape, packed), desc(shape, f"{packed.partition(':')[0]}:{tag}"), seed=seed)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("target", ["f32:nwc", "s8:nwc", "bin:nwc", "f32:nCw8c"])
def test_whole_blocks_and_a_cut_one_have_different_counts_of_tiles(target, stores):
    src, dst = desc((3, 43, 5003), "f32:nCw16c"), desc((3, 43, 5003), target)
    compare(src, dst)
    if dst.dtype.is_integer:
        compare(src, dst, None, True)
        compare(src, dst, 1, True)


@pytest.mark.parametrize(
    ("shape", "tag"),
    cases(
        [(3, 32), (19, 35), (70, 144)],
        ["ohwi", "OIhw16o16i", "OIhw8o8i", "hwoi"],
        emulated=lambda shape, tag: shape[0] == 3 and "8" not in tag,
    ),
)
def test_adjacent_windows_part_into_their_taps(shape, tag):
    for dtype, seed in (("f32", 0), ("s32", 3)):
        compare(desc((*shape, 3, 3), f"{dtype}:oihw"), desc((*shape, 3, 3), f"{dtype}:{tag}"), seed=seed)


@pytest.mark.parametrize(
    ("block", "pixels"),
    cases([8, 16], [4, 8, 9, 17, 23, 49, 1025, 16385 + 512], emulated=lambda *case: case in [(16, 23), (16, 49)]),
)
def test_planes_go_to_blocks_and_back(block, pixels):
    shape = (1 + 20 * (pixels < 99 and not ONLY_ISA), 2 * block + 3, pixels)
    for seed in (0, 3):
        compare(desc(shape, "f32:ncw"), desc(shape, f"f32:nCw{block}c"), seed=seed)
        compare(desc(shape, f"f32:nCw{block}c"), desc(shape, "f32:ncw"), seed=seed)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("shape", [(2, 16, 16), (1, 64, 1031), (3, 24, 19), (2, 44, 50), (1, 2080, 49)])
@pytest.mark.parametrize(
    "specs",
    ["f32:nwc f32:nCw8c", "f32:nCw16c f32:nCw8c", "bf16:nwc bf16:nCw16c", "u8:nwc u8:nCw32c", "s32:nCw8c s32:nwc"],
)
def test_runs_of_half_a_line_go_two_rows_at_a_time(specs, shape, stream, stores):
    compare(*(desc(shape, spec) for spec in specs.split()))


@pytest.mark.parametrize("source", ["f32", "bf16", "u8"])
@pytest.mark.parametrize(
    ("shape", "tags"),
    [
        ((1, 4096, 19), ("ncw", "nwc")),
        ((1, 2048, 19), ("nwc", "nCw16c")),
        ((1, 32, 4096), ("nCw16c", "ncw")),
        ((1, 70, 4096), ("nwc", "ncw")),
    ],
)
def test_rows_whole_pages_apart(shape, tags, source):
    for target in {source, "f32"}:
        compare(desc(shape, f"{source}:{tags[0]}"), desc(shape, f"{target}:{tags[1]}"))


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((64, 24, 7, 7), "f32:nChw16c", "f32:nhwc"),
        ((64, 21, 7, 7), "f32:nhwc", "f32:nChw8c"),
        ((130, 21, 7, 7), "u8:nChw8c", "f32:nChw16c"),
        ((500, 20, 3, 3), "f32:nChw8c", "f32:nchw"),
    ],
)
def test_a_cut_block_is_shared_out_as_the_whole_ones_are(shape, source, target):
    src, dst = desc(shape, source), desc(shape, target)
    compare(src, dst)
    types = (same_bits(src.dtype),) * 2 if src.dtype is dst.dtype else (src.dtype, dst.dtype)
    whole, cut = _tiles(plan_loops(src, dst), Move(*types, False, False, 8))
    image = dst.nbytes // 4 // shape[0]
    assert 1 < cut._pieces[image] == whole._pieces[image] < shape[0]


@pytest.mark.parametrize(
    ("packed", "shape"),
    cases(
        ["s8:OIhw4i16o4i", "u8:OIhw2i32o4i", "bf16:OIhw8i16o2i"],
        [(64, 16, 1, 1), (80, 32, 3, 3), (75, 21, 2, 1), (2416, 16, 1, 1)],
        emulated=lambda packed, shape: shape[0] == 64,
    ),
)
def test_packed_weights_are_split_into_rows_of_outputs(packed, shape):
    src = desc(shape, packed)
    compare(src, src.replace(format="hwio"))


@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((300, 12, 6, 6), "u8:nChw8c", "f32:nhwc"),
        ((48, 80, 3, 3), "f32:OIhw16o16i", "f32:OIhw8i8o"),
        ((40, 48, 2, 2), "s8:OIhw4i16o4i", "f32:Ohwi8o"),
        ((24, 100, 3, 3), "s8:OIhw4i16o4i", "f32:hwio"),
    ],
)
def test_small_matrices_repeat_along_a_long_loop(shape, source, target):
    compare(desc(shape, source), desc(shape, target))


@pytest.mark.parametrize(
    ("taps", "tag"), cases([2, 3, 4], ["OIw16o16i", "OIw8i8o", "Owi16o"], emulated=lambda taps, tag: "16i" in tag)
)
def test_short_windows_part_into_their_taps_and_join(taps, tag):
    for plain in ("oiw", "iow"):
        for source, target in permutations([plain, tag]):
            shape = (16, 16, taps) if ONLY_ISA else (35, 48, taps)
            compare(desc(shape, f"f32:{source}"), desc(shape, f"f32:{target}"))


@pytest.mark.parametrize(
    ("inputs", "tag"), cases([2, 3, 4], ["OIw16o16i", "OIw8o8i"], emulated=lambda inputs, tag: inputs == 3)
)
def test_a_few_inputs_that_lie_apart_are_padded(inputs, tag):
    for source in ("oiw", "wio", "Owi16o"):
        compare(desc((19, inputs, 5), f"f32:{source}"), desc((19, inputs, 5), f"f32:{tag}"))


@pytest.mark.parametrize("is_runner_up", [False, True])
@pytest.mark.parametrize(
    ("shape", "source", "target"),
    [
        ((8, 64, 512), "u8:nwc", "u8:cwn"),
        ((8, 16, 512), "f32:cwn", "f32:nCw8c"),
        ((32, 8, 512), "f32:cwn", "s8:nCw8c"),
        ((32, 32, 3), "s8:OIw4i16o4i", "f32:oiw"),
        ((32, 32, 3), "f32:OIw2i8o4i", "s8:oiw"),
        ((70, 20, 25), "u8:nCw4c", "f32:nCw16c"),
    ],
)
def test_short_rows_that_later_ones_adjoin(shape, source, target, is_runner_up, monkeypatch, fresh_plans):
    monkeypatch.setattr("adapter.engines.cpu.reorder.Move", partial(Move, is_runner_up=is_runner_up))
    compare(desc(shape, source), desc(shape, target))
    if source[0] != target[0]:
        compare(desc(shape, source), desc(shape, target), 0, True)


@pytest.mark.parametrize(("channels", "columns"), [(64, [256, 256]), (16, [8, 256]), (4, [8, 8])])
def test_rows_that_would_crowd_a_set_of_the_cache_are_made_longer(channels, columns):
    (nest,) = plan_loops(desc((8, channels, 512), "u8:nwc"), desc((8, channels, 512), "u8:cwn"))
    moves = [Move(DataType.u8, DataType.u8, False, False, 8, is_runner_up=each) for each in (False, True)]
    assert [min(_tiles([nest], move)[0].columns.size, 256) for move in moves] == columns
