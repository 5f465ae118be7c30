"""Checking edited code under the emulator, for a reader who has a record and no GPU.

It runs in a process of its own, which can be stopped: a trial that was sized for a GPU could keep
the CPU for hours, and the notebook must go on using no device.
"""

import dataclasses
import functools
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from gpukit.check.trial import Trial
from gpukit.device import current
from gpukit.errors import GpukitError, UnavailableError
from gpukit.lab.request import fields_from, trial_of
from gpukit.measure.race import verify
from gpukit.results.record import describe
from gpukit.results.timing import WHOLE_CASE, Timing

MAX_SECONDS_PER_SWEEP = 60
MAX_BYTES_PER_ARRAY = 2**28
HOW_TO = "To check it without a GPU, set GPUKIT_DEVICE=emulator and the parameter source to gpu."

Value = TypeVar("Value")


def emulated(function: Callable[[], Value], seconds: float = MAX_SECONDS_PER_SWEEP) -> Value:
    """Call the function in a process whose device is the emulator."""
    context = multiprocessing.get_context("fork")  # A notebook's functions cannot be pickled.
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_call_and_send, args=(function, writer), daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    writer.close()
    try:
        if not reader.poll(max(seconds, 0)):
            raise UnavailableError(
                f"the emulator did not finish it in {MAX_SECONDS_PER_SWEEP} s: "
                "give the sweep small sizes, with small="
            )
        result = reader.recv()
    except EOFError:
        raise UnavailableError("it stopped the emulator") from None
    finally:
        child.kill()
        child.join()
    if isinstance(result, GpukitError):
        raise result
    return result


def _call_and_send(function: Callable[[], Any], results: Connection) -> None:
    os.environ["GPUKIT_DEVICE"] = "emulator"
    current._device = current.open_device()
    current._device.memory_bytes = MAX_BYTES_PER_ARRAY
    try:
        results.send(function())
    except GpukitError as error:
        results.send(error)


class Checker:
    """This checks the cases of one sweep. With ``small``, several may come to the same case."""

    def __init__(self, small: Mapping[str, Any] | None) -> None:
        self._small = dict(small or {})
        self._deadline = time.monotonic() + MAX_SECONDS_PER_SWEEP
        self._checked: dict[str, dict[str, Timing]] = {}

    def check(
        self, setup: functools.partial[Any], names: Collection[str] = ()
    ) -> dict[str, Timing]:
        """Return an untimed result for each of these contenders, or for all."""
        setup = functools.partial(setup, **self._small)
        key = repr((setup.keywords, names))
        if key not in self._checked:
            work = functools.partial(self._verified, setup, names)
            try:
                self._checked[key] = emulated(work, self._deadline - time.monotonic())
            except UnavailableError as why:
                self._checked[key] = {WHOLE_CASE: Timing(status="skipped", note=str(why))}
        found = self._checked[key]
        return {
            name: (found.get(name) or found[WHOLE_CASE]).model_copy() for name in names or found
        }

    def _verified(self, setup: Callable[[], Any], names: Collection[str]) -> dict[str, Timing]:
        try:
            timings = fields_from(lambda: dict(verify(_only(names, setup))[0]))["timings"]
        except Exception as error:
            return {WHOLE_CASE: Timing(status="failed", note=f"{type(error).__name__}: {error}")}
        for name in timings.keys() - {WHOLE_CASE}:
            timings[name].add_note(self._where)
        return timings

    @property
    def _where(self) -> str:
        return "under the CPU emulator" + f", at {describe(self._small)}" * bool(self._small)

    @property
    def outcome(self) -> str:
        """This says how far the check came."""
        results = self._checked.values()
        if notes := [timings[WHOLE_CASE].note for timings in results if WHOLE_CASE in timings]:
            return f"{len(notes)} of {len(results)} cases could not be checked: {notes[0]}."
        is_right = {each.result for timings in results for each in timings.values()} - {""} == {
            "right"
        }
        return (
            f"It {'is right' if is_right else 'was checked'} {self._where}. Only a GPU can time it."
        )


def _only(names: Collection[str], setup: Callable[[], Any]) -> Trial:
    """Return the trial with only these contenders, if any are named, and the one that checks."""
    trial = trial_of(setup)
    if not names:
        return trial
    kept = {*names, trial.reference}
    return dataclasses.replace(
        trial,
        contenders={name: work for name, work in trial.contenders.items() if name in kept},
        graph=trial.named("graph") & kept,
        wall=trial.named("wall") & kept,
    )
