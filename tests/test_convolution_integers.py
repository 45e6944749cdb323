import numpy as np
import pytest
from harness import (
    ISAS,
    ONLY_ISA,
    cases,
    check,
    desc,
    using,
)
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import check_all, convolution, valid, windows

import adapter
from adapter import Convolution, Quant, ops, post
from adapter.engines.cpu import winograd
from adapter.engines.cpu.library import chosen_isa


@given(windows(["u8", "s8"]), st.data())
def test_random_integer_sums_are_exact(window, data):
    _check_random_sums(window, data)


@given(windows(["u8", "s8"]), st.data())
def test_random_integer_sums_are_exact_without_vnni(without_vnni, window, data):
    _check_random_sums(window, data)


def _check_random_sums(window, data):
    src, weights, bias, options = window
    zero_points = [data.draw(st.sampled_from([0, 0, 5, 127])) for _ in range(2)]
    quant = {"src": Quant(1, zero_points[0]), "weights": Quant(1, zero_points[1])}
    bias = bias and bias.replace(dtype="s32")
    check_all(
        valid(Convolution, src, weights, bias, **options, quant=quant, dtype="s32"),
        bias=np.arange(bias.size if bias else 0),
    )


@pytest.mark.kernels
@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@pytest.mark.parametrize(
    ("src", "weights", "zero_point", "dtype"),
    [("u8:nhwc", "s8:any", 0, "f32"), ("s8:nchw", "s8:OIhw4i16o4i_s8s8", 0, "u8"), ("u8:nChw8c", "u8:oihw", 130, "s8")],
)
def test_quantised_results(src, weights, zero_point, dtype, algorithm):
    quant = {"src": Quant(0.02, 7), "weights": Quant(np.linspace(0.001, 0.002, 18), zero_point), "dst": Quant(0.05, 9)}
    options = {
        "padding": 1,
        "quant": quant,
        "dtype": dtype,
        "post_ops": [post.Eltwise("relu", 0.5)],
        "algorithm": algorithm,
    }
    check_all(convolution((1, 7, 4, 5), 18, 3, src, weights=weights, **options), rounded=True)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
def test_extreme_integers_stay_exact(isa, algorithm):
    x, w = np.full((1, 1800, 4, 4), 255, np.uint8), np.full((2, 1800, 3, 3), -128, np.int8)
    with using(isa):
        assert (ops.conv(x, w, algorithm=algorithm) == -128 * 255 * 1800 * 9).all()


@pytest.mark.parametrize(
    "layer",
    [
        ((1, 9, 6, 7), 20, 1, "u8:nchw", 1),
        ((1, 32, 12, 12), 32, 3, "u8:any", 1),
        ((1, 32, 6, 7), 32, 3, "u8:any", 32),
        ((2, 32, 6, 7), 32, 3, "s8:nhwc", 8),
    ],
)
@pytest.mark.parametrize(
    "ending",
    [
        {},
        {"quant": {"src": Quant(1e-4, 3)}, "post_ops": [post.Sum(), post.DepthwiseConv()]},
        {"quant": {"src": Quant(1e-4, 3), "dst": Quant(4000, 100)}, "dtype": "u8"},
    ],
)
def test_a_saturated_bias_does_not_wrap(layer, ending):
    problem = convolution(*layer, weights="s8:any", bias="s32", padding=1, **ending)
    for extreme in (2**31 - 1, -(2**31)):
        check(problem, directions=["forward_inference"], rounded=True, bias=np.r_[np.arange(layer[1] - 1), extreme])


@pytest.mark.parametrize("isa", ISAS if not ONLY_ISA else [])
def test_a_saturated_bias_with_winograd_weights_under_other_settings(isa):
    problem = convolution((1, 64, 12, 12), 64, 3, "u8:any", weights="s8:any", bias="s32", dtype="f32")
    step = adapter.primitive(problem, engine="cpu", impl=f"winograd:{isa}")
    ones = {"src": np.ones(problem.src.shape, np.uint8), "weights": np.ones(problem.weights.shape, np.int8)}
    for settings in ({}, {"isa": "portable"}, {"impl": "direct"}):
        with adapter.config(**settings):
            assert (step(**ones, bias=np.full(64, 2**31 - 1, np.int32))["dst"].numpy() == np.float32(2**31 + 575)).all()


