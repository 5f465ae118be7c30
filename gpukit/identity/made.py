"""Noting what some work is made from, while it runs.

    with noting() as made:
        work()
    made.changed()  # Later, these are the files that no longer hold what the work read.

gpukit's compilers report their own files. Python's are seen through an audit hook, which covers
every import and every ``open``, whoever calls them.
"""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from gpukit.identity import contents

_BUILD_TOOLS = ("nvcc", "ninja", "make", "cmake")
_PACKAGE = f"{Path(__file__).parents[1]}/"
# The system's files and other libraries' caches are no part of an experiment.
_CACHE_SETTINGS = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUPY_CACHE_DIR")
_CACHES = [os.path.realpath(os.environ[name]) for name in _CACHE_SETTINGS if os.environ.get(name)]
_NOT_INPUTS = re.compile(
    r"^/(proc|sys|dev|etc|run|usr/(?!src))|/(torchinductor_[^/]*|__pycache__)/|\.py$"
    r"|/\.(cache|config|local|triton|cupy|nv|ipython|jupyter)/(?!gpukit/revisions/)"
    + "".join(f"|^{re.escape(folder)}/" for folder in _CACHES)
)


@dataclass
class Made:
    """Each file has the digest of what it held when it was read."""

    built: dict[Path, str] = field(default_factory=dict)  # A compiler or a linker read these.
    python: dict[Path, str] = field(default_factory=dict)  # These are the user's modules.
    opened: dict[Path, str] = field(default_factory=dict)  # The user's Python opened these.
    copied: dict[Path, str] = field(default_factory=dict)  # A user's own build was given these.
    common: set[Path] = field(default_factory=set)  # Every revision is given these very files.
    written: set[Path] = field(default_factory=set)  # The work itself wrote or moved these.
    # Each piece of machine code has its digest here, after the folder of the revision it is from.
    machine_code: set[tuple[Path | None, str]] = field(default_factory=set)
    doubt: str = ""  # This says why these files may not be all that the work was made from.

    @property
    def files(self) -> dict[Path, str]:
        return self.copied | self.opened | self.built | self.python

    def add(self, other: "Made") -> None:
        self.built |= other.built
        self.python |= other.python
        self.opened |= other.opened
        self.copied |= other.copied
        self.common |= other.common
        self.written |= other.written
        self.machine_code |= other.machine_code
        self.doubt = self.doubt or other.doubt

    def changed(self) -> list[Path]:
        return contents.changed(self.files)


whole_process = Made()  # This has all that was noted since ``watch`` was called.
guards: list[Callable[[Path], None]] = []  # Each may refuse a file that Python is about to read.
_scopes = [whole_process]


def noting() -> AbstractContextManager[Made]:
    watch()
    return noting_builds()


def innermost() -> Made:
    return _scopes[-1]


@contextmanager
def noting_builds() -> Iterator[Made]:
    """Note what compilers read. Python's files are noted only if they are watched already."""
    made = Made()
    _scopes.append(made)
    try:
        yield made
    finally:
        _scopes[:] = [each for each in _scopes if each is not made]


def note(work: Made) -> None:
    """Note what another process has read."""
    for made in _scopes:
        made.add(work)


def note_built(
    files: Mapping[Path, str], machine_code: tuple[Path | None, str] | None = None
) -> None:
    for made in _scopes:
        made.built |= files
        if machine_code:
            made.machine_code.add(machine_code)


def note_opened(path: Path) -> None:
    digest = contents.of_file(path)
    for made in _scopes:
        made.opened[path] = digest


def note_python(paths: Iterable[Path]) -> None:
    """Note modules that were imported before the work began."""
    digests = as_loaded(paths)
    for made in _scopes:
        made.python |= digests


def note_doubt(why: str) -> None:
    for made in _scopes:
        made.doubt = made.doubt or why


def as_loaded(paths: Iterable[Path]) -> dict[Path, str]:
    """Return the digests that these modules had at their import, since that is what runs."""
    loaded = whole_process.python
    return {path: loaded.setdefault(path, contents.of_file(path)) for path in paths}


@functools.cache
def watch() -> None:
    """Note what Python reads from now on.

    An audit hook cannot be removed, so this is not called until something needs it.
    """
    modules = (each for each in list(sys.modules.values()) if isinstance(each, ModuleType))
    # Asking a lazy module for an attribute in the ordinary way would import it.
    names = (object.__getattribute__(each, "__dict__").get("__file__") for each in modules)
    own = (name for name in names if isinstance(name, str) and not contents.is_library(name))
    as_loaded(Path(name).resolve() for name in own)
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _HANDLERS:
        _HANDLERS[event](*arguments)


def _by_gpukit() -> bool:
    """Say whether the innermost caller outside Python's own library is gpukit."""
    frame: FrameType | None = sys._getframe(3)
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return bool(frame and frame.f_code.co_filename.startswith(_PACKAGE))


def _on_open(file: Any, _: Any, flags: int) -> None:
    if isinstance(file, int) or _by_gpukit():
        return
    path = Path(os.path.realpath(os.fsdecode(file)))
    if contents.is_library(path):
        return
    if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        _note_written(path)
    elif not _NOT_INPUTS.search(str(path)) and (path.is_file() or not path.exists()):
        for guard in guards:
            guard(path)
        note_opened(path)


def _note_written(path: Path) -> None:
    for made in _scopes:
        made.written.add(path)


def _on_remove(file: Any, folder_descriptor: int | None = None) -> None:
    """Forget what the work itself removes, such as the temporary files that Triton compiles to.

    Such a file is scratch space and no input. Its absence must not make the result out of date.
    """
    if folder_descriptor not in (None, -1) or _by_gpukit():
        return
    gone = Path(os.path.realpath(os.fsdecode(file)))
    for made in _scopes:
        for path in [each for each in list(made.opened) if each.is_relative_to(gone)]:
            made.opened.pop(path, None)


def _on_rename(source: Any, target: Any, *_: Any) -> None:
    if not _by_gpukit():
        for file in (source, target):
            _note_written(Path(os.path.realpath(os.fsdecode(file))))


def _on_exec(code: Any) -> None:
    """Importing a module executes its code, under the name of its source file."""
    name = getattr(code, "co_filename", "<")
    if name.startswith("<") or contents.is_library(name) or "/torchinductor_" in name:
        return
    path = Path(name).resolve()
    if digest := contents.of_file(path):
        for guard in guards:
            guard(path)
        for made in _scopes:
            made.python[path] = digest


def _on_library(name: Any, *_: Any) -> None:
    """A compiled extension or a shared library is loaded without being opened by Python."""
    if isinstance(name, str) and "/" in name and not contents.is_library(name):
        path = Path(name).resolve()
        if not _NOT_INPUTS.search(str(path)) and not _by_gpukit():
            note_opened(path)


def _on_import(_: str, file: str | None, *others: Any) -> None:
    if file and not contents.is_library(file):
        note_opened(Path(file).resolve())


def _on_process(program: Any, *_: Any) -> None:
    tool = Path(os.fsdecode(program)).name
    if tool in _BUILD_TOOLS and not _by_gpukit():
        note_doubt(f"it ran {tool}, whose inputs gpukit cannot see")


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.remove": _on_remove,
    "shutil.rmtree": _on_remove,
    "os.rename": _on_rename,
    "exec": _on_exec,
    "import": _on_import,
    "ctypes.dlopen": _on_library,
    "subprocess.Popen": _on_process,
}
