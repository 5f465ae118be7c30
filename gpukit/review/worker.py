"""Starting an isolated function's process, making requests that cannot hang, and carrying results.

An array that is unchanged is not sent again. ``server.py`` answers at the other end.
"""

import mmap
import multiprocessing
import numbers
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpukit import digests, files, processes
from gpukit.check.entry import RemoteError
from gpukit.check.harness.parts import parts_of
from gpukit.device import timer, transfer
from gpukit.device.arrays import is_array, to_device, view_of
from gpukit.device.buffers import fingerprints
from gpukit.errors import UsageError
from gpukit.processes import log_tail
from gpukit.review.origins import Places

# -P keeps the folder that it starts in off the path until gpukit has been imported.
_PROGRAM = """import sys
sys.path.append(sys.argv[3])
from gpukit.review.server import serve
serve(*map(int, sys.argv[1:3]))"""
_STARTING_SECONDS = 120  # Python's own start does not count as one of the user's calls.


class Worker:
    def __init__(self, places: Places, function: str, timeout: float) -> None:
        self.state: dict[str, Any] = {}  # This is the latest news of the worker's entry.
        self.timeout = timeout
        self._log = tempfile.NamedTemporaryFile(prefix="gpukit")  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        # Two revisions' extensions of one name must not be compiled into one folder.
        home = places.built or files.cache_folder("extensions")
        extensions = home / "extensions" / digests.of_text(str(places.file), function)[:16]
        environment = processes.worker_environment() | {"TORCH_EXTENSIONS_DIR": str(extensions)}
        with tempfile.TemporaryFile() as heartbeat, theirs:
            heartbeat.truncate(8)
            self._heartbeat = mmap.mmap(heartbeat.fileno(), 8)
            descriptors = theirs.fileno(), heartbeat.fileno()
            command = [
                sys.executable,
                "-P",
                "-c",
                _PROGRAM,
                *map(str, descriptors),
                files.IMPORTED_FROM,
            ]
            self._process = processes.start(
                [*processes.sanitizer_command(), *command],
                cwd=places.built / "copy" if places.built else places.file.parent,
                env=environment,
                pass_fds=descriptors,
                stdout=None if processes.under_sanitizer() else self._log,
            )
        self._stop = weakref.finalize(self, processes.stop, self._process)
        timer.workers.add(self)
        self._queued = 0
        self.send("state")
        self.send("load", places, function)
        self._started = False

    @property
    def is_running(self) -> bool:
        return self._stop.alive and self._process.poll() is None

    def stop(self) -> None:
        timer.workers.discard(self)
        self._stop()

    def hang_up(self) -> None:
        """Let the process end by itself."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self.timeout)
        self.stop()

    def send(self, request: str, *arguments: Any) -> None:
        """Queue a request, so that several sides can work at once."""
        self._queued += 1
        try:
            self._connection.send((request, arguments))
        except OSError:
            raise self._lost() from None

    def ask(self, request: str, *arguments: Any, consult: Any = None) -> Any:
        self.send(request, *arguments)
        return self.wait(consult)

    def wait(self, consult: Callable[[Any], Any] | None = None) -> Any:
        """Return the last queued request's answer. ``consult`` answers the worker's questions."""
        try:
            while True:
                kind, value, self.state = self._next_message()
                if kind == "judge" and consult:
                    self._connection.send(consult(value))
                    continue
                if kind == "refused":
                    raise UsageError(value)
                if kind == "raised":
                    dropout, why = value
                    raise RemoteError(why, dropout)
                self._queued -= 1
                if not self._queued:
                    return value
        except BaseException:  # It may be in any state, so the next case gets a new process.
            self.stop()
            raise

    def _next_message(self) -> tuple[str, Any, dict[str, Any]]:
        allowed = self.timeout if self._started else _STARTING_SECONDS
        beat = None
        deadline = 0.0
        while not self._connection.poll(0.1):
            if self._process.poll() is not None:
                raise self._lost()
            if beat != self._heartbeat[:]:
                beat = self._heartbeat[:]
                deadline = time.monotonic() + allowed
            if time.monotonic() > deadline:
                raise RemoteError(
                    f"it hung: one call took over {allowed:g} s, which timeout= can raise"
                )
        self._started = True
        try:
            return self._connection.recv()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            raise self._lost() from None

    def _lost(self) -> RemoteError:
        time.sleep(0.1)  # The pipe closes a moment before the process has its status.
        self.stop()
        status = self._process.returncode
        how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        last_words = " ".join(log_tail(Path(self._log.name)).splitlines()[-3:])
        return RemoteError(f"its process ended {how}. {last_words}".strip())


Place = tuple[Any, ...]  # These are the positions and keys that lead to one part of a result.


@dataclass
class PackedArray:
    values: np.ndarray | None  # None stands for the array that was last sent from this place.
    on_host: bool = False


class Sender:
    def __init__(self) -> None:
        self._sent: dict[Place, Any] = {}

    def pack(self, result: Any) -> Any:
        return _rebuilt(result, self._pack_part)

    def _pack_part(self, place: Place, part: Any) -> Any:
        if isinstance(part, numbers.Number | np.generic | str | None):
            return part
        parts = parts_of(part)
        if list(parts) != [""]:  # The other process may not be able to import its class.
            return {name: self._pack_part((*place, name), each) for name, each in parts.items()}
        view = view_of(parts[""], "its result")
        mark = view.shape, view.dtype, fingerprints([view])
        if self._sent.get(place) == mark:
            return PackedArray(None)
        self._sent[place] = mark
        return PackedArray(np.array(transfer.to_host(view)), view.on_host)


class Receiver:
    def __init__(self) -> None:
        self._received: dict[Place, Any] = {}

    def unpack(self, packed: Any) -> Any:
        return _rebuilt(packed, self._unpack_part)

    def _unpack_part(self, place: Place, part: Any) -> Any:
        if not isinstance(part, PackedArray):
            return part
        if part.values is not None:
            self._received[place] = part.values if part.on_host else to_device(part.values)
        return self._received[place]


def _rebuilt(thing: Any, convert: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """Containers become plain ones, since the other process cannot import the revision's own."""
    if isinstance(thing, Mapping):
        return {key: _rebuilt(part, convert, (*place, key)) for key, part in thing.items()}
    if isinstance(thing, list | tuple) and not is_array(thing):
        parts = [_rebuilt(part, convert, (*place, index)) for index, part in enumerate(thing)]
        return parts if isinstance(thing, list) else tuple(parts)
    return convert(place, thing)


class Input(NamedTuple):
    """This describes an array as it was when a side's function had made it."""

    name: str
    layout: tuple[tuple[int, ...], str]  # These are its shape and its dtype.
    fingerprint: int
    is_written: bool
