"""The proof can fail: each of these faults, put into a kernel's text, is caught. `make test-cuda` runs this file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import sys
import gpu
from harness import check, desc
import adapter
from adapter.engines.cuda import launch

problem, file, old, new = sys.argv[1:]
real = launch.source

def faulty(variant):
    assert real(variant).count(old) == (1 if variant[0] == file else 0)
    return real(variant).replace(old, new)

launch.source, gpu.MOST_EMULATED_WORK = faulty, 1 << 40
with gpu.pretending(1, 9):
    check(eval(problem), directions=["forward_inference"])
"""
TRANSPOSE = "adapter.Reorder(desc((1, 70, 75), 's32:ncw'), desc((1, 70, 75), 's32:nwc'))"
COPY = "adapter.Reorder(desc((1, 16, 8), 's32:nCw8c'), desc((1, 16, 8), 's32:nwc'))"
SOFTMAX = "adapter.Softmax(desc((3, 700)))"
PRODUCT = "adapter.InnerProduct(desc((16, 64), 'f16'), desc((16, 64), 'f16'))"
LAYER = "adapter.RNN(desc((2, 1, 3)), desc((1, 1, 3, 4, 2)), desc((1, 1, 2, 4, 2)))"
PIPELINE = "adapter.InnerProduct(desc((128, 512), 'f16'), desc((128, 512), 'f16'))"
FAULTS = {
    "barrier": (
        TRANSPOSE,
        "reorder",
        "__syncthreads();\n    char *dst",
        "char *dst",
        "depends on the order of the threads",
    ),
    "bound": (
        TRANSPOSE,
        "reorder",
        "line < lines ? length - along : -PACK_BYTES",
        "length - along",
        "heap-buffer-overflow",
    ),
    "alignment": (COPY, "reorder", "*(const Pack *)first", "*(const Pack *)(first + 4)", "misaligned address"),
    "divergence": (
        SOFTMAX,
        "softmax",
        "Piece piece;",
        "if (threadIdx.x == 9) return; Piece piece;",
        "skipped a barrier",
    ),
    "steps": (LAYER, "rnn", "if (!threadIdx.x) publish_and_count_up(finished);", "", "would wait for ever"),
    "ring": (PIPELINE, "pipeline", "await_phase(ring.filled[ring.stage], ring.lap);", "", "skipped a barrier"),
    "wait": (
        PRODUCT,
        "convolution",
        "await_copies(leading - 1)",
        "await_copies(leading)",
        "depends on the order of the threads",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_caught(name):
    *arguments, message = FAULTS[name]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    result = subprocess.run([sys.executable, "-c", SCRIPT, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stderr
