import ctypes
import gc
import os
import re

import gpu  # noqa: F401 (whichever tests are chosen, they all see the same engines)
import harness
import pytest
from hypothesis import HealthCheck, settings

from adapter.core import registry

# Seeded, so that a failure repeats. EXAMPLES=2000 searches further.
settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("EXAMPLES", "70")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
gc.set_threshold(100_000)  # Plans are many small objects, on which collections would find nothing.

# Have glibc keep the reference's temporaries, or each would be mapped and zeroed afresh.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
    mallopt(M_TRIM_THRESHOLD, 256 << 20)
    mallopt(M_MMAP_THRESHOLD, 32 << 20)


@pytest.fixture
def fresh_plans():
    """For a test that changes how plans are made."""
    registry._forget()
    yield
    registry._forget()


@pytest.fixture
def without_vnni(monkeypatch, fresh_plans):
    """Plans are made as for a processor that multiplies only pairs of s16."""
    for planner in ("convolution", "stage"):
        monkeypatch.setattr(f"adapter.engines.cpu.{planner}.has", lambda feature: False)


@pytest.fixture
def stores(stream):
    """For a test with a `stream` parameter."""
    with harness.storing(stream):
        yield


def pytest_configure(config):
    harness.only_kernels = config.option.markexpr == "kernels"


def pytest_ignore_collect(collection_path):
    """The `kernels` tests run where Paddle and PyTorch are absent and every import is slow."""
    if harness.only_kernels and collection_path.match("test_*.py"):
        return not re.search(r"mark\.kernels|emulated=", collection_path.read_text()) or None


def _backend(item):
    return item.callspec.params["backend"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """SHARD=1/4 runs the second of every four tests. A run for one instruction set leaves out the reference's own."""
    if "ONLY_ISA" in os.environ:
        items[:] = [item for item in items if "backend" not in item.fixturenames or _backend(item) != "ref"]
    index, count = map(int, os.environ.get("SHARD", "0/1").split("/"))
    items[:] = items[index::count]


def pytest_collection_finish():
    gc.freeze()  # Paddle and PyTorch leave a million objects, which every full collection would visit.


def pytest_sessionfinish():
    gc.freeze()  # Likewise on the way out.
