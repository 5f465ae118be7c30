"""This module compares two runs case by case.

It allows for the noise between runs, and for the number of cases.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import NormalDist, median
from typing import NamedTuple

from gpukit.errors import RecordError
from gpukit.results.kernels import matched
from gpukit.results.record import REFEREE, Case, Record, load
from gpukit.results.statistics import CONFIDENCE, Estimate
from gpukit.results.timing import COPIES, EMPTY, Timing

# A median moves from one process to the next with nothing changed. The standard deviation that is
# allowed for that has two parts: a share of the time, and some microseconds.
RUN_NOISE_SHARE = 0.005
RUN_NOISE_US = 0.12
# Work that gpukit did not launch gets more microseconds, because its memory may lie anywhere.
FOREIGN_NOISE_US = 0.3

FALSE_ALARMS = 0.01  # A whole comparison of unchanged code shows a difference this often.

# An interval that allows a slowdown by both of these amounts rules out no regression.
TOO_WIDE_SHARE = 0.25
TOO_WIDE_US = 5

MAX_NAMED = 4  # The headline names this many edited files.
FAILURES = ("slower", "newly wrong", "newly failed")
OTHER_METHOD = "timed differently"
OTHER_CLOCK = "within the clocks' difference"
SAME_CLOCK = 1.02  # Two clocks that are nearer to each other than this count as the same.


class Row(NamedTuple):
    """A row compares one contender in one case."""

    case: str
    contender: str
    old: Timing | None
    new: Timing | None
    ratio: Estimate | None  # This is the new time over the old.
    verdict: str
    in_one_run: bool = False  # The other run lacks the whole case, and not only this contender.

    @property
    def other_kernels(self) -> str:
        """This says how the new run's kernels differ from the old's, if both have any."""
        if not (self.old and self.old.kernels and self.new and self.new.kernels):
            return ""
        changes = []
        for match in matched(self.old.kernels, self.new.kernels):
            one, other = match
            differences = match.differences(("old", "new"))
            if one and other and one.calls != other.calls:
                differences = f"calls {one.calls:,} / {other.calls:,}, {differences}".strip(", ")
            if differences or (one and other and one.function != other.function):
                changes.append((abs(match.extra_us), f"{match.name}: {differences}".strip(": ")))
        more = f", and {len(changes) - 1} more" if changes[1:] else ""
        return max(changes)[1] + more if changes else ""

    @property
    def doubt(self) -> str:
        """This says why the row, though it may be no regression, does not show that all is well."""
        if self.new is None:
            ran_before = self.old and self.old.result
            return "is gone" if self.in_one_run or ran_before else ""
        if self.new.on_purpose and self.new.result == "wrong":
            return ""
        if self.new.result not in ("right", ""):
            return f"is {self.new.result}"
        if self.new.doubt or (self.old and self.old.samples and not self.ratio):
            return "has no time to compare"
        if self.verdict == "no difference" and self.ratio and self.old:
            slowdown = self.ratio.high - 1
            if slowdown > TOO_WIDE_SHARE and slowdown * self.old.time.value > TOO_WIDE_US:
                return "is too noisy to tell"
        if self.verdict in (OTHER_METHOD, OTHER_CLOCK):
            return f"is {self.verdict}"
        return ""


@dataclass(frozen=True)
class Comparison:
    old_gpu: str
    new_gpu: str
    threshold: float
    rows: list[Row]
    timers: tuple[str, str] | None = None  # These are the old and the new timer, if they differ.
    other_processes: bool = False  # Another process used the GPU during either run.
    dates: tuple[datetime, datetime] | None = None  # The old and the new run were begun then.
    clocks: tuple[int, int] | None = None  # These are the old and the new MHz, if they differ.
    changed_sources: Sequence[str] = ()  # Both runs used these files, which were edited between.

    @property
    def same_gpu(self) -> bool:
        return self.old_gpu == self.new_gpu

    @property
    def failed(self) -> bool:
        return any(row.verdict in FAILURES for row in self.rows)

    @property
    def shown(self) -> list[Row]:
        """A case that only one run has is left to the headline, unless it is wrong or failed."""
        return [
            row
            for row in self.rows
            if not row.in_one_run or (row.new and row.new.result in ("wrong", "failed"))
        ]

    def doubts(self) -> list[str]:
        """List each reason why the comparison does not show that all is well."""
        found = []
        if not any(row.ratio for row in self.rows):
            found.append("the runs have no timed case in common")
        if not self.same_gpu:
            found.append("the runs are from different GPUs")
        if self.other_processes:
            found.append("another process was using the GPU")
        counts = Counter((row.contender, row.doubt) for row in self.rows if row.doubt)
        for (name, why), count in counts.items():
            found.append(f"{name} {why} in {count} of the cases")
        return found

    @property
    def headline(self) -> str:
        verdicts = Counter(row.verdict for row in self.shown).most_common()
        tally = ", ".join(f"{n} {verdict}" for verdict, n in verdicts) or "no case in common"
        ratios = [row.ratio.value for row in self.rows if row.ratio]
        if self.same_gpu:
            text = f"On {self.new_gpu}, with a threshold of {100 * self.threshold:g}%: {tally}."
        elif ratios:
            text = (
                f"At the median, the new run on {self.new_gpu} takes {median(ratios):.2f}× the "
                f"time of the old on {self.old_gpu} ({min(ratios):.2f}× to {max(ratios):.2f}×). "
                f"Two GPUs get no regression verdict: {tally}."
            )
        else:
            text = f"Old on {self.old_gpu}, new on {self.new_gpu}: {tally}."
        if edited := self.changed_sources:
            more = f", and {len(edited) - MAX_NAMED} more" if edited[MAX_NAMED:] else ""
            text += f" The runs' code differs in {', '.join(edited[:MAX_NAMED])}{more}."
        if count := sum(bool(row.other_kernels) for row in self.rows):
            text += f" Kernels or their launches differ in {count:,} of the rows."
        for side in ("only in new", "only in old"):
            cases = {row.case for row in self.rows if row.in_one_run and row.verdict == side}
            if cases:
                text += f" Cases {side}: {len(cases):,}."
        if self.timers:
            old, new = self.timers
            text += (
                f" The runs were timed by different methods (old: {old}; new: {new}). Their times "
                "get no verdict: measure both with one release."
            )
        elif any(row.verdict == OTHER_METHOD for row in self.rows):
            text += " Times taken by different methods, such as gated and graph, get no verdict."
        if self.clocks:
            old_mhz, new_mhz = self.clocks
            text += (
                f" The GPU's clock differs between the runs (old: {old_mhz:,} MHz; new: "
                f"{new_mhz:,}). A change that this could account for gets no verdict."
            )
        if self.other_processes:
            text += " Another process was using the GPU."
        return text


def load_run(path: Path) -> list[Record]:
    """Read one record, or all those in a folder."""
    paths = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not paths:
        raise RecordError(f"{path}: the folder holds no record")
    records = [load(each) for each in paths]
    if len({record.machine.gpu for record in records}) > 1:
        raise RecordError(f"{path}: its records are from several GPUs; compare one file at a time")
    if len({record.notebook for record in records}) < len(records):
        raise RecordError(f"{path}: it holds two records of one notebook; name the file to compare")
    return records


class _CaseId(NamedTuple):
    """Cases of two runs are compared if they agree in all of these."""

    notebook: str
    key: str
    cold: bool


def _cases(records: Sequence[Record]) -> dict[_CaseId, Case]:
    return {
        _CaseId(record.notebook, case.key, case.cold): case
        for record in records
        for case in record.cases
    }


def _timings(cases: dict[_CaseId, Case]) -> dict[tuple[_CaseId, str], Timing]:
    return {
        (case_id, name): timing
        for case_id, case in cases.items()
        for name, timing in case.timings.items()
        if name not in (*COPIES, EMPTY)
    }


def _label(notebook: str, case: Case) -> str:
    label = f"{notebook} / {case.sweep}: {case.label}"
    return label if case.cold else f"{label} (warm)"


def _changed_timers(old: Sequence[Record], new: Sequence[Record]) -> dict[str, tuple[str, str]]:
    """Return the old and the new timer of each notebook whose records disagree on it."""
    old_timers = {record.notebook: record.timer for record in old}
    return {
        record.notebook: (old_timers[record.notebook], record.timer)
        for record in new
        if record.notebook in old_timers and old_timers[record.notebook] != record.timer
    }


def _variance(timing: Timing) -> float:
    """Return the variance of a median's logarithm: that within its run, and that between runs."""
    time = timing.time
    if time.low <= 0:
        return math.inf
    within = math.log(time.high / time.low) / (2 * NormalDist().inv_cdf((1 + CONFIDENCE) / 2))
    noise_us = RUN_NOISE_US if timing.launches else FOREIGN_NOISE_US
    return within**2 + RUN_NOISE_SHARE**2 + (noise_us / time.value) ** 2


