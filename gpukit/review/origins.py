"""Making a side's process import its own revision, and refusing code that came from elsewhere."""

import filecmp
import functools
import importlib.metadata
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpukit import digests, files
from gpukit.errors import UsageError

_ROOTS = ("", "src", "python")  # A project's packages lie in one of these folders.


@dataclass(frozen=True)
class Places:
    """These say where a side's code is."""

    file: Path  # This is the user's own file, which is the same for both sides.
    revision: str = ""
    work_tree: Path | None = None
    built: Path | None = None  # This folder holds "copy", and "site" with what the build installed.

    def path(self) -> list[str]:
        """Return the folders that come first on the process's path."""
        if not (self.built and self.work_tree):
            return [str(self.file.parent)]
        copy = self.built / "copy"
        beside = self.file.parent
        if beside.is_relative_to(self.work_tree):
            beside = copy / beside.relative_to(self.work_tree)
        return [str(each) for each in (self.built / "site", *(copy / r for r in _ROOTS), beside)]


class Origins:
    def __init__(self, places: Places) -> None:
        self._places = places
        self._names: set[str] = set()
        self.opened: set[Path] = set()
        self._is_comparing = False
        self._resolved = functools.cache(Path.resolve)  # PyTorch alone has a thousand modules.
        if places.built and places.work_tree:
            trees = (places.built / "copy", places.work_tree)
            roots = [places.built / "site", *(tree / root for tree in trees for root in _ROOTS)]
            self._names = {name for root in roots for name in _importable_in(root)}
            self._names |= _installed_with(self._names, places.work_tree)
            self._names -= {*sys.stdlib_module_names, "__main__"}

    def require_own_code(self) -> None:
        """Refuse a module or a library that has been loaded in place of the revision's."""
        for name, file in digests.module_files().items():
            if Path(file).is_absolute():
                self._require_own(Path(file), is_projects=name.partition(".")[0] in self._names)
        for library in loaded_libraries():
            self._require_own(library, is_projects=False)

    def _require_own(self, path: Path, is_projects: bool) -> None:
        file, revision, work_tree, built = vars(self._places).values()
        if not built:
            return
        path = self._resolved(path)
        if path == file or path.is_relative_to(built):
            return
        # What looks like an installed package is the project's if the revision has another one.
        if path.is_relative_to(work_tree) and (not digests.is_library(path) or self._differs(path)):
            raise UsageError(
                f"{revision} uses the work tree's {path.relative_to(work_tree)} in place of its "
                "own. Import the project by its name, with no folder of the work tree on sys.path."
            )
        if is_projects:
            raise UsageError(
                f"{revision} uses the installed {path.parent.name}/{path.name} in place of its "
                "own. Give it a build that installs that into $GPUKIT_SITE."
            )

    def on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Note each of the revision's files that Python opens, and refuse the work tree's own.

        This hook runs only in a side's process, which is gpukit's.
        """
        file, revision, work_tree, built = vars(self._places).values()
        if event != "open" or not built or isinstance(arguments[0], int) or self._is_comparing:
            return
        path = Path(os.path.realpath(os.fsdecode(arguments[0])))
        if arguments[2] & (os.O_WRONLY | os.O_RDWR) or path == file or path.suffix == ".pyc":
            return
        if path.is_relative_to(built):
            self.opened.add(path)
        elif path.is_relative_to(work_tree) and self._differs(path):
            raise UsageError(
                f"{revision} reads the work tree's {path.relative_to(work_tree)} in place of its "
                "own. Keep the work tree's folders off sys.path, and name files by a relative "
                "path: the process starts in the revision's folder."
            )

    def _differs(self, path: Path) -> bool:
        """Say whether the revision has another file in the place of this one of the work tree."""
        assert self._places.built and self._places.work_tree
        own = self._places.built / "copy" / path.relative_to(self._places.work_tree)
        if path.is_relative_to(files.KERNELS) or not (own.is_file() and path.is_file()):
            return False
        self._is_comparing = True
        try:
            return not filecmp.cmp(own, path, False)
        finally:
            self._is_comparing = False


def loaded_libraries() -> list[Path]:
    lines = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    names = {line.split(maxsplit=5)[-1] for line in lines if ".so" in line}
    return sorted(Path(name) for name in names if name.startswith("/"))


def _importable_in(folder: Path) -> Iterator[str]:
    for path in folder.glob("*"):
        if path.suffix in (".py", ".so") or (path / "__init__.py").is_file():
            yield path.name.partition(".")[0]


def _installed_with(names: set[str], work_tree: Path) -> set[str]:
    """Return all that an installed copy of the project provides, such as its extension modules."""
    found: set[str] = set()
    for distribution in importlib.metadata.distributions():
        provided = set((distribution.read_text("top_level.txt") or "").split())
        is_from_here = f'"{work_tree.as_uri()}"' in (
            distribution.read_text("direct_url.json") or ""
        )
        is_named_so = distribution.name.lower().replace("-", "_") in names
        if is_from_here or is_named_so:
            found |= provided
    return found
