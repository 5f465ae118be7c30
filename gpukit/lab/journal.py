"""Keeping the cases of an unfinished run, so that the same command can carry on from them."""

import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from gpukit.identity import contents
from gpukit.identity.made import Made
from gpukit.results.record import Case, Record
from gpukit.revisions.folders import Known
from gpukit.seal import Seal


class Entry(BaseModel):
    case: Case
    made: Made
    twins: tuple[str, str] | None  # These two contenders made the very same call.
    code: str  # This digest covers the cells that had been run, and all that the set-up can reach.
    seal: Seal


class Journal:
    """The file has a line for each finished case. Other parameters or another GPU get another."""

    def __init__(self, folder: Path, record: Record) -> None:
        run = record.model_dump_json(include={"version", "machine", "parameters", "seed"})
        self._path = folder / f".{record.notebook}.{contents.of_text(run)[:12]}.unfinished"
        self._entries: dict[str, Entry] = {}
        self._confirmed: set[Known] = set()
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        for line in lines:
            try:
                entry = Entry.model_validate_json(line)
            except ValidationError:
                continue  # This line was being written when the run was killed.
            self._entries[entry.case.key] = entry

    def begin_sweep(self) -> None:
        """Look up the revisions again, because a branch may have moved since the last sweep."""
        self._confirmed.clear()

    def find(self, key: str, code: str) -> Entry | None:
        """Return a finished case, if all that it was made from is as it was."""
        entry = self._entries.get(key)
        if entry and entry.code == code and entry.seal.holds(self._confirmed):
            return entry
        return None

    def add(self, entry: Entry) -> None:
        self._entries[entry.case.key] = entry
        with self._path.open("ab") as file:
            file.write(b"\n" + entry.model_dump_json().encode())
            file.flush()
            os.fsync(file.fileno())

    def end_sweep(self, cases: Sequence[Case]) -> None:
        """Forget a finished sweep, so that running its cell again measures it again."""
        for case in cases:
            self._entries.pop(case.key, None)

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