def _ratio(old: Timing, new: Timing, deviations: float) -> Estimate:
    """Return the new time over the old, in an interval of so many standard deviations each way."""
    margin = math.exp(deviations * math.sqrt(_variance(old) + _variance(new)))
    ratio = new.time.value / old.time.value
    return Estimate(ratio, ratio / margin, ratio * margin)


def compare(old: Sequence[Record], new: Sequence[Record], threshold: float) -> Comparison:
    """A change counts if its interval leaves out zero and its size is above ``threshold``."""
    old_gpu, new_gpu = old[0].machine.gpu, new[0].machine.gpu
    old_cases, new_cases = _cases(old), _cases(new)
    before, after = _timings(old_cases), _timings(new_cases)
    cases = old_cases | new_cases
    in_both = {case_id for case_id, _ in before} & {case_id for case_id, _ in after}
    timers = _changed_timers(old, new)

    # Bonferroni's correction shares the chance of a false alarm among all the pairs of times.
    pairs = sum(1 for key in before.keys() & after if before[key].samples and after[key].samples)
    deviations = NormalDist().inv_cdf(1 - FALSE_ALARMS / (2 * max(pairs, 1)))

    clocks = {each: _other_clocks(old_cases[each], new_cases[each]) for each in in_both}
    rows = []
    for case_id, name in before | after:
        was = before.get((case_id, name))
        now = after.get((case_id, name))
        ratio = None
        other_method = False
        if was and now and was.shown_status == now.shown_status == "timed":
            ratio = _ratio(was, now, deviations)
            other_method = case_id.notebook in timers or was.method != now.method
            other_method |= _is_sustained(old_cases[case_id]) != _is_sustained(new_cases[case_id])
        if other_method:
            verdict = OTHER_METHOD
        else:
            verdict = _verdict(was, now, ratio, threshold if old_gpu == new_gpu else None)
        if verdict in ("slower", "faster") and ratio and (mhz := clocks.get(case_id)):
            by_the_clock = sorted([1, mhz[0] / mhz[1]])
            if ratio.low <= by_the_clock[1] and by_the_clock[0] <= ratio.high:
                verdict = OTHER_CLOCK
        label = _label(case_id.notebook, cases[case_id])
        rows.append(Row(label, name, was, now, ratio, verdict, case_id not in in_both))

    conditions = [case.conditions for record in (*old, *new) for case in record.cases]
    other_processes = any(each and each.other_processes for each in conditions)
    first_timers = next(iter(timers.values()), None)
    differing = [each for each in clocks.values() if each and old_gpu == new_gpu]
    furthest = max(differing, key=lambda mhz: max(mhz) / min(mhz), default=None)
    dates = min(each.created for each in old), min(each.created for each in new)
    edited = _changed_sources(old, new)
    return Comparison(
        old_gpu, new_gpu, threshold, rows, first_timers, other_processes, dates, furthest, edited
    )


