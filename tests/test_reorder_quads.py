"""Small and thin transposes, which go four elements square at a time."""

from unittest import mock

import pytest
from harness import cases, desc
from test_reorder import compare
from test_stores import assert_same_bits

import adapter
from adapter import DataType, Reorder
from adapter.core import registry
from adapter.engines.cpu import reorder
from adapter.engines.cpu.reorder_tiles import Move, Tile
from adapter.layout.loops import plan_loops

NARROW = ["bf16", "f16", "s8", "u8"]
TYPES = [f"{each} {each}" for each in ("f32", "s16", *NARROW)]
TYPES += [pair for each in NARROW for pair in (f"f32 {each}", f"{each} f32")]


@pytest.fixture
def always_in_quads():
    registry._forget()
    with mock.patch.object(reorder, "_are_quads_doubtful", lambda cuts: False):
        yield
    registry._forget()


@pytest.mark.parametrize(
    ("types", "problem"),
    cases(
        TYPES,
        [
            ((3, 12, 9), "nCw4c", "ncw"),
            ((90, 11, 10), "ncw", "nwc"),
            ((1, 5, 3281), "ncw", "nwc"),
            ((5, 3, 37), "nwc", "ncw"),
        ],
        emulated=lambda types, problem: problem[0][0] == 3 and types in ("f32 f32", "f32 u8", "f16 f32", "s8 s8"),
    ),
)
def test_every_pair_of_types(types, problem, always_in_quads):
    """Each side's last square overlaps the one before it."""
    shape, *tags = problem
    src, dst = (desc(shape, f"{dtype}:{tag}") for dtype, tag in zip(types.split(), tags, strict=True))
    for seed in (0, 3):
        compare(src, dst, seed=seed)
        compare(dst.replace(dtype=src.dtype), src.replace(dtype=dst.dtype), seed=seed)


@pytest.mark.parametrize(
    ("types", "problem"),
    cases(
        TYPES,
        [
            ((32, 16, 1, 3), "OIhw16i16o", "OIhw8o8i"),
            ((19, 27, 3, 1), "OIhw8o8i", "Ohwi8o"),
            ((24, 8, 1, 2), "hwio", "OIhw8o8i"),
            ((1, 16, 2, 4100), "nchw", "nChw8c"),
        ],
        emulated=lambda types, problem: problem[0][0] == 24 and types in ("f32 bf16", "s8 f32", "u8 u8"),
    ),
)
def test_blocks_of_eight_by_eight(types, problem, always_in_quads):
    shape, *tags = problem
    src, dst = (desc(shape, f"{dtype}:{tag}") for dtype, tag in zip(types.split(), tags, strict=True))
    for seed in (0, 3):
        compare(src, dst, seed=seed)


def test_eights_need_whole_blocks_in_every_tile():
    def fills_eights(pixels):
        [nest] = plan_loops(desc((1, 8, pixels), "u8:ncw"), desc((1, 8, pixels), "f32:nCw8c"))
        return Tile(nest, Move(DataType.u8, DataType.f32, False, False, 16, True)).fills_eights

    assert [fills_eights(pixels) for pixels in (16, 20, 8200, 8204)] == [True, False, True, False]


@pytest.mark.parametrize("types", ["u8 u8", "f32 f32", "bf16 f32"])
@pytest.mark.parametrize("channels", [2, 3])
def test_fewer_rows_than_a_square_read_nothing_past_the_last(types, channels, always_in_quads):
    src, dst = types.split()
    for pixels in range(4, 14):
        for pitch in (channels, 4, 7):
            view = adapter.MemoryDesc((5, channels, pixels), src, strides=(pixels * pitch, 1, pitch))
            compare(view, desc(view.shape, f"{dst}:ncw"))


def test_a_last_tile_that_is_shorter_than_a_square(always_in_quads):
    def last_rows(pixels):
        [nest] = plan_loops(desc((1, 5, pixels), "f32:ncw"), desc((1, 5, pixels), "f32:nwc"))
        return Tile(nest, Move(DataType.s32, DataType.s32, False, False, 8, True)).rows.steps[0]["last"]

    pixels = next(pixels for pixels in range(165_000, 170_000) if last_rows(pixels) < 4)
    compare(desc((1, 5, pixels), "f32:ncw"), desc((1, 5, pixels), "f32:nwc"))


def test_reversed_and_broadcast_views(always_in_quads):
    for strides in ((-90, 10, 1), (90, -10, 1), (0, 10, 1)):
        compare(adapter.MemoryDesc((7, 9, 10), "f32", strides=strides), desc((7, 9, 10), "f32:nwc"))


def test_only_what_leaves_vectors_part_empty():
    def is_in_quads(shape):
        [nest] = plan_loops(desc(shape, "f32:ncw"), desc(shape, "bf16:nwc"))
        return Tile(nest, Move(DataType.f32, DataType.bf16, False, False, 8, True)).in_quads

    assert is_in_quads((7, 9, 6)) and is_in_quads((2, 9, 500))
    assert not is_in_quads((7, 64, 49)) and not is_in_quads((7, 3, 49))


def test_a_doubtful_case_is_timed_both_ways():
    shape = (8, 9, 4000)
    assert assert_same_bits(Reorder(desc(shape, "f32:ncw"), desc(shape, "f32:nwc")), cache=1 << 30) == 3
