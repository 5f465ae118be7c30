"""Noting the launches and allocations of one call, which is how a race learns what it does."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gpukit.device.interface import Function, Geometry, Ledger
from gpukit.device.source import Source


@dataclass
class Watch:
    """What gpukit did on the device during a ``watching()`` block."""

    launches: list[tuple[Source, Function, Geometry]] = field(default_factory=list)
    # This names each function of a Module that was called, with the digest of its library.
    modules: set[str] = field(default_factory=set)
    # These are the bytes that are allocated now, and the most that were at once.
    allocated: int = 0
    peak: int = 0
    ledger: Ledger = field(default_factory=Ledger)  # New arrays are entered here.

    @property
    def machine_code(self) -> list[str]:
        """Each kernel's digest comes with its launch's sizes, since those can differ alone.

        The tuner's cache stores this text, so its form must stay.
        """
        sizes = "Geometry(grid={}, block={}, shared={}, cluster={}, cooperative={})".format
        kernels = {f"{source.digest} {sizes(*geometry)}" for source, _, geometry in self.launches}
        return sorted(kernels | self.modules)

    def note(self, change: int) -> None:
        self.allocated += change
        self.peak = max(self.peak, self.allocated)


class _Watcher(threading.local):
    watch: Watch | None = None


watcher = _Watcher()
# This is set while hardware counters are read. They see every thread, but not into a graph.
counting = threading.Event()


@contextmanager
def watching(ledger: Ledger | None = None) -> Iterator[Watch]:
    """Note launches and allocations, and poison new arrays so that unwritten parts show."""
    outer = watcher.watch
    watcher.watch = Watch(ledger=ledger or Ledger())
    try:
        yield watcher.watch
    finally:
        watcher.watch = outer
