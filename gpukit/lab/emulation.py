"""Checking an edited trial under the emulator, for a reader who has a record and no GPU.

It runs in a process of its own, which can be stopped: a trial that was sized for a GPU could keep
the CPU for hours, and the notebook must go on using no device.
"""

import functools
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from gpukit.device import current
from gpukit.lab.request import Bound, Request, fields_from, trial_of
from gpukit.measure.race import verify
from gpukit.results.record import Case
from gpukit.results.timing import WHOLE_CASE, Timing

MOST_SECONDS_PER_SWEEP = 60
MOST_BYTES_PER_ARRAY = 2**28
HOW_TO = "To check it without a GPU, set GPUKIT_DEVICE=emulator and the parameter source to gpu."


def check(request: Request, bound: Bound) -> tuple[list[Case], str]:
    """Return an untimed case for each of ``bound``, and a sentence on how far the check came."""
    context = multiprocessing.get_context("fork")  # A notebook's functions cannot be pickled.
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_check_each, args=(request.name, bound, writer), daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    writer.close()
    cases: list[Case] = []
    why = f"the emulator did not finish it in {MOST_SECONDS_PER_SWEEP} s: try smaller sizes"
    deadline = time.monotonic() + MOST_SECONDS_PER_SWEEP
    try:
        while len(cases) < len(bound) and reader.poll(max(deadline - time.monotonic(), 0)):
            cases.append(Case.model_validate_json(reader.recv()))
    except EOFError:
        why = "it stopped the emulator"
    finally:
        child.kill()
        child.join()

    for parameters, _ in bound[len(cases) :]:
        timings = {WHOLE_CASE: Timing(status="skipped", note=why)}
        cases.append(Case(sweep=request.name, parameters=parameters, timings=timings))
    unchecked = [case[WHOLE_CASE].note for case in cases if WHOLE_CASE in case.timings]
    if unchecked:
        share = f"{len(unchecked)} of {len(cases)} cases"
        return cases, f"{share} could not be checked: {unchecked[0]}."
    return cases, "It was checked under the CPU emulator. Only a GPU can time it."


def _check_each(sweep: str, bound: Bound, results: Connection) -> None:
    os.environ["GPUKIT_DEVICE"] = "emulator"
    current._device = current.open_device()
    current._device.memory_bytes = MOST_BYTES_PER_ARRAY
    for parameters, setup in bound:
        try:
            fields = fields_from(functools.partial(_verified, setup))
        except Exception as error:
            failed = Timing(status="failed", note=f"{type(error).__name__}: {error}")
            fields = {"timings": {WHOLE_CASE: failed}}
        case = Case(sweep=sweep, parameters=parameters, **fields)
        case.take_out_paths()
        results.send(case.model_dump_json())


def _verified(setup: Callable[[], Any]) -> dict[str, Any]:
    race, _ = verify(trial_of(setup))
    for timing in race.timings.values():
        timing.add_note("under the CPU emulator")
    return dict(race)
