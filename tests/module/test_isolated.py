"""Revisions that are built by their own command, and raced in processes of their own."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import gpukit
from gpukit.device.current import on_gpu
from gpukit.errors import UsageError
from gpukit.measure.race import verify
from tests.measure.conftest import clock  # noqa: F401

# The project has a compiled part, with the same names in every revision.
FACTOR = "float factor(void) { return %s; }\n"
PACKAGE = '''import ctypes, pathlib, gpukit
_library = ctypes.CDLL(str(pathlib.Path(__file__).with_name("libfactor.so")))
_library.factor.restype = ctypes.c_float
_scale = gpukit.Kernel("""__global__ void scale(float* y, const float* x, float by, int n) {
  if (int i = blockIdx.x * 64 + threadIdx.x; i < n) y[i] = by * x[i]; }""", "scale")
def scale(x):
    y = gpukit.empty(x.shape)
    _scale(y, x, _library.factor(), x.size, grid=-(-x.size // 64), block=64)
    return y
'''
BUILD = 'cp -r mine "$GPUKIT_SITE" && cc -shared -fPIC factor.c -o "$GPUKIT_SITE/mine/libfactor.so"'
BENCH = """import ctypes, itertools, os, sys, time
import numpy as np
import gpukit

def case(n, seed):
    import mine
    x = gpukit.to_device(np.random.rand(n).astype("float32"))
    return lambda: mine.scale(x)

def unseeded(n):
    x = gpukit.to_device(np.random.default_rng().random(n))
    return lambda: np.sort(x.get())

def troubled(n, how):
    x, calls, kept = gpukit.random(n), itertools.count(), []
    def work(x):
        late = next(calls) > 2
        if how == "hangs" and late:
            ctypes.PyDLL(None).sleep(1000)
        if how == "aborts" and late:
            os.write(2, b"the last words\\n"), os.abort()
        if how == "raises":
            1 / 0
        if how == "caches":
            kept[:] = kept or [np.exp(x.get())]
            return kept[0].copy()
        if how == "caches a part":
            kept[:] = kept or [np.exp(x.get()[:5]).tolist()]
            return np.r_[np.float32(kept[0]), np.exp(x.get()[5:])]
        if how == "faults":
            gpukit.Kernel("__global__ void f() { *(int*)8 = 1; }", "f")(grid=1, block=1)
        return np.exp(x.get())
    return gpukit.Trial({how: work}, args=(x,))

KEPT = []
def closure(n, caches):
    x = gpukit.random(n)
    def work():
        KEPT[:] = KEPT if caches and KEPT else [np.exp(x.get())]
        return KEPT[0].copy()
    return work

def in_place(n):
    x = gpukit.random(n)
    return gpukit.Trial({"work": lambda: gpukit.softmax(x, out=x)}, inputs=[x])

def importing(n, folder, name):
    sys.path.insert(0, folder)
    __import__(name)
    return in_place(n)
