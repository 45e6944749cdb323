"""The AVX-512 kernels that pool planes where they lie: `shifted`, and `permuted`."""

import numpy as np
import pytest
from harness import ISAS, assert_close, cases, desc, guarded, planned, run, storing
from hypothesis import assume, given
from hypothesis import strategies as st

import adapter
from adapter import MemoryDesc, Pooling

pytestmark = pytest.mark.skipif("avx512" not in ISAS, reason="it needs AVX-512")

ALGORITHMS = ["max", "avg_exclude_padding", "avg_include_padding"]
SAME = [(3, 1, 1), (5, 1, 2), (2, 1, "same")]
STRIDED = [(2, 2, 0), (3, 2, 1), (5, 3, 2)]


def compare(problem, kernel, src=None, seed=0):
    rng = np.random.default_rng(seed)
    known = {"src": rng.integers(-9, 9, problem.src.shape) if src is None else src}
    known |= run(problem, "forward_training", "ref", known)
    known["diff_dst"] = rng.normal(size=known["dst"].shape)
    known |= run(problem, "backward", "ref", known)
    for direction, name in [("forward_inference", "dst"), ("backward", "diff_src")]:
        actual = run(problem, direction, f"{kernel}:avx512", known, seed % 2 == 0)[name]
        assert_close(actual, known[name], problem.src.dtype, label=f"{name}: {problem}")


def kernel_for(window):
    return "shifted" if window[1] == 1 else "permuted"


@pytest.mark.parametrize(
    ("window", "algorithm", "dtype"),
    cases(
        SAME + STRIDED,
        ALGORITHMS,
        ["f32", "bf16", "f16"],
        emulated=lambda _, *case: case in [("max", "f32"), (ALGORITHMS[1], "f32")],
    ),
)
def test_every_edge(window, algorithm, dtype):
    for seed, shape in enumerate([(1, 7, 5, 37), (3, 3, 7, 7)]):
        compare(Pooling(desc(shape, dtype), algorithm, *window), kernel_for(window), seed=seed)


@pytest.mark.parametrize("window", SAME + STRIDED)
def test_nan_reaches_its_windows_from_another_task(window):
    problem = Pooling(desc((1, 9, 31, 35)), "max", *window)
    for at in range(0, problem.src.size, 509):
        src = np.arange(problem.src.size, dtype=float) % 23
        src[at], src[at - 200] = np.nan, -np.inf
        compare(problem, kernel_for(window), src.reshape(problem.src.shape))


@pytest.mark.parametrize(
    ("window", "planes"),
    cases([SAME[0], *STRIDED[:2]], [3, 67, 150], emulated=lambda *case: case == (STRIDED[0], 67)),
)
def test_a_streamed_gradient_may_start_anywhere(window, planes):
    problem = Pooling(desc((1, planes, 5, 19)), "avg_exclude_padding", *window)
    with storing(True):
        primitive = planned(problem, "backward", f"{kernel_for(window)}:avx512")
    gradient = np.random.default_rng(0).normal(size=primitive.descs["diff_dst"].shape).astype("f")
    expected = run(problem, "backward", "ref", {"diff_dst": gradient, "workspace": ()})["diff_src"].ravel()
    for skipped in (0, 1, 7, 15):
        memory = guarded(MemoryDesc((expected.size + 32,), "f32"), at_end=False).data
        target = memory[skipped : skipped + expected.size]
        primitive(diff_dst=gradient, diff_src=target.reshape(problem.src.shape))
        assert_close(target, expected)
        assert np.isnan(memory).sum() == 32


@pytest.mark.parametrize("window", SAME + STRIDED)
def test_equal_planes_have_equal_means(window):
    plane = np.random.default_rng(0).normal(size=(13, 29))
    problem = Pooling(desc((1, 11, 13, 29)), "avg_exclude_padding", *window)
    result = run(problem, "forward_inference", f"{kernel_for(window)}:avx512", {"src": np.tile(plane, (11, 1))})["dst"]
    assert (result == result[:, :1]).all()


@given(st.data(), st.integers(0, 999))
def test_any_window(data, seed):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    kernel, plane = (
        pick("shifted", "permuted"),
        pick((2,), (900,), (1, 2), (9, 2), (8, 16), (40, 33), (3, 150), (4, 5, 18)),
    )
    source = desc((pick(0, 1, 1, 5), pick(1, 2, 4, 13), *plane), pick("f32", "f32", "bf16", "f16"))
    sides, dilations = [pick(1, 2, 3, 3, 5) for _ in plane], [pick(1, 1, 2, 3) for _ in plane]
    reaches = [(side - 1) * dilation for side, dilation in zip(sides, dilations, strict=True)]
    padding = [(before := data.draw(st.integers(0, reach)), reach - before) for reach in reaches]
    options = {"kernel": sides, "stride": 1, "padding": padding, "dilation": dilations}
    if kernel == "permuted":
        options |= {"stride": [pick(1, 2, 3, 19) for _ in plane], "ceil_mode": pick(False, True)}
        options = pick(options, options, {"output_size": [size * 2 // 5 + 1 for size in plane]})
    problem = Pooling(source, pick(*ALGORITHMS), **options)
    assume(problem._code[1] == "u8")
    compare(problem, kernel, seed=seed)


@pytest.mark.parametrize(("window", "impl"), [(SAME[0], "shifted:avx512"), (STRIDED[1], "permuted:avx512")])
def test_they_take_small_planes(window, impl):
    assert adapter.primitive(Pooling(desc((2, 64, 13, 13)), "max", *window), engine="cpu").impl == impl


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_narrow_planes_gather_the_usual_gradients(dtype):
    problem = Pooling(desc((2, 64, 56, 56), f"{dtype}:nchw"), "max", 2, 2)
    assert adapter.primitive(problem, "backward", "cpu").impl == "permuted:avx512"
