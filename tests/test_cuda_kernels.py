"""Problems that span the CUDA kernels' own tiles, splits and forms. The other tables run on the GPU too."""

import itertools
from unittest import mock

import gpu
import harness
import numpy as np
import pytest
from emulator.build import kernel_names
from harness import check, desc, planned
from hypothesis import given
from hypothesis import strategies as st
from test_convolution import check_all, convolution
from test_reorder import compare
from test_rnn import recurrent

import adapter
from adapter import (
    LRN,
    RNN,
    BatchNorm,
    BinaryConvolution,
    Convolution,
    Deconvolution,
    InnerProduct,
    Pooling,
    Quant,
    ROIPooling,
    Softmax,
    Sum,
    ops,
    post,
)
from adapter.core.memory import allocate
from adapter.engines.cuda import gemm, hardware, launch, pooling_bands, rnn_steps, threads
from adapter.engines.cuda.sources import text
from adapter.engines.cuda.tiles import Multiplier

pytestmark = pytest.mark.skipif(not gpu.IS_PRESENT, reason="there is neither a GPU nor an emulator")


@pytest.fixture(autouse=True)
def only_the_gpu_at_any_size(monkeypatch):
    monkeypatch.setattr(harness, "ISAS", ["cuda"])
    monkeypatch.setattr(gpu, "MOST_EMULATED_WORK", 1 << 40)
    with gpu.pretending(1):
        yield


def transposes():
    for dtype, target in [("f32", "f32"), ("f16", "f16"), ("u8", "u8"), ("f32", "bin")]:
        for shape in [(2, 70, 131), (1, 3, 2100), (1, 1100, 3)]:
            compare(desc(shape, f"{dtype}:ncw"), desc(shape, f"{target}:nwc"))
        compare(desc((2, 19, 300), f"{dtype}:nwc"), desc((2, 19, 300), f"{target}:nCw8c"))
    for axis in (0, 1, 2):
        compare(desc((2, 19, 300), "f32:ncw"), desc((2, 19, 300), "s8:nCw16c"), axis, True)
        compare(desc((2, 3, 300), "s8:ncw"), desc((2, 3, 300), "f16:nwc"), axis, True)
    compare(desc((1, 7, 57), "f32:ncw"), desc((1, 7, 57), "f32:nCw8c"))


def windows():
    for dtype in ("f32", "bf16", "f16", "s8"):
        for tag in ("ncw", "nwc", "nCw4c"):
            check(Pooling(desc((2, 12, 300), f"{dtype}:{tag}"), "max"))
            check(Pooling(desc((2, 12, 30), f"{dtype}:{tag}"), "avg_include_padding", 3, 2, 1))
        if dtype != "s8":
            check(Pooling(desc((2, 12, 30), f"{dtype}:nwc"), "max", 9, 2, 1))
            check(Pooling(desc((2, 12, 60), f"{dtype}:nwc"), "max", 9, 9, 1, return_indices=True))
            for size, tag in itertools.product((5, 12, 19), ("nwc", "ncw")):
                check(LRN(desc((2, 20, 33), f"{dtype}:{tag}"), size, 2.0))


def products():
    for spec in ("f32:nchw", "bf16:nhwc", "u8:nhwc"):
        for shape in [(2, 5, 9, 9), (1, 5, 3, 3)]:
            check_all(convolution(shape, 133, 3, spec, padding=1, bias=None))
        check_all(convolution((3, 6, 15, 15), 6, 3, spec, groups=6, padding=1, bias=None))
    check_all(convolution((3, 70, 15, 15), 67, 1))
    check_all(convolution((1, 3, 5, 5), 2, 3, algorithm="winograd"))
    check_all(InnerProduct(desc((2, 34000), "u8"), desc((3, 34000), "u8"), dtype="f32"))
    check_all(convolution((1, 68000, 1), 2, 1, "u8:nwc", groups=2, bias=None))
    check_all(BinaryConvolution(desc((1, 64, 9, 9), "bin:any"), desc((9, 64, 3, 3), "bin:any"), padding=1))


