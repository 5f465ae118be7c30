"""The cases of a run that has not finished, so that the same command can carry on from them."""

import hashlib
import json
import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from gpukit.results.record import Case, Record, hash_of


class _Entry(BaseModel):
    case: Case
    sources: dict[str, str]


class Journal:
    """A line for each finished case. Other parameters, or another GPU, get another file."""

    def __init__(self, folder: Path, record: Record) -> None:
        run = record.model_dump(mode="json", include={"version", "machine", "parameters", "seed"})
        digest = hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()[:12]
        self._path = folder / f".{record.notebook}.{digest}.unfinished"
        self._entries: dict[str, _Entry] = {}
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            try:
                entry = _Entry.model_validate_json(line)
            except ValidationError:
                continue  # the line that was being written when the run was killed
            self._entries[entry.case.key] = entry

    def take(self, key: str) -> tuple[Case, dict[str, str]] | None:
        """A finished case and its sources, once, unless one of its kernels has changed since."""
        entry = self._entries.pop(key, None)
        if entry and all(hash_of(label) == digest for label, digest in entry.sources.items()):
            return entry.case, entry.sources
        return None

    def add(self, case: Case, sources: dict[str, str]) -> None:
        with self._path.open("ab") as file:
            file.write(b"\n" + _Entry(case=case, sources=sources).model_dump_json().encode())
            file.flush()
            os.fsync(file.fileno())

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
