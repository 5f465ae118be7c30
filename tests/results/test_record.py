import json
import os
import subprocess
import sys

import pytest

from gpukit import files
from gpukit.cli import main
from gpukit.results.record import load, source_path


def test_a_record_comes_back_whole(made_up, tmp_path):
    record = made_up({1: 10, "é <b>": "wrong"})
    record.save(tmp_path / "r.json")
    assert load(tmp_path / "r.json") == record


def test_brackets_in_a_label_are_not_nesting(made_up, tmp_path):
    record = made_up({'\\"' + "[" * 99: 10, "\\": 10, "{" * 99: 10})
    record.save(tmp_path / "r.json")
    assert load(tmp_path / "r.json") == record


def test_replacing_a_record_keeps_the_earlier_one(made_up, tmp_path):
    first, second = made_up({1: 10}), made_up({1: 20})
    for record in (first, second, second):
        record.save(tmp_path / "r.json")
    assert [load(path) for path in (tmp_path / "earlier").iterdir()] == [first]


def test_a_full_disk_loses_nothing(made_up, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    record = made_up({1: 10})
    record.save(tmp_path / "r.json")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        made_up({1: 20}).save(tmp_path / "r.json")
    assert load(tmp_path / "r.json") == record
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["r.json"]


def test_a_kill_during_a_write_loses_nothing(made_up, tmp_path):
    record, path = made_up({1: 10}), tmp_path / "r.json"
    record.save(path)
    script = (
        "import os, pathlib, sys; from gpukit import files\n"
        "os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
        "files.write_atomically(pathlib.Path(sys.argv[1]), 'new')"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -9
    assert load(path) == record


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[" * 100_000, "nested more than the 32 deep"),
        (lambda text: text.replace('"seed": ', f'"x": {"[" * 32}{"]" * 32}, "seed": '), "nested"),
        (lambda text: text + " " * 2**26, "larger than the 64 MB"),
        (lambda text: json.dumps({"benchmarks": []}), "not a gpukit record"),
        (lambda text: text.replace('"version": 3', '"version": 4'), "version 4 is newer"),
        (lambda text: text.replace('"samples":[', '"samples":[-1,'), "damaged at cases.0"),
        (lambda text: text.replace('"timed"', '"wrong"'), "damaged at cases.0"),
    ],
)
def test_a_bad_record_gets_one_line_that_names_it(made_up, tmp_path, capsys, spoil, words):
    good, bad = tmp_path / "good.json", tmp_path / "bad one.json"
    made_up({1: 10}).save(good)
    bad.write_text(spoil(good.read_text()))
    with pytest.raises(SystemExit) as stop:
        main(["compare", str(good), str(bad)])
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and line.startswith(str(bad)) and words in line


def test_a_record_cannot_pull_other_files_into_a_report(tmp_path, monkeypatch):
    (tmp_path / "outside.cu").write_text("")
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    assert source_path("kernels/softmax/tuned.cu") == files.KERNELS / "softmax" / "tuned.cu"
    for label in ("../outside.cu", str(tmp_path / "outside.cu"), "pyproject.toml"):
        assert source_path(label) is None
