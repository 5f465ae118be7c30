"""Where gpukit's files are, and how it writes them without ever leaving half of one."""

import fcntl
import os
import re
import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import IO

import platformdirs

from gpukit.errors import UsageError

_PACKAGE = Path(__file__).resolve().parent
# A wheel carries these folders inside the package; a checkout has them beside it.
_INSTALLED = (_PACKAGE / "bundled").is_dir()
ROOT = _PACKAGE / "bundled" if _INSTALLED else _PACKAGE.parent
IMPORTED_FROM = _PACKAGE.parent
KERNELS = ROOT / "kernels"
NOTEBOOKS = ROOT / "notebooks"
PUBLISHED = ROOT / "reports" / "h100"
MAX_KEPT = 16  # The cache keeps this many checkouts and this many builds, beside those in use.
# A file that holds the mark for its suffix was written by gpukit, and may be replaced.
_OUR_MARKS = {
    ".html": rb'<body class="gpukit">',
    ".csv": rb"\A\W*sweep\b",
    ".ipynb": rb'"papermill": \{',
}


def in_checkout() -> bool:
    return not _INSTALLED and Path.cwd().is_relative_to(ROOT)


def runs_folder() -> Path:
    """Return the folder that a run's results go to when none is named."""
    chosen = os.environ.get("GPUKIT_OUT")
    if chosen:
        return Path(chosen)
    return (ROOT if in_checkout() else Path.cwd()) / "reports" / "runs"


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("GPUKIT_CACHE") or platformdirs.user_cache_dir("gpukit")) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _no_cache(folder, error) from None
    return folder


def hold_in_cache(folder: Path) -> IO[str]:
    """Keep this folder of the cache until the returned file is closed, and make room beside it."""
    held = folder.with_suffix(".held").open("w")
    fcntl.flock(held, fcntl.LOCK_SH)
    evict(folder.parent, keep=MAX_KEPT)
    return held


def evict(cache: Path, keep: int) -> None:
    """Remove all but the newest entries of a folder of the cache, unless a process holds them.

    An entry is a file or a folder with no dot in its name.
    """
    names = {path.name for path in cache.iterdir()}
    entries = [name for name in names if "." not in name]
    if len(entries) <= keep:
        return
    # A folder has a mark, which is as new as its latest use. A file is its own mark.
    marks = [cache / (f"{name}.held" if f"{name}.held" in names else name) for name in entries]
    with suppress(FileNotFoundError):  # Another process may be making room too.
        for mark in sorted(marks, key=lambda mark: mark.stat().st_mtime)[:-keep]:
            entry = mark.with_suffix("")
            with suppress(OSError), mark.open("r+") as lock:  # It stays if it is held.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(entry, ignore_errors=True)
                for path in (entry, *cache.glob(f"{entry.name}.index*")):
                    path.unlink(missing_ok=True)


def write_to_cache(path: Path, content: str | bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise _no_cache(path.parent, error) from None


def _no_cache(folder: Path, error: OSError) -> UsageError:
    return UsageError(
        f"Cannot write to the cache {folder}: {error.strerror}. Name another in GPUKIT_CACHE."
    )


def is_foreign(path: Path) -> bool:
    """Say whether a file that gpukit did not write stands where a result would go."""
    if not path.exists():
        return False
    if path.suffix == ".md":
        return not _is_our_markdown(path)
    with path.open("rb") as file:  # A user's CSV may be huge, and ours starts with its mark.
        return not re.search(
            _OUR_MARKS[path.suffix], file.read(64 if path.suffix == ".csv" else -1)
        )


def _is_our_markdown(path: Path) -> bool:
    """Markdown is there to be pasted, so the mark is in the file that was written with it."""
    text = path.read_text(errors="replace").replace("\\", "")
    is_of_a_run = text.startswith(f"### {path.stem}\n")
    beside = path.with_suffix(".csv" if is_of_a_run else ".html")
    is_of_a_comparison = "\n| case | contender |" in text
    return (is_of_a_run or is_of_a_comparison) and beside.exists() and not is_foreign(beside)


def require_free(folder: Path, name: str, *suffixes: str) -> None:
    for path in (folder / f"{name}{suffix}" for suffix in suffixes):
        if is_foreign(path):
            raise UsageError(
                f"{path} is not gpukit's and would be overwritten: choose another folder."
            )


def index_in(folder: Path) -> Path:
    """Return the path of a folder's list of reports, which gives way to a user's index.html."""
    return folder / ("gpukit-index.html" if is_foreign(folder / "index.html") else "index.html")


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(f"Cannot write to the folder {folder}: {error.strerror}.") from None


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace ``path`` in one step: a kill or a full disk leaves the old content whole."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