def pipelines():
    if gpu.IS_REAL and not hardware.least().has_warp_groups:
        pytest.skip("this GPU is not sm_90")
    with gpu.pretending(2, 9):  # so that a block takes several tiles
        check_all(convolution((3, 40, 17, 17), 136, 1, "f16:nhwc"))


def chains():
    for spec in ("f32:nchw", "bf16:nhwc"):
        check(BatchNorm(desc((6, 3, 57, 59), spec), use_scale_shift=True, fuse_bn_relu=True))
        for axis in (1, 3):
            check(Softmax(desc((1, 300, 2, 37), spec), axis))
    check(Sum([desc((2, 7), "s32")] * 2))
    compare(desc((3, 2, 9000), "s8"), desc((3, 2, 9000), "s8:oiw_s8s8"))
    for cell, gates in [("lstm", 4), ("gru", 3)]:
        check(RNN(desc((2, 2, 3)), desc((1, 1, 3, gates, 2)), desc((1, 1, 2, gates, 2)), cell=cell))
    check(ROIPooling(desc((1, 5, 4, 4)), desc((1, 5)), 2), rois=[[0, 0, 0, 3, 2]])


@pytest.mark.parametrize(
    ("problems", "files"),
    [
        (transposes, ["reorder"]),
        (windows, ["pooling", "pooling_tiles", "pooling_bands", "lrn"]),
        (
            products,
            ["convolution", "few_columns", "narrow_gradient", "narrow_groups", "depthwise", "binary", "winograd"],
        ),
        (pipelines, ["pipeline"]),
        (chains, ["pointwise", "softmax", "rnn", "roi_pooling"]),
    ],
)
def test_every_kernel_runs(problems, files, monkeypatch, fresh_plans):
    launched, real = set(), launch._raw_kernel
    monkeypatch.setattr(launch, "_raw_kernel", lambda variant: launched.add(variant[:2]) or real(variant))
    problems()
    assert {(file, name) for file in files for name in kernel_names(text(file))} <= launched


@pytest.mark.parametrize("problems", [transposes, windows, products, pipelines, chains])
def test_the_kernels_for_huge_tensors(problems, monkeypatch):
    monkeypatch.setattr(launch, "_LARGE", 1)
    problems()


QUANT = {"src": Quant(0.5, 9), "weights": Quant(0.25, 130)}
FACTORS = {
    "f32 planes": (8, lambda: convolution((2, 12, 6, 6), 20, 3, "f32:nchw", padding=1)),
    "f32 channels": (8, lambda: convolution((2, 12, 6, 6), 20, 3, "f32:nhwc", padding=1)),
    "f16 channels": (8, lambda: convolution((2, 24, 6, 6), 24, 3, "f16:nhwc", padding=1)),
    "f16 channels on sm_90": (9, lambda: convolution((2, 40, 6, 6), 72, 3, "f16:nhwc", padding=1)),
    "bf16 planes on sm_90": (9, lambda: convolution((2, 330, 8, 12), 136, 1, "bf16:nchw")),
    "bf16 odd on sm_90": (9, lambda: convolution((2, 15, 7, 5), 24, 3, "bf16:nchw")),
    "f16 image on sm_90": (9, lambda: convolution((1, 3, 9, 9), 64, 7, "f16:nhwc", stride=2, padding=3)),
    "u8 channels on sm_90": (9, lambda: convolution((2, 80, 6, 6), 20, 3, "u8:nhwc", padding=1, bias=None)),
    "f16 before sm_80": (7, lambda: convolution((2, 24, 6, 6), 24, 1, "f16:nhwc")),
    "bf16 planes": (8, lambda: convolution((2, 70, 4, 6), 24, 1, "bf16:nchw")),
    "bf16 odd": (8, lambda: convolution((2, 5, 7, 5), 19, 3, "bf16:nhwc")),
    "s8 channels": (8, lambda: convolution((2, 48, 6, 6), 20, 3, "s8:nhwc", padding=1, bias=None)),
    "u8 zero points": (
        8,
        lambda: Convolution(desc((2, 16, 6, 6), "u8:nhwc"), desc((20, 16, 3, 3), "u8:any"), padding=1, quant=QUANT),
    ),
    "u8 matrices": (8, lambda: InnerProduct(desc((70, 300), "u8"), desc((20, 300), "u8:io"), quant=QUANT)),
}


