"""Files for a user to edit: a new experiment, and copies of gpukit's notebooks."""

import re
from pathlib import Path

import nbformat

from gpukit import files
from gpukit.errors import UsageError

_QUESTION = """\
# {name}: is the change faster?

`{name}.cu` holds a kernel before and after a change. Both are checked against NumPy, and then \
raced beside a copy of as many bytes."""

_PARAMETERS = """\
from gpukit.parameters import NonEmpty, Size

sizes: NonEmpty[Size] = [10_000, 100_000, 1_000_000, 4_000_000]  # elements
source: str = "auto"  # gpu, recorded, or auto
record: str = ""  # a record to re-analyse in place of measuring
seed: int = 0  # for the inputs and the order of samples"""

_SWEEP = """\
import numpy as np

import gpukit

lab = gpukit.Experiment("{name}", globals())
kernels = {{name: gpukit.Kernel("{name}.cu", name) for name in ("before", "after")}}


def setup(n, seed):
    host = np.random.default_rng(seed).standard_normal(n, np.float32)
    x, y = gpukit.to_device(host), gpukit.empty(n)

    def run(name):
        kernels[name](x, y, n, grid=256, block=256)
        return y

    reference = host.astype(np.float64) ** 2 + 1
    contenders = {{"before": lambda: run("before"), "after": lambda: run("after")}}
    return gpukit.Trial(contenders, gpukit.matches(reference), nbytes=x.nbytes + y.nbytes)


results = lab.sweep("sizes", setup, n=sizes)"""

_CLAIM = """\
lab.show(results.plot, "n")
lab.show(results.table)
lab.claim(
    "The change is faster at the largest size.",
    lambda: results.speedup("after", over="before", n=max(sizes)),
    above=1,
)
lab.finish()"""


def new_experiment(target: str) -> list[Path]:
    """Write NAME.ipynb and NAME.cu, or neither."""
    path = Path(target.removesuffix(".ipynb"))
    name = path.name
    if not re.fullmatch(r"\w[\w .+-]*", name) or name == "index":
        raise UsageError(f"{name!r} cannot name an experiment: use letters, digits, _ and -.")
    if (files.NOTEBOOKS / f"{name}.ipynb").exists():
        raise UsageError(f"The name {name} is taken by one of gpukit's own notebooks.")
    cells = [
        nbformat.v4.new_markdown_cell(_QUESTION.format(name=name)),
        nbformat.v4.new_code_cell(_PARAMETERS, metadata={"tags": ["parameters"]}),
        nbformat.v4.new_code_cell(_SWEEP.format(name=name)),
        nbformat.v4.new_code_cell(_CLAIM),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    contents = {
        path.with_name(f"{name}.ipynb"): nbformat.writes(notebook).encode(),
        path.with_name(f"{name}.cu"): (files.KERNELS / "template" / "experiment.cu").read_bytes(),
    }
    if taken := next((each for each in contents if each.exists() or each.is_symlink()), None):
        raise UsageError(f"{taken} is already there: choose another name.")
    files.require_writable(path.parent)
    try:
        for each, content in contents.items():
            files.write_atomically(each, content)
    except OSError:
        for each in contents:
            each.unlink(missing_ok=True)
        raise
    return list(contents)


def copy_notebooks(folder: Path) -> None:
    """Those that the folder lacks. One that is there may have been edited, and stays as it is."""
    files.require_writable(folder)
    for notebook in files.NOTEBOOKS.glob("*.ipynb"):
        if not (folder / notebook.name).exists():
            files.write_atomically(folder / notebook.name, notebook.read_bytes())
