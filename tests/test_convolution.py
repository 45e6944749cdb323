from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from harness import (
    ISAS,
    ONLY_ISA,
    activation_tags,
    assert_close,
    call,
    cases,
    check,
    desc,
    every_backend,
    holding,
    implementations,
    planned,
    random_values,
    run,
    using,
)
from hypothesis import assume, given
from hypothesis import strategies as st

import adapter
from adapter import Convolution, Deconvolution, InnerProduct, MemoryDesc, Quant, ops, post
from adapter.core import registry
from adapter.engines.cpu import winograd
from adapter.engines.cpu.library import chosen_isa, supported_isas
from adapter.engines.cpu.patch import sweeps
from adapter.engines.cpu.stage import Stage
from adapter.engines.cpu.weighted import Pass, image_of, panel_width
from adapter.primitives.algorithms import DEFAULTS

ONE_EACH = ["forward_inference", "backward_data", "backward_weights"]
BOUNDS = {"bounded_relu": (1.5,), "clamp": (-1, 2)}


def convolution(shape, outputs, kernel, spec="f32:any", groups=1, weights=None, bias="f32", **options):
    kernel = (kernel,) * (len(shape) - 2) if isinstance(kernel, int) else kernel
    weights = desc((outputs, shape[1] // groups, *kernel), weights or f"{spec.partition(':')[0]}:any")
    return Convolution(desc(shape, spec), weights, bias and desc((outputs,), bias), groups=groups, **options)


def check_all(problem, **options):
    check(problem, directions=[each for each in ONE_EACH if each in problem.directions], **options)


def assert_depthwise_adds_in_place(shape, kernel, **options):
    """The residual is the target, and is added once."""
    rng, channels = np.random.default_rng(0), shape[1]
    x, w = (rng.integers(-9, 9, size).astype(np.float32) for size in (shape, (channels, 1, kernel, kernel)))
    with using("ref"):
        expected = ops.conv(x, w, groups=channels, **options)
    problem = convolution(shape, channels, kernel, groups=channels, bias=None, post_ops=[post.Sum()], **options)
    for impl in implementations(problem, "forward_inference"):
        step = planned(problem, "forward_inference", impl)
        out = adapter.reorder(expected, step.descs["dst"])
        result = call(step, {"src": adapter.as_tensor(x), "weights": adapter.as_tensor(w), "residual": out, "dst": out})
        np.testing.assert_array_equal(result["dst"].numpy(), 2 * expected, f"{impl}: {problem}")


@pytest.mark.kernels
@pytest.mark.parametrize(
    "problem",
    [
        convolution((1, 3, 7, 8), 19, 3, "f32:nchw", stride=2, padding=1),
        convolution((1, 5, 4, 5), 70, 1, "f32:nhwc"),
        convolution((2, 17, 5), 33, 2, "bf16:nCw16c", dilation=2, padding=((2, 0),)),
        convolution((1, 6, 2, 3, 4), 48, 2, "f16:ndhwc", groups=3),
        convolution((1, 80, 2, 17), 80, 3, groups=80, padding=1),
        convolution((1, 16, 3, 9), 16, 3, "u8:nhwc", groups=16, weights="s8:any", padding=1, bias=None),
        convolution((1, 19, 6, 5), 19, 3, "f32:nchw", groups=19, stride=2),
        convolution((1, 16, 5, 19), 16, 7, groups=16, stride=2, padding=3),
        convolution((1, 36, 3, 18), 36, 3, "f32:nhwc", groups=9, padding=1),
        convolution((1, 32, 3, 19), 32, 3, "f32:nhwc", groups=4, padding=1, stride=2),
        convolution((2, 48, 4, 9), 48, (2, 4), "f32:nhwc", groups=48, stride=2, dilation=2, padding=((1, 3), (4, 2))),
        convolution((2, 40, 3, 4), 64, 5, padding=2),
        convolution((1, 11, 2, 12), 22, (1, 4), groups=11),
        convolution((1, 3, 9, 11), 16, 3, stride=2, padding=1),
        convolution((1, 18, 8, 7), 20, 3, padding=1, algorithm="winograd"),
        convolution((1, 5, 2, 2), 66, 3, "f32:nchw", padding=1, algorithm="winograd"),
        Deconvolution(desc((1, 4, 3, 4), "f32:nChw8c"), desc((4, 9, 3, 2)), desc((18,)), stride=2, groups=2),
        InnerProduct(desc((1, 37)), desc((65, 37)), desc((65,))),
        InnerProduct(desc((7, 3, 2, 3)), desc((5, 3, 2, 3))),
    ],
)
def test_small_problems(problem):
    check_all(problem)


@pytest.mark.parametrize("spec", ["f32:nchw", "f32:nhwc", "f32:nChw8c"])
@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "options"),
    [
        ((2, 3, 61, 67), 70, 7, {"stride": 2, "padding": 3}),
        ((1, 900, 9, 11), 150, 1, {}),
        ((3, 130, 19, 23), 140, 3, {"padding": 1, "algorithm": "direct"}),
        ((3, 130, 19, 23), 140, 3, {"padding": 1, "algorithm": "winograd"}),
        ((9, 420, 5, 5), 70, 3, {"padding": 2, "algorithm": "winograd"}),
        ((1, 20, 5, 400), 20, 3, {"algorithm": "winograd"}),
        ((2, 150, 33, 35), 150, 3, {"padding": 1, "groups": 150}),
        ((2, 150, 33, 35), 150, 5, {"padding": 2, "stride": 2, "groups": 150}),
        ((2, 304, 17, 19), 304, 3, {"padding": 1, "stride": 2, "groups": 304}),
        ((1, 32, 9, 300), 32, 7, {"padding": 3, "groups": 32}),
        (
            (1, 48, 12, 27),
            48,
            5,
            {"padding": ((1, 7), (6, 0)), "groups": 48, "post_ops": [post.Sum(), post.Eltwise("relu")]},
        ),
        ((1, 128, 20, 20), 128, 3, {"groups": 32}),
        ((2, 320, 9, 21), 320, 3, {"groups": 20, "padding": 1, "post_ops": [post.Sum(), post.Eltwise("tanh")]}),
        ((2, 70, 9, 21), 70, (2, 3), {"groups": 35, "padding": 2, "stride": (3, 2)}),
        ((2, 35, 12, 21), 35, (4, 11), {"groups": 35, "padding": (1, 5)}),
        ((1, 24, 12, 37), 24, 9, {"groups": 24, "padding": 4, "stride": (1, 2)}),
        ((2, 70, 9, 21), 280, 3, {"groups": 70, "padding": 1, "post_ops": [post.Eltwise("relu")]}),
        ((1, 5, 9, 11), 10, 2, {"groups": 5, "stride": 2}),
        ((1, 60, 20, 20), 210, 3, {"groups": 2, "stride": 3}),
        ((1, 300, 33, 33), 17, 3, {"dilation": 12, "padding": 12}),
        ((1, 8, 40, 700), 9, 1, {"stride": 2}),
        ((2, 48, 23, 29), 48, 7, {"padding": 3, "stride": 2, "groups": 48}),
        ((2, 200, 21, 19), 70, 5, {"padding": ((6, 1), (0, 7)), "stride": 2, "post_ops": [post.Sum()]}),
        ((3, 300, 9, 7), 11, 5, {"padding": 4, "dilation": 2}),
    ],
)
def test_more_than_one_tile(shape, outputs, kernel, options, spec):
    check_all(convolution(shape, outputs, kernel, spec, **options))


