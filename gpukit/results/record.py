"""This module reads and writes the record of a run. docs/record.md describes the format."""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from gpukit import digests, files
from gpukit.errors import RecordError
from gpukit.paths import WORK_TREE, without_paths
from gpukit.results.race import Race
from gpukit.results.statistics import tick_of
from gpukit.results.timing import (
    WHOLE_CASE,
    NotMeasured,
    note_read,
)

VERSION = 3
TIMER = "every stream, with pinned cache lines released"
FIRST_TIMER = "one stream, with pinned cache lines left in place"  # Version 1 was timed so.

# A published record is under 2 MB, and is nested 7 deep.
MAX_BYTES = 64 * 2**20
MAX_DEPTH = 32

REFEREE = "kernels/measure/"  # These kernels time and check the others.
_SOURCE_SUFFIXES = (".cu", ".cuh", ".h", ".hpp")


class Machine(BaseModel):
    gpu: str
    compute_capability: str = ""
    multiprocessors: int = 0
    resident_threads: int = 0  # Each multiprocessor can hold this many.
    memory_bytes: int = 0
    l2_bytes: int = 0
    driver: str = ""
    libraries: dict[str, str] = {}


class Revision(BaseModel):
    name: str  # This is the name that was asked for, or "work tree".
    commit: str

    def __str__(self) -> str:
        if self.commit.startswith(self.name):
            return self.commit[:10]
        commit = self.commit[:10] or "no commit"
        if self.name == WORK_TREE:
            return f"{self.name} (on {commit})"
        return f"{self.name} ({commit})"


class Case(Race):
    """A case is one race of a sweep, or one observation such as a profile or a training curve."""

    sweep: str
    parameters: dict[str, Any]
    observation: Any = None
    code: str | None = None  # This is a digest of the source of the function that made the case.
    contender_code: dict[str, str] | None = None  # These are of contenders that were given to it.

    def take_out_paths(self) -> None:
        """Remove this machine's folders from contenders' names and notes, which hold any text."""
        self.timings = {without_paths(name): timing for name, timing in self.timings.items()}
        for timing in self.timings.values():
            timing.note = without_paths(timing.note)
            timing.uncounted = without_paths(timing.uncounted)

    @property
    def observed(self) -> Any:
        note_read(self, None)
        if self.observation is None:
            raise NotMeasured(f"{self.sweep} was not observed ({self.timings.get(WHOLE_CASE)})")
        return self.observation

    @property
    def key(self) -> str:
        return case_key(self.sweep, self.parameters)

    @property
    def label(self) -> str:
        return describe(self.parameters)


class Record(BaseModel):
    format: Literal["gpukit record"] = "gpukit record"
    version: int = VERSION
    notebook: str
    created: datetime
    machine: Machine
    parameters: dict[str, Any]
    seed: int
    seconds: float = 0
    timer: str = TIMER  # Two records' times can be compared only if they agree on this.
    sources: dict[str, str] = {}  # This has the SHA-256 of each file that was built or run.
    revisions: list[Revision] = []  # Files were taken from these revisions.
    diff: str = ""  # This shows how those files differ between the revisions.
    no_change: str = ""  # This says why the run raced a revision against itself, if it did.
    sanitizer: str = "compute-sanitizer did not run."  # This says what it found, or why not.
    cases: list[Case] = []

    def save(self, path: Path) -> None:
        """Write the record in one step, with a case to a line so that changes can be read."""
        head = self.model_dump_json(exclude={"cases"}, indent=1).removesuffix("\n}")
        cases = ",\n".join(case.model_dump_json(exclude_none=True) for case in self.cases)
        text = f'{head},\n "cases": [\n{cases}\n]}}\n'.encode()
        _parse_within_limits(text, f"{path} was not written: it would be")
        replace_record(path, text)

    @property
    def names_its_operations(self) -> bool:
        """Say whether each of gpukit's kernels here comes with the Python that launched it."""
        helpers = REFEREE, "kernels/common/"
        folders = {label.split("/")[0] for label in self.sources if not label.startswith(helpers)}
        return "gpukit" in folders or "kernels" not in folders

    def changed_sources(self) -> list[str]:
        """List the source files that are no longer as they were when the record was made.

        A user's own file counts only if it is here, since most readers of a record will lack it.
        """
        changed = []
        for label, recorded in self.sources.items():
            if not recorded:  # A file that git ignores has no digest.
                continue
            if label.startswith(REFEREE):
                continue
            now = hash_of(label)
            if now != recorded and (now or label.startswith(("kernels/", "gpukit/"))):
                changed.append(label)
        return changed


def case_key(sweep: str, parameters: dict[str, Any]) -> str:
    """Return the text that identifies a case within its record."""
    return json.dumps([sweep, parameters], sort_keys=True)


def as_shown(value: Any) -> Any:
    """Return a parameter's value as tables and labels show it, with a tuple in place of a list."""
    return tuple(value) if isinstance(value, list) else value


