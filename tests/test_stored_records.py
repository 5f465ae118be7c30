"""Records of every released version of the format, as they were published."""

import json
import subprocess

import nbformat
import pytest

from gpukit import files
from gpukit.report.export import summary_of
from gpukit.results.record import FIRST_TIMER, load
from tests.test_cli import gpukit
from tests.test_notebooks import NO_GPU, with_its_example

COMMITS = {1: "bace42e", 2: "6b77070", 3: "d073dab"}
NOTEBOOKS = [
    "crf_gpu_utilization",
    "layernorm_block_size",
    "lstm_backward",
    "maxout_parallelism",
    "shape_atlas",
    "softmax_dims",
]


def released(version, name, folder):
    command = ["git", "show", f"{COMMITS[version]}:reports/h100/{name}.json"]
    shown = subprocess.run(command, cwd=files.ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip(f"needs the repository's history, back to {COMMITS[version]}")
    copy = folder / f"{name}.json"
    copy.write_bytes(shown.stdout)
    return copy


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.parametrize(
    ("version", "name", "changed", "is_judged"),
    [
        (1, "softmax_dims", "kernels/softmax/composed.cu", False),
        (2, "crf_gpu_utilization", "kernels/crf/loss.cu", False),
        (2, "layernorm_block_size", "kernels/layernorm/block_per_row.cu", True),
        (3, "maxout_parallelism", "kernels/common/numbers.cuh", True),
        (3, "crf_gpu_utilization", "kernels/common/numbers.cuh", True),
    ],
)
def test_todays_notebook_opens_an_earlier_record_and_names_the_kernels_that_changed(
    tmp_path, version, name, changed, is_judged
):
    record = released(version, name, tmp_path)
    run = gpukit("run", name, "-p", "record", record, "--out", tmp_path / "out")
    assert run.returncode == 0, run.stderr
    summary = summary_of(nbformat.read(tmp_path / "out" / f"{name}.ipynb", 4))
    assert bool(summary.verdicts[0].measured) == is_judged and changed in summary.banner
    assert run.stdout.count("cannot tell whether the Python has changed") == 1


@pytest.mark.slow
@pytest.mark.emulator
def test_a_page_that_is_written_beside_its_record_says_when_that_was_measured(tmp_path):
    record = released(3, "shape_atlas", tmp_path)
    stored = record.read_bytes()
    run = gpukit("run", "shape_atlas", "-p", "record", record, "--out", tmp_path)
    assert run.returncode == 0 and "EDITED" not in run.stdout, run.stderr
    summary = summary_of(nbformat.read(tmp_path / "shape_atlas.ipynb", 4))
    assert summary.banner.startswith("Measured on NVIDIA H100 80GB HBM3, 2026-12-31.")
    assert "changed since" in summary.banner and record.read_bytes() == stored
    assert {each.outcome for each in summary.targets[:4]} == {"not measured"}


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_a_contender_that_an_earlier_record_lacks_is_checked_and_said_to_be(tmp_path, version):
    name = "layernorm_block_size"
    options = "-p", "record", released(version, name, tmp_path), "--out", tmp_path / "out"
    run = gpukit("run", with_its_example(name, tmp_path), *options, **NO_GPU)
    assert run.returncode == 0 and "no record of mine. It is right" in run.stdout, run.stderr
    assert summary_of(nbformat.read(tmp_path / "out" / f"{name}.ipynb", 4)).verdicts[0].measured


@pytest.mark.parametrize("version", COMMITS)
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_an_earlier_record_opens_whole(tmp_path, name, version):
    def holds(now, then):
        if isinstance(then, dict):
            return all(holds(now[key], value) for key, value in then.items())
        if isinstance(then, list):
            return all(holds(*pair) for pair in zip(now, then, strict=True))
        return now == then

    path = released(version, name, tmp_path)
    record, stored = load(path), json.loads(path.read_text())
    assert stored.pop("version") == version and holds(record.model_dump(mode="json"), stored)
    timed = [t for case in record.cases for t in case.timings.values() if t.samples]
    assert (record.timer == FIRST_TIMER) == (version == 1)
    assert {t.result for t in timed} == {"right"} and min(t.tick for t in timed) == 0.032
