"""Digests of files as they are now, and which files some work has read.

with track_reads() as read:
    work()
read.changed()  # Later, these are the files that no longer hold what the work read.
"""

import functools
import hashlib
import os
import stat
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType

MAX_HASHED_BYTES = 64 * 2**20  # A larger file goes by its size and its times.
# A file that is written twice within one step of the clock can keep its size and its times.
_CLOCK_STEP_NS = 50_000_000
_NOT_THE_USERS = (f"{sysconfig.get_path('stdlib')}/", f"{Path(__file__).parent}/", "<frozen")

_digests: dict[Path, tuple[tuple[int, ...], str]] = {}
_ignoring_edits: list[None] = []
# Each of the user's modules has its spec here, which a reload replaces, and its file's digest.
imported: dict[str, tuple[object, Path, str]] = {}


def of_text(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()


def of_file(path: Path, max_bytes: int = MAX_HASHED_BYTES) -> str:
    """Return the file's SHA-256 with Unix's line ends, or nothing if it cannot be read."""
    try:
        status = path.stat()
        stamp = status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino
        if status.st_size > max_bytes:
            return of_text(stamp)
        if (known := _digests.get(path)) and known[0] == stamp:
            return known[1]
        if not stat.S_ISREG(status.st_mode):  # Reading a pipe would wait for ever.
            return ""
        digest = hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    except OSError:
        return ""
    if time.time_ns() - status.st_ctime_ns > _CLOCK_STEP_NS:
        _digests[path] = stamp, digest
    return digest


def changed(digests: Mapping[Path, str]) -> list[Path]:
    """Return the files that no longer have their digest."""
    if _ignoring_edits:
        return []
    return [path for path, then in digests.items() if of_file(path) != then]


@contextmanager
def ignore_edits() -> Iterator[None]:
    """Let no file count as changed, so that a race times one build and no search for edits."""
    _ignoring_edits.append(None)
    try:
        yield
    finally:
        _ignoring_edits.pop()


def package_folders() -> tuple[str, ...]:
    """Return the folders on Python's path that packages were installed into."""
    return _package_folders(*sys.path)


@functools.lru_cache(maxsize=4)
def _package_folders(*path: str) -> tuple[str, ...]:
    folders = [Path(each) for each in path if each and Path(each) != Path.cwd()]
    return tuple(f"{each}/" for each in folders if any(each.glob("*.dist-info")))


def is_library(file: str | os.PathLike[str]) -> bool:
    """Say whether a file is part of Python, of an installed package or of gpukit itself."""
    text = os.fspath(file)
    is_installed = "/site-packages/" in text or "/dist-packages/" in text
    return is_installed or text.startswith(_NOT_THE_USERS + package_folders())


def module_files() -> dict[str, str]:
    """Return the file of each loaded module, by the module's name."""
    found = {}
    # Even list() could see it grow: its tuples can start the collector, and a finalizer may import.
    for name, module in sys.modules.copy().items():
        # Asking a lazy module for an attribute in the ordinary way would import it.
        if issubclass(type(module), ModuleType):
            file = object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str):
                found[name] = file
    return found


def users_modules() -> dict[Path, str]:
    """Return the user's loaded modules, each with its digest from when it was first seen here.

    What a library generates is no module of the user's, wherever its file lies.
    """
    loaded = module_files()
    own = {name: file for name, file in loaded.items() if not is_library(file)}
    found = {}
    for name, file in own.items():
        package = name.partition(".")[0]
        if (package in loaded and package not in own) or not file.endswith(".py"):
            continue
        spec = vars(sys.modules[name]).get("__spec__")
        if name not in imported or imported[name][0] is not spec:
            imported[name] = spec, Path(file).resolve(), of_file(Path(file).resolve())
        _, path, digest = imported[name]
        if digest and not name.startswith("_remote_module"):  # torch.distributed writes this one.
            found[path] = digest
    return found


@dataclass
class FilesRead:
    """Each file has the digest of what it held when it was read."""

    built: dict[Path, str] = field(default_factory=dict)  # A compiler or a linker read these.
    python: dict[Path, str] = field(default_factory=dict)  # The work's own Python is in these.
    opened: dict[Path, str] = field(default_factory=dict)  # A revision's process opened these.
    copied: dict[Path, str] = field(default_factory=dict)  # A user's own build was given these.
    common: set[Path] = field(default_factory=set)  # Every revision is given these very files.
    # Each piece of machine code has its digest here, after the folder of the revision it is from.
    machine_code: set[tuple[Path | None, str]] = field(default_factory=set)

    @property
    def files(self) -> dict[Path, str]:
        return self.copied | self.opened | self.built | self.python

    def add(self, other: "FilesRead") -> None:
        for name, noted in vars(other).items():
            getattr(self, name).update(noted)

    def changed(self) -> list[Path]:
        return changed(self.files)


_scopes = [FilesRead()]


def innermost() -> FilesRead:
    return _scopes[-1]


@contextmanager
def track_reads() -> Iterator[FilesRead]:
    made = FilesRead()
    _scopes.append(made)
    try:
        yield made
    finally:
        _scopes[:] = [each for each in _scopes if each is not made]


def note_reads(work: FilesRead) -> None:
    """Note what another process has read."""
    for made in _scopes[1:]:
        made.add(work)


def note_built(
    files: Mapping[Path, str], machine_code: tuple[Path | None, str] | None = None
) -> None:
    for made in _scopes[1:]:
        made.built |= files
        if machine_code:
            made.machine_code.add(machine_code)
