"""What the fingerprint covers, and what a record says of the code behind it."""

import subprocess
import sys
from pathlib import Path

import pytest

import gpukit
from gpukit import files, fingerprint
from gpukit.results.record import load


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("in_git", [False, True])
def test_every_file_of_the_project_counts_and_no_result_does(tmp_path, monkeypatch, in_git):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write(".gitignore", "data/\n.venv/")
    write("tracked.txt", "1")
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@b.c commit -qm first"
    subprocess.run(git if in_git else "true", shell=True, check=True)

    def changes(name, text):
        before = fingerprint.of_project([Path.cwd()], [Path("out")])
        write(name, text)
        return fingerprint.of_project([Path.cwd()], [Path("out")]) != before

    for name in ("tracked.txt", "new/untracked.json", "data/ignored.npy", ".env", "table.csv"):
        assert changes(name, "2") and changes(name, "3") and not changes(name, "3"), name
    results = ["out/x.txt", "a.ipynb", "mine.csv", "mine.json", "mine-0123456789/log.txt"]
    for name in [*results, "run.log", ".venv/x.py", ".tool/x.txt", "__pycache__/x.pyc"]:
        assert not changes(name, "sweep,n"), name


def test_the_environment_counts_but_the_terminal_does_not():
    first = fingerprint.of_software({"BLOCK": "1", "SSH_TTY": "1"})
    assert first == fingerprint.of_software({"BLOCK": "1", "SSH_TTY": "2", "SHLVL": "3"})
    assert first != fingerprint.of_software({"BLOCK": "2"})


def test_a_record_names_the_operations_behind_it(tmp_path, monkeypatch, timed):
    monkeypatch.chdir(tmp_path)
    lab = gpukit.Experiment("mine", {"source": "gpu", "out": "out"})
    lab.sweep("one", lambda: gpukit.Trial({"a": gpukit.softmax}, args=[gpukit.random((2, 8))]))
    lab.finish()
    record = load(Path("out/mine.json"))
    assert record.names_its_operations and not record.changed_sources()
    record.sources["gpukit/ops/softmax.py"] += " before an edit"
    assert record.changed_sources() == ["gpukit/ops/softmax.py"]


@pytest.mark.emulator
def test_no_hook_is_left_in_the_users_process(tmp_path):
    script = """
import sys
seen = []
sys.addaudithook(lambda event, _: event in ("sys.addaudithook", "sys.setprofile") and seen.append(event))
import gpukit
lab = gpukit.Experiment("mine", {"out": "out"})
lab.sweep("one", lambda: gpukit.Trial({"a": lambda: gpukit.random(4)}))
gpukit.revision(repo=sys.argv[1]) if sys.argv[1] else None
lab.finish()
assert not seen and not any("gpukit" in repr(each) for each in sys.meta_path if "editable" not in repr(each))
"""  # noqa: E501
    repo = files.ROOT if (files.ROOT / ".git").exists() else ""
    subprocess.run([sys.executable, "-c", script, repo], cwd=tmp_path, check=True)
