"""The examples in the README and the docs, run as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpukit
from gpukit import files
from gpukit.device import timer
from gpukit.device.current import current
from gpukit.run import batch
from tests.measure.conftest import FakeTimer

PAGES = [files.ROOT / "README.md", *sorted((files.ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if emulated := current().emulated:
        monkeypatch.setattr(timer, "timer", FakeTimer)
    names = {}
    for block in blocks(page, "python"):
        if not emulated:
            exec(block, names)
        elif not re.search(r"gpukit\.profile|import pycuda", block):
            exec(block.replace("(128, 1000, 1000)", "(2, 100, 10)"), names)  # small, for the CPU
    assert "gpukit" in names


@pytest.mark.slow
def test_the_tutorials_commands(tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    commands = "".join(blocks(files.ROOT / "docs" / "first-experiment.md", "sh"))
    script = f'gpukit() {{ python -m gpukit "$@"; }}\n{commands}'
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    assert "Function: bench.py:case" in (tmp_path / "project/reports/runs/fused.md").read_text()
    assert "+++ work tree:scale.cu" in (tmp_path / "project/reports/runs/change.html").read_text()
    summary = (tmp_path / "results" / "square.md").read_text()
    assert "wrong" not in summary and ("not measured" in summary) == current().emulated
    assert "void after" in re.sub("<.*?>", "", (tmp_path / "results" / "square.html").read_text())


def test_the_explanation_is_what_its_example_prints(capsys):
    page = files.ROOT / "docs" / "counters.md"
    (example,), (shown,) = blocks(page, "python"), blocks(page, "text")
    exec(example, {})
    assert capsys.readouterr().out == shown
    assert gpukit.load(re.search(r'load\("(.*?)"', example)[1]).machine.gpu in page.read_text()


def test_the_sweep_file(tmp_path):
    (tmp_path / "sweep.yaml").write_text(*blocks(files.ROOT / "docs" / "batch.md", "yaml"))
    assert len(batch.read(tmp_path / "sweep.yaml")[1]) == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    targets = re.findall(r"\]\((?!http)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+\.md)?#([^)]+)", prose):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (target or page.name)).read_text())
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("path", sorted(files.ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
def test_notebooks_import_only_what_is_documented(path):
    manual = (files.ROOT / "docs" / "notebooks.md").read_text()
    used = set(re.findall(r"from (gpukit\.(?:results\.)?\w+)", path.read_text()))
    assert used and [module for module in used if f"`{module}" not in manual] == []
