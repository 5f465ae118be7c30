"""What each thread notes while it is watched, profiled or kept from copying."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from gpukit.device.interface import Function, Geometry
from gpukit.device.ownership import hand_back, here
from gpukit.device.source import Source
from gpukit.errors import TransferError


@dataclass
class Watch:
    """What gpukit did on the device during a ``watching()`` block."""

    launches: list[tuple[Source, Function, Geometry]] = field(default_factory=list)
    modules: set[str] = field(default_factory=set)  # each function that was called, with its digest
    allocated: int = 0  # bytes that are, now
    peak: int = 0

    @property
    def machine_code(self) -> list[str]:
        """With the launches' sizes, which show a difference that the code alone does not."""
        kernels = {f"{source.digest} {geometry}" for source, _, geometry in self.launches}
        return sorted(kernels | self.modules)

    def note(self, change: int) -> None:
        self.allocated += change
        self.peak = max(self.peak, self.allocated)


class Span(NamedTuple):
    name: str
    start: int
    end: int
    depth: int
    operation: bool


@dataclass
class Spans:
    """The named ranges of host work during a profile."""

    now: Callable[[], int]
    depth: int = 0
    finished: list[Span] = field(default_factory=list)

    @contextmanager
    def named(self, name: str, operation: bool) -> Iterator[None]:
        start, self.depth = self.now(), self.depth + 1
        try:
            yield
        finally:
            self.depth -= 1
            self.finished.append(Span(name, start, self.now(), self.depth, operation))


class _ThreadState(threading.local):
    watch: Watch | None = None
    spans: Spans | None = None
    transfers_allowed = True
    allocator: Callable[[tuple[int, ...], np.dtype], Any] | None = None  # another library's


state = _ThreadState()
counting = threading.Event()  # hardware counters see every thread, but not into a graph


_NO_SPAN = nullcontext()
_NSIGHT = "NVTX_INJECTION64_PATH" in os.environ and find_spec("nvtx")  # it sets that for its ranges
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def span(name: str) -> AbstractContextManager[None]:
    """Name a range of host work, and the kernels queued in it, for a profile or for Nsight."""
    if state.spans is not None:
        return state.spans.named(str(name), operation=False)
    return for_nsight(name)


def for_nsight(name: str) -> AbstractContextManager[None]:
    return import_module("nvtx").annotate(str(name), domain="gpukit") if _NSIGHT else _NO_SPAN


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes each call of a public operation a span, and ``borrowing``, spelled out for speed."""

    @functools.wraps(function)
    def spanned(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        outer, here.borrowed = here.borrowed, []
        try:
            if state.spans is None:
                return function(*arguments, **options)
            with state.spans.named(function.__name__, operation=True):
                return function(*arguments, **options)
        finally:
            borrowed, here.borrowed = here.borrowed, outer
            if borrowed:
                hand_back(borrowed)

    return spanned


@contextmanager
def setting(name: str, value: Any) -> Iterator[Any]:
    """Change a part of this thread's state for the length of a block."""
    outer = getattr(state, name)
    setattr(state, name, value)
    try:
        yield value
    finally:
        setattr(state, name, outer)


def watching() -> AbstractContextManager[Watch]:
    """Note launches and allocations, and poison new arrays so that unwritten parts show."""
    return setting("watch", Watch())


def no_transfers() -> AbstractContextManager[Any]:
    """Raise ``TransferError`` where gpukit would copy between host and device in this thread."""
    return setting("transfers_allowed", False)


def permit_transfer(nbytes: int, direction: str) -> None:
    if here.capture or here.lane.capture:
        raise TransferError(
            f"a graph cannot copy {nbytes:,} bytes {direction} when it is replayed: "
            "give it device arrays, also for lengths and tags, and read its results afterwards"
        )
    if not state.transfers_allowed:
        raise TransferError(f"this would copy {nbytes:,} bytes {direction}, inside no_transfers()")
