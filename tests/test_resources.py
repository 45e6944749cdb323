"""Threads, processes and memory."""

import gc
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import desc

import adapter
from adapter import LRN, Pooling, ops

X = np.random.default_rng(0).normal(size=(2, 37, 45, 47)).astype(np.float32)


def everything(tag, threads):
    results = []
    with adapter.config(threads=threads):
        src = adapter.reorder(X, tag)
        pools = [Pooling(src.desc, "max", 3, 2), Pooling(src.desc, "avg_exclude_padding")]
        for problem in [*pools, LRN(src.desc, 5, 1.0), LRN(src.desc, 3, 1.0, within_channel=True)]:
            known = {"src": src} | adapter.primitive(problem, "forward_training")(src=src)
            backward = adapter.primitive(problem, "backward")
            gradient = backward(**{name: known[name.removeprefix("diff_")] for name in backward.inputs})
            results += [known["dst"], gradient["diff_src"]]
    return [each.data.tobytes() for each in results]


@pytest.mark.parametrize("tag", ["nchw", "nhwc", "nChw16c"])
def test_results_do_not_depend_on_the_threads(tag):
    assert everything(tag, 1) == everything(tag, 2) == everything(tag, 7)


def test_many_callers_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(everything, ["nchw"] * 8, [3] * 8)) == [everything("nchw", 1)] * 8


def output_of(code):
    prelude = "import multiprocessing, resource, numpy as np, adapter; from adapter import ops\n"
    return subprocess.check_output([sys.executable, "-c", prelude + code], text=True, timeout=120)


def test_a_forked_child_can_use_threads():
    code = """
def work():
    with adapter.config(threads=4):
        return ops.max_pool(np.ones((4, 32, 64, 64), "f"), 2).sum()
work()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(work).get(60), work())
"""
    assert output_of(code) == "131072.0 131072.0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("processors", [1, None])
def test_waking_the_workers_leaves_their_affinity_as_it_was(processors):
    code = f"""
import os, time
allowed, others = set(sorted(os.sched_getaffinity(0))[:{processors}]), set(os.listdir("/proc/self/task"))
os.sched_setaffinity(0, allowed)
for _ in range(3):
    time.sleep(0.05)
    with adapter.config(threads=3):
        ops.max_pool(np.ones((4, 32, 64, 64), "f"), 2)
print([os.sched_getaffinity(int(task)) == allowed for task in set(os.listdir("/proc/self/task")) - others])
"""
    assert output_of(code) == "[True, True]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_no_temporary_is_the_size_of_the_tensor(layout):
    code = f"""
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
x, out = np.ones((2, 4, 160, 160, 160), "f")
halves = np.ones(x.shape, "e")
ops.lrn(x[:1, :2], 3)
before, options = peak(), dict(layout="{layout}", out=out)
ops.max_pool(x, 3, 1, 1, **options), ops.avg_pool(x, 3, 1, 1, **options)
ops.lrn(x, 5, **options), ops.lrn(x, 3, within_channel=True, **options)
adapter.reorder(x[:, ::-1], out=adapter.as_tensor(halves, "{layout}"))
print((peak() - before) / x.nbytes)
"""
    assert float(output_of(code)) < 0.2


