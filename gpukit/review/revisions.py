"""A commit's files as a folder, and a private copy of them in which the user's build runs once.

Nothing here touches the repository.
"""

import fcntl
import functools
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

from gpukit import digests, files, fingerprint, git, paths, processes
from gpukit.errors import UsageError
from gpukit.paths import WORK_TREE, Checkout, without_passwords
from gpukit.processes import log_tail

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
    paths.register(Checkout(str(name or WORK_TREE), commit, folder, top, of))
    return folder


def commit_named(repo: Path, name: str | None, of: str | None) -> str:
    if name == MERGE_BASE:
        return git.branch_point(repo, of or "HEAD")
    return git.commit_of(repo, name or "HEAD")


_PROGRESS_SECONDS = 10


class Build:
    """A build knows its folder from what it is made of. ``finish`` then makes it, if need be."""

    def __init__(self, revision: Checkout, command: str | None, left_out: Path) -> None:
        self.revision = revision
        self.command = command
        self.failure = ""
        self._environment = processes.original_environment()
        state = fingerprint.of_project([revision.folder]) if revision.is_work_tree else ""
        listed = _sources(revision, left_out if command else None, state)
        self.copied, self._untracked, digest = listed
        # An untracked log is copied, since the code may read it. But it may grow, which is no edit.
        logs = set(filter(fingerprint.is_output, self._untracked))
        self.sources = {path: each for path, each in self.copied.items() if path not in logs}
        self.key = digests.of_text(digest, command and self._tools(command))[:24]
        self.folder = files.cache_folder("revisions/builds").resolve() / self.key
        self.copy = self.folder / "copy"
        self.site = self.folder / "site"
        self._log = self.folder / "build.log"
        self._done = self.folder / "done"
        self._failed = self.folder / "failed"
        self._asked = time.time()
        self._held: IO[str] | None = None
        self._process: subprocess.Popen[bytes] | None = None

    def __str__(self) -> str:
        known = self.revision
        return known.name if known.is_work_tree else f"{known.name} ({known.commit[:10]})"

    def _tools(self, command: str) -> list[object]:
        """Describe the command, the files that it names, the compilers and the other software."""
        paths = re.findall(r"(?<![\w$}.])/[^\s\"';:&|)]+", os.path.expandvars(command))
        programs = [shutil.which(name) or "" for name in ("nvcc", "cc", "c++")]
        read = [digests.of_file(Path(each).resolve()) for each in (*paths, *programs) if each]
        return [command, read, fingerprint.of_software(self._environment)]

    def advance(self, stack: ExitStack) -> bool:
        """Take the next step without waiting, and say whether the build is over."""
        if self._process is None:
            self._held = self._held or files.hold_in_cache(self.folder)
            if self.failure or self._done.exists():
                return True
            lock = self.folder.with_suffix(".lock").open("w")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # Another process, or the other side, is making it.
                lock.close()
                return False
            stack.enter_context(lock)
            if self._done.exists():
                return True
            if self._failed.exists() and self._failed.stat().st_mtime > self._asked:
                self.failure = self._failed.read_text()  # It failed while we waited for it.
                return True
            self._begin(stack)
        assert self._process
        if self._process.poll() is None:
            return False
        self._end(self._process.returncode)
        self._process = None
        stack.close()
        return True

    def _begin(self, stack: ExitStack) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)  # A build that was stopped leaves a part.
        self.site.mkdir(parents=True)
        self.copy.mkdir(mode=0o700)  # Untracked files may hold keys.
        for path in self.copied:
            target = self.copy / path.relative_to(self.revision.folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, target, follow_symlinks=False)
        if edited := digests.changed(self.sources):
            self.failure = f"{edited[0].name} changed while it was copied: try again"

        programs = os.pathsep.join([str(Path(sys.executable).parent), self._environment["PATH"]])
        environment = {"SETUPTOOLS_SCM_PRETEND_VERSION": "0"} | self._environment
        environment |= {"GPUKIT_SITE": str(self.site), "PATH": programs, "PWD": str(self.copy)}
        environment["GIT_CEILING_DIRECTORIES"] = str(self.folder)
        if "GPUKIT_SITE" not in (self.command or ""):  # A plain `pip install .` goes there too.
            environment["PIP_TARGET"] = str(self.site)
        with self._log.open("wb") as log:
            command = ["/bin/sh", "-c", self.command or ""]
            self._process = processes.start(command, cwd=self.copy, env=environment, stdout=log)
        stack.callback(processes.stop, self._process)
        stack.callback(setattr, self, "_process", None)
        if self.command:
            print(f"Building {self}. Its output is in {self._log}", file=sys.stderr, flush=True)

    def _end(self, status: int) -> None:
        if status:
            end = self._end_of_log()
            command = without_passwords(self.command or "")
            self.failure = f"`{command}` failed for {self} with status {status}:\n{end}"
            self._failed.write_text(self.failure)
            for folder in (self.copy, self.site):  # Only the log is of use now.
                shutil.rmtree(folder, ignore_errors=True)
            print(self.failure, file=sys.stderr, flush=True)
        elif not self.failure:
            self._done.touch()

    def _end_of_log(self) -> str:
        end = log_tail(self._log).replace(f"{self.copy}/", "")
        return git.without_quotes_from(self.sources.keys() & self._untracked, end)

    def progress(self) -> str:
        with suppress(FileNotFoundError):
            return self._end_of_log().rpartition("\n")[2][:100]
        return ""


def finish(builds: Sequence[Build]) -> None:
    """Run the builds side by side. If this is interrupted, they are stopped."""
    began = time.monotonic()
    shown = 0
    with ExitStack() as all_builds:
        pending = {build: all_builds.enter_context(ExitStack()) for build in builds}
        while pending := {b: stack for b, stack in pending.items() if not b.advance(stack)}:
            time.sleep(0.02)
            if (seconds := int(time.monotonic() - began)) >= shown + _PROGRESS_SECONDS:
                shown = seconds
                for build in pending:
                    print(
                        f"  {build}, {seconds} s: {build.progress()}", file=sys.stderr, flush=True
                    )


@functools.lru_cache(maxsize=4)
def _sources(
    revision: Checkout, left_out: Path | None, state: str
) -> tuple[dict[Path, str], list[Path], str]:
    """Return the files to copy with their digests, the untracked ones, and one digest of them all.

    They are listed again only when ``state``, the fingerprint of a work tree, has changed.
    """
    paths: Iterable[Path]
    untracked = []
    if revision.is_work_tree:
        tracked, others = git.files_in(revision.folder)
        lies_among_packages = digests.is_library(revision.folder / ".git")
        new = (path for path in others if lies_among_packages or not digests.is_library(path))
        untracked = [path for path in new if not fingerprint.is_result(path)]
        paths = [*tracked, *untracked]
    else:
        paths = (path for path in revision.folder.rglob("*") if "__pycache__" not in path.parts)
    present = (path for path in paths if path.is_file() or path.is_symlink())
    wanted = (path for path in present if path != left_out and path.suffix != ".ipynb")
    sources = {path: digests.of_file(path) for path in sorted(wanted)}
    listed = [(path.relative_to(revision.folder), each) for path, each in sources.items()]
    return sources, untracked, digests.of_text(listed)
