"""The commands that gpukit prints, by which a user can get a run's report again."""

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpukit import files
from gpukit.parameters import PATHS
from gpukit.revisions.paths import without_passwords, without_paths

if TYPE_CHECKING:  # It brings nbformat, which would delay every notebook's first cell by seconds.
    from gpukit.lab.notebooks import Notebook


def to_repeat(notebook: "Notebook", values: Mapping[str, Any]) -> str:
    """Return the command for a report's page. It names no folder of this machine."""
    bundled = notebook.path.parent == files.NOTEBOOKS
    words = ["gpukit", "run", notebook.name if bundled else notebook.path.name]
    for key, value in values.items():
        default = notebook.parameters[key].default
        if key not in PATHS and json.dumps(value) != json.dumps(default, default=repr):
            shown = without_paths(list(value) if isinstance(value, tuple) else value)
            words += _setting(key, shown)
    return shlex.join(words)


def to_measure_again(notebook: str, parameters: Mapping[str, Any]) -> str:
    """Return the command for a comment. ``parameters`` are as the record has them."""
    settings = [word for key, value in parameters.items() for word in _setting(key, value)]
    return shlex.join(["gpukit", "run", notebook, *settings])


def to_check_again(notebook: str, folder: Path) -> str:
    """A run under the emulator leaves no record, so its report needs another such run."""
    return shlex.join(["env", "GPUKIT_DEVICE=emulator", *_run_into(notebook, folder)])


def to_reanalyse(notebook: str, record: Path, settings: Mapping[str, Any]) -> str:
    """Return the command that makes a report of ``record``, in the record's own folder."""
    words = _run_into(notebook, record.parent) + _setting("record", os.path.relpath(record))
    for key, value in settings.items():
        words += ["--source", value] if key == "source" else _setting(key, value)
    return shlex.join(words)


def _run_into(notebook: str, folder: Path) -> list[str]:
    return ["gpukit", "run", notebook, "--out", os.path.relpath(folder)]


def _setting(key: str, value: Any) -> list[str]:
    return ["-p", key, without_passwords(value if isinstance(value, str) else json.dumps(value))]
