"""What users hold of earlier releases: their copies of the notebooks, and their records."""

import ast
import json
import re
import subprocess

import nbformat
import pytest

import gpukit as package
from gpukit import files
from gpukit.report.export import summary_of
from gpukit.results.record import FIRST_TIMER, load
from tests.test_cli import UNDRAWN, gpukit

RELEASE = "bace42e"
NOTEBOOKS = [
    "crf_gpu_utilization",
    "layernorm_block_size",
    "lstm_backward",
    "maxout_parallelism",
    "shape_atlas",
    "softmax_dims",
]


def released(path, folder):
    shown = subprocess.run(
        ["git", "show", f"{RELEASE}:{path}"], cwd=files.ROOT, capture_output=True
    )
    if shown.returncode:
        pytest.skip(f"needs the repository's history, back to {RELEASE}")
    copy = folder / path.rpartition("/")[2]
    copy.write_bytes(shown.stdout)
    return copy


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.parametrize("record", ["its own", "the published one"])
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_released_notebook_still_runs(tmp_path, name, record):
    copy, options = released(f"notebooks/{name}.ipynb", tmp_path), ["--out", tmp_path / "out"]
    if record == "its own":
        options += ["-p", "record", released(f"reports/h100/{name}.json", tmp_path)]
    run = gpukit("run", copy, *options, **UNDRAWN)
    assert run.returncode == 0, run.stderr
    verdicts = summary_of(nbformat.read(tmp_path / "out" / copy.name, 4)).verdicts
    assert verdicts and all(verdict.measured for verdict in verdicts)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_version_1_record_opens_whole(tmp_path, name):
    def holds(now, then):
        if isinstance(then, dict):
            return all(holds(now[key], value) for key, value in then.items())
        if isinstance(then, list):
            return all(holds(*pair) for pair in zip(now, then, strict=True))
        return now == then

    path = released(f"reports/h100/{name}.json", tmp_path)
    record, stored = load(path), json.loads(path.read_text())
    assert stored.pop("version") == 1 and holds(record.model_dump(mode="json"), stored)
    timed = [t for case in record.cases for t in case.timings.values() if t.samples]
    assert record.timer == FIRST_TIMER and {(t.tick, t.result) for t in timed} == {(0.032, "right")}


def test_every_public_name_is_there(tmp_path):
    then = re.search(r"(?s)__all__ = (.*?\])", released("gpukit/__init__.py", tmp_path).read_text())
    assert all(getattr(package, name) for name in [*ast.literal_eval(then[1]), *package.__all__])