@pytest.mark.parametrize(("outputs", "kernel"), cases([3, 5, 12, 20, 24, 40], [1, 3], emulated=lambda n, k: n == 20))
def test_groups_that_end_inside_a_panel(outputs, kernel):
    for post_ops in ([], [post.Eltwise("relu")], [post.Sum(scale=0.5)]):
        options = {"groups": 3, "padding": kernel // 2, "post_ops": post_ops}
        check(convolution((1, 15, 5, 7), 3 * outputs, kernel, "f32:nhwc", **options), directions=["forward_inference"])


@pytest.mark.parametrize("outputs", [5, 24, 56])
def test_a_last_vector_of_outputs_over_many_chunks_and_tiles(outputs):
    check_all(convolution((1, 200, 27, 29), 2 * outputs, 3, "f32:nhwc", groups=2, stride=(1, 2), padding=1))


@st.composite
def windows(draw, types, transposed=False):
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 1, 1, 2, 3, 19]))

    def per_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    inputs, outputs = (draw(st.integers(1, 70 // groups) | st.just(1)) for _ in range(2))
    shape = (draw(st.integers(0, 3)), inputs * groups, *per_axis(1, (40, 14, 6)[rank - 1]))
    src = desc(shape, f"{draw(st.sampled_from(types))}:{draw(st.sampled_from(activation_tags(rank + 2)))}")
    options = {"groups": groups, "padding": list(zip(per_axis(0, 3), per_axis(0, 3), strict=True))}
    if rank == 2 and groups == 1 and draw(st.booleans()):
        kernel, options["algorithm"] = (3, 3), "winograd"
    else:
        kernel, options["stride"], options["dilation"] = (
            per_axis(1, 4),
            per_axis(1, 3),
            per_axis(1, draw(st.integers(1, 4))),
        )
    channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    weights = MemoryDesc((*channels, *kernel), draw(st.sampled_from(types)), draw(st.sampled_from(["any", None])))
    return src, weights, desc((outputs * groups,)) if draw(st.booleans()) else None, options


def valid(make, *arguments, **options):
    try:
        return make(*arguments, **options)
    except adapter.InvalidArgument:
        assume(False)


@given(windows(["f32", "f32", "bf16", "f16"]), st.integers(0, 999))
def test_random_convolutions(window, seed):
    check_all(valid(Convolution, *window[:3], **window[3]), seed=seed)


@given(windows(["f32", "f32", "bf16", "f16"], transposed=True), st.integers(0, 999))
def test_random_deconvolutions(window, seed):
    check_all(valid(Deconvolution, *window[:3], **window[3], output_padding=seed % 5 // 4), seed=seed)


@given(st.lists(st.integers(1, 5), max_size=3), st.integers(0, 70), st.integers(1, 500), st.integers(1, 90), st.data())
def test_random_inner_products(window, batch, inputs, outputs, data):
    dtype, tag = (
        data.draw(st.sampled_from(["f32", "bf16", "s8"])),
        data.draw(st.sampled_from(activation_tags(len(window) + 2))),
    )
    inputs = inputs // 10 + 1 if window else inputs
    bias = desc((outputs,), "s32" if dtype == "s8" else "f32") if batch % 2 else None
    problem = InnerProduct(
        desc((batch, inputs, *window), f"{dtype}:{tag}"), desc((outputs, inputs, *window), dtype), bias
    )
    check_all(problem, bias=np.arange(outputs))


@st.composite
def post_ops(draw):
    def eltwise(name):
        return post.Eltwise(name, *BOUNDS.get(name, ()))

    smooth = st.sampled_from(sorted(DEFAULTS.keys() - {"sqrt", "exp", "not", "square"})).map(eltwise)
    others = [
        post.Sum(),
        post.Sum(None, 0.5, 3),
        post.ScaleShift(),
        post.PRelu(),
        post.PRelu(desc((1,))),
        post.Eltwise("relu"),
    ]
    chain = draw(st.lists(smooth | st.sampled_from(others), max_size=4))
    if draw(st.integers(0, 2)) == 0:
        chain.insert(draw(st.integers(0, len(chain))), post.DepthwiseConv(stride=draw(st.integers(1, 2))))
    return chain


@given(windows(["f32", "f32", "bf16"]) | windows(["u8"]), post_ops(), st.integers(0, 999))
def test_random_post_ops(window, chain, seed):
    src, weights, bias, options = window
    if src.ndim != 4 or "algorithm" in options:
        chain = [each for each in chain if not isinstance(each, post.DepthwiseConv)]
    quant = {"src": Quant(0.001, 128), "weights": Quant(0.002, 128)} if src.dtype == "u8" else None
    check_all(valid(Convolution, src, weights, bias, **options, post_ops=chain, quant=quant), tolerance=2e-4, seed=seed)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [pytest.param((1, 5, 4, 5), marks=pytest.mark.kernels), (2, 9, 70, 45)])
def test_a_fused_depthwise_convolution(shape, stride):
    fused = post.DepthwiseConv(desc((70, 1, 3, 3)), desc((70,)), stride)
    chain = [post.Eltwise("relu"), fused, post.Sum(), post.Eltwise("bounded_relu", 6)]
    check_all(convolution(shape, 70, 1, post_ops=chain))


def test_a_depthwise_convolution_is_fused_to_one_that_goes_around_its_padding():
    fused = post.DepthwiseConv(desc((24, 1, 3, 3)), desc((24,)), 1)
    check_all(convolution((2, 96, 83, 70), 24, 3, stride=2, padding=1, post_ops=[fused]))


@pytest.mark.parametrize("name", DEFAULTS)
def test_every_eltwise_post_op(name):
    problem = convolution((1, 1, 9), 3, 1, post_ops=[post.Eltwise(name, *BOUNDS.get(name, ()))], bias=None)
    check_all(problem, src=np.linspace(-4, 4, 9), weights=np.array([1, 0.5, -2]))


@pytest.mark.kernels
@every_backend
def test_known_values(backend):
    def ones(*shape, dtype=np.float32):
        return np.ones(shape, dtype)

    with using(backend):
        dirty = holding(desc((1, 17, 2, 2), "f32:nChw16c"), ones(1, 17, 2, 2))
        assert np.isnan(dirty.data).any()
        assert ops.conv(dirty, ones(1, 17, 1, 1)).numpy().ravel().tolist() == [17] * 4

        x = np.float32([[[1, 2, 3, 4]]])
        assert ops.conv(x, ones(1, 1, 3), padding=1, post_ops=[post.Sum(x)], out=x) is x
        assert x.ravel().tolist() == [4, 8, 12, 11]

        assert ops.conv(255 * ones(1, 4, 1, dtype=np.uint8), 127 * ones(1, 4, 1, dtype=np.int8)).item() == 129540
        assert ops.linear(255 * ones(1, 4, dtype=np.uint8), 127 * ones(1, 4, dtype=np.int8)).item() == 129540
        assert ops.conv(ones(0, 2, 5, 5), ones(3, 2, 3, 3)).shape == (0, 3, 3, 3)


@every_backend
def test_known_gradients(backend):
    def ones(desc):
        return np.ones(desc.shape, np.float32)

    with using(backend):
        for kernel in (1, 2, 7, 25):
            problem = Convolution(desc((300, 1, 25, 16)), desc((64, 1, kernel, 16)))
            step = adapter.primitive(problem, "backward_weights")
            gradient = step(**{name: ones(step.descs[name]) for name in step.inputs})["diff_weights"]
            assert (gradient.numpy() == 300 * (26 - kernel)).all()
        step = adapter.primitive(
            Convolution(desc((1, 9, 32, 32)), desc((3, 9, 5, 5)), stride=3, padding=1), "backward_data"
        )
        gradient = step(**{name: ones(step.descs[name]) for name in step.inputs})["diff_src"]
        assert gradient.numpy()[0, 0, 0, -6:].tolist() == [6, 6, 3, 3, 3, 0]


@pytest.mark.parametrize(
    ("outputs", "window", "dtype"),
    cases(
        [5, 16, 20, 24, 27, 32, 72, 88, 96],
        [(32, 1, 1), (6, 2, 2), (18, 3, 2), (34, 1, 1), (412, 1, 1)],
        ["f32", "bf16"],
        emulated=lambda *case: case in [(outputs, (32, 1, 1), "f32") for outputs in (5, 16, 20, 27)],
    ),
)
def test_few_outputs_take_their_words_in_twins(outputs, window, dtype):
    inputs, kernel, stride = window
    shape = (1, inputs, 10 * stride + 1, 11 * stride)  # rows enough for each of two threads
    problem = convolution(shape, outputs, kernel, f"{dtype}:nhwc", weights=dtype, stride=stride, padding=kernel // 3)
    src = np.random.default_rng(0).normal(size=shape)
    src[0, -1, 1, 1] = np.inf
    check(problem, directions=["forward_inference"], src=src)


@pytest.mark.parametrize(
    ("inputs", "outputs"), cases(range(1, 10), [8, 16, 21, 48, 64, 90], emulated=lambda *each: each == (3, 21))
)
def test_a_few_inputs_keep_their_weights_in_registers(inputs, outputs):
    chain = [post.Sum(scale=0.5), post.Eltwise("relu")]
    for spec, options in (("f32:nwc", {}), ("f32:nwc", {"post_ops": chain}), ("f16:ncw", {"stride": 2})):
        check(convolution((2, inputs, 21), outputs, 1, spec, **options), directions=["forward_inference"])


def test_winograd_stays_accurate_on_many_positive_channels():
    rng = np.random.default_rng(0)
    x, w = rng.random((1, 1024, 16, 16), np.float32), rng.normal(size=(16, 1024, 3, 3)).astype(np.float32)
    with adapter.config(impl="ref"):
        expected = ops.conv(x, w, padding=1)
    assert_close(ops.conv(x, w, padding=1, algorithm="winograd"), expected, tolerance=2e-5)


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"kernel": 5}, "3x3"), ({"stride": 2}, "stride 1"), ({"dilation": 2}, "dilation 1"), ({"groups": 2}, "groups")],
)
def test_winograd_is_refused_with_the_reason(options, reason):
    with pytest.raises(adapter.Unimplemented, match=reason):
        adapter.primitive(convolution((1, 8, 9, 9), 8, **{"kernel": 3} | options, algorithm="winograd"))


def test_auto_follows_the_cost_model():
    def chosen(problem, **options):
        return adapter.primitive(problem, **options).impl.partition(":")[0]

    wide, thin = convolution((1, 96, 50, 50), 96, 3), convolution((1, 1, 50, 50), 8, 3)
    assert chosen(wide) == chosen(thin, impl="winograd") == "winograd"
    assert chosen(thin) in ("direct", "sliding")  # which depends on the width of a vector
    assert adapter.primitive(wide).descs["weights"].format == "wino_fmt"


@pytest.mark.parametrize("isa", sorted({"avx512", "avx2"} & set(ISAS)))
def test_auto_weighs_weights_from_memory_against_products(isa):
    src, weights = MemoryDesc((1, 512, 7, 7), "f32", "any"), MemoryDesc((512, 512, 3, 3), "f32", "any")
    with adapter.config(isa=isa):
        chosen = adapter.primitive(Convolution(src, weights, padding=1), engine="cpu").impl
    assert chosen == {"avx512": "compact:avx512", "avx2": "winograd:avx2"}[isa]


@pytest.mark.parametrize(
    ("inputs", "size", "outputs"),
    [(512, 4, 512), (256, 5, 24), (256, 4, 256), (64, 9, 64), *((n, 64, 8) for n in range(2, 20))],
)
def test_winograd_on_narrower_vectors_does_not_outrank_direct(inputs, size, outputs):
    problem = convolution((1, inputs, size, size), outputs, 3, padding=1)
    assert adapter.primitive(problem, engine="cpu").impl.endswith(supported_isas()[0])


@pytest.mark.parametrize("weights", ["f32", "f32:any"])
def test_winograd_on_narrower_vectors_does_not_outrank_its_other_forms(weights):
    for size, channels in product([7, 10, 14, 20, 28, 40, 56, 80], [16, 32, 64, 128, 512]):
        problem = convolution((1, channels, size, size), channels, 3, weights=weights, padding=1)
        assert adapter.primitive(problem, engine="cpu").impl.endswith(supported_isas()[0]), problem


@pytest.mark.parametrize("tag", ["nchw", "nhwc", "any"])
def test_a_first_layer_takes_three_channels_as_they_are(tag, capsys):
    step = adapter.primitive(convolution((1, 3, 20, 20), 32, 7, f"f32:{tag}", stride=2))
    assert step.descs["src"].padded_shape == (1, 3, 20, 20)
    with adapter.config(verbose=True):
        step(**{name: adapter.empty(each) for name, each in step.descs.items()})
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(("groups", "algorithm"), [(1, "winograd"), (1, "direct"), (2, "direct")])
def test_packed_weights_can_be_saved_and_passed_to_the_function(groups, algorithm, tmp_path):
    problem, rng = (
        convolution((1, 8, 9, 9), 6, 3, groups=groups, bias=None, algorithm=algorithm),
        np.random.default_rng(0),
    )
    x, w = random_values(problem.src, rng), random_values(problem.weights, rng)
    wanted = adapter.primitive(problem).descs["weights"]
    adapter.save(
        tmp_path / "packed.safetensors", {"w": adapter.reorder(w.reshape(wanted.shape), out=adapter.empty(wanted))}
    )
    packed = adapter.load(tmp_path / "packed.safetensors")["w"]
    assert packed.desc == wanted
    assert_close(ops.conv(x, packed, groups=groups), ops.conv(x, w, groups=groups))


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ((4, 2, 3, 3), {"groups": 4}, r"6 channels do not divide into 4 groups.*\(1, 6, 8, 8\).*\(4, 2, 3, 3\)"),
        ((4, 2, 3, 3), {"groups": 3}, r"do not divide into 3 groups.*\(4, 2, 3, 3\)"),
        ((4, 5, 3, 3), {}, r"take 5 channels, not 6.*\(1, 6, 8, 8\).*\(4, 5, 3, 3\)"),
        ((4, 6, 3), {}, r"rank.*\(4, 6, 3\)"),
        ((4, 6, 9, 9), {}, "larger than the input"),
        ((4, 6, 3, 3), {"bias": np.ones(5, np.float32)}, r"\(5,\).*\(4,\)"),
        ((4, 6, 3, 3), {"post_ops": [post.Sum(np.ones((1, 4, 8, 8), np.float32))]}, r"\(1, 4, 8, 8\).*\(1, 4, 6, 6\)"),
        ((4, 6, 3, 3), {"post_ops": [post.Sum()]}, "residual is missing"),
        ((4, 6, 3, 3), {"post_ops": [post.PRelu([1, 2])]}, r"slope has shape \(2,\)"),
        ((4, 6, 3, 3), {"post_ops": ["relu"]}, "adapter.post"),
        ((4, 6, 3, 3), {"algorithm": "fft"}, "fft"),
        ((4, 6, 3, 3), {"quant": {"src": Quant(2)}}, "take no quant"),
        ((4, 6, 3, 3), {"quant": {"input": Quant(2)}}, "input"),
    ],
)
def test_bad_input_quotes_the_shapes_and_writes_nothing(weights, options, message):
    out = np.zeros((1, 4, 6, 6), np.float32)
    with pytest.raises(adapter.InvalidArgument, match=message):
        ops.conv(np.ones((1, 6, 8, 8), np.float32), np.ones(weights, np.float32), out=out, **options)
    assert not out.any()


