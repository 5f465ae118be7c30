"""Judging a measured ratio against what was claimed. docs/method.md has the rules."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict

from gpukit import digests
from gpukit.results.race import SUSTAINED, Race
from gpukit.results.statistics import NARROW, Estimate, Speedup
from gpukit.results.timing import (
    WHOLE_CASE,
    NotMeasured,
    Reads,
    Timing,
    collecting_reads,
)

Outcome = Literal[
    "reproduced",
    "larger than claimed",
    "smaller than claimed",
    "contradicted",
    "no difference",
    "inconclusive",
    "wrong",
    "not measured",
]

# An effect is the logarithm of a ratio. These two are shares of the effect that was claimed.
BAND = (0.75, 1.25)  # An effect in this range is of about the claimed size.
TRACE = 0.1  # A smaller effect than this bears out nothing.

NO_DIFFERENCE = 0.02  # A ratio within this of 1 bears out a claim of no difference.
_EQUIVALENT = 1 / (1 + NO_DIFFERENCE), 1 + NO_DIFFERENCE

Measure = Callable[[], Estimate]
Value = TypeVar("Value")


class Alternative(BaseModel):
    """This is what the verdict would be, had we assumed something else."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    assuming: str
    value: float
    outcome: Outcome


class Verdict(BaseModel):
    """This holds a claim, its outcome, and all that a reader needs to weigh that outcome."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    claim: str
    outcome: Outcome
    quantity: str = ""  # This says what the ratio is of.
    claimed: str
    claimed_on: str
    measured: Estimate | None = None
    measured_on: str
    share: bool = False  # The quantity is a share of a whole, and is shown as a percentage.
    reason: str = ""  # This says why there is no measurement.
    caveats: list[str] = []
    kernels_alone: float | None = None  # This is the kernels' own ratio, if launches weigh in it.
    bounds: dict[str, float] = {}  # The claim gave these values for about, above and below.
    reading: str = ""  # These are the claim's words, where the bounds are our reading of them.
    note: str = ""  # This is anything else that there is to know of the claim itself.
    assuming: str = ""  # We chose this where the claim left something open.
    alternatives: list[Alternative] = []
    why: str = ""  # This says why the measurement differs from the claim.

    @property
    def label(self) -> str:
        """This is the number that the claim starts with, such as "1a"."""
        return self.claim.partition(". ")[0]

    @property
    def anchor(self) -> str:
        """This is the id of the claim's row in its report."""
        return f"claim-{digests.of_text(self.claim)[:8]}"

    @property
    def number(self) -> str:
        """This is the measurement with its interval, in the claim's own units, if there is one."""
        if self.measured is None:
            return ""
        text = self.measured.percent() if self.share else str(self.measured)
        is_exact = self.measured.low == self.measured.high and not self.measured.eager
        return text.partition(" [")[0] if is_exact else text

    @property
    def band(self) -> str:
        """These values would reproduce a claim that was made with ``about``."""
        if "about" not in self.bounds:
            return ""
        about = _odds(self.bounds["about"]) if self.share else self.bounds["about"]
        ends = _EQUIVALENT if about == 1 else sorted(about**power for power in BAND)
        return "–".join(_shown(end / (1 + end) if self.share else end, self.share) for end in ends)

    @property
    def found(self) -> str:
        """This says what was measured, or why nothing was."""
        if self.kernels_alone and not self.share:
            return f"{self.number} ({self.kernels_alone:.2f}× by the kernels alone)"
        return self.number or self.reason

    @property
    def remark(self) -> str:
        """This goes beside the outcome, and says what else a reader should know of it."""
        precision = ""
        if self.outcome == "inconclusive" and self.measured and self.measured.has_interval:
            precision = "Only part of the interval bears it out."
        if self.outcome == "no difference" and self.measured:
            precision = f"No difference beyond {self.measured.reach:.1%}."
        return " ".join(filter(None, [precision, self.why, self.note]))

    @property
    def assumption(self) -> str:
        """This says what we assumed, and what the other assumptions make of the verdict."""
        if not (self.assuming and self.measured):
            return ""
        assumed = f"We assumed {self.assuming}."
        if not self.alternatives:
            return assumed
        values = [self.measured.value, *(each.value for each in self.alternatives)]
        least = _shown(min(values), self.share)
        most = _shown(max(values), self.share)
        span = f"Over the values that we tried it runs from {least} to {most}"
        changed: dict[str, list[str]] = {}
        for each in self.alternatives:
            if each.outcome != self.outcome:
                changed.setdefault(each.outcome, []).append(each.assuming)
        if not changed:
            return f"{assumed} {span}, with the same verdict."
        others = [f"“{outcome}” with {' or '.join(names)}" for outcome, names in changed.items()]
        return f"{assumed} {span}, and the verdict would be {', and '.join(others)}."

    @property
    def account(self) -> str:
        """This is the claim's row of the table as sentences, for the terminal and the comment."""
        if self.measured is None:
            return f"It cannot be judged: {self.reason.removesuffix('.')}."
        reading = f", as we read “{self.reading}”" if self.reading else ""
        place = f" on {self.claimed_on}" if self.claimed_on else ""
        numbers = (
            f"{self.quantity or 'Measured'}, on {self.measured_on}: {self.found}. "
            f"The claim{place} was {self.claimed}{reading}."
        )
        return " ".join(filter(None, [numbers, self.remark, self.assumption]))

    def __str__(self) -> str:
        return f"{self.outcome:<20}  {self.claim}" + "".join(f" ({each})" for each in self.caveats)


