"""What a run leaves for the next: its finished cases, and the fingerprint of a sweep's job."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError

from gpukit import digests, files, fingerprint, paths
from gpukit.digests import FilesRead
from gpukit.fingerprint import Fingerprint
from gpukit.paths import Checkout
from gpukit.results.record import Case, Record

_JOB = "GPUKIT_JOB"


class FinishedCase(BaseModel):
    case: Case
    made: FilesRead
    twins: tuple[str, str] | None  # These two contenders made the very same call.
    revisions: list[Checkout] = []
    fingerprint: Fingerprint | None = None


class Journal:
    """The file has a line for each finished case. Other parameters or another GPU get another."""

    def __init__(self, folder: Path, record: Record, inputs: list[Path]) -> None:
        run = record.model_dump_json(include={"version", "machine", "parameters", "seed"})
        self._path = folder / f".{record.notebook}.{digests.of_text(run)[:12]}.unfinished"
        self._places = [Path.cwd().resolve(), *inputs]
        self._results = [folder, *_job()[2]]
        self._began = fingerprint.of_software(), self._of_project()
        self._entries: dict[str, FinishedCase] = {}
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        for line in lines:
            try:
                entry = FinishedCase.model_validate_json(line)
            except ValidationError:
                continue  # This line was being written when the run was killed.
            self._entries[entry.case.key] = entry

    def _of_project(self) -> str:
        return fingerprint.of_project(self._places, self._results)

    def begin_sweep(self, code: str) -> None:
        """The project counts twice, since an earlier cell may have read what it held at first."""
        self._start = digests.of_text(self._began, self._of_project(), code)
        self._repositories: dict[Path, str] = {}

    def find(self, key: str) -> FinishedCase | None:
        """Return a finished case, if its fingerprint holds."""
        entry = self._entries.get(key)
        if not (entry and entry.fingerprint) or not all(r.folder.is_dir() for r in entry.revisions):
            return None
        if not entry.fingerprint.holds(self._start, self._results):
            return None
        for known in entry.revisions:
            paths.register(known)
        return entry

    def add(self, entry: FinishedCase) -> None:
        revisions = [each for each in dict.fromkeys(paths.asked) if each.work_tree.is_dir()]
        for top in {each.work_tree for each in revisions} - self._repositories.keys():
            self._repositories[top] = fingerprint.of_project([top], self._results)
        made = dataclasses.replace(entry.made, copied={})  # The repository stands for those files.
        read = digests.users_modules() | made.files
        mark = Fingerprint(start=self._start, files=read, repositories=self._repositories)
        entry = entry.model_copy(update={"made": made, "revisions": revisions, "fingerprint": mark})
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


def job_environment(file: Path, start: str, results: Sequence[Path]) -> dict[str, str]:
    """Ask a job's notebook to leave its fingerprint in ``file``."""
    return {_JOB: json.dumps([str(file), start, [str(each) for each in results]])}


def _job() -> tuple[str, str, list[Path]]:
    file, start, results = json.loads(os.environ.get(_JOB, '["", "", []]'))
    return file, start, [Path(each) for each in results]


def leave_for_the_sweep(work: FilesRead, replayed: dict[Path, str]) -> None:
    file, start, results = _job()
    if file:
        tops = {each.work_tree for each in paths.asked}
        mark = Fingerprint(
            start=start,
            files=digests.users_modules() | dataclasses.replace(work, copied={}).files | replayed,
            repositories={top: fingerprint.of_project([top], results) for top in tops},
        )
        files.write_atomically(Path(file), mark.model_dump_json())
