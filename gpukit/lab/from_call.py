"""Reading a user's function, for the notebook that ``gpukit new --call`` writes."""

import ast
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpukit import revisions
from gpukit.errors import UsageError
from gpukit.lab.from_function import contenders_names, python_parameters
from gpukit.measure.isolation.side import split_target


def laid_out(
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
