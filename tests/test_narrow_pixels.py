"""AVX-512 leaves pixels of half a vector to the AVX2 kernels, which are several times as fast on them."""

import pytest
from harness import check, desc

import adapter
from adapter import LRN, Convolution, Pooling
from adapter.engines.cpu.library import chosen_isa

PROBLEMS = {
    "pooling": lambda src: Pooling(src, "max", 5, 1, 2),
    "lrn": lambda src: LRN(src, 5),
    "depthwise": lambda src: Convolution(src, desc((32, 1, 3, 3), "f32:any"), padding=1, groups=32),
}


@pytest.mark.skipif(chosen_isa().lanes < 16, reason="it needs AVX-512")
@pytest.mark.parametrize("kind", PROBLEMS)
@pytest.mark.parametrize(("tag", "isa"), [("nChw8c", "avx2"), ("nChw16c", "avx512"), ("nhwc", "avx512")])
def test_the_vectors_suit_the_block(kind, tag, isa):
    problem = PROBLEMS[kind](desc((1, 32, 5, 70), f"f32:{tag}"))
    assert adapter.primitive(problem, engine="cpu").impl.endswith(isa)
    check(problem)


@pytest.mark.skipif(chosen_isa().lanes < 16, reason="it needs AVX-512")
@pytest.mark.parametrize(
    ("src", "dst", "isa"),
    [("f32:nchw", "f32:nChw8c", "avx2"), ("u8:nhwc", "u8:nchw", "avx2"), ("f32:nchw", "f32:nChw16c", "avx512")],
)
def test_the_vectors_suit_the_rows_of_a_transpose(src, dst, isa):
    problem = adapter.Reorder(*(desc((2, 64, 7, 7), spec) for spec in (src, dst)))
    assert adapter.primitive(problem, engine="cpu").impl.endswith(isa)
    check(problem)