@pytest.mark.parametrize(
    "options", [{"stride": 2**31 - 1}, {"stride": 2**30, "padding": 2**30}, {"dilation": 2**29, "padding": 2**29}]
)
@pytest.mark.parametrize("groups", [1, 8])
def test_huge_steps_need_no_huge_scratch(options, groups):
    check_all(convolution((1, 8, 5, 5), 8, 3, groups=groups, **options))


@pytest.mark.kernels
@pytest.mark.parametrize("outputs", [3, 20])
def test_winograd_weights_saved_in_whole_panels_still_run(outputs, monkeypatch, fresh_plans):
    problem, rng = convolution((1, 5, 6, 6), outputs, 3, bias=None, algorithm="winograd"), np.random.default_rng(0)
    x, w = random_values(problem.src, rng), random_values(problem.weights, rng)
    with monkeypatch.context() as earlier:
        earlier.setattr(winograd, "fitted_width", lambda isa, dot, outputs: panel_width(isa))
        packed = adapter.reorder(w, out=adapter.empty(adapter.primitive(problem, engine="cpu").descs["weights"]))
    registry._forget()
    with adapter.config(impl="ref"):
        expected = ops.conv(x, w)
    assert_close(ops.conv(x, packed), expected, tolerance=1e-4)
    for algorithm in ("winograd", "auto"):
        step = adapter.primitive(replace(problem, algorithm=algorithm), engine="cpu")
        assert_close(step(src=x, weights=packed)["dst"].numpy(), expected, tolerance=1e-4)
    assert_close(ops.conv(x, w, algorithm="winograd"), expected, tolerance=1e-4)