def test_a_repeated_call_looks_at_its_bias_again():
    step = adapter.primitive(
        convolution((1, 4, 3), 2, 1, "u8:any", weights="s8:any", bias="s32", dtype="f32"), engine="cpu"
    )
    tensors = {name: adapter.reorder(np.ones(each.shape, "f"), each) for name, each in step.descs.items()}
    for bias in (5, 5, 2**31 - 1, 7):
        tensors["bias"].data[:] = bias
        assert (step(**tensors)["dst"].numpy() == np.float32(bias + 4)).all()


def test_a_sum_past_s32_does_not_wrap():
    x, w = np.full((1, 70000, 1), 255, np.uint8), np.full((1, 70000, 1), 127, np.int8)
    assert ops.conv(x, w).item() == 2**31 - 1
    assert ops.conv(x, w, dtype="f32").item() == np.float32(70000 * 255 * 127)


LONG = {"src": Quant(0.01, 3), "weights": Quant([0.001, 0.002, 0.003], -2), "dst": Quant(40, 100)}


@pytest.mark.parametrize(
    "problem",
    [
        adapter.InnerProduct(desc((2, 140001), "u8"), desc((3, 140001), "s8:any")),
        adapter.InnerProduct(
            desc((2, 1400, 7, 7), "u8:nChw8c"), desc((3, 1400, 7, 7), "s8"), desc((3,), "s32"), quant=LONG
        ),
        adapter.Convolution(
            desc((1, 1403, 3, 4), "u8:nhwc"),
            desc((3, 1403, 7, 7), "s8:hwio"),
            desc((3,)),
            padding=3,
            post_ops=[post.Sum(), post.Eltwise("relu")],
            dtype="u8",
            quant=LONG,
        ),
    ],
    ids=["sums", "blocks", "post-ops"],
)
def test_sums_that_could_overflow_are_taken_in_parts(problem):
    assert adapter.primitive(problem).impl.startswith("parts:")
    check(problem, directions=["forward_inference"], rounded=problem.dtype == "u8")


@pytest.mark.parametrize("kernel", [(21, 3), (22, 3), (31, 31)])
def test_groups_of_bytes_sum_exactly_past_what_f32_holds(kernel):
    x, w = np.full((1, 32, kernel[0], 40), 255, np.uint8), np.full((32, 4, *kernel), 127, np.int8)
    y = ops.conv(x, w, groups=8, quant={"weights": Quant(1, -128)}, dtype="s32")
    assert (y == 255 * 255 * 4 * np.prod(kernel)).all()


@pytest.mark.parametrize(
    ("channels", "width", "zero_point"), cases([1, 3], [15, 16, 37], [0, -3], emulated=lambda _, width, __: width == 37)
)
def test_a_first_layer_on_bytes(channels, width, zero_point):
    options = {"quant": {"src": Quant(1, 201), "weights": Quant(1, zero_point)}, "padding": 1, "bias": "s32"}
    problem = convolution((2, channels, 3, width), 8, 3, "u8:nhwc", weights="s8:any", **options)
    check(problem, directions=["forward_inference"])


@pytest.mark.parametrize(
    ("channels", "kernel", "spec"),
    cases(
        [1, 3, 7],
        [(3, 3), (1, 2), (4, 16), (2, 2, 5), (301,)],
        ["u8:n{}c", "s8:nc{}", "u8:nC{}8c"],
        emulated=lambda *case: case in [(3, (3, 3), "u8:n{}c"), (1, (2, 2, 5), "s8:nc{}")],
    ),
)
def test_odd_channels_pair_up_along_the_width(channels, kernel, spec):
    quant, spec = {"src": Quant(1, 101), "weights": Quant(1, -3)}, spec.format("dhw"[3 - len(kernel) :])
    for stride, padding, outputs in [(1, 1, 24), (2, 0, 7), (kernel[-1], kernel[-1] + 1, 17)][: 1 if ONLY_ISA else 3]:
        shape, pads = (2, channels, *(k + 1 for k in kernel[:-1]), kernel[-1] + 17), [1] * (len(kernel) - 1) + [padding]
        options = {"weights": "s8:any", "bias": "s32", "stride": stride, "padding": pads, "algorithm": "direct"}
        check(convolution(shape, outputs, kernel, spec, quant=quant, **options), directions=["forward_inference"])


