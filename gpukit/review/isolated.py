"""``gpukit.isolated``: a function in a revision, which joins a race from its own process."""

import math
import os
import pickle
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpukit import digests, paths
from gpukit.check.entry import Entry, Raised, RemoteError, WrongResult
from gpukit.check.harness.arguments import AS_GIVEN, Variation
from gpukit.check.harness.contender import CallResult
from gpukit.check.trial import RemoteWork, Trial
from gpukit.device import doctor
from gpukit.device.current import on_gpu
from gpukit.errors import GpukitError, UsageError
from gpukit.review import revisions
from gpukit.review.origins import Places
from gpukit.review.revisions import Build
from gpukit.review.worker import Input, Receiver, Worker

_NOT_CODE = (".md", ".rst", ".png", ".jpg", ".svg", ".pdf", ".ipynb")


class IsolatedFunction:
    """This is a function in a revision. Calling it gives a contender for those arguments.

    Its process serves one race after another, until a file that it was made from changes.
    """

    def __init__(
        self, file: Path, function: str, folder: Path | None, build: str | None, timeout: float
    ) -> None:
        self.file = file
        self.function = function
        self._revision = paths.home_of(folder / "any file") if folder else None
        if folder and not (self._revision and self._revision.folder == folder):
            raise UsageError(f"revision must be what gpukit.revision() returns, not {folder}")
        self._command = build
        self._timeout = timeout
        self._build: Build | None = None
        self._read: dict[Path, str] = {}  # The processes have read these files.
        self._idle: list[Worker] = []

    def __call__(self, **arguments: Any) -> "IsolatedCall":
        try:
            pickle.dumps(arguments)
        except Exception as error:
            raise TypeError(f"an isolated function takes plain values: {error}") from None
        return IsolatedCall(self, arguments)

    def __str__(self) -> str:
        return f"{self.file.name}:{self.function}"

    def _made_of(self) -> tuple[Any, ...]:
        """Tell code_digest.py what this is. The files' contents are noted when it is used."""
        return (
            str(self.file),
            self.function,
            self._revision and str(self._revision.folder),
            self._command,
        )

    def build(self) -> Build | None:
        """Return the build that the files now call for. Processes of an older one are stopped."""
        build = Build(self._revision, self._command, self.file) if self._revision else None
        is_the_same = build and self._build and build.key == self._build.key
        if (build and not is_the_same) or digests.changed(self._read):
            while self._idle:
                self._idle.pop().stop()
            self._read = {}
        if not is_the_same:
            self._build = build
        return self._build

    def take_worker(self) -> Worker:
        """Return a process for one contender. The build must be over."""
        digests.note_reads(
            digests.FilesRead(python={self.file: digests.of_file(self.file)}, common={self.file})
        )
        if self._build and self._build.failure:
            self._note_all_sources()
            raise RemoteError(self._build.failure)
        while self._idle:
            if (worker := self._idle.pop()).is_running:
                return worker
        places = Places(self.file)
        if build := self._build:
            places = Places(self.file, str(build), build.revision.work_tree, build.folder)
        return Worker(places, self.function, self._timeout)

    def return_worker(self, worker: Worker) -> None:
        """Note what the process has read, as the revision's files, and keep it for later."""
        if not worker.is_running:
            return self._note_all_sources()
        read, libraries = worker.ask("what_it_read")
        worker.ask("forget")
        self._idle.append(worker)
        self._read = read.files
        found = digests.FilesRead()
        for kind in ("built", "python", "opened"):
            originals = {self._original(*each): each[1] for each in getattr(read, kind).items()}
            setattr(found, kind, {path: each for path, each in originals.items() if path})
        if build := self._build:
            compiled = [digests.of_file(p) for p in libraries if p.is_relative_to(build.folder)]
            if compiled or build.command:  # A compiler that we cannot watch may have read any file.
                self._note_all_sources()
                compiled = compiled or [build.key]
            code = [*compiled, *(digest for _, digest in read.machine_code)]
            found.machine_code = {(build.revision.folder, digest) for digest in code}
        digests.note_reads(found)

    def _note_all_sources(self) -> None:
        if self._build:
            sources = self._build.sources
            digests.note_reads(
                digests.FilesRead(
                    copied={p: d for p, d in sources.items() if p.suffix not in _NOT_CODE}
                )
            )

    def _original(self, path: Path, digest: str) -> Path | None:
        """Return the revision's file of which ``path`` is a copy, or None if a build made it."""
        if not (self._build and path.is_relative_to(self._build.folder)):
            return path
        sources = self._build.copied
        alike = [each for each in sources if sources[each] == digest and each.name == path.name]
        # Files such as __init__.py are often alike, and the folder's name then tells them apart.
        return max(alike, key=lambda each: each.parent.name == path.parent.name, default=None)


@dataclass(frozen=True)
class IsolatedCall(RemoteWork):
    """This is a contender that runs in its function's own process."""

    side: IsolatedFunction
    arguments: dict[str, Any]

    def _made_of(self) -> tuple[Any, ...]:
        return self.side, self.arguments

    def start_all(self, trial: Trial) -> AbstractContextManager[list[Any]]:
        return _start_workers(trial)

    def __call__(self) -> Any:
        raise UsageError(
            f"{self.side} runs in a process of its own: give it to race, bench or Trial as it is."
        )


