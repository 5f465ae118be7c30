"""Named ranges of host work, which a profile or Nsight shows above the kernels queued in them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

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
