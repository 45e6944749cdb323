"""oneDNN 3 through its C API, as a rival and an oracle. `make benchmark` installs it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cffi

import adapter
from adapter import FormatTag, MemoryDesc

ffi = cffi.FFI()
ffi.cdef("""
typedef void *H; typedef const int64_t *Dims; typedef struct { int arg; H memory; } Arg;
int dnnl_engine_create(H *, int, size_t);
int dnnl_stream_create(H *, H, unsigned);
int dnnl_memory_desc_create_with_tag(H *, int, Dims, int, int);
int dnnl_memory_desc_create_with_string_tag(H *, int, Dims, int, const char *);
size_t dnnl_memory_desc_get_size(H);
int dnnl_memory_create(H *, H, H, uintptr_t);
int dnnl_primitive_create(H *, H);
int dnnl_primitive_execute(H, H, int, const Arg *);
int dnnl_primitive_desc_query(H, int, int, void *);
H dnnl_primitive_desc_query_md(H, int, int);
int dnnl_reorder_primitive_desc_create(H *, H, H, H, H, H);
int dnnl_pooling_forward_primitive_desc_create(H *, H, int, int, H, H, Dims, Dims, Dims, Dims, Dims, H);
int dnnl_pooling_backward_primitive_desc_create(H *, H, int, H, H, Dims, Dims, Dims, Dims, Dims, H, H);
int dnnl_lrn_forward_primitive_desc_create(H *, H, int, int, H, H, int64_t, float, float, float, H);
int dnnl_lrn_backward_primitive_desc_create(H *, H, int, H, H, H, int64_t, float, float, float, H, H);
int dnnl_convolution_forward_primitive_desc_create(H *, H, int, int, H, H, H, H, Dims, Dims, Dims, Dims, H);
""")
_library: Any = ffi.dlopen("libdnnl.so.3")

# The values of oneDNN's enumerators.
_TYPES = {"f16": 1, "bf16": 2, "f32": 3, "s32": 4, "s8": 5, "u8": 6}
_ARGUMENTS = {"src": 1, "dst": 17, "weights": 33, "bias": 41, "workspace": 64, "diff_src": 129, "diff_dst": 145}
_POOLING = {"max": 0x1FF, "avg_include_padding": 0x2FF, "avg_exclude_padding": 0x3FF}
_TRAINING, _INFERENCE, _ACROSS_CHANNELS, _AUTO, _ANY, _QUERY_IMPL, _QUERY_ARGUMENT = 64, 96, 0xAFF, 3, 1, 8, 255


def _create(name: str, *arguments: Any) -> Any:
    handle = ffi.new("H *")
    if status := getattr(_library, f"dnnl_{name}")(handle, *arguments):
        raise RuntimeError(f"dnnl_{name} gave status {status}")
    return handle[0]


_ENGINE = _create("engine_create", 1, 0)
_STREAM = _create("stream_create", _ENGINE, 1)


def _desc(desc: MemoryDesc) -> Any:
    head, tag = (desc.ndim, list(desc.shape), _TYPES[desc.dtype]), FormatTag(desc.format)
    if tag == "any":
        return _create("memory_desc_create_with_tag", *head, _ANY)
    abstract = "abcdef"[: desc.ndim]
    letters = str.maketrans(tag._letters + tag._letters.upper(), abstract + abstract.upper())
    return _create("memory_desc_create_with_string_tag", *head, tag.translate(letters).encode())


class Op:
    """A primitive bound to `buffers`: those given, and zeroed ones for its other arguments."""

    def __init__(self, described: Any, names: Sequence[str], given: dict[str, adapter.Tensor]) -> None:
        self.described, self.buffers, name, bound = described, dict(given), ffi.new("char **"), []
        _library.dnnl_primitive_desc_query(described, _QUERY_IMPL, 0, name)
        self.is_fallback = ffi.string(name[0]).startswith((b"ref", b"simple:any"))
        for each in names:
            desc = _library.dnnl_primitive_desc_query_md(described, _QUERY_ARGUMENT, _ARGUMENTS[each])
            if not desc or not (nbytes := _library.dnnl_memory_desc_get_size(desc)):
                continue
            if each not in given:
                self.buffers[each] = adapter.empty(MemoryDesc((nbytes,), "u8"))
                self.buffers[each].data[:] = 0
            bound.append((_ARGUMENTS[each], _create("memory_create", desc, _ENGINE, self.buffers[each].pointer)))
        self._call = (_create("primitive_create", described), _STREAM, len(bound), ffi.new("Arg[]", bound))

    def __call__(self) -> None:
        if status := _library.dnnl_primitive_execute(*self._call):
            raise RuntimeError(f"oneDNN gave status {status}")


def reorder(src: adapter.Tensor, dst: MemoryDesc) -> Op:
    described = _create("reorder_primitive_desc_create", _desc(src.desc), _ENGINE, _desc(dst), _ENGINE, ffi.NULL)
    return Op(described, ["src", "dst"], {"src": src})


def _window(problem: Any) -> list[list[int]]:
    """The gaps between taps, and the padding before and after."""
    return [[each - 1 for each in problem.dilation], *map(list, zip(*problem.padding, strict=True))]


def pooling_or_lrn(problem: Any, tensors: dict[str, adapter.Tensor]) -> Op:
    """The forward pass over `src`; or if there is a `diff_dst`, the backward one, after a forward one."""
    src, dst = (_desc(each) for each in (problem.src, problem.arguments(adapter.Direction.forward_inference)[1]["dst"]))
    if isinstance(problem, adapter.Pooling):
        family, sides = "pooling", (_POOLING[problem.algorithm], src, dst)
        options = (list(problem.stride), list(problem.kernel), *_window(problem))
    else:
        family, sides, options = (
            "lrn",
            (_ACROSS_CHANNELS, src, dst),
            (problem.size, problem.alpha, problem.beta, problem.k),
        )
    mode = _TRAINING if "diff_dst" in tensors else _INFERENCE
    described = _create(f"{family}_forward_primitive_desc_create", _ENGINE, mode, *sides, *options, ffi.NULL)
    forward = Op(described, ["src", "dst", "workspace"], tensors)
    if mode == _INFERENCE:
        return forward
    forward()
    sides = (*sides, src) if family == "lrn" else sides
    described = _create(f"{family}_backward_primitive_desc_create", _ENGINE, *sides, *options, described, ffi.NULL)
    return Op(described, [*["src"] * (family == "lrn"), "diff_src", "diff_dst", "workspace"], forward.buffers)


def convolution(problem: Any, tag: str) -> Op:
    """Inference on activations in this format, with the weights in oneDNN's own."""
    (outputs, *rest), groups = problem.weights.shape, problem.groups
    weights = MemoryDesc((groups, outputs // groups, *rest) if groups > 1 else (outputs, *rest), "f32", "any")
    src, dst = (each.replace(format=tag) for each in (problem.src, problem._dst))
    descs = map(_desc, (src, weights, problem.bias, dst))
    window = (list(problem.stride), *_window(problem))
    described = _create(
        "convolution_forward_primitive_desc_create", _ENGINE, _INFERENCE, _AUTO, *descs, *window, ffi.NULL
    )
    return Op(described, ["src", "weights", "bias", "dst"], {})
