"""The commands that gpukit prints, by which a user can get a run's report again."""

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpukit import files
from gpukit.device.current import emulator_requested
from gpukit.parameters import PATHS
from gpukit.paths import without_passwords


def to_measure_again(notebook: str, parameters: Mapping[str, Any]) -> str:
    """Return the command for a comment. ``parameters`` are as the record has them."""
    settings = [word for key, value in parameters.items() for word in _setting(key, value)]
    return shlex.join(["gpukit", "run", notebook, *settings])


def to_report(notebook: Path, folder: Path, parameters: Mapping[str, Any]) -> str:
    """Return the command that writes a run's report into ``folder``.

    It is to be run in the notebook's own folder, and its paths start there.
    """
    is_bundled = not notebook.exists() and (files.NOTEBOOKS / notebook.name).exists()
    words = ["gpukit", "run", notebook.stem if is_bundled else notebook.name]
    if emulator_requested() and "record" not in parameters:
        words = ["env", "GPUKIT_DEVICE=emulator", *words]
    words += ["--out", os.path.relpath(folder, notebook.parent)]
    for key, value in parameters.items():
        value = os.path.relpath(value, notebook.parent) if key in PATHS and value else value
        words += ["--source", value] if key == "source" else _setting(key, value)
    return shlex.join(words)


def _setting(key: str, value: Any) -> list[str]:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return ["-p", key, without_passwords(text)]
