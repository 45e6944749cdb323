"""The manual's examples run, its links lead somewhere, and its generated page is current."""

import re
import runpy
import shutil
from pathlib import Path

import gpu
import numpy as np
import paddle
import pytest

import adapter
from adapter.core import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.filterwarnings("ignore:When training")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path, monkeypatch, fresh_plans):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registry", None)  # one example registers a plugin
    names = {"adapter": adapter, "ops": adapter.ops, "np": np, "paddle": paddle}
    if page.stem == "cuda" and not gpu.IS_PRESENT:
        pytest.skip("there is neither a GPU nor an emulator")
    if page.stem == "caffe2":
        example = runpy.run_path(str(ROOT / "examples/caffe2_net.py"))
        example["write_model"](tmp_path)
        shutil.copy("predict_net.pbtxt", "predict_net.pb")
        names["image"] = example["stripes"](16)
    for code in examples(page):
        exec(compile(code, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_support_table_is_current(capsys):
    runpy.run_path(str(ROOT / "tools/support-table.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs/support.md").read_text()