def test_asking_for_wino_fmt_gives_its_full_descriptor():
    step = adapter.primitive(convolution((1, 1, 5, 5), 2, 3, weights="f32:wino_fmt"))
    assert step.impl.startswith("winograd")
    assert step.descs["weights"].nbytes > 0


@pytest.mark.parametrize(("code", "expected"), [(0, [-2, 4]), (1, [0, 4]), (2, [-1, -1]), (3, [0, 0])])
def test_caffe2_fusion_types(code, expected):
    residual = np.float32([[[1, -5]]]) if code >= 2 else None
    chain = adapter.caffe2.FusionType(code).post_ops(residual)
    result = ops.conv(np.float32([[[-1, 2]]]), np.float32([[[2]]]), post_ops=chain, out=residual)
    assert result.ravel().tolist() == expected


def test_a_repeated_call_checks_new_tensors_again():
    step = adapter.primitive(convolution((1, 4, 3), 4, 1, bias=None))
    arguments = {name: holding(each, np.ones(each.shape)) for name, each in step.descs.items()}
    for value in (1, 2):
        arguments["src"].data[...] = value
        assert (step(**arguments)["dst"].data == 4 * value).all()
    with pytest.raises(adapter.InvalidArgument, match="overlaps"):
        step(**arguments | {"dst": arguments["src"]})


