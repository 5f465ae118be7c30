"""A side's process. It makes the user's inputs, and has a harness and a timer for that one work.

The referee stays in the race's process, which has the rivals' results. It asks for each checked
call. A timed result is sent there only if its bits differ from those that were accepted.
"""

import fcntl
import gc
import inspect
import mmap
import os
import random
import runpy
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from gpukit import digests
from gpukit.check.entry import Entry, Raised, RemoteError, WrongResult, dropout_for
from gpukit.check.harness.arguments import Variation
from gpukit.check.harness.contender import CallResult, Contender
from gpukit.check.harness.snapshot import RaceState
from gpukit.check.other_inputs import ANOTHER_SEED
from gpukit.check.trial import Trial
from gpukit.check.warm_up import warm_up
from gpukit.device.buffers import Buffer
from gpukit.device.copies import private_copy
from gpukit.device.current import current
from gpukit.errors import DeviceFault, GpukitError, UsageError
from gpukit.measure.sampling import Runner
from gpukit.measure.tools.counters import record_kernels
from gpukit.review.origins import Origins, Places, loaded_libraries
from gpukit.review.worker import Input, Sender

_SEEDED = {"torch": "manual_seed", "cupy.random": "seed"}
# These fields of the entry go back with every answer.
_LEARNT = (
    *("alterable", "written_args", "has_own_arrays", "keeps", "unwritten", "is_idle"),
    *("updates_in_place", "changes_the_module", "uses_rng", "switched", "doubt", "dtype"),
    "result_bytes",
)


class Server:
    """Each method without an underscore is a request that the race's process can make."""

    def __init__(
        self, connection: Connection, heartbeat: memoryview, read: digests.FilesRead
    ) -> None:
        self._read = read
        self._connection = connection
        self._heartbeat = heartbeat
        self._stack = ExitStack()
        self._entry: Entry | None = None

    def load(self, places: Places, function: str) -> None:
        self._places = places
        self._origins = Origins(places)
        _remove_stale_locks(Path(os.environ["TORCH_EXTENSIONS_DIR"]))
        sys.addaudithook(self._origins.on_audit)
        sys.path[:0] = places.path()
        sys.argv = [str(places.file)]
        _seed(0)
        self._read.python[places.file] = digests.of_file(places.file)
        self._namespace = runpy.run_path(str(places.file), run_name=places.file.stem)
        if not callable(self._namespace.get(function)):
            raise UsageError(f"{places.file.name} has no function {function!r}.")
        self._function = self._namespace[function]

    def prepare(self, arguments: dict[str, Any]) -> tuple[int | None, float | None]:
        """Make the inputs. Return the bytes and the arithmetic, if the function has given them."""
        self.forget()
        if "seed" in inspect.signature(self._function).parameters:
            arguments = {"seed": 0} | arguments
        self._arguments = arguments
        self._trial = self._make(arguments.get("seed") or 0)
        self._sender = Sender()
        return self._trial.nbytes, self._trial.flops

    def _make(self, seed: int) -> Trial:
        arguments = self._arguments | ({"seed": seed} if "seed" in self._arguments else {})
        seeded = _seed(seed)
        made_by_user = self._function(**arguments)
        if seeded != [name for name in _SEEDED if name in sys.modules]:
            del made_by_user  # It imported a library, which was therefore not seeded.
            _seed(seed)
            made_by_user = self._function(**arguments)
        self._origins.require_own_code()
        _seed(seed)  # The two sides' set-ups may have drawn different amounts.
        return _trial_of(made_by_user, self._function.__name__)

    def call_once(self) -> None:
        if self._trial.reset:
            self._trial.reset()
        (work,) = self._trial.contenders.values()
        work(*private_copy(self._trial.args).value)
        current().synchronize()

    def warm_up(self, name: str, answer_is_fixed: bool) -> tuple[list[Input], int, str]:
        """Return its inputs, their bytes on the device, and their shapes."""
        self._stack.enter_context(current().keeping_memory())
        state = self._stack.enter_context(RaceState(self._trial))
        self._contender = contender = Contender(state, Entry(name), self._beating(self._trial))
        self._entry = contender.entry
        at_first = list(contender.reach)
        warm_up([contender], answer_is_fixed)
        self._origins.require_own_code()
        self._stack.enter_context(digests.ignore_edits())
        if not self._trial.args:
            contender.entry.alterable = {ANOTHER_SEED: []}

        marks, reads = state.snapshot.fingerprints, contender.reads
        inputs = [Input(b.name, _layout(b), marks[b], b not in reads) for b in at_first]
        nbytes = sum(buffer.view.nbytes for buffer in reads if not buffer.view.on_host)
        return inputs, nbytes, contender.described_inputs

    def _beating(self, trial: Trial) -> Callable[..., Any]:
        """Return the work with a heartbeat, by which a hang is told from many slow calls."""
        (work,) = trial.contenders.values()
        heartbeat = self._heartbeat

        def beating(*args: Any) -> Any:
            heartbeat[0] += 1
            return work(*args)

        return beating

    def call(self, variation: Variation) -> Any:
        """An error is returned, since refusing other inputs does not end the case."""
        try:
            if variation.alteration != ANOTHER_SEED:
                return self._packed(self._contender.call(variation))
            seed = (self._arguments.get("seed") or 0) + 1
            try:
                trial = self._make(seed)
            except Exception as error:
                raise Raised(error) from error
            with RaceState(trial) as state:
                other = Contender(state, Entry("other"), self._beating(trial))
                return self._packed(other.call(variation._replace(alteration="")))
        except (Raised, MemoryError) as error:
            current().synchronize()  # After a device fault nobody can run, and this raises it.
            dropout, why = dropout_for(error)
            return RemoteError(why, dropout)

    def call_in_dirty_memory(self) -> Any:
        with self._contender.entry.dropping_out_on_error():
            return self._packed(self._contender.call_in_dirty_memory())
        return None

    def before_call(self, variation: Variation) -> CallResult:
        if variation.alteration == ANOTHER_SEED:
            return self._packed(CallResult({}, {}, {}))
        return self._packed(self._contender.before_call(variation))

    def _packed(self, outcome: CallResult) -> CallResult:
        return CallResult(self._sender.pack(outcome[:2]), {}, outcome.signature)

    def choose_method(self, graph: bool, wall: bool, is_checked: bool) -> None:
        self._contender.check = self._ask if is_checked else None
        graph = graph or bool(self._trial.graph)
        self._runner = Runner(self._contender, graph, wall or bool(self._trial.wall))

    def run(self, method: str, *arguments: Any) -> Any:
        """Call a method of the runner."""
        return getattr(self._runner, method)(*arguments)

    def check_again(self) -> None:
        was_timed = hasattr(self, "_runner")
        if not was_timed:
            self._contender.check = self._ask
        with self._contender.entry.dropping_out_on_error():
            self._contender.check_again(self._runner.work if was_timed else None)
        self._origins.require_own_code()

    def count(self, cold: bool, with_counters: bool, workers: int) -> None:
        record_kernels([self._contender], cold, with_counters, workers)

    def what_it_read(self) -> tuple[digests.FilesRead, list[Path]]:
        built, read = self._places.built, self._read
        loaded = (Path(file) for file in digests.module_files().values() if file.endswith(".py"))
        own = {path: digests.of_file(path) for path in loaded if built in path.parents}
        read.python |= own | digests.users_modules()
        others = self._origins.opened - read.python.keys() - read.built.keys()
        read.opened = {path: digest for path in others if (digest := digests.of_file(path))}
        return read, loaded_libraries()

    def forget(self) -> None:
        """Give the memory of the last case back, since the other side may need it."""
        self._stack.close()
        for name in ("_trial", "_contender", "_runner"):
            vars(self).pop(name, None)
        if self._entry:
            self._entry = None
            gc.collect()
            current().make_room()

    def state(self) -> dict[str, Any]:
        if not (entry := self._entry):
            return {}
        learnt = {name: getattr(entry, name) for name in _LEARNT}
        return {
            "dropout": entry.dropout,
            "note": entry.note,
            "reason": entry.reason,
            "measured": entry.measured,
            "learnt": learnt,
        }

    def _ask(self, outcome: CallResult) -> None:
        self._connection.send(("judge", self._packed(outcome), {}))
        verdict, why = self._connection.recv()
        if verdict != "passed":
            raise WrongResult("varies", why) if verdict == "wrong" else GpukitError(why)


