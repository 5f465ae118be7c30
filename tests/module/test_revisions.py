import shutil
from pathlib import Path

import nbformat
import pytest

import gpukit as package
from gpukit.device import timer
from gpukit.device.current import on_gpu
from gpukit.errors import UsageError
from gpukit.results.record import load
from gpukit.review import scaffold
from tests.measure.conftest import FakeTimer
from tests.test_cli import gpukit

SQUARE = """
#include "types.h"
__global__ void kernel(real* y, const real* x, int n) {
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = x[i] * x[i];
}
void square(real* y, const real* in, int n, cudaStream_t stream) { kernel<<<1, 32, 0, stream>>>(y, in, n); }
void rows(real* y, int* which, int rows, int columns, float eps) {}
"""  # noqa: E501
FILES = {"src/square.cu": SQUARE, "include/types.h": "typedef float real;", "notes.txt": "a"}


def test_a_revision_leaves_the_repository_as_it_is(git):
    first = git.commit({"a.txt": "one", ".gitattributes": "a.txt export-ignore"})
    git.commit({"a.txt": "two"})
    Path("a.txt").write_text("staged")
    git("add", "a.txt")
    Path("a.txt").write_text("edited")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    found = [
        (package.revision(n) / "a.txt").read_text() for n in (first[:7], "main~", "main", None)
    ]
    assert found == ["one", "one", "two", "edited"]
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    for name in ("nowhere", "--help", "HEAD:a.txt"):
        with pytest.raises(UsageError, match="has no revision"):
            package.revision(name)
    with pytest.raises(UsageError, match="not a git repository"):
        package.revision("main", repo="..")


def test_a_submodule_comes_at_its_own_commit(git):
    Path("lib").mkdir()
    git("-C", "lib", "init", "-q")
    for text in ("one", "two"):
        Path("lib/a.h").write_text(text)
        git("-C", "lib", "add", "-A")
        git("-C", "lib", "commit", "-qm", text)
        git("update-index", "--add", "lib")
        git("commit", "-qm", text)
    assert (package.revision("HEAD~") / "lib" / "a.h").read_text() == "one"


@pytest.mark.slow
@pytest.mark.parametrize("package_file", ["pkg/__init__.py", "pkg/no package.txt"])
def test_a_python_function_is_judged_with_its_own_revisions_imports(git, package_file):
    top = "from .sizes import A\nimport helper\ndef add(x): return x.get() + A + helper.C"
    git.commit(
        {package_file: "", "pkg/top.py": top, "pkg/sizes.py": "A = 10", "helper.py": "C = 1"}
    )
    Path("helper.py").write_text("C = 2")
    assert "FILL_IN in change_case.py" in gpukit("new", "change", "--from", "pkg/top.py:add").stdout
    case = Path("change_case.py")
    case.write_text(case.read_text().replace("FILL_IN", "gpukit.random(n, seed=seed)"))
    run = gpukit("run", "change.ipynb", "-p", "sizes", "64", "--out", "../out", "--strict")
    assert run.returncode == 1 and "WRONG: after" in run.stdout, run.stdout + run.stderr
    assert "+C = 2" in Path("../out/change.html").read_text()


