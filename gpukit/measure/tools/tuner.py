"""The tuner chooses a kernel's parameters by timing them, without mistaking luck for gain.

Each winner is a JSON file of its own, in the cache's ``tuning`` folder. Writers therefore need no
lock, and a file that cannot be read only costs tuning again.
"""

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from pydantic import BaseModel, Field

from gpukit import code_digest, digests, files, fingerprint
from gpukit.check.entry import Entry
from gpukit.check.matching import Check
from gpukit.check.referee import Referee, run_checks
from gpukit.check.trial import Trial
from gpukit.device import timer
from gpukit.device.current import current
from gpukit.device.watch import Watch
from gpukit.errors import CompileError, DeviceError, OutOfMemoryError, UnavailableError
from gpukit.fingerprint import Fingerprint
from gpukit.measure.rounds import sample_rounds
from gpukit.measure.sampling import Runner
from gpukit.results.race import Race
from gpukit.results.statistics import Estimate, paired_ratio
from gpukit.results.sweep import plain

Model = TypeVar("Model", bound=BaseModel)

MAX_CANDIDATES = 10_000
FIRST_LOOK = 3  # Each candidate gets this many samples before any is dropped.
CLEAR_LOSS = 1.1  # A candidate is dropped if its best sample is this far above another's worst.


class _Stored(BaseModel):
    result: dict[str, Any]
    winner: list[str]  # These are digests of the kernels that the winner launched.
    fingerprint: Fingerprint


class Slot:
    """A slot is the place in the cache for one tuning problem. It may be empty."""

    def __init__(
        self,
        run: Callable[..., Any],
        args: Sequence[Any],
        configs: list[dict[str, Any]],
        cold: bool,
    ) -> None:
        device = current()
        self._reached = code_digest.of((run, tuple(args)))
        key = digests.of_text(
            device.name, device.limits, self._reached.digest, plain(configs), cold
        )
        self._path = files.cache_folder("tuning") / f"{key[:32]}.json"
        self._start = fingerprint.of_software() + fingerprint.of_project([Path.cwd().resolve()])
        self._winner: list[str] = []

    def read(self, model: type[Model]) -> Model | None:
        with suppress(OSError, ValueError):
            stored = _Stored.model_validate_json(self._path.read_bytes())
            if self._reached.is_complete and stored.fingerprint.holds(self._start):
                self._winner = stored.winner
                return model.model_validate(stored.result)
        return None

    def still_holds(self, winner: Watch) -> bool:
        """Return whether the winner still launches the same source, from a file or a string."""
        return winner.machine_code == self._winner

    def write(self, result: BaseModel, winner: Watch, work: digests.FilesRead) -> None:
        if self._reached.is_complete:
            mark = Fingerprint(start=self._start, files=digests.users_modules() | work.files)
            stored = _Stored(
                result=result.model_dump(mode="json"), winner=winner.machine_code, fingerprint=mark
            )
            files.write_to_cache(self._path, stored.model_dump_json())


class Candidate(BaseModel):
    config: dict[str, Any]
    outcome: str  # This is winner, finalist, dropped, wrong, failed or skipped.
    us: float | None = None
    note: str = ""


class Tuning(BaseModel):
    """A tuning names the winner. Its time and gain come from samples that did not choose it."""

    best: dict[str, Any]
    time: Estimate  # The winner takes this many microseconds.
    baseline: dict[str, Any]  # This is the first candidate that worked.
    speedup: Estimate  # The winner is this much faster than the baseline.
    candidates: list[Candidate]
    cached: bool = False
    checked: bool = Field(default=False, exclude=True)  # It passed a real check in this call.
    doubt: str = Field(default="", exclude=True)  # This says why the time cannot be trusted.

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
    outputs: Sequence[Any] | None = None,
    reset: Callable[[], Any] | None = None,
    constraints: Iterable[Callable[..., bool]] = (),
    cold: bool = True,
    budget: float = 1.0,
    cache: bool = True,
) -> Tuning:
    """Find the fastest right ``run(*args, **config)`` among the combinations of ``space``.

    run: launches the kernel and returns its output. The winner is remembered for this GPU, this
        function and these layouts, until a file of the project or the software changes.
    args, check, inputs, outputs, reset: as in ``race``. A check of None looks at no result.
    constraints: functions of some of the parameters, by name, that a combination must satisfy.
    """
    timer.timer()  # This refuses the emulator before any work is done.
    configs = _combinations(space, list(constraints))

    def trial_of(chosen: list[dict[str, Any]]) -> Trial:
        works = {
            f"candidate {number}": functools.partial(run, **config)
            for number, config in enumerate(chosen, start=1)
        }
        trial = Trial(works, check, inputs=inputs, reset=reset, outputs=outputs, args=tuple(args))
        trial.validate()
        return trial

    slot = Slot(run, args, configs, cold) if cache else None
    if slot and (remembered := _remembered(slot, configs, trial_of)):
        return remembered

    with (
        digests.track_reads() as made_from,
        run_checks(trial_of(configs)) as referee,
        digests.ignore_edits(),
    ):
        config_of = {
            each.entry: config for each, config in zip(referee.local, configs, strict=True)
        }
        candidates = {
            entry: Candidate(config=plain(config), outcome="dropped")
            for entry, config in config_of.items()
        }
        chosen = _choose(referee, candidates, cold, budget)
        for each in referee.local:
            if each.entry in chosen[:1]:
                each.leave_results()
    _note_outcomes(candidates)
    if all(entry.dropout == "skipped" for entry in candidates):
        raise OutOfMemoryError(referee.local[0].entry.note)
    if not chosen:
        reasons = "\n".join(f"  {c.config}: {c.note}" for c in list(candidates.values())[:10])
        raise UnavailableError(f"none of the {len(configs)} candidates works:\n{reasons}")

    winner, baseline = chosen
    result = _tuning_of(winner, baseline, candidates)
    if slot and not result.doubt:
        slot.write(result, winner.watch, made_from)
    return result.model_copy(update={"best": config_of[winner]})


