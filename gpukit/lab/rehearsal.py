"""Running a notebook's cells under compute-sanitizer. ``sanitizer.py`` starts this, and reads it.

Nothing is timed or written. Each contender is called once, on its sweep's smallest case, between
two marks in the output. So whatever the sanitizer prints between them is about that contender.
"""

import json
import math
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpukit.device import sanitizing
from gpukit.device.copies import private_copy
from gpukit.device.current import current
from gpukit.errors import UnavailableError, UsageError
from gpukit.lab.request import LiveCase, Provenance, Request, trial_of
from gpukit.lab.session import Session
from gpukit.results.record import Case
from gpukit.results.timing import WHOLE_CASE, Timing

MARK = "gpukit rehearses "
THE_END = None, "the end"  # This last mark shows that the GPU was still working.
_UNTIMED = "nothing is timed under compute-sanitizer"
_PRINTING_SECONDS = 0.05  # The sanitizer prints from another process, which needs a moment.


class Rehearsal(Session):
    def sweep(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        if request.cases:
            _, setup = min(request.cases, key=lambda case: _size(case[0]))
            with suppress(UnavailableError, MemoryError):
                _call_each(request.name, setup)
        return self.observe(request)

    def observe(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        timings = {WHOLE_CASE: Timing(status="unavailable", note=_UNTIMED)}
        cases = [Case(sweep=request.name, parameters=p, timings=timings) for p, _ in request.cases]
        return [LiveCase.of(case) for case in cases], Provenance()

    def finish(self, *_: Any) -> Any:
        raise UsageError(_UNTIMED)


def _size(value: Any) -> float:
    """Return the product of a case's numbers, which stands for its size."""
    if isinstance(value, dict):
        return _size(list(value.values()))
    if isinstance(value, list):
        return math.prod(map(_size, value))
    return max(abs(value), 1) if isinstance(value, int | float) else 1


def _call_each(sweep: str, setup: Any) -> None:
    if cupy := sys.modules.get("cupy"):
        cupy.cuda.set_allocator(None)  # A pool would hide overruns.
    already_wrong = sanitizing.told("findings").get(sweep, {})
    trial = trial_of(setup)
    with trial.start_remote() as guests:
        works = dict(trial.contenders)
        works.update({g.entry.name: lambda *_, g=g: g.ask("call_once") for g in guests})
        for name, work in works.items():
            if name not in already_wrong:
                if trial.reset:
                    trial.reset()
                args = private_copy(trial.args).value
                _mark(sweep, name)
                with suppress(Exception):  # The race itself will say why it fails.
                    work(*args)
                _mark(None, None)
    for guest in guests:
        if guest.worker:
            guest.worker.hang_up()  # The tool prints no summary for a process that is killed.
    _mark(sweep, None)


def _mark(sweep: str | None, contender: str | None) -> None:
    current().synchronize()
    _print_mark(sweep, contender)


def _print_mark(sweep: str | None, text: str | None) -> None:
    time.sleep(_PRINTING_SECONDS)
    os.write(1, f"\n{MARK}{json.dumps([sweep, text])}\n".encode())


def run_cells(file: str) -> None:
    """Stop at a cell that fails, since a later one may do harm without it."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    from gpukit.lab import magic

    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    magic.load_ipython_extension(shell)
    for cell in json.loads(Path(file).read_text()):
        result = shell.run_cell(cell, store_history=True)
        if error := result.error_before_exec or result.error_in_exec:
            start = cell.strip().partition("\n")[0]
            why = f"{type(error).__name__}: {error}".partition("\n")[0]
            return _print_mark(None, f"the cell that starts `{start}` stopped it with {why}")
    _mark(*THE_END)