"""


@pytest.fixture
def project(git, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUKIT_DEVICE", os.environ.get("GPUKIT_DEVICE", "cuda"))
    git.commit({"mine/__init__.py": PACKAGE, "factor.c": FACTOR % 2, "note.py": f"# {tmp_path}"})
    Path("bench.py").write_text(BENCH)
    return git


def raced(contenders, check="before"):
    if on_gpu():
        return gpukit.race(contenders, check=check, budget=0.05)
    return verify(gpukit.Trial(contenders, check))[0]


def results(race):
    return [race[name].result for name in race.contenders]


def sides(build=BUILD, function="case"):
    revisions = {"before": gpukit.revision("main"), "after": gpukit.revision()}
    return {n: gpukit.isolated(f"bench.py:{function}", r, build) for n, r in revisions.items()}


def test_two_builds_do_not_mix_and_an_edit_is_built_again(project, tmp_path):
    both = sides(f"{BUILD} && echo >> '{tmp_path}'/builds")
    for factor, result, builds in (("1 + 1", "right", 2), ("1 + 1", "right", 2), (3, "wrong", 3)):
        Path("factor.c").write_text(FACTOR % factor)
        race = raced({name: side(n=100) for name, side in both.items()})
        assert results(race) == ["right", result]
        assert len((tmp_path / "builds").read_text()) == builds
    assert race.inputs == "x 100 float32" and race["before"].function == "bench.py:case"
    assert project("status", "--porcelain", "--ignored").split() == [
        "M",
        "factor.c",
        "??",
        "bench.py",
    ]


def test_a_failed_build_shows_its_own_words(project):
    Path("factor.c").write_text(FACTOR % "no_such_name")
    in_colour = f"printf '\\033[31mred\\033[0m\\n'; {BUILD}"
    race = raced({name: side(n=100) for name, side in sides(in_colour).items()})
    assert "\nred\n" in race["after"].note
    assert results(race) == ["right", "failed"] and "no_such_name" in race["after"].note


def test_a_missing_program_is_not_buried_under_a_traceback(project):
    race = raced({"one": sides("./no_such_program; seq 40; exit 1")["before"](n=9)}, None)
    assert "no_such_program" in race["one"].note.partition("\n")[2]


def test_a_build_that_fails_is_not_repeated_by_one_who_waited_for_it(project, tmp_path):
    command = f"echo >> '{tmp_path}'/tries; sleep 0.1; exit 3"
    for count, tries in ((2, 1), (1, 2)):  # A later run tries again.
        sides = [gpukit.isolated("bench.py:case", gpukit.revision(), command) for _ in range(count)]
        race = raced({str(n): side(n=9) for n, side in enumerate(sides)}, None)
        assert all("status 3" in race[name].note for name in race.contenders)
        assert len((tmp_path / "tries").read_text()) == tries


def test_a_side_in_trouble_is_a_row_and_the_rest_go_on(project):
    side = gpukit.isolated("bench.py:troubled", timeout=8 if on_gpu() else 4)
    notes = {
        "hangs": "it hung",
        "aborts": "by SIGABRT. the last words",
        "raises": "ZeroDivisionError",
        "faults": "illegal memory access",
        "caches": "does not follow its input",
        "caches a part": "does not follow its input",
    }
    race = raced({how: side(n=50, how=how) for how in ("before", *notes, "fine")})
    assert results(race) == ["right", *["failed"] * 4, "wrong", "wrong", "right"]
    assert all(words in race[how].note for how, words in notes.items())
    assert results(raced({how: side(n=60, how=how) for how in ("before", "fine")})) == ["right"] * 2


def test_a_closure_gets_other_inputs_from_another_seed(project):
    side = gpukit.isolated("bench.py:closure")
    race = raced({n: side(n=50, caches=n == "caches") for n in ("before", "fine", "caches")})
    assert results(race) == ["right", "right", "wrong"]
    assert "on these inputs" not in race["fine"].note
    assert race["caches"].reason == "ignores_input"


MADE_UP_TIMES = f"""import sys
sys.path.append({str(Path(__file__).parents[2])!r})
import gpukit
from gpukit.device import timer
from tests.measure.conftest import FakeTimer
clock = FakeTimer()
clock.noise = 0
timer.timer = lambda: clock

def case(us):
    x = gpukit.random(8)
    return lambda: clock.takes(us, 2 * x.get())
"""


@pytest.mark.emulator
def test_an_interval_between_processes_allows_for_their_offset(project, clock):  # noqa: F811
    Path("made_up.py").write_text(MADE_UP_TIMES)
    one, other = (gpukit.isolated("made_up.py:case") for _ in range(2))
    for before, after, differ in ((8.5, 8, False), (102, 100, True)):
        race = gpukit.race({"before": one(us=before), "after": other(us=after)}, check="before")
        speedup = race.speedup("after", over="before")
        assert results(race) == ["right", "right"]
        assert speedup.value == pytest.approx(before / after) and (speedup.low > 1) == differ


def test_inputs_that_differ_are_refused_although_results_might_agree(project):
    side = gpukit.isolated("bench.py:unseeded")
    with pytest.raises(UsageError, match="got different inputs: `x` differs"):
        raced({"before": side(n=9), "after": side(n=9)}, None)


def test_a_remote_beside_a_local_contender_and_work_in_place(project):
    side = gpukit.isolated("bench.py:in_place")
    for check in ("local", "remote"):
        np.random.seed(0)
        x = gpukit.random(40)
        works = {"local": lambda x=x: gpukit.softmax(x), "remote": side(n=40)}
        assert results(raced(works, check)) == ["right", "right"]
    with pytest.raises(UsageError, match="give it to race"):
        raced({"wrapped": lambda: side(n=40)()}, None)


@pytest.mark.parametrize("where", ["work tree", "installed"])
def test_code_from_elsewhere_is_refused(project, tmp_path, where):
    folder = Path.cwd() if where == "work tree" else tmp_path / "site-packages"
    folder.mkdir(exist_ok=True)
    (folder / "note.py").write_text("# changed")
    side = sides(None, "importing")["before"]
    with pytest.raises(UsageError, match=f"s the {where}.*note.py in place of its own"):
        raced({"before": side(n=9, folder=str(folder), name="note")})


@pytest.mark.parametrize(("stage", "stop"), [("build", signal.SIGINT), ("call", signal.SIGKILL)])
def test_no_process_is_left_behind(project, stage, stop):
    build = f"touch '{Path.cwd()}'/started; sleep 1000 & sleep 1000" if stage == "build" else None
    Path("bench.py").write_text(
        "import ctypes, pathlib\ndef case():\n"
        f"    pathlib.Path({str(Path.cwd())!r}, 'started').touch(); ctypes.PyDLL(None).sleep(1000)"
    )
    script = f"""import gpukit, signal
