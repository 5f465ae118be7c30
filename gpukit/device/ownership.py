"""Who owns a stream or an array, and who waits for whom. docs/operations.md states the rule.

An example with two streams::

    with gpukit.stream(a):
        y = gpukit.softmax(x)    # 1
    with gpukit.stream(b):
        z = gpukit.softmax(y)    # 2
    with gpukit.stream(a):
        y.set(zeros)             # 3

Each ``with`` block is a ``StreamScope``. The memory of ``y`` has a ``Usage``, which lists the
scopes that wrote it last and those that have read it since.

1. The first scope writes ``y``. As its block ends, an event is recorded on stream ``a``.
2. The second scope reads ``y``, so it first waits for that event. Other readers need not wait
   for this one.
3. The third scope writes ``y``, so it first waits for the writer and for every reader.

All of this waiting is done by the GPU. The host never blocks.

Another library's array has no ``Usage``, since we cannot see what that library does with it. The
library's current stream is called the lender. Our stream waits for the lender before a call,
which is ``borrow``, and the lender waits for our stream after it, which is ``hand_back``.

A stream is touched only inside its ``with`` block, so the user may destroy it afterwards. Memory is
reused only after all its readers and writers. A graph's replay is ordered as one call is.
"""

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gpukit.device.current import current
from gpukit.errors import UsageError

Made = TypeVar("Made")


class StreamScope:
    """A stretch of work on one stream, such as a ``with gpukit.stream(...)`` block."""

    __slots__ = ("_end", "_stream", "handle")

    def __init__(self, handle: int, stream: Any = None) -> None:
        # DLPack and the CUDA array interface give the default stream the number 1.
        self.handle = 0 if handle == 1 else handle
        self._stream = stream  # This reference keeps the stream alive.
        # Once closed, this holds the graph that the work went into and the event at its end.
        self._end: tuple[int, Any] | None = None

    @property
    def capture(self) -> int:
        """The id of the graph that the work is captured into, or 0 if there is none."""
        return self._end[0] if self._end else self.handle and current().capture_id(self.handle)

    def close(self) -> None:
        """Let an event stand for the stream from now on, since its owner may destroy it."""
        self._end = (self.capture, current().record(self.handle))
        self._stream = None

    def wait_for(self, other: "StreamScope") -> None:
        """Make later work here wait for what ``other`` has queued.

        A graph cannot wait for work outside it, so that is left to whoever replays the graph.
        """
        end = other._end
        if (end or other.handle != self.handle) and other.capture == self.capture:
            current().wait(self.handle, end[1] if end else current().record(other.handle))


DEFAULT = StreamScope(0)


class Usage:
    """The scopes that have touched one allocation of ours."""

    __slots__ = ("lenders", "users", "writers")

    def __init__(self) -> None:
        self.writers: tuple[StreamScope, ...] = (this_thread.scope,)
        # The users are the last writers, and the scopes that have read the memory since.
        self.users: tuple[StreamScope, ...] = self.writers
        # Libraries that have wrapped the memory may use it on these scopes at any time.
        self.lenders: tuple[StreamScope, ...] = ()

    def use(self, writes: bool) -> None:
        """Make the current scope wait until it may read or write the memory, and note its use."""
        scope = this_thread.scope
        if writes and not self.users == self.writers == (scope,):
            self.finish_before(scope)
            self.users = self.writers = (scope,)
        elif scope not in self.users:
            for writer in self.writers:
                scope.wait_for(writer)
            # A later scope on a stream stands for an earlier one, so the list stays short.
            for earlier in (each for each in self.users if each.handle == scope.handle):
                scope.wait_for(earlier)
            self.users = (*(each for each in self.users if each.handle != scope.handle), scope)
        for lender in self.lenders:
            borrow(lender)

    def finish_before(self, scope: StreamScope) -> None:
        for user in (*self.users, *self.lenders):
            scope.wait_for(user)

    def share(self, scope: StreamScope) -> None:
        """Note that the address was taken, and may be written on the current scope or this one."""
        self.use(writes=True)
        if scope.handle != this_thread.scope.handle:
            scope.wait_for(this_thread.scope)
            self.users = self.writers = (this_thread.scope, scope)

    def lend(self, scope: StreamScope) -> None:
        self.finish_before(scope)
        if all(scope.handle != each.handle for each in self.lenders):
            self.lenders += (scope,)


@dataclass
class Capture:
    """What a graph owns, and so keeps alive for its replays."""

    # All the memory that was allocated during the capture shares this usage.
    usage: Usage
    # Blocks of that memory wait here while no array has them.
    idle: dict[Any, list[Any]] = field(default_factory=dict)
    # These arrays come from outside the graph. ``uses`` says whether the graph writes each.
    arrays: list[Any] = field(default_factory=list)
    uses: dict[Usage, bool] = field(default_factory=dict)


