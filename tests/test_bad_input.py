"""Each error names its cause, and nothing is written."""

import numpy as np
import pytest

import adapter
from adapter import InvalidArgument, MemoryDesc, ops

X = np.ones((1, 2, 4, 4), np.float32)
HUGE = np.broadcast_to(np.uint8(0), (2**20, 2**20, 2**20, 1))


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("rank 2", lambda out: ops.max_pool(X[0, 0], 1, out=out)),
        ("needs rank 5", lambda out: ops.lrn(X, 3, layout="NDHWC", out=out)),
        ("spatial rank 2", lambda out: ops.max_pool(X, (1, 1, 1), out=out)),
        ("unknown format tag 'nhwq'", lambda out: adapter.reorder(X, "nhwq", out=out)),
        ("larger than the input", lambda out: ops.avg_pool(X, 5, out=out)),
        ("smaller than the kernel", lambda out: ops.max_pool(X, 2, 2, 2, out=out)),
        ("stride must be from 1", lambda out: ops.max_pool(X, 1, 0, out=out)),
        ("kernel must be an integer", lambda out: ops.max_pool(X, 1.0, out=out)),
        ("must have shape", lambda out: ops.max_pool(X, 2, out=out)),
        ("must be f16", lambda out: ops.lrn(X.astype(np.float16), 3, out=out)),
        ("src is u8", lambda out: ops.lrn(X.astype(np.uint8), 3, out=out)),
        ("alpha must be a finite", lambda out: ops.lrn(X, 3, np.nan, out=out)),
        ("cast it to float32", lambda out: ops.lrn(X.astype(float), 3, out=out)),
        ("read-only", lambda out: ops.lrn(X, 3, out=np.broadcast_to(out, out.shape))),
        ("read-only", lambda out: adapter.reorder(X, out=np.broadcast_to(out, out.shape))),
        ("out overlaps src", lambda out: ops.lrn(out, 3, out=out)),
        ("out overlaps src", lambda out: adapter.reorder(out[..., 1:], out=out[..., :-1])),
        ("overlaps itself", lambda out: adapter.reorder(X, out=np.ndarray(X.shape, "f", out, 0, (4, 4, 4, 4)))),
        ("byte-swapped", lambda out: ops.lrn(X.astype(X.dtype.newbyteorder()), 3, out=out)),
        ("byte-swapped", lambda out: ops.lrn(X, 3, out=out.view(X.dtype.newbyteorder()))),
        ("not aligned", lambda out: adapter.reorder(np.ndarray(X.shape, "f", bytearray(129), 1), out=out)),
        ("overflows", lambda out: adapter.reorder(HUGE, out=out)),
        ("overflows", lambda out: adapter.empty(MemoryDesc((2**32, 2**32), "f32"))),
        ("negative size", lambda out: adapter.from_buffer(out, MemoryDesc((-1,), "f32"))),
        ("needs 512 bytes", lambda out: adapter.from_buffer(out, MemoryDesc(X.shape, "f32", "nChw8c"))),
        ("contradicts", lambda out: adapter.reorder(X, dtype="s8", out=out)),
        ("not zero", lambda out: adapter.reorder(X.astype(np.int8), scale=0, out=out)),
        ("needs an axis", lambda out: adapter.reorder(X.astype(np.int8), scale=[1, 2], out=out)),
        ("has 3 values", lambda out: adapter.reorder(X.astype(np.int8), scale=[1, 2, 3], axis=1, out=out)),
        ("outside the range of s8", lambda out: adapter.reorder(X.astype(np.int8), zero_point=200, out=out)),
        ("unknown engine", lambda out: ops.lrn(X, 3, engine="gpu0", out=out)),
        ("unknown framework", lambda out: adapter.convert(X, "NCHW", "NHWC", to="pytorch")),
        ("src is missing", lambda out: adapter.primitive(adapter.LRN(MemoryDesc(X.shape, "f32"), 3))(dst=out)),
    ],
)
def test_bad_input(cause, call):
    out = np.full(X.shape, 7, np.float32)
    with pytest.raises(InvalidArgument, match=cause):
        call(out)
    assert (out == 7).all()


def test_slices_that_interleave_do_not_overlap():
    pairs = np.arange(8, dtype=np.float32).reshape(4, 2)
    adapter.reorder(pairs[:, 0], out=pairs[:, 1])
    assert pairs[:, 1].tolist() == [0, 2, 4, 6]
