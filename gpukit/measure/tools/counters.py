"""Hardware counters are read for one function, or for each contender of a race."""

import functools
import gc
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gpukit import digests, files
from gpukit.check.entry import Entry
from gpukit.check.harness.contender import Contender
from gpukit.check.referee import Referee, run_checks
from gpukit.check.trial import Trial
from gpukit.device import timer
from gpukit.device.current import current
from gpukit.errors import UnavailableError
from gpukit.measure.tools import profiler
from gpukit.measure.tools.profiler import Subject
from gpukit.results.kernels import KernelRun, function_of, without_shared_units
from gpukit.results.race import Race
from gpukit.results.timing import Timing

# A race holds on to its contenders, so that it can count them when asked. When another race begins,
# the oldest let go until all that they hold is within this share of the GPU's memory.
HELD_SHARE = 1 / 16
_holding: list[tuple[weakref.ref[Race], int]] = []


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

    timer.timer()  # This refuses the emulator before any work is done.
    trial = Trial({"fn": fn}, inputs=inputs, reset=reset, args=args)
    trial.validate()
    if trial.remote:
        raise ValueError("an isolated function's counters are read in a race: give it to race")
    with run_checks(trial) as referee:
        (contender,) = referee.local
        if error := contender.entry.raised:
            raise error
        subject = Subject(contender.plain_work, contender.prepare, cold)
        (found,) = profiler.kernels_of([subject])
        try:
            if _count(subject, found, len(timer.workers)):
                _warn_once("the counters of L2 and DRAM", "another process holds the GPU")
        except UnavailableError as why:
            _warn_once("hardware counters", str(why))
        contender.leave_results()
    return pd.DataFrame([kernel.row() for kernel in found])


def record_all_kernels(referee: Referee, cold: bool, with_counters: bool) -> None:
    """Each process traces its own contenders, all at once."""
    if timer.can_time() and not timer.timer().can_trace:
        return
    workers = len(timer.workers)  # A worker has as many: ourselves, and the others.
    record_kernels(referee.remaining, cold, with_counters, workers)
    for remote in referee.remote:
        remote.record_kernels(cold, with_counters, workers)


def record_kernels(
    contenders: Sequence[Contender], cold: bool, with_counters: bool, workers: int
) -> None:
    """Give each contender its kernels and their counters, or the reason why not.

    ``workers`` is the number of gpukit's own other processes, which wait for their turn meanwhile.
    """
    if not (entries := [each.entry for each in contenders]):
        return
    subjects = [_subject_of(each, cold) for each in contenders]
    try:
        traced = profiler.kernels_of(subjects)
    except UnavailableError as why:
        for entry in entries:
            entry.measured.uncounted = str(why)
        _warn_once("each contender's kernels", str(why))
        return
    for entry, subject, found in zip(entries, subjects, traced, strict=True):
        entry.measured.kernels, entry.measured.copies = found, subject.copies or None
        if not with_counters:
            continue
        try:
            with digests.track_reads() as read:
                entry.measured.counted_beside_others = _count(subject, found, workers)
            _mark_the_users(found, entry, read)
        except UnavailableError as why:
            entry.measured.uncounted = str(why)
            if found:
                _warn_once("hardware counters", str(why))


def count_when_asked(race: Race, trial: Trial, held_bytes: int) -> None:
    race._count = functools.partial(add_counters, trial)
    _holding.append((weakref.ref(race), held_bytes))


def let_go_of_earlier_races() -> None:
    _holding[:] = [(race, nbytes) for race, nbytes in _holding if race()]
    while sum(nbytes for _, nbytes in _holding) > HELD_SHARE * current().memory_bytes:
        if race := _holding.pop(0)[0]():
            race._count = None
            for each in (race[name] for name in race.contenders):
                if not (each.counted or each.uncounted):
                    each.uncounted = "later races needed its memory, so race it with counters=True"


def add_counters(trial: Trial, race: Race, names: list[str]) -> None:
    """Add counters to a race that is over, by calling the contenders of its ``trial`` again."""
    if timer.conditions_if_shared():  # Another try would give no more.
        names = [name for name in names if not race[name].counted]
    chosen = {name: trial.contenders[name] for name in names if name in trial.contenders}
    trials = [Trial({name: chosen.pop(name)}) for name in list(chosen) if name in trial.remote]
    if chosen:
        trials.append(Trial(chosen, inputs=trial.inputs, reset=trial.reset, args=trial.args))
    for again in trials:
        with run_checks(again) as referee:
            for each in referee.remaining:
                each.entry.measured.wall_us = race[each.entry.name].wall_us
            record_all_kernels(referee, race.cold, with_counters=True)
        for entry in (each.entry for each in referee.everyone):
            _copy_counters(entry.to_timing(), race[entry.name])


def _count(subject: Subject, found: list[KernelRun], workers: int) -> bool:
    """Return whether another process holds the GPU. NVML cannot tell light work from none."""
    before = timer.other_processes()
    profiler.count(subject, found)
    is_shared = max(before, timer.other_processes()) > workers
    for kernel in found if is_shared else ():
        kernel.counters = kernel.counters and without_shared_units(kernel.counters)
    return is_shared


def _mark_the_users(found: list[KernelRun], entry: Entry, read: digests.FilesRead) -> None:
    """Mark the kernels that are defined in the user's own Kernels, Modules and Triton functions."""
    launches = entry.measured.launches
    ours = {f"kernels/{path.relative_to(files.KERNELS)}" for path in files.KERNELS.rglob("*.cu")}
    names = {function_of(each.kernel) for each in launches if each.file not in ours}
    for path in read.built if entry.watch.modules else ():
        if path.suffix in (".cu", ".cuh") and not path.is_relative_to(files.KERNELS):
            text = path.read_text(errors="replace")
            names.update(re.findall(r"(\w+)\s*\(", "".join(re.findall(r"__global__[^{;]*", text))))
    if jit := sys.modules.get("triton.runtime.jit"):
        functions = [each.fn for each in gc.get_objects() if type(each) is jit.JITFunction]
        names |= {
            each.__name__
            for each in filter(None, functions)  # torch.compile takes its own functions out.
            if not (digests.is_library(each.__code__.co_filename) or "_inductor" in each.__module__)
        }
    for kernel in found:
        kernel.is_users = kernel.function in names


def _copy_counters(counted: Timing, timed: Timing) -> None:
    """Copy counters only if the work is still the same, or they would explain some other time."""
    now, then = ({kernel.key: kernel for kernel in each.kernels or ()} for each in (counted, timed))
    shorter_us, longer_us = sorted(each.kernel_us or 0 for each in (counted, timed))
    if counted.uncounted:
        timed.uncounted = counted.uncounted
    elif now.keys() != then.keys() or longer_us > 1.25 * shorter_us + 3:
        timed.uncounted = "its kernels no longer run as they did when it was timed"
    else:
        timed.uncounted = None
        timed.counted_beside_others = counted.counted_beside_others
        for key, kernel in then.items():
            kernel.counters, kernel.is_users = now[key].counters, now[key].is_users


def _subject_of(contender: Contender, cold: bool) -> Subject:
    def work() -> None:
        with contender.entry.dropping_out_on_error():
            contender.work()

    return Subject(work, contender.prepare, cold, contender.entry.measured.wall_us or 0)


@functools.cache
def _warn_once(missing: str, reason: str) -> None:
    warnings.warn(f"gpukit goes on without {missing}: {reason}", RuntimeWarning, stacklevel=2)
