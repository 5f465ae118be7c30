"""One coarse fingerprint decides whether a later run may reuse a result.

It covers the project's files, the user's loaded modules, gpukit, the packages and the environment.
An unrelated edit therefore costs the work again. Results, notebooks, logs and hidden folders that
git does not track are left out.
"""

import functools
import itertools
import os
import re
import sys
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

from gpukit import digests, files, git

MAX_FILES = 10_000  # A project with more files that git does not track gets no reuse.
MAX_HASHED_BYTES = 2**18  # A larger one of those goes by its size and its times.
_STRICT = "GPUKIT_STRICT"
_LOGS_AND_PAGES = (".ipynb", ".html", ".log", ".out")
# These are replaced records, and the files of a sweep's job.
_RESULTS_PLACE = re.compile(
    r"/earlier/[^/]+\.json$|-[0-9a-f]{10}/(log\.txt|parameters\.yaml|\.fingerprint)$"
)
_TOOL_FOLDER = re.compile(r"\..+|__pycache__|node_modules|site-packages")
# These differ from one terminal, kernel or cluster job to the next, or a library sets them itself.
_VOLATILE = re.compile(
    r"(JPY|SSH|SLURM|SUBMITIT|XDG|DBUS|VSCODE|PYTEST|__KMP|GPUKIT(?!_DEVICE))_.*|(TERM|TMUX).*"
    r"|.*CACHE_DIR|CUDA_(VISIBLE_DEVICES|MODULE_LOADING)|MAKE(FLAGS|LEVEL)|MFLAGS|(OLD)?PWD|_"
    r"|SHLVL|DISPLAY|WINDOW(ID)?|STY|COLUMNS|LINES|HOSTNAME|TMPDIR"
)


class Fingerprint(BaseModel):
    """This is stored beside a result."""

    start: str  # This digest was taken before the work, of the project and the software.
    files: dict[Path, str]  # These are the user's modules, and what the compilers read.
    repositories: dict[Path, str] = {}  # The work took revisions from these.

    def holds(self, start: str, left_out: Collection[Path] = ()) -> bool:
        if _STRICT in os.environ or start != self.start or digests.changed(self.files):
            return False
        return all(of_project([top], left_out) == then for top, then in self.repositories.items())


@contextmanager
def no_reuse() -> Iterator[None]:
    """Let no fingerprint hold, here or in a process that starts meanwhile."""
    os.environ[_STRICT] = "1"
    try:
        yield
    finally:
        os.environ.pop(_STRICT, None)


def of_software(environment: Mapping[str, str] = os.environ) -> str:
    """Installing a package changes the time of its folder, so those times stand for them all."""
    installed = [Path(each).stat().st_mtime_ns for each in digests.package_folders()]
    settings = sorted(item for item in environment.items() if not _VOLATILE.fullmatch(item[0]))
    return digests.of_text(sys.executable, _of_gpukit(), installed, settings)


@functools.cache
def _of_gpukit() -> list[str]:
    ours = sorted(Path(__file__).parent.rglob("*"))
    return [digests.of_file(path) for path in ours if path.suffix in (".py", ".h", ".cpp")]


def paths_among(values: Iterable[object]) -> list[Path]:
    """Return the parameters that name a file or a folder, which is then a part of the project."""
    named = (each for each in values if isinstance(each, str | Path) and "/" in str(each))
    return [Path(each).resolve() for each in named if os.path.exists(each)]  # noqa: PTH110


def of_project(places: Iterable[Path], left_out: Collection[Path] = ()) -> str:
    """Take a digest of these files and folders, and of the whole repository of each.

    Git knows which tracked files are unchanged, so the cost follows the change. Results do not
    count: those in gpukit's own folders, and in the folders ``left_out``.
    """
    skipped = {each.resolve() for each in (*left_out, files.runs_folder(), files.cache_folder(""))}
    described = []
    for place in dict.fromkeys(places):
        commits, loose = git.status(place) or ("", [place])
        results = {each for each in skipped if not place.is_relative_to(each)}
        walked = (path for each in loose for path in _files_under(each, results))
        found = list(itertools.islice(walked, MAX_FILES + 1))
        if len(found) > MAX_FILES:
            return uuid.uuid4().hex
        listed = [(path, digests.of_file(path, MAX_HASHED_BYTES)) for path in sorted(found)]
        described.append((commits, listed))
    return digests.of_text(described)


def is_output(path: Path) -> bool:
    return path.suffix in _LOGS_AND_PAGES or is_result(path)


def is_result(path: Path) -> bool:
    """Say whether gpukit or Python wrote the file.

    A run's record, CSV and Markdown are told by that CSV, which bears gpukit's mark.
    """
    if _RESULTS_PLACE.search(path.as_posix()):
        return True
    if path.suffix in (".json", ".csv", ".md"):
        table = path.with_suffix(".csv")
        return os.path.isfile(table) and not files.is_foreign(table)  # noqa: PTH113
    if path.suffix == ".html":
        return os.path.isfile(path) and not files.is_foreign(path)  # noqa: PTH113
    return path.suffix in (".unfinished", ".pyc")


def _files_under(path: Path, results: set[Path]) -> Iterator[Path]:
    if is_output(path) or not results.isdisjoint((path, *path.parents)):
        return
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where access is denied.)
        yield path
    elif not (_TOOL_FOLDER.fullmatch(path.name) or path.is_symlink()):
        _, folders, names = next(os.walk(path), ("", [], []))
        if "pyvenv.cfg" not in names and "conda-meta" not in folders:
            for name in (*names, *folders):
                yield from _files_under(path / name, results)
