"""A contender's ``Timing``: what a record stores of it, how Jupyter shows it, and who reads it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from html import escape
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from gpukit.errors import GpukitError
from gpukit.results.kernels import KernelRun
from gpukit.results.statistics import Estimate, Time, median, readable

# These names appear in a race or its table beside those of the contenders.
COPIES = ("copy kernel", "memcpy")
LIMIT = "copy limit"  # This stands for whichever of the copies was faster.
ARITHMETIC = "arithmetic limit"
EMPTY = "empty launch"
WHOLE_CASE = "whole case"  # This stands for every contender of a case that did not run.

HOST_BOUND = 1.1  # The host binds a contender whose eager call takes this many times its GPU time.
RAN_EAGERLY = "torch.compile ran it eagerly, as it does once a function has had too many shapes"

Status = Literal["timed", "checked", "unchecked", "wrong", "failed", "unavailable", "skipped"]
# A code says why a contender is wrong or unchecked. Its note says so in words.
Reason = Literal[
    "mismatch",  # The check refuses its result.
    "stray_write",  # It writes outside its output.
    "varies",  # A later call gives another result.
    "unwritten",  # It returns an array that it does not fill.
    "ignores_input",  # Its result does not follow its arguments.
    "changes_input",  # It changes an array that it was not meant to.
    "stale_memory",  # It relies on what an earlier call left.
    "other_state",  # It does not update an argument as the reference does.
    "sanitizer",  # compute-sanitizer found a fault.
    "inconclusive",  # It differs, as rounding, ties or an assumption could make it.
    "blank",  # Its result is one that doing nothing could give.
    "no_check",  # Nothing that can fail was there to hold it to.
    "unknown_inputs",  # Not all of its arrays were found.
]
Microseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

# A page shows these columns under other headings. Programs keep the short names.
HEADINGS = {
    "us": "time (µs)",
    "gb_per_s": "bandwidth (GB/s)",
    "of_limit": "share of the limit",
    "tflop_per_s": "arithmetic (TFLOP/s)",
    "speedup": "speed-up (×)",
    "wall_us": "eager call (µs)",
    "eager_us": "in an eager loop (µs)",
    "peak_mb": "peak memory (MB)",
    "kernel_us": "kernels alone (µs)",
    "us_with_host": "with the host (µs)",
    "joules": "energy (J)",
    "error": "relative error",
    "low": "99% interval from",
    "high": "to",
}


class NotMeasured(GpukitError, LookupError):
    """A time that was asked for is not there. The message says why."""


class Launch(BaseModel):
    """This describes one launch that was made through gpukit, and what its kernel needs."""

    kernel: str
    file: str
    blocks: int
    threads: int
    cluster: int = 1
    registers: int | None = None
    shared_bytes: int | None = None
    local_bytes: int | None = None
    # The occupancy is the share of a multiprocessor's threads that can be resident.
    occupancy: float | None = None


class Conditions(BaseModel):
    """This describes the state of the GPU during a race."""

    sm_mhz: int | None = None  # NVML lacks each of these three on some GPUs.
    memory_mhz: int | None = None
    celsius: int | None = None
    throttled: list[str]
    other_processes: int
    dropped_rounds: int = 0  # A round is dropped if the GPU throttled during it.
    sustained: bool = False  # The work held the power cap, and was timed there in long turns.


class Peak(BaseModel):
    """This is the rate that a large matrix product by cuBLAS reached on this GPU."""

    dtype: str
    tflop_per_s: float = Field(gt=0)


class Timing(BaseModel):
    """This is one contender's result. It has samples only if its status is ``timed``."""

    status: Status
    note: str = ""
    reason: Reason | None = None
    checked: bool = False  # It passed a check that can fail, or is a copy or an empty launch.
    is_reference: bool = False  # The others were checked against its result.
    ran_eagerly: bool = False  # It calls a function of torch.compile's, which ran uncompiled.
    function: str | None = None  # This names the user's function that it calls, if that is known.
    error: float | None = None  # The check measured this error.
    on_purpose: bool = False  # The notebook expects the contender to be wrong.
    samples: list[Microseconds] = []
    # These were taken in the same rounds, if a rival's time includes the host's and this does not.
    samples_with_host: list[Microseconds] | None = None
    # A call takes this long in a plain loop. These have rounds of their own, if the host may bind.
    eager_samples: list[Microseconds] | None = None
    joules: float | None = None  # A call takes this much energy in sustained use.
    tick: float = Field(default=0, ge=0, allow_inf_nan=False)  # A sample may be this many µs off.
    doubt: str = ""  # This says why the samples cannot be trusted. It is empty if they can.
    method: Literal["gated", "graph", "ungated"] = "gated"
    wall_us: float | None = None  # An eager call takes this long until the GPU has finished.
    host_us: float | None = None  # An eager call takes this long to return.
    extra_bytes: int | None = None  # gpukit held at most this much at once, beyond the results.
    peak_bytes: int | None = None  # A call held at most this much new memory, results included.
    launches: list[Launch] = []  # These are the distinct launches that went through gpukit.
    kernels: list[KernelRun] | None = None  # These kernels ran, whoever launched them.
    copies: list[KernelRun] | None = None  # These copies and memsets ran beside them.
    uncounted: str | None = None  # This says why the kernels or their counters could not be read.
    counted_beside_others: bool = False  # The counters of what processes share are left out.

    @model_validator(mode="after")
    def _samples_match_status(self) -> Self:
        if (self.status == "timed") != bool(self.samples):
            raise ValueError("a timing has samples if, and only if, its status is 'timed'")
        return self

    @property
    def result(self) -> str:
        """The result is right, wrong, failed or unchecked. It is empty if nothing ran."""
        if self.status in ("unavailable", "skipped"):
            return ""
        if self.status in ("wrong", "failed"):
            return self.status
        return "right" if self.checked or self.status == "checked" else "unchecked"

    @property
    def shown_status(self) -> str:
        """Tables show the status, or "in doubt" for a time that no verdict may rest on."""
        return "in doubt" if self.doubt and self.samples else self.status

    @property
    def time(self) -> Estimate:
        """The time is the median of the samples in microseconds, with its interval."""
        if not self.samples:
            raise NotMeasured(f"there is no time: the contender is {self}")
        if self.doubt:
            note_read(self, None)  # A claim that reads this time must not get a verdict.
        return Time(*median(self.samples, tick=self.tick))

    @property
    def eager_us(self) -> float:
        """A call takes this long in a plain loop, where the host and the GPU work side by side."""
        if self.eager_samples:
            return median(self.eager_samples).value
        host_us = self.host_us if self.method == "gated" else 0  # A graph's caller replays it.
        return max(host_us or 0, median(self.samples).value)

    @property
    def is_host_bound(self) -> bool:
        """This is true if the time leaves out the host's, and a plain loop would wait for that."""
        if self.method == "ungated" or not self.samples:
            return False
        return self.eager_us > HOST_BOUND * median(self.samples).value

    @property
    def kernel_us(self) -> float | None:
        """This adds up the kernels' own durations, so it leaves out launches, copies and gaps."""
        return sum(each.us for each in self.kernels) if self.kernels else None

    @property
    def counted(self) -> bool:
        """This is true if hardware counters were read for any of the kernels."""
        return any(each.counters for each in self.kernels or ())

    @property
    def lacks_counters(self) -> bool:
        """This is true if another try may give more counters. A refusal would only be repeated."""
        return self.counted_beside_others or not (self.counted or self.uncounted)

    @property
    def work(self) -> list[KernelRun]:
        """This is all that a call ran on the GPU."""
        return [*(self.kernels or ()), *(self.copies or ())]

    @property
    def remarks(self) -> str:
        """This is the note, with what the fields add to it."""
        role = "the others are held to its result" if self.is_reference and self.checked else ""
        return "; ".join(filter(None, [RAN_EAGERLY * self.ran_eagerly, role, self.note]))

    def add_note(self, note: str) -> None:
        self.note = f"{self.note}; {note}" if self.note else note

    def row(self, name: str, rates: dict[str, float]) -> dict[str, Any]:
        """Return a row of a table. ``rates`` has the columns that only the race can work out."""
        us = low = high = math.nan
        if self.shown_status == "timed":
            us, low, high = self.time
        row = {
            "contender": name,
            "status": self.shown_status,
            "us": us,
            "low": low,
            "high": high,
            "gb_per_s": math.nan,
            "of_limit": math.nan,
            **rates,
            "note": self.doubt or self.remarks,
            "error": self.error,
            "method": self.method,
            "wall_us": self.wall_us,
            "result": self.result,
        }
        if self.peak_bytes and self.samples:
            row["peak_mb"] = self.peak_bytes / 1e6
        if self.is_host_bound:
            row["eager_us"] = self.eager_us
        if self.kernels:
            row["kernel_us"] = self.kernel_us
        if self.samples_with_host:
            row["us_with_host"] = median(self.samples_with_host).value
        if self.joules:
            row["joules"] = self.joules
        return row

    @property
    def has_problem(self) -> bool:
        """This is true if the contender is wrong, failed or unchecked, or its time is in doubt."""
        return self.result in ("wrong", "failed", "unchecked") or bool(self.doubt)

    def __str__(self) -> str:
        if not self.samples:
            return f"{self.status}: {self.remarks}" if self.remarks else self.status
        time = median(self.samples, tick=self.tick)
        text = f"{time.value:.2f} µs [{time.low:.2f}, {time.high:.2f}], {len(self.samples)} samples"
        if self.samples_with_host:
            text += f", and {median(self.samples_with_host).value:.2f} µs with the host's time"
        if self.is_host_bound:
            text += f", but {self.eager_us:.0f} µs in a loop of eager calls"
        if self.peak_bytes:
            text += f", {readable(self.peak_bytes / 1e6)} MB at its peak"
        if self.joules:
            text += f", {self.joules:.3g} J a call"
        if self.doubt:
            return f"in doubt: {self.doubt} ({text})"
        if self.result == "unchecked":
            text = f"unchecked: {text}"
        return f"{text} ({self.remarks})" if self.remarks else text

    __repr__ = __str__

    def _repr_html_(self) -> str:
        problems = {"": self} if self.has_problem else {}
        return problems_as_html(problems) + rows_as_html([self.row("", {})])


