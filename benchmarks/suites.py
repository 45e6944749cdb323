"""The other primitives, and the cost of a call."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peers import plain_copies
from timing import Call, Case, bound, streaming_copy

import adapter
from adapter import MemoryDesc, Quant

# Input shape, output channels, kernel, stride, groups.
CONVOLUTIONS = [
    ((8, 3, 224, 224), 64, 7, 2, 1),
    ((8, 64, 56, 56), 64, 3, 1, 1),
    ((8, 64, 56, 56), 256, 1, 1, 1),
    ((8, 128, 56, 56), 128, 3, 2, 1),
    ((8, 256, 56, 56), 512, 1, 2, 1),
    ((1, 128, 28, 28), 128, 3, 1, 1),
    ((8, 1024, 14, 14), 256, 1, 1, 1),
    ((8, 256, 14, 14), 256, 3, 1, 1),
    ((8, 512, 7, 7), 512, 3, 1, 1),
    ((8, 48, 35, 35), 64, 5, 1, 1),
    ((8, 256, 28, 28), 256, 3, 1, 32),
    ((8, 144, 56, 56), 144, 3, 1, 144),
    ((8, 192, 28, 28), 192, 3, 2, 192),
]
THIN_CONVOLUTIONS = [
    ((1, 16, 112, 112), 96, 1, 1, 1),
    ((8, 144, 56, 56), 24, 1, 1, 1),
    ((1, 32, 112, 112), 32, 3, 1, 32),
    ((8, 240, 14, 14), 240, 5, 1, 240),
    ((8, 960, 7, 7), 960, 3, 1, 960),
]


def _convolution(
    shape: tuple[int, ...],
    outputs: int,
    kernel: int,
    stride: int,
    groups: int,
    types: tuple[str, str] = ("f32", "f32"),
    **options: Any,
) -> tuple[str, adapter.Convolution]:
    src, weights = (
        MemoryDesc(shape, types[0], "any"),
        MemoryDesc((outputs, shape[1] // groups, kernel, kernel), types[1], "any"),
    )
    problem = adapter.Convolution(
        src, weights, MemoryDesc((outputs,), "f32"), stride=stride, padding=kernel // 2, groups=groups, **options
    )
    return f"{'x'.join(map(str, shape))} > {outputs} k{kernel}s{stride}g{groups}", problem


def _passes(directions: tuple[str, ...], dtype: str) -> Iterator[Case]:
    """Of each convolution, against PyTorch in the faster of its two layouts."""
    masks = {"backward_data": [True, False, False], "backward_weights": [False, True, True]}
    for case in CONVOLUTIONS:
        name, problem = _convolution(*case, (dtype, dtype))
        (shape, outputs, kernel, stride, groups), kind = case, {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
        x, w, bias = (torch.randn(each, dtype=kind) for each in (shape, problem.weights.shape, outputs))
        window = ([stride] * 2, [kernel // 2] * 2, [1, 1], False, [0, 0], groups)
        tensors = (torch.randn_like(torch.convolution(x, w, bias, *window)), x, w)
        for direction in directions:
            rivals: dict[str, Call] = {}
            for layout in (torch.contiguous_format, torch.channels_last):
                laid_out = [each.contiguous(memory_format=layout) for each in tensors]
                rivals[str(layout)] = (
                    partial(torch.ops.aten.convolution_backward, *laid_out, [outputs], *window, masks[direction])
                    if direction in masks
                    else partial(torch.convolution, *laid_out[1:], bias, *window)
                )
            yield f"{name} {direction}", bound(problem, direction), {"PyTorch": rivals}


def gradients() -> Iterator[Case]:
    return _passes(("backward_data", "backward_weights"), "f32")


def bf16() -> Iterator[Case]:
    """Without AVX-512, PyTorch has only a slow fallback."""
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        yield from _passes(("forward_inference", "backward_data", "backward_weights"), "bf16")


def functions() -> Iterator[Case]:
    """Plain nchw and plain weights, as a framework holds them. Both sides allocate their results."""
    for shape, outputs, kernel, stride, groups in CONVOLUTIONS + THIN_CONVOLUTIONS:
        name, problem = _convolution(shape, outputs, kernel, stride, groups)
        tensors = [torch.randn(each) for each in (shape, problem.weights.shape, outputs)]
        options = {"stride": stride, "padding": kernel // 2, "groups": groups}
        ours, theirs = (partial(each, *tensors, **options) for each in (adapter.ops.conv, F.conv2d))
        yield name, ours, {"PyTorch": {"": theirs}}
    for rows, inputs, outputs in ((1, 2048, 1000), (1, 4096, 4096), (16, 2048, 1000), (128, 768, 3072)):
        tensors = [torch.randn(each) for each in ((rows, inputs), (outputs, inputs), outputs)]
        ours, theirs = (partial(each, *tensors) for each in (adapter.ops.linear, F.linear))
        yield f"linear {rows}x{inputs} > {outputs}", ours, {"PyTorch": {"": theirs}}


def int8() -> Iterator[Case]:
    """u8 in and out, against our own f32 with `auto`."""
    quant = {"src": Quant(0.02, 3), "weights": Quant(0.001), "dst": Quant(0.1, 128)}
    for case in CONVOLUTIONS:
        name, problem = _convolution(*case, ("u8", "s8"), quant=quant, dtype="u8")
        yield name, bound(problem), {"f32": {"auto": bound(_convolution(*case)[1])}}


def binary() -> Iterator[Case]:
    """3x3 binary convolution to f32, against our own direct f32."""
    for channels, size in ((128, 28), (128, 56), (256, 14), (512, 7)):
        name, floats = _convolution((1, channels, size, size), channels, 3, 1, 1, algorithm="direct")
        bits = [each.replace(dtype="bin") for each in (floats.src, floats.weights)]
        yield name, bound(adapter.BinaryConvolution(*bits, padding=1)), {"f32 direct": {"direct": bound(floats)}}


def pointwise() -> Iterator[Case]:
    """Large tensors, against PyTorch and against a copy of the bytes that each must read and write."""
    shape = (32, 96, 56, 56)
    ones = torch.ones(shape[1])
    operations: dict[str, tuple[Callable[[MemoryDesc], adapter.Problem], Callable[..., Any], int]] = {
        "relu": (lambda src: adapter.Eltwise(src, "relu"), lambda x, y, out: torch.clamp(x, 0, out=out), 2),
        "tanh": (lambda src: adapter.Eltwise(src, "tanh"), lambda x, y, out: torch.tanh(x, out=out), 2),
        "gelu": (lambda src: adapter.Eltwise(src, "gelu"), lambda x, y, out: F.gelu(x, out=out), 2),
        "prelu": (adapter.PRelu, lambda x, y, out: F.prelu(x, ones), 2),
        "scale_shift": (
            adapter.ScaleShift,
            lambda x, y, out: torch.addcmul(ones[:, None, None], x, ones[:, None, None], out=out),
            2,
        ),
        "batch_norm": (
            lambda src: adapter.BatchNorm(src, use_global_stats=True),
            lambda x, y, out: F.batch_norm(x, ones, ones),
            2,
        ),
        "batch_norm training": (adapter.BatchNorm, lambda x, y, out: F.batch_norm(x, None, None, training=True), 3),
        "softmax": (adapter.Softmax, lambda x, y, out: F.softmax(x, 1), 2),
        "softmax last": (lambda src: adapter.Softmax(src, -1), lambda x, y, out: F.softmax(x, -1), 2),
        "sum": (lambda src: adapter.Sum([src, src]), lambda x, y, out: torch.add(x, y, out=out), 3),
        "concat": (lambda src: adapter.Concat([src, src]), lambda x, y, out: torch.cat([x, y], 1), 4),
        "shuffle": (lambda src: adapter.Shuffle(src, 3), lambda x, y, out: F.channel_shuffle(x, 3), 2),
    }
    for name, (problem, theirs, passes) in operations.items():
        for tag, layout in (("nchw", torch.contiguous_format), ("nhwc", torch.channels_last), ("nChw8c", None)):
            src = MemoryDesc(shape, "f32", tag)
            moved = passes * src.nbytes
            rivals = {"copy": plain_copies(moved), "streaming copy": {"streaming": streaming_copy(moved)}}
            if layout:
                tensors = [torch.randn(shape).contiguous(memory_format=layout) for _ in range(3)]
                rivals["PyTorch"] = {tag: lambda theirs=theirs, tensors=tensors: theirs(*tensors)}
            yield f"{name} {tag}", bound(problem(src)), rivals


def recurrent() -> Iterator[Case]:
    """Inference over 50 steps, with as many inputs as hidden units."""
    for cell, module, gates in (("lstm", torch.nn.LSTM, 4), ("lbr_gru", torch.nn.GRU, 3)):
        for hidden in (256, 512):
            for batch in (1, 32):
                weights, x = MemoryDesc((1, 1, hidden, gates, hidden), "f32", "any"), torch.randn(50, batch, hidden)
                problem = adapter.RNN(
                    MemoryDesc(x.shape, "f32", "tnc"), weights, weights, MemoryDesc((1, 1, 4, hidden), "f32"), cell=cell
                )
                layer = module(hidden, hidden).eval()
                yield (
                    f"{cell} hidden {hidden} batch {batch}",
                    bound(problem),
                    {"PyTorch": {cell: lambda layer=layer, x=x: layer(x)}},
                )


def calls() -> Iterator[Case]:
    """Tiny arrays, where the time is all Python's."""
    x = np.ones((1, 4, 8, 8), np.float32)
    theirs = torch.from_numpy(x)
    yield "ops.max_pool", lambda: adapter.ops.max_pool(x, 2), {"PyTorch": {"": lambda: F.max_pool2d(theirs, 2)}}
    rival = {"": lambda: theirs.permute(0, 2, 3, 1).contiguous()}
    yield "convert", lambda: adapter.convert(x, "NCHW", "NHWC"), {"PyTorch": rival}


def scaling() -> Iterator[Case]:
    """A batch of 320 against ten calls on separate batches of 32, which also come from memory."""
    problems: dict[str, Callable[[MemoryDesc], adapter.Problem]] = {
        "reorder": lambda src: adapter.Reorder(src, src.replace(format="nhwc")),
        "pooling": lambda src: adapter.Pooling(src, "max", 3, 2, 1),
        "lrn": lambda src: adapter.LRN(src, 5),
    }
    for name, problem in problems.items():
        whole, *parts = (bound(problem(MemoryDesc((batch, 64, 56, 56), "f32"))) for batch in (320, *[32] * 10))
        yield name, whole, {"ten tenths": {"": lambda parts=parts: [part() for part in parts]}}
