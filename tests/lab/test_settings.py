"""Which cell of a live notebook gives the parameters, and the command that finish() prints."""

import shlex
from pathlib import Path

import pytest

from gpukit.results.record import load
from tests.test_cli import notebook

BEGIN = 'import gpukit\nlab = gpukit.Experiment("mine", globals())'
PARAMETERS = 'n = 4\nsource = "gpu"\nrecord: str = ""\nout = "results"\ntoken = "secret"'


@pytest.fixture(autouse=True)
def session(tmp_path, monkeypatch):
    monkeypatch.setenv("JPY_SESSION_NAME", str(tmp_path / "Untitled.ipynb"))


def finish(cell):
    """Return the record's parameters, and the printed command."""
    command = cell("f", "lab.finish()").splitlines()[-1]
    return load(Path("results/mine.json")).parameters, " ".join(shlex.split(command))


@pytest.mark.parametrize("heading", ["", "# Parameters\n"])
@pytest.mark.parametrize("is_saved", [True, False])
def test_only_the_parameters_cell_gives_parameters(cell, timed, is_saved, heading):
    if is_saved:
        notebook(Path("Untitled.ipynb"), heading + PARAMETERS, BEGIN)
    cell("first", "import math\nout = None\nlimit = 3")
    cell("p", heading + PARAMETERS)
    cell("b", BEGIN)
    cell("later", "record = list(range(99))\ntile: int = 32\nout = [1]\nfor n in range(9): pass")
    cell("b", BEGIN)
    parameters, command = finish(cell)
    assert parameters == {"n": 4, "seed": 0, "cold": True} and cell.names["out"] == [1]
    assert command.endswith("--out results -p record results/mine.json --source recorded")


def test_an_edit_that_is_not_saved_counts(cell, timed):
    notebook(Path("Untitled.ipynb"), PARAMETERS, BEGIN)
    cell("p", PARAMETERS)
    cell("p", PARAMETERS.replace("n = 4", "n = 5; m = 6"))
    cell("b", BEGIN)
    assert finish(cell)[0] == {"n": 5, "m": 6, "seed": 0, "cold": True}


def test_the_command_names_the_notebook_after_a_rename(cell, timed):
    notebook(Path("Untitled.ipynb"), PARAMETERS, BEGIN)
    cell("p", PARAMETERS)
    cell("b", BEGIN)
    Path("Untitled.ipynb").rename("renamed.ipynb")
    notebook(Path("Untitled.ipynb"), "another = 1")
    assert finish(cell)[1].startswith("gpukit run renamed.ipynb --out results")


def test_the_command_sets_no_parameter_that_the_notebook_lacks(cell, timed):
    cell("p", "out = 'results'")
    cell("b", BEGIN)
    assert finish(cell)[1].endswith("gpukit run mine.ipynb --out results")
