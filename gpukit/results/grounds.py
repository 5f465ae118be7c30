"""Choosing the times that are shown beside a verdict."""

import itertools
import math

from pydantic import BaseModel, ConfigDict

from gpukit.results.evidence import Used
from gpukit.results.record import Case
from gpukit.results.statistics import Estimate
from gpukit.results.timing import NotMeasured, Race

MOST_CASES = 4


class Ground(BaseModel):
    """This is one of the times that a verdict rests on."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    case: str
    contender: str
    us: Estimate


def behind(measured: Estimate, used: Used) -> tuple[list[Ground], int]:
    """Return the times to show, and the number of cases that the measure read.

    Of many cases, the one that decided is shown. A mean has none, and so shows no times.
    """
    names: dict[str, dict[str, None]] = {}
    cases: dict[str, Case] = {}
    for case, name in used:
        if isinstance(case, Case) and name and case.timed(name):
            cases[case.key] = case
            names.setdefault(case.key, {})[name] = None
    shown = {key: list(each) for key, each in names.items()}
    if len(cases) > MOST_CASES:
        deciding = ((key, pair_with(measured, cases[key], each)) for key, each in shown.items())
        shown = dict(itertools.islice(((key, pair) for key, pair in deciding if pair), 1))
    grounds = [
        Ground(case=cases[key].label, contender=name, us=Estimate(*timing.time))
        for key, each in shown.items()
        for name, timing in cases[key].alike(*each).items()
    ]
    return grounds, len(cases)


def pair_with(measured: Estimate, case: Race, names: list[str]) -> list[str]:
    """Return the two contenders whose speed-up in this case is the measured value, if any."""
    for pair in itertools.permutations(names, 2):
        try:
            if math.isclose(case.speedup(*pair).value, measured.value):
                return list(pair)
        except NotMeasured:
            continue
    return []
