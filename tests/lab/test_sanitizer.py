"""compute-sanitizer's findings make a contender wrong. Without a GPU, a stand-in prints them."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import nbformat
import pytest

import gpukit
from gpukit import cli
from gpukit.device import doctor
from gpukit.errors import UsageError
from gpukit.lab.session import SanitizerResult
from gpukit.measure.race import verify
from gpukit.review import isolated
from gpukit.run import execution, notebooks, sanitizer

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


STAND_IN = """#!/bin/bash
export STAND_IN=$2
while [ "$2" != -c ] && [ "$2" != -P ]; do shift; done
echo ========= COMPUTE-SANITIZER
"$@"
echo ========= ERROR SUMMARY: 0 errors
"""
CLEAN = "ERROR SUMMARY: 0 errors"
ONE_ERROR = "ERROR SUMMARY: 1 error"
UNWRITTEN = "Uninitialized __global__ memory read of size 4 bytes"


def notebook_of(folder, names, sources=(SWEEP,)):
    (folder / "mine.cu").write_text(KERNELS)
    cells = list(map(nbformat.v4.new_code_cell, [f"names = {names}", *sources, "lab.finish()"]))
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "mine.ipynb")
    return notebooks.find(str(folder / "mine.ipynb"))


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    (program := tmp_path / "compute-sanitizer").write_text(STAND_IN)
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(sanitizer, "without_gpu", lambda: False)


@pytest.fixture
def tools(stand_in, monkeypatch):
    """Each tool prints its ``lines`` in the one contender's call, or else a clean summary."""
    tools = SimpleNamespace(lines={}, passes=[])

    def run(names, *_):
        tools.passes.append(names)
        marks = [["sizes", "one"], ["sizes", None], sanitizer.THE_END]
        first, *rest = (f"\n{sanitizer.MARK}{json.dumps(mark)}\n" for mark in marks)
        lines = {name: ["COMPUTE-SANITIZER", *tools.lines.get(name, [CLEAN])] for name in names}
        said = {name: "".join(f"========= {line}\n" for line in lines[name]) for name in names}
        return {name: "".join([first, said[name], *rest]) for name in names}

    monkeypatch.setattr(sanitizer, "_run", run)
    return tools


@pytest.mark.parametrize(
    ("code", "by_itself"),
    [
        ('k = gpukit.Kernel("mine.cu", "sound")', True),
        ('from gpukit import Module\nm = Module("mine.cu")', True),
        ("%%kernel fill\n__global__ void fill() {}", True),
        ("from helpers.cuda import k", True),
        ("import triton, torch\nm = torch.nn.Module()  # not gpukit.Kernel(...)", False),
        ('side = gpukit.isolated("bench.py:case")', False),
    ],
)
def test_it_runs_by_itself_only_for_cuda_of_the_users_own(tmp_path, tools, code, by_itself):
    (tmp_path / "helpers").mkdir()
    (tmp_path / "helpers" / "cuda.py").write_text('k = gpukit.Kernel("mine.cu", "sound")')
    notebook = notebook_of(tmp_path, [], [code, "lab = Experiment()\nlab.sweep()"])
    unasked, asked, declined = (
        sanitizer.check(notebook, {}, wanted).sentence(["sizes"]) for wanted in (None, True, False)
    )
    assert ("found nothing" if by_itself else "needs --sanitize") in unasked
    assert "found nothing" in asked and "--no-sanitize" in declined
    assert len(tools.passes) == 1 + by_itself


def test_the_pass_ends_at_the_last_sweep_unless_a_function_holds_it(tmp_path):
    def last_cell(sweep):
        return sanitizer._cells_up_to_last_sweep(notebook_of(tmp_path, [], [SWEEP, sweep]), {})[-1]

    assert last_cell("n = 1\n\nlab.sweep()").endswith("lab.sweep()")
    assert last_cell("def later():\n    lab.sweep()") == "lab.finish()"


def test_the_flags_reach_it(tmp_path, monkeypatch):
    given = []
    monkeypatch.setattr(execution, "run", lambda *arguments: given.append(arguments[-1]))
    run = ["run", str(notebook_of(tmp_path, []).path), "--out", str(tmp_path / "out")]
    for flags in ([], ["--sanitize"], ["--no-sanitize"]):
        with pytest.raises(SystemExit):
            cli.main(run + flags)
    assert given == [None, True, False]


