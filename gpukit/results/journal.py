"""The cases of a run that has not finished, so that the same command can carry on from them."""

import functools
import hashlib
import json
import os
import site
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from pydantic import BaseModel, ValidationError

from gpukit.results.record import Case, Record, hash_of


class _Entry(BaseModel):
    case: Case
    sources: dict[str, str]
    code: str  # a digest of the notebook's cells that had been run
    modules: dict[str, int]  # the Python that was loaded, with its modification times


def _modified(path: str) -> int:
    try:
        return Path(path).stat().st_mtime_ns
    except OSError:
        return 0


_as_loaded = functools.cache(_modified)  # a later edit does not change what this process runs


def _loaded_python() -> dict[str, int]:
    """The script and each module. Installed ones count as one: installing changes their folder."""
    installed = (*site.getsitepackages(), site.getusersitepackages())
    modules = (each for each in list(sys.modules.values()) if isinstance(each, ModuleType))
    paths = (object.__getattribute__(each, "__dict__").get("__file__") for each in modules)
    libraries = (*installed, sysconfig.get_path("stdlib"))
    own = [path for path in paths if isinstance(path, str) and not path.startswith(libraries)]
    return {path: _as_loaded(path) for path in (*installed, *own)}


class Journal:
    """A line for each finished case. Other parameters, or another GPU, get another file."""

    def __init__(self, folder: Path, record: Record, cells: Sequence[str]) -> None:
        run = record.model_dump(mode="json", include={"version", "machine", "parameters", "seed"})
        digest = hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()[:12]
        self._path = folder / f".{record.notebook}.{digest}.unfinished"
        self._cells = cells  # IPython's own list, which grows as the notebook runs
        self._entries: dict[str, _Entry] = {}
        _loaded_python()
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            try:
                entry = _Entry.model_validate_json(line)
            except ValidationError:
                continue  # the line that was being written when the run was killed
            self._entries[entry.case.key] = entry

    @property
    def _code(self) -> str:
        return hashlib.sha256(json.dumps(sorted(set(self._cells))).encode()).hexdigest()[:16]

    def find(self, key: str) -> tuple[Case, dict[str, str]] | None:
        """A finished case and its sources, unless the code or a kernel has changed since."""
        entry = self._entries.get(key)
        if not entry or entry.code != self._code:
            return None
        if any(_modified(path) != then for path, then in entry.modules.items()):
            return None
        unchanged = all(hash_of(label) == digest for label, digest in entry.sources.items())
        return (entry.case, entry.sources) if unchanged else None

    def add(self, case: Case, sources: dict[str, str]) -> None:
        entry = _Entry(case=case, sources=sources, code=self._code, modules=_loaded_python())
        self._entries[case.key] = entry
        with self._path.open("ab") as file:
            file.write(b"\n" + entry.model_dump_json().encode())
            file.flush()
            os.fsync(file.fileno())

    def settle(self, cases: Sequence[Case]) -> None:
        """Their sweep has ended, so running it again in this process means measuring again."""
        for case in cases:
            self._entries.pop(case.key, None)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