def _changed_sources(old: Sequence[Record], new: Sequence[Record]) -> list[str]:
    """Kernels come before the Python that launches them. A file without a digest is passed over."""
    was, now = ({k: v for each in run for k, v in each.sources.items() if v} for run in (old, new))
    edited = [name for name in was.keys() & now.keys() if was[name] != now[name]]
    edited = [name for name in edited if not name.startswith(REFEREE)]
    return sorted(edited, key=lambda name: (name.endswith(".py"), name))


def _is_sustained(case: Case) -> bool:
    return bool(case.conditions and case.conditions.sustained)


def _other_clocks(old: Case, new: Case) -> tuple[int, int] | None:
    """At the power cap the clock is the work's own doing, and so no excuse."""
    was, now = (case.conditions.sm_mhz if case.conditions else None for case in (old, new))
    if not (was and now) or _is_sustained(old) or _is_sustained(new):
        return None
    return (was, now) if max(was, now) > SAME_CLOCK * min(was, now) else None


def _verdict(
    old: Timing | None, new: Timing | None, ratio: Estimate | None, threshold: float | None
) -> str:
    """Name the change. Runs from two GPUs have no ``threshold``, and get no regression verdict."""
    if old is None or new is None:
        return "only in new" if old is None else "only in old"
    if new.status in ("wrong", "failed"):
        return f"still {new.status}" if old.status == new.status else f"newly {new.status}"
    if ratio is None:
        if old.status in ("wrong", "failed") and new.samples:
            return "now right" if new.checked else "now unchecked"
        return "not timed"
    if threshold is None:
        return "side by side"
    if ratio.low <= 1 <= ratio.high:
        return "no difference"
    if abs(ratio.value - 1) <= threshold:
        return "under threshold"
    return "slower" if ratio.value > 1 else "faster"
