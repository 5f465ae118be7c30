"""Choosing a kernel's parameters by timing them, without mistaking luck for gain."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from gpukit.device.choice import current
from gpukit.device.seam import Watch
from gpukit.errors import CompileError, DeviceError, UnavailableError
from gpukit.measure import timer as timing
from gpukit.measure import tuning_cache
from gpukit.measure.check import Check, examine
from gpukit.measure.race import Runner, sample_rounds
from gpukit.results.statistics import Estimate, paired_ratio
from gpukit.results.sweep import plain
from gpukit.results.timing import Timing

MOST_CANDIDATES = 10_000
FIRST_LOOK = 3  # samples of each candidate before any is dropped
CLEAR_LOSS = 1.1  # a candidate is dropped if its best sample is this far above another's worst


class Candidate(BaseModel):
    config: dict[str, Any]
    outcome: str  # winner, finalist, dropped, wrong, or skipped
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

    def table(self) -> Any:
        import pandas as pd

        return pd.DataFrame(c.config | c.model_dump(exclude={"config"}) for c in self.candidates)

    def __str__(self) -> str:
        return f"{self.best}: {self.time.value:.2f} µs, {self.speedup} over {self.baseline}"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        from html import escape

        return f"<p>{escape(str(self))}</p>{self.table().to_html(index=False, na_rep='')}"


def tune(
    run: Callable[..., Any],
    space: Mapping[str, Iterable[Any]],
    *,
    args: Sequence[Any] = (),
    check: Check | None,
    constraints: Iterable[Callable[..., bool]] = (),
    cold: bool = True,
    budget: float = 1.0,
    cache: bool = True,
) -> Tuning:
    """Find the fastest right ``run(*args, **config)`` among the combinations of ``space``.

    run: launches the kernel and returns its output. Pass arrays through ``args``: their shapes
        and dtypes, with the GPU and the source, are what the winner is remembered by.
    check: as in ``race``. Pass None to tune without looking at the results.
    constraints: functions of some of the parameters, by name, that a combination must satisfy.
    """
    timing.timer()
    configs = _combinations(space, list(constraints))
    works = [functools.partial(run, *args, **config) for config in configs]
    entry = tuning_cache.Entry(run, args, configs, cold)
    if cache and (stored := entry.read(Tuning)) and stored.best in map(plain, configs):
        index = [plain(config) for config in configs].index(stored.best)
        found, watch = _try(works[index], check)
        if found.status == "checked" and entry.still_holds(watch):
            return stored.model_copy(update={"best": configs[index], "cached": True})

    examined = [_try(work, check) for work in works]
    candidates = [
        Candidate(
            config=plain(config), outcome=_OUTCOMES.get(found.status, "skipped"), note=found.note
        )
        for config, (found, _) in zip(configs, examined, strict=True)
    ]
    runners = {
        n: Runner.ready(works[n], found)
        for n, (found, _) in enumerate(examined)
        if found.status == "checked"
    }
    if not runners:
        reasons = "\n".join(f"  {each.config}: {each.note}" for each in candidates[:10])
        raise UnavailableError(f"none of the {len(configs)} candidates works:\n{reasons}")
    winner, baseline = _contest(runners, candidates, cold, budget), min(runners)

    sample_rounds([runners[n] for n in {winner, baseline}], cold, budget, None)
    fresh, before = runners[winner].timing, runners[baseline].timing
    candidates[winner].outcome = "winner"
    result = Tuning(
        best=plain(configs[winner]),
        time=fresh.time,
        baseline=plain(configs[baseline]),
        speedup=paired_ratio(before.samples, fresh.samples),
        candidates=candidates,
    )
    if cache:
        entry.write(result, examined[winner][1], [watch for _, watch in examined])
    return result.model_copy(update={"best": configs[winner]})


_OUTCOMES = {"checked": "dropped", "wrong": "wrong"}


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


def _try(work: timing.Work, check: Check | None) -> tuple[Timing, Watch]:
    try:
        return examine(work, check)
    except (CompileError, DeviceError, ValueError) as error:
        current().synchronize()  # after a fault no candidate can run: let it surface
        return Timing(status="skipped", note=" ".join(str(error).split())[:300]), Watch()


def _contest(
    runners: dict[int, Runner], candidates: list[Candidate], cold: bool, budget: float
) -> int:
    looks = [{n: runner.sample(cold) for n, runner in runners.items()} for _ in range(FIRST_LOOK)]
    samples = {n: [look[n] for look in looks] for n in runners}
    bar = CLEAR_LOSS * min(map(max, samples.values()))
    finalists = [n for n in runners if min(samples[n]) <= bar]
    for n in runners:
        candidates[n].us = min(samples[n])
    sample_rounds([runners[n] for n in finalists], cold, budget, None)
    for n in finalists:
        candidates[n].outcome, candidates[n].us = "finalist", runners[n].timing.time.value
    return min(finalists, key=lambda n: runners[n].timing.time.value)
