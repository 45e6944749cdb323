"""NVRTC, which needs no driver, compiles every variant as CuPy would. `make test-cuda` runs this file."""

import ctypes
import re
from functools import cache
from importlib.metadata import files

import pytest
from emulator.build import kernel_names

from adapter.engines.cuda.sources import OPTIONS, VARIANTS, source

MOST_SPILLED = 256  # bytes for each thread; more means that a tile has fallen out of registers


@cache
def nvrtc():
    (path,) = (each for each in files("nvidia-cuda-nvrtc-cu12") if each.name == "libnvrtc.so.12")
    return ctypes.CDLL(str(path.locate()))


def compile_for(code, architecture):
    """Whether it compiled, and the log."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc().nvrtcCreateProgram(ctypes.byref(program), code.encode(), b"kernels.cu", 0, None, None) == 0
    options = [each.encode() for each in (*OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v")]
    status = nvrtc().nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc().nvrtcGetProgramLogSize(program, ctypes.byref(size))
    nvrtc().nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
    return status == 0, log.value.decode()


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("file", "variant"), [(file, each) for file in VARIANTS for each in VARIANTS[file]])
def test_every_variant_compiles(file, variant, architecture):
    code = source(file, variant)
    compiled, log = compile_for(code, architecture)
    assert compiled, log
    assert "warning" not in log, log
    assert set(re.findall(rf"entry function '(\w+)' for '{architecture}'", log)) == set(kernel_names(code)), log
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", log))) <= MOST_SPILLED, log


def test_too_much_shared_memory_is_caught():
    code = source("reorder", "u8").replace("tile[TILE_ELEMENTS / 4 * 5]", "tile[4 * TILE_ELEMENTS]")
    compiled, log = compile_for(code, "sm_80")
    assert not compiled
    assert "65536 bytes smem" in log
