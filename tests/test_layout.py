import itertools
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from adapter import DataLayout, DataType, FormatTag, InvalidArgument, MemoryDesc, to_data_type, to_format_tag

TAGS = (Path(__file__).parent / "format-tags.txt").read_text().split()


@pytest.mark.parametrize("tag", [tag for tag in TAGS if FormatTag(tag).rank])
def test_every_listed_tag_fills_its_memory_once(tag):
    desc = MemoryDesc((3, 2, 2, 1, 2, 1)[: FormatTag(tag).rank], "s8", tag)
    offsets = sorted(map(desc.offset, itertools.product(*map(range, desc.padded_shape))))
    assert offsets == list(range(len(offsets)))
    assert desc.nbytes > len(offsets) if "s8s8" in tag else desc.nbytes == len(offsets)


@pytest.mark.parametrize(
    ("tag", "shape", "index", "stored", "position"),
    [
        ("nhwc", (2, 3, 4, 5), (1, 2, 0, 3), (2, 4, 5, 3), (1, 0, 3, 2)),
        ("nChw8c", (2, 17, 4, 5), (1, 10, 2, 3), (2, 3, 4, 5, 8), (1, 1, 2, 3, 2)),
        ("aBcd8b", (2, 17, 4, 5), (1, 10, 2, 3), (2, 3, 4, 5, 8), (1, 1, 2, 3, 2)),
        ("OIhw4i16o4i", (20, 30, 3, 3), (17, 22, 1, 2), (2, 2, 3, 3, 4, 16, 4), (1, 1, 1, 2, 1, 1, 2)),
        ("Goihw8g", (9, 1, 1, 3, 3), (8, 0, 0, 1, 2), (2, 1, 1, 3, 3, 8), (1, 0, 0, 1, 2, 0)),
        ("ntc", (2, 3, 4), (1, 2, 3), (3, 2, 4), (2, 1, 3)),
        ("ldgoi", (1, 2, 3, 4, 5), (0, 1, 2, 3, 1), (1, 2, 4, 5, 3), (0, 1, 3, 1, 2)),
    ],
)
def test_known_offsets(tag, shape, index, stored, position):
    desc = MemoryDesc(shape, "f32", tag)
    assert desc.offset(index) == np.ravel_multi_index(position, stored)
    assert desc.nbytes == 4 * np.prod(stored)


def test_sizes_of_bits_and_sums():
    assert MemoryDesc((1, 9, 2, 2), "bin", "nhwc").nbytes == 2 * 2 * 2
    assert MemoryDesc((9, 33, 1, 1), "bin", "OhIw8o32i").nbytes == 16 * 64 // 8
    assert MemoryDesc((5, 3, 1, 1), "s8", "hwio_s8s8").nbytes == 16 + 5 * 4
    assert MemoryDesc((2, 3, 1, 1, 1), "s8", "gOIhw4i16o4i_s8s8").nbytes == 2 * 256 + 2 * 16 * 4


def test_strides_describe_what_no_tag_does():
    desc = MemoryDesc((2, 3), "f32", strides=(10, -2))
    assert (desc.format, desc.offset((1, 2)), desc.nbytes) == ("strided", 6, 15 * 4)


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ("nchq", "letters must come from"),
        ("nchh", "appears twice"),
        ("nChw", "capital letter and a block"),
        ("nchw8c", "capital letter and a block"),
        ("nChw0c", "size 0"),
        ("nchw_s8s8", "for weights"),
        ("", "expected axis letters"),
        ("nChw" + "9" * 5000 + "c", "limit"),
    ],
)
def test_a_malformed_tag_is_told_why(tag, cause):
    with pytest.raises(InvalidArgument, match=cause):
        FormatTag(tag)


@pytest.mark.parametrize(
    ("layout", "tag"),
    [(DataLayout.NHWC, "nhwc"), ("NcDhW", "ncdhw"), ("NLC", "nwc"), ("ncl", "ncw"), (b"NHWC", "nhwc"), (2, "nchw")],
)
def test_layout_names(layout, tag):
    assert to_format_tag(layout) == to_format_tag(DataLayout(layout)) == FormatTag(tag)


def test_any_has_no_tag_and_no_memory():
    with pytest.raises(InvalidArgument, match="ANY"):
        to_format_tag(DataLayout.ANY)
    with pytest.raises(InvalidArgument, match="describes no memory"):
        MemoryDesc((2, 3), "f32", "any").offset((0, 0))


def test_type_names():
    spellings = [np.float32, np.dtype("int8"), ml_dtypes.bfloat16, "FP16", "uint8", 9, np.float64, bool, "nonsense"]
    assert list(map(to_data_type, spellings)) == ["f32", "s8", "bf16", "f16", "u8", "s16", "undef", "undef", "undef"]
    assert DataType(np.int32) is DataType.s32


def test_a_descriptor_is_a_value():
    for desc in (MemoryDesc([1, 3, 2, 2], np.float32, "nChw8c"), MemoryDesc((2, 3), "u8", strides=(9, 2))):
        assert len({desc, pickle.loads(pickle.dumps(desc)), eval(repr(desc))}) == 1
        with pytest.raises(AttributeError):
            desc.shape = (1,)