def code_of(path):
    return [cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


@pytest.mark.slow
def test_a_pull_request_is_judged_with_no_edit(git):
    commit = git.commit(FILES)
    Path("src/square.cu").write_text(SQUARE.replace("<<<1, 32", "<<<1, 256") + "// </pre><b>\n")
    Path("notes.txt").write_text("not used")
    assert gpukit("new", "change", "--from", "src/square.cu:square").returncode == 0
    command = ["run", "change.ipynb", "-p", "before", "main", "-p", "sizes", "500", "--strict"]
    if not shutil.which("nvcc"):  # nothing has told the scaffold what `real` is
        Path("change.ipynb").write_text(Path("change.ipynb").read_text().replace("FILL_IN", "'f4'"))
    run = gpukit(*command)
    assert run.returncode == 0, run.stdout + run.stderr
    page, markdown = (Path(f"reports/runs/change.{end}").read_text() for end in ("html", "md"))
    assert f"main ({commit[:10]}), then work tree (on {commit[:10]})" in markdown
    assert "+++ work tree:src/square.cu" in page and "not used" not in page
    assert "</pre><b>" not in page and str(Path.cwd()) not in page

    Path("src/square.cu").write_text(SQUARE.replace("i < n", "i < n - 1"))
    run = gpukit(*command)
    assert run.returncode == 1 and "WRONG: after" in run.stdout


@pytest.mark.slow
def test_a_colleague_needs_only_the_notebook_and_the_record(git, tmp_path, monkeypatch, nvcc):
    commits = git.commit(FILES), git.commit({"src/square.cu": SQUARE + "// faster\n"})
    (notebook,) = scaffold.new_experiment("change", "src/square.cu:square")
    if not on_gpu():
        monkeypatch.setattr(timer, "timer", FakeTimer)
    parameters, sweep, claim = code_of(notebook)
    names = {"In": [parameters]}
    for cell in (parameters, "before, after, sizes = 'HEAD~', 'HEAD', [64, 999]", sweep, claim):
        exec(cell, names)
    record = load(Path("reports/runs/change.json"))
    assert [each.commit for each in record.revisions] == list(
        commits
    ) and "+// faster" in record.diff

    (elsewhere := tmp_path / "elsewhere").mkdir()
    for path in (notebook, Path("reports/runs/change.json")):
        shutil.copy(path, elsewhere)
    monkeypatch.chdir(elsewhere)
    bare = {"GPUKIT_DEVICE": "", "CUDA_VISIBLE_DEVICES": "", "PATH": ""}
    run = gpukit("run", "change.ipynb", "-p", "record", "change.json", **bare)
    assert run.returncode == 0 and "have changed" not in run.stdout, run.stderr
    assert "+// faster" in Path("reports/runs/change.html").read_text()


@pytest.mark.slow
def test_what_a_function_returns_is_compared_too(git):
    text = "__global__ void touch(float* x) {}\n"
    text += "float first(float* x, int n) { touch<<<1, 1>>>(x); return n; }\n"
    git.commit({"first.cu": text})
    Path("first.cu").write_text(text.replace("return n", "return n / 2"))
    assert gpukit("new", "change", "--from", "first.cu:first").returncode == 0
    run = gpukit("run", "change.ipynb", "-p", "before", "main", "-p", "sizes", "64", "--strict")
    assert run.returncode == 1 and "got 32.0, expected 64.0" in run.stdout, run.stdout + run.stderr


def test_what_cannot_be_guessed_is_left_to_fill_in(git):
    git.commit(FILES | {"add.py": "def add(x, y, block=64): ..."})
    for target, lines in {
        "src/square.cu:rows": ["rows = FILL_IN  # int rows", 'np.asarray(FILL_IN, "int32")'],
        "src/square.cu:kernel": ["function(y, x, n, grid=-(-n // 256), block=256)"],
    }.items():
        (notebook,) = scaffold.new_experiment(f"out/{target.partition(':')[2]}", target)
        text = code_of(notebook)[1]
        assert compile(text, "", "exec") and all(line in text for line in [*lines, 'repo=".."'])
    notebook, case = scaffold.new_experiment("out/add", "add.py:add")
    assert 'side("add_case.py:case", after)' in code_of(notebook)[1]
    assert compile(case.read_text(), "", "exec") and "args=[x, y]" in case.read_text()
    for target, words in {
        "src/square.cu": "FILE:FUNCTION",
        "src/cube.cu:cube": "no file",
        "src/square.cu:sqare": r"It has:\s+square\(",
        "add.py:sub": "It has: add",
    }.items():
        with pytest.raises(UsageError, match=words):
            scaffold.new_experiment("refused", target)
    assert not Path("refused.ipynb").exists()