def isolated(
    target: str,
    revision: str | os.PathLike[str] | None = None,
    build: str | None = None,
    timeout: float = 120,
) -> IsolatedFunction:
    """Return a side of a race: ``side(n=4096)`` is a contender that runs in a process of its own.

    target: ``"FILE:FUNCTION"``. The function makes the inputs, and returns a Trial with one
        contender and its ``args``, or else a closure. The file is taken as it is now,
        whatever the revision. Python's, NumPy's, PyTorch's and CuPy's generators are seeded with
        ``seed``. Without ``nbytes``, the copy limit is for the bytes of the inputs and the result.
    revision: what ``gpukit.revision`` returns. The process imports from a private copy of it, with
        ``$GPUKIT_SITE``, the copy and its ``src`` or ``python`` first on the path. With none, it
        imports from beside the file.
    build: a shell command, run once in that copy, which installs into ``$GPUKIT_SITE``. Builds run
        side by side with no time limit. One is redone when a file of the copy, the command, a
        compiler, an installed package or the environment has changed.
    timeout: the seconds that one call may take, be it of the function or of its work.

    A check of your own gets the result as gpukit's arrays and numbers, in tuples, lists and dicts.
    After a failure the next case gets a new process, and none outlives its caller.

    The revision's code runs with your rights. This is no sandbox.
    """
    file, function = split_target(target)
    if build and revision is None:
        raise UsageError("a build needs a revision: gpukit.revision() is the work tree")
    if not timeout > 0:
        raise ValueError(f"timeout must be positive, got {timeout}")
    return IsolatedFunction(
        file, function, None if revision is None else Path(revision), build or None, timeout
    )


def split_target(target: str) -> tuple[Path, str]:
    if not (parts := re.fullmatch(r"(.+\.py):(\w+)", str(target))):
        raise UsageError(f"Name the function as in bench.py:case, not as {target!r}.")
    if not Path(parts[1]).is_file():
        raise UsageError(f"There is no file {parts[1]}.")
    return Path(parts[1]).resolve(), parts[2]


# Two processes can differ by 0.5 µs in the time of the same work, however long they are sampled.
# Intervals allow for that.
BETWEEN_PROCESSES_US = 0.75


class RemoteContender:
    """This answers the referee and the sampling as a local contender does, by asking a worker."""

    work = None  # The worker knows in which form it was timed.

    def __init__(self, name: str, call: IsolatedCall) -> None:
        self.side = call.side
        self.arguments = call.arguments
        self.entry = Entry(name)
        self.worker: Worker | None = None
        self.check: Callable[[CallResult], Any] | None = None  # This judges its later results.
        self.inputs: list[Input] | None = None
        self._input_bytes = 0
        self.described_inputs = ""
        self._remarks = ""  # This much of the worker's note has been taken over.
        self._receiver = Receiver()

    @property
    def wall_us(self) -> float:
        return self.entry.measured.wall_us or 0

    def ask(self, request: str, *arguments: Any) -> Any:
        """Make a request, unless it has left the race. Return None if there is no answer."""
        if self.entry.in_race and self.worker:
            with self.entry.dropping_out_on_error():
                answer = self.worker.ask(request, *arguments, consult=self._consult)
                self._mirror(self.worker.state)
                return answer
        return None

    def warm_up(self, answer_is_fixed: bool) -> None:
        if found := self.ask("warm_up", self.entry.name, answer_is_fixed):
            self.inputs, self._input_bytes, self.described_inputs = found

    def call(self, variation: Variation = AS_GIVEN) -> CallResult:
        return self._outcome("call", variation)

    def call_in_dirty_memory(self) -> CallResult:
        return self._outcome("call_in_dirty_memory")

    def before_call(self, variation: Variation) -> CallResult:
        return self._outcome("before_call", variation)

    def _outcome(self, *request: Any) -> CallResult:
        """If its process is lost, that is its own failure, whichever rival was being judged."""
        answer = self.ask(*request)
        if not self.entry.in_race:
            raise Raised(RemoteError(self.entry.note, self.entry.dropout or "failed"))
        if isinstance(answer, RemoteError):
            raise Raised(answer)
        return self._unpacked(answer)

    def _unpacked(self, outcome: CallResult) -> CallResult:
        returned, state = self._receiver.unpack(outcome.returned)
        return CallResult(returned, state, outcome.signature)

    def require_same_inputs(self, rivals: Sequence["RemoteContender"]) -> None:
        first = next((each for each in rivals if each.inputs is not None), self)
        if first is self or first.inputs is None or self.inputs is None:
            return
        name, entry = first.entry.name, self.entry
        agree = first.entry.passed and entry.passed
        is_shown = _require_same((name, entry.name), first.inputs, self.inputs, agree)
        if not is_shown and entry.checked:
            why = f"no input was found that shows it got what {name} did"
            entry.leave_unchecked("unknown_inputs", why)

    def runner(self, make: object, graph: bool, wall: bool) -> "RemoteContender":
        """The worker makes the runner, and this passes each request on to it."""
        self.ask("choose_method", graph, wall, bool(self.check))
        return self

    def check_again(self, work: None) -> None:
        self.ask("check_again")

    def record_kernels(self, cold: bool, with_counters: bool, workers: int) -> None:
        self.ask("count", cold, with_counters, workers)

    def sample(self, cold: bool) -> float:
        return self.ask("run", "sample", cold) or math.nan

    def sample_with_host(self, cold: bool) -> float:
        return self.ask("run", "sample_with_host", cold) or math.nan

    def take_turn(self, cold: bool) -> float:
        return self.ask("run", "take_turn", cold) or math.nan

    def holds_the_cap(self) -> bool:
        return bool(self.ask("run", "holds_the_cap"))

    def sample_eager(self, gpu_us: float) -> float:
        return self.ask("run", "sample_eager", gpu_us) or math.nan

    def release_worker(self, interrupted: Any, *_: Any) -> None:
        """This takes the arguments of ``__exit__``."""
        assert self.worker
        if interrupted:
            self.worker.stop()
        with suppress(RemoteError):
            self.side.return_worker(self.worker)

    def _mirror(self, state: dict[str, Any]) -> None:
        """Take over what the worker has learnt since its last answer, and keep what we have."""
        entry = self.entry
        if not state:
            return
        if state["dropout"]:
            return entry.drop_out(state["dropout"], state["note"], state["reason"])
        ours, entry.measured = entry.measured, state["measured"]
        entry.measured.function = str(self.side)
        entry.measured.samples = ours.samples
        entry.measured.samples_with_host = ours.samples_with_host
        entry.measured.eager_samples = ours.eager_samples
        entry.measured.doubt = entry.measured.doubt or ours.doubt
        entry.measured.tick += BETWEEN_PROCESSES_US
        vars(entry).update(state["learnt"])
        entry.estimated_bytes = self._input_bytes + entry.result_bytes
        if added := state["note"].removeprefix(self._remarks).removeprefix("; "):
            entry.add_note(added)
        self._remarks = state["note"]

    def _consult(self, packed: CallResult) -> tuple[str, str]:
        """Judge a result of the worker's that differs from its first."""
        outcome = self._unpacked(packed)
        try:
            if self.check:
                self.check(outcome)
        except WrongResult as wrong:
            return "wrong", str(wrong)
        except GpukitError as error:
            return "raised", str(error)
        return "passed", ""


