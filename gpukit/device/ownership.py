"""Who owns a stream or an array, and who waits for whom. docs/operations.md states the rule.

A ``Lane`` is one spell of work on a stream. A ``Usage`` says which lanes have touched an
allocation of ours. Another library's array has no such record, so its library's stream, the
lender, is waited for before a call and made to wait after it.
"""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpukit.device.current import current
from gpukit.errors import UsageError


class Lane:
    __slots__ = ("_end", "_stream", "handle")

    def __init__(self, handle: int, stream: Any = None) -> None:
        self.handle = 0 if handle == 1 else handle  # the protocols call the default stream 1
        self._stream = stream  # only to keep it alive
        self._end: tuple[int, Any] | None = None

    @property
    def capture(self) -> int:
        """The graph that it is captured into, or 0."""
        return self._end[0] if self._end else self.handle and current().capture_id(self.handle)

    def close(self) -> None:
        """From now on an event stands for the stream, which may be destroyed."""
        self._end, self._stream = (self.capture, current().record(self.handle)), None

    def wait_for(self, other: "Lane") -> None:
        """A graph cannot wait for work outside it: that is left to whoever replays it."""
        end = other._end
        if (end or other.handle != self.handle) and other.capture == self.capture:
            current().wait(self.handle, end[1] if end else current().record(other.handle))


DEFAULT = Lane(0)


class Usage:
    __slots__ = ("lenders", "users", "writers")

    def __init__(self) -> None:
        self.writers: tuple[Lane, ...] = (here.lane,)
        self.users: tuple[Lane, ...] = self.writers  # they, and those that have read since
        self.lenders: tuple[Lane, ...] = ()  # of libraries that wrap it, and use it at any time

    def use(self, writes: bool) -> None:
        """The current lane is about to."""
        lane = here.lane
        if writes and not self.users == self.writers == (lane,):
            self.finish_before(lane)
            self.users = self.writers = (lane,)
        elif lane not in self.users:
            for writer in self.writers:
                lane.wait_for(writer)
            # A later spell on a stream stands for an earlier one, so the list stays short.
            for earlier in (each for each in self.users if each.handle == lane.handle):
                lane.wait_for(earlier)
            self.users = (*(each for each in self.users if each.handle != lane.handle), lane)
        for lender in self.lenders:
            borrow(lender)

    def finish_before(self, lane: Lane) -> None:
        for user in (*self.users, *self.lenders):
            lane.wait_for(user)

    def share(self, lane: Lane) -> None:
        """Somebody took the address, and may write on the current lane or on this one."""
        self.use(writes=True)
        if lane.handle != here.lane.handle:
            lane.wait_for(here.lane)
            self.users = self.writers = (here.lane, lane)

    def lend(self, lane: Lane) -> None:
        self.finish_before(lane)
        if all(lane.handle != each.handle for each in self.lenders):
            self.lenders += (lane,)


@dataclass
class Capture:
    """What a graph owns."""

    usage: Usage  # of all the memory that was allocated in it
    idle: dict[Any, list[Any]] = field(default_factory=dict)  # that memory, while no array has it
    arrays: list[Any] = field(default_factory=list)  # from outside
    uses: dict[Usage, bool] = field(default_factory=dict)  # and whether it writes them


class _Here(threading.local):
    borrowed: list[tuple[Lane | None, Any]] | None = None  # in the call under way
    capture: Capture | None = None
    workspace: Any = None  # cuBLAS's, which only one stream at a time can use

    def __init__(self) -> None:
        self.lane, self.stream = Lane(0), 0


here = _Here()
_unreturned: deque[tuple[Any, Any]] = deque()


def use(array: Any, usage: Usage | None, writes: bool) -> None:
    """Before every use of a device array. Only ours have a ``usage``."""
    if usage:
        usage.use(writes)
    if (capture := here.capture) and usage is not capture.usage:
        capture.arrays.append(array)
        if usage:
            capture.uses[usage] = writes or capture.uses.get(usage, False)


def borrow(lender: Lane | None, array: Any = None) -> None:
    """Without a lender to hand it back to, ``array`` is held until the call's work is done."""
    if lender:
        if lender.handle == here.stream:
            return
        if lender.capture and not here.lane.capture:
            raise UsageError(
                "This array's stream is being captured into a graph, and gpukit's is not: "
                "put the call inside `with gpukit.stream(that_stream):`"
            )
        here.lane.wait_for(lender)
    if here.borrowed is not None:
        here.borrowed.append((lender, array))


def hand_back(borrowed: list[tuple[Lane | None, Any]]) -> None:
    for lender in {lender.handle: lender for lender, _ in borrowed if lender}.values():
        lender.wait_for(here.lane)
    if (held := [array for lender, array in borrowed if not lender]) and not here.lane.capture:
        device = current()
        _unreturned.append((device.record(here.stream), held))
        for _ in range(len(_unreturned)):
            if not device.reached((oldest := _unreturned.popleft())[0]):
                _unreturned.append(oldest)


@contextmanager
def borrowing() -> Iterator[None]:
    """Round a call that may be given other libraries' arrays."""
    outer, here.borrowed = here.borrowed, []
    try:
        yield
    finally:
        borrowed, here.borrowed = here.borrowed, outer
        hand_back(borrowed)


def running_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def cupy_lane() -> Lane:
    chosen = sys.modules["cupy"].cuda.get_current_stream()
    return Lane(chosen.ptr, chosen)


def library_lanes() -> list[Lane]:
    """The default stream, and those that PyTorch and CuPy are on."""
    lanes = [DEFAULT, cupy_lane()] if "cupy" in sys.modules else [DEFAULT]
    if torch := running_torch():
        lanes.append(Lane(torch._C._cuda_getCurrentRawStream(0)))
    return lanes


@contextmanager
def stream(chosen: Any) -> Iterator[int]:
    """Queue this thread's work on a PyCUDA, CuPy or PyTorch stream, or on a raw handle."""
    lane, outer = Lane(handle_of(chosen, "stream"), chosen), (here.lane, here.workspace)
    here.lane, here.stream, here.workspace = lane, lane.handle, None
    try:
        yield lane.handle
    finally:
        (here.lane, here.workspace), here.stream = outer, outer[0].handle
        lane.close()


def handle_of(chosen: Any, what: str) -> int:
    names = ("cuda_stream", "ptr", "handle")
    handle = next((getattr(chosen, name) for name in names if hasattr(chosen, name)), chosen)
    if not isinstance(handle, int) or handle < 0 or hasattr(chosen, "shape"):
        raise TypeError(f"{what} must be a CUDA stream or its handle, not {chosen!r:.60}")
    return handle
