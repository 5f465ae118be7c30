"""Two runs, case by case, allowing for the noise between runs and for the number of cases."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

from gpukit.errors import RecordError
from gpukit.results.record import Case, Record, load
from gpukit.results.statistics import CONFIDENCE, Estimate
from gpukit.results.timing import COPIES, EMPTY, Timing

# The allowance for how far a median moves from one process to the next with nothing changed, as a
# standard deviation: a share of the time, and microseconds. docs/method.md has the measurements.
RUN_NOISE_SHARE, RUN_NOISE_US = 0.005, 0.12
FOREIGN_NOISE_US = 0.3  # for what gpukit did not launch, and whose memory may lie anywhere
FALSE_ALARMS = 0.01  # the chance that a whole comparison of unchanged code shows any difference
FAILURES = ("slower", "newly wrong", "newly failed")
TOO_WIDE_SHARE, TOO_WIDE_US = 0.25, 5  # an interval that allows both rules out no regression
OTHER_METHOD = "timed differently"


class Row(NamedTuple):
    case: str
    contender: str
    old: Timing | None
    new: Timing | None
    ratio: Estimate | None  # new time over old
    verdict: str
    alone: bool = False  # whether its whole case is in one run only

    @property
    def doubt(self) -> str:
        """Why, short of a regression, it does not show that all is well."""
        if self.new is None:
            return "is gone" if self.alone or (self.old and self.old.result) else ""
        if self.new.on_purpose and self.new.result == "wrong":
            return ""
        if self.new.result not in ("right", ""):
            return f"is {self.new.result}"
        if self.new.doubt or (self.old and self.old.samples and not self.ratio):
            return "has no time to compare"
        if self.verdict == "no difference" and self.ratio and self.old:
            slower = self.ratio.high - 1
            if slower > TOO_WIDE_SHARE and slower * self.old.time.value > TOO_WIDE_US:
                return "is too noisy to tell"
        return f"is {OTHER_METHOD}" * (self.verdict == OTHER_METHOD)


@dataclass(frozen=True)
class Comparison:
    old_gpu: str
    new_gpu: str
    threshold: float
    rows: list[Row]
    timers: tuple[str, str] | None = None  # of the two runs, if they differ
    crowded: bool = False

    @property
    def same_gpu(self) -> bool:
        return self.old_gpu == self.new_gpu

    @property
    def failed(self) -> bool:
        return any(row.verdict in FAILURES for row in self.rows)

    @property
    def shown(self) -> list[Row]:
        """Cases on one side only are summed up in the headline, unless something is amiss."""
        return [
            r for r in self.rows if not r.alone or (r.new and r.new.result in ("wrong", "failed"))
        ]

    def doubts(self) -> list[str]:
        whole = {
            "the runs have no timed case in common": not any(row.ratio for row in self.rows),
            "the runs are from different GPUs": not self.same_gpu,
            "another process was using the GPU": self.crowded,
        }
        found = [text for text, holds in whole.items() if holds]
        rows = Counter((row.contender, row.doubt) for row in self.rows if row.doubt)
        return found + [f"{name} {why} in {n} of the cases" for (name, why), n in rows.items()]

    @property
    def headline(self) -> str:
        verdicts = Counter(row.verdict for row in self.shown).most_common()
        counts = ", ".join(f"{n} {verdict}" for verdict, n in verdicts) or "no case in common"
        text = f"On {self.new_gpu}, with a threshold of {100 * self.threshold:g}%: {counts}."
        if not self.same_gpu:
            text = (
                f"Old on {self.old_gpu}, new on {self.new_gpu}, so no regression verdict: {counts}."
            )
        alone = Counter(side for side, _ in {(r.verdict, r.case) for r in self.rows if r.alone})
        text += "".join(f" Cases {side}: {count:,}." for side, count in sorted(alone.items()))
        if self.timers:
            text += (
                " The runs were timed by different methods (old: {}; new: {}). Their times get no "
                "verdict: measure both with one release.".format(*self.timers)
            )
        elif any(row.verdict == OTHER_METHOD for row in self.rows):
            text += " Times taken by different methods (gated, graph, ungated) get no verdict."
        return text + " Another process was using the GPU." * self.crowded


def load_run(path: Path) -> list[Record]:
    """One record, or all those in a folder."""
    paths = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not paths:
        raise RecordError(f"{path}: the folder holds no record")
    records = [load(each) for each in paths]
    if len({record.machine.gpu for record in records}) > 1:
        raise RecordError(f"{path}: its records are from several GPUs; compare one file at a time")
    if len({record.notebook for record in records}) < len(records):
        raise RecordError(f"{path}: it holds two records of one notebook; name the file to compare")
    return records


def _entries(records: Sequence[Record]) -> dict[tuple[str, str, bool, str], tuple[str, Timing]]:
    def label(record: Record, case: Case) -> str:
        return f"{record.notebook} / {case.sweep}: {case.label}" + " (warm)" * (not case.cold)

    return {
        (record.notebook, case.key, case.cold, name): (label(record, case), timing)
        for record in records
        for case in record.cases
        for name, timing in case.timings.items()
        if name not in (*COPIES, EMPTY)
    }


def _variance(timing: Timing) -> float:
    """Of the logarithm of a run's median: what its samples show, and what they cannot."""
    time, noise = timing.time, RUN_NOISE_US if timing.launches else FOREIGN_NOISE_US
    if time.low <= 0:
        return math.inf
    within = math.log(time.high / time.low) / (2 * NormalDist().inv_cdf((1 + CONFIDENCE) / 2))
    return within**2 + RUN_NOISE_SHARE**2 + (noise / time.value) ** 2


