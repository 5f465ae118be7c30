"""What a run says of wrong kernels, what it does with parameters, and how it stops."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest

from gpukit import files
from gpukit.report.export import summary_of
from tests.test_cli import gpukit, notebook

RACE = """
import gpukit
lab = gpukit.Experiment("mine", globals())

def setup():
    x = gpukit.random((3, 4))
    works = {"before": lambda: gpukit.softmax(x), "after": lambda: gpukit.softmax(x, axis)}
    return gpukit.Trial(works, gpukit.matches(gpukit.reference.softmax(x.get())) if check else None)

cases = lab.sweep("one", setup, wrong_on_purpose=["after"] * excused)
lab.claim("After is faster.", lambda: cases.speedup("after", over="before"), above=1)
lab.finish()
"""


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("options", "status", "said"),
    [
        ("-p axis 0", 0, "after is wrong"),
        ("-p axis 0 --strict", 1, "after is wrong"),
        ("-p axis 9 --strict", 1, "after failed"),
        ("-p check false --strict", 1, "before is unchecked"),
        ("-p axis 0 -p excused true --strict", 0, "after is wrong"),
    ],
)
@pytest.mark.slow
def test_what_is_not_right_is_said_first(tmp_path, options, status, said):
    mine = notebook(tmp_path / "mine.ipynb", "axis = 1; check = True; excused = False", RACE)
    out = tmp_path / "out"
    out.mkdir()
    (out / "index.html").write_text("my own")
    run = gpukit("run", mine, "--out", out, *options.split())
    assert run.returncode == status and said in run.stdout.splitlines()[1], run.stderr
    assert (out / "index.html").read_text() == "my own" and "gpukit-index.html" in run.stdout
    excused = "excused" in options
    assert ("Expected" in run.stdout) == excused
    for name in ["mine.md"] if excused else ["mine.md", "mine.html", "gpukit-index.html"]:
        text = (out / name).read_text()
        assert text.index(said) < text.index("Checked under the CPU emulator")
    (verdict,) = summary_of(nbformat.read(out / "mine.ipynb", 4)).verdicts
    assert verdict.outcome == ("wrong" if "wrong" in said else "not measured")


@pytest.mark.emulator
@pytest.mark.parametrize("namespace", [", globals()", ""])
@pytest.mark.slow
def test_parameters_without_annotations_are_used(tmp_path, namespace):
    work = f"""
import gpukit
assert (shape, tag) == ((4, 5), "1.10")
lab = gpukit.Experiment("mine"{namespace})
lab.sweep("one", lambda seed: print("the seed is", seed + 1) or gpukit.Trial({{"a": list}}))
lab.finish()"""
    mine = notebook(
        tmp_path / "mine.ipynb", "seed = 0; shape = (2, 3); tag: str | None = None", work
    )
    options = ["-p", "seed", "7", "-p", "shape", "(4,5)", "-p", "tag", "1.10"]
    run = gpukit("run", mine, *options, "--out", tmp_path / "out")
    assert run.returncode == 0 and "the seed is 8" in (tmp_path / "out" / "mine.html").read_text()


@pytest.mark.slow
def test_a_records_own_parameters_are_the_defaults(tmp_path):
    text = (files.PUBLISHED / "maxout_parallelism.json").read_text()
    mine = text.replace('"seed": 0', '"seed": 5').replace('"outputs": 96', '"outputs": 97')
    (tmp_path / "mine.json").write_text(mine.replace('"outputs":96', '"outputs":97'))
    options = ["-p", "record", tmp_path / "mine.json", "--out", tmp_path / "out"]
    options += ["-p", "output_counts", "8", "-p", "shapes", "[]"]
    run = gpukit("run", "maxout_parallelism", *options)
    assert run.returncode == 0, run.stderr
    page = (tmp_path / "out" / "maxout_parallelism.html").read_text()
    assert "-p outputs 97" in page and "-p seed 5" in page


@pytest.mark.parametrize(
    ("arguments", "unmeasured"),
    [
        ("layernorm_block_size -p block_sizes 256,512 -p few 8192", ["1", "2a", "2b", "6a", "6b"]),
        ("softmax_dims -p sizes 64", ["4a", "4b"]),
    ],
)
@pytest.mark.slow
def test_a_claim_is_judged_on_its_own_case_or_not_at_all(tmp_path, arguments, unmeasured):
    name, *options = arguments.split()
    run = gpukit("run", name, *options, "--source", "recorded", "--out", tmp_path)
    assert run.returncode == 0, run.stderr
    verdicts = summary_of(nbformat.read(tmp_path / f"{name}.ipynb", 4)).verdicts
    found = [v.claim.partition(".")[0] for v in verdicts if v.outcome == "not measured"]
    assert found == unmeasured


@pytest.mark.emulator
@pytest.mark.slow
def test_a_cache_that_cannot_be_written_gets_one_line(tmp_path):
    mine = notebook(tmp_path / "mine.ipynb", "axis = 1; check = True; excused = False", RACE)
    run = gpukit("run", mine, "--out", tmp_path / "out", GPUKIT_CACHE=str(mine / "below"))
    assert run.returncode == 1 and "GPUKIT_CACHE" in run.stderr.splitlines()[-1]
    assert "raceback" not in run.stderr


LOSES_THE_RACE = """
import atexit, pathlib, sys, threading

def flush():
    if threading.current_thread().name == "Control":
        raise OSError("Socket operation on non-socket")

sys.stdout.flush = flush
atexit.register(pathlib.Path("ended").touch)
"""


@pytest.mark.slow
def test_a_kernel_that_trips_as_it_shuts_down_shows_no_traceback(tmp_path):
    mine = notebook(tmp_path / "mine.ipynb", "", LOSES_THE_RACE)
    run = gpukit("run", mine, "--out", tmp_path / "out")
    assert run.returncode == 0 and "raceback" not in run.stderr, run.stderr
    assert (tmp_path / "ended").exists()


def alive(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.parametrize(("command", "sent"), [("run", signal.SIGINT), ("sweep", signal.SIGTERM)])
@pytest.mark.slow
def test_a_signal_ends_the_work_with_one_line(tmp_path, command, sent):
    work = "import os, time\nopen(f'{os.getpid()}.pid', 'w')\ntime.sleep(100)"
    for name in "ab":
        notebook(tmp_path / f"{name}.ipynb", "n = 0", work)
    (tmp_path / "s.yaml").write_text("notebooks: [a.ipynb, b.ipynb]")
    arguments = ["s.yaml"] if command == "sweep" else ["a.ipynb", "b.ipynb"]
    words = [sys.executable, "-m", "gpukit", command, *arguments]
    with subprocess.Popen(words, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while not list(tmp_path.glob("*.pid")):
            assert process.poll() is None
            time.sleep(0.1)
        os.kill(process.pid, sent)
        (line,) = process.communicate(timeout=30)[1].splitlines()
    assert process.returncode == 128 + sent and line.startswith("Stopped.")
    assert not any(alive(path.stem) for path in tmp_path.glob("*.pid"))
