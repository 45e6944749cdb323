"""Runs of a few elements: those of four bytes are transposed as words, and uneven ones are copied in two pieces."""

from itertools import permutations

import numpy as np
import pytest
from harness import cases, desc
from test_reorder import compare

import adapter
from adapter import DataType
from adapter.engines.cpu.reorder import _as_transposed_words
from adapter.engines.cpu.reorder_tiles import TILE, Move, Tile
from adapter.layout.loops import plan_loops

WORDS = [
    ((20, 24, 3, 2), "s8:ohwi", "s8:OIhw4i16o4i"),
    ((33, 40, 1, 1), "s8:oihw", "s8:OIhw4i16o4i_s8s8"),
    ((17, 6, 2, 2), "bf16:ohwi", "bf16:OIhw8i16o2i"),
    ((2, 20, 5, 7), "u8:nhwc", "u8:nChw4c"),
    ((2, 20, 5, 7), "u8:nChw16c", "u8:nChw4c"),
    ((3, 8, 1, 1100), "s8:nChw4c", "s8:nChw8c"),
]


@pytest.mark.parametrize(("problem", "seed"), cases(WORDS, [0, 3], emulated=lambda each, seed: each == WORDS[seed]))
def test_words_are_transposed(problem, seed):
    shape, *specs = problem
    src, dst = (desc(shape, spec) for spec in specs)
    assert _as_transposed_words(plan_loops(src, dst), src.dtype)
    compare(src, dst, seed=seed)
    compare(dst, src, seed=seed)


@pytest.mark.parametrize("channels", [5, 18, 21])
def test_a_cut_word_is_not_moved_whole(channels):
    for source in ("u8:nhwc", "u8:nChw16c"):
        compare(desc((2, channels, 5, 7), source), desc((2, channels, 5, 7), "u8:nChw4c"))


@pytest.mark.parametrize("stream", [False, True])
def test_tiles_of_short_runs_do_not_grow_with_the_tensor(stream):
    for source, target in permutations(["nhwc", "nChw2c", "nChw4c", "nChw16c"], 2):
        for nest in plan_loops(*(desc((64, 64, 512, 512), f"u8:{tag}") for tag in (source, target))):
            cut = Tile(nest, Move(DataType.u8, DataType.u8, False, stream, 8))
            assert cut.run.size * cut.columns.size * cut.rows.size <= 32 * TILE, (source, target)


@pytest.mark.parametrize("images", [96, 97, 100])
def test_many_tiny_matrices_are_cut_evenly_or_not(images):
    compare(desc((images, 3, 9), "f32:ncw"), desc((images, 3, 9), "f32:nwc"))
    compare(desc((images, 4, 4), "f32:ncw"), desc((images, 4, 4), "s8:nwc"), axis=0, quantized=True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("types", ["f32 f32", "u8 f32", "bf16 s8"])
def test_a_few_planes_are_padded_to_a_block(types, stream, stores):
    src, dst = types.split()
    for channels, pixels, block in [(1, 8, 8), (2, 9, 16), (3, 31, 8), (4, 16, 16), (19, 13, 16), (5, 13, 8)]:
        compare(desc((2, channels, pixels), f"{src}:ncw"), desc((2, channels, pixels), f"{dst}:nCw{block}c"))


@pytest.mark.parametrize(
    ("dtype", "block"), cases(["u8", "bf16", "f32"], [4, 8, 16], emulated=lambda *case: case == ("u8", 8))
)
def test_a_few_channels_are_padded_in_their_own_type(dtype, block):
    for channels, source in [(1, "nCw32c"), (3, "nwc"), (block - 1, "nCw32c"), (2 * block + 3, "nwc")]:
        compare(desc((2, channels, 70), f"{dtype}:{source}"), desc((2, channels, 70), f"{dtype}:nCw{block}c"))
    for strides in [(30, 1, -3), (-30, 1, 3), (3, 1, 0)]:
        compare(adapter.MemoryDesc((2, 3, 10), dtype, strides=strides), desc((2, 3, 10), f"{dtype}:nCw{block}c"))


@pytest.mark.parametrize(
    ("dtype", "step"), cases(["u8", "f16", "f32"], [2, -3], emulated=lambda *case: case == ("u8", 2))
)
def test_elements_that_lie_apart(dtype, step):
    for length in (5, 513, 1100):
        view = adapter.MemoryDesc((2, 3, length), dtype, strides=(4 * length * 9, length * 9, step))
        compare(view, desc(view.shape, "f32"))
    compare(desc((2, 3, 70), f"{dtype}:nCw8c"), desc((2, 3, 70), "bf16:nCw4c"))


@pytest.mark.parametrize(
    ("shape", "tags"),
    [
        ((24, 20, 3), "OIw8o8i oiw"),
        ((300, 20, 3), "Owi16o iow"),
        ((40, 3, 9), "Oiw16o owi"),
        ((200, 24, 5), "OIw8o8i wio"),
        ((16, 152, 2), "OIw8i8o owi"),
        ((40, 3, 49), "wio OIw8i8o"),
        ((40, 3, 49), "oiw OIw16o16i"),
    ],
)
def test_weights_with_few_taps_or_inputs(shape, tags):
    source, target = tags.split()
    for dtype in ("f32", "s8"):
        compare(desc(shape, f"f32:{source}"), desc(shape, f"{dtype}:{target}"))


@pytest.mark.parametrize("stream", [False, True])
def test_words_need_not_be_aligned(stream, stores):
    blocked, x = desc((2, 64, 9, 16), "u8:nChw4c"), np.random.default_rng(0).integers(0, 256, 18433, np.uint8)
    pixels = x[1:].reshape(2, 9, 16, 64)
    for offset in (1, 2):
        out = adapter.from_buffer(np.zeros(blocked.nbytes + offset, np.uint8)[offset:], blocked)
        adapter.reorder(adapter.as_tensor(pixels, "NHWC"), out=out, engine="cpu")
        np.testing.assert_array_equal(out.data, pixels.reshape(2, 9, 16, 16, 4).transpose(0, 3, 1, 2, 4))


@pytest.mark.parametrize(
    ("dtype", "taps"), cases(["s8", "f32"], [3, 5, 7, 9, 15, 17, 49], emulated=lambda *case: case == ("f32", 9))
)
def test_windows_change_places(dtype, taps):
    for shape in [(5, 7, taps), (35, 1024, taps)][: 1 if taps > 7 else 2]:  # the second's rows share a set of the cache
        compare(desc(shape, f"{dtype}:oiw"), desc(shape, f"{dtype}:iow"))
