"""Remembering the folders that ``gpukit.revision`` gave out, and keeping each to its own files."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gpukit import files
from gpukit.errors import UsageError
from gpukit.identity import contents

WORK_TREE = "work tree"


class Known(NamedTuple):
    """This is a revision that somebody has asked for."""

    name: str  # It is spelt as the user gave it.
    commit: str  # For the work tree, this is the commit that it stands on.
    folder: Path
    work_tree: Path
    of: str | None = None  # A merge base is that of this revision with the main line.

    @property
    def is_work_tree(self) -> bool:
        return self.folder == self.work_tree


asked: list[Known] = []  # They are in the order of asking.
_latest: dict[Path, Known] = {}


def give_out(known: Known) -> None:
    asked.append(known)
    _latest[known.folder] = known


def home_of(path: Path) -> Known | None:
    """Return the revision that a file belongs to. gpukit's own kernels belong to none."""
    if not _latest or path.is_relative_to(files.KERNELS):
        return None
    return next((_latest[folder] for folder in path.parents if folder in _latest), None)


def folder_of(path: Path) -> Path | None:
    """Return the folder of the revision that a file belongs to."""
    home = home_of(path)
    return home.folder if home else None


def label_of(path: Path) -> str:
    """Return a file's name without the folders that belong to this machine."""
    if home := home_of(path):
        which = WORK_TREE if home.is_work_tree else home.commit[:10]
        return f"{which}:{path.relative_to(home.folder).as_posix()}"
    for root in (files.ROOT, Path.cwd().resolve()):
        if path.is_relative_to(root):
            return path.relative_to(root).as_posix()
    return path.name


def side_of(read: Iterable[Path]) -> Path | None:
    """Return the folder of the revision that a build belongs to. One that mixes two is refused."""
    paths = list(read)
    homes = [home for path in paths if (home := home_of(path))]
    side = next((each for each in homes if not each.is_work_tree), None)
    if side is None:
        return homes[0].folder if homes else None
    for path in paths:
        require_own(side, path)
    return side.folder


def require_own(side: Known, path: Path) -> None:
    """Refuse a file of the work tree if the commit has another in its place.

    Otherwise a broken change would be raced against itself, and agree with itself.
    """
    if path.is_relative_to(side.folder) or not path.is_relative_to(side.work_tree):
        return
    name = path.relative_to(side.work_tree)
    own = contents.of_file(side.folder / name)
    if own and own != contents.of_file(path) and not path.is_relative_to(files.KERNELS):
        raise UsageError(
            f"{side.name} ({side.commit[:10]}) reads the work tree's {name.as_posix()} in place of "
            "its own, so it would not be that revision. Name the file through the revision's "
            "folder, as in include=[folder / ...]."
        )