def _remembered(
    slot: Slot,
    configs: list[dict[str, Any]],
    trial_of: Callable[[list[dict[str, Any]]], Trial],
) -> Tuning | None:
    """Return the stored tuning, if its winner is still right and still launches the same code."""
    stored = slot.read(Tuning)
    if stored is None:
        return None
    best = next((config for config in configs if plain(config) == stored.best), None)
    if best is None:
        return None
    with run_checks(trial_of([best])) as referee:
        referee.local[0].leave_results()
    winner = referee.local[0].entry
    if not (winner.in_race and slot.still_holds(winner.watch)):
        return None
    return stored.model_copy(update={"best": best, "cached": True, "checked": winner.checked})


def _note_outcomes(candidates: dict[Entry, Candidate]) -> None:
    for entry, candidate in candidates.items():
        candidate.note = entry.note
        if not entry.in_race:
            candidate.outcome = _outcome_of_dropout(entry)
            candidate.us = None


def _outcome_of_dropout(entry: Entry) -> str:
    # A launch that gpukit itself refuses is an expected part of a space, and is only skipped.
    if isinstance(entry.raised, CompileError | DeviceError | ValueError):
        return "skipped"
    return entry.dropout if entry.dropout in ("wrong", "failed") else "skipped"


def _tuning_of(winner: Entry, baseline: Entry, candidates: dict[Entry, Candidate]) -> Tuning:
    candidates[winner].outcome = "winner"
    race = Race(timings={"winner": winner.to_timing(), "baseline": baseline.to_timing()})
    fastest, first = race.alike("winner", "baseline").values()
    return Tuning(
        best=candidates[winner].config,
        time=fastest.time,
        baseline=candidates[baseline].config,
        speedup=paired_ratio(first.samples, fastest.samples, fastest.tick),
        candidates=list(candidates.values()),
        checked=fastest.checked,
        doubt=fastest.doubt,
    )


def _combinations(
    space: Mapping[str, Iterable[Any]], constraints: list[Callable[..., bool]]
) -> list[dict[str, Any]]:
    for name, values in space.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"space[{name!r}] must be a list of values, not {values!r}")
    axes = {
        name: list(itertools.islice(values, MAX_CANDIDATES + 1)) for name, values in space.items()
    }
    if math.prod(map(len, axes.values())) > MAX_CANDIDATES:
        raise ValueError(
            f"space has more than {MAX_CANDIDATES:,} combinations, too many to try one by one: "
            "Kernel Tuner (github.com/KernelTuner/kernel_tuner) searches such spaces"
        )
    configs = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    for constraint in constraints:
        wanted = inspect.signature(constraint).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        names = list(axes if takes_all else wanted)
        if unknown := set(names) - set(axes):
            raise ValueError(f"a constraint names {sorted(unknown)}, which space does not have")
        configs = [c for c in configs if constraint(**{name: c[name] for name in names})]
    if not configs:
        raise ValueError("space has no combination that satisfies the constraints")
    return configs


def _choose(
    referee: Referee, candidates: dict[Entry, Candidate], cold: bool, budget: float
) -> list[Entry]:
    """Return the winner and the baseline, timed afresh and checked again, unless all drop out."""
    runners = {each.entry: Runner(each) for each in referee.remaining}
    while remaining := [entry for entry in runners if entry.in_race]:
        finalists = _finalists([runners[entry] for entry in remaining], candidates, cold)
        winner = _fastest(finalists, candidates, cold, budget)
        if winner is None:
            continue
        pair = [winner, referee.remaining[0].entry]
        sample_rounds([runners[entry] for entry in dict.fromkeys(pair)], cold, budget, None)
        undisturbed = referee.check_again({runners[entry].contender: None for entry in pair})
        if undisturbed and all(entry.in_race for entry in pair):
            return pair
    return []


def _finalists(
    runners: list[Runner], candidates: dict[Entry, Candidate], cold: bool
) -> list[Runner]:
    """Take a few samples of each candidate, and drop those that clearly lose."""
    rounds = np.array([[runner.sample(cold) for runner in runners] for _ in range(FIRST_LOOK)])
    if any(runner.entry.measured.method == "ungated" for runner in runners):
        rounds = np.array([[each.sample_with_host(cold) for each in runners] for _ in rounds])
    samples_of = {
        runner: samples
        for runner, samples in zip(runners, rounds.T, strict=True)
        if runner.entry.in_race
    }
    for runner, samples in samples_of.items():
        candidates[runner.entry].us = float(min(samples))
    cutoff = CLEAR_LOSS * min(map(max, samples_of.values()), default=0)
    return [runner for runner, samples in samples_of.items() if min(samples) <= cutoff]


def _fastest(
    finalists: list[Runner], candidates: dict[Entry, Candidate], cold: bool, budget: float
) -> Entry | None:
    if finalists:
        sample_rounds(finalists, cold, budget, None)
    entries = [runner.entry for runner in finalists if runner.entry.in_race]
    alike = Race(timings={entry.name: entry.to_timing() for entry in entries}).alike()
    times = {entry: alike[entry.name].time.value for entry in entries}
    for entry, us in times.items():
        candidates[entry].outcome = "finalist"
        candidates[entry].us = us
    return min(times, key=times.__getitem__, default=None)