@pytest.mark.skipif(sys.platform != "linux", reason="tunes glibc")
def test_repeated_calls_touch_no_fresh_pages(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # so that whatever is freed goes back to the system
    code = """
x, out = np.ones((2, 1, 1 << 18), "f")
faults = []
for _ in range(12):
    ops.softmax(x, out=out)
    with adapter.config(threads=3):  # more parts than one long row needs, but smaller ones
        ops.softmax(x.reshape(64, -1), out=out.reshape(64, -1))
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
print(np.median(np.diff(faults)))
"""
    assert float(output_of(code)) < 16


def test_a_winograd_task_of_many_channels_fits_the_scratch_that_is_kept():
    code = """
src, weights = (adapter.MemoryDesc(shape, "f32", "any") for shape in [(8, 1024, 19, 19), (32, 1024, 3, 3)])
with adapter.config(threads=2):
    convolve = adapter.primitive(adapter.Convolution(src, weights, padding=1, algorithm="winograd"))
    arguments, faults = {name: adapter.empty(desc) for name, desc in convolve.descs.items()}, []
    for _ in range(6):
        convolve(**arguments)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
print(np.median(np.diff(faults)))
"""
    assert float(output_of(code)) < 16


def test_memory_levels_off_over_thousands_of_shapes(fresh_plans):
    row = np.ones((1, 1, 9000), np.float32)

    def objects_after(sizes):
        for size in sizes:
            ops.max_pool(row[..., :size], 2)
        gc.collect()
        return sys.getallocatedblocks()

    empty, full, later = objects_after([2]), objects_after(range(3, 1500)), objects_after(range(1500, 4500))
    assert later - full < (full - empty) / 10


def test_a_result_is_freed_without_the_garbage_collector():
    ops.lrn(X, 3)
    tracemalloc.start()
    gc.disable()
    try:
        for _ in range(10):
            ops.lrn(adapter.reorder(X, "nChw8c"), 3).numpy()
        assert tracemalloc.get_traced_memory()[0] < X.nbytes
    finally:
        gc.enable()
        tracemalloc.stop()


def test_new_memory_is_aligned_and_its_padding_is_zero():
    tensor = adapter.empty(desc((2, 3, 4, 5), "f32:nChw8c"))
    assert tensor.pointer % 64 == 0
    assert not tensor.data[..., 3:].any()


def test_threads_share_one_primitive():
    convolve = adapter.primitive(adapter.Convolution(desc(X.shape), desc((20, 37, 3, 3)), padding=1))
    weights, sources = X[0, :, :20, :9].reshape(20, 37, 3, 3), [adapter.as_tensor(X * i) for i in range(8)]
    expected = [convolve(src=src, weights=weights)["dst"].data.tobytes() for src in sources]

    def repeat(src):
        arguments = {"src": src, "weights": adapter.reorder(weights, convolve.descs["weights"])}
        arguments["dst"] = adapter.empty(convolve.descs["dst"])
        return {convolve(**arguments)["dst"].data.tobytes() for _ in range(20)}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(repeat, sources)) == [{each} for each in expected]


def test_ctrl_c_stops_a_long_graph_and_leaves_it_usable():
    code = """
import os, signal, time
from adapter.graph import Graph
graph, x, seen = Graph(), np.ones((1, 8, 32, 32), "f"), []
def mark(tensors):
    seen.append(len(seen))
    if len(seen) == 1:
        signal.setitimer(signal.ITIMER_REAL, 1e-3)
    return tensors
signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGINT))
signal.signal(signal.SIGINT, signal.default_int_handler)
(y,) = graph.foreign("start", "", mark, [y := graph.input("x", x.shape, "f32")], [y.desc])
for _ in range(2000):
    y = graph.add("pool", adapter.Pooling(y.desc, "max", 5, 1, 2), src=y)["dst"]
program = graph.compile(graph.foreign("end", "", mark, [y], [y.desc]))
try:
    program.run([x])
except KeyboardInterrupt:
    print(len(seen), program.run([2 * x])[0].numpy().mean())
"""
    assert output_of(code) == "1 2.0\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_failed_allocation_raises_and_writes_nothing():
    code = """
x, out = np.ones((2, 1, 1 << 24), "f")
ops.softmax(x[:, :9])
used = int(open("/proc/self/status").read().split("VmSize:")[1].split()[0]) << 10
resource.setrlimit(resource.RLIMIT_AS, (used + (32 << 20), resource.getrlimit(resource.RLIMIT_AS)[1]))
for options in ({}, {"out": out}):  # no room for the result, and none for the kernel's scratch
    try:
        ops.softmax(x, **options)
    except MemoryError as error:
        print("scratch" in str(error), out.min(), ops.softmax(x[:, :2])[0, 0])
"""
    assert output_of(code) == "False 1.0 0.5\nTrue 1.0 0.5\n"
