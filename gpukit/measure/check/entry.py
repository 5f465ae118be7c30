"""What is known about one contender while a race is going on."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.device.watch import Watch
from gpukit.errors import CompileError, GpukitError, UnavailableError, UsageError
from gpukit.measure.check.alterations import Change
from gpukit.measure.check.buffers import Buffer
from gpukit.measure.check.judging import WrongResult, one_line
from gpukit.measure.check.outputs import Signature
from gpukit.measure.check.settings import Settings
from gpukit.results.kernels import KernelRun
from gpukit.results.timing import Launch, Status, Timing

Dropout = Literal["wrong", "failed", "unavailable", "skipped"]


@dataclass
class Measurements:
    """These are measured along the way. Each becomes the field of ``Timing`` with its name."""

    function: str | None = None
    launches: list[Launch] = field(default_factory=list)
    extra_bytes: int | None = None
    host_us: float | None = None
    wall_us: float | None = None
    method: Literal["gated", "graph", "ungated"] = "gated"
    samples: list[float] = field(default_factory=list)
    samples_with_host: list[float] | None = None
    joules: float | None = None
    tick: float = 0
    doubt: str = ""
    kernels: list[KernelRun] | None = None
    uncounted: str | None = None


@dataclass(eq=False)
class Entry:
    """An entry holds a contender, and what has been learnt about it so far."""

    name: str
    work: Work
    reach: list[Buffer] = field(default_factory=list)  # It could read or write these arrays.
    has_fixed_arrays: bool = False  # It can reach others too, which the check cannot alter.
    cut_short: bool = False  # The search for its arrays did not finish.

    passed: bool = False  # It has passed a check that can fail.
    checked: bool = False  # Nothing has cast doubt on that.
    compared: int = 0  # This many of its later results have been compared too.
    error: float | None = None  # The check measured this error.
    dropout: Dropout | None = None  # This says why it left the race.
    raised: type[Exception] | None = None  # It left the race with this exception.
    note: str = ""

    outputs: list[Buffer] = field(default_factory=list)  # These outlive a call, and get poisoned.
    written: set[Buffer] = field(default_factory=set)  # It has been seen to write these.
    held: list[Buffer] = field(default_factory=list)  # It rewrites these with the values they held.
    kept: list[Buffer] = field(default_factory=list)  # It keeps these from its first call.
    echoes: list[Buffer] = field(default_factory=list)  # These equal its result, but are only read.
    follows: Change | None = None  # This change of its inputs changes its result.
    switched: Settings = field(default_factory=dict)  # It leaves the process with these settings.
    changed: set[Buffer] = field(default_factory=set)  # It leaves these shared arrays different.
    accepted: Signature | None = None  # A result with this signature need not be judged again.
    judged: tuple[Signature, float | None] = [], None  # This last passed, with this error.
    dtype: Any = None  # This is the dtype of the first array of floats in its result.
    result_bytes: int = 0  # The device arrays in its result have this many.
    watch: Watch = field(default_factory=Watch)  # This saw what gpukit did during one call.
    measured: Measurements = field(default_factory=Measurements)

    @property
    def in_race(self) -> bool:
        """Return whether it is still right or unchecked."""
        return self.dropout is None

    @property
    def proven_outputs(self) -> list[Buffer]:
        """Return the outputs that it does not read: it was right although they were poisoned."""
        return self.outputs if self.passed else []

    @property
    def keeps_state(self) -> bool:
        """Return whether later calls may read something that the first one worked out."""
        return any(not buffer.overlaps([*self.written, *self.outputs]) for buffer in self.kept)

    @property
    def clobbered(self) -> set[Buffer]:
        """Return the shared arrays that it changes, other than its proven outputs."""
        return {buffer for buffer in self.changed if not buffer.overlaps(self.proven_outputs)}

    def add_note(self, note: str) -> None:
        self.note = f"{self.note}; {note}" if self.note else note

    def leave_unchecked(self, why: str) -> None:
        self.checked = False
        self.note = why

    def drop_out(self, dropout: Dropout, note: str) -> None:
        """Take it out of the race, and forget its verdict and its samples."""
        self.dropout = dropout
        self.note = note
        self.passed = self.checked = False
        self.error = None
        self.measured.samples = []
        self.measured.samples_with_host = self.measured.joules = None
        self.measured.doubt = ""

    @contextmanager
    def dropping_out_on_error(self) -> Iterator[None]:
        """Make an error in the block this contender's outcome, so that the race can go on."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            current().synchronize()  # After a device fault nobody can run, and this raises it.
            self.raised = type(error)
            self.drop_out(*dropout_for(error))
        if self.dropout == "skipped":
            gc.collect()  # It ran out of memory, and its rivals need what it left behind.

    def to_timing(self) -> Timing:
        """Build the stored record of what is known now."""
        return Timing(
            status=self._status(),
            note=self.note,
            checked=self.checked,
            error=self.error,
            **vars(self.measured),
        )

    def _status(self) -> Status:
        if self.dropout:
            return self.dropout
        if self.measured.samples:
            return "timed"
        return "checked" if self.checked else "unchecked"


def remaining(entries: Iterable[Entry]) -> list[Entry]:
    """Return the entries that are still in the race."""
    return [entry for entry in entries if entry.in_race]


def dropout_for(error: Exception) -> tuple[Dropout, str]:
    if isinstance(error, WrongResult):
        return "wrong", str(error)
    if isinstance(error, UnavailableError):
        return "unavailable", str(error)
    # gpukit, PyTorch and CuPy each have an error of this name.
    if any(kind.__name__ == "OutOfMemoryError" for kind in type(error).__mro__):
        first_two_sentences = str(error).split(". ")[:2]
        return "skipped", ". ".join(first_two_sentences)
    if isinstance(error, GpukitError):
        return "failed", str(error) if isinstance(error, CompileError) else one_line(error)
    return "failed", f"{type(error).__name__}: {one_line(error)}"
