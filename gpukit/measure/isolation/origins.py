"""Making a side's process import its own revision, and refusing code that came from elsewhere."""

import importlib.metadata
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from gpukit.errors import UsageError
from gpukit.identity import contents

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
        if places.built and places.work_tree:
            trees = (places.built / "copy", places.work_tree)
            roots = [places.built / "site", *(tree / root for tree in trees for root in _ROOTS)]
            self._names = {name for root in roots for name in _importable_in(root)}
            self._names |= _installed_with(self._names, places.work_tree)
            self._names -= {*sys.stdlib_module_names, "__main__"}

    def require_own_code(self) -> None:
        """Refuse a module or a library that has been loaded in place of the revision's."""
        for name, module in list(sys.modules.items()):
            # Asking a lazy module for an attribute in the ordinary way would import it.
            is_module = isinstance(module, ModuleType)
            file = is_module and object.__getattribute__(module, "__dict__").get("__file__")
            if isinstance(file, str) and Path(file).is_absolute():
                self._require_own(Path(file), is_projects=name.partition(".")[0] in self._names)
        for library in loaded_libraries():
            self._require_own(library, is_projects=False)

    def _require_own(self, path: Path, is_projects: bool) -> None:
        file, revision, work_tree, built = vars(self._places).values()
        if not built or (contents.is_library(path) and not is_projects):
            return
        path = path.resolve()
        if path == file or path.is_relative_to(built):
            return
        if path.is_relative_to(work_tree) and not contents.is_library(path):
            raise UsageError(
                f"{revision} uses the work tree's {path.relative_to(work_tree)} in place of its "
                "own. Import the project by its name, with no folder of the work tree on sys.path."
            )
        if is_projects:
            raise UsageError(
                f"{revision} uses the installed {path.parent.name}/{path.name} in place of its "
                "own. Give it a build that installs that into $GPUKIT_SITE."
            )

    def require_own_file(self, path: Path) -> None:
        """Refuse a file of the work tree that is being opened, if the revision has another."""
        _, revision, work_tree, built = vars(self._places).values()
        if built and path.is_relative_to(work_tree) and path != self._places.file:
            name = path.relative_to(work_tree)
            own = contents.of_file(built / "copy" / name)
            if own and own != contents.of_file(path):
                raise UsageError(
                    f"{revision} reads the work tree's {name} in place of its own. Name it by a "
                    "relative path: the process starts in the revision's folder."
                )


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
