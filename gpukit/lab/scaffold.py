"""Writing files for a user to edit: a new experiment, and copies of gpukit's notebooks."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat

from gpukit import files
from gpukit.errors import UsageError
from gpukit.lab import from_call, from_function
from gpukit.report.markdown import as_text
from gpukit.report.templating import render


def new_experiment(
    target: str,
    function: str | None = None,
    call: str | None = None,
    against: Sequence[str] = (),
    build: str | None = None,
) -> list[Path]:
    """Write NAME.ipynb and NAME.cu, or the files that race a ``FILE:FUNCTION``, or nothing."""
    if function is not None and call is not None:
        raise UsageError("Give either --from or --call.")
    if build and call is None:
        raise UsageError("--build goes with --call.")
    if against and function is None and call is None:
        raise UsageError("--against goes with --from or --call.")
    path = Path(target.removesuffix(".ipynb"))
    name = path.name
    if not re.fullmatch(r"\w[\w .+-]*", name) or name == "index":
        raise UsageError(f"{name!r} cannot name an experiment: use letters, digits, _ and -.")
    if (files.NOTEBOOKS / f"{name}.ipynb").exists():
        raise UsageError(f"The name {name} is taken by one of gpukit's own notebooks.")
    templates = [files.KERNELS / "template" / f"experiment{end}" for end in (".ipynb", ".cu")]
    contents = {
        path.with_name(name + each.suffix): each.read_bytes().replace(b"NAME", name.encode())
        for each in templates
    }
    notebook = path.with_name(f"{name}.ipynb")
    if function is not None:
        layout = from_function.laid_out(function, against, notebook)
        template = "from_call.txt" if "case_file" in layout else "from_function.txt"
        contents = {notebook: _racing(template, name, layout)}
        if "case_file" in layout:
            text = render("python_case.txt", name=name, literal=json.dumps, **layout)
            contents[path.with_name(layout["case_file"])] = f"{text.strip()}\n".encode()
    if call is not None:
        layout = from_call.laid_out(call, against, build, notebook)
        contents = {notebook: _racing("from_call.txt", name, layout)}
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


def _racing(template: str, name: str, layout: dict[str, Any]) -> bytes:
    literal = functools.partial(json.dumps, ensure_ascii=False)
    text = render(template, name=name, text=as_text, literal=literal, **layout)
    question, *code = text.strip().split("\n%%\n")
    cells = [nbformat.v4.new_markdown_cell(question), *map(nbformat.v4.new_code_cell, code)]
    cells[1].metadata.tags = ["parameters"]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    return str(nbformat.writes(notebook)).encode()


def copy_notebooks(folder: Path) -> Path:
    """Copy the notebooks that the folder lacks. One that is there may have been edited."""
    files.require_writable(folder)
    for notebook in files.NOTEBOOKS.glob("*.ipynb"):
        if not (folder / notebook.name).exists():
            files.write_atomically(folder / notebook.name, notebook.read_bytes())
    return folder
