"""Collecting the files that gpukit's compilers and isolated processes read during some work.

with noting() as made:
    work()
made.changed()  # Later, these are the files that no longer hold what the work read.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from gpukit.identity import contents


@dataclass
class Made:
    """Each file has the digest of what it held when it was read."""

    built: dict[Path, str] = field(default_factory=dict)  # A compiler or a linker read these.
    python: dict[Path, str] = field(default_factory=dict)  # The work's own Python is in these.
    opened: dict[Path, str] = field(default_factory=dict)  # A revision's process opened these.
    copied: dict[Path, str] = field(default_factory=dict)  # A user's own build was given these.
    common: set[Path] = field(default_factory=set)  # Every revision is given these very files.
    # Each piece of machine code has its digest here, after the folder of the revision it is from.
    machine_code: set[tuple[Path | None, str]] = field(default_factory=set)

    @property
    def files(self) -> dict[Path, str]:
        return self.copied | self.opened | self.built | self.python

    def add(self, other: "Made") -> None:
        for name, noted in vars(other).items():
            getattr(self, name).update(noted)

    def changed(self) -> list[Path]:
        return contents.changed(self.files)


_scopes = [Made()]


def innermost() -> Made:
    return _scopes[-1]


@contextmanager
def noting() -> Iterator[Made]:
    made = Made()
    _scopes.append(made)
    try:
        yield made
    finally:
        _scopes[:] = [each for each in _scopes if each is not made]


def note(work: Made) -> None:
    """Note what another process has read."""
    for made in _scopes[1:]:
        made.add(work)


def note_built(
    files: Mapping[Path, str], machine_code: tuple[Path | None, str] | None = None
) -> None:
    for made in _scopes[1:]:
        made.built |= files
        if machine_code:
            made.machine_code.add(machine_code)