@pytest.mark.parametrize("name", FACTORS)
def test_every_tile_that_a_product_may_choose(name, monkeypatch):
    (major, problem), offered = FACTORS[name], []
    if major == 9 and gpu.IS_REAL and not hardware.least().has_warp_groups:
        pytest.skip("this GPU is not sm_90")

    def choose(size, candidates, may_split, *loaded):
        candidates = [each for each in candidates if major != 9 or each.multiplier >= Multiplier.warp_group]
        offered.append(len(candidates))
        return candidates[number % len(candidates)], 1 + may_split * (number % 3 == 2)

    monkeypatch.setattr(gemm, "choose", choose)
    for number in itertools.count():
        with gpu.pretending(1, major):
            check(problem(), directions=[["forward_inference"], None][number % 4 == 0], seed=number)
        if number + 1 >= max(offered):
            break
    assert number >= 5


@pytest.mark.parametrize("spec", ["f32:nchw", "f16:nchw", "f32:nhwc", "bf16:nhwc"])
@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (3, 1, 1), (5, 1, 2), (4, 3, 1), (1, 4, 0)])
@pytest.mark.parametrize("width", [16, 19])
def test_tall_tiles_of_pixels(spec, window, width):
    shape, (kernel, stride, padding) = (2, 8, 19, width), window
    depthwise = convolution(shape, 8, kernel, spec, groups=8, stride=stride, padding=padding)
    with gpu.pretending(0):  # so that any problem fills it
        for algorithm in ("max", "avg_exclude_padding"):
            check(Pooling(desc(shape, spec), algorithm, *window))
        check(depthwise, directions=["forward_inference", "backward_data"])
    check(depthwise, directions=["backward_weights"])


def test_a_value_that_no_tap_meets_stays_out_of_its_gradient():
    """The last tile of pixels hangs over the edge, where the first taps would meet the last row and column."""
    values = np.ones((2, 4, 13, 13), np.float32)
    values[..., -1, :] = values[..., -1] = np.inf
    for spec in ("f32:nchw", "f32:nhwc"):
        check(
            convolution(values.shape, 4, 3, spec, groups=4),
            directions=["backward_weights"],
            src=values,
            diff_dst=np.ones((2, 4, 11, 11)),
        )


@pytest.mark.parametrize("direction", ["forward_inference", "backward"])
def test_the_order_of_pooling_kernels(direction):
    def chosen(tag, *options):
        return adapter.primitive(Pooling(desc((2, 8, 6, 6), f"f32:{tag}"), "max", *options), direction, "cuda").impl

    problem = Pooling(desc((2, 8, 6, 6)), "max", 2)
    assert [name for name, _ in adapter.explain(problem, direction, "cuda")] == [
        chosen("nhwc"),
        chosen("nChw8c", 2),
        chosen("nchw", 2),
    ]
    assert chosen("nchw") == "global:cuda"


def test_a_tall_matrix_stays_within_the_grid():
    x = np.arange(131072, dtype=np.float32).reshape(-1, 1) - 9
    with adapter.config(engine="cuda"):
        assert (ops.softmax(x) == 1).all()
        np.testing.assert_array_equal(ops.relu(x), x.clip(0))
        np.testing.assert_array_equal(ops.linear(x, np.float32([[2]])), 2 * x)


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 2**16, 2**30 + 1, 2**31 - 1])
def test_a_divisor_is_exact_below_two_to_the_31(divisor):
    value, magic, shift = threads.divisor(divisor)
    top = (2**31 - 1) // divisor * divisor
    for n in (0, divisor - 1, divisor, top - 1, top, 2**31 - 1):
        assert magic < 2**32
        assert ((n * magic >> 32) + n) % 2**32 >> shift == n // value