def test_each_blob_is_read_by_its_own_scale():
    def blob(value, scale, dtype=np.uint8, shape=(1, 1, 1), zero_point=0):
        return adapter.caffe2.Blob(np.full(shape, value, dtype), scale=scale, zero_point=zero_point)

    x, w, residual = blob(6, 0.5), blob(8, 0.25), blob(10, 0.5)
    assert ops.conv(x, w, blob(16, 0.125, np.int32, 1), post_ops=[post.Sum(residual, 0.5)]).data.item() == 13
    for mistake in (
        lambda: ops.conv(x, w, post_ops=[post.Sum(residual)]),
        lambda: ops.conv(x, w, blob(16, 0.5, np.int32, 1)),
        lambda: ops.conv(x, w, quant={"src": Quant(2), "weights": Quant(0.5)}),
        lambda: ops.binary_conv(blob(6, 0.5, zero_point=128), w),
    ):
        with pytest.raises(adapter.InvalidArgument, match="would ignore"):
            mistake()


@given(st.data())
def test_depthwise_planes(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    (kernel, stride), channels = (pick(1, 2, 3, 4, 5, 7), pick(1, 2, 3)), pick(8, 16, 19, 48, 160)
    shape = (pick(1, 2), channels, pick(1, 2, 7, 12, 61), pick(1, 3, 7, 14, 70))
    options = {"groups": channels, "stride": stride, "padding": [(pick(0, 1, 3, 8), pick(0, 1, 3)) for _ in "hw"]}
    relu, dtype = post.Eltwise("relu"), pick("f32", "u8")
    options["post_ops"] = pick([], [relu], [post.Sum(scale=0.5), relu], [post.Eltwise("hardswish")])
    if dtype == "u8":
        quant = {"src": Quant(0.02, pick(0, 201)), "weights": Quant(0.01, pick(0, -3)), "dst": Quant(0.1, 7)}
        options |= {"quant": quant, "weights": "s8:any", "dtype": pick("f32", "u8"), "bias": pick("f32", "s32", None)}
    problem = valid(convolution, shape, channels, kernel, f"{dtype}:{pick('any', 'nChw8c', 'nChw16c')}", **options)
    check_all(problem, rounded=True, seed=pick(0, 3))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("spec", "kernel", "stride"), [("f32:any", 7, 1), ("f32:any", 4, 2), ("f32:any", 3, 2), ("u8:any", 3, 1)]
)
def test_small_depthwise_planes(spec, kernel, stride):
    options = {"weights": "s8:any"} if spec == "u8:any" else {"post_ops": [post.Sum(), post.Eltwise("relu")]}
    problem = convolution((1, 17, 5, 4), 17, kernel, spec, groups=17, stride=stride, padding=kernel // 2, **options)
    assert adapter.primitive(problem).descs["src"].format.is_blocked
    check(problem, directions=["forward_inference"])


@pytest.mark.parametrize(("size", "is_blocked"), [(2, False), (7, True)])
def test_only_tiny_depthwise_planes_stay_channels_last(size, is_blocked):
    problem = convolution((2, 32, size, size), 32, 3, groups=32, padding=1)
    assert adapter.primitive(problem, engine="cpu").descs["src"].format.is_blocked == is_blocked
    check(problem, directions=["forward_inference"])


@pytest.mark.parametrize(
    ("kernel", "stride"), cases([1, 2, 3, 4, 5, 7, 9], [1, 2, 3], emulated=lambda *window: window in [(3, 1), (5, 3)])
)
def test_depthwise_rows_of_every_length_add_to_their_own_result(kernel, stride):
    """Runs of outputs overlap, and none may take the residual twice."""
    for outputs in (2, 5, 7, 12, 15, 27) if ONLY_ISA else range(1, 28):
        padding = [(kernel // 2, (kernel - 1) // 2)] * 2
        assert_depthwise_adds_in_place((1, 16, 2, (outputs - 1) * stride + 1), kernel, stride=stride, padding=padding)


@given(st.data())
def test_depthwise_windows_of_any_shape(data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    channels, dtype = pick(16, 19, 96), pick("f32", "f32", "bf16", "u8", "s8")
    shape = (pick(1, 2), channels, *pick((3,), (), ()), pick(1, 9, 40), pick(2, 7, 33, 50))
    kernel, stride, dilation = ([pick(*each) for _ in shape[2:]] for each in [(1, 3, 6, 11), (1, 2, 4), (1, 1, 2, 4)])
    padding = [(pick(0, 2, 13), reach // 2) for reach in np.multiply(kernel, dilation)]
    options = {"groups": channels, "stride": stride, "dilation": dilation, "padding": padding}
    if dtype in ("u8", "s8"):
        options |= {"quant": {"src": Quant(1, 101), "weights": Quant(1, -3)}, "weights": "s8:any", "bias": "s32"}
    else:
        options["post_ops"] = pick([], [], [post.Sum(scale=0.5), post.Eltwise("relu")], [post.Eltwise("hardswish")])
    layout = pick("any", "ndhwc" if len(shape) == 5 else "nhwc")
    check_all(valid(convolution, shape, channels, kernel, f"{dtype}:{layout}", **options), rounded=True)


@pytest.mark.kernels
@pytest.mark.parametrize("spec", ["f32:any", "f32:nhwc", "f32:nchw"])
@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(9, 1, 1), (7, 4, 1), (3, 1, 3), (4, 2, 2)])
def test_depthwise_windows_without_a_loop_of_their_own(spec, kernel, stride, dilation):
    options = {"groups": 16, "stride": stride, "dilation": dilation, "padding": kernel // 2 * dilation}
    check_all(convolution((1, 16, 4, 29), 16, kernel, spec, **options))


@pytest.mark.parametrize(
    ("size", "groups", "window"),
    cases(
        [2, 4, 8],
        [8, 11],
        [(1, 1, 1), (3, 2, 1), (3, 1, 2), (6, 1, 1)],
        emulated=lambda size, groups, window: (size, groups) == (4, 8),
    ),
)
def test_small_groups_with_any_window(size, groups, window):
    (kernel, stride, dilation), channels = window, size * groups
    options = {"groups": groups, "stride": stride, "dilation": dilation, "padding": kernel // 2}
    problem = convolution((2, channels, 4, 3 + 3 * size), channels, kernel, "f32:nhwc", **options)
    assert size > 2 or adapter.primitive(problem, engine="cpu").impl.startswith("grouped")
    check_all(problem)


@given(st.data())
def test_thin_layers_of_any_shape(data):
    """Small groups, a few outputs from each channel, and a few from many, in each direction and as integers."""

    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    inputs, outputs = pick((2, 2), (4, 4), (8, 8), (16, 16), (4, 1), (8, 3), (16, 7), (1, 2), (1, 4), (45, 1), (70, 3))
    groups, dtype = pick(1, 2) if inputs > 16 else pick(2, 8, 11, 40), pick("f32", "f32", "bf16", "u8", "s8")
    shape = (pick(1, 3), groups * inputs, *pick((3,), (), ()), pick(1, 5, 17), pick(2, 7, 23))
    kernel, stride, dilation = ([pick(*each) for _ in shape[2:]] for each in [(1, 2, 3, 3, 7), (1, 1, 2), (1, 1, 9)])
    padding = [(pick(0, 1, 11), reach // 2) for reach in np.multiply(kernel, dilation)]
    options = {"groups": groups, "stride": stride, "dilation": dilation, "padding": padding}
    if dtype in ("u8", "s8"):
        quant = {"src": Quant(1, 101), "weights": Quant(1, pick(0, 3))}
        options |= {"quant": quant, "weights": pick("s8:any", "u8:any"), "bias": "s32"}
    layout = pick("any", "any", *activation_tags(len(shape))[:3])
    check_all(valid(convolution, shape, groups * outputs, kernel, f"{dtype}:{layout}", **options), seed=pick(0, 3))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("channels", "outputs", "groups", "impl"),
    [(32, 32, 8, "grouped"), (9, 18, 9, "multiplied"), (67, 1, 1, "lengthwise")],
)
def test_thin_layers_have_their_own_kernels_for_integers_and_for_weights(channels, outputs, groups, impl):
    for kernel, dilation in [(3, 1), (2, 2)]:
        shape, options = (1, channels, 3, 9), {"groups": groups, "padding": 1, "dilation": dilation}
        quant = {"src": Quant(1, 201), "weights": Quant(1, -3)}
        integers = convolution(shape, outputs, kernel, "u8:nhwc", weights="s8:any", bias="s32", quant=quant, **options)
        floats = convolution(shape, outputs, kernel, bias="f32" if groups > 1 else None, **options)
        for problem, direction in [(integers, "forward_inference"), (floats, "backward_weights")]:
            assert chosen_isa().lanes == 4 or adapter.primitive(problem, direction, "cpu").impl.startswith(impl)
            check(problem, directions=[direction])


@pytest.mark.parametrize(("side", "impl"), [(3, "direct"), (30, "lengthwise")])
def test_a_weight_gradient_sums_its_bias_apart_only_where_that_repays(side, impl):
    problem = convolution((1, 67, side, side), 1, 3, padding=1)
    assert adapter.primitive(problem, "backward_weights", "cpu").impl.startswith(impl)
    assert adapter.primitive(problem, "backward_weights", "cpu", "lengthwise").impl.startswith("lengthwise")
    check(problem, directions=["backward_weights"])


@pytest.mark.parametrize(
    ("dtype", "channels", "window"),
    cases(
        ["f32", "bf16"],
        [3, 19, 37, 58, 300],
        [(3, 1), (3, 2), (5, 1), (7, 2)],
        emulated=lambda dtype, channels, window: (dtype, channels, window) == ("f32", 19, (3, 1)),
    ),
)
def test_depthwise_pixels_that_end_within_a_vector(dtype, channels, window):
    (kernel, stride), shape = window, (2, channels, 4, 13)
    options = {"groups": channels, "stride": stride, "padding": kernel // 2}
    check(convolution(shape, channels, kernel, f"{dtype}:nhwc", **options), directions=ONE_EACH[:2])
    fused = convolution(
        shape, channels, kernel, f"{dtype}:nhwc", post_ops=[post.Sum(), post.Eltwise("relu")], **options
    )
    check(fused, directions=ONE_EACH[:1])


@pytest.mark.parametrize(
    ("multiplier", "spec", "window"),
    cases(
        [2, 4],
        ["f32:any", "f32:nChw8c", "f32:nChw16c", "bf16:nchw"],
        [(3, 1), (3, 2), (4, 1)],
        emulated=lambda *case: case == (4, "f32:any", (3, 2)),
    ),
)
def test_the_data_gradient_of_a_depth_multiplier(multiplier, spec, window):
    for groups in (8, 37):
        (kernel, stride), channels = window, groups * multiplier
        options = {"groups": groups, "stride": stride, "padding": 1}
        widening = convolution((2, groups, 5, 9), channels, kernel, spec, **options)
        transposed = Deconvolution(desc((2, groups, 3, 4), spec), desc((groups, multiplier, kernel, kernel)), **options)
        for problem in (widening, transposed):
            is_chosen = adapter.primitive(problem, "backward_data", "cpu").impl.startswith("folded")
            assert is_chosen == (multiplier < chosen_isa().lanes)
            check_all(problem)


@pytest.mark.parametrize("layout", ["any", "nhwc"])
def test_a_depthwise_row_of_several_strips(layout):
    options = {"groups": 16, "dilation": 2, "padding": 9, "post_ops": [post.Sum()]}
    check(convolution((1, 16, 2, 4001), 16, (3, 8), f"f32:{layout}", **options), directions=["forward_inference"])


@pytest.mark.parametrize(
    ("outputs", "inputs", "groups"),
    cases(range(1, 8), [45, 64], [1, 3], emulated=lambda _, inputs, groups: (inputs, groups) == (45, 1)),
)
def test_few_outputs_sum_along_their_inputs(outputs, inputs, groups):
    post_ops = [post.Sum(scale=0.5), post.Eltwise("relu")] if outputs % 2 else []
    options = {"groups": groups, "padding": (2, 1), "post_ops": post_ops}
    problem = convolution((1, inputs * groups, 3, 7), outputs * groups, (5, 3), "f32:nhwc", **options)
    assert outputs > 2 or adapter.primitive(problem, engine="cpu").impl.startswith("lengthwise")
    check(problem, directions=["forward_inference"])


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (7, 2), (4, 4), (2, 3)])
@pytest.mark.parametrize("spec", ["f32:nhwc", "bf16:nchw"])
@pytest.mark.parametrize(("channels", "outputs"), [(1, 70), (3, 600)])
def test_the_data_gradient_of_a_first_layer(kernel, stride, spec, channels, outputs):
    problem = convolution((2, channels, 9, 11), outputs, kernel, spec, stride=stride, padding=kernel // 2)
    check(problem, directions=["backward_data"])


@pytest.mark.parametrize("outputs", [5, 20])
def test_groups_add_to_their_own_result(outputs):
    x, w = np.ones((1, 7, 6), np.float32).transpose(0, 2, 1), np.ones((3 * outputs, 2, 1), np.float32)
    out = np.full((1, 7, 3 * outputs), 5, np.float32).transpose(0, 2, 1)
    ops.conv(x, w, groups=3, post_ops=[post.Sum(out)], out=out)
    assert (out == 7).all()


def test_depthwise_weights_packed_in_groups_suit_the_depthwise_kernel():
    problem = convolution((1, 4, 31, 31), 4, 31, "u8:nhwc", groups=4, weights="s8:any", bias=None, dtype="s32")
    w = np.arange(4 * 31 * 31).astype(np.int8).reshape(4, 1, 1, 31, 31)
    packed = adapter.reorder(w, adapter.primitive(problem, engine="cpu", impl="direct").descs["weights"])
    depthwise = adapter.primitive(problem, engine="cpu", impl="depthwise")
    result = depthwise(src=np.ones(problem.src.shape, np.uint8), weights=packed)["dst"]
    np.testing.assert_array_equal(result.numpy().ravel(), w.sum((1, 2, 3, 4)))


def test_weights_packed_by_one_kernel_suit_another():
    """Packed weights may have been saved, so their shape does not depend on who takes the problem."""
    problem = convolution((1, 6, 5, 5), 12, 3, "f32:nhwc", groups=6, bias=None)
    direct, multiplied = (adapter.primitive(problem, engine="cpu", impl=name) for name in ("direct", "multiplied"))
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 9, shape).astype(np.float32) for shape in [(1, 6, 5, 5), (6, 2, 1, 3, 3)])
    packed = adapter.reorder(w, direct.descs["weights"])
    results = [each(src=x, weights=packed)["dst"].numpy() for each in (direct, multiplied)]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("impl", ["grouped", "lengthwise"])
def test_outranked_kernels_for_groups_still_run_by_name(impl):
    inputs, outputs = (chosen_isa().lanes,) * 2 if impl == "grouped" else (3, 1)
    problem = convolution((1, 3 * inputs, 6, 19), 3 * outputs, 3, "f32:nhwc", groups=3, stride=2, padding=1)
    rng, direction = np.random.default_rng(0), adapter.Direction.forward_inference
    values = {name: random_values(each, rng) for name, each in problem.arguments(direction)[0].items()}
    name = f"{impl}:{chosen_isa().name}"
    assert adapter.primitive(problem, engine="cpu").impl != name
    assert_close(*(run(problem, direction, each, values)["dst"] for each in (name, "ref")))


@pytest.mark.parametrize("spec", ["f32:nhwc", "bf16:nchw", "u8:nhwc"])
@pytest.mark.parametrize(
    ("inputs", "side", "kernel", "stride"), [(48, 7, 5, 1), (24, 14, 5, 1), (64, 4, 3, 1), (9, 5, 7, 2)]
)
def test_chunks_of_a_few_taps_skip_the_padding(inputs, side, kernel, stride, spec):
    options = {"stride": stride, "padding": kernel // 2, "algorithm": "direct", "bias": None}
    check_all(convolution((2, inputs, side, side), 40, kernel, spec, **options))


AROUND_PADDING = [
    ((1, 40, 5, 6), 16, 3, {"stride": 2, "padding": 1}),
    ((3, 96, 37, 41), 24, 3, {"stride": 2, "padding": 1}),
    ((2, 420, 9, 8), 40, 3, {"padding": 1}),
    ((2, 200, 11, 7), 8, (1, 7), {"padding": (0, 3), "dilation": (1, 2), "stride": (1, 2)}),
    ((1, 330, 4, 5), 9, 3, {"padding": 6, "dilation": 6}),  # all but one tap lie in the padding
    ((2, 192, 12, 13), 48, 3, {"stride": 2, "padding": ((0, 1), (1, 0)), "groups": 3}),
    ((2, 64, 5, 6, 7), 10, 3, {"stride": 2, "padding": 1}),
    ((1, 50, 301), 8, 5, {"stride": 3, "padding": 2}),
    ((2, 700, 9, 10), 2, 3, {"stride": 2, "padding": 1}),
]


@pytest.mark.parametrize(
    ("window", "post_ops"),
    cases(
        AROUND_PADDING,
        [[], [post.Sum(scale=0.5), post.Eltwise("relu")], [post.Eltwise("tanh")]],
        emulated=lambda window, post_ops: window == AROUND_PADDING[0] and len(post_ops) == 2,
    ),
)
def test_a_source_with_many_channels_is_read_without_its_padding(window, post_ops):
    *sizes, options = window
    problem = convolution(*sizes, "f32:any", algorithm="direct", post_ops=post_ops, **options)
    for seed in (0, 3):  # against the page after it, and the page before
        check(problem, directions=["forward_inference"], seed=seed, tolerance=2e-4 if post_ops else None)


@pytest.mark.parametrize(
    ("inputs", "outputs", "padding", "in_place"),
    [(64, 24, 1, True), (16, 8, 1, False), (32, 256, 1, False), (64, 24, 4, False)],
)
def test_the_source_is_staged_if_resuming_sums_would_take_longer_or_no_tap_reaches_every_output(
    inputs, outputs, padding, in_place
):
    problem = convolution((1, inputs, 28, 28), outputs, 3, stride=2, padding=padding)
    work = Pass(problem, adapter.Direction.forward_inference, chosen_isa())
    stage = Stage(work, sweeps(1, work.axes, False), "floats", "weights", 1, inputs, outputs)
    assert stage.reads_in_place(image_of(problem, work.descs["src"])) is in_place


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel", "groups"),
    [((1, 48, 14, 14), 128, 3, 1), ((1, 24, 7, 7), 80, 7, 1), ((1, 131, 10, 10), 125, 1, 1), ((1, 90, 9, 9), 99, 5, 3)],
)
def test_few_positions_share_out_the_weight_gradient(shape, outputs, kernel, groups):
    check(convolution(shape, outputs, kernel, groups=groups, padding=kernel // 2), directions=["backward_weights"])


def test_depthwise_pixels_a_page_apart():
    check(convolution((1, 1024, 3, 14), 1024, 5, "f32:nhwc", groups=1024, padding=2), directions=["forward_inference"])


@pytest.mark.parametrize("direction", ["forward_inference", "backward_data"])
@pytest.mark.parametrize(("inputs", "outputs", "kernel"), [(17, 19, 5), (22, 5, 5), (3, 6, 3), (4, 4, 3), (40, 18, 1)])
def test_a_nan_stays_in_its_group(inputs, outputs, kernel, direction):
    problem = convolution((1, 3 * inputs, 9, 10), 3 * outputs, kernel, groups=3, padding=kernel // 2)
    given = {name: np.ones(each.shape) for name, each in problem.arguments(adapter.Direction(direction))[0].items()}
    source = given["src" if "src" in given else "diff_dst"]
    np.split(source, 3, axis=1)[1][:] = np.nan
    outranked = [f"decomposed:{isa}" for isa in ISAS if kernel > 1 and isa != "cuda"]
    for impl in {*implementations(problem, direction), *outranked}:
        (result,) = run(problem, direction, impl, given).values()
        assert [np.isnan(group).mean() for group in np.split(result, 3, axis=1)] == [0, 1, 0], impl
