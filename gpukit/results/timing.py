"""What one race yields: a timing for each contender."""

import math
from collections.abc import Iterable
from html import escape
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from gpukit.errors import GpukitError
from gpukit.results import evidence, explanation
from gpukit.results.drawing import figure
from gpukit.results.kernels import KernelRun
from gpukit.results.statistics import Estimate, median, paired_ratio, readable

COPIES = ("copy kernel", "memcpy")
LIMIT = "copy limit"  # whichever of the copies was faster
ARITHMETIC = "arithmetic limit"
EMPTY = "empty launch"
WHOLE_CASE = "whole case"  # stands for every contender of a case that was skipped

# No kernel is far quicker than an empty one: events with nothing between them read 0.4 of it.
LEAST_OF_EMPTY = 0.6
# Work that only reads reaches 1.1 times the copy limit. In a warm cache it can do better.
MOST_OF_LIMIT = {"cold": 2, "warm": 4}

LAUNCH_SHARE = 0.2  # of a time, from which the kernels' own durations are given beside it

Status = Literal["timed", "checked", "unchecked", "wrong", "failed", "unavailable", "skipped"]
Microseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Launch(BaseModel):
    kernel: str
    file: str
    blocks: int
    threads: int
    cluster: int = 1
    registers: int | None = None
    shared_bytes: int | None = None
    local_bytes: int | None = None
    occupancy: float | None = None  # the share of a multiprocessor's threads that can be resident


class Conditions(BaseModel):
    sm_mhz: int
    memory_mhz: int
    celsius: int
    throttled: list[str]
    other_processes: int
    dropped_rounds: int = 0  # because the GPU throttled


class Peak(BaseModel):
    """What a large product by cuBLAS reached on this GPU."""

    dtype: str
    tflop_per_s: float = Field(gt=0)


class Timing(BaseModel):
    """One contender's result. Only a ``timed`` one has samples."""

    status: Status
    note: str = ""
    checked: bool = False  # by a check that can fail; a yardstick needs none
    error: float | None = None  # as the check measured it
    on_purpose: bool = False  # the notebook expects it to be wrong
    samples: list[Microseconds] = []
    tick: float = Field(default=0, ge=0, allow_inf_nan=False)  # µs that any sample may be off
    doubt: str = ""  # why the samples cannot be trusted, if they cannot
    method: Literal["gated", "graph", "ungated"] = "gated"
    wall_us: float | None = None  # an eager call, until the GPU has finished
    host_us: float | None = None  # an eager call, until it returns
    extra_bytes: int | None = None  # the most that gpukit held at once, beyond the results
    launches: list[Launch] = []  # the distinct ones made through gpukit
    kernels: list[KernelRun] | None = None  # whoever launched them
    uncounted: str | None = None  # why those, or their counters, could not be had

    @property
    def kernel_us(self) -> float | None:
        """The kernels' own durations, added up: the time without launches, copies and gaps."""
        return sum(each.us for each in self.kernels) if self.kernels else None

    @property
    def counted(self) -> bool:
        return any(each.counters for each in self.kernels or ())

    @property
    def unexplained(self) -> str:
        """Why its counters cannot speak for the whole call, if they cannot."""
        if not self.counted:
            return self.uncounted or "none were recorded"
        left = sum(each.us for each in self.kernels or () if not each.counters)
        return "it makes too many launches to count" * (left > 0.05 * (self.kernel_us or 0))

    @model_validator(mode="after")
    def _samples_match_status(self) -> Self:
        if (self.status == "timed") != bool(self.samples):
            raise ValueError("a timing has samples if, and only if, its status is 'timed'")
        return self

    @property
    def result(self) -> str:
        """Right, wrong, failed or unchecked. Nothing if it did not run."""
        if self.status in ("unavailable", "skipped"):
            return ""
        if self.status in ("wrong", "failed"):
            return self.status
        return "right" if self.checked or self.status == "checked" else "unchecked"

    @property
    def standing(self) -> str:
        """The status, unless the time is one that no verdict may rest on."""
        return "in doubt" if self.doubt and self.samples else self.status

    def disqualify(self, status: Status, note: str) -> None:
        self.status, self.note, self.samples = status, note, []
        self.checked, self.error, self.doubt = False, None, ""

    def add_note(self, note: str) -> None:
        self.note = f"{self.note}; {note}" if self.note else note

    @property
    def time(self) -> Estimate:
        """The median in microseconds, with its interval."""
        if not self.samples or (self.doubt and evidence.judging()):
            raise NotMeasured(f"there is no time: the contender is {self}")
        return median(self.samples, tick=self.tick)

    def __str__(self) -> str:
        if not self.samples:
            return f"{self.status}: {self.note}" if self.note else self.status
        time = median(self.samples, tick=self.tick)
        text = f"{time.value:.2f} µs [{time.low:.2f}, {time.high:.2f}], {len(self.samples)} samples"
        if self.doubt:
            return f"in doubt: {self.doubt} ({text})"
        text = f"unchecked: {text}" if self.result == "unchecked" else text
        return f"{text} ({self.note})" if self.note else text

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return Race(timings={"": self})._repr_html_()


