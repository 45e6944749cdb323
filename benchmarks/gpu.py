"""Print how many times as fast the CUDA engine is as each rival, and exit with 1 if a result differs from PyTorch's.

It needs CuPy, a build of PyTorch with CUDA, and an otherwise idle GPU.
"""

import argparse
import statistics
import sys
import timeit
from collections import defaultdict
from collections.abc import Callable

import torch
from gpu_suites import SUITES, TYPES, Case

import adapter
from adapter import MemoryDesc, Tensor

Call = Callable[[], object]
AGAINST_COPY = ("reorder", "pooling", "lrn", "unusual", "pointwise")
CYCLES = 2e9  # of the GPU in a second, at most


def seconds(call: Call, repeats: int = 8) -> float:
    """On the GPU's clock. It spins while the calls are queued, so no library's time on the host counts."""
    call()
    torch.cuda.synchronize()
    head_start = 1e-3 + 2 * timeit.timeit(call, number=repeats)
    samples = []
    for _ in range(5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int(head_start * CYCLES))
        start.record()
        for _ in range(repeats):
            call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1e3 / repeats)
    return statistics.median(samples)


def random_values(name: str, desc: MemoryDesc, like: MemoryDesc) -> torch.Tensor:
    """A 4-D tensor has its channels last if `like` has."""
    values = torch.randn(desc.shape, device="cuda")
    if name == "zero_point":
        values.zero_()
    elif name in ("scale", "variance"):
        values.abs_().add_(0.02)
    elif name in ("weights_layer", "weights_iter"):  # larger ones would make the steps chaotic
        values.mul_(desc.shape[2] ** -0.5)
    elif not desc.dtype.is_float:
        values.mul_(20).abs_().round_()
    last = values.ndim == 4 and like.format == "nhwc"
    return values.to(TYPES[desc.dtype], memory_format=torch.channels_last if last else torch.contiguous_format)


def bound(primitive: adapter.Primitive, known: dict[str, torch.Tensor | Tensor]) -> dict[str, Tensor]:
    tensors = {name: adapter.empty(desc, "cuda") for name, desc in primitive.descs.items()}
    for name in primitive.inputs:
        adapter.reorder(known[name], out=tensors[name])
    primitive(**tensors)
    return tensors


def differs(ours: Tensor, theirs: torch.Tensor) -> bool:
    actual = adapter.reorder(ours, MemoryDesc(ours.shape, "f32")).to("torch").reshape(theirs.shape)
    return not (actual - theirs).norm() <= (2e-3 if theirs.dtype == torch.float32 else 1e-2) * theirs.float().norm()


def gradient_in_torch(case: Case, given: dict[str, torch.Tensor], name: str, diff_dst: torch.Tensor) -> Call:
    source = given[name.removeprefix("diff_")].requires_grad_()
    result = case.in_torch(*given.values())
    return lambda: torch.autograd.grad(result, source, diff_dst, retain_graph=True)[0]


def measure(case: Case, against_copy: bool, with_cupy: bool) -> tuple[float, dict[str, float], bool]:
    """Our time, each rival's, and whether our result is wrong."""
    is_forward = case.direction == "forward_inference"
    forward = adapter.primitive(case.problem, case.direction if is_forward else "forward_training", "cuda")
    like = forward.descs[forward.inputs[0]]
    given = {name: random_values(name, forward.descs[name], like) for name in forward.inputs}
    primitive, tensors = forward, bound(forward, dict(given))
    rivals: dict[str, Call] = {}
    if case.in_torch:
        expected = rivals["PyTorch"] = lambda: case.in_torch(*given.values())
    if not is_forward:
        primitive = adapter.primitive(case.problem, case.direction, "cuda")
        gradient = random_values("diff_dst", forward.descs["dst"], like)
        tensors = bound(primitive, tensors | given | {"diff_dst": gradient})
        if case.in_torch:
            rivals["PyTorch"] = gradient_in_torch(case, given, primitive.outputs[0], gradient)
            # With its channels last, PyTorch 2.11 gets the gradient of a padded average wrong.
            planar = {name: each.detach().contiguous() for name, each in given.items()}
            expected = gradient_in_torch(case, planar, primitive.outputs[0], gradient.contiguous())
    elif case.in_cupy and with_cupy:
        there = adapter.as_tensor(given["src"]).to("cupy")
        rivals["CuPy"] = lambda: case.in_cupy(there)
    if against_copy:  # one that reads and writes as many bytes in all
        pair = torch.empty((2, sum(each.desc.nbytes for each in tensors.values()) // 32 * 4), device="cuda").normal_()
        rivals = {"copy": lambda: pair[0].copy_(pair[1])} | rivals
    is_wrong = case.in_torch is not None and differs(tensors[primitive.outputs[0]], expected())
    return seconds(lambda: primitive(**tensors)), {name: seconds(call) for name, call in rivals.items()}, is_wrong


def run(suite: str, pattern: str, with_cupy: bool) -> int:
    """Prints a row for each case and a summary, and returns the number of wrong results."""
    ratios, wrong = defaultdict(list), 0
    for case in SUITES[suite]():
        name = f"{case.name} {case.direction.removeprefix('forward_inference')}"
        if pattern in name:
            ours, rivals, is_wrong = measure(case, suite in AGAINST_COPY, with_cupy)
            row = "".join(f"  {theirs / ours:5.2f}x {rival}" for rival, theirs in rivals.items())
            print(f"{name:58}{ours * 1e6:8.1f} us{row}{'  WRONG' * is_wrong}", flush=True)
            wrong += is_wrong
            for rival, theirs in rivals.items():
                ratios[rival].append(theirs / ours)
    means = [
        f"{statistics.geometric_mean(each):.2f}x {rival}, worst {min(each):.2f}x" for rival, each in ratios.items()
    ]
    print(f"{suite}: {'; '.join(means)}; {wrong} wrong\n")
    return wrong


def host_seconds(call: Call, repeats: int = 2000) -> float:
    call()
    seconds = timeit.timeit(call, number=repeats) / repeats
    torch.cuda.synchronize()
    return seconds


def run_calls() -> None:
    """The host's time for a call whose kernel takes next to none."""
    x = torch.randn(1, 8, 16, 16, device="cuda")
    pool = adapter.primitive(adapter.Pooling(MemoryDesc(x.shape, "f32"), "max", 2), engine="cuda")
    tensors = bound(pool, {"src": x})
    for name, call in [
        ("PyTorch's max_pool2d", lambda: torch.max_pool2d(x, 2)),
        ("ops.max_pool", lambda: adapter.ops.max_pool(x, 2)),
        ("a primitive, called again", lambda: pool(**tensors)),
    ]:
        print(f"{name:58}{host_seconds(call) * 1e6:8.1f} us on the host")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["all", "calls", *SUITES], nargs="?", default="all")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose names hold this text")
    parser.add_argument("--no-cupy", action="store_true", help="leave out CuPy's own functions, which compile slowly")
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
    if options.suite in ("all", "calls"):
        run_calls()
    suites = [suite for suite in SUITES if options.suite in ("all", suite)]
    sys.exit(sum(run(suite, options.only, not options.no_cupy) for suite in suites) > 0)


if __name__ == "__main__":
    main()