def _trial_of(made_by_user: Any, function: str) -> Trial:
    trial = Trial({function: made_by_user}) if callable(made_by_user) else made_by_user
    if not isinstance(trial, Trial) or len(trial.contenders) != 1 or trial.check is not None:
        raise UsageError(
            f"{function} must return a Trial with one contender and no check, as in "
            "`gpukit.Trial({'work': op}, args=(x,))`, or the work, as in `lambda: op(x)`."
        )
    trial.validate()
    return trial


def _seed(seed: int) -> list[str]:
    """Seed every global generator, and return the libraries that were there to be seeded."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    present = [name for name in _SEEDED if name in sys.modules]
    for name in present:
        getattr(sys.modules[name], _SEEDED[name])(seed)
    return present


def _layout(buffer: Buffer) -> tuple[tuple[int, ...], str]:
    return buffer.view.shape, str(buffer.view.dtype)


def _remove_stale_locks(extensions: Path) -> None:
    """A process killed while PyTorch compiles leaves a lock, which the next would wait for."""
    extensions.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(extensions, os.O_RDONLY)  # It stays open for the life of the process.
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for lock in extensions.glob("*/lock"):
            lock.unlink()
    fcntl.flock(descriptor, fcntl.LOCK_SH)


def serve(channel: int, heartbeat: int) -> None:
    """Answer requests until the race's process hangs up. Both arguments are file descriptors."""
    connection = Connection(channel)
    with digests.track_reads() as read, suppress(EOFError):
        server = Server(connection, memoryview(mmap.mmap(heartbeat, 8)).cast("Q"), read)
        while True:
            request, arguments = connection.recv()
            try:
                answer = "done", getattr(server, request)(*arguments)
            except UsageError as error:
                answer = "refused", str(error)
            except DeviceFault as fault:  # The next case gets a new process, so nothing is lost.
                answer = "raised", ("failed", fault.cause)
            except Exception as error:
                traceback.print_exc()
                answer = "raised", dropout_for(error)
            connection.send((*answer, server.state()))
