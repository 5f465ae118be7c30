"""Choosing a kernel's parameters by timing them, without mistaking luck for gain."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from gpukit.errors import CompileError, DeviceError, UnavailableError
from gpukit.identity import contents, made
from gpukit.measure import timer as timing, tuning_cache
from gpukit.measure.matching import Check
from gpukit.measure.referee import Entry, Referee
from gpukit.measure.sampling import Runner, sample_rounds
from gpukit.measure.trial import Trial
from gpukit.results.statistics import Estimate, paired_ratio
from gpukit.results.sweep import plain

MOST_CANDIDATES = 10_000
FIRST_LOOK = 3  # samples of each candidate before any is dropped
CLEAR_LOSS = 1.1  # a candidate is dropped if its best sample is this far above another's worst


class Candidate(BaseModel):
    config: dict[str, Any]
    outcome: str  # winner, finalist, dropped, wrong, failed or skipped
    us: float | None = None
    note: str = ""


class Tuning(BaseModel):
    """The winner. Its time and gain come from samples that played no part in choosing it."""

    best: dict[str, Any]
    time: Estimate  # in microseconds
    baseline: dict[str, Any]  # the first candidate that worked
    speedup: Estimate  # of the winner over the baseline
    candidates: list[Candidate]
    cached: bool = False
    checked: bool = Field(default=False, exclude=True)  # by a check that can fail, in this call
    doubt: str = Field(default="", exclude=True)  # why the time cannot be trusted

    def table(self) -> Any:
        return pd.DataFrame(c.config | c.model_dump(exclude={"config"}) for c in self.candidates)

    def __str__(self) -> str:
        sentences = []
        if not self.checked:
            sentences.append("Unchecked.")
        if self.doubt:
            sentences.append(f"In doubt: {self.doubt}.")
        if self.cached:
            sentences.append("Remembered from an earlier tuning, and not timed again.")
        gain = f"{self.speedup} over {self.baseline}"
        return " ".join([*sentences, f"{self.best}: {self.time.value:.2f} µs, {gain}"])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<p>{escape(str(self))}</p>{self.table().to_html(index=False, na_rep='')}"


def tune(
    run: Callable[..., Any],
    space: Mapping[str, Iterable[Any]],
    *,
    args: Sequence[Any] = (),
    check: Check | None,
    inputs: Sequence[Any] = (),
    reset: Callable[[], Any] | None = None,
    constraints: Iterable[Callable[..., bool]] = (),
    cold: bool = True,
    budget: float = 1.0,
    cache: bool = True,
) -> Tuning:
    """Find the fastest right ``run(*args, **config)`` among the combinations of ``space``.

    run: launches the kernel and returns its output. The winner is remembered by the GPU, the
        layout of the arrays, and all the code and values that ``run`` and ``args`` can reach.
    check, inputs, reset: as in ``race``. Pass None to tune without looking at the results.
    constraints: functions of some of the parameters, by name, that a combination must satisfy.
    """
    timing.timer()
    configs = _combinations(space, list(constraints))

    def examine(chosen: list[dict[str, Any]]) -> Referee:
        works = {
            f"candidate {n + 1}": functools.partial(run, *args, **config)
            for n, config in enumerate(chosen)
        }
        return Referee(Trial(works, check, inputs=inputs, reset=reset))

    entry = tuning_cache.Entry(run, args, configs, cold)
    if cache and (stored := entry.read(Tuning)) and stored.best in map(plain, configs):
        best = configs[[plain(config) for config in configs].index(stored.best)]
        referee = examine([best])
        referee.finish(referee.standing)
        if referee.standing and entry.still_holds((found := referee.standing[0]).watch):
            fresh = {"best": best, "cached": True, "checked": found.timing.checked}
            return stored.model_copy(update=fresh)

    with made.noting() as work:
        referee = examine(configs)
    config_of = dict(zip(referee.entries, configs, strict=True))
    candidates = {e: Candidate(config=plain(c), outcome="dropped") for e, c in config_of.items()}
    with referee.kept(), contents.settled():
        chosen = _choose(referee, candidates, cold, budget)
    referee.finish(chosen[:1])
    for each, candidate in candidates.items():
        candidate.note = each.timing.note
        if not each.standing:
            candidate.outcome, candidate.us = _outcome(each), None
    if not chosen:
        reasons = "\n".join(f"  {c.config}: {c.note}" for c in list(candidates.values())[:10])
        raise UnavailableError(f"none of the {len(configs)} candidates works:\n{reasons}")
    winner, baseline = chosen
    candidates[winner].outcome = "winner"
    result = Tuning(
        best=plain(config_of[winner]),
        time=winner.timing.time,
        baseline=plain(config_of[baseline]),
        speedup=paired_ratio(baseline.timing.samples, winner.timing.samples, winner.timing.tick),
        candidates=list(candidates.values()),
        checked=winner.timing.checked,
        doubt=winner.timing.doubt,
    )
    if cache and not result.doubt:
        entry.write(result, winner.watch, work)
    return result.model_copy(update={"best": config_of[winner]})


def _outcome(entry: Entry) -> str:
    """A launch that gpukit itself refuses is an expected part of a space, and only skipped."""
    refused = issubclass(entry.raised or Exception, CompileError | DeviceError | ValueError)
    return "skipped" if refused else entry.timing.result or "skipped"


def _combinations(
    space: Mapping[str, Iterable[Any]], constraints: list[Callable[..., bool]]
) -> list[dict[str, Any]]:
    for name, values in space.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"space[{name!r}] must be a list of values, not {values!r}")
    axes = {
        name: list(itertools.islice(values, MOST_CANDIDATES + 1)) for name, values in space.items()
    }
    if math.prod(map(len, axes.values())) > MOST_CANDIDATES:
        raise ValueError(
            f"space has more than {MOST_CANDIDATES:,} combinations, too many to try one by one: "
            "Kernel Tuner (github.com/KernelTuner/kernel_tuner) searches such spaces"
        )
    configs = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    for constraint in constraints:
        wanted = inspect.signature(constraint).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        names = list(axes if takes_all else wanted)
        if strangers := set(names) - set(axes):
            raise ValueError(f"a constraint names {sorted(strangers)}, which space does not have")
        configs = [c for c in configs if constraint(**{name: c[name] for name in names})]
    if not configs:
        raise ValueError("space has no combination that satisfies the constraints")
    return configs


def _choose(
    referee: Referee, candidates: dict[Entry, Candidate], cold: bool, budget: float
) -> list[Entry]:
    """The winner and the baseline, timed afresh and checked again. Nothing if all drop out."""
    runners = {entry: Runner(referee, entry) for entry in referee.standing}
    while referee.standing:
        winner = _contest([runners[e] for e in referee.standing], candidates, cold, budget)
        pair = [winner, referee.standing[0]] if winner else []
        if pair:
            sample_rounds([runners[entry] for entry in dict.fromkeys(pair)], cold, budget, None)
            undisturbed = referee.recheck({entry: entry.work for entry in pair})
            if undisturbed and all(entry.standing for entry in pair):
                return pair
    return []


def _contest(
    runners: list[Runner], candidates: dict[Entry, Candidate], cold: bool, budget: float
) -> Entry | None:
    looks = np.array([[runner.sample(cold) for runner in runners] for _ in range(FIRST_LOOK)])
    samples = {r: taken for r, taken in zip(runners, looks.T, strict=True) if r.entry.standing}
    bar = CLEAR_LOSS * min(map(max, samples.values()), default=0)
    finalists = [runner for runner, taken in samples.items() if min(taken) <= bar]
    for runner, taken in samples.items():
        candidates[runner.entry].us = float(min(taken))
    if finalists:
        sample_rounds(finalists, cold, budget, None)
    timed = [runner.entry for runner in finalists if runner.entry.standing]
    for entry in timed:
        candidates[entry].outcome, candidates[entry].us = "finalist", entry.timing.time.value
    return min(timed, key=lambda entry: entry.timing.time.value, default=None)