def describe(parameters: dict[str, Any]) -> str:
    """Write parameters as a label, such as "shape (2, 3), axis 0"."""

    def worded(key: str, value: Any) -> str:
        if isinstance(value, bool):
            return key if value else f"not {key}"
        return f"{key} {as_shown(value)}"

    flags_last = sorted(parameters.items(), key=lambda item: isinstance(item[1], bool))
    return ", ".join(worded(key, value) for key, value in flags_last)


def source_path(label: str, beside: Path | None = None) -> Path | None:
    """Find the kernel file that a record names, in gpukit's folder or in ``beside``.

    No other file is found, or somebody's record could pull a private file into a report.
    """
    for root in (files.ROOT, (beside or Path.cwd()).resolve()):
        path = (root / label).resolve()
        if path.is_relative_to(root) and path.suffix in _SOURCE_SUFFIXES and path.is_file():
            return path
    return None


def hash_of(label: str) -> str | None:
    is_ours = re.fullmatch(r"gpukit(/\w+)+\.py", label)
    path = files.IMPORTED_FROM / label if is_ours else source_path(label)
    return digests.of_file(path) if path else None


def bytes_of(case: Case, beside: int) -> int:
    """Return a case's size, or refuse it if a record of ``beside`` bytes has no room for it."""
    # The brackets nest the case as deep as it will be in the file.
    text = f"[[{case.model_dump_json(exclude_none=True)}]]".encode()
    _parse_within_limits(text, f"With this case of {case.sweep!r} the record would be", beside)
    return len(text)


def _parse_within_limits(text: bytes, subject: str, beside: int = 0) -> Any:
    """Parse JSON, or raise an error that begins with ``subject`` if it is too large or too deep."""
    if len(text) + beside > MAX_BYTES:
        raise RecordError(f"{subject} larger than the {MAX_BYTES >> 20} MB that a record may be")
    with suppress(RecursionError):
        content = json.loads(text)
        if _depth(content) <= MAX_DEPTH:
            return content
    raise RecordError(f"{subject} nested more than the {MAX_DEPTH} deep that a record may be")


def _depth(content: Any) -> int:
    if isinstance(content, dict):
        content = list(content.values())
    if not isinstance(content, list):
        return 0
    return 1 + max(map(_depth, content), default=0)


def load(path: Path) -> Record:
    """Read a record, or say in one line why it cannot be read."""
    try:
        with path.open("rb") as file:
            content = _parse_within_limits(file.read(MAX_BYTES + 1), f"{path}:")
    except OSError as error:
        raise RecordError(f"{path}: {error.strerror}") from None
    except RecordError:
        raise
    except ValueError:
        raise RecordError(f"{path}: not a whole JSON file; it may be truncated") from None
    if not isinstance(content, dict) or content.get("format") != "gpukit record":
        raise RecordError(f"{path}: not a gpukit record")
    version = content.get("version")
    if isinstance(version, int) and version > VERSION:
        raise RecordError(f"{path}: format version {version} is newer than this gpukit: upgrade it")
    try:
        record = Record.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise RecordError(f"{path}: damaged at {where}: {first['msg']}") from None
    if record.version == 1:
        record = _from_version_1(record)
    return record.model_copy(update={"version": VERSION})


def _from_version_1(record: Record) -> Record:
    """Fill in what version 1 lacks. It shows a check only by the error that the check measured."""
    timings = [timing for case in record.cases for timing in case.timings.values()]
    tick = tick_of(us for timing in timings for us in timing.samples)
    for case in record.cases:
        for name, timing in case.timings.items():
            if timing.samples:
                timing.tick = tick
                timing.checked = timing.error is not None or name not in case.contenders
    return record.model_copy(update={"timer": FIRST_TIMER})


def replace_record(path: Path, content: bytes) -> None:
    """Write a record. A different one at ``path`` is kept, in the folder ``earlier`` beside it."""
    old = path.read_bytes() if path.is_file() else None
    if old is not None and old != content:
        when = datetime.fromtimestamp(path.stat().st_mtime).strftime("%Y%m%d-%H%M%S")
        name = f"{path.stem}-{when}-{hashlib.sha256(old).hexdigest()[:6]}.json"
        (path.parent / "earlier").mkdir(exist_ok=True)
        files.write_atomically(path.parent / "earlier" / name, old)
    files.write_atomically(path, content)


def listing(cases: Iterable[Case], sweep: str) -> str:
    """List each parameter of one sweep with the values that it takes, for a message."""
    values: dict[str, list[str]] = {}
    for case in cases:
        if case.sweep == sweep:
            for key, value in case.parameters.items():
                values.setdefault(key, []).append(json.dumps(value))
    parts = [f"{key}: {', '.join(dict.fromkeys(texts))}" for key, texts in values.items()]
    return "; ".join(parts) or "nothing"