def _shown(value: float, share: bool) -> str:
    if share:
        return f"{100 * value:.3g}%"
    digits = 4 if abs(value - 1) < 0.01 or value >= 999 else 3
    return f"{value:.{digits}g}×"


class Target(BaseModel):
    """This is a goal that we set for our own kernel, and how near the kernel came."""

    text: str
    goal: str
    reached: str
    outcome: Literal["met", "missed", "not measured"]


def outcome_of(
    measured: Estimate, about: float | None, above: float | None, below: float | None
) -> Outcome:
    """Judge a ratio against ``about``, or else against the bounds ``above`` and ``below``."""
    if any(map(math.isnan, measured)):
        return "inconclusive"
    if about == 1:
        return _against_bounds(measured, *_EQUIVALENT)
    if about is None:
        return _against_bounds(measured, above, below)
    return _against_value(measured, about)


def _against_value(measured: Estimate, about: float) -> Outcome:
    def share_of_effect(ratio: float) -> float:
        """Map no difference to 0, and the claimed ratio to 1."""
        effect = math.log(ratio) if ratio > 0 else -math.inf
        return effect / math.log(about)

    value = share_of_effect(measured.value)
    # The ends change places if the claimed ratio is below 1.
    low, high = sorted([share_of_effect(measured.low), share_of_effect(measured.high)])
    least, most = BAND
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
    too_low = above is not None and high <= above
    too_high = below is not None and below <= low
    if too_low or too_high:
        return "contradicted"
    is_any_gain_claimed = 1 in (above, below) and low <= 1 <= high
    return "no difference" if is_any_gain_claimed and measured.reach <= NARROW else "inconclusive"


def _odds(share: float) -> float:
    return math.inf if share >= 1 else max(share, 0) / (1 - share)


def _outcome_of_share(
    measured: Estimate, about: float | None, above: float | None, below: float | None
) -> Outcome:
    """A share is judged as the ratio of the part to the rest."""
    bounds = [None if each is None else _odds(each) for each in (about, above, below)]
    outcome = outcome_of(
        Estimate(_odds(measured.value), _odds(measured.low), _odds(measured.high)), *bounds
    )
    return "inconclusive" if outcome == "no difference" else outcome


def trusted(measure: Callable[[], Value]) -> Value:
    """Return what ``measure`` gives, or raise ``NotMeasured`` if it read a time that is in doubt.

    A race refuses to give such a time, but ``race[name].time`` gives it and records that it did.
    """
    with collecting_reads() as used:
        try:
            value = measure()
        except NotMeasured:
            _refuse_times_in_doubt(used)  # The first thing to go wrong is the reason to give.
            raise
    _refuse_times_in_doubt(used)
    return value


def _refuse_times_in_doubt(used: Reads) -> None:
    for result, _ in used:
        if isinstance(result, Timing):
            raise NotMeasured(f"there is no time: the contender is {result}")


