"""The bundled notebooks: from their records, at small sizes, and with a reader's own contender."""

import base64
import html
import os
import re
from typing import NamedTuple

import nbformat
import pytest
from bs4 import BeautifulSoup

from gpukit import files
from gpukit.report.export import summary_of
from gpukit.results.record import load
from tests.test_cli import gpukit, in_view

pytestmark = pytest.mark.slow
NO_GPU = {"GPUKIT_DEVICE": "", "CUDA_VISIBLE_DEVICES": ""}


class Notebook(NamedTuple):
    few: str  # These options choose a few of the recorded cases.
    tiny: str  # These make every case small enough for the emulator.
    stand_ins: tuple = ()  # With the tiny options, these cells run first, beside the made-up times.


NOTEBOOKS = {
    "maxout_parallelism": Notebook(
        few="-p batch_sizes 64,1024,65536 -p output_counts 8 -p piece_counts 2 -p shapes 1024,96,3",
        tiny="-p batch_sizes 8 -p output_counts 2 -p piece_counts 3 -p shapes 4,5,3",
    ),
    "softmax_dims": Notebook(
        few="-p sizes 64,256 -p drawn 24",
        tiny="-p volume 3,4,8 -p classes 4,8 -p sizes 8 -p drawn 0",
    ),
    "layernorm_block_size": Notebook(
        few="-p lengths 512,2096 -p shapes 8192,2096 -p long_shapes []",
        tiny="-p few 2 -p many 3 -p lengths 70 -p block_sizes 256,512 -p shapes 3,70 "
        "-p long_shapes []",
    ),
    "lstm_backward": Notebook(
        few="-p step_counts 10 -p widths 64 -p shapes 64,256",
        tiny="-p steps 3 -p batch 2 -p hidden 8 -p step_counts 3 -p widths 8 -p shapes 2,8",
    ),
    "crf_gpu_utilization": Notebook(
        few="-p shapes 64,10,64 -p sentence_counts 20",
        tiny=f"-p corpus {files.ROOT}/tests/tagger -p batch 2 -p layers 1 -p profiled 1 "
        "-p their_batch 3 -p sentence_counts 1 -p shapes 6,3,5",
        stand_ins=("made_up_profiles.py", "tagger/small_model.py"),
    ),
    "shape_atlas": Notebook(
        few="-p count 6 -p compiled 1 -p peers torch -p lstms 2 -p crfs 1 -p halves [] "
        "-p lstm_sizes 16,128 -p crf_sizes 10,64",
        tiny="-p count 6 -p megabytes 0.04 -p compiled 0 -p lstms 0 -p crfs 0 -p halves [] "
        "-p lstm_sizes [] -p crf_sizes []",
    ),
}
WRITTEN = {name: nbformat.read(files.ROOT / "notebooks" / f"{name}.ipynb", 4) for name in NOTEBOOKS}
ARTICLES = [name for name, notebook in WRITTEN.items() if "'example'" in str(notebook.cells)]


def figures_in(text):
    found = set(re.findall(r"\d[\d.]*[×%]", text))
    assert found
    return found


def readme_on(name):
    """Return what the README says that a notebook found: the end of its row, or its paragraph."""
    pieces = re.split(r"\n\n|\|\n", (files.ROOT / "README.md").read_text())
    (piece,) = (each for each in pieces if f"{name}.html" in each)
    return piece.rstrip("| ").rpartition("|")[2]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_without_a_gpu_a_notebook_reanalyses_the_published_record(tmp_path, name):
    out = tmp_path / "mes résultats $HOME"
    run = gpukit("run", name, "--strict", "--out", out, **NO_GPU)
    assert run.returncode == 0, run.stderr
    written = {path.name for path in out.iterdir()}
    assert written == {
        "index.html",
        *(f"{name}.{end}" for end in ("html", "json", "csv", "md", "ipynb")),
    }
    assert (out / f"{name}.json").read_bytes() == (files.PUBLISHED / f"{name}.json").read_bytes()

    page, summary = (
        (out / f"{name}.html").read_text(),
        summary_of(nbformat.read(out / f"{name}.ipynb", 4)),
    )
    assert "Nothing was measured in this run" in page and "H100" in summary.banner
    assert all(each.measured for each in summary.verdicts) and "<i>Not measured" not in page
    assert all(each.on_purpose for each in summary.problems)
    assert not re.search(r"""(src|<link[^>]+href)=["']?(https?:)?//""", page)
    assert str(tmp_path) not in page and str(files.ROOT) not in page and len(page.encode()) < 2e6
    assert len(summary.reply.split()) > 20 and summary.reply in html.unescape(page)
    assert summary.reply in html.unescape((out / "index.html").read_text())

    assert figures_in(readme_on(name)) <= figures_in(summary.reply)

    parsed = BeautifulSoup(page, "html.parser")
    assert all(len(each.text.split()) > 5 for each in parsed.find_all("figcaption"))
    for verdict in summary.verdicts:
        (row,) = parsed.find_all("tr", id=verdict.anchor)
        assert all(each in row.text for each in (verdict.claim, verdict.claimed, verdict.number))
        assert parsed.find("figure", id=row.a["href"][1:]) if verdict.measured else not row.a
    if name in ARTICLES:
        assert len(summary.verdicts) >= 3 and parsed.find("a", href=re.compile("github.com"))
        assert 5 <= len(parsed.find_all("figure")) <= 8 and len(in_view(parsed).split()) <= 1600


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_few_cases_measured_on_a_gpu_or_else_taken_from_the_record(tmp_path, name):
    on_gpu = os.environ.get("GPUKIT_DEVICE") != "emulator"
    run = gpukit("run", name, "--strict", *NOTEBOOKS[name].few.split(), "--out", tmp_path)
    assert run.returncode == 0, run.stderr
    assert ("Measured on" in run.stdout) == on_gpu
    assert f"gpukit run {name} -p" in (tmp_path / f"{name}.html").read_text()
    statuses = {
        t.status for case in load(tmp_path / f"{name}.json").cases for t in case.timings.values()
    }
    assert "timed" in statuses


