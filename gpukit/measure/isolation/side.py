"""``gpukit.isolated``, which names a function and the revision that it is to run in."""

import os
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpukit.errors import UsageError
from gpukit.identity import contents, made
from gpukit.measure.entry import Lost
from gpukit.measure.isolation.building import Build
from gpukit.measure.isolation.link import Link
from gpukit.measure.isolation.origins import Places
from gpukit.revisions import folders

_NOT_CODE = (".md", ".rst", ".png", ".jpg", ".svg", ".pdf", ".ipynb")


class Side:
    """A side is a function in a revision. Calling it gives a contender for those arguments.

    Its process serves one race after another, until a file that it was made from changes.
    """

    def __init__(
        self, file: Path, function: str, folder: Path | None, build: str | None, timeout: float
    ) -> None:
        self.file = file
        self.function = function
        self._revision = folders.home_of(folder / "any file") if folder else None
        if folder and not (self._revision and self._revision.folder == folder):
            raise UsageError(f"revision must be what gpukit.revision() returns, not {folder}")
        self._command = build
        self._timeout = timeout
        self._build: Build | None = None
        self._read: dict[Path, str] = {}  # The processes have read these files.
        self._idle: list[Link] = []

    def __call__(self, **arguments: Any) -> "Call":
        try:
            pickle.dumps(arguments)
        except Exception as error:
            raise TypeError(f"an isolated function takes plain values: {error}") from None
        return Call(self, arguments)

    def __str__(self) -> str:
        return f"{self.file.name}:{self.function}"

    def _made_of(self) -> tuple[Any, ...]:
        """Tell identity/reach.py what this is. The files' contents are noted when it is used."""
        return (
            str(self.file),
            self.function,
            self._revision and str(self._revision.folder),
            self._command,
        )

    def build(self) -> Build | None:
        """Return the build that the files now call for. Processes of an older one are stopped."""
        build = Build(self._revision, self._command, self.file) if self._revision else None
        is_the_same = build and self._build and build.key == self._build.key
        if (build and not is_the_same) or contents.changed(self._read):
            while self._idle:
                self._idle.pop().stop()
            self._read = {}
        if not is_the_same:
            self._build = build
        return self._build

    def borrow(self) -> Link:
        """Return a process for one contender. The build must be over."""
        made.note(made.Made(python={self.file: contents.of_file(self.file)}, common={self.file}))
        if self._build and self._build.failure:
            self._note_all_sources()
            raise Lost(self._build.failure)
        while self._idle:
            if (link := self._idle.pop()).is_running:
                return link
        places = Places(self.file)
        if build := self._build:
            places = Places(self.file, str(build), build.revision.work_tree, build.folder)
        return Link(places, self.function, self._timeout)

    def give_back(self, link: Link) -> None:
        """Note what the process has read, as the revision's files, and keep it for later."""
        if not link.is_running:
            return self._note_all_sources()
        read, libraries = link.ask("what_it_read")
        link.ask("forget")
        self._idle.append(link)
        self._read = read.files
        found = made.Made()
        for kind in ("built", "python", "opened"):
            originals = {self._original(*each): each[1] for each in getattr(read, kind).items()}
            setattr(found, kind, {path: each for path, each in originals.items() if path})
        if build := self._build:
            compiled = [contents.of_file(p) for p in libraries if p.is_relative_to(build.folder)]
            if compiled or build.command:  # A compiler that we cannot watch may have read any file.
                self._note_all_sources()
                compiled = compiled or [build.key]
            digests = [*compiled, *(digest for _, digest in read.machine_code)]
            found.machine_code = {(build.revision.folder, digest) for digest in digests}
        made.note(found)

    def _note_all_sources(self) -> None:
        if self._build:
            sources = self._build.sources
            made.note(
                made.Made(copied={p: d for p, d in sources.items() if p.suffix not in _NOT_CODE})
            )

    def _original(self, path: Path, digest: str) -> Path | None:
        """Return the revision's file of which ``path`` is a copy, or None if a build made it."""
        if not (self._build and path.is_relative_to(self._build.folder)):
            return path
        sources = self._build.sources
        alike = [each for each in sources if sources[each] == digest and each.name == path.name]
        # Files such as __init__.py are often alike, and the folder's name then tells them apart.
        return max(alike, key=lambda each: each.parent.name == path.parent.name, default=None)


@dataclass(frozen=True)
class Call:
    """A call is a contender that runs in its side's process."""

    side: Side
    arguments: dict[str, Any]

    def _made_of(self) -> tuple[Any, ...]:
        return self.side, self.arguments

    def __call__(self) -> Any:
        raise UsageError(
            f"{self.side} runs in a process of its own: give it to race, bench or Trial as it is."
        )


def isolated(
    target: str,
    revision: str | os.PathLike[str] | None = None,
    build: str | None = None,
    timeout: float = 120,
) -> Side:
    """Return a side of a race: ``side(n=4096)`` is a contender that runs in a process of its own.

    target: ``"FILE:FUNCTION"``. The function makes the inputs, and returns a Trial with one
        contender and its ``args``, or else a closure. The file is taken as it is now,
        whatever the revision.
    revision: what ``gpukit.revision`` returns. The process imports from a private copy of it.
    build: a shell command, run once in that copy, which installs into ``$GPUKIT_SITE``.
    timeout: the seconds that one call may take, be it of the function or of its work.

    The revision's code runs with your rights. This is no sandbox.
    """
    file, function = split_target(target)
    if build and revision is None:
        raise UsageError("a build needs a revision: gpukit.revision() is the work tree")
    if not timeout > 0:
        raise ValueError(f"timeout must be positive, got {timeout}")
    return Side(
        file, function, None if revision is None else Path(revision), build or None, timeout
    )


def split_target(target: str) -> tuple[Path, str]:
    if not (parts := re.fullmatch(r"(.+\.py):(\w+)", str(target))):
        raise UsageError(f"Name the function as in bench.py:case, not as {target!r}.")
    if not Path(parts[1]).is_file():
        raise UsageError(f"There is no file {parts[1]}.")
    return Path(parts[1]).resolve(), parts[2]
