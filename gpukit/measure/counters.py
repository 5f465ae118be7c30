"""Hardware counters are read for one function, or for each contender of a race."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from gpukit.errors import UnavailableError
from gpukit.measure import kernels, other_processes, timer as timing
from gpukit.measure.check.referee import checked
from gpukit.measure.harness.contender import Contender
from gpukit.measure.kernels import Subject
from gpukit.measure.trial import Trial
from gpukit.results.kernels import KernelRun
from gpukit.results.timing import Race, Timing

# Unlike the other reasons for which counters are refused, this one may soon pass.
NOT_ALONE = (
    "another process is using the GPU, and even a little of its work would change the counts. "
    "End it, or shut down the other notebook's kernel, and try again"
)


def counters(
    fn: Callable[..., Any],
    *,
    args: Sequence[Any] = (),
    inputs: Sequence[Any] = (),
    reset: Callable[[], Any] | None = None,
    cold: bool = True,
) -> Any:
    """Return a pandas row for each kernel that ``fn`` launches, with its hardware counters.

    ``fn`` is called many times, each from the values that its arrays hold now. The options are
    those of ``race``. Where counters cannot be read, a warning says why,
    and the rows have only the launches and their durations.
    """
    import pandas as pd

    timing.timer()  # This refuses the emulator before any work is done.
    trial = Trial({"fn": fn}, inputs=inputs, reset=reset, args=args)
    trial.validate()
    if trial.remote:
        raise ValueError("an isolated function's counters are read in a race: give it to race")
    with checked(trial) as referee:
        (contender,) = referee.local
        if error := contender.entry.raised:
            raise error
        subject = Subject(contender.plain_work, contender.prepare, cold)
        (found,) = kernels.trace([subject])
        try:
            _count_alone(subject, found, len(other_processes.workers))
        except UnavailableError as why:
            _warn_once("hardware counters", str(why))
        contender.leave_results()
    return pd.DataFrame([kernel.row() for kernel in found])


def record_kernels(
    contenders: Sequence[Contender], cold: bool, with_counters: bool, allies: int
) -> None:
    """Give each contender its kernels and their counters, or the reason why not.

    ``allies`` is the number of gpukit's own other processes, which wait for their turn meanwhile.
    """
    if not (entries := [each.entry for each in contenders]):
        return
    subjects = [_subject_of(each, cold) for each in contenders]
    try:
        traced = kernels.trace(subjects)
    except UnavailableError as why:
        for entry in entries:
            entry.measured.uncounted = str(why)
        _warn_once("each contender's kernels", str(why))
        return
    for entry, subject, found in zip(entries, subjects, traced, strict=True):
        entry.measured.kernels = found
        if not with_counters:
            continue
        try:
            _count_alone(subject, found, allies)
        except UnavailableError as why:
            entry.measured.uncounted = str(why)
            if found:
                _warn_once("hardware counters", str(why))


def add_counters(race: Race, trial: Trial, names: list[str]) -> None:
    """Add counters to a race that is over. ``trial`` is the race's trial, made anew."""
    chosen = {name: trial.contenders[name] for name in names if name in trial.contenders}
    if not chosen:
        return
    with checked(Trial(chosen, inputs=trial.inputs, reset=trial.reset, args=trial.args)) as referee:
        for each in referee.remaining:
            each.entry.measured.wall_us = race[each.entry.name].wall_us
        record_kernels(
            referee.remaining, race.cold, with_counters=True, allies=len(other_processes.workers)
        )
    for each in referee.local:
        _copy_counters(each.entry.to_timing(), race[each.entry.name])


def _count_alone(subject: Subject, found: list[KernelRun], allies: int) -> None:
    """Count only if no stranger holds the GPU. NVML cannot tell light work from none."""
    if other_processes.listed() > allies:
        raise UnavailableError(NOT_ALONE)
    kernels.count(subject, found)
    if other_processes.listed() > allies:
        for kernel in found:
            kernel.counters = None
        raise UnavailableError(NOT_ALONE)


def _copy_counters(counted: Timing, timed: Timing) -> None:
    """Copy counters only between the same kernels, or they would explain some other time."""
    counted_kernels = {kernel.key: kernel for kernel in counted.kernels or ()}
    timed_kernels = {kernel.key: kernel for kernel in timed.kernels or ()}
    if counted.uncounted:
        timed.uncounted = counted.uncounted
    elif counted_kernels.keys() != timed_kernels.keys():
        timed.uncounted = "it no longer launches the kernels that were timed"
    else:
        timed.uncounted = None
        for key, kernel in timed_kernels.items():
            kernel.counters = counted_kernels[key].counters


def _subject_of(contender: Contender, cold: bool) -> Subject:
    def work() -> None:
        with contender.entry.dropping_out_on_error():
            contender.work()

    return Subject(work, contender.prepare, cold, contender.entry.measured.wall_us or 0)


@functools.cache
def _warn_once(missing: str, reason: str) -> None:
    warnings.warn(f"gpukit goes on without {missing}: {reason}", RuntimeWarning, stacklevel=2)