def test_offsets_past_two_to_the_32_bytes():
    far = adapter.MemoryDesc((2, 3), "u8", strides=(2**32 + 5, 1))
    values = np.uint8([[1, 2, 3], [4, 5, 6]])
    there = adapter.reorder(values, out=allocate(far, "cuda:0"))
    assert there._as(desc((3,), "u8"), 2**32 + 5).numpy().tolist() == [4, 5, 6]
    np.testing.assert_array_equal(there.numpy(), values)


@pytest.mark.parametrize("cell", ["vanilla", "lstm", "lbr_gru"])
@pytest.mark.parametrize(("batch", "hidden", "most"), [(35, 11, 2**28), (3, 132, 2**28), (3, 9, 0)])
def test_the_steps_of_a_layer_together_or_apart(cell, batch, hidden, most, monkeypatch):
    monkeypatch.setattr(rnn_steps, "_MOST_PRODUCTS", most)
    problem, weights = recurrent(cell, 3, batch, 2, hidden, direction="concat" if hidden < 99 else "reverse")
    check(problem, directions=["forward_inference", "backward"], **weights)


@pytest.mark.parametrize("spec", ["u8:nhwc", "s8:nhwc", "u8:nchw"])
@pytest.mark.parametrize(("inputs", "outputs", "stride"), [(4, 4, 1), (2, 7, 2), (3, 2, 1)])
def test_small_groups_of_bytes_are_exact(spec, inputs, outputs, stride):
    quant = {"src": adapter.Quant(1, 100), "weights": adapter.Quant(1, 131)}
    options = {"groups": 3, "stride": stride, "padding": 1, "quant": quant, "dtype": "s32", "algorithm": "direct"}
    problem = convolution((2, 3 * inputs, 5, 16), 3 * outputs, 3, spec, weights="u8:any", bias=None, **options)
    check(problem, directions=["forward_inference"])


