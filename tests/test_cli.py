import copy
import json
import os
import subprocess
import sys

import nbformat
import pytest

from gpukit import files
from gpukit.cli import main
from gpukit.run import execution, notebooks


def gpukit(*arguments, **environment):
    command = [sys.executable, "-m", "gpukit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def in_view(page):
    """Return the text of a parsed page that a reader sees without opening a fold."""
    body = copy.copy(page.body)
    for hidden in body.select("details > :not(summary), script"):
        hidden.extract()
    return body.get_text()


def notebook(path, *cells, tags=("parameters",)):
    made = [nbformat.v4.new_code_cell(cell) for cell in cells]
    made[0].metadata.tags = list(tags)
    nbformat.write(nbformat.v4.new_notebook(cells=made), path)
    return path


@pytest.mark.slow
def test_a_case_that_was_not_recorded_is_refused_with_those_that_were(tmp_path):
    options = ["--source", "recorded", "-p", "batch_sizes", "7", "--out", tmp_path]
    run = gpukit("run", "maxout_parallelism", *options)
    assert run.returncode == 1 and "batch 7" in run.stderr and "batch: 64, 256, 1024" in run.stderr
    assert not list(tmp_path.iterdir())


def test_a_users_notebook_runs_in_this_python_and_its_text_stays_text(tmp_path):
    decoy = tmp_path / "jupyter" / "kernels" / "python3"
    decoy.mkdir(parents=True)
    spec = {"argv": ["false"], "display_name": "decoy", "language": "python"}
    (decoy / "kernel.json").write_text(json.dumps(spec))
    mine = notebook(
        tmp_path / "à moi.ipynb",
        'label: str = ""\nsizes: list[int] = [1]',
        "import sys, gpukit\nfrom gpukit.results.statistics import Estimate\n"
        "lab = gpukit.Experiment('à moi', globals())\n"
        "print(sys.prefix.encode().hex(), label, sum(sizes))\n"
        "lab.claim(label, lambda: Estimate(2, 2, 2), about=2, on=label)\nlab.finish()",
    )
    label = "<b>x</b></script>'$(y)"
    (tmp_path / "p.yaml").write_text("sizes: [2, 3]\nlabel: overridden\n")
    options = ["-f", tmp_path / "p.yaml", "-p", "label", label, "--out", tmp_path / "out"]
    run = gpukit("run", mine, *options, JUPYTER_PATH=str(tmp_path / "jupyter"))
    assert run.returncode == 0, run.stderr
    page, index = ((tmp_path / "out" / name).read_text() for name in ("à moi.html", "index.html"))
    assert f"{sys.prefix.encode().hex()} &lt;b&gt;x&lt;/b&gt;&lt;/script&gt;&#39;$(y) 5" in page
    assert "&lt;b&gt;x" in index and "<b>x" not in page + index


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run softmax_dim", "Did you mean softmax_dims?"),
        ("run maxout_parallelism -p batch_size 1", "Did you mean batch_sizes?"),
        ("run maxout_parallelism -p batch_sizes many", "batch_sizes cannot be 'many'"),
        ("run maxout_parallelism -p batch_sizes 64,0", "greater than or equal to 1"),
        ("run maxout_parallelism -p pieces -1", "parameter pieces"),
        ("run maxout_parallelism -p shapes 4,5", "shapes cannot be '4,5'"),
        ("run maxout_parallelism -p dtype half", "'float16' or 'bfloat16'"),
        ("run softmax_dims -p volume 4,5", "volume cannot be '4,5'"),
        ("run layernorm_block_size -p block_sizes []", "at least 1 item"),
        ("run twice.ipynb -p n 3", "sets n again"),
        ("run twice.ipynb -p m 3", "outside its first parameters cell"),
        ("run own.ipynb --source gpu", "no parameter `source`"),
        ("run own.ipynb --out notes", "own.md is not gpukit's"),
        ("run maxout_parallelism -p source disk", "no source called 'disk'"),
        ("run maxout_parallelism -f nowhere.yaml", "nowhere.yaml"),
        ("run maxout_parallelism -p record nowhere.json", "nowhere.json"),
        ("run own.ipynb --out file/below", "Cannot write"),
        ("run untagged.ipynb", "no cell tagged `parameters`"),
        ("run file", "not a readable Jupyter notebook"),
        ("new own", "own.ipynb is already there"),
        ("new softmax_dims", "is taken"),
        ("new a;b", "cannot name"),
        ("new file/below", "Cannot write"),
        ("run own.ipynb --out .", "would overwrite"),
        ("run own.ipynb --source recorded", "no parameter `source`"),
    ],
)
def test_wrong_usage_gets_one_line_and_changes_nothing(
    tmp_path, monkeypatch, capsys, arguments, words
):
    monkeypatch.chdir(tmp_path)
    notebook(tmp_path / "untagged.ipynb", "n = 1", tags=())
    notebook(tmp_path / "own.ipynb", "n = 1")
    notebook(tmp_path / "twice.ipynb", "n = 1", "n = 2; m = 1")
    (tmp_path / "file").write_text("text")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "own.md").write_text("### My notes")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 2 and words in line
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_notebook_without_a_record_does_not_stop_the_others(tmp_path, monkeypatch, capsys):
    ran, name = [], "maxout_parallelism.json"
    (tmp_path / name).write_bytes((files.PUBLISHED / name).read_bytes())
    monkeypatch.setattr(files, "PUBLISHED", tmp_path)
    monkeypatch.setattr(execution, "run", lambda notebook, *_, **__: ran.append(notebook.name))
    with pytest.raises(SystemExit) as stop:
        main(["run", "--source", "recorded", "--out", str(tmp_path / "out")])
    assert (stop.value.code, ran) == (0, ["maxout_parallelism"])
    assert "Leaving out softmax_dims" in capsys.readouterr().out


def test_the_atlas_runs_only_when_it_is_named(tmp_path):
    def planned(*names):
        plans, _ = notebooks.prepare(names, {"source": "recorded"}, tmp_path)
        return [notebook.name for notebook, _ in plans]

    assert len(planned()) == 5 and "shape_atlas" not in planned()
    assert planned("shape_atlas") == ["shape_atlas"]


def test_list_and_doctor():
    assert "batch_sizes = [64," in gpukit("list").stdout
    doctor = gpukit("doctor", CUDA_VISIBLE_DEVICES="")
    assert (
        doctor.returncode == 1
        and "MISSING" in doctor.stdout
        and "--source recorded" in doctor.stdout
    )


@pytest.mark.parametrize("name", notebooks.bundled())
def test_notebooks_are_stored_without_outputs(name):
    cells = nbformat.read(notebooks.find(name).path, 4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.emulator
@pytest.mark.slow
def test_strict_fails_when_no_contender_could_run(tmp_path):
    code = """import gpukit
lab = gpukit.Experiment("mine", globals())
lab.sweep("all", lambda: gpukit.Trial({"peer": lambda: gpukit.peers.library("absent")}))
lab.finish()"""
    mine = notebook(tmp_path / "mine.ipynb", "", code)
    run = gpukit("run", mine, "--strict", "--out", tmp_path / "out")
    assert run.returncode == 1 and "no contender could run" in run.stdout, run.stderr
