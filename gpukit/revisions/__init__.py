"""``gpukit.revision`` gives a commit's files as a folder, without touching the repository."""

import os
from pathlib import Path, PosixPath
from types import ModuleType

from gpukit import files, git
from gpukit.errors import UsageError
from gpukit.identity import made
from gpukit.revisions import folders, importing
from gpukit.revisions.folders import WORK_TREE, Known

MERGE_BASE = "merge-base"


class Folder(PosixPath):
    def load(self, file: str | os.PathLike[str]) -> ModuleType:
        """Import one of its Python files, with whatever that imports from the same revision."""
        path = Path(self / file).resolve()
        if not path.is_file():
            raise FileNotFoundError(f"there is no {folders.label_of(path)}")
        return importing.load(Path(self), path)


def revision(
    name: str | None = None, repo: str | os.PathLike[str] = ".", *, of: str | None = None
) -> Folder:
    """Return the files of a branch, tag or commit, or with no name the work tree's own folder.

    ``"merge-base"`` is where the current branch, or the revision ``of``, left the main line.
    """
    made.watch()
    top = Path(git.run(Path(repo), "rev-parse", "--show-toplevel")).resolve()
    commit = commit_named(top, name, of)
    folder = top
    if name:
        if not commit:
            raise UsageError(f"{top.name} has no revision {name!r}: is it fetched?")
        folder = files.cache_folder("revisions").resolve() / commit
        git.check_out(top, commit, folder)
    folders.give_out(Known(str(name or WORK_TREE), commit, folder, top, of))
    return Folder(folder)


def commit_named(repo: Path, name: str | None, of: str | None) -> str:
    if name == MERGE_BASE:
        return git.branch_point(repo, of or "HEAD")
    return git.commit_of(repo, name or "HEAD")
