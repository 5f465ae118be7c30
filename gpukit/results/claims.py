"""From a measured ratio and what was claimed of it, to a verdict."""

import math
from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, ConfigDict

from gpukit.results.statistics import Estimate
from gpukit.results.timing import NotMeasured

Outcome = Literal["reproduced", "same direction", "contradicted", "inconclusive", "not measured"]

SIZE_TOLERANCE = 0.25  # how far the logarithm of an effect may be from that of the claimed one
LEVEL = 0.02  # a ratio within this of 1 bears out a claim of no difference


class Verdict(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="strings")

    claim: str
    outcome: Outcome
    quantity: str = ""  # what the ratio is of
    claimed: str
    claimed_on: str
    measured: Estimate | None = None
    measured_on: str
    reason: str = ""  # why it was not measured


class Target(BaseModel):
    text: str
    goal: str
    reached: str
    outcome: Literal["met", "missed", "not measured"]


def outcome_of(
    measured: Estimate, about: float | None, above: float | None, below: float | None
) -> Outcome:
    _, low, high = measured
    if about is None or about == 1:
        if about == 1:
            above, below = 1 / (1 + LEVEL), 1 + LEVEL
        floor, ceiling = -math.inf if above is None else above, math.inf if below is None else below
        if floor < low and (high < ceiling or below is None):
            return "reproduced"
        return "contradicted" if high < floor or ceiling < low else "inconclusive"
    if low <= 1 <= high:
        return "inconclusive"
    if (low > 1) != (about > 1):
        return "contradicted"
    least, most = sorted(about ** (1 + side * SIZE_TOLERANCE) for side in (-1, 1))
    return "reproduced" if low <= most and least <= high else "same direction"


def judge(
    claim: str,
    measure: Callable[[], Estimate],
    *,
    quantity: str = "",
    about: float | None = None,
    above: float | None = None,
    below: float | None = None,
    claimed_on: str,
    measured_on: str,
) -> Verdict:
    given = {"about": about, "above": above, "below": below}
    bounds = {word: value for word, value in given.items() if value is not None}
    if not bounds or (about is not None and len(bounds) > 1) or min(bounds.values()) <= 0:
        raise ValueError("a claim needs a positive ratio: either about=, or above= and/or below=")
    claimed = " and ".join(
        f"{word} {value:.{4 if abs(value - 1) < 0.01 else 3}g}×" for word, value in bounds.items()
    )
    verdict = Verdict(
        claim=claim,
        outcome="not measured",
        quantity=quantity,
        claimed=claimed,
        claimed_on=claimed_on,
        measured_on=measured_on,
    )
    try:
        verdict.measured = measure()
    except NotMeasured as why:
        verdict.reason = str(why)
    else:
        verdict.outcome = outcome_of(verdict.measured, about, above, below)
    return verdict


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