def with_its_example(name, folder, first=""):
    """Paste the cells that the notebook offers, which add a contender called mine."""
    cells = []
    for cell in WRITTEN[name].cells:
        cells.append(cell)
        if "example" in cell.metadata.get("tags", []):
            cells += map(
                nbformat.v4.new_code_cell, re.findall(r"(?s)```\w+\n(.*?)```", cell.source)
            )
    cells.insert(2, nbformat.v4.new_code_cell(first))  # It follows the title and the parameters.
    path = folder / f"{name}.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("pieces), dtype, seed)", "pieces), dtype, 7)"),
        ("gpukit.maxout, variant=name", "gpukit.maxout"),
    ],
    ids=["set-up", "contenders"],
)
def test_an_edited_copy_gets_none_of_the_published_times_that_the_edit_touches(tmp_path, old, new):
    text = (files.ROOT / "notebooks" / "maxout_parallelism.ipynb").read_text()
    (tmp_path / "copy.ipynb").write_text(text.replace(old, new))
    run = gpukit("run", tmp_path / "copy.ipynb", "--out", tmp_path / "out", **NO_GPU)
    assert run.returncode == 0 and "EDITED" in run.stdout, run.stderr
    summary = summary_of(nbformat.read(tmp_path / "out" / "copy.ipynb", 4))
    assert {verdict.outcome for verdict in summary.verdicts} == {"not measured"}


@pytest.mark.parametrize("name", ARTICLES)
def test_without_a_gpu_a_readers_kernel_is_checked_and_the_recorded_times_stay(tmp_path, name):
    out = tmp_path / "out"
    run = gpukit("run", with_its_example(name, tmp_path), "--out", out, **NO_GPU)
    assert run.returncode == 0, run.stderr
    summary = summary_of(nbformat.read(out / f"{name}.ipynb", 4))
    notices = [each.detail for each in summary.problems if not each.on_purpose]
    assert notices and all("no record of mine. It is right" in each for each in notices), notices
    assert all(each.measured for each in summary.verdicts)


def test_without_a_gpu_another_block_size_is_checked_at_a_small_size(tmp_path):
    name = "layernorm_block_size"
    run = gpukit("run", name, "-p", "block_sizes", "128,256,384,512", "--out", tmp_path, **NO_GPU)
    assert run.returncode == 0, run.stderr
    summary = summary_of(nbformat.read(tmp_path / f"{name}.ipynb", 4))
    (notice,) = (each.detail for each in summary.problems)
    assert "no record of cap 384. It is right under the CPU emulator" in notice
    assert summary.verdicts[0].outcome == "reproduced"


@pytest.mark.emulator
@pytest.mark.parametrize("name", ARTICLES)
def test_every_set_up_passes_its_check_and_a_readers_kernel_is_in_the_figures(tmp_path, name):
    out = tmp_path / "out"
    options = ["--strict", "--source", "gpu", "--out", out, *NOTEBOOKS[name].tiny.split()]
    cells = ["made_up_times.py", *NOTEBOOKS[name].stand_ins]
    first = "\n".join((files.ROOT / "tests" / cell).read_text() for cell in cells)
    run = gpukit("run", with_its_example(name, tmp_path, first=first), *options)
    assert run.returncode == 0, run.stdout + run.stderr
    images = re.findall(
        r'<img src="data:image/svg\+xml;base64,(.*?)"', (out / f"{name}.html").read_text()
    )
    assert any(b"mine" in base64.b64decode(image) for image in images)
    if NOTEBOOKS[name].stand_ins:
        summary = summary_of(nbformat.read(out / f"{name}.ipynb", 4))
        assert all(each.measured for each in summary.verdicts) and summary.reply
        assert "<i>Not measured" not in (out / f"{name}.html").read_text()


@pytest.mark.emulator
def test_under_the_emulator_a_notebook_checks_and_claims_nothing(tmp_path):
    name = "shape_atlas"
    options = ["--strict", "--source", "gpu", "--out", tmp_path, *NOTEBOOKS[name].tiny.split()]
    run = gpukit("run", name, *options)
    assert run.returncode == 0, run.stderr
    summary = summary_of(nbformat.read(tmp_path / f"{name}.ipynb", 4))
    (judged,) = (each for each in summary.targets if each.outcome != "not measured")
    assert judged.text.startswith("Wrong") and judged.outcome == "met" and not summary.problems
    assert not (tmp_path / f"{name}.json").exists()