class Race(BaseModel):
    """Contenders that were timed in the same rounds."""

    timings: dict[str, Timing]
    nbytes: int | None = None  # that the work has to read and write
    cold: bool = True
    conditions: Conditions | None = None
    flops: float | None = Field(default=None, gt=0)  # that it has to do
    peak: Peak | None = None

    @model_validator(mode="after")
    def _rounds_agree(self) -> Self:
        if len({len(timing.samples) for timing in self.timings.values()} - {0}) > 1:
            raise ValueError("the contenders of a race must have as many samples as each other")
        return self

    @model_validator(mode="after")
    def _doubt_the_impossible(self) -> Self:
        us = {name: median(t.samples).value for name, t in self.timings.items() if t.samples}
        limit = min((us[name] for name in COPIES if name in us), default=0)
        for name in us.keys() & self.contenders:
            timing = self.timings[name]
            if us[name] < LEAST_OF_EMPTY * us.get(EMPTY, 0) and timing.method != "ungated":
                timing.doubt = (
                    f"it takes less than an empty launch ({us[EMPTY]:.1f} µs), so its work is not "
                    "on this GPU's primary context, or is not queued when it returns"
                )
            elif limit > MOST_OF_LIMIT["cold" if self.cold else "warm"] * us[name]:
                timing.doubt = (
                    f"it is {limit / us[name]:.1f} times as fast as a copy of nbytes, so some of "
                    "its work is not timed, or nbytes is too large"
                )
        return self

    @property
    def contenders(self) -> list[str]:
        return [name for name in self.timings if name not in (*COPIES, EMPTY, WHOLE_CASE)]

    def problems(self) -> dict[str, Timing]:
        """Those that are wrong, failed or unchecked, in that order, and then times in doubt."""
        ranks = {"wrong": 0, "failed": 1, "unchecked": 2}
        found = {n: t for n in self.contenders if (t := self.timings[n]).result in ranks or t.doubt}
        return dict(sorted(found.items(), key=lambda each: ranks.get(each[1].result, 3)))

    def __getitem__(self, name: str) -> Timing:
        if name == LIMIT and (copy := self.fastest(*COPIES)):
            return self.timings[copy]
        return self.timings[name]

    def timed(self, name: str | None) -> bool:
        if name == LIMIT:
            return self.fastest(*COPIES) is not None
        return name in self.timings and self.timings[name].standing == "timed"

    def fastest(self, *names: str) -> str | None:
        """Of these contenders, or of all but the limit. A wrong one wins nothing."""
        among = names or self.contenders
        timed = [name for name in among if self.timed(name)]
        return min(timed, key=lambda name: self[name].time.value, default=None)

    def speedup(self, name: str, over: str) -> Estimate:
        """How many times faster ``name`` is. They differ if the interval leaves out 1."""
        evidence.note(self, name)
        other, this = self._trusted(over), self._trusted(name)
        return paired_ratio(other.samples, this.samples, max(other.tick, this.tick))

    def time(self, name: str) -> Estimate:
        """A contender's median in microseconds, with its interval."""
        return self._trusted(name).time

    def _trusted(self, name: str) -> Timing:
        evidence.note(self, name)
        if not self.timed(name):
            why = self.timings.get(name) or self.timings.get(WHOLE_CASE) or "it was not in the race"
            raise NotMeasured(f"{name} was not timed ({why})")
        return self[name]

    def kernel_speedup(self, name: str, over: str) -> float | None:
        """By the kernels' own durations, where much of either time is not in a kernel."""
        this, other = self[name].kernel_us, self[over].kernel_us
        if not (this and other and self.timed(name) and self.timed(over)):
            return None
        least = min(this / self[name].time.value, other / self[over].time.value)
        return other / this if least < 1 - LAUNCH_SHARE else None

    @property
    def arithmetic_us(self) -> float:
        """The time that ``flops`` takes at the peak, or 0 if that is not known."""
        return self.flops / self.peak.tflop_per_s / 1e6 if self.flops and self.peak else 0

    def counters(self, *contenders: str) -> Any:
        """A pandas row for each kernel of these contenders, or of all, with its counters."""
        import pandas as pd

        names = contenders or self.contenders
        rows = [{"contender": n} | each.row() for n in names for each in self[n].kernels or ()]
        return pd.DataFrame(rows)

    def explain(self, name: str, over: str) -> explanation.Explanation:
        """What bounds each of the two, and what the counters show of the difference."""
        speedup, names = self.speedup(name, over), list(dict.fromkeys([name, over]))
        lacking = [why for n in names if (why := self[n].unexplained)]
        sides = {n: explanation.Side(self[n].time.value, self[n].kernels or []) for n in names}
        where = f", at {label}" if (label := getattr(self, "label", "")) else ""
        uncounted = "".join(lacking[:1])
        found = explanation.explain(name, over, speedup, sides, self.nbytes, uncounted, where)
        if name != over and (alone := self.kernel_speedup(name, over)):
            found.sentences.append(f"By their kernels alone, {name} is {alone:.2f}× as fast.")
        return found

    def roofline(self) -> Any:
        """A figure that places the contenders under the limits of memory and of arithmetic."""
        return figure("roofline", [self])

    def table(self) -> Any:
        """A pandas row for each contender."""
        import pandas as pd

        return pd.DataFrame(self.rows()).set_index("contender")

    def rows(self) -> list[dict[str, Any]]:
        names = [name for name in self.timings if name not in COPIES]
        rows = []
        for name in names + [LIMIT] * self.timed(LIMIT):
            evidence.note(self, name if self.timed(name) else None)
            timing = self[name]
            us, low, high = timing.time if self.timed(name) else (float("nan"),) * 3
            row = {"contender": name, "status": timing.standing, "us": us, "low": low, "high": high}
            moves = self.nbytes and name != EMPTY
            row["gb_per_s"] = (self.nbytes or 0) / us / 1e3 if moves else float("nan")
            compared = moves and self.timed(LIMIT) and self.timed(name)
            row["of_limit"] = self.speedup(name, LIMIT).value if compared else float("nan")
            if self.flops:
                row["tflop_per_s"] = self.flops / us / 1e6 if name in self.contenders else math.nan
                if self.arithmetic_us > (self[LIMIT].time.value if self.timed(LIMIT) else 0):
                    row["of_limit"] = (
                        self.arithmetic_us / us if name in self.contenders else math.nan
                    )
            row |= timing.model_dump(include={"wall_us", "method", "error", "note"})
            row["note"] = timing.doubt or timing.note
            row["result"] = timing.result * (name in self.contenders)
            rows.append(row | ({"kernel_us": timing.kernel_us} if timing.kernels else {}))
        if self.peak and (us := self.arithmetic_us):
            note = f"at the rate of a large {self.peak.dtype} product by cuBLAS"
            row = {
                "contender": ARITHMETIC,
                "status": "derived",
                "us": us,
                "note": note,
                "result": "",
            }
            rows.append(row | {"tflop_per_s": self.peak.tflop_per_s})
        return rows

    def __str__(self) -> str:
        return "\n".join(f"{name}: {t}" for name, t in (self.problems() | self.timings).items())

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return warnings_of([self]) + str(self.table().to_html(float_format=readable, na_rep=""))


def warnings_of(races: Iterable[Race]) -> str:
    """HTML to go above a table: each contender's first problem."""
    found = {name: timing for race in [*races][::-1] for name, timing in race.problems().items()}
    return "".join(f"<p><b>{escape(f'{name} is {t}'.strip())}</b></p>" for name, t in found.items())


class NotMeasured(GpukitError, LookupError):
    """A time that was asked for is not there. The message says why."""
