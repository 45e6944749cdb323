"""Recorded maxima, pixels shorter than a vector, and global gradients of any channel count."""

import numpy as np
import pytest
from harness import cases, check, desc

import adapter
from adapter import Pooling
from adapter.engines.cpu.library import chosen_isa
from adapter.engines.cpu.pooling import walk_of
from adapter.engines.cpu.pooling_tiles import Gather

WINDOWS = [
    {"kernel": 2},
    {"kernel": 3, "stride": 2, "padding": 1},
    {"kernel": 5, "stride": 1, "padding": 2},
    {"kernel": 3, "stride": 1, "padding": 1},
    {"kernel": (1, 3), "stride": 2, "padding": (0, 2)},
    {"kernel": (4, 2), "stride": 1, "padding": 1},
    {"kernel": (2, 3), "stride": 2, "dilation": 2, "padding": 1},
    {"kernel": (3, 7), "stride": (1, 3), "padding": (2, 6), "ceil_mode": True},
    {"kernel": 2, "stride": 2, "padding": 1, "ceil_mode": True, "keep_last_window": True},
]


@pytest.mark.parametrize(
    ("window", "spec"),
    cases(
        WINDOWS,
        ["f32:nchw", "f32:nhwc", "bf16:nChw16c", "f16:nchw"],
        emulated=lambda window, spec: (window, spec) in [(WINDOWS[1], "f32:nchw"), (WINDOWS[2], "f32:nhwc")],
    ),
)
def test_the_first_of_equal_taps_is_recorded(window, spec):
    shape = (1, 3, 5, 35) if spec == "f32:nchw" else (1, 19, 5, 9)
    src = np.random.default_rng(0).choice([-np.inf, -np.inf, -1, 0, 0, 1], shape)
    src[0, 1] = -np.inf
    check(Pooling(desc(shape, spec), "max", **window), src=src)
    src[0, -1, 2, 3:5] = np.nan
    check(Pooling(desc(shape, spec), "max", **window, return_indices=True), src=src)


@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw16c"])
@pytest.mark.parametrize("window", WINDOWS)
def test_indices_count_from_the_plane_in_every_tile(window, tag):
    src = np.random.default_rng(0).integers(0, 3, (1, 17, 45, 71))
    check(Pooling(desc(src.shape, f"f32:{tag}"), "max", **window, return_indices=True), src=src)


@pytest.mark.parametrize(
    ("channels", "dtype"),
    cases([2, 3, 4, 7], ["f32", "bf16", "f16", "s32"], emulated=lambda *case: case == (3, "f32")),
)
def test_short_pixels_share_vectors(channels, dtype):
    src = np.random.default_rng(0).integers(-2, 3, (1, channels, 4, 45))
    for window in [WINDOWS[1], WINDOWS[3], WINDOWS[0], WINDOWS[6]][: 2 if channels == 3 else 4]:
        for algorithm in ("max", "avg_exclude_padding"):
            check(Pooling(desc(src.shape, f"{dtype}:nhwc"), algorithm, **window), src=src)


@pytest.mark.parametrize(
    ("plane", "window"),
    cases(
        [(131,), (5, 67), (4, 4, 61)],
        [(2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 3, 2), (4, 4, 0), (4, 3, 1)],
        emulated=lambda plane, window: plane == (131,) and window in [(3, 2, 1), (4, 4, 0)],
    ),
)
def test_long_rows_of_single_vectors(plane, window):
    """A NaN at any tap of any of the windows that go together must win."""
    kernel, stride, padding = window
    for block in (8, 16):
        source = desc((1, 19, *plane), f"f32:nC{'dhw'[3 - len(plane) :]}{block}c")
        src = np.random.default_rng(0).normal(size=source.shape)
        for algorithm, column in [("avg_exclude_padding", None), *(("max", at) for at in (None, 20, 23, 25, 30))]:
            spoilt = np.where(np.arange(plane[-1]) == column, np.nan, src)
            problem = Pooling(source, algorithm, kernel=kernel, stride=stride, padding=padding)
            check(problem, directions=["forward_inference"], src=spoilt, streams=[False, True][: 2 * (column is None)])


@pytest.mark.parametrize("batch", [3, 4, pytest.param(5, marks=pytest.mark.kernels), 9])
def test_large_windows_of_short_pixels_at_the_tensor_s_end(batch):
    for shape, kernel in [((batch, 3, 5, 5), 5), ((batch, 2, 17, 17), 17), ((1, 3, 5, 5 * batch), 5)]:
        for algorithm in ("max", "avg_include_padding"):
            check(Pooling(desc(shape, "f32:nhwc"), algorithm, kernel, kernel), directions=["forward_inference"])


