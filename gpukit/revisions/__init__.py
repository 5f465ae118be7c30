"""``gpukit.revision`` gives a commit's files as a folder, without touching the repository."""

import os
from pathlib import Path
from typing import IO

from gpukit import files, git
from gpukit.errors import UsageError
from gpukit.revisions import folders
from gpukit.revisions.folders import WORK_TREE, Known

MERGE_BASE = "merge-base"
_held: dict[Path, IO[str]] = {}  # These checkouts stay in the cache as long as this process lives.


def revision(
    name: str | None = None, repo: str | os.PathLike[str] = ".", *, of: str | None = None
) -> Path:
    """Return the files of a branch, tag or commit, or with no name the work tree's own folder.

    ``"merge-base"`` is where the current branch, or the revision ``of``, left the main line.
    """
    top = Path(git.run(Path(repo), "rev-parse", "--show-toplevel")).resolve()
    commit = commit_named(top, name, of)
    folder = top
    if name:
        if not commit:
            raise UsageError(f"{top.name} has no revision {name!r}: is it fetched?")
        folder = files.cache_folder("revisions/commits").resolve() / commit
        _held[folder] = files.hold_in_cache(folder)
        git.check_out(top, commit, folder)
    folders.give_out(Known(str(name or WORK_TREE), commit, folder, top, of))
    return folder


def commit_named(repo: Path, name: str | None, of: str | None) -> str:
    if name == MERGE_BASE:
        return git.branch_point(repo, of or "HEAD")
    return git.commit_of(repo, name or "HEAD")
