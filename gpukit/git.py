"""Asking git about a repository. Nothing here changes it, its index or its work tree."""

import fcntl
import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gpukit.errors import UsageError

_MAIN_LINES = ("main", "master", "develop", "trunk")
# The user's settings must neither leave files out of our copy nor run anything for it.
_UNOBTRUSIVE = (
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "submodule.recurse=false",
)
# This is what a shell's variable is set to, or a string that a name is given.
_VALUE = re.compile(r"""(?m)(?:^(?:export )?\w+=["']?|(?:[=:]|#define \w+) *["'])([^\s"';]{6,})""")
_MAX_QUOTED_BYTES = 2**20


def run(repo: Path, *words: str, given: str = "", **environment: str) -> str:
    inherited = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    done = subprocess.run(
        ["git", "-C", str(repo), *words],
        input=os.fsencode(given),
        capture_output=True,
        env=inherited | environment,
        check=False,
    )
    if done.returncode:
        raise UsageError(f"git, in {repo}: {' '.join(os.fsdecode(done.stderr).split())}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def _answer(repo: Path, *words: str, given: str = "") -> str:
    """Return what git prints, or nothing where it has no answer or is not installed."""
    with suppress(UsageError, FileNotFoundError):
        return run(repo, *words, given=given)
    return ""


def commit_of(repo: Path, name: str) -> str:
    """Return the commit that a branch, tag or hash stands for, or nothing if there is none."""
    return _answer(repo, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")


def branch_point(repo: Path, tip: str) -> str:
    """Return the newest commit that ``tip`` shares with a main line, or else ``tip`` itself.

    For a main line, only its remotes count, so the change is whatever has not been pushed.
    """
    branch = _answer(repo, "rev-parse", "--abbrev-ref", "--verify", "--end-of-options", tip)
    lines = [f"refs/remotes/*/{name}" for name in ("HEAD", *_MAIN_LINES)]
    if branch not in _MAIN_LINES:
        lines += [f"refs/heads/{name}" for name in _MAIN_LINES]
    others = _answer(repo, "for-each-ref", "--format=%(objectname)", *lines).split()
    commit = commit_of(repo, tip)
    base = _answer(repo, "merge-base", commit, *others) or commit
    if commit and base == commit and run(repo, "rev-parse", "--is-shallow-repository") == "true":
        raise UsageError(
            f"{repo.name} is a shallow clone, which does not show where {tip} left the main line. "
            "Fetch the base with `git fetch --unshallow origin "
            "'+refs/heads/*:refs/remotes/origin/*'`, or name it, as in `-p before HEAD`."
        )
    return base


def check_out(repo: Path, commit: str, folder: Path) -> None:
    """Make ``folder`` hold the commit's files, and mend any that differ from it.

    It keeps an index of its own beside the folder, so an unchanged folder costs little.
    `git archive` would leave out the files that a project marks so.
    """
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several jobs of a sweep may want it at once.
        _check_out(repo, commit, folder, folder.with_suffix(".index"))


def _check_out(repo: Path, commit: str, folder: Path, index: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    Path(f"{index}.lock").unlink(missing_ok=True)  # A killed process leaves it behind.
    options = [word for setting in _UNOBTRUSIVE for word in ("-c", setting)]
    own = {"GIT_INDEX_FILE": str(index), "GIT_LFS_SKIP_SMUDGE": "1"}
    run(repo, *options, f"--work-tree={folder}", "read-tree", "--reset", "-u", commit, **own)
    entries = run(repo, "ls-tree", "-r", "-z", commit).split("\0")
    submodules = [entry.split("\t", 1) for entry in entries if entry.startswith("160000")]
    for number, (details, path) in enumerate(submodules):
        if (repo / path / ".git").exists():
            _check_out(repo / path, details.split()[2], folder / path, Path(f"{index}.{number}"))


def files_in(repo: Path) -> tuple[list[Path], list[Path]]:
    """Return the tracked files, in submodules too, and the others that git does not ignore."""
    tracked = run(repo, "ls-files", "-z", "--recurse-submodules").split("\0")
    others = run(repo, "ls-files", "-z", "--others", "--exclude-standard").split("\0")
    return [repo / name for name in tracked if name], [repo / name for name in others if name]


def status(folder: Path) -> tuple[str, list[Path]] | None:
    """Return what a repository's names stand for, and each path that is not as HEAD has it.

    That takes in untracked and ignored paths. Outside a repository there is no answer.
    """
    if not (top := _answer(folder, "rev-parse", "--show-toplevel")):
        return None
    words = "status", "-z", "--no-renames", "--untracked-files=normal", "--ignored=matching"
    listed = run(Path(top), "--no-optional-locks", *words).split("\0")
    commits = _answer(folder, "show-ref", "--head")
    return commits, [Path(top, entry[3:]) for entry in listed if entry]


def is_untracked(path: Path) -> bool:
    """Say whether a file lies in a repository that does not track it, or that git cannot read."""
    in_repository = any((folder / ".git").exists() for folder in path.parents)
    return in_repository and not _answer(path.parent, "ls-files", "--", f":(literal){path.name}")


def without_quotes_from(untracked: Iterable[Path], text: str) -> str:
    """Blank what a compiler or a shell has quoted from these files, which may hold keys."""
    pieces: set[str] = set()
    for path in untracked:
        with suppress(OSError), path.open(errors="replace") as file:
            content = file.read(_MAX_QUOTED_BYTES)
            lines = (line.strip() for line in content.splitlines())
            pieces |= {line for line in lines if len(line) >= 10} | {*_VALUE.findall(content)}
    quoted = (piece for piece in pieces if piece in text)
    for piece in sorted(quoted, key=len, reverse=True):
        text = text.replace(piece, "***")
    return text


def ignored(paths: Iterable[Path]) -> set[Path]:
    """Return the files that their own repository ignores. Such files often hold keys."""
    names = defaultdict(list)
    for path in paths:
        names[path.parent].append(f"./{path.name}")
    found: set[Path] = set()
    for folder, some in names.items():
        listed = _answer(folder, "check-ignore", "-z", "--stdin", given="\0".join(some))
        found.update(folder / name for name in listed.split("\0") if name)
    return found
