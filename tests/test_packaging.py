import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging
ROOT = Path(__file__).parents[1]
USE = """
import adapter, numpy, sys
assert adapter.__file__.startswith(sys.prefix)
x = adapter.reorder(numpy.arange(4, dtype="f").reshape(1, 1, 2, 2), dtype="bf16")
adapter.save("x.safetensors", {"x": x})
assert adapter.ops.max_pool(adapter.load("x.safetensors")["x"], 2).numpy().item() == 3
from adapter.engines.cuda.sources import FILES, text
assert all("KERNEL(" in text(file) for file in FILES)
"""


@pytest.fixture(autouse=True)
def quick_build(monkeypatch):
    """The other tests run on the full library, which takes minutes to compile."""
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "ADAPTER_QUICK_BUILD=ON")


def install_and_use(requirement, folder):
    scripts = folder / "venv/bin"
    subprocess.run([sys.executable, "-m", "venv", scripts.parent], check=True)
    subprocess.run([scripts / "pip", "install", "-q", requirement], cwd=folder, check=True)
    subprocess.run([scripts / "python", "-c", USE], cwd=folder, check=True)
    assert "instruction set" in subprocess.check_output([scripts / "adapter", "info"], cwd=folder, text=True)


def test_a_wheel_built_from_the_sdist(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], cwd=tmp_path, check=True)
    with tarfile.open(*tmp_path.glob("*.tar.gz")) as sdist:  # the quick build reads only some of the headers
        packed = {ROOT / name.partition("/")[2] for name in sdist.getnames()}
    assert {*ROOT.glob("backends/**/*.[ch]"), *ROOT.glob("include/*.h")} <= packed
    (wheel,) = tmp_path.glob("*-py3-none-*.whl")
    folders = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in folders if not name.endswith(".dist-info")} == {"adapter"}
    install_and_use(wheel, tmp_path)


def test_an_install_from_git(tmp_path):
    install_and_use(f"git+{ROOT.as_uri()}", tmp_path)