def with_headings(table: Any) -> Any:
    """Our columns get headings, or are left out if they are empty, as under the emulator."""

    def heading(name: Any) -> Any:
        if isinstance(name, str) and name.endswith("_pct"):
            return f"{name.removesuffix('_pct').replace('_', ' ')} (%)"
        return HEADINGS.get(name, name)

    is_blank = (table.isna() | table.isin([""])).all()
    empty = [name for name, blank in is_blank.items() if blank and name in (*HEADINGS, "note")]
    return table.drop(columns=empty).rename(columns=heading)


def problems_as_html(problems: Mapping[str, object]) -> str:
    """Return a paragraph for each contender's problem, to go above a table."""
    sentences = [f"{name} is {problem}".strip() for name, problem in problems.items()]
    parts = [escape(sentence).partition("\n") for sentence in sentences]
    outputs = dict.fromkeys(f"<pre>{output}</pre>" for _, _, output in parts if output)
    return "".join([*(f"<p><b>{headline}</b></p>" for headline, _, _ in parts), *outputs])


def rows_as_html(rows: list[dict[str, Any]]) -> str:
    """Return a table whose rows are headed by their contenders."""
    import pandas as pd

    headed = with_headings(pd.DataFrame(rows).set_index("contender"))
    return str(headed.to_html(float_format=readable, na_rep=""))


# A verdict must know its grounds, so the results that a claim reads are noted:
#
#     with collecting_reads() as used:
#         race.speedup("after", over="before")
#
# ``used`` now holds (race, "after") and (race, "before"). claims.py decides what follows from that.

# Each entry is one of these, in the order of reading:
#   (race, name)     A contender's time was asked for.
#   (race, None)     The race was read but no time of it was, as for an observation.
#   (timing, None)   A time that is in doubt was read straight from its ``Timing``.
Reads = list[tuple[Any, str | None]]
_used = ContextVar[Reads | None]("used", default=None)


def note_read(result: Any, contender: str | None) -> None:
    """Record that a result was read, if anybody is collecting."""
    used = _used.get()
    if used is not None:
        used.append((result, contender))


def is_collecting() -> bool:
    return _used.get() is not None


@contextmanager
def collecting_reads() -> Iterator[Reads]:
    """Collect what is read inside the block. An enclosing block gets those entries too."""
    used: Reads = []
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)
        enclosing = _used.get()
        if enclosing is not None:
            enclosing.extend(used)