@pytest.mark.parametrize(
    ("shape", "spec"),
    cases(
        [(2, 3, 130), (2, 20, 2), (1, 116, 49), (2, 300, 5), (2, 21, 300)],
        ["f32:nwc", "bf16:nwc", "f16:nCw8c"],
        emulated=lambda *case: case == ((2, 3, 130), "f32:nwc"),
    ),
)
def test_a_global_gradient_fills_any_channels(shape, spec):
    problem = Pooling(desc(shape, spec), "avg_include_padding")
    check(problem, streams=[False, True])
    if spec.endswith("nwc"):
        assert adapter.primitive(problem, "backward", engine="cpu").impl == f"spread:{chosen_isa().name}"


@pytest.mark.skipif(chosen_isa().lanes < 8, reason="four lanes join no windows")
@pytest.mark.parametrize("window", [(5, 1, 2), (4, 4), (3, 3, 1)])
@pytest.mark.parametrize("algorithm", ["max", "avg_exclude_padding"])
def test_a_few_planes_are_pooled_along_their_rows(algorithm, window):
    problem = Pooling(desc((1, 3, 9, 197), "f32:nchw"), algorithm, *window)
    with adapter.config(isa="avx2"):
        assert adapter.primitive(problem, engine="cpu").impl == "channels:avx2"
    check(problem)


@pytest.mark.parametrize("spec", ["f32:ncw", "f32:nwc"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel": 3, "stride": 2, "padding": 1},
        {"kernel": 2, "stride": 5, "ceil_mode": True},
        {"kernel": 4, "stride": 3, "dilation": 2, "padding": 3},
        {"kernel": 9, "stride": 1, "padding": 4},
    ],
)
def test_a_long_line_has_its_gradient_at_both_ends(window, spec):
    for algorithm in ("max", "avg_exclude_padding"):
        check(Pooling(desc((1, 2, 20011), spec), algorithm, **window))


@pytest.mark.parametrize(
    ("shape", "spec", "window"),
    cases(
        [(1, 80, 6, 27), (2, 16, 3, 30), (1, 32, 41)],
        ["plain", "last", "blocks"],
        [(5, 1), (5, 2), (4, 2)],
        emulated=lambda *case: case == ((1, 80, 6, 27), "last", (5, 1)),
    ),
)
def test_wider_windows_slide(shape, spec, window):
    """A NaN must reach every window that holds it, and no other."""
    plane = "hw"[4 - len(shape) :]
    source = desc(shape, "f32:" + {"plain": f"nc{plane}", "last": f"n{plane}c", "blocks": f"nC{plane}16c"}[spec])
    src = np.random.default_rng(0).normal(size=shape)
    for padding, algorithm in [(2, "avg_exclude_padding"), (3, "avg_include_padding"), (1, "max")]:
        problem = Pooling(source, algorithm, *window, padding, ceil_mode=True)
        assert walk_of(Gather(problem, True, 16), "max", "channels", 16) == "sliding"
        check(problem, src=src, streams=[False, True])
    src[0, 3, ..., 9] = np.nan
    check(problem, directions=["forward_inference"], src=src)


@pytest.mark.parametrize("algorithm", ["max", "avg_exclude_padding"])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_very_long_pixels_go_a_slice_at_a_time(algorithm, dtype):
    check(Pooling(desc((2, 1536, 4, 5), f"{dtype}:nhwc"), algorithm, 3, 1, 1))
    check(Pooling(desc((2, 768, 4, 5), f"{dtype}:nhwc"), algorithm, 4, 2, 1))


@pytest.mark.parametrize("algorithm", ["max", "avg_include_padding", "avg_exclude_padding"])
@pytest.mark.parametrize(
    ("shape", "spec", "kernel", "stride"),
    [
        ((2, 83, 9, 11), "bf16:nhwc", 5, 1),
        ((1, 48, 70, 67), "f16:nChw16c", 7, 2),
        ((1, 16, 3, 1500), "bf16:nhwc", (3, 4), 1),
        ((3, 40, 300), "f16:nwc", 13, 1),
        ((1, 2050, 7, 12), "f32:nhwc", 7, 1),
    ],
)
def test_slices_of_the_channels(shape, spec, kernel, stride, algorithm):
    problem = Pooling(desc(shape, spec), algorithm, kernel, stride, padding=1)
    assert adapter.primitive(problem, engine="cpu").impl.startswith("slices")
    src = np.random.default_rng(0).normal(size=shape)
    src.flat[::997] = np.nan
    check(problem, streams=[False, True], src=src)
    if algorithm == "max":
        check(Pooling(problem.src, algorithm, kernel, stride, padding=1, return_indices=True))


@pytest.mark.parametrize("kernel", [5, 13])
def test_large_windows_on_one_image_of_many_channels(kernel):
    check(Pooling(desc((1, 520, 19, 19), "f32:nhwc"), "max", kernel, 1, kernel // 2))
