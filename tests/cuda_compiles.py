"""NVRTC needs no driver, and compiles the main forms of every kernel as CuPy would. `make test-cuda` runs this file."""

import ctypes
import re
from functools import cache
from importlib.metadata import files
from unittest import mock

import gpu
import pytest
from emulator.build import kernel_names
from harness import desc
from test_convolution import convolution

import adapter
from adapter import (
    LRN,
    RNN,
    BatchNorm,
    BinaryConvolution,
    Eltwise,
    InnerProduct,
    Pooling,
    Quant,
    Reorder,
    ROIPooling,
    Softmax,
)
from adapter.engines.cuda import launch
from adapter.engines.cuda.sources import FILES, Variant, options, source, text
from adapter.engines.cuda.threads import DECLARED_BYTES

MOST_SPILLED = 128  # bytes for each thread; more means that a tile has fallen out of registers
IMAGES = (64, 64, 56, 56)


@cache
def nvrtc():
    (path,) = (each for each in files("nvidia-cuda-nvrtc-cu12") if each.name == "libnvrtc.so.12")
    return ctypes.CDLL(str(path.locate()))


def compile_for(variant, architecture):
    """Whether it compiled, and the log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert (
        nvrtc().nvrtcCreateProgram(ctypes.byref(program), source(variant).encode(), b"kernels.cu", 0, None, None) == 0
    )
    flags = [each.encode() for each in (*options(variant), "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v")]
    status = nvrtc().nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    nvrtc().nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc().nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
    return status == 0, log.value.decode()


def problems():
    for source_spec, target in [("f32:nchw", "bf16:nhwc"), ("u8:nhwc", "f16:nChw8c"), ("f32:nhwc", "bin:nhwc")]:
        yield Reorder(desc(IMAGES, source_spec), desc(IMAGES, target))
    yield Reorder(desc((64, 96, 55, 55), "u8:nchw"), desc((64, 96, 55, 55), "u8:nhwc"))
    yield Reorder(desc((64, 3, 224, 224), "f32:nchw"), desc((64, 3, 224, 224), "u8:nhwc"), True)
    for spec, window in [("f32:nchw", (3, 2, 1)), ("f16:nhwc", (3, 1, 1)), ("bf16:nhwc", (9,)), ("f32:nhwc", ())]:
        yield Pooling(desc(IMAGES, spec), "max", *window)
    yield Pooling(desc(IMAGES, "s32:nhwc"), "avg_exclude_padding", 2)
    yield Pooling(desc(IMAGES, "f32:nchw"), "max", 9, 1, 4)
    yield Pooling(desc(IMAGES, "f32:nhwc"), "max", 9, return_indices=True)
    yield LRN(desc(IMAGES, "f32:nchw"), 5)
    yield LRN(desc(IMAGES, "bf16:nhwc"), 5)
    yield LRN(desc(IMAGES, "f16:nhwc"), 3, within_channel=True)
    yield BatchNorm(desc(IMAGES, "bf16:nhwc"), use_scale_shift=True)
    yield Eltwise(desc(IMAGES), "gelu")
    yield Softmax(desc(IMAGES, "f16:nchw"))
    yield Softmax(desc((64, 50000)))
    yield convolution(IMAGES, 128, 3, "f32:nchw", padding=1)
    yield convolution(IMAGES, 128, 3, "f16:nhwc", padding=1)
    yield convolution(IMAGES, 64, 3, "bf16:nhwc", groups=64)
    yield convolution(IMAGES, 64, 9, "u8:nhwc", groups=64, bias=None)
    yield convolution(IMAGES, 3, 3, "f16:nhwc", padding=1)
    yield InnerProduct(
        desc((256, 512), "u8"), desc((256, 512), "u8"), quant={"src": Quant(1, 3), "weights": Quant(1, 5)}
    )
    yield convolution(IMAGES, 128, 3, "u8:nhwc", weights="s8:any", bias=None)
    yield InnerProduct(desc((2, 70000), "u8"), desc((3, 70000), "s8"), dtype="f32")
    yield BinaryConvolution(desc(IMAGES, "bin:any"), desc((64, 64, 3, 3), "bin:any"), padding=1)
    yield RNN(desc((2, 64, 3)), desc((1, 1, 3, 4, 512)), desc((1, 1, 512, 4, 512)))
    yield ROIPooling(desc(IMAGES), desc((9, 5)), 7)


@cache
def variants(major):
    """Those that the problems launch on a large GPU of this generation."""
    with gpu.pretending(132, major), mock.patch.object(launch, "Variant", wraps=Variant) as made:
        for problem in problems():
            for direction in problem.directions:
                adapter.primitive(problem, direction, "cuda")
    return list(dict.fromkeys(Variant(*call.args) for call in made.call_args_list))


# The last is the slow form of each kernel: for huge tensors that are off their alignment, on a GPU before sm_80.
@pytest.mark.parametrize(("architecture", "is_usual"), [("sm_80", True), ("sm_90", True), ("sm_75", False)])
@pytest.mark.parametrize("file", FILES)
def test_every_kernel_compiles(file, architecture, is_usual):
    if file == "pipeline" and architecture == "sm_80":
        pytest.skip("it is for sm_90 alone")
    architecture = "sm_90" if file == "pipeline" else architecture
    chosen = [variant for variant in variants(int(architecture[3])) if variant.file == file]
    assert {variant.kernel for variant in chosen} == set(kernel_names(text(file)))
    for variant in chosen if is_usual else {each.kernel: each for each in chosen[::-1]}.values():
        compiled, log = compile_for(variant._replace(is_aligned=is_usual, is_large=not is_usual), architecture)
        assert compiled and "warning" not in log, (variant, log)
        assert max(map(int, re.findall(r"(\d+) bytes smem", log)), default=0) <= DECLARED_BYTES, (variant, log)
        assert not is_usual or max(map(int, re.findall(r"(\d+) bytes stack frame", log))) <= MOST_SPILLED, (
            variant,
            log,
        )


@pytest.mark.parametrize("is_usual", [True, False])
def test_a_pipeline_starts_with_the_registers_that_its_halves_then_trade(is_usual):
    """With fewer, the half that asks for more would wait for ever."""
    with gpu.pretending(1, 9), mock.patch.object(launch, "Variant", wraps=Variant) as made:
        adapter.primitive(InnerProduct(desc((1024, 4096), "f16"), desc((1024, 4096), "f16")), engine="cuda")
    variant = Variant(*made.call_args.args)._replace(is_aligned=is_usual)
    assert variant.file == "pipeline"
    assert "Used 128 registers" in compile_for(variant, "sm_90")[1]


def test_tensor_cores_are_refused_before_sm_80():
    tiles = [variant for variant in variants(8) if variant.file == "convolution" and variant.sum == "int"]
    compiled, log = compile_for(tiles[0], "sm_75")
    assert not compiled
    assert "requires .target sm_80" in log
