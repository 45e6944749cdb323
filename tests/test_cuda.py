"""GPU tensors, devices and streams, and what happens without them."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gpu
import ml_dtypes
import numpy as np
import pytest
from harness import Producer, assert_close, desc

import adapter
from adapter import InvalidArgument, Pooling, Quant, ops, post

cupy = sys.modules.get("cupy")
pytestmark = pytest.mark.skipif(not gpu.IS_PRESENT, reason="there is neither a GPU nor an emulator")
emulated = pytest.mark.skipif(not gpu.IS_EMULATED, reason="it looks inside the emulator")
X = np.random.default_rng(0).normal(size=(2, 4, 6, 6)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(3, 4, 3, 3)).astype(np.float32)
POOLED = ops.max_pool(X, 2)


def new_stream():
    return cupy.cuda.Stream(non_blocking=True)


class OnlyInterface:
    def __init__(self, array, **changes):
        self.array, self._interface = array, array.__cuda_array_interface__ | changes

    @property
    def __cuda_array_interface__(self):
        return self._interface


@pytest.mark.parametrize("wrap", [lambda array: array, Producer, OnlyInterface])
def test_a_gpu_tensor_is_viewed_and_worked_on_where_it_is(wrap, capsys):
    x = cupy.asarray(X)
    view = x[:, ::-1, 1:5]
    tensor = adapter.as_tensor(wrap(view))
    assert (tensor.engine, tensor.pointer, tensor.desc.strides) == ("cuda:0", view.data.ptr, (144, -36, 6, 1))
    with adapter.config(verbose=True):
        result = ops.max_pool(wrap(view), 2)
    log = capsys.readouterr().err
    assert "general:cuda" in log
    assert "transfer" not in log
    assert type(result) is (cupy.ndarray if wrap(x) is x else adapter.Tensor)
    np.testing.assert_array_equal(adapter.as_tensor(result).numpy(), ops.max_pool(X[:, ::-1, 1:5], 2))


def test_the_ways_out_share_memory():
    tensor = adapter.reorder(X, "nhwc", engine="cuda")
    for array in (tensor.to("cupy"), cupy.from_dlpack(tensor), tensor.data.transpose((0, 3, 1, 2))):
        assert array.data.ptr == tensor.pointer
        np.testing.assert_array_equal(array.get(), X)
    np.testing.assert_array_equal(adapter.as_tensor(X).to("cupy", "NHWC").get(), X.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(adapter.convert(cupy.asarray(X), "NCHW", "NHWC").get(), X.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(tensor)).numpy(), X)
    with pytest.raises(InvalidArgument, match="without a copy"):
        tensor.to("numpy", copy=False)


def test_bf16_crosses_dlpack():
    tensor = adapter.reorder(X, dtype="bf16", engine="cuda")
    back = adapter.as_tensor(Producer(tensor))
    assert (back.pointer, back.dtype) == (tensor.pointer, "bf16")
    np.testing.assert_array_equal(ops.relu(tensor.to("cupy")).get(), X.astype(ml_dtypes.bfloat16).clip(0))


def test_a_host_tensor_goes_there_and_comes_back(capsys):
    with adapter.config(verbose=True):
        result = ops.max_pool(X, 2, engine="cuda")
        adapter.reorder(X, "nhwc", engine="cuda")
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, POOLED)
    assert [line.removeprefix("adapter: ").partition(";")[0] for line in capsys.readouterr().err.splitlines()] == [
        "transfer from cpu to cuda:0",
        "pooling forward_inference general:cuda",
        "transfer from cuda:0 to cpu",
        "transfer from cpu to cuda:0",
        "reorder forward_inference tiled:cuda",
    ]


def test_python_numbers_follow_the_tensors():
    quant = {"src": Quant(0.1, 3), "weights": Quant([0.1, 0.2, 0.3])}
    calls = [
        lambda x, w: ops.conv(x, w, [1, 2, 3], post_ops=[post.PRelu(0.25)]),
        lambda x, w: ops.batch_norm(x, scale=[1, 2, 3, 4]),
        lambda x, w: ops.multiply(x, 3),
        lambda x, w: ops.roi_pool(x, [[1, 0, 0, 4, 4]], 2),
        lambda x, w: ops.binary_conv(ops.binarize(x, 0.5), w),
        lambda x, w: ops.conv(*(adapter.reorder(each, dtype="s8", scale=0.1) for each in (x, w)), quant=quant),
    ]
    for call in calls:
        result = adapter.as_tensor(call(cupy.asarray(X), cupy.asarray(W)))
        assert result.engine == "cuda:0"
        assert_close(result.numpy(), adapter.as_tensor(call(X, W)).numpy())


def test_a_primitive_with_no_engine_follows_its_tensors(capsys):
    problem = Pooling(desc(X.shape), "max", 2)
    for step, kernel in [
        (adapter.primitive(problem), "general:cuda"),
        (pickle.loads(pickle.dumps(adapter.primitive(problem))), "general:cuda"),
        (adapter.primitive(problem, engine="cpu"), "transfer from cuda:0 to cpu"),
    ]:
        with adapter.config(verbose=True):
            result = step(src=cupy.asarray(X))["dst"]
        assert kernel in capsys.readouterr().err
        assert (result.engine, step(src=X)["dst"].engine) == ("cuda:0", "cpu")
        np.testing.assert_array_equal(result.numpy(), POOLED)


def test_overlap_is_found_from_device_addresses():
    x = cupy.asarray(X)
    with pytest.raises(InvalidArgument, match="overlaps"):
        ops.relu(x[:, 1:], out=x[:, :3])
    ops.relu(x[..., ::2], out=x[..., 1::2])
    assert ops.relu(x, out=x) is x
    np.testing.assert_array_equal(x.get(), X[..., ::2].clip(0).repeat(2, -1))


def test_bad_input_names_the_cause():
    x = cupy.asarray(X)
    for call, message in [
        (lambda: ops.conv(x, W), "different devices: src is on cuda:0, weights is on cpu"),
        (lambda: ops.relu(x, out=X.copy()), "different devices"),
        (lambda: ops.relu(OnlyInterface(x, data=(X.ctypes.data, False))), "CUDA does not know"),
        (lambda: ops.relu(OnlyInterface(x, mask=x)), "mask"),
        (lambda: ops.relu(OnlyInterface(x, typestr="?!")), "malformed"),
        (lambda: ops.relu(x, out=OnlyInterface(x, data=(x.data.ptr, True))), "read-only"),
        (lambda: adapter.stream(12345).__enter__(), "expected a CUDA stream"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            call()
    with pytest.raises(adapter.EngineUnavailable, match="no such GPU: choose from cuda:0"):
        ops.relu(X, engine="cuda:99")


def test_running_out_of_memory_leaves_the_engine_usable():
    x = cupy.asarray(X)
    with pytest.raises(MemoryError):
        adapter.empty(desc((2**45,)), "cuda")
    with new_stream(), pytest.raises(MemoryError):
        ops.adaptive_avg_pool(adapter.as_tensor(x), 2**17)
    assert cupy.cuda.get_current_stream().ptr == 0
    np.testing.assert_array_equal(ops.max_pool(x, 2).get(), POOLED)


def test_a_second_device():
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is one GPU")
    with cupy.cuda.Device(1):
        x = cupy.asarray(X)
        assert adapter.reorder(X, engine="cuda").engine == "cuda:1"
    assert adapter.reorder(X, engine="cuda").engine == "cuda:0"
    result = ops.max_pool(x, 2)
    assert (result.data.device_id, cupy.cuda.runtime.getDevice()) == (1, 0)
    np.testing.assert_array_equal(adapter.reorder(result, "nhwc", engine="cuda:0").numpy(), POOLED)
    with pytest.raises(InvalidArgument, match="src is on cuda:1, weights is on cuda:0"):
        ops.conv(x, cupy.asarray(W))


@emulated
def test_work_goes_on_the_current_stream_and_does_not_wait():
    adapter.synchronize()
    waits = cupy.cuda.state.waits
    with new_stream() as stream:
        result = ops.conv(ops.batch_norm(cupy.asarray(X)[..., ::2]), cupy.asarray(W), [1, 2, 3])
        assert (stream.done, cupy.cuda.Stream.null.done, cupy.cuda.state.waits) == (False, True, waits)
        assert_close(result.get(), ops.conv(ops.batch_norm(X[..., ::2]), W, [1, 2, 3]))


@emulated
def test_a_producers_stream_is_the_only_one_used():
    with new_stream() as stream:
        x = OnlyInterface(cupy.asarray(X)[..., ::2])
    adapter.synchronize()
    result = ops.prelu(x, 0.5)
    assert (stream.done, cupy.cuda.Stream.null.done) == (False, True)
    assert_close(result.numpy(), ops.prelu(X[..., ::2], 0.5))


def test_a_passed_stream_is_ordered_with_the_tensors_own():
    stream = new_stream()
    with adapter.stream(stream):
        result = ops.max_pool(cupy.asarray(X), 2)  # the source is dropped before the kernel runs
    np.testing.assert_array_equal(result.get(), POOLED)


def test_a_passed_stream_can_be_waited_on():
    stream, x = new_stream(), adapter.reorder(X, engine="cuda")
    with adapter.stream(SimpleNamespace(__cuda_stream__=stream.__cuda_stream__)):
        result = ops.max_pool(x, 2)
        assert not (gpu.IS_EMULATED and stream.done)
        adapter.synchronize()
        assert stream.done
    np.testing.assert_array_equal(result.numpy(), POOLED)


@pytest.mark.parametrize(
    "read",
    [
        lambda tensor: tensor.numpy(),
        lambda tensor: tensor.data.get(),
        lambda tensor: cupy.from_dlpack(tensor).get(),
        lambda tensor: adapter.reorder(Producer(tensor), "nhwc").numpy(),
    ],
)
def test_a_reader_on_another_stream_sees_the_result(read):
    with new_stream():
        result = ops.max_pool(adapter.reorder(X, engine="cuda"), 2)
    with new_stream():
        np.testing.assert_array_equal(read(result), POOLED)


def test_dlpack_orders_a_producer_before_a_passed_stream():
    with new_stream():
        x = Producer(cupy.asarray(X))
        with adapter.stream(new_stream()):
            np.testing.assert_array_equal(ops.max_pool(x, 2).numpy(), POOLED)


@emulated
def test_pinned_memory_is_read_before_the_call_returns(monkeypatch):
    pinned = X.copy()
    monkeypatch.setattr(cupy.cuda.state, "pinned", {pinned.ctypes.data})
    there = adapter.reorder(pinned, engine="cuda")
    pinned[:] = 0
    np.testing.assert_array_equal(there.numpy(), X)


@pytest.mark.skipif(not gpu.IS_REAL, reason="the emulator cannot hold PyTorch's or Paddle's tensors")
@pytest.mark.parametrize("name", ["torch", "paddle"])
def test_a_frameworks_gpu_tensors_on_its_own_stream(name):
    framework = pytest.importorskip(name)
    if not framework.cuda.is_available():
        pytest.skip(f"{name} is built without CUDA")
    with framework.cuda.stream(framework.cuda.Stream()):
        x = adapter.reorder(X, engine="cuda").to(name) * 2
        result = ops.max_pool(x, 2)
        assert adapter.as_tensor(result).engine == "cuda:0"
        np.testing.assert_array_equal(result.cpu().numpy(), 2 * POOLED)


def test_threads_share_a_plan():
    def pooled(shift):
        with new_stream():
            return ops.max_pool(cupy.asarray(X + shift), 2).get()

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(pooled, range(16))), [POOLED + shift for shift in range(16)])


@pytest.mark.skipif(gpu.IS_SANITIZED, reason="PyTorch is slow to import there")
def test_gradients_flow_through_the_gpu():
    torch = pytest.importorskip("torch")
    gradients = []
    for engine in ("cpu", "cuda"):
        x, w = (torch.tensor(each, requires_grad=True) for each in (X, W))
        y = ops.max_pool(ops.conv(x, w, [1, 2, 3], engine=engine), 2, engine=engine)
        gradients.append(torch.autograd.grad(ops.prelu(y, 0.5, engine=engine).sum(), (x, w)))
    for expected, actual in zip(*gradients, strict=True):
        assert_close(actual, expected)


WITHOUT = """
import sys, types, numpy, adapter
from adapter.cli import main
x = numpy.ones((1, 1, 2, 2), "f")
assert adapter.ops.max_pool(x, 2).item() == 1 and "cupy" not in sys.modules
{setup}
try:
    adapter.ops.max_pool(x, 2, engine="cuda")
