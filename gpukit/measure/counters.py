"""``gpukit.counters``, and the kernels and counters of a race's contenders."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gpukit.device.interface import Work
from gpukit.errors import UnavailableError
from gpukit.measure import kernels, timer as timing
from gpukit.measure.kernels import Subject
from gpukit.measure.referee import Entry, Referee
from gpukit.measure.start import Start
from gpukit.measure.trial import Trial
from gpukit.results.timing import Race


def counters(
    fn: Work,
    *,
    inputs: Sequence[Any] = (),
    reset: Callable[[], Any] | None = None,
    cold: bool = True,
) -> Any:
    """A pandas row for each kernel that ``fn`` launches, with its hardware counters.

    ``fn`` is called many times, each from the values that its arrays hold now, and ``inputs`` end
    with those. The options are those of ``race``. Where counters cannot be read, a warning says
    why, and the rows have only the launches and their durations.
    """
    import pandas as pd

    timing.timer()
    (trial := Trial({"fn": fn}, inputs=inputs, reset=reset)).validate()
    start = Start(trial)
    subject = Subject(fn, start.restore, cold)
    with start.kept():
        subject.run()
        (found,) = kernels.trace([subject])
        try:
            kernels.count(subject, found)
        except UnavailableError as why:
            kernels.say_once("hardware counters", str(why))
        start.restore()
    return pd.DataFrame([each.row() for each in found])


def look_inside(referee: Referee, entries: Sequence[Entry], cold: bool, count: bool) -> None:
    """Gives the timings their kernels, and if asked their counters, or the reason why not."""
    subjects = [
        Subject(
            _guarded(referee, e), functools.partial(referee.prepare, e), cold, e.timing.wall_us or 0
        )
        for e in entries
    ]
    try:
        traced = kernels.trace(subjects)
    except UnavailableError as why:
        for entry in entries:
            entry.timing.uncounted = str(why)
        return kernels.say_once("each contender's kernels", str(why))
    for entry, subject, found in zip(entries, subjects, traced, strict=True):
        entry.timing.kernels = found
        try:
            if count:
                kernels.count(subject, found)
        except UnavailableError as why:
            entry.timing.uncounted = str(why)
            if found:
                kernels.say_once("hardware counters", str(why))


def _guarded(referee: Referee, entry: Entry) -> Work:
    def work() -> None:
        with referee.attempt(entry):
            entry.work()

    return work


def add_counters(race: Race, trial: Trial, names: list[str]) -> None:
    """To a race that is over, from its trial made anew, if that still launches the same kernels."""
    chosen = {name: trial.contenders[name] for name in names if name in trial.contenders}
    if not chosen:
        return
    referee = Referee(Trial(chosen, inputs=trial.inputs, reset=trial.reset))
    for entry in referee.standing:
        entry.timing.wall_us = race[entry.name].wall_us
    with referee.kept():
        look_inside(referee, referee.standing, race.cold, count=True)
    referee.finish(referee.standing)
    for entry in referee.entries:
        then, now = race[entry.name], entry.timing
        old, new = ({each.key: each for each in t.kernels or ()} for t in (then, now))
        if now.uncounted or old.keys() != new.keys():
            then.uncounted = now.uncounted or "it no longer launches the kernels that were timed"
            continue
        for key, kernel in old.items():
            kernel.counters = new[key].counters
