"""What is known about one contender while a race is going on."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from gpukit.device.current import current
from gpukit.device.watch import Watch
from gpukit.errors import CompileError, GpukitError, UnavailableError, UsageError
from gpukit.results.timing import Reason, Status, Timing

Dropout = Literal["wrong", "failed", "unavailable", "skipped"]
Doubt = tuple[Reason, str]
_VERDICT = ("note", "reason", "checked", "is_reference", "error")  # A Timing has these fields too.


class WrongResult(Exception):
    """The check refused a result.

    This is no AssertionError, because a contender that raises one has failed, and is not wrong.
    """

    def __init__(self, reason: Reason, why: str) -> None:
        super().__init__(why)
        self.reason = reason


class Raised(Exception):
    """The user's function raised ``error``. Any other error is gpukit's own, and ends the race."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class RemoteError(GpukitError):
    """A contender in another process cannot go on with this case. Its process may be gone too."""

    def __init__(self, why: str, dropout: Dropout = "failed") -> None:
        super().__init__(why)
        self.dropout = dropout


@dataclass(eq=False)
class Entry:
    """An entry holds a contender, and what has been learnt about it so far."""

    name: str

    # The check learns these from its calls.
    alterable: dict[str, list[str]] = field(default_factory=dict)  # Each way alters these args.
    written_args: set[str] = field(default_factory=set)  # It writes these, once they are altered.
    has_own_arrays: bool = False  # It can reach arrays beside its arguments.
    keeps: str = ""  # These are the names of arrays that it keeps from its first call.
    unwritten: str = ""  # It returns these lasting arrays and nothing else, and changes none.
    is_idle: bool = False  # It has been shown not to fill those, and no rival reads them.
    updates_in_place: bool = False  # A part of its result is an input that it has changed.
    changes_the_module: str = ""  # Its args have one stateful object, and it changes this part.
    uses_rng: bool = False
    repeats: bool = True  # Its result has the same bits in every call.
    switched: dict[str, Any] = field(default_factory=dict)  # It sets these switches of PyTorch.
    doubt: Doubt | None = None  # This says why passing would prove nothing.
    dtype: Any = None  # This is the dtype of the first array of floats in its result.
    result_bytes: int = 0  # The device arrays in its result have this many.
    # A contender in another process makes its own inputs, so only it can say how much work it is.
    nbytes: int | None = None
    flops: float | None = None
    estimated_bytes: int = 0  # Its inputs and its result have this many.
    watch: Watch = field(default_factory=Watch)  # This saw what gpukit did during one call.

    passed: bool = False  # It has passed a check that can fail.
    checked: bool = False  # Nothing has cast doubt on that.
    is_reference: bool = False  # The others are held to its result.
    is_excused: bool = False  # It is outside the tolerance, for a reason that has been shown.
    error: float | None = None  # The check measured this error.
    dropout: Dropout | None = None  # This says why it left the race.
    raised: Exception | None = None  # It left the race with this exception.
    note: str = ""
    reason: Reason | None = None
    # Its times, kernels and memory go here as they are measured.
    measured: Timing = field(default_factory=lambda: Timing(status="unchecked"))

    @property
    def in_race(self) -> bool:
        """Return whether it is still right or unchecked."""
        return self.dropout is None

    def add_note(self, note: str) -> None:
        self.note = f"{self.note}; {note}" if self.note else note

    def leave_unchecked(self, reason: Reason, why: str) -> None:
        self.checked = False
        self.reason = reason
        self.note = why

    def drop_out(self, dropout: Dropout, note: str, reason: Reason | None = None) -> None:
        """Take it out of the race, and forget its verdict and its samples."""
        self.dropout = dropout
        self.note = note
        self.reason = reason
        self.passed = self.checked = False
        self.error = None
        self.measured.samples = []
        self.measured.samples_with_host = self.measured.eager_samples = self.measured.joules = None
        self.measured.doubt = ""

    @contextmanager
    def dropping_out_on_error(self) -> Iterator[None]:
        """Make an expected error this contender's outcome, so that the race can go on."""
        try:
            yield
        except UsageError:
            raise
        except (Raised, WrongResult, GpukitError) as caught:
            current().synchronize()  # After a device fault nobody can run, and this raises it.
            error = caught.error if isinstance(caught, Raised) else caught
            self.raised = error.with_traceback(None)  # A traceback would keep its arrays.
            reason = error.reason if isinstance(error, WrongResult) else None
            self.drop_out(*dropout_for(error), reason)
        if self.dropout == "skipped":
            gc.collect()  # It ran out of memory, and its rivals need what it left behind.

    def to_timing(self) -> Timing:
        """Build the stored record of what is known now."""
        verdict = {name: getattr(self, name) for name in _VERDICT}
        return Timing.model_validate(dict(self.measured) | verdict | {"status": self._status()})

    def _status(self) -> Status:
        if self.dropout:
            return self.dropout
        if self.measured.samples:
            return "timed"
        return "checked" if self.checked else "unchecked"


def one_line(error: Exception) -> str:
    """Return the message on one line. A long one keeps both ends: compilers put the reason last."""
    text = " ".join(str(error).split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-195:]}"


def dropout_for(error: Exception) -> tuple[Dropout, str]:
    if isinstance(error, Raised):
        return dropout_for(error.error)
    if isinstance(error, RemoteError):
        return error.dropout, str(error)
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