@contextmanager
def _start_workers(trial: Trial) -> Iterator[list[RemoteContender]]:
    """Build each isolated contender's revision, and have its process make the inputs."""
    calls = {
        name: work for name, work in trial.contenders.items() if isinstance(work, IsolatedCall)
    }
    declared = trial.args or trial.inputs or trial.outputs or trial.reset
    if len(calls) == len(trial.contenders) and declared:
        raise ValueError(
            "an isolated function declares args, inputs, outputs and reset by returning a Trial"
        )
    if doctor.is_exclusive() and on_gpu():
        raise UsageError(
            "The GPU is in exclusive-process mode, and an isolated function needs a second process "
            "on it. Use a GPU in the default compute mode: `nvidia-smi -c DEFAULT` sets that."
        )
    contenders = [RemoteContender(name, call) for name, call in calls.items()]
    sides = dict.fromkeys(call.side for call in calls.values())
    revisions.finish([build for side in sides if (build := side.build())])
    with ExitStack() as stack:
        for contender in contenders:
            with contender.entry.dropping_out_on_error():
                contender.worker = contender.side.take_worker()
                stack.push(contender.release_worker)
                contender.worker.send("prepare", contender.arguments)
        for contender in contenders:
            if contender.entry.in_race and contender.worker:
                with contender.entry.dropping_out_on_error():
                    contender.entry.nbytes, contender.entry.flops = contender.worker.wait()
        yield contenders


def _require_same(
    names: tuple[str, str], one: Sequence[Input], other: Sequence[Input], results_agree: bool
) -> bool:
    """Refuse inputs that differ. Return False if there is no input by which to tell.

    A revision may keep an input in a form of its own, as it does with packed or transposed weights.
    So inputs may differ if the results agree, which they would not on other numbers.
    """
    written = {(each.name, each.layout) for each in (*one, *other) if each.is_written}
    mine, theirs = ([i for i in side if (i.name, i.layout) not in written] for side in (one, other))
    common = {each.fingerprint for each in mine} & {each.fingerprint for each in theirs}
    unmatched = [
        [each for each in side if each.fingerprint not in common] for side in (mine, theirs)
    ]
    for first in unmatched[0]:
        for second in unmatched[1]:
            is_counterpart = first.layout == second.layout or first.name == second.name
            if not results_agree and (is_counterpart or not common):
                raise UsageError(
                    f"{names[0]} and {names[1]} got different inputs: `{first.name}` differs. "
                    "Make them from the function's seed, or with a library's global generator, "
                    "before any code that differs between the two draws from that."
                )
    return bool(common)