@pytest.mark.parametrize(
    ("kernel", "spec"),
    cases(
        [2, 3, 4, 5, 9],
        ["u8:nchw", "s8:nhwc", "u8:nChw8c"],
        emulated=lambda *case: case in [(3, "s8:nhwc"), (5, "u8:nchw")],
    ),
)
def test_a_grey_image_has_four_taps_in_a_word(kernel, spec):
    for width, stride, padding in [(70, 1, 1), (9, 2, 5), (131, kernel, 0)][: 1 if ONLY_ISA else 3]:
        options = {"weights": "s8:any", "bias": "s32", "stride": stride, "padding": [1, padding], "algorithm": "direct"}
        problem = convolution((2, 1, 2, width), 70, (2, kernel), spec, quant={"src": Quant(1, 101)}, **options)
        check(problem, directions=["forward_inference"])


@pytest.mark.parametrize(
    ("outputs", "dtype"),
    cases([9, 16, 24, 32, 48, 57, 64, 144], ["u8", "s8"], emulated=lambda *case: case in [(48, "s8"), (64, "u8")]),
)
def test_short_sums_are_requantised_in_their_registers(outputs, dtype):
    """Scales are powers of two, so the results are exact, and many are ties."""
    quant = {"src": Quant(1, 3), "weights": Quant(2.0 ** -(np.arange(outputs) % 3)), "dst": Quant(256, 100)}
    options = {"weights": "s8:any", "bias": "s32", "dtype": dtype, "quant": quant, "algorithm": "direct"}
    layers = [((1, 20, 1, 7), 1), ((2, 3, 5, 3), 3), ((3, 96, 19, 21), 1), ((1, 1, 2, 1031), 3)]
    for (shape, kernel), post_ops in zip(
        layers[: 2 if ONLY_ISA else 4], [[], [post.Eltwise("relu")]] * 2, strict=False
    ):
        problem = convolution(shape, outputs, kernel, "u8:nhwc", padding=kernel // 2, post_ops=post_ops, **options)
        check(problem, directions=["forward_inference"], bias=np.arange(outputs) * 99 - 2000)


def test_unfolded_windows_span_tiles_and_feed_a_fused_layer():
    quant = {"src": Quant(0.5, 201), "weights": Quant(0.25, -3)}
    for shape, post_ops in [((1, 3, 4, 2500), []), ((2, 3, 70, 61), [post.DepthwiseConv(desc((16, 1, 3, 3)))])]:
        options = {"weights": "s8:any", "padding": 1, "quant": quant, "post_ops": post_ops}
        check(convolution(shape, 16, 3, "u8:nhwc", **options), directions=["forward_inference"])


@pytest.mark.parametrize("channels", [16, 3])
@pytest.mark.parametrize("kernel", [(31, 31), (70, 5), (1, 300), (300, 1), (9, 9, 7)])
def test_depthwise_bytes_sum_exactly_past_what_f32_holds(channels, kernel):
    x = np.full((1, *kernel[:-1], kernel[-1] + 8, channels), 255, np.uint8)
    w = np.full((channels, 1, *kernel), 127, np.int8)
    y = ops.conv(np.moveaxis(x, -1, 1), w, groups=channels, quant={"weights": Quant(1, -128)}, dtype="s32")
    assert (y == 255 * 255 * np.prod(kernel)).all()


@pytest.mark.kernels
@pytest.mark.parametrize("groups", [18, 9])
def test_depthwise_bytes_without_vnni(groups, without_vnni):
    problem = convolution((1, 18, 3, 7), 18, 3, "u8:any", groups=groups, weights="s8:any", padding=1, bias=None)
    check(problem, directions=["forward_inference"])


@pytest.mark.parametrize(
    ("group", "kernel", "stride", "zero_point"),
    [
        pytest.param(*window, stride, zero_point, marks=[pytest.mark.kernels] * (stride == 1 and not zero_point))
        for window in [(1, 3), (1, 5), (1, 7), (2, 3), (4, 3), (8, 3)]
        for stride in (1, 2)
        for zero_point in (0, -3)
    ],
)
def test_pixels_and_groups_share_words(group, kernel, stride, zero_point):
    """Weights with no zero point go four to a word."""
    options = {"weights": "s8:any", "bias": "s32", "padding": kernel // 2, "stride": stride, "dtype": "s32"}
    layers = [
        (24, 7 * stride, "u8:any"),
        (16, 19, "s8:nhwc"),
        (80, 2, "u8:nhwc"),
        (80, 9, "s8:nhwc"),
        (16, 9, "s8:any"),
    ]
    for channels, width, spec in layers[: 2 if ONLY_ISA else None]:
        quant = {"src": Quant(1, 201 if "u8" in spec else -101), "weights": Quant(1, zero_point)}
        shape, groups = (1, channels, 3, width), channels // group
        problem = convolution(shape, channels, kernel, spec, groups=groups, quant=quant, **options)
        check(problem, directions=["forward_inference"], bias=np.arange(channels))


@pytest.mark.parametrize("group", [1, 2, 4, 8])
@pytest.mark.parametrize("layout", ["any", "nhwc"])
def test_groups_in_words_are_requantised(group, layout):
    quant = {"src": Quant(1, 77), "weights": Quant(1), "dst": Quant(512, 128)}
    options = {"groups": 32 // group, "weights": "s8:any", "bias": None, "padding": 1, "quant": quant, "dtype": "u8"}
    problem = convolution((2, 32, 9, 21), 32, 3, f"u8:{layout}", **options)
    if 1 < group < chosen_isa().lanes:
        assert adapter.primitive(problem, engine="cpu").impl.startswith("grouped")
    check(problem, directions=["forward_inference"])


@pytest.mark.parametrize(
    ("outputs", "inputs", "groups"),
    cases([1, 2, 3, 5], [127, 256], [1, 3], emulated=lambda *case: case == (3, 127, 1)),
)
def test_few_outputs_sum_their_bytes_lengthwise(outputs, inputs, groups):
    options = {"weights": "s8:any", "bias": "s32", "padding": 1, "groups": groups, "dtype": "s32"}
    for dtype in ("u8", "s8"):
        quant = {"src": Quant(1, 101), "weights": Quant(1)}
        shape = (1, inputs * groups, 2, 5)
        problem = convolution(shape, outputs * groups, (2, 3), f"{dtype}:nhwc", quant=quant, **options)
        assert outputs > 2 or adapter.primitive(problem, engine="cpu").impl.startswith("lengthwise")
        check(problem, directions=["forward_inference"], bias=np.arange(outputs * groups))


@pytest.mark.parametrize(
    ("kernel", "stride", "width", "layout"),
    cases(
        [3, 5, 7],
        [1, 2],
        [1, 6, 13, 16, 9000],
        ["any", "nhwc"],
        emulated=lambda *case: case in [(3, 1, 6, "any"), (5, 2, 16, "nhwc")],
    ),
)
def test_depthwise_bytes_sum_exactly_up_to_each_edge(kernel, stride, width, layout):
    quant = {"src": Quant(1, 201), "weights": Quant(1, -3), "dst": Quant(1024, 128)}
    channels = 19 if layout == "any" else 80 if width < 99 else 16
    options = {"groups": channels, "stride": stride, "weights": "s8:any", "bias": "s32"}
    for before, dtype in [(kernel // 2, "s32"), (kernel, "s32"), (kernel - 1, "u8")]:
        padding = [(kernel // 2,) * 2, (before, kernel // 2)]
        scales = quant if dtype == "u8" else quant | {"dst": Quant(1)}
        problem = convolution(
            (1, channels, 3, width),
            channels,
            kernel,
            f"u8:{layout}",
            padding=padding,
            quant=scales,
            dtype=dtype,
            **options,
        )
        check(problem, directions=["forward_inference"], bias=np.arange(channels))


@pytest.mark.parametrize("layout", ["any", "nhwc"])
@pytest.mark.parametrize("dtype", ["s8", "f32"])
@pytest.mark.parametrize("padding", [1, ((70, 0), (0, 70))])
def test_depthwise_bytes_in_several_tiles(layout, dtype, padding):
    """Some of which lie wholly in the padding."""
    quant = {"src": Quant(1, 77), "weights": Quant(1)} | ({"dst": Quant(512, -5)} if dtype == "s8" else {})
    options = {"groups": 144, "weights": "s8:any", "bias": "s32", "quant": quant, "dtype": dtype, "padding": padding}
    problem = convolution((2, 144, 41, 67), 144, 3, f"u8:{layout}", **options)
    check(problem, directions=["forward_inference"], bias=np.arange(144))


@pytest.mark.parametrize(
    ("channels", "size", "types"),
    cases([3, 114, 115, 300], [4, 14], ["u8 s8", "s8 u8"], emulated=lambda *case: case == (115, 4, "u8 s8")),
)
def test_integer_winograd_is_exact_at_the_largest_sums(channels, size, types, monkeypatch, fresh_plans):
    monkeypatch.setattr(winograd.Tasks, "cost", property(lambda tasks: -tasks.window.m))
    src, weights = types.split()
    quant = {"src": Quant(1, 0 if src == "u8" else 127), "weights": Quant(1)}
    options = {"weights": weights, "bias": "s32", "algorithm": "winograd", "padding": 1, "quant": quant, "dtype": "s32"}
    problem = convolution((1, channels, size, size), 3, 3, f"{src}:nhwc", **options)
    assert adapter.primitive(problem)._wanted["weights"]._packing.parameters[0] == 4
    ends = {"u8": (255, 0), "s8": (-128, 127)}
    for pattern in (0, np.indices(problem.src.shape)[2:].sum(0) % 2, np.indices(problem.src.shape)[2:].sum(0) // 2 % 2):
        values = np.broadcast_to(np.take(ends[src], pattern), problem.src.shape)
        extreme = np.full(problem.weights.shape, ends[weights][0])
        check(problem, directions=["forward_inference"], src=values, weights=extreme, bias=np.arange(3))


@pytest.mark.parametrize(
    ("layer", "source", "zero_point"),
    cases(
        [
            ((1, 8, 3, 5), 16, 1, {}),
            ((2, 132, 9, 7), 70, 1, {"stride": 2}),
            ((1, 256, 7, 7), 16, 3, {"padding": 1}),
            ((1, 96, 5, 5), 40, 5, {"padding": 2, "stride": 2}),
            ((1, 512, 4, 6), 32, 3, {"padding": 1, "groups": 2}),
            ((1, 24, 3, 3), 8, (1, 4), {"padding": 2}),
        ],
        ["u8:nhwc", "s8:nhwc"],
        [0, 5],
        emulated=lambda layer, source, zero_point: layer[0][1] == 8 and source == "u8:nhwc",
    ),
)
def test_bytes_are_read_where_they_lie_and_only_zeros_are_skipped(layer, source, zero_point):
    shape, outputs, kernel, options = layer
    options = options | {"weights": "s8:any", "bias": None, "algorithm": "direct"}
    quant = {"src": Quant(1, zero_point)}
    check_all(convolution(shape, outputs, kernel, source, quant=quant, dtype="s32", **options))
    quant |= {"dst": Quant(4099, 128)}
    check_all(convolution(shape, outputs, kernel, source, quant=quant, dtype="u8", **options), rounded=True)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize(("rows", "dtype"), [(1, "s32"), (40, "s32"), (40, "u8")])
def test_bytes_may_start_within_a_word(isa, rows, dtype):
    x = np.arange(1 + rows * 72).astype(np.uint8)[1:].reshape(rows, 72)
    with using(isa):
        np.testing.assert_array_equal(ops.linear(x, np.eye(72, dtype=np.int8), dtype=dtype), x)
