"""From a measured ratio and what was claimed of it, to a verdict. docs/method.md has the rules."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from gpukit.results import evidence
from gpukit.results.statistics import Estimate
from gpukit.results.timing import NotMeasured, Race

Outcome = Literal[
    "reproduced",
    "larger than claimed",
    "smaller than claimed",
    "contradicted",
    "inconclusive",
    "wrong",
    "not measured",
    "same direction",  # never given, but found in the reports of release bace42e
]

# In logarithms, and as shares of the claimed effect:
BAND = (0.75, 1.25)  # effects of about the claimed size
TRACE = 0.1  # anything less bears out nothing
LEVEL = 0.02  # a ratio within this of 1 bears out a claim of no difference


Measure = Callable[[], Estimate]


class Alternative(BaseModel):
    """What the verdict would be, had we assumed something else."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    assuming: str
    value: float
    outcome: Outcome


class Verdict(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    claim: str
    outcome: Outcome
    quantity: str = ""  # what the ratio is of
    claimed: str
    claimed_on: str
    measured: Estimate | None = None
    measured_on: str
    share: bool = False  # of a whole, and so shown as a percentage
    reason: str = ""  # why there is no measurement
    caveats: list[str] = []
    kernels_alone: float | None = None  # the ratio by kernel durations, if launches weigh in it
    bounds: dict[str, float] = {}  # about, above and below, as they were claimed
    figure: str = ""  # the anchor of the one that shows its cases
    reading: str = ""  # the claim's words, where the bounds are our reading of them
    note: str = ""  # anything else to know of the claim itself
    assuming: str = ""  # what we chose where the claim left something open
    alternatives: list[Alternative] = []
    why: str = ""  # why the measurement differs from the claim

    @property
    def found(self) -> str:
        """What was measured, in the claim's own units, or why nothing was."""
        if self.measured is None:
            return self.reason
        alone = f" ({self.kernels_alone:.2f}× by the kernels alone)" if self.kernels_alone else ""
        return self.measured.percent() if self.share else f"{self.measured}{alone}"

    @property
    def account(self) -> str:
        """The verdict's grounds in whole sentences, as every page and the terminal give them."""
        if self.measured is None:
            return f"{self._bar()} It cannot be judged: {self.reason.removesuffix('.')}."
        measurement = f"{self.quantity or 'The ratio'} is {self.found} on {self.measured_on}."
        parts = [measurement, self._bar(), self.note, self._assumption(), self._difference()]
        return " ".join(filter(None, parts))

    def _bar(self) -> str:
        if self.reading:
            return (
                f"The claim was made on {self.claimed_on}. "
                f"The bar is ours: we read “{self.reading}” as {self.claimed}."
            )
        return f"The claim, made on {self.claimed_on}, is that it is {self.claimed}."

    def _assumption(self) -> str:
        if not (self.assuming and self.measured):
            return ""
        assumed = f"We assumed {self.assuming}, which the claim leaves open."
        if not self.alternatives:
            return assumed
        values = [self.measured.value, *(each.value for each in self.alternatives)]
        least, most = (_shown(value, self.share) for value in (min(values), max(values)))
        span = f"Over the values that we tried it runs from {least} to {most}"
        changed: dict[str, list[str]] = {}
        for each in self.alternatives:
            if each.outcome != self.outcome:
                changed.setdefault(each.outcome, []).append(each.assuming)
        if not changed:
            return f"{assumed} {span}, with the same verdict."
        others = (f"“{outcome}” with {' or '.join(values)}" for outcome, values in changed.items())
        return f"{assumed} {span}, and the verdict would be {', and '.join(others)}."

    def _difference(self) -> str:
        if self.outcome == "reproduced":
            return ""
        if self.outcome == "inconclusive":
            return f"The interval is too wide to tell. {self.why}".strip()
        return self.why or "We do not know why it differs."

    def __str__(self) -> str:
        return f"{self.outcome:<20}  {self.claim}" + "".join(f" ({each})" for each in self.caveats)


def _shown(value: float, share: bool) -> str:
    if share:
        return f"{100 * value:.3g}%"
    digits = 4 if abs(value - 1) < 0.01 or value >= 999 else 3
    return f"{value:.{digits}g}×"


class Target(BaseModel):
    text: str
    goal: str
    reached: str
    outcome: Literal["met", "missed", "not measured"]


def outcome_of(
    measured: Estimate, about: float | None, above: float | None, below: float | None
) -> Outcome:
    if any(map(math.isnan, measured)):
        return "inconclusive"
    if about == 1:
        return _against_bounds(measured, 1 / (1 + LEVEL), 1 + LEVEL)
    if about is None:
        return _against_bounds(measured, above, below)
    value, *ends = ((math.log(x) if x > 0 else -math.inf) / math.log(about) for x in measured)
    (low, high), (least, most) = sorted(ends), BAND
    if least <= value <= most and high - low <= most - least:
        return "reproduced"
    if low <= most and high >= least:
        return "inconclusive"
    if low < TRACE:
        return "contradicted"
    # These words are said of the number that is shown, and not of its distance from 1.
    return "larger than claimed" if measured.value > about else "smaller than claimed"


def _against_bounds(measured: Estimate, above: float | None, below: float | None) -> Outcome:
    _, low, high = measured
    if (above is None or above < low) and (below is None or high < below):
        return "reproduced"
    outside = (above is not None and high <= above) or (below is not None and below <= low)
    return "contradicted" if outside else "inconclusive"


def _of_share(
    measured: Estimate, about: float | None, above: float | None, below: float | None
) -> Outcome:
    """A share is judged as the ratio of the part to the rest."""

    def odds(share: float) -> float:
        return math.inf if share >= 1 else max(share, 0) / (1 - share)

    bounds = (None if each is None else odds(each) for each in (about, above, below))
    return outcome_of(Estimate(*map(odds, measured)), *bounds)


def judge(claim: str, measure: Measure, races: Sequence[Race] = (), **stated: Any) -> Verdict:
    """``stated`` has the bounds and the fields of a verdict that are known beforehand.

    ``races`` are all that the claim may rest on, should ``measure`` itself look at none.
    """
    about, above, below = (stated.pop(word, None) for word in ("about", "above", "below"))
    share = bool(stated.get("share"))
    given = {"about": about, "above": above, "below": below}
    bounds = {word: value for word, value in given.items() if value is not None}
    if not bounds or (about is not None and len(bounds) > 1) or min(bounds.values()) <= 0:
        raise ValueError("a claim needs a positive ratio: either about=, or above= and/or below=")
    if share and max(bounds.values()) >= 1:
        raise ValueError("a share lies between 0 and 1: for 76%, write 0.76")

    claimed = " and ".join(f"{word} {_shown(value, share)}" for word, value in bounds.items())
    verdict = Verdict(claim=claim, outcome="not measured", claimed=claimed, bounds=bounds, **stated)
    with evidence.collecting() as used:
        try:
            verdict.measured = measure()
        except NotMeasured as why:
            verdict.reason = str(why)
    rested_on = [(name, race.timings[name]) for race, name in used if name in race.timings]
    if wrong := next(((n, t) for n, t in rested_on if t.result == "wrong"), None):
        verdict.outcome, verdict.measured = "wrong", None
        verdict.reason = f"{wrong[0]} failed its check: {wrong[1].note}"
    elif verdict.measured is not None:
        rule = _of_share if share else outcome_of
        verdict.outcome = rule(verdict.measured, about, above, below)
        verdict.caveats = _caveats(used or [(r, name) for r in races for name in r.contenders])
        verdict.kernels_alone = _kernels_alone(verdict.measured, used)
    return verdict


def add_grounds(
    verdict: Verdict, why: str | Callable[[], object], otherwise: Mapping[str, Measure]
) -> None:
    """Works out why a measured verdict differs, and what other assumptions would make of it."""
    if verdict.measured is None:
        return
    stated = {"claimed_on": "", "measured_on": "", "share": verdict.share, **verdict.bounds}
    for assuming, measure in otherwise.items():
        other = judge("", measure, (), **stated)
        if other.measured:
            found = Alternative(
                assuming=assuming, value=other.measured.value, outcome=other.outcome
            )
            verdict.alternatives.append(found)
    if verdict.outcome != "reproduced":
        with suppress(NotMeasured), evidence.collecting():
            verdict.why = str(why() if callable(why) else why)


def _kernels_alone(measured: Estimate, used: evidence.Used) -> float | None:
    """Only where the claim is one speed-up, which shows by its value."""
    timed = {(id(race), name): (race, name) for race, name in used if race.timed(name)}
    for (race, name), (same, over) in (
        itertools.permutations(timed.values(), 2) if len(timed) == 2 else ()
    ):
        if race is same and name and over and race.speedup(name, over).value == measured.value:
            return race.kernel_speedup(name, over)  # type: ignore[no-any-return]
    return None


def _caveats(used: evidence.Used) -> list[str]:
    found = set()
    for race, name in used:
        if race.conditions and race.conditions.other_processes:
            found.add("another process was using the GPU")
        if name not in race.contenders:
            continue
        timing = race.timings[name]
        if timing.result == "unchecked":
            found.add(f"{name} is unchecked")
        elif timing.result in ("wrong", "failed") or timing.doubt:
            found.add(f"cases are left out ({name}: {timing.standing})")
    return sorted(found)


def assess(
    text: str,
    measure: Callable[[], float],
    at_least: float | None,
    at_most: float | None,
    style: str,
) -> Target:
    """Whether one of our own goals was met. ``style`` formats a value, as in ``"{:.1%}"``."""
    bound = at_most if at_least is None else at_least
    if bound is None or (at_least is not None and at_most is not None):
        raise ValueError("a target needs either at_least= or at_most=")
    goal = f"{'at most' if at_least is None else 'at least'} {style.format(bound)}"
    try:
        value = measure()
    except NotMeasured as why:
        return Target(text=text, goal=goal, reached=str(why), outcome="not measured")
    met = value <= bound if at_least is None else value >= bound
    return Target(
        text=text, goal=goal, reached=style.format(value), outcome="met" if met else "missed"
    )
