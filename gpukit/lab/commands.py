"""The commands that gpukit prints, by which a user can get a run's report again."""

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpukit.paths import without_passwords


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
