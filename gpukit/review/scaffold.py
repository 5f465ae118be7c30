"""Writing files for a user to edit: a new experiment, and copies of gpukit's notebooks."""

import ast
import functools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import nbformat

from gpukit import files
from gpukit.errors import UsageError
from gpukit.report import as_text
from gpukit.review import from_function, revisions
from gpukit.review.from_function import contenders_names, python_parameters
from gpukit.review.isolated import split_target

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("gpukit.review"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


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
        layout = from_function.describe(function, against, notebook)
        template = "from_call.txt" if "case_file" in layout else "from_function.txt"
        contents = {notebook: _racing(template, name, layout)}
        if "case_file" in layout:
            text = _TEMPLATES.get_template("python_case.txt").render(
                name=name, literal=json.dumps, **layout
            )
            contents[path.with_name(layout["case_file"])] = f"{text.strip()}\n".encode()
    if call is not None:
        layout = _describe_call(call, against, build, notebook)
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
    text = _TEMPLATES.get_template(template).render(
        name=name, text=as_text, literal=literal, **layout
    )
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


def _describe_call(
    target: str, against: Sequence[str], build: str | None, notebook: Path
) -> dict[str, Any]:
    """Return what the notebook's template needs to know of ``FILE:FUNCTION`` and its rivals."""
    here = notebook.resolve().parent
    functions = [split_target(each) for each in (*against, target)]
    targets = [f"{os.path.relpath(file, here)}:{function}" for file, function in functions]
    signatures = [python_parameters(f.read_text("utf-8-sig"), name) for f, name in functions]
    names = [_names(each) for each in signatures]
    sizes = [name for name in names[-1] if name != "seed"]
    if not sizes:
        raise UsageError(f"{target} must take a size, as in `def case(n, seed):`.")
    if any(sizes[0] not in each or ("seed" in each) != ("seed" in names[-1]) for each in names):
        raise UsageError(f"The functions must take the same parameters: {', '.join(names[-1])}.")
    given = signatures[-1]
    needed = names[-1][: len(given.args) - len(given.defaults)]

    sides = {"before": (targets[0], "before"), "after": (targets[0], "after")}
    if against:
        sides = {
            n: (t, "revision") for n, t in zip(contenders_names(targets), targets, strict=True)
        }
    repo = _repository(functions[-1][0], needed=bool(build) or not against)
    return {
        "target": targets[-1],
        "against": bool(against),
        "sides": sides,
        "repo": repo and os.path.relpath(repo, here),
        "build": build,
        "size": sizes[0],
        "takes_seed": "seed" in names[-1],
        "blanks": [name for name in needed if name not in (sizes[0], "seed")],
    }


def _names(parameters: ast.arguments) -> list[str]:
    return [each.arg for each in (*parameters.args, *parameters.kwonlyargs)]


def _repository(file: Path, needed: bool) -> Path | None:
    """Return the work tree that the command is given in, or else the one that holds the file."""
    for folder in (Path.cwd(), file.parent):
        try:
            return Path(revisions.revision(repo=folder))
        except UsageError:
            continue
    if needed:
        raise UsageError("Give this command in the git repository whose revisions are to be raced.")
    return None