from gpukit.measure.race import verify
signal.signal(signal.SIGINT, signal.default_int_handler)
verify(gpukit.Trial({{"a": gpukit.isolated("bench.py:case", gpukit.revision(), {build!r})()}}))"""
    parent = psutil.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL)
    while not Path("started").exists():
        assert parent.poll() is None
        time.sleep(0.05)
    children = parent.children(recursive=True)
    parent.send_signal(stop)
    _, alive = psutil.wait_procs([parent, *children], timeout=4)
    assert len(children) >= 2 and all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def gpukit_does(*words):
    command = [sys.executable, "-m", "gpukit", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.slow
def test_from_one_function_and_one_command_to_a_comment(project):
    assert not gpukit_does("new", "change", "--call", "bench.py:case", "--build", BUILD).returncode
    run = ["run", "change.ipynb", "--strict", "-p", "before", "main", "-p", "sizes", "100,200"]
    Path("README.md").write_text("Only the words have changed.")
    done = gpukit_does(*run)
    assert done.returncode == 1 and "NO CHANGE" in done.stdout, done.stdout + done.stderr

    Path("factor.c").write_text(FACTOR % "1 + 1; } int more(void) { return 1")
    done = gpukit_does(*run)
    assert done.returncode == 0, done.stdout + done.stderr
    comment = Path("reports/runs/change.md").read_text()
    commit = project("rev-parse", "main")[:10]
    assert "Function: bench.py:case." in comment and "| n 200 | x 200 float32 |" in comment
    assert (
        f"gpukit run change.ipynb -p before {commit} -p after '' -p sizes '[100, 200]'" in comment
    )
    assert "int more" in Path("reports/runs/change.html").read_text().replace("</span>", "")


@pytest.mark.slow
@pytest.mark.parametrize("way", ["--from", "--call"])
def test_two_functions_of_one_tree(project, way):
    launcher = """void %s(float* y, const float* x, int n) { scale<<<1, n>>>(y, x, %d); }\n"""
    kernel = "__global__ void scale(float* y, const float* x, int by) { y[threadIdx.x] = by * x[threadIdx.x]; }\n"  # noqa: E501
    Path("two.cu").write_text(kernel + "".join(launcher % each for each in FUNCTIONS.items()))
    python = "def %s(n):\n    x = gpukit.random(n)\n    return lambda: %d * x.get()\n"
    Path("two.py").write_text("import gpukit\n" + "".join(python % e for e in FUNCTIONS.items()))
    file = "two.cu" if way == "--from" else "two.py"
    rivals = ["--against", f"{file}:naive", "--against", f"{file}:broken"]
    assert not gpukit_does("new", "two", way, f"{file}:tuned", *rivals).returncode
    done = gpukit_does("run", "two.ipynb", "--strict", "--no-sanitize", "-p", "sizes", "64")
    problems = [line for line in done.stdout.splitlines() if line[:5].isupper() and line[0] != " "]
    assert len(problems) == 1 and "WRONG: broken is wrong" in problems[0], done.stdout + done.stderr


FUNCTIONS = {"naive": 2, "tuned": 2, "broken": 3}
