"""The problems that the GPU is timed on. All but the convolutions' tensors are several times its last cache."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import adapter
from adapter import LRN, MemoryDesc, Pooling, Quant, Reorder

TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "s32": torch.int32}
TYPES |= {"s8": torch.int8, "u8": torch.uint8}
LARGE, IMAGES, SMALL_PLANES, ODD = (128, 64, 112, 112), (512, 3, 224, 224), (512, 1024, 14, 14), (256, 96, 55, 55)
PLAIN = ("f32:nchw", "f32:nhwc", "f16:nchw", "f16:nhwc")


class Case(NamedTuple):
    name: str
    problem: adapter.Problem
    in_torch: Callable[..., torch.Tensor] | None  # the forward pass, from the inputs in their order
    direction: str = "forward_inference"
    in_cupy: Callable[[Any], object] | None = None


def desc(shape: tuple[int, ...], spec: str) -> MemoryDesc:
    return MemoryDesc(shape, *spec.split(":"))


def _label(src: MemoryDesc) -> str:
    return f"{'x'.join(map(str, src.shape))} {src.dtype}:{src.format}"


def _reorder(shape: tuple[int, ...], source: str, target: str) -> Case:
    src, dst = desc(shape, source), desc(shape, target)
    name, problem = f"{_label(src)} > {target}", Reorder(src, dst)
    if not (src.format.is_plain and dst.format.is_plain):
        return Case(name, problem, None)
    layout = torch.channels_last if dst.format in ("nhwc", "ohwi") else torch.contiguous_format
    out = torch.empty(shape, dtype=TYPES[dst.dtype], device="cuda", memory_format=layout)
    there = adapter.as_tensor(out).to("cupy")
    return Case(
        name, problem, out.copy_, in_cupy=None if "bf16" in source + target else partial(there.__setitem__, ...)
    )


def reorder() -> Iterator[Case]:
    for shape in (LARGE, IMAGES, SMALL_PLANES, ODD):
        for source, target in [("f32", "f32"), ("f32", "f16"), ("f16", "f16"), ("u8", "u8")]:
            yield _reorder(shape, f"{source}:nchw", f"{target}:nhwc")
            yield _reorder(shape, f"{source}:nhwc", f"{target}:nchw")
    yield _reorder(IMAGES, "u8:nhwc", "f32:nchw")
    yield _reorder((1024, 2048, 7, 7), "f32:nchw", "f32:nhwc")
    yield _reorder((2048, 2048, 3, 3), "f32:oihw", "f32:ohwi")
    for target in ("f32:nchw", "bf16:nchw", "f32:nChw8c", "bf16:nChw16c"):
        yield _reorder(LARGE, "f32:nchw", target)
    yield _reorder(LARGE, "f32:nChw16c", "f32:nchw")
    yield _reorder(LARGE, "f32:nhwc", "f32:nChw8c")
    yield _reorder(LARGE, "f16:nhwc", "f32:nhwc")
    for source, target in [("f32:nchw", "s8:nchw"), ("f32:nchw", "u8:nhwc"), ("s8:nhwc", "f32:nhwc")]:
        src = desc(LARGE, source)
        yield Case(f"{_label(src)} > {target} scaled", Reorder(src, desc(LARGE, target), True), None)


def _max_in_cupy(x: Any) -> object:
    from cupyx.scipy.ndimage import maximum_filter

    return maximum_filter(x, (1, 1, 3, 3))[..., ::2, ::2].copy()


def pooling() -> Iterator[Case]:
    windows = [(LARGE, "max", 3, 2, 1), (LARGE, "max", 2, 2, 0), (LARGE, "avg", 2, 2, 0), (ODD, "max", 3, 2, 0)]
    windows += [((256, 288, 35, 35), "avg", 3, 1, 1), ((512, 512, 20, 20), "max", 5, 1, 2)]
    for spec in PLAIN:
        for direction in ("forward_inference", "backward"):
            for shape, kind, *window in windows:
                src, pool = desc(shape, spec), getattr(F, f"{kind}_pool2d")
                yield Case(
                    "{} {} k{}s{}p{}".format(_label(src), kind, *window),
                    Pooling(src, kind.replace("avg", "avg_include_padding"), *window),
                    lambda x, pool=pool, window=window: pool(x, *window),
                    direction,
                    _max_in_cupy if (kind, *window) == ("max", 3, 2, 1) else None,
                )
            for shape in (SMALL_PLANES, (1024, 2048, 7, 7), LARGE):
                src, mean = desc(shape, spec), partial(F.adaptive_avg_pool2d, output_size=1)
                problem = Pooling(src, "avg_exclude_padding")
                yield Case(f"{_label(src)} global avg", problem, mean, direction, lambda x: x.mean((2, 3)))


def _lrn_in_cupy(x: Any) -> object:
    from cupyx.scipy.ndimage import uniform_filter1d

    return x * (1 + 0.1 * uniform_filter1d(x * x, 5, 1, mode="constant")) ** -0.75


def lrn() -> Iterator[Case]:
    for spec in PLAIN:
        for direction in ("forward_inference", "backward"):
            for shape, size, beta in [(ODD, 5, 0.75), ((512, 256, 28, 28), 5, 0.75), (LARGE, 9, 0.6)]:
                src, in_torch = desc(shape, spec), partial(F.local_response_norm, size=size, alpha=0.1, beta=beta)
                in_cupy = _lrn_in_cupy if size == 5 and src.dtype == "f32" else None
                yield Case(f"{_label(src)} size {size}", LRN(src, size, 0.1, beta), in_torch, direction, in_cupy)


def unusual() -> Iterator[Case]:
    """Large windows, for which the kernels differ."""
    for spec in PLAIN[:3]:
        for direction in ("forward_inference", "backward"):
            for shape, kind, size in [((256, 512, 20, 20), "max", 9), ((64, 96, 111, 111), "avg", 13)]:
                src, window = desc(shape, spec), (size, 1, size // 2)
                problem = Pooling(src, kind.replace("avg", "avg_include_padding"), *window)
                pool = partial(getattr(F, f"{kind}_pool2d"), kernel_size=size, stride=1, padding=size // 2)
                yield Case(f"{_label(src)} {kind} k{size}s1", problem, pool, direction)
            src = desc(ODD, spec)
            for kind, algorithm in [("max", "max"), ("avg", "avg_exclude_padding")]:
                pool = partial(getattr(F, f"adaptive_{kind}_pool2d"), output_size=6)
                yield Case(f"{_label(src)} adaptive {kind}", Pooling(src, algorithm, output_size=6), pool, direction)
            in_torch = partial(F.local_response_norm, size=15, alpha=0.1)
            yield Case(f"{_label(src)} lrn size 15", LRN(src, 15, 0.1), in_torch, direction)
            yield Case(f"{_label(src)} lrn within 5", LRN(src, 5, 0.1, within_channel=True), None, direction)


def pointwise() -> Iterator[Case]:
    def normalised(x: torch.Tensor, *statistics: torch.Tensor) -> torch.Tensor:
        return F.batch_norm(x, *(statistics or (None, None)), training=not statistics)

    for spec in PLAIN:
        src = desc(LARGE, spec)
        for name, problem, in_torch, has_gradient in [
            ("relu", adapter.Eltwise(src, "relu"), F.relu, True),
            ("gelu", adapter.Eltwise(src, "gelu"), F.gelu, False),
            ("sum", adapter.Sum([src, src]), torch.add, False),
            ("batch_norm", adapter.BatchNorm(src, use_global_stats=True), normalised, False),
            ("batch_norm training", adapter.BatchNorm(src), normalised, True),
            ("softmax", adapter.Softmax(src), partial(F.softmax, dim=1), True),
            ("concat", adapter.Concat([src, src]), lambda *both: torch.cat(both, 1), False),
        ]:
            if src.format == "nchw" or name not in ("relu", "gelu", "sum"):
                for direction in ("forward_inference", "backward")[: 1 + has_gradient]:
                    yield Case(f"{_label(src)} {name}", problem, in_torch, direction)
        for shape in [(65536, 1000), (2048, 32000)] * (src.format == "nchw"):
            rows = MemoryDesc(shape, src.dtype)
            yield Case(f"{_label(rows)} softmax", adapter.Softmax(rows), partial(F.softmax, dim=1))


# Inputs, outputs, size, kernel, stride, groups.
LAYERS = [
    (3, 64, 224, 7, 2, 1),
    (64, 64, 56, 3, 1, 1),
    (64, 256, 56, 1, 1, 1),
    (128, 128, 56, 3, 2, 1),
    (512, 128, 28, 1, 1, 1),
    (256, 256, 14, 3, 1, 1),
    (512, 512, 7, 3, 1, 1),
    (256, 256, 28, 3, 1, 32),
    (144, 144, 56, 3, 1, 144),
    (192, 192, 28, 5, 2, 192),
    (128, 128, 56, 3, 1, 32),
    (64, 3, 64, 3, 1, 1),
]


def _convolutions(specs: tuple[str, ...], directions: tuple[str, ...]) -> Iterator[Case]:
    for spec in specs:
        for inputs, outputs, size, kernel, stride, groups in LAYERS:
            src = desc((64, inputs, size, size), spec)
            options: dict[str, Any] = {"stride": stride, "padding": kernel // 2, "groups": groups}
            weights = MemoryDesc((outputs, inputs // groups, kernel, kernel), src.dtype.replace("u8", "s8"), "any")
            in_torch = partial(F.conv2d, **options) if src.dtype.is_float else None
            if not in_torch:
                options |= {"dtype": "u8", "quant": {"src": Quant(0.02), "weights": Quant(0.001), "dst": Quant(0.1)}}
            problem = adapter.Convolution(src, weights, **options)
            for direction in directions:
                yield Case(f"{_label(src)} > {outputs} k{kernel}s{stride}g{groups}", problem, in_torch, direction)


def linear() -> Iterator[Case]:
    for dtype in ("f32", "f16"):
        for rows, inputs, outputs in [(1, 25088, 4096), (64, 2048, 1000), (512, 3072, 768), (8192, 768, 3072)]:
            src, weights = MemoryDesc((rows, inputs), dtype), MemoryDesc((outputs, inputs), dtype)
            yield Case(f"{_label(src)} > {outputs}", adapter.InnerProduct(src, weights), F.linear)


@lru_cache(maxsize=1)
def _lstm_in_torch(*weights: torch.Tensor) -> torch.nn.LSTM:
    """A module keeps its weights as cuDNN wants them."""
    width = weights[0].shape[-1]
    layer = torch.nn.LSTM(width, width, bias=False, device="cuda").requires_grad_(False).eval()
    for parameter, values in zip(layer.parameters(), weights, strict=True):
        parameter.copy_(values.reshape(width, -1).T)
    return layer


def recurrent() -> Iterator[Case]:
    for batch, width in [(1, 256), (32, 256), (16, 512), (64, 512), (16, 1024), (256, 1024)]:
        src, weights = MemoryDesc((50, batch, width), "f32"), MemoryDesc((1, 1, width, 4, width), "f32")
        yield Case(f"{_label(src)} lstm", adapter.RNN(src, weights, weights), lambda x, *w: _lstm_in_torch(*w)(x)[0])


SUITES: dict[str, Callable[[], Iterator[Case]]] = {
    "reorder": reorder,
    "pooling": pooling,
    "lrn": lrn,
    "unusual": unusual,
    "pointwise": pointwise,
    "convolution": partial(_convolutions, ("f32:nchw", "f32:nhwc"), ("forward_inference",)),
    "gradients": partial(_convolutions, ("f32:nhwc",), ("backward_data", "backward_weights")),
    "narrow": partial(_convolutions, ("f16:nhwc", "u8:nhwc"), ("forward_inference",)),
    "linear": linear,
    "recurrent": recurrent,
}
