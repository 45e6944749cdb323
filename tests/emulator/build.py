"""Compiles the kernels' own text for the CPU. As a program, it compiles the usual builds ahead of the tests."""

import ctypes
import fcntl
import hashlib
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from adapter.engines.cuda.sources import FILES, Variant, source

_CACHE = Path(__file__).parents[2] / "build/emulator"
_FLAGS = [
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-math-errno",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-w",
]
_SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def kernel_names(code):
    return re.findall(r"(?m)^KERNEL\((\w+)\)", code)


def taken_apart(code):
    """A variant's text as one that serves every form; and its kernel, form and alignment."""
    form, aligned, rest, name = re.fullmatch(
        r"(?s)#define FORM (.*?)\n#define ALIGNED (.)\n#define BOUNDS .*?\n(.*)ENTRY\((\w+)\)\n", code
    ).groups()
    return (
        f"#define FORM\n#define ALIGNED 0\n{rest}",
        name,
        [int(each) for each in form.split(",") if each],
        aligned == "1",
    )


def compiled(code):
    """The path of a library. SANITIZE=1 needs the sanitizer's runtime in LD_PRELOAD to load it."""
    flags = [*_FLAGS, *(_SANITIZERS if "SANITIZE" in os.environ else ["-O1"])]
    text = "".join(Path(__file__).with_name(name).read_text() for name in ("threads.h", "tensor_cores.h")) + code
    text += "".join(f"ENTRY({name})\n" for name in kernel_names(code))
    path = _CACHE / f"{hashlib.sha256(f'{flags}{text}'.encode()).hexdigest()[:20]}.so"
    _CACHE.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            path.with_suffix(".cpp").write_text(text)
            command = ["g++", *flags, path.with_suffix(".cpp"), "-o", path.with_suffix(".part")]
            subprocess.run(command, check=True, env=os.environ | {"LD_PRELOAD": ""})
            path.with_suffix(".part").rename(path)
    return path


@cache
def launcher(code, name):
    function = getattr(ctypes.CDLL(str(compiled(code))), f"launch_{name}")
    function.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long, ctypes.c_int, *[ctypes.c_bool] * 2)
    function.restype = ctypes.c_char_p
    return function


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(compiled, [taken_apart(source(Variant(file, "any", ())))[0] for file in FILES]))