def compare(old: Sequence[Record], new: Sequence[Record], threshold: float) -> Comparison:
    """A change counts if its interval leaves out zero and its size is above ``threshold``."""
    before, after = _entries(old), _entries(new)
    gpus = old[0].machine.gpu, new[0].machine.gpu
    tests = sum(bool(before[k][1].samples and after[k][1].samples) for k in before.keys() & after)
    spread = NormalDist().inv_cdf(1 - FALSE_ALARMS / (2 * max(tests, 1)))  # Bonferroni's correction

    was_timer = {record.notebook: record.timer for record in old}
    timers = {
        record.notebook: (was_timer[record.notebook], record.timer)
        for record in new
        if was_timer.get(record.notebook, record.timer) != record.timer
    }

    rows, in_both = [], {key[:-1] for key in before} & {key[:-1] for key in after}
    for key, (label, _) in (before | after).items():
        was, now = (side[key][1] if key in side else None for side in (before, after))
        ratio = None
        if was and now and was.standing == now.standing == "timed":
            reach = math.exp(spread * math.sqrt(_variance(was) + _variance(now)))
            change = now.time.value / was.time.value
            ratio = Estimate(change, change / reach, change * reach)
        verdict = _verdict(was, now, ratio, threshold if gpus[0] == gpus[1] else None)
        if ratio and was and now and (key[0] in timers or was.method != now.method):
            verdict = OTHER_METHOD
        rows.append(Row(label, key[-1], was, now, ratio, verdict, key[:-1] not in in_both))
    conditions = (case.conditions for record in (*old, *new) for case in record.cases)
    crowded = any(each and each.other_processes for each in conditions)
    return Comparison(*gpus, threshold, rows, next(iter(timers.values()), None), crowded)


def _verdict(
    old: Timing | None, new: Timing | None, ratio: Estimate | None, threshold: float | None
) -> str:
    if old is None or new is None:
        return "only in new" if old is None else "only in old"
    if new.status in ("wrong", "failed"):
        return f"{'still' if old.status == new.status else 'newly'} {new.status}"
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
