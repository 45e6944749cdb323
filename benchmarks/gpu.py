"""Print how many times as fast the CUDA engine is as each rival, and exit with 1 if it misses a target.

It needs CuPy, a build of PyTorch with CUDA, and an otherwise idle GPU.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

import adapter
from adapter import LRN, Convolution, MemoryDesc, Pooling, Reorder

Call = Callable[[], object]
Case = tuple[str, adapter.Problem, Callable[..., dict[str, Call]]]  # the last makes the rivals' calls from the inputs
COPY_TARGETS = {"reorder": 0.85, "pooling": 0.70, "lrn": 0.70}  # and none of these is slower than PyTorch
LARGE = (64, 64, 112, 112)
FORMATS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}


def in_cupy(x: torch.Tensor) -> Any:
    return adapter.as_tensor(x).to("cupy")


def reorders() -> Iterator[Case]:
    for shape in (LARGE, (256, 3, 224, 224), (256, 512, 14, 14)):
        for source, target, dtype in [("nchw", "nhwc", "f32"), ("nhwc", "nchw", "f32"), ("nchw", "nhwc", "f16")]:

            def rivals(src: torch.Tensor, target: str = target, dtype: str = dtype) -> dict[str, Call]:
                kind = torch.float32 if dtype == "f32" else torch.float16
                out = torch.empty_like(src, dtype=kind, memory_format=FORMATS[target])
                x, y = in_cupy(src), in_cupy(out)
                return {"CuPy": lambda: y.__setitem__(..., x), "PyTorch": lambda: out.copy_(src)}

            problem = Reorder(MemoryDesc(shape, "f32", source), MemoryDesc(shape, dtype, target))
            yield f"{shape} {source} to {dtype}:{target}", problem, rivals


def poolings() -> Iterator[Case]:
    def maximum(src: torch.Tensor) -> dict[str, Call]:
        from cupyx.scipy.ndimage import maximum_filter

        x = in_cupy(src)
        return {
            "CuPy": lambda: maximum_filter(x, (1, 1, 3, 3))[..., ::2, ::2].copy(),
            "PyTorch": lambda: F.max_pool2d(src, 3, 2, 1),
        }

    def mean(src: torch.Tensor) -> dict[str, Call]:
        x = in_cupy(src).reshape(*LARGE[:2], LARGE[2] // 2, 2, -1, 2)
        return {"CuPy": lambda: x.mean((3, 5)), "PyTorch": lambda: F.avg_pool2d(src, 2)}

    def whole(src: torch.Tensor) -> dict[str, Call]:
        x = in_cupy(src)
        return {"CuPy": lambda: x.mean((2, 3)), "PyTorch": lambda: F.adaptive_avg_pool2d(src, 1)}

    for tag in FORMATS:
        src, planes = (MemoryDesc(shape, "f32", tag) for shape in (LARGE, (256, 1024, 14, 14)))
        yield f"max 3x3 stride 2 {tag}", Pooling(src, "max", 3, 2, 1), maximum
        yield f"mean 2x2 {tag}", Pooling(src, "avg_exclude_padding", 2), mean
        yield f"global mean {tag}", Pooling(planes, "avg_exclude_padding"), whole


def lrns() -> Iterator[Case]:
    def rivals(src: torch.Tensor) -> dict[str, Call]:
        from cupyx.scipy.ndimage import uniform_filter1d

        x = in_cupy(src)
        return {
            "CuPy": lambda: x * (1 + 1e-4 * uniform_filter1d(x * x, 5, 1, mode="constant")) ** -0.75,
            "PyTorch": lambda: F.local_response_norm(src, 5),
        }

    for tag in FORMATS:
        for shape in ((128, 96, 55, 55), (128, 256, 28, 28)):
            yield f"{shape} {tag}", LRN(MemoryDesc(shape, "f32", tag), 5), rivals


def convolutions() -> Iterator[Case]:
    layers = [(3, 64, 224, 7, 2, 1), (64, 64, 56, 3, 1, 1), (256, 256, 14, 3, 1, 1), (512, 128, 28, 1, 1, 1)]
    for inputs, outputs, size, kernel, stride, groups in [*layers, (144, 144, 56, 3, 1, 144)]:
        options = {"stride": stride, "padding": kernel // 2, "groups": groups}

        def rivals(src: torch.Tensor, weights: torch.Tensor, options: Any = options) -> dict[str, Call]:
            layout = torch.contiguous_format if src.is_contiguous() else torch.channels_last
            weights = weights.contiguous(memory_format=layout)
            return {"cuDNN": lambda: F.conv2d(src, weights, **options)}

        for tag in FORMATS:
            src = MemoryDesc((32, inputs, size, size), "f32", tag)
            weights = MemoryDesc((outputs, inputs // groups, kernel, kernel), "f32", "any")
            yield f"{src} by {weights.shape}", Convolution(src, weights, **options), rivals


SUITES = {"reorder": reorders, "pooling": poolings, "lrn": lrns, "convolution": convolutions}


def seconds(call: Call, repeats: int = 20) -> float:
    """On the GPU's clock. All three libraries use the default stream."""
    samples = []
    for _ in range(6):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # compiles, and keeps the GPU busy while the first timed call is queued
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / repeats)
    return statistics.median(samples)


def measure(suite: str, name: str, problem: adapter.Problem, rivals: Callable[..., dict[str, Call]]) -> bool:
    """Prints a row, and returns whether it meets its targets."""
    primitive = adapter.primitive(problem, engine="cuda")
    tensors = {key: adapter.empty(desc, "cuda") for key, desc in primitive.descs.items()}
    calls = rivals(**{key: tensors[key].to("torch", copy=False).normal_() for key in primitive.inputs})
    if suite in COPY_TARGETS:  # a copy that reads and writes as many bytes in all
        source, target = torch.empty((2, sum(each.desc.nbytes for each in tensors.values()) // 32 * 4), device="cuda")
        calls = {"device copy": lambda: target.copy_(source)} | calls
    ours = seconds(lambda: primitive(**tensors))
    ratios = {rival: seconds(call) / ours for rival, call in calls.items()}
    met = suite not in COPY_TARGETS or (ratios["device copy"] >= COPY_TARGETS[suite] and ratios["PyTorch"] >= 1)
    row = "".join(f"  {ratio:5.2f}x {rival}" for rival, ratio in ratios.items())
    print(f"{suite:12}{name:52}{ours * 1e3:8.3f} ms{row}{'' if met else '  MISSED'}", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["all", *SUITES], nargs="?", default="all")
    parser.add_argument("--tf32", action="store_true", help="let cuDNN round f32 to TF32 for its tensor cores")
    options = parser.parse_args()
    try:
        adapter.synchronize("cuda")
    except adapter.EngineUnavailable as error:
        sys.exit(str(error))
    if not torch.cuda.is_available():
        sys.exit("this PyTorch is built without CUDA")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, options.tf32
    print(torch.cuda.get_device_name())
    suites = SUITES if options.suite == "all" else [options.suite]
    with torch.no_grad():
        results = [measure(suite, *case) for suite in suites for case in SUITES[suite]()]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
