"""The stored record of a run. docs/record.md describes the format."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from gpukit import files
from gpukit.errors import RecordError
from gpukit.identity import contents
from gpukit.results import evidence
from gpukit.results.statistics import tick_of
from gpukit.results.timing import WHOLE_CASE, NotMeasured, Race
from gpukit.revisions.folders import WORK_TREE
from gpukit.revisions.paths import without_paths

VERSION = 3
TIMER = "every stream, with pinned cache lines released"
FIRST_TIMER = "one stream, with pinned cache lines left in place"  # that of version 1
MOST_BYTES, MOST_DEPTH = 64 * 2**20, 32  # a published record is under 2 MB, and 7 deep


class Machine(BaseModel):
    gpu: str
    compute_capability: str = ""
    multiprocessors: int = 0
    resident_threads: int = 0  # on each multiprocessor
    memory_bytes: int = 0
    l2_bytes: int = 0
    driver: str = ""
    libraries: dict[str, str] = {}


class Revision(BaseModel):
    name: str  # as it was asked for, or "work tree"
    commit: str

    def __str__(self) -> str:
        if self.commit.startswith(self.name):
            return self.commit[:10]
        return f"{self.name} ({'on ' * (self.name == WORK_TREE)}{self.commit[:10] or 'no commit'})"


class Case(Race):
    """One race of a sweep, or one observation: a profile, say, or a training curve."""

    sweep: str
    parameters: dict[str, Any]
    observation: Any = None
    code: str | None = None  # a digest of the source of the function that made it

    def take_out_paths(self) -> None:
        """A contender's name and its error may hold any text."""
        self.timings = {without_paths(name): timing for name, timing in self.timings.items()}
        for timing in self.timings.values():
            timing.note = without_paths(timing.note)
            timing.uncounted = without_paths(timing.uncounted)

    @property
    def observed(self) -> Any:
        evidence.note(self, None)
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
    timer: str = TIMER  # times can be compared only if this is the same
    sources: dict[str, str] = {}  # each file that was built or run, with its SHA-256
    revisions: list[Revision] = []  # that files were taken from
    diff: str = ""  # of those files
    no_change: str = ""  # why the run raced a revision against itself, if it did
    cases: list[Case] = []

    def save(self, path: Path) -> None:
        """Write it in one step, a case to a line so that changes can be read."""
        head = self.model_dump_json(exclude={"cases"}, indent=1).removesuffix("\n}")
        cases = ",\n".join(case.model_dump_json(exclude_none=True) for case in self.cases)
        text = f'{head},\n "cases": [\n{cases}\n]}}\n'.encode()
        _within_limits(text, f"{path} was not written: it would be")
        replace_record(path, text)

    def changed_sources(self) -> list[str]:
        """A reader who lacks a user's own files has nothing to hold against the record."""
        known = [label for label, digest in self.sources.items() if digest]
        here = [label for label in known if label.startswith("kernels/") or hash_of(label)]
        return [label for label in here if hash_of(label) != self.sources[label]]


def case_key(sweep: str, parameters: dict[str, Any]) -> str:
    return json.dumps([sweep, parameters], sort_keys=True)


def describe(parameters: dict[str, Any]) -> str:
    shown = {key: tuple(v) if isinstance(v, list) else v for key, v in parameters.items()}
    return ", ".join(f"{key} {value}" for key, value in shown.items())


def source_path(label: str, beside: Path | None = None) -> Path | None:
    """The kernel file that a record names, if it is here. A record cannot name a file elsewhere."""
    for root in (files.ROOT, (beside or Path.cwd()).resolve()):
        path = (root / label).resolve()
        if path.is_relative_to(root) and path.suffix in _SOURCES and path.is_file():
            return path
    return None


_SOURCES = (".cu", ".cuh", ".h", ".hpp")


def hash_of(label: str) -> str | None:
    path = source_path(label)
    return contents.of_file(path) if path else None


def bytes_of(case: Case, beside: int) -> int:
    """What it adds to a record that holds ``beside`` bytes already, if the record can take it."""
    text = f"[[{case.model_dump_json(exclude_none=True)}]]".encode()  # as deep as in the file
    _within_limits(text, f"With this case of {case.sweep!r} the record would be", beside)
    return len(text)


def _within_limits(text: bytes, what: str, beside: int = 0) -> Any:
    """The JSON's content."""
    if len(text) + beside > MOST_BYTES:
        raise RecordError(f"{what} larger than the {MOST_BYTES >> 20} MB that a record may be")
    with suppress(RecursionError):
        if _depth(content := json.loads(text)) <= MOST_DEPTH:
            return content
    raise RecordError(f"{what} nested more than the {MOST_DEPTH} deep that a record may be")


def _depth(content: Any) -> int:
    inside = list(content.values()) if isinstance(content, dict) else content
    return 1 + max(map(_depth, inside), default=0) if isinstance(inside, list) else 0


def load(path: Path) -> Record:
    """Read a record, or say in one line why it cannot be read."""
    try:
        with path.open("rb") as file:
            content = _within_limits(file.read(MOST_BYTES + 1), f"{path}:")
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
    """It has no tick, and shows that there was a check only by the error that was measured."""
    tick = tick_of(us for case in record.cases for t in case.timings.values() for us in t.samples)
    for case in record.cases:
        for name, timing in case.timings.items():
            if timing.samples:
                timing.tick = tick
                timing.checked = timing.error is not None or name not in case.contenders
    return record.model_copy(update={"timer": FIRST_TIMER})


def replace_record(path: Path, content: bytes) -> None:
    """A different record that was at ``path`` is kept, in the folder ``earlier`` beside it."""
    if path.is_file() and (old := path.read_bytes()) != content:
        when = datetime.fromtimestamp(path.stat().st_mtime).strftime("%Y%m%d-%H%M%S")
        name = f"{path.stem}-{when}-{hashlib.sha256(old).hexdigest()[:6]}.json"
        (path.parent / "earlier").mkdir(exist_ok=True)
        files.write_atomically(path.parent / "earlier" / name, old)
    files.write_atomically(path, content)


def listing(cases: Iterable[Case], sweep: str) -> str:
    """What a record holds of one sweep, for a message."""
    values: dict[str, dict[str, None]] = {}
    for case in cases:
        for key, value in case.parameters.items() if case.sweep == sweep else ():
            values.setdefault(key, {})[json.dumps(value)] = None
    return "; ".join(f"{key}: {', '.join(found)}" for key, found in values.items()) or "nothing"
