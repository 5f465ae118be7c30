"""compute-sanitizer's findings make a contender wrong. Without a GPU, a stand-in prints them."""

import json
import os
import shutil
import subprocess
import sys

import nbformat
import pytest

from gpukit.lab import execution, notebooks, sanitizer

KERNELS = """__global__ void sound(const float* x, float* y, int n) {
  if (threadIdx.x < n) y[threadIdx.x] = 2 * x[threadIdx.x];
}
__global__ void overreads(const float* x, float* y, int n) {
  const float value = ((volatile const float*)x)[threadIdx.x];
  if (threadIdx.x < n) y[threadIdx.x] = 2 * value;
}
__global__ void races(const float* x, float* y, int n) {
  __shared__ volatile float two;
  two = 2;
  if (threadIdx.x < n) y[threadIdx.x] = two * x[threadIdx.x];
}
__global__ void unwritten(const float* x, float* y, int n) {
  if (threadIdx.x < n) ((volatile float*)y)[threadIdx.x];
  if (threadIdx.x < n) y[threadIdx.x] = 2 * x[threadIdx.x];
}
"""
SWEEP = """import functools, os, gpukit
lab = gpukit.Experiment("mine", globals())
def setup(n):
    x = gpukit.random(n, seed=0)
    def run(name, kernel):
        if os.environ.get("STAND_IN") == "memcheck" and name == "races":
            os.write(1, b"========= Invalid __global__ read of size 4 bytes\\n"
                     b"=========     at races(float *, int)+0x70 in mine.cu:%d\\n" % n)
        kernel(x, y := gpukit.empty(n), n, grid=1, block=128)
        return y
    works = {name: functools.partial(run, name, gpukit.Kernel("mine.cu", name)) for name in names}
    return gpukit.Trial(works, gpukit.matches(2 * x.get()))
results = lab.sweep("sizes", setup, n=[120, 100])"""


def notebook_of(folder, names):
    (folder / "mine.cu").write_text(KERNELS)
    cells = [
        nbformat.v4.new_code_cell(each) for each in (f"names = {names}", SWEEP, "lab.finish()")
    ]
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "mine.ipynb")
    return notebooks.find(str(folder / "mine.ipynb"))


@pytest.mark.emulator
@pytest.mark.slow
def test_a_finding_on_the_smallest_case_is_charged_to_its_contender(tmp_path, monkeypatch):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(
        '#!/bin/bash\nexport STAND_IN=$2\nwhile [ "$2" != -c ]; do shift; done\nexec "$@"\n'
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(sanitizer, "without_gpu", lambda: False)
    notebook = notebook_of(tmp_path, ["races", "sound"])
    (out := tmp_path / "out").mkdir()

    summary = execution.run(notebook, {}, out)
    (problem,) = summary.problems
    assert (problem.contender, problem.outcome) == ("races", "wrong")
    assert "memcheck found an invalid global read of size 4 bytes" in problem.detail
    assert "in races at mine.cu:100" in problem.detail
    assert "found a fault in 1 of the contenders" in (out / "mine.html").read_text()
    assert "--no-sanitize" in sanitizer.check(notebook, {}, wanted=False).sentence(["sizes"])


@pytest.mark.parametrize(
    ("kernel", "reports", "passes", "got_through"),
    [("mine", 2, 1, True), ("mine", 5, 2, True), ("cublas_kernel", 5, 1, False)],
)
def test_a_tool_that_fell_silent_clears_nobody(
    tmp_path, monkeypatch, kernel, reports, passes, got_through
):
    report = "========= Uninitialized __global__ memory read of size 4 bytes\n"
    report += f"=========     at {kernel}(float *)+0x70 in mine.cu:3\n"
    asked = []

    def run(tools, cells, folder, found):
        asked.append(tools)
        marks = [["sizes", "one"], ["sizes", "two"], ["sizes", None], sanitizer.THE_END]
        first, *rest = (f"\n{sanitizer.MARK}{json.dumps(mark)}\n" for mark in marks)
        noisy = {"initcheck": "" if found.findings else report * reports}
        return {tool: "".join([first, noisy.get(tool, ""), *rest]) for tool in tools}

    monkeypatch.setattr(sanitizer, "_run", run)
    monkeypatch.setattr(sanitizer, "MOST_PRINTED", 5)
    monkeypatch.setattr(sanitizer, "without_gpu", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    found = sanitizer.check(notebook_of(tmp_path, []), {}, wanted=True)
    assert len(asked) == passes and found.sweeps == ["sizes"] * got_through
    assert list(found.findings.get("sizes", ())) == ["one"] * (kernel == "mine")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_each_tool_finds_a_fault_that_no_result_shows(tmp_path):
    notebook = notebook_of(tmp_path, ["overreads", "races", "sound", "unwritten"])
    command = [sys.executable, "-m", "gpukit", "run", notebook.path, "--out", tmp_path / "out"]
    done = subprocess.run([*command, "--strict"], capture_output=True, text=True, check=False)
    wrong = [line for line in done.stdout.splitlines() if line.startswith("WRONG")]
    found = [
        ("overreads", "memcheck", 5),
        ("races", "racecheck", 10),
        ("unwritten", "initcheck", 14),
    ]
    assert done.returncode == 1 and len(wrong) == 3, done.stdout + done.stderr
    for line, (name, tool, number) in zip(wrong, found, strict=True):
        assert f"{tool} found" in line and line.endswith(f"in {name} at mine.cu:{number}")
