"""What a run writes can be shared: it has no untracked file's contents, and no URL's password."""

import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

import gpukit
from gpukit.errors import UsageError
from gpukit.lab import export
from gpukit.paths import in_code, without_passwords, without_paths

BENCH = """import gpukit, op
def case(n):
    x = gpukit.random(n)
    return lambda: op.FACTOR * x.get()
"""
URL = "https://me:hunter2@example.invalid/simple"


def gpukit_does(*words):
    command = [sys.executable, "-m", "gpukit", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr


def written(folder):
    """Return each file's text. Highlighting may have split a word."""
    paths = (path for path in Path(folder).iterdir() if path.is_file())
    return {path.name: re.sub(r"</?span[^>]*>", "", path.read_text()) for path in paths}


def write_notebook(*sources):
    cells = [nbformat.v4.new_code_cell(each) for each in sources]
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), "mine.ipynb")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"pip install -i {URL} .", "pip install -i https://***@example.invalid/simple ."),
        ("git+https://token@host/a/b.git@v1", "git+https://***@host/a/b.git@v1"),
        ("https://me:a/b+c@host/a.git@v1", "https://***@host/a.git@v1"),
        ("https://me@corp:p@ss@host:8080/a", "https://***@host:8080/a"),
        ('["redis://:one@a","ftp://b:two@c"]', '["redis://***@a","ftp://***@c"]'),
        (
            "https://host/a.whl?v=1&private_token=glpat-x1",
            "https://host/a.whl?v=1&private_token=***",
        ),
        ("HF_TOKEN=hf_abcdef A_KEY='sk-abcdef' make", "HF_TOKEN=*** A_KEY='***' make"),
        ("HF_TOKEN=$HF_TOKEN MAX_TOKEN=131072 f(pad_token=tokenizer.eos)", None),
        ("ssh://git@host/a.git", None),
        ("https://host:8080/a@v1, https://host/@me and me@host", None),
        ('["https://host:80","me@host"]', None),
    ],
)
def test_a_url_loses_its_password_and_nothing_else(text, shown):
    shown = shown or text
    assert without_passwords(text) == without_passwords(shown) == shown
    assert in_code(text) == without_paths(text) == shown


def test_a_command_for_reanalysis_has_no_password():
    command = export.to_report(Path("mine.ipynb"), Path("out"), {"indexes": [URL]})
    assert "https://***@example.invalid" in command and "hunter2" not in command


@pytest.mark.slow
def test_a_failed_build_shows_tracked_changes_and_no_secret(git):
    Path("linked.sh").symlink_to("env.sh")
    git.commit({"op.py": "FACTOR = 2", "gone.py": "GONE = 1", "once.cfg": "", "bench.py": BENCH})
    git("rm", "-q", "gone.py")
    git("rm", "-q", "--cached", "once.cfg")
    Path("op.py").write_text("FACTOR = 1 + 1")
    Path(".streamlit").mkdir()
    secrets = ["env.sh", ".streamlit/secrets.toml", "once.cfg"]
    for name in secrets:
        Path(name).write_text("TOKEN='swordfish'")
    # The second line is cut short between the password and its @.
    build = f"echo {URL}; echo {'x' * 280} {URL}; test -f gone.py || ! "
    build += "(cat env.sh; . ./env.sh; echo $TOKEN)"
    gpukit_does("new", "change", "--call", "bench.py:case", "--build", build)
    printed = gpukit_does("run", "change.ipynb", "-p", "sizes", "8", "--out", "../out")

    texts = written("../out") | {"terminal": printed}
    assert [name for name, text in texts.items() if re.search("hunter2|swordfish", text)] == []
    assert "`echo https://***@example.invalid/simple;" in printed
    page = texts["change.html"]
    assert "+FACTOR = 1 + 1" in page and "-GONE = 1" in page
    assert all(f"work tree:{name} is untracked" in page for name in secrets)


@pytest.mark.emulator
def test_a_compilers_error_in_an_untracked_file_is_kept_without_the_line(git):
    git.commit({"fill.cu": '#include "key.h"\n__global__ void fill(float* y) { *y = 1; }'})
    Path("key.h").write_text('const char* key = "swordfish" + misspelt_name;')

    def setup():
        fill, y = gpukit.Kernel("fill.cu", "fill"), gpukit.empty(1)
        return gpukit.Trial({"fill": lambda: fill(y, grid=1, block=1)})

    note = gpukit.Experiment("mine", {"out": "../out"}).sweep("one", setup).one()["fill"].note
    assert "key.h:1" in note and "misspelt_name" in note and "swordfish" not in note


@pytest.mark.slow
def test_a_report_shows_a_kernel_once_git_tracks_it(git):
    Path("k[1].cu").write_text("__global__ void fill(float* y) { *y = 1; }  // swordfish")
    git.commit({"k1.cu": ""})
    git("rm", "-q", "--cached", ":(literal)k[1].cu")
    sweep = """import gpukit
lab = gpukit.Experiment("mine", globals())
def setup():
    fill, y = gpukit.Kernel("k[1].cu", "fill"), gpukit.empty(1)
    return gpukit.Trial({"fill": lambda: (fill(y, grid=1, block=1), y)[1]}, gpukit.matches([1.0]))
lab.sweep("one", setup)
lab.finish()"""
    write_notebook('index = ""', sweep)
    run = ["run", "mine.ipynb", "--no-sanitize", "-p", "index", URL, "--out", "../out"]
    printed = gpukit_does(*run)
    texts = written("../out") | {"terminal": printed}
    assert [name for name, text in texts.items() if re.search("hunter2|swordfish", text)] == []
    assert "their contents are left out: k[1].cu" in texts["mine.html"]
    git("add", "-A")
    gpukit_does(*run)
    assert "swordfish" in written("../out")["mine.html"]


@pytest.mark.slow
def test_a_notebook_that_fails_leaves_no_password(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_notebook('index = ""', "raise OSError(f'{index} is down')")
    printed = gpukit_does("run", "mine.ipynb", "-p", "index", URL, "--out", "out")
    for text in (printed, written("out")["mine.failed.ipynb"]):
        assert "https://***@example.invalid/simple is down" in text and "hunter2" not in text


@pytest.mark.parametrize("depth", ["1", "2"])
def test_a_shallow_clone_is_refused_until_the_base_is_fetched(git, tmp_path, depth):
    git.commit({"a": "base"})
    git("checkout", "-qb", "feature")
    git.commit({"a": "one"})
    git.commit({"a": "two"})
    git("checkout", "-q", "main")
    clone = tmp_path / "clone"
    git("clone", "-q", "--depth", depth, "-b", "feature", Path.cwd().as_uri(), clone)
    with pytest.raises(UsageError, match=r"shallow clone.*Fetch the base") as refusal:
        gpukit.revision("merge-base", clone)
    assert (gpukit.revision("HEAD", clone) / "a").read_text() == "two"
    subprocess.run(str(refusal.value).split("`")[1], shell=True, cwd=clone, check=True)
    assert (gpukit.revision("merge-base", clone) / "a").read_text() == "base"
