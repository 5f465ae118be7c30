"""A ``Race`` compares the timings of contenders that ran in the same rounds."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from html import escape
from typing import Any, Self

from pydantic import BaseModel, Field, PrivateAttr, model_validator

from gpukit.results.explanation import Difference, Explanation, Side
from gpukit.results.kernels import function_of
from gpukit.results.statistics import Estimate, Speedup, median, paired_ratio
from gpukit.results.timing import (
    ARITHMETIC,
    COPIES,
    EMPTY,
    LIMIT,
    WHOLE_CASE,
    Conditions,
    NotMeasured,
    Peak,
    Timing,
    note_read,
    problems_as_html,
    rows_as_html,
)

# Where more than this share of a time lies outside kernels, their own ratio is given beside it.
LAUNCH_SHARE = 0.2
SUSTAINED = "it was timed in sustained use, at the power cap"
# No kernel is far quicker than an empty one. Two events with nothing between them read 0.4 of it.
MIN_OF_EMPTY = 0.6
# Work that only reads reaches 1.1 times the copy limit. In a warm cache it can do better.
MAX_OF_LIMIT_COLD = 2
MAX_OF_LIMIT_WARM = 4


class Race(BaseModel):
    """This holds the timings of contenders that ran in the same rounds, so that samples pair up."""

    timings: dict[str, Timing]
    nbytes: int | None = None  # The work has to read and write this many bytes.
    inputs: str | None = None  # This gives the shapes and dtypes of the first contender's inputs.
    cold: bool = True
    conditions: Conditions | None = None
    flops: float | None = Field(default=None, gt=0)  # The work has to do this much arithmetic.
    peak: Peak | None = None
    _count: Callable[[Any, list[str]], None] | None = PrivateAttr(None)  # This adds counters.
    _loaded_from: str = PrivateAttr("")  # ``gpukit.load`` names the GPU of a stored race here.

    @model_validator(mode="after")
    def _rounds_agree(self) -> Self:
        lists = [each for t in self.timings.values() for each in (t.samples, t.samples_with_host)]
        eager = [timing.eager_samples for timing in self.timings.values()]
        if any(len({len(each) for each in kind if each}) > 1 for kind in (lists, eager)):
            raise ValueError("the contenders of a race must have as many samples as each other")
        return self

    @model_validator(mode="after")
    def _doubt_the_impossible(self) -> Self:
        _doubt_impossible_times(self.timings, self.contenders, self.cold)
        return self

    @property
    def contenders(self) -> list[str]:
        """The contenders are all that was raced, but for the copies and the empty launch."""
        return [name for name in self.timings if name not in (*COPIES, EMPTY, WHOLE_CASE)]

    def __getitem__(self, name: str) -> Timing:
        if name == LIMIT:
            name = self.fastest(*COPIES) or LIMIT
        return self.timings[name]

    def problems(self) -> dict[str, Timing]:
        """Return the wrong, failed and unchecked contenders in that order, then those in doubt."""
        order = {"wrong": 0, "failed": 1, "unchecked": 2}
        names = [name for name in self.contenders if self[name].has_problem]
        names.sort(key=lambda name: order.get(self[name].result, len(order)))
        return {name: self[name] for name in names}

    def timed(self, name: str | None) -> bool:
        """Say whether ``name`` has a time that is not in doubt."""
        if name == LIMIT:
            return self.fastest(*COPIES) is not None
        return name in self.timings and self.timings[name].shown_status == "timed"

    def fastest(self, *names: str) -> str | None:
        """Name the fastest of these, or of all contenders. A wrong one has no time to win with."""
        timed = [name for name in names or self.contenders if self.timed(name)]
        alike = self.alike(*timed) if timed else {}
        return min(alike, key=lambda name: alike[name].time.value, default=None)

    def alike(self, *names: str) -> dict[str, Timing]:
        """Return these timings, or all. If one includes the host's time, then all do that can."""
        found = {name: self[name] for name in names or self.timings}
        if any(timing.method == "ungated" and timing.samples for timing in found.values()):
            for name, timing in found.items():
                if samples := timing.samples_with_host:
                    update = {"samples": samples, "method": "ungated", "samples_with_host": None}
                    found[name] = timing.model_copy(update=update)
        return found

    def caveats(self, name: str, over: str) -> list[str]:
        """Return what a reader must know to weigh a speed-up between the two."""
        if not (self.timed(name) and self.timed(over)) or name == over:
            return []
        found = []
        if self.conditions and self.conditions.sustained:
            found.append(SUSTAINED)
        methods = {self[name].method, self[over].method}
        if "ungated" in methods and len(methods) > 1:
            found.append("both times include the host's")
        eager = (each for each in (name, over) if self[each].ran_eagerly)
        return found + [f"torch.compile ran {each} eagerly" for each in eager]

    def time(self, name: str) -> Estimate:
        """Return a contender's median in microseconds, with its interval."""
        return self._trusted(name).time

    def speedup(self, name: str, over: str) -> Estimate:
        """Return how many times faster ``name`` is. The two differ if the interval leaves out 1."""
        note_read(self, name)  # A claim rests on ``name`` even if ``over`` has no time.
        self._trusted(over)
        self._trusted(name)
        alike = self.alike(name, over)
        this = alike[name]
        other = alike[over]
        if (this.method == "ungated") != (other.method == "ungated") and LIMIT not in alike:
            raise NotMeasured(f"of {name} and {over}, only one was timed with the host's time")
        speedup = Speedup(*paired_ratio(other.samples, this.samples, max(other.tick, this.tick)))
        speedup.kernels_alone = self.kernel_speedup(name, over)
        if {name, over} <= {*self.contenders} and (this.is_host_bound or other.is_host_bound):
            speedup.eager = _eager_ratio(other, this)
        return speedup

    def _trusted(self, name: str) -> Timing:
        """Return a timing that a verdict may rest on, or raise an error that says why it cannot."""
        note_read(self, name)
        if not self.timed(name):
            own = self.timings.get(COPIES[0] if name == LIMIT else name)
            why = own or self.timings.get(WHOLE_CASE) or "it was not in the race"
            headline = str(why).partition("\n")[0].removesuffix(":")
            raise NotMeasured(f"{name} was not timed ({headline})")
        return self[name]

    def kernel_speedup(self, name: str, over: str) -> float | None:
        """Return the speed-up of the kernels alone, if much of either time lies outside them."""
        this = self[name].kernel_us
        other = self[over].kernel_us
        if not (this and other and self.timed(name) and self.timed(over)):
            return None
        share_in_kernels = min(this / self[name].time.value, other / self[over].time.value)
        return other / this if share_in_kernels < 1 - LAUNCH_SHARE else None

    @property
    def arithmetic_us(self) -> float:
        """This is the time that ``flops`` takes at the peak rate, or 0 if either is unknown."""
        return self.flops / self.peak.tflop_per_s / 1e6 if self.flops and self.peak else 0

    def kernels(self, name: str | None = None, over: str | None = None) -> Any:
        """Return a pandas row for each kernel and copy of one contender, or of all.

        With ``over``, two contenders' kernels are side by side, by their share of the difference.
        """
        import pandas as pd

        if name and over:
            return pd.DataFrame(self._difference(name, over).rows())
        names = [name] if name else self.contenders
        return pd.DataFrame({"contender": n} | k.short_row() for n in names for k in self[n].work)

    def counters(self, *contenders: str) -> Any:
        """Return a pandas row with the counters of each kernel of these contenders, or of all."""
        import pandas as pd

        self._read_counters(contenders or self.contenders)
        rows = []
        for name in contenders or self.contenders:
            rows += [{"contender": name} | kernel.row() for kernel in self[name].kernels or ()]
        return pd.DataFrame(rows)

    def explain(self, name: str, over: str) -> Explanation:
        """Set the kernels of the two side by side, and say why they differ if the counters tell."""
        self.speedup(name, over)  # If there is no speed-up, this raises before any GPU work.
        self._read_counters([name, over])
        return self.explain_as_recorded(name, over)

    def explain_as_recorded(self, name: str, over: str) -> Explanation:
        found = self._difference(name, over).explain(self.label)
        found.sentences += [f"Note that {each}." for each in self.caveats(name, over)]
        return found

    def _difference(self, name: str, over: str) -> Difference:
        slower, faster = (over, name) if self.speedup(name, over).value >= 1 else (name, over)
        timings = self.alike(name, over)

        def side(name: str) -> Side:
            timing = timings[name]
            launched = {function_of(each.kernel) for each in timing.launches}
            return Side(name, timing.time.value, timing.work, launched, timing.uncounted or "")

        sustained = bool(self.conditions and self.conditions.sustained)
        return Difference(side(slower), side(faster), self.speedup(faster, slower), sustained)

    @property
    def can_count(self) -> bool:
        """A race that was run in this process may still be able to read counters that it lacks."""
        return self._count is not None

    def _read_counters(self, names: Collection[str]) -> None:
        timed = (name for name in self.contenders if name in names and self.timed(name))
        lacking = [name for name in timed if self[name].lacks_counters]
        if lacking and self._count:
            self._count(self, lacking)

    def __getstate__(self) -> dict[Any, Any]:
        """The contenders' functions, with which counters are read, may not survive pickling."""
        state = super().__getstate__()
        return state | {"__pydantic_private__": state["__pydantic_private__"] | {"_count": None}}

    @property
    def label(self) -> str:
        """A race that stands alone has no label. A sweep's case is labelled by its parameters."""
        return ""

    def roofline(self) -> Any:
        """Draw the contenders under the limits of memory and of arithmetic."""
        return roofline([self])

    def table(self) -> Any:
        """Return a pandas row for each contender."""
        import pandas as pd

        return pd.DataFrame(self.rows()).set_index("contender")

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of ``table``. The two copies appear as one row, the copy limit."""
        names = [name for name in self.timings if name not in COPIES]
        if self.timed(LIMIT):
            names.append(LIMIT)
        rows = []
        for name in names:
            note_read(self, name if self.timed(name) else None)
            row = self[name].row(name, self._rates(name))
            if name not in self.contenders:
                row["result"] = ""
            rows.append(row)
        if self.peak and self.arithmetic_us:
            rows.append(
                {
                    "contender": ARITHMETIC,
                    "status": "derived",
                    "us": self.arithmetic_us,
                    "note": f"at the rate of a large {self.peak.dtype} product by cuBLAS",
                    "result": "",
                    "tflop_per_s": self.peak.tflop_per_s,
                }
            )
        return rows

    def _rates(self, name: str) -> dict[str, float]:
        """Work out bandwidth, arithmetic rate and the share of whichever limit is the longer."""
        us = self[name].time.value if self.timed(name) else math.nan
        rates = {}
        if self.nbytes and name != EMPTY:
            rates["gb_per_s"] = self.nbytes / us / 1e3
            if self.timed(LIMIT) and self.timed(name):
                rates["of_limit"] = self.speedup(name, LIMIT).value
        if self.flops:
            # The copies and the empty launch do no arithmetic.
            computing_us = us if name in self.contenders else math.nan
            rates["tflop_per_s"] = self.flops / computing_us / 1e6
            copy_us = self[LIMIT].time.value if self.timed(LIMIT) else 0
            if self.arithmetic_us > copy_us:
                rates["of_limit"] = self.arithmetic_us / computing_us
        return rates

    def _findings(self) -> list[str]:
        """Set each contender against the first."""
        found = []
        timed = list(filter(self.timed, self.contenders))
        for name in timed[1:]:
            with suppress(NotMeasured):
                found.append(f"{name} over {timed[0]} is {self.speedup(name, timed[0]).in_words()}")
        if self.conditions and self.conditions.sustained:
            found.append("The work holds the power cap, and was timed in sustained use.")
        return found

    def __str__(self) -> str:
        problems_first = self.problems() | self.timings
        lines = [f"{name}: {timing}" for name, timing in problems_first.items()]
        return "\n".join([*lines, *self._findings()])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        findings = "<br>".join(map(escape, self._findings()))
        return f"{problems_as_html(self.problems())}<p>{findings}</p>{rows_as_html(self.rows())}"


def _doubt_impossible_times(
    timings: Mapping[str, Timing], contenders: Collection[str], cold: bool
) -> None:
    """Set the ``doubt`` of each contender that far outruns an empty launch or the copy limit."""
    us = {name: median(timing.samples).value for name, timing in timings.items() if timing.samples}
    empty_us = us.get(EMPTY, 0)
    copy_us = min((us[name] for name in COPIES if name in us), default=0)
    max_of_limit = MAX_OF_LIMIT_COLD if cold else MAX_OF_LIMIT_WARM
    for name in us.keys() & contenders:
        timing = timings[name]
        if us[name] < MIN_OF_EMPTY * empty_us and timing.method != "ungated":
            timing.doubt = (
                f"it takes less than an empty launch ({empty_us:.1f} µs), so it launches no "
                "kernel on this GPU's primary context before it returns"
            )
        elif copy_us > max_of_limit * us[name]:
            timing.doubt = (
                f"it is {copy_us / us[name]:.1f} times as fast as a copy of nbytes, so some of "
                "its work is not timed, or nbytes is too large"
            )


def _eager_ratio(above: Timing, below: Timing) -> Estimate:
    """An earlier record has one eager time for each contender, which gives no interval."""
    if above.eager_samples and below.eager_samples:
        return paired_ratio(above.eager_samples, below.eager_samples)
    return Estimate(above.eager_us / below.eager_us, 0, math.inf)


def roofline(races: Iterable[Race]) -> Any:
    """Draw the contenders of these races under their fastest copy and each dtype's peak rate."""
    from gpukit.plots import charts

    rows = []
    tb_per_s = 0.0
    peaks = {}
    for race in races:
        if not (race.flops and race.peak and race.nbytes and race.timed(LIMIT)):
            continue
        tb_per_s = max(tb_per_s, race.nbytes / race[LIMIT].time.value / 1e6)
        peaks[race.peak.dtype] = race.peak.tflop_per_s
        for row in race.rows():
            if row["contender"] in race.contenders and row["status"] == "timed":
                rows.append({"flop per byte": race.flops / race.nbytes} | row)
    if not rows:
        raise NotMeasured("a roofline needs a timed trial with both nbytes and flops")
    return charts.roofline(rows, tb_per_s, peaks)