def once(make: Callable[[], Made]) -> Callable[[], Made]:
    """Cache what all threads must share. ``functools.cache`` alone lets two make one each."""
    cached = functools.cache(make)
    making = threading.RLock()

    @functools.wraps(make)
    def shared() -> Made:
        with making:
            return cached()

    return shared


class _ThisThread(threading.local):
    """Where the current thread queues its work, and what that work holds."""

    # The call that is under way has borrowed these arrays, each from its lender.
    borrowed: list[tuple[StreamScope | None, Any]] | None = None
    capture: Capture | None = None
    # This is cuBLAS's workspace, which only one stream at a time may use.
    workspace: Any = None
    # When another library calls us, its allocator makes our results and scratch space.
    allocator: Callable[[tuple[int, ...], Any], Any] | None = None
    may_transfer = True  # This is false inside ``no_transfers()``.

    def __init__(self) -> None:
        self.scope = StreamScope(0)
        self.stream = 0


this_thread = _ThisThread()
# Arrays without a lender are held here, each list with the event after which it may be freed.
_unreturned: deque[tuple[Any, Any]] = deque()


def use(array: Any, usage: Usage | None, writes: bool) -> None:
    """Call this before every use of a device array. Only our arrays have a ``usage``."""
    if usage:
        usage.use(writes)
    if (capture := this_thread.capture) and usage is not capture.usage:
        capture.arrays.append(array)
        if usage:
            capture.uses[usage] = writes or capture.uses.get(usage, False)


def borrow(lender: StreamScope | None, array: Any = None) -> None:
    """Wait for the lender. Without one, hold ``array`` until the call's work is done."""
    if lender:
        if lender.handle == this_thread.stream:
            return
        if lender.capture and not this_thread.scope.capture:
            raise UsageError(
                "This array's stream is being captured into a graph, and gpukit's is not: "
                "put the call inside `with gpukit.stream(that_stream):`"
            )
        this_thread.scope.wait_for(lender)
    if this_thread.borrowed is not None:
        this_thread.borrowed.append((lender, array))


def hand_back(borrowed: list[tuple[StreamScope | None, Any]]) -> None:
    """Make each lender wait for our work, and let go of held arrays whose work is done."""
    for lender in {lender.handle: lender for lender, _ in borrowed if lender}.values():
        lender.wait_for(this_thread.scope)
    if (
        held := [array for lender, array in borrowed if not lender]
    ) and not this_thread.scope.capture:
        device = current()
        _unreturned.append((device.record(this_thread.stream), held))
        for _ in range(len(_unreturned)):
            if not device.reached((oldest := _unreturned.popleft())[0]):
                _unreturned.append(oldest)


@contextmanager
def borrowing() -> Iterator[None]:
    """Put this round a call that may be given other libraries' arrays."""
    outer = this_thread.borrowed
    this_thread.borrowed = []
    try:
        yield
    finally:
        borrowed = this_thread.borrowed
        this_thread.borrowed = outer
        hand_back(borrowed or [])


def run_on_stream(handle: int, allocator: Any, work: Callable[..., Any], *arguments: Any) -> Any:
    """Run ``work`` on another library's stream, with its allocator. That library orders the work.

    This is a function because two context managers would cost as much as a launch.
    """
    outer = this_thread.stream, this_thread.workspace, this_thread.allocator
    this_thread.stream = handle
    this_thread.workspace = None
    this_thread.allocator = allocator
    try:
        return work(*arguments)
    finally:
        this_thread.stream, this_thread.workspace, this_thread.allocator = outer


def running_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def cupy_scope() -> StreamScope:
    chosen = sys.modules["cupy"].cuda.get_current_stream()
    return StreamScope(chosen.ptr, chosen)


def library_scopes() -> list[StreamScope]:
    """Return the default stream, and the streams that PyTorch and CuPy are on."""
    scopes = [DEFAULT, cupy_scope()] if "cupy" in sys.modules else [DEFAULT]
    if torch := running_torch():
        scopes.append(StreamScope(torch._C._cuda_getCurrentRawStream(0)))
    return scopes


@contextmanager
def stream(chosen: Any) -> Iterator[int]:
    """Queue this thread's work on a PyCUDA, CuPy or PyTorch stream, or on a raw handle."""
    scope = StreamScope(handle_of(chosen, "stream"), chosen)
    outer = this_thread.scope
    outer_workspace = this_thread.workspace
    this_thread.scope = scope
    this_thread.stream = scope.handle
    this_thread.workspace = None
    try:
        yield scope.handle
    finally:
        this_thread.scope = outer
        this_thread.stream = outer.handle
        this_thread.workspace = outer_workspace
        scope.close()


def handle_of(chosen: Any, what: str) -> int:
    names = ("cuda_stream", "ptr", "handle")
    handle = next((getattr(chosen, name) for name in names if hasattr(chosen, name)), chosen)
    if not isinstance(handle, int) or handle < 0 or hasattr(chosen, "shape"):
        raise TypeError(f"{what} must be a CUDA stream or its handle, not {chosen!r:.60}")
    return handle
