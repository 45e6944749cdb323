import gc
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest
import torch
from harness import Producer

import adapter
from adapter import InvalidArgument, ops
from adapter.caffe2 import Blob

VALUES = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)
POOLED = VALUES[:, :, 1::2, 1::2]
TYPES = ["f32", "bf16", "f16", "s32", "s16", "s8", "u8"]
MAKE = {"numpy": np.array, "paddle": paddle.to_tensor, "torch": torch.tensor, "caffe2": lambda x: Blob(np.array(x))}
CLASSES = {"numpy": np.ndarray, "paddle": paddle.Tensor, "torch": torch.Tensor, "caffe2": Blob}
every_framework = pytest.mark.parametrize("name", MAKE)
equal = np.testing.assert_array_equal


def address(obj):
    return obj.data_ptr() if hasattr(obj, "data_ptr") else np.asarray(obj).ctypes.data


def test_no_framework_is_imported():
    code = """
import sys, numpy, adapter
adapter.ops.max_pool(numpy.ones((1, 1, 2), "f"), 2)
assert not {"paddle", "torch", "cupy", "adapter.caffe2"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_frameworks_own_names():
    for module in (paddle, torch):
        names = ["float32", "bfloat16", "float16", "int32", "int16", "int8", "uint8", "float64"]
        assert [adapter.to_data_type(getattr(module, name)) for name in names] == [*TYPES, "undef"]
    assert adapter.to_format_tag(torch.channels_last) == "nhwc"
    assert adapter.to_format_tag(paddle.ones([1, 1, 1, 1]).layout) == "nchw"


@every_framework
def test_nothing_is_copied_on_the_way_in(name):
    x = MAKE[name](VALUES)
    tensor = adapter.as_tensor(x)
    assert (tensor.pointer, tensor.shape, tensor.dtype, tensor.format) == (address(x), VALUES.shape, "f32", "nchw")
    tensor.data[1, 2, 3, 4] = -1
    assert np.asarray(x)[1, 2, 3, 4] == -1


@pytest.mark.parametrize("name", ["numpy", "paddle", "torch"])
@pytest.mark.parametrize("index", [np.s_[1:], np.s_[:, 1:, :, 2:], np.s_[:, ::2, :, ::3]])
def test_views_keep_their_strides(name, index):
    whole = MAKE[name](VALUES)
    tensor = adapter.as_tensor(whole[index])
    assert 0 <= tensor.pointer - address(whole) < VALUES.nbytes
    equal(tensor.numpy(), VALUES[index])
    equal(np.asarray(ops.max_pool(whole[index], 2)), ops.max_pool(VALUES[index].copy(), 2))


def test_permuted_reversed_and_broadcast_views():
    equal(adapter.as_tensor(paddle.to_tensor(VALUES).transpose([0, 2, 3, 1]), "NHWC").numpy(), VALUES)
    equal(adapter.as_tensor(paddle.to_tensor(VALUES)[:, ::-1]).numpy(), VALUES[:, ::-1])
    equal(adapter.reorder(torch.ones(1, 3).expand(4, 3)).data, np.ones((4, 3)))
    last = torch.tensor(VALUES).contiguous(memory_format=torch.channels_last)
    assert adapter.as_tensor(last).format == "nhwc"
    assert ops.max_pool(last, 2).is_contiguous(memory_format=torch.channels_last)
    equal(ops.max_pool(last, 2), POOLED)


@pytest.mark.parametrize("make", [*MAKE.values(), lambda x: Producer(x.copy())])
def test_a_view_outlives_its_source(make):
    tensor = adapter.as_tensor(make(VALUES))
    gc.collect()
    litter = [make(VALUES * 0) for _ in range(20)]
    assert tensor.pointer not in [adapter.as_tensor(each).pointer for each in litter]
    equal(tensor.numpy(), VALUES)


@every_framework
def test_an_export_outlives_its_tensor(name):
    exported = adapter.reorder(VALUES).to(name, copy=False)
    gc.collect()
    litter = [adapter.reorder(VALUES * 0) for _ in range(20)]
    assert address(exported) not in [each.pointer for each in litter]
    equal(np.asarray(exported), VALUES)


def test_a_view_survives_when_the_framework_swaps_the_memory():
    x = paddle.to_tensor(VALUES).transpose([0, 1, 3, 2])
    tensor = adapter.as_tensor(x)
    x.contiguous()
    litter = [paddle.zeros(VALUES.shape) for _ in range(20)]
    assert tensor.pointer not in map(address, litter)
    equal(tensor.numpy(), VALUES.transpose(0, 1, 3, 2))
    y = torch.tensor(VALUES)
    tensor = adapter.as_tensor(y)
    with pytest.raises(RuntimeError, match="not resizable"):
        y.resize_(10**6)
    equal(tensor.numpy(), VALUES)


@every_framework
@pytest.mark.parametrize("copy", [None, True, False])
@pytest.mark.parametrize("dtype", TYPES)
def test_every_type_goes_out_and_comes_back(name, dtype, copy):
    tensor = adapter.reorder(VALUES, dtype=dtype)
    exported = tensor.to(name, copy=copy)
    assert type(exported) is CLASSES[name]
    assert adapter.to_data_type(exported.dtype) == dtype
    assert (address(exported) == tensor.pointer) == (not copy)
    equal(adapter.reorder(exported, dtype="f32").data, VALUES)


@every_framework
def test_a_blocked_tensor_needs_a_copy(name):
    blocked = adapter.reorder(VALUES, "nChw8c")
    equal(np.asarray(blocked.to(name, "NHWC")), VALUES.transpose(0, 2, 3, 1))
    with pytest.raises(InvalidArgument, match="without a copy"):
        blocked.to(name, copy=False)


@pytest.mark.parametrize("name", ["paddle", "torch"])
def test_what_a_framework_would_mishandle_is_copied(name):
    frozen = VALUES.copy()
    frozen.flags.writeable = False
    for source in (frozen, VALUES[:, ::-1]):
        exported = adapter.as_tensor(source).to(name)
        assert address(exported) != address(source)
        equal(np.asarray(exported), source)


@every_framework
@pytest.mark.parametrize("shape", [(0, 3, 4, 4), ()])
def test_empty_and_scalar_tensors(name, shape):
    x = MAKE[name](np.full(shape, 7, np.float32))
    for target in MAKE:
        equal(np.asarray(adapter.as_tensor(x).to(target)), np.full(shape, 7, np.float32), strict=True)
    if shape:
        assert tuple(ops.max_pool(x, 2).shape) == (0, 3, 2, 2)
        assert tuple(ops.lrn(x, 3).shape) == shape


@every_framework
@pytest.mark.parametrize("to", [None, *MAKE])
def test_convert_between_frameworks(name, to):
    result = adapter.convert(MAKE[name](VALUES), "NCHW", "NHWC", dtype="f16", to=to)
    assert type(result) is CLASSES[to or name]
    assert adapter.as_tensor(result, "NHWC").format == "nhwc"
    equal(np.asarray(result), VALUES.transpose(0, 2, 3, 1))


def test_convert_scales_each_channel():
    result = adapter.convert(np.full((1, 2, 2, 3), 10, np.uint8), "NHWC", "NCHW", dtype="f32", scale=[1, 2, 3])
    assert result[0, :, 1, 1].tolist() == [10, 20, 30]


@every_framework
def test_results_come_back_in_the_callers_framework(name):
    values, indices = ops.max_pool(MAKE[name](VALUES), 2, return_indices=True)
    assert type(values) is type(indices) is CLASSES[name]
    equal(np.asarray(values), POOLED)
    equal(np.asarray(indices), POOLED % 20)


@every_framework
def test_out_is_written_in_place(name):
    out = MAKE[name](np.zeros_like(POOLED))
    assert ops.max_pool(MAKE[name](VALUES), 2, out=out) is out
    equal(np.asarray(out), POOLED)


@pytest.mark.parametrize("name", ["numpy", "paddle", "torch"])
def test_layout_names_the_axes_of_input_and_result(name):
    x, expected = MAKE[name](VALUES.transpose(0, 2, 3, 1).copy()), POOLED.transpose(0, 2, 3, 1)
    equal(np.asarray(ops.max_pool(x, 2, layout="NHWC")), expected)
    equal(np.asarray(ops.max_pool(x, 2, layout="NHWC", out=MAKE[name](np.zeros(expected.shape, "f")))), expected)


def test_a_tensor_stays_blocked():
    result = ops.max_pool(adapter.reorder(VALUES, "nChw8c"), 2)
    assert (result.format, result.data.shape) == ("nChw8c", (2, 1, 2, 2, 8))
    equal(result, POOLED)


def test_a_blob_keeps_its_order_and_scale():
    blob = Blob(VALUES.transpose(0, 2, 3, 1).astype(np.uint8, order="C"), "NHWC", 0.5, 10)
    pooled = ops.max_pool(blob, 2)
    assert (pooled.order, pooled.scale, pooled.zero_point) == ("NHWC", 0.5, 10)
    equal(pooled.data, POOLED.transpose(0, 2, 3, 1))
    real = adapter.convert(blob, "NHWC", "NCHW", dtype="f32")
    assert (real.order, real.scale) == ("NCHW", None)
    equal(real.data, (VALUES - 10) * 0.5)
    back = adapter.convert(real, "NCHW", "NHWC", dtype="u8", scale=0.5, zero_point=10)
    assert (back.order, back.scale, back.zero_point) == ("NHWC", 0.5, 10)
    equal(back.data, blob.data)
    with pytest.raises(InvalidArgument, match="order is NHWC"):
        ops.max_pool(blob, 2, layout="NCHW")


def test_a_blobs_padding_counts_as_its_zero_point():
    blob = Blob(np.full((1, 1, 2), 30, np.uint8), scale=1, zero_point=10)
    assert ops.avg_pool(blob, 2, 2, 1, include_padding=True).data.ravel().tolist() == [20, 20]


def test_a_blob_refuses_what_it_cannot_say():
    with pytest.raises(InvalidArgument, match="one scale"):
        Blob(np.zeros((1, 2), np.uint8), scale=[1, 2])
    with pytest.raises(InvalidArgument, match="NCHW or NHWC"):
        adapter.as_tensor(VALUES).to("caffe2", "chwn")


def test_any_dlpack_producer():
    source = VALUES[:, 1:, ::-1]
    assert adapter.as_tensor(Producer(source)).pointer == address(source)
    equal(ops.max_pool(Producer(source), 2), ops.max_pool(source, 2))
    equal(adapter.convert(Producer(VALUES), "NCHW", "NHWC"), VALUES.transpose(0, 2, 3, 1))
    assert adapter.as_tensor(Producer(torch.ones(2, dtype=torch.bfloat16))).data.dtype == ml_dtypes.bfloat16
    assert not adapter.as_tensor(Producer(np.broadcast_to(VALUES, VALUES.shape))).data.flags.writeable
    for copy in (None, True):
        equal(np.from_dlpack(adapter.as_tensor(VALUES).to("dlpack", "NHWC", copy)), VALUES.transpose(0, 2, 3, 1))


def test_a_producer_with_a_namespace_gets_its_own_type_back():
    class Namespaced(Producer):
        def __array_namespace__(self):
            return torch

    assert torch.equal(ops.max_pool(Namespaced(VALUES), 2), torch.tensor(POOLED))


@pytest.mark.parametrize("module", [np, paddle, torch])
def test_any_dlpack_consumer(module):
    tensor = adapter.reorder(VALUES)
    assert address(module.from_dlpack(tensor)) == tensor.pointer
    for other in (adapter.reorder(VALUES, "nhwc"), adapter.reorder(VALUES, "nChw8c"), adapter.as_tensor(VALUES[::-1])):
        equal(np.asarray(module.from_dlpack(other)), other.numpy())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.ones(2, 2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, 2).to_mkldnn(), "mkldnn"),
        (lambda: torch.ones(2, dtype=torch.cfloat).conj().imag, "resolve_neg"),
        (lambda: torch.ones(2, device="meta"), "meta has no engine"),
        (lambda: torch.ones(2, dtype=torch.int64), "cast it to int32"),
        (lambda: paddle.ones([2], "float64"), "cast it to float32"),
        (lambda: paddle.ones([2, 2]).to_sparse_coo(2), "sparse"),
        (lambda: np.ma.masked_array(VALUES), "mask"),
        (lambda: [1.0], "list is not a tensor"),
    ],
)
def test_what_is_not_plain_memory_is_refused(make, cause):
    with pytest.raises(InvalidArgument, match=cause):
        adapter.as_tensor(make())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.max_pool(x, 2),
        lambda x: ops.max_pool(x, 2, layout="NHWC", return_indices=True)[1],
        lambda x: ops.batch_norm(x),
        lambda x: adapter.convert(x, "NCHW", "nChw8c", dtype="bf16"),
        lambda x: adapter.convert(x, "NCHW", "NHWC", dtype="bin"),
    ],
)
@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, ::-1], np.s_[..., ::2]])
def test_a_repeated_call_gives_what_a_first_one_would(call, view, capsys):
    arrays = np.random.default_rng(0).normal(size=(3, 2, 4, 4, 6)).astype(np.float32)
    results = [call(each[view]) for each in arrays]
    with adapter.config(verbose=True):
        for each, result in zip(arrays, results, strict=True):
            expected = call(each[view])
            assert (result.dtype, result.shape, result.tobytes()) == (
                expected.dtype,
                expected.shape,
                expected.tobytes(),
            )
            assert "adapter:" in capsys.readouterr().err
    call(arrays[0][view])
    with pytest.raises(InvalidArgument, match="not aligned"):
        call(np.ndarray(arrays[0].shape, "f", bytearray(arrays[0].nbytes + 1), 1)[view])


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the system has no huge pages")
@pytest.mark.parametrize("name", ["paddle", "torch"])
def test_a_large_result_asks_for_huge_pages(name):
    x = np.arange(9 << 20, dtype=np.float32).reshape(1, 9, 1024, 1024) - 99  # more than the heap would hold
    y = ops.relu(MAKE[name](x))
    equal(y.numpy(), np.maximum(x, 0))
    mappings = re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text())
    middle = address(y) + x.nbytes // 2
    assert ["hg" in flags for first, end, flags in mappings if int(first, 16) <= middle < int(end, 16)] == [True]