except adapter.EngineUnavailable as error:
    print(error)
for name, reason in adapter.explain(adapter.Pooling(adapter.as_tensor(x).desc, "max"), engine="cuda"):
    print(name, reason)
main(["info"])
"""
NO_DRIVER = """
def count(): raise RuntimeError("cudaErrorInsufficientDriver")
runtime = types.SimpleNamespace(getDeviceCount=count)
sys.modules["cupy"] = types.SimpleNamespace(__version__="14.1.0", cuda=types.SimpleNamespace(runtime=runtime))
"""


@pytest.mark.skipif(gpu.IS_SANITIZED, reason="no kernel runs")
@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("sys.modules['cupy'] = None", "CuPy is not installed: pip install 'dnn-adapter[cuda]'"),
        ("sys.modules['cupy'] = types.SimpleNamespace(__version__='13.6.0')", "CuPy 13.6.0 is older than 14: pip"),
        (NO_DRIVER, "CuPy finds no GPU (cudaErrorInsufficientDriver): it needs an NVIDIA GPU and driver"),
    ],
    ids=["no CuPy", "an old CuPy", "no GPU"],
)
def test_what_is_missing_is_said_everywhere(setup, reason):
    output = subprocess.check_output([sys.executable, "-c", WITHOUT.format(setup=setup)], text=True)
    starts = [line.split()[0] for line in output.splitlines() if reason in line]
    assert starts == ["engine", "global:cuda", "channels:cuda", "general:cuda", "cuda"]


def torch_on_the_gpu():
    torch = pytest.importorskip("torch")
    if not (gpu.IS_REAL and torch.cuda.is_available()):
        pytest.skip("it needs a GPU, and PyTorch built with CUDA")
    return torch


def test_gradients_of_pytorchs_gpu_tensors():
    torch, gradients = torch_on_the_gpu(), []
    for device in ("cpu", "cuda"):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, w = (torch.tensor(each, device=device, requires_grad=True) for each in (X, W))
            y = ops.lrn(ops.max_pool(ops.batch_norm(ops.conv(x, w, [1, 2, 3])), 2), 3)
            gradients.append([each.cpu() for each in torch.autograd.grad(y.square().sum(), (x, w))])
    for expected, actual in zip(*gradients, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_a_tensor_past_two_to_the_31_elements(layout):
    torch = torch_on_the_gpu()
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("it needs 24 GiB of the GPU's memory")
    x = torch.empty((11100, 64, 55, 55), dtype=torch.float16, device="cuda", memory_format=getattr(torch, layout))
    x.normal_()
    w = torch.randn((64, 64, 3, 3), dtype=torch.float16, device="cuda")
    for call in [
        lambda x: adapter.convert(x, "NCHW", "NHWC"),
        lambda x: ops.max_pool(x, 3, 1, 1),
        lambda x: ops.avg_pool(x, 9, 1, 4),
        lambda x: ops.lrn(x, 5),
        lambda x: ops.softmax(x),
        lambda x: ops.conv(x, w.to(x.device), padding=1),
    ]:
        assert_close(call(x)[-2:].cpu(), call(x[-2:].cpu()), "f16", 2**-9)
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()
