"""Noting what work does: its launches and allocations for a race, and its spans for a profile.

A span is a named range of host work, which is shown above the kernels that were queued in it.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

from gpukit.device.interface import Function, Geometry, Ledger
from gpukit.device.source import Source


@dataclass
class Watch:
    """What gpukit did on the device during a ``watching()`` block."""

    launches: list[tuple[Source, Function, Geometry]] = field(default_factory=list)
    # Each call of a Module's function has its name, its library's digest and its launch's sizes.
    modules: set[tuple[str, str, tuple[int, ...]]] = field(default_factory=set)
    # These are the bytes that are allocated now, and the most that were at once.
    allocated: int = 0
    peak: int = 0
    ledger: Ledger = field(default_factory=Ledger)  # New arrays are entered here.

    @property
    def machine_code(self) -> list[str]:
        """Each kernel's digest comes with its launch's sizes, since those can differ alone."""
        kernels = {f"{source.digest} {geometry}" for source, _, geometry in self.launches}
        return sorted(kernels | set(map(str, self.modules)))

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


_NO_SPAN = nullcontext()
# Nsight sets this variable in the programs that it runs, to collect their ranges.
_NSIGHT = "NVTX_INJECTION64_PATH" in os.environ and find_spec("nvtx")


class HostSpan(NamedTuple):
    name: str
    start: int
    end: int
    depth: int
    operation: bool


@dataclass
class Spans:
    """The spans of one profile, timed by that profile's clock."""

    now: Callable[[], int]
    depth: int = 0
    finished: list[HostSpan] = field(default_factory=list)

    @contextmanager
    def named(self, name: str, operation: bool) -> Iterator[None]:
        start = self.now()
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1
            self.finished.append(HostSpan(name, start, self.now(), self.depth, operation))


class _Recorder(threading.local):
    spans: Spans | None = None


recorder = _Recorder()


@contextmanager
def recording_spans(now: Callable[[], int]) -> Iterator[Spans]:
    """Collect the spans that this thread opens during the block."""
    outer = recorder.spans
    recorder.spans = Spans(now)
    try:
        yield recorder.spans
    finally:
        recorder.spans = outer


def span(name: str) -> AbstractContextManager[None]:
    """Name a range of host work, and the kernels queued in it, for a profile or for Nsight."""
    if recorder.spans is not None:
        return recorder.spans.named(str(name), operation=False)
    return for_nsight(name)


def for_nsight(name: str) -> AbstractContextManager[None]:
    return import_module("nvtx").annotate(str(name), domain="gpukit") if _NSIGHT else _NO_SPAN