def judge(
    claim: str,
    measure: Measure,
    races: Sequence[Race] = (),
    *,
    about: float | None = None,
    above: float | None = None,
    below: float | None = None,
    share: bool = False,
    **known: Any,
) -> Verdict:
    """Call ``measure``, and judge its estimate against the claimed value or bounds.

    ``races`` are all that the claim may rest on, should ``measure`` itself read none.
    ``known`` has the other fields of the verdict that are known beforehand.
    """
    given = {"about": about, "above": above, "below": below}
    bounds = {word: value for word, value in given.items() if value is not None}
    if not bounds or (about is not None and len(bounds) > 1) or min(bounds.values()) <= 0:
        raise ValueError("a claim needs a positive ratio: either about=, or above= and/or below=")
    if share and max(bounds.values()) >= 1:
        raise ValueError("a share lies between 0 and 1: for 76%, write 0.76")

    claimed = " and ".join(f"{word} {_shown(value, share)}" for word, value in bounds.items())
    verdict = Verdict(
        claim=claim, outcome="not measured", claimed=claimed, bounds=bounds, share=share, **known
    )
    with collecting_reads() as used:
        try:
            verdict.measured = trusted(measure)
        except NotMeasured as why:
            verdict.reason = str(why)

    if not isinstance(verdict.measured, Estimate | None):
        raise TypeError(
            "a claim's measure must return a gpukit.Estimate, as speedup() does, "
            f"and not {verdict.measured!r:.40}"
        )
    gpus = {race._loaded_from or verdict.measured_on for race, _ in used if isinstance(race, Race)}
    if gpus - {verdict.measured_on}:
        verdict.measured_on = " and ".join(sorted(gpus))
        verdict.note = f"It rests on a stored run. {verdict.note}".strip()

    wrong = _first_wrong(used)
    if wrong:
        verdict.outcome = "wrong"
        verdict.measured = None
        verdict.reason = wrong
    elif verdict.measured is not None:
        rule = _outcome_of_share if share else outcome_of
        verdict.outcome = rule(verdict.measured, about, above, below)
        everything: Reads = [(race, name) for race in races for name in race.contenders]
        verdict.caveats = _caveats(used or everything)
        verdict.kernels_alone = _kernels_alone(verdict.measured, used)
    return verdict


def _first_wrong(used: Reads) -> str:
    """Say which contender that was read is wrong, unless a time in doubt was read before it."""
    for race, name in takewhile(lambda entry: isinstance(entry[0], Race), used):
        timing = race.timings.get(name)
        if timing and timing.result == "wrong":
            return f"{name} failed its check: {timing.note}"
    return ""


def _kernels_alone(measured: Estimate, used: Reads) -> float | None:
    """Return the kernels' own ratio, if the claim is one speed-up and rests on no other time."""
    times = {(id(race), name) for race, name in used if race.timed(name)}
    if isinstance(measured, Speedup) and len(times) == 2:
        return measured.kernels_alone
    return None


def _caveats(used: Reads) -> list[str]:
    found = set()
    for race, name in used:
        if race.conditions and race.conditions.other_processes:
            found.add("another process was using the GPU")
        asked = race.timings.get(name) or race.timings.get(WHOLE_CASE)
        if asked and asked.status == "skipped":
            found.add("cases that do not fit are left out")
        if name not in race.contenders:
            continue
        timing = race.timings[name]
        if timing.result == "unchecked":
            found.add(f"{name} is unchecked")
        elif timing.has_problem:
            found.add(f"cases are left out ({name}: {timing.shown_status})")
    return sorted(found | _caveats_of_pairs(used))


def _caveats_of_pairs(used: Reads) -> set[str]:
    found = set()
    for race in {id(race): race for race, _ in used}.values():
        names = {name for each, name in used if each is race and name in race.contenders}
        if race.conditions and race.conditions.sustained and names:
            found.add(SUSTAINED)
        for one, other in itertools.combinations(filter(None, names), 2):
            found.update(race.caveats(one, other))
    return found


def add_reasons(
    verdict: Verdict, why: str | Callable[[], object], otherwise: Mapping[str, Measure]
) -> None:
    """Add to a measured verdict why it differs, and what other assumptions would make of it."""
    if verdict.measured is None:
        return
    stated: dict[str, Any] = {"share": verdict.share, **verdict.bounds}
    for assuming, measure in otherwise.items():
        other = judge("", measure, claimed_on="", measured_on="", **stated)
        if other.measured:
            verdict.alternatives.append(
                Alternative(assuming=assuming, value=other.measured.value, outcome=other.outcome)
            )
    if verdict.outcome != "reproduced":
        with suppress(NotMeasured):
            verdict.why = str(trusted(why) if callable(why) else why)


def assess(
    text: str,
    measure: Callable[[], float],
    at_least: float | None,
    at_most: float | None,
    style: str,
) -> Target:
    """Say whether one of our own goals was met. ``style`` formats a value, as ``"{:.1%}"`` does."""
    bound = at_most if at_least is None else at_least
    if bound is None or (at_least is not None and at_most is not None):
        raise ValueError("a target needs either at_least= or at_most=")
    direction = "at most" if at_least is None else "at least"
    goal = f"{direction} {style.format(bound)}"
    try:
        value = trusted(measure)
    except NotMeasured as why:
        return Target(text=text, goal=goal, reached=str(why), outcome="not measured")
    met = value <= bound if at_least is None else value >= bound
    return Target(
        text=text, goal=goal, reached=style.format(value), outcome="met" if met else "missed"
    )
