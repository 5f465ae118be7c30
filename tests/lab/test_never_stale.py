"""Random edits, kills and reruns, with every result held to that of a run from empty caches."""

import json
import multiprocessing
import os
import random
import runpy
import shutil
import sys
from pathlib import Path

import pytest

import gpukit

KERNEL = "__global__ void fill(float* y) { *y = %s; }"
# Each file gives one digit of every result. They differ in how they reach it.
FILES = {
    "file.cu": '#include "header.h"\n' + KERNEL % "%d + HEADER",
    "header.h": "#define HEADER %d0",
    "early.cu": KERNEL % "%d00",
    "late.cu": KERNEL % "%d000",
    "helper.py": "def digit(): return %d0_000",
    "lazy.py": "DIGIT = %d00_000",
    "number.txt": "%d000000",
}
SCRIPT = """
import json, os, sys
early = open("early.cu").read()
import gpukit, helper

kernels = [gpukit.Kernel("file.cu", "fill"), gpukit.Kernel(early, "fill")]
y = gpukit.empty(1)

def total():
    import lazy
    found = helper.digit() + lazy.DIGIT + int(open("number.txt").read())
    for kernel in (*kernels, gpukit.Kernel(open("late.cu").read(), "fill")):
        kernel(y, grid=1, block=1)
        found += int(y.get()[0])
    return found

def setup(n):
    outside.visit(n)
    us = total() + n
    return gpukit.Trial({"all": lambda: clock.takes(us)})

lab = gpukit.Experiment("mine", {"source": "gpu", "out": OUT})
cases = lab.sweep("sizes", setup, n=range(3), budget=0)
lab.finish()
tuning = gpukit.tune(lambda n: clock.takes(total() + n), {"n": [0, 1]}, check=None, budget=0)
results = [case.time("all").value for case in cases] + [tuning.time.value]
"""


class Killer:
    def __init__(self, at):
        self.at, self.visited = at, []

    def _made_of(self):
        return None

    def visit(self, case):
        if case == self.at:
            os._exit(0)
        self.visited.append(case)


def in_a_new_process(clock, cache, out, kill_at=None):
    def run():
        os.environ["GPUKIT_CACHE"] = str(cache)
        sys.path.insert(0, str(Path.cwd()))
        sys.dont_write_bytecode = True
        killer = Killer(kill_at)
        names = runpy.run_path("script.py", {"clock": clock, "outside": killer, "OUT": out})
        report = [names["results"], killer.visited, names["tuning"].cached]
        Path("../report.json").write_text(json.dumps(report))

    Path("../report.json").write_text("null")
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    assert child.exitcode == 0
    return json.loads(Path("../report.json").read_text())


@pytest.mark.emulator
@pytest.mark.filterwarnings("ignore:.*fork")
def test_no_edit_kill_or_rerun_gives_a_stale_result(tmp_path, monkeypatch, timed):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("script.py").write_text(SCRIPT)
    timed.noise = 0
    gpukit.bench(lambda: gpukit.random(1))  # The processes then inherit gpukit's own kernels.
    chance, digits = random.Random(0), dict.fromkeys(FILES, 1)

    def edit(name):
        """The size stays, and so do the times, as after `cp -p`."""
        digits[name] = chance.choice([digit for digit in (1, 2, 3) if digit != digits[name]])
        Path(name).write_text(FILES[name] % digits[name])
        os.utime(name, (0, 0))

    for name in FILES:
        edit(name)
    steps = [*FILES, None, None, None]
    chance.shuffle(steps)
    cache, reuses = tmp_path / "cache", []
    for name in steps:
        in_a_new_process(timed, cache, "out", kill_at=chance.choice([1, 2]))
        if name:
            edit(name)
        results, measured, remembered = in_a_new_process(timed, cache, "out")
        expected, *_ = in_a_new_process(timed, tmp_path / "empty", str(tmp_path / "empty"))
        shutil.rmtree(tmp_path / "empty")
        assert results == expected, name
        assert (0 in measured) == bool(name)
        reuses.append(remembered)
    assert reuses[1:] == [not name for name in steps[1:]]