def test_asking_for_a_missing_tool_is_refused(tmp_path, tools, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    notebook = notebook_of(tmp_path, [])
    assert "not installed" in sanitizer.check(notebook, {}, None).sentence(["sizes"])
    with pytest.raises(UsageError, match="--sanitize needs"):
        sanitizer.check(notebook, {}, True)


@pytest.mark.parametrize(
    ("tool", "lines", "said"),
    [
        ("racecheck", ["RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"], ""),
        ("memcheck", [], "memcheck gave no summary"),
        ("memcheck", ["COMPUTE-SANITIZER", CLEAN], "memcheck gave no summary"),
        ("memcheck", ["Error: Device not supported.", ONE_ERROR], "Device not supported"),
        ("memcheck", ["Device not supported", CLEAN], "Device not supported"),
        ("memcheck", ["A new kind of report", ONE_ERROR], "A new kind of report"),
        ("memcheck", ["ERROR SUMMARY: 10 errors"], "10 errors"),
        (
            "racecheck",
            ["RACECHECK SUMMARY: 0 hazards displayed (3 errors, 0 warnings)"],
            "3 errors",
        ),
        (
            "racecheck",
            [
                "Warning: Race reported between Read access at k(float *)+0x70 in mine.cu:3",
                "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)",
            ],
            "racecheck printed “Warning: Race reported",
        ),
        *(
            ("initcheck", [UNWRITTEN, f"    at {place}", ONE_ERROR], UNWRITTEN)
            for place in (
                "void at::native::vectorized_elementwise_kernel<4>(int)+0x70 in CUDALoops.cuh:9",
                "void <unnamed>::softmax_warp_forward<float>(T1 *)+0x70",
                "void <unnamed>::softmax(T1 *)+0x70 in /pytorch/aten/src/ATen/native/a.cuh:9",
                "void at_cuda_detail::cub::DeviceScanKernel<int>(int *)+0x70 in agent.cuh:9",
                "triton_poi_fused_add_0+0x70 in /tmp/torchinductor_me/ab/cab.py:9",
            )
        ),
    ],
)
def test_only_its_own_clean_summary_means_nothing_was_found(tmp_path, tools, tool, lines, said):
    tools.lines[tool] = lines
    found = sanitizer.check(notebook_of(tmp_path, []), {}, None)
    sentence = found.sentence(["sizes"])
    assert not found.findings and said in sentence
    assert ("found nothing" in sentence, "inconclusive" in sentence) == (not said, bool(said))


@pytest.mark.parametrize(
    ("tool", "lines", "end"),
    [
        ("initcheck", [UNWRITTEN, "  at k(at::Half *)+0x70 in mine.cu:3"], "in k at mine.cu:3"),
        ("initcheck", [UNWRITTEN, "  at <unnamed>::k()+0x70 in mine.cu:3"], "in k at mine.cu:3"),
        ("initcheck", [UNWRITTEN, "  at 0x70 in mine.cu:3:a::k(float *)"], "in a::k at mine.cu:3"),
        (
            "racecheck",
            ["Error: Race reported between Write access at 0x70 in mine.cu:3:k(float *)"],
            "a race on shared memory, in k at mine.cu:3",
        ),
        (
            "memcheck",
            ["Invalid __global__ read of size 4 bytes", "  at 0x70 in void a::k<int>(float *)"],
            "in a::k, which was built without line numbers",
        ),
    ],
)
def test_a_finding_is_read_in_older_forms_too(tmp_path, tools, tool, lines, end):
    tools.lines[tool] = [*lines, ONE_ERROR]
    found = sanitizer.check(notebook_of(tmp_path, []), {}, None)
    assert found.findings["sizes"]["one"].endswith(end)


@pytest.mark.parametrize(("mode", "mps", "passes"), [(0, 0, 1), (3, 0, 3), (3, 1, 1)])
def test_an_exclusive_gpu_gets_one_process_at_a_time(
    tmp_path, tools, monkeypatch, mode, mps, passes
):
    def attribute(result, which, device):
        result._obj.value = {20: mode, 133: mps}[which]

    driver = SimpleNamespace(cuInit=lambda flags: 0, cuDeviceGetAttribute=attribute)
    monkeypatch.setattr(doctor, "_driver", lambda: driver)
    found = sanitizer.check(notebook_of(tmp_path, []), {}, None)
    assert found == SanitizerResult(why_not=found.why_not, sweeps=["sizes"])
    assert len(tools.passes) == passes and sum(map(len, tools.passes)) == 3


def test_an_exclusive_gpu_refuses_an_isolated_side_by_its_mode(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "is_exclusive", lambda: True)
    monkeypatch.setattr(isolated, "on_gpu", lambda: True)
    (tmp_path / "bench.py").touch()
    with pytest.raises(UsageError, match="exclusive-process mode"):
        verify(gpukit.Trial({"one": gpukit.isolated(f"{tmp_path}/bench.py:case")()}))


@pytest.mark.emulator
@pytest.mark.slow
def test_the_pass_stops_at_a_cell_that_fails(tmp_path, stand_in):
    (tmp_path / "best.txt").write_text("kept")
    later = ["best = 1 / 0", "open('best.txt', 'w').close()\nlab.sweep('more', setup, n=[8])"]
    found = sanitizer.check(notebook_of(tmp_path, ["sound"], [SWEEP, *later]), {}, None)
    assert (tmp_path / "best.txt").read_text() == "kept"
    why = "the cell that starts `best = 1 / 0` stopped it with ZeroDivisionError: division by zero."
    assert found.sentence(["sizes", "more"]).endswith(f"it did not get through more; {why}")
    assert found.sentence(["more"]) == f"compute-sanitizer got through no sweep: {why}"


@pytest.mark.emulator
@pytest.mark.slow
def test_an_isolated_side_ends_with_a_summary_of_its_own(tmp_path, stand_in):
    (tmp_path / "bench.py").write_text("def case(n): return lambda: n")
    sweep = """import gpukit
lab = gpukit.Experiment("mine", globals())
side = gpukit.isolated("bench.py:case")
for name in ("sizes", "more"):
    lab.sweep(name, lambda n: gpukit.Trial({"one": side(n=n)}), n=[8])"""
    found = sanitizer.check(notebook_of(tmp_path, [], [sweep]), {}, True)
    assert found.sentence(["sizes", "more"]).endswith("found nothing.")


@pytest.mark.emulator
@pytest.mark.slow
def test_a_finding_on_the_smallest_case_is_charged_to_its_contender(tmp_path, stand_in):
    notebook = notebook_of(tmp_path, ["races", "sound"])
    (out := tmp_path / "out").mkdir()

    summary = execution.run(notebook, {}, out)
    (problem,) = summary.problems
    assert (problem.contender, problem.outcome) == ("races", "wrong")
    assert "memcheck found an invalid global read of size 4 bytes" in problem.detail
    assert "in races at mine.cu:100" in problem.detail
    assert "found a fault in 1 of the contenders" in (out / "mine.html").read_text()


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
    monkeypatch.setattr(sanitizer, "MAX_REPORTS", 5)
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
