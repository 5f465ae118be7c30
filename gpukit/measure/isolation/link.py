"""Starting a side's process, and making requests of it that cannot hang."""

import mmap
import multiprocessing
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpukit import files, processes
from gpukit.device import sanitizing
from gpukit.errors import UsageError
from gpukit.identity import contents
from gpukit.measure import company
from gpukit.measure.entry import Lost
from gpukit.measure.isolation.building import end_of
from gpukit.measure.isolation.origins import Places

# -P keeps the folder that it starts in off the path until gpukit has been imported.
_PROGRAM = """import sys
sys.path.append(sys.argv[3])
from gpukit.measure.isolation.worker import serve
serve(*map(int, sys.argv[1:3]))"""
_STARTING_SECONDS = 120  # Python's own start does not count as one of the user's calls.


class Link:
    def __init__(self, places: Places, function: str, timeout: float) -> None:
        self.state: dict[str, Any] = {}  # This is the latest news of the worker's entry.
        self.timeout = timeout
        self._log = tempfile.NamedTemporaryFile(prefix="gpukit")  # noqa: SIM115
        self._connection, theirs = multiprocessing.Pipe()
        # Two revisions' extensions of one name must not be compiled into one folder.
        home = places.built or files.cache_folder("extensions")
        extensions = home / "extensions" / contents.of_text(str(places.file), function)[:16]
        environment = sanitizing.workers_environment() | {"TORCH_EXTENSIONS_DIR": str(extensions)}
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
                [*sanitizing.command(), *command],
                cwd=places.built / "copy" if places.built else places.file.parent,
                env=environment,
                pass_fds=descriptors,
                stdout=None if sanitizing.active() else self._log,
            )
        self._stop = weakref.finalize(self, processes.stop, self._process)
        company.sides.add(self)
        self._queued = 0
        self.send("state")
        self.send("load", places, function)
        self._started = False

    @property
    def is_running(self) -> bool:
        return self._stop.alive and self._process.poll() is None

    def stop(self) -> None:
        company.sides.discard(self)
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
                    raise Lost(why.partition(" CUDA cannot recover")[0], dropout)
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
                raise Lost(f"it hung: one call took over {allowed:g} s, which timeout= can raise")
        self._started = True
        try:
            return self._connection.recv()  # type: ignore[no-any-return]
        except (EOFError, OSError):
            raise self._lost() from None

    def _lost(self) -> Lost:
        time.sleep(0.1)  # The pipe closes a moment before the process has its status.
        self.stop()
        status = self._process.returncode
        how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        last_words = " ".join(end_of(Path(self._log.name)).splitlines()[-3:])
        return Lost(f"its process ended {how}. {last_words}".strip())