@given(st.data())
def test_a_few_columns_in_each_group(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    rank, groups, few, many = pick(1, 2, 2, 3), pick(1, 1, 3, 5), pick(1, 2, 3, 4, 6, 8), pick(1, 2, 3, 8, 20, 36)
    sizes = [pick(3, 4), pick(3, 6), pick(5, 8, 16, 21)][-rank:]
    kernel, dilation = pick((1, 1), (2, 1), (3, 1), (3, 2), (4, 1), (7, 1))
    options = {"stride": pick(1, 1, 2, 3), "padding": kernel * dilation // 2, "dilation": dilation, "groups": groups}
    spec = f"{pick('f32', 'f16', 'bf16')}:{pick(*harness.activation_tags(rank + 2)[:2])}"
    direction, channels = pick(
        ("forward_inference", (many, few)), ("backward_data", (few, many)), ("backward_weights", (many, few))
    )
    post_ops = pick([], [post.Sum(), post.PRelu()]) if direction == "forward_inference" else []
    inputs, outputs = (groups * each for each in channels)
    window = [min(kernel, 2)] * (rank - 1) + [kernel]
    problem = convolution((2, inputs, *sizes), outputs, window, spec, algorithm="direct", post_ops=post_ops, **options)
    with gpu.pretending(pick(1, 50)):
        check(problem, directions=[direction])


@pytest.mark.parametrize("spec", ["f32:nc{}", "f16:n{}c"])
@pytest.mark.parametrize(
    ("sizes", "kernel", "stride", "padding"),
    [
        ((8, 12), (4, 4), 4, 0),
        ((11, 14), (8, 4), 4, ((5, 1), (0, 3))),
        ((45,), (16,), 8, 4),
        ((4, 7, 9), (2, 3, 6), (2, 3, 3), 1),
        ((3, 20), (1, 8), (1, 8), 0),
    ],
)
def test_many_phases_are_one_product(spec, sizes, kernel, stride, padding, monkeypatch):
    monkeypatch.setattr("adapter.engines.cuda.convolution.each_phase", None)
    spec, options = spec.format("dhw"[-len(sizes) :]), {"stride": stride, "padding": padding}
    forward = convolution((2, 3, *sizes), 10, kernel, spec, weights=spec[:3], **options)
    check(forward, directions=["backward_data"])
    post_ops = [post.Sum(), post.PRelu()]
    check(Deconvolution(forward._dst, forward.weights, desc((3,)), post_ops=post_ops, **options))


@pytest.mark.parametrize("weights", ["f32:oi", "f32:io", "bf16:oi"])
@pytest.mark.parametrize("shape", [(1, 2), (7, 5000), (70, 33)])
def test_a_product_of_one_row(weights, shape):
    src, post_ops = desc((1, shape[1]), weights.partition(":")[0]), [post.Sum(), post.Eltwise("relu")]
    check_all(InnerProduct(src, desc(shape, weights), desc(shape[:1])))
    check_all(InnerProduct(src, desc(shape, weights), post_ops=post_ops))


@pytest.mark.parametrize(("pixels", "is_repacked"), [(1024, True), (1023, False)])
def test_weights_follow_the_channels_where_many_tiles_read_them(pixels, is_repacked):
    problem = convolution((1, 16, pixels), 16, 3, "f16:ncw", weights="f16:oiw", padding=1)
    for direction, name in [("forward_inference", "weights"), ("backward_weights", "diff_weights")]:
        step = adapter.primitive(problem, direction, "cuda")
        assert step.descs[name] == problem.weights
        assert (step._wanted[name] != problem.weights) == is_repacked
    if is_repacked:
        check_all(problem)


def test_long_chains():
    check(Sum([desc((3, 5))] * 131, np.linspace(-1, 1, 131)))
    chain = [post.ScaleShift()] * 32
    check_all(convolution((1, 2, 5), 3, 1, post_ops=chain), tolerance=1e-4)


def test_weights_packed_for_the_cpu_are_refused_with_the_reason():
    packed = adapter.primitive(convolution((1, 8, 9, 9), 8, 3, algorithm="winograd")).descs["weights"]
    with pytest.raises(adapter.Unimplemented, match="for the CPU: pass plain"):
        planned(adapter.Convolution(desc((1, 8, 9, 9)), packed), "forward_inference", "gemm:cuda")


@pytest.mark.parametrize("dtype", ["u8", "f16", "f32"])
@pytest.mark.parametrize("shape", [(2, 40, 301), (3, 3, 1501), (2, 33, 49), (1, 300, 134)])
def test_lines_that_begin_anywhere_in_a_pack(dtype, shape):
    for source, target in itertools.permutations(["ncw", "nwc", "cwn"], 2):
        compare(desc(shape, f"{dtype}:{source}"), desc(shape, f"{dtype}:{target}"))
    compare(desc(shape, f"{dtype}:ncw"), desc(shape, "f32:nCw16c"))


@pytest.mark.parametrize("spec", ["f32:nchw", "bf16:nhwc", "f32:nChw8c"])
@pytest.mark.parametrize(
    "window",
    [
        {"kernel": 9, "stride": 1, "padding": 4},
        {"kernel": (13, 8), "stride": (3, 2), "padding": ((5, 0), (2, 7)), "ceil_mode": True},
        {"kernel": 5, "stride": 1, "padding": 3, "dilation": (2, 3)},
        {"kernel": (17, 16), "stride": 2, "padding": 1},  # its workspace is s32
        {"kernel": 8, "stride": 9},
        {"output_size": (4, 7)},
        {"output_size": (30, 50)},
    ],
    ids=str,
)
@pytest.mark.parametrize("columns", [64, 1024])
def test_bands_of_rows(spec, window, columns, monkeypatch):
    """Few values make ties, which both passes of a maximum must settle as one pass would."""
    monkeypatch.setattr(pooling_bands, "_COLUMNS", columns)
    src = desc((1, 8 if "8c" in spec else 3, 19, 41), spec)
    values = np.random.default_rng(0).choice([-np.inf, 0, 1, 2, np.nan], src.shape, p=[0.6, 0.2, 0.15, 0.04, 0.01])
    values[:, 0] = -np.inf
    check(Pooling(src, "max", **window), src=values)
    check(Pooling(src, "avg_exclude_padding", **window))


def test_the_gradient_follows_indices_that_no_maximum_would_choose():
    problem = Pooling(desc((1, 1, 10, 9)), "max", 9, 1, return_indices=True)
    check(problem, directions=["backward"], indices=[[[[5 * 9 + 2], [5 * 9 + 6]]]])


@pytest.mark.parametrize("spec", ["f32:nchw", "f16:nchw", "f32:nhwc"])
@pytest.mark.parametrize("size", [1, 2, 5, 8, 17, 18])
def test_long_runs_of_channels(spec, size):
    check(LRN(desc((1, 150, 2, 3), spec), size, 2.0))
    with gpu.pretending(0):
        check(LRN(desc((1, 150, 2, 3), spec), size, 2.0))
        check(LRN(desc((1, 2, 37, 5), spec), size, 2.0, within_channel=True))


@pytest.mark.parametrize(("first", "rest"), [(1e4, 0.3), (1e6 + 1, 1e6), (3.3e33, 3.3e33)])
@pytest.mark.parametrize("layout", ["ncw", "nwc"])
def test_a_variance_does_not_depend_on_its_first_value(first, rest, layout):
    values = np.full((1, 4, 9000), rest, np.float32)
    values[..., 0] = first
    step = adapter.primitive(BatchNorm(desc(values.shape, f"f32:{layout}")), engine="cuda")
    results = step(src=adapter.reorder(values, layout))
    np.testing.assert_allclose(results["mean"].numpy(), values.mean((0, 2), float), rtol=2e-7)
    np.testing.assert_allclose(results["variance"].numpy(), values.var((0, 2), float), rtol=2e-7)


@pytest.mark.parametrize("scale", np.float32([0.3, 0.3 * 2.0**-120, 0.3 * 2.0**129]))
def test_a_result_is_quantised_by_a_true_division(scale):
    """Each sum is as near a tie as f32 allows, where a product with the reciprocal often falls on the other side."""
    steps = np.arange(-120, 120) + 0.5
    sums = np.float32(steps[np.abs(steps * np.float64(scale)) < 3e38] * np.float64(scale)).reshape(-1, 1)
    sums = np.concatenate(
        [sums, np.nextafter(sums, np.inf), np.nextafter(sums, -np.inf), [[np.inf], [-np.inf]]], dtype="f"
    )
    expected = np.rint(sums / scale).clip(-128, 127)
    assert scale > 1 or (expected != np.rint(sums * (1 / scale)).clip(-128, 127)).any()
    result = ops.linear(sums, np.float32([[1]]), dtype="s8", quant={"dst": Quant(scale)}, engine="cuda")
    np.testing.assert_array_equal(result, expected)


def test_a_window_whose_rows_span_more_than_two_to_the_31_elements():
    """The tensor is small enough for 32-bit indices. Only its first block runs, which reads the first columns."""
    src, corner = desc((1, 1, 2, 450_000_000), "u8:nchw"), np.arange(40, dtype=np.uint8).reshape(1, 1, 2, 20)
    step, real = Pooling(src, "max", 9, 1, 4), launch.Launch.__init__
    with mock.patch.object(launch.Launch, "__init__", lambda self, name, _, *a, **k: real(self, name, 1, *a, **k)):
        step = adapter.primitive(step, engine="cuda")
    x, near = allocate(src, "cuda:0"), adapter.MemoryDesc(corner.shape, "u8", strides=src.strides)
    adapter.reorder(corner, out=x._as(near))
    np.testing.assert_array_equal(
        step(src=x)["dst"]._as(near).numpy()[..., :16], ops.max_pool(corner, 9, 1, 4)[..., :16]
    )
