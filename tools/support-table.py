"""Print docs/support.md: which implementation the registry chooses for a usual problem of each primitive and type."""

from collections.abc import Callable

import adapter
from adapter import AdapterError, DataType, Direction, MemoryDesc, Problem, Quant
from adapter.core import registry

TYPES = [each for each in DataType if each is not DataType.undef]


def image(dtype: str) -> MemoryDesc:
    return MemoryDesc((2, 32, 8, 8), dtype, "nhwc")


def weights(dtype: str, *shape: int) -> MemoryDesc:
    return MemoryDesc(shape, "s8" if dtype == "u8" else dtype)


def recurrent(dtype: str) -> Problem:
    gates, quant = weights(dtype, 1, 1, 8, 4, 8), {"src": Quant(64, 128), "weights": Quant(100)}
    return adapter.RNN(MemoryDesc((3, 2, 8), dtype, "tnc"), gates, gates, quant=quant if dtype == "u8" else None)


SAMPLES: list[Callable[[str], Problem]] = [
    lambda t: adapter.Reorder(image(t), MemoryDesc(image(t).shape, "f32")),
    lambda t: adapter.Pooling(image(t), "max", 2),
    lambda t: adapter.LRN(image(t), 5),
    lambda t: adapter.Convolution(image(t), weights(t, 32, 32, 1, 1)),
    lambda t: adapter.Deconvolution(image(t), weights(t, 32, 32, 2, 2), stride=2),
    lambda t: adapter.InnerProduct(image(t), weights(t, 32, 32, 8, 8)),
    lambda t: adapter.Eltwise(image(t), "relu"),
    lambda t: adapter.ScaleShift(image(t)),
    lambda t: adapter.PRelu(image(t)),
    lambda t: adapter.Softmax(image(t)),
    lambda t: adapter.BatchNorm(image(t)),
    lambda t: adapter.Concat([image(t)] * 2),
    lambda t: adapter.Sum([image(t)] * 2),
    lambda t: adapter.Broadcast([image(t)] * 2, "add"),
    lambda t: adapter.Shuffle(image(t), 2),
    lambda t: adapter.ROIPooling(image(t), MemoryDesc((3, 5), "f32"), 2),
    recurrent,
    lambda t: adapter.Binarization(image(t)),
    lambda t: adapter.BinaryConvolution(image(t), weights(t, 32, 32, 3, 3)),
]


def chosen(problem: Problem, direction: Direction, kind: str) -> str:
    """Planning needs no GPU, so this asks the implementations themselves."""
    for implementation in registry.implementations(type(problem), direction, kind):
        try:
            implementation.plan(problem, direction)
        except adapter.Unimplemented:
            continue
        return implementation.name
    return ""


def cell(problem: Problem | None, kind: str) -> str:
    names = [chosen(problem, direction, kind) for direction in problem.directions] if problem else [""]
    return "" if not all(names) else "ref" if "ref" in names else "F" if len(names) <= 2 else "FB"


def valid(sample: Callable[[str], Problem], dtype: str) -> Problem | None:
    try:
        return sample(dtype)
    except AdapterError:
        return None


def main() -> None:
    print("# Support\n\n`tools/support-table.py` writes this page from the registry. By the type of the source, F is a")
    print("forward kernel, B is backward ones, and ref is the slow NumPy reference.")
    for kind in ("cpu", "cuda"):
        print(f"\n## {kind}\n\n| Problem | {' | '.join(TYPES)} |\n|{' --- |' * (1 + len(TYPES))}")
        for sample in SAMPLES:
            problems = [valid(sample, dtype) for dtype in TYPES]
            name = type(next(filter(None, problems))).__name__
            print(f"| `{name}` | {' | '.join(cell(problem, kind) for problem in problems)} |")


if __name__ == "__main__":
    main()
