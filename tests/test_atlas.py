"""The atlas's cases from published models, and the part of its page that shows them."""

import math

import nbformat
import numpy as np
import pytest
from bs4 import BeautifulSoup

from gpukit import files
from gpukit.ladders import atlas
from gpukit.report.export import summary_of
from tests.test_cli import gpukit


def test_the_halves_share_no_model_and_no_norm_and_every_case_is_bound_by_memory():
    tuning, judging = map(atlas.model_cases, ("tuning", "judging"))
    assert min(len(tuning), len(judging)) >= 20
    assert not {case["model"] for case in tuning} & {case["model"] for case in judging}
    widths = [{c["length"] for c in half if c["layer"] == "norm"} for half in (tuning, judging)]
    assert not set.intersection(*widths)
    for case in tuning + judging:
        elements = math.prod(case[size] for size in ("outer", "length", "inner"))
        assert 25e6 <= elements * np.dtype(case["dtype"]).itemsize <= 333e6, case


# The models are tiny, but count as large. Their peers are our own kernel under another name.
TINY_MODELS = """
import dataclasses
from gpukit.ladders import atlas

atlas.TUNING[:] = [("One", "segmentation", (2, 5, 8), "float32", ["forward"])]
atlas.JUDGING[:] = [("Two", "norm", (3, 40), "float32", ["forward", "backward"])]

def with_stand_ins(contenders, trial=atlas.trial, **case):
    made = trial(["tuned"], **case)
    everyone = dict.fromkeys(contenders, made.contenders["tuned"])
    return dataclasses.replace(made, contenders=everyone, nbytes=67_000_000)

atlas.trial = with_stand_ins
"""


@pytest.mark.slow
@pytest.mark.emulator
def test_with_times_for_the_models_the_page_opens_with_them(tmp_path):
    notebook = nbformat.read(files.ROOT / "notebooks" / "shape_atlas.ipynb", 4)
    made_up_times = (files.ROOT / "tests" / "made_up_times.py").read_text()
    notebook.cells.insert(2, nbformat.v4.new_code_cell(made_up_times + TINY_MODELS))
    nbformat.write(notebook, path := tmp_path / "shape_atlas.ipynb")
    few = "-p count 1 -p megabytes 0.04 -p compiled 0 -p lstms 0 -p crfs 0 -p lstm_sizes []"
    out = tmp_path / "out"
    run = gpukit(
        "run", path, "--source", "gpu", "--out", out, *few.split(), "-p", "crf_sizes", "[]"
    )
    assert run.returncode == 0, run.stdout + run.stderr

    summary = summary_of(nbformat.read(out / "shape_atlas.ipynb", 4))
    assert summary.reply.startswith("In 2 layers of real models") and not summary.verdicts
    of_models = [each for each in summary.targets if each.text.startswith("Models")]
    assert len(summary.targets) <= 12 and len(of_models) == 4
    assert all(each.outcome != "not measured" for each in of_models)
    page = BeautifulSoup((out / "shape_atlas.html").read_text(), "html.parser")
    assert sum("The models to" in each.text for each in page.find_all("figcaption")) == 2
