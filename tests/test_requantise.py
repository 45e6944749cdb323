"""The end of an int8 layer, which estimates each result and must give what a true division would."""

import numpy as np
import pytest
from harness import ISAS, ONLY_ISA, cases, check, desc, every_backend, using
from test_convolution import convolution

from adapter import Quant, ops, post

RELU = post.Eltwise("relu")


@every_backend
def test_requantising_rounds_the_true_quotient(backend):
    """Each bias is within a few units in the last place of half a step, where a reciprocal alone would differ."""
    x, w = np.zeros((1, 4, 1), np.uint8), np.zeros((7 * 255, 1, 1), np.int8)
    for scale in np.float32([0.1, 3, 0.0123, 1.9999999, 7e-20, 7e-38, 3e29][: 2 if ONLY_ISA else None]):
        halves = (np.arange(255, dtype=np.float32) + 0.5) * scale
        bias = (halves.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32).ravel()
        with using(backend):
            y = ops.conv(x, w, bias, quant={"dst": Quant(float(scale))}, dtype="u8", layout="NWC")
        np.testing.assert_array_equal(y[0, 0], np.rint(bias / scale))


@every_backend
@pytest.mark.parametrize(
    ("target", "steps"),
    cases(
        [("u8", 0, 0.0123), ("u8", 131, 0.37), ("s8", -7, -0.9)],
        [0, 60, 400, 1000, 40000],
        emulated=lambda _, n: n == 400,
    ),
)
def test_requantising_equals_quantising_the_real_result(backend, target, steps):
    """The sums cancel a bias of so many steps. Some fall by chance within a rounding error of a tie."""
    dtype, zero_point, scale = target
    rng, pixels = np.random.default_rng(0), 37 if ONLY_ISA else 9001
    x, w = rng.integers(0, 256, (1, pixels, 3), np.uint8), rng.integers(-128, 128, (123, 3, 1), np.int8)
    x[..., 0], w[:, 0] = 255, 127
    factors = rng.uniform(0.5, 1, 123) * abs(scale) * max(steps, 100) / (255 * 127)
    w[:, 1:] //= 1 + steps // 400
    quant, bias = {"weights": Quant(factors)}, np.float32(-factors * 255 * 127 * (steps > 0))
    options = {"layout": "NWC", "post_ops": [post.Eltwise("clamp", -99 * abs(scale), 999)][: zero_point != 0]}
    with using(backend):
        real = ops.conv(x, w, bias, quant=quant, **options)
        result = ops.conv(x, w, bias, quant=quant | {"dst": Quant(scale, zero_point)}, dtype=dtype, **options)
    limits = np.iinfo(result.dtype)
    np.testing.assert_array_equal(
        result, np.clip(np.rint(real / np.float32(scale)) + zero_point, limits.min, limits.max)
    )


@pytest.mark.parametrize(
    ("shape", "groups"),
    cases([(1, 19, 5, 4), (2, 19, 41, 9), (1, 19, 3, 9000)], [1, 19], emulated=lambda shape, _: shape[2] == 5),
)
def test_requantising_saturates_and_takes_nan_to_the_zero_point(shape, groups):
    quant = {"src": Quant(0.02, 9), "weights": Quant(0.01), "dst": Quant(0.1, 7)}
    options = {"groups": groups, "padding": 1, "weights": "s8:any", "quant": quant, "dtype": "u8", "bias": "f32"}
    problem = convolution(shape, 19, 3, "u8:any", post_ops=[post.Eltwise("clamp", 0.3, 1e9)], **options)
    bias = np.resize([np.nan, np.inf, -np.inf, 1e30, 0, 5], 19)
    result = check(problem, directions=["forward_inference"], rounded=True, bias=bias)["dst"]
    assert [set(result[:, i].flat) for i in range(4)] == [{7}, {255}, {10}, {255}]


@pytest.mark.parametrize("isa", [isa for isa in ISAS if isa != "cuda"])
@pytest.mark.parametrize(
    ("dtype", "steps", "ends"),
    cases(
        ["u8", "s8"],
        [0.37, 4.1, 300],
        [[], [RELU], [post.Eltwise("hardswish")]],
        emulated=lambda *case: case == ("s8", 0.37, [RELU]),
    ),
)
def test_a_residual_is_added_before_rounding(isa, dtype, steps, ends):
    """The sums cancel a residual whose unit is so many steps. It is also the target."""
    rng, pixels, scale = np.random.default_rng(0), 39 if ONLY_ISA else 4001, 0.0123
    x, w = rng.integers(0, 256, (1, pixels, 3), np.uint8), rng.integers(-128, 128, (123, 3, 1), np.int8)
    w[:, 0], w[:, 1:] = -127, w[:, 1:] // min(int(1 + 4 * steps), 127)
    zero_point = -128 * (dtype == "s8")
    residual = (np.repeat(x[..., :1], 123, 2).astype(int) + zero_point).astype({"u8": np.uint8, "s8": np.int8}[dtype])
    quant, bias = {"weights": Quant(rng.uniform(0.999, 1, 123) * steps * scale / 127)}, np.float32(rng.random(123))
    options = {"layout": "NWC", "post_ops": [post.Sum(residual, steps * scale, zero_point), *ends]}
    with using(isa):
        real = ops.conv(x, w, bias, quant=quant, **options)
        ops.conv(x, w, bias, quant=quant | {"dst": Quant(scale, 9)}, dtype=dtype, out=residual, **options)
    limits = np.iinfo(residual.dtype)
    np.testing.assert_array_equal(residual, np.clip(np.rint(real / np.float32(scale)) + 9, limits.min, limits.max))


@pytest.mark.parametrize(
    ("layout", "groups", "end"),
    cases(
        ["nchw", "nhwc", "nChw8c", "nChw16c", "nChw64c"],
        [1, 3, 57],
        ["f32", "sum", "abs"],
        emulated=lambda *case: (
            case in [("nChw16c", 1, "f32"), ("nhwc", 3, "sum"), ("nchw", 3, "abs"), ("nChw16c", 57, "abs")]
        ),
    ),
)
def test_every_ending_in_every_layout(layout, groups, end):
    quant = {"src": Quant(1, 77), "weights": Quant(2.0 ** -(np.arange(57) % 3))}
    options = {"groups": groups, "padding": 1, "weights": "s8:any", "bias": "s32", "algorithm": "direct"}
    for plane in [(1, 1), (1, 3), (9, 31), (3, 23 if layout == "nchw" else 7)][3 * bool(ONLY_ISA) :]:
        shape = (2, 57, *plane)
        step = {"f32": RELU, "sum": post.Sum(desc(shape, f"s8:{layout}"), 256.0, 5), "abs": post.Eltwise("abs")}[end]
        ending = (
            {"dtype": "f32", "quant": quant}
            if end == "f32"
            else {"dtype": "u8", "quant": quant | {"dst": Quant(1024, 100)}}
        )
        problem = convolution(shape, 57, 3, f"u8:{layout}", post_ops=[step], **options, **ending)
        check(problem, directions=["forward_inference"], bias=np.arange(57))
