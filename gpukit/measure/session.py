"""Measuring an experiment's cases one by one, and writing their record."""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from gpukit import revisions
from gpukit.backends import doctor
from gpukit.device.current import current
from gpukit.device.kernel import files_used
from gpukit.errors import OutOfMemoryError, UnavailableError
from gpukit.measure.counters import add_counters
from gpukit.measure.race import measure, verify
from gpukit.measure.timer import on_gpu
from gpukit.measure.trial import Trial
from gpukit.results.journal import Journal
from gpukit.results.record import Case, Machine, Record, Revision, bytes_of, case_key, hash_file
from gpukit.results.sweep import plain
from gpukit.results.timing import WHOLE_CASE, Timing


class Session:
    """Under the emulator it checks the contenders, times nothing and writes no record."""

    def __init__(
        self,
        name: str,
        parameters: dict[str, Any],
        seed: int,
        folder: Path,
        cells: Sequence[str] = (),
    ) -> None:
        device, self._timed = current(), on_gpu()
        self.record = Record(
            notebook=name,
            created=datetime.now(UTC).replace(microsecond=0),
            machine=Machine(gpu=device.name, libraries=doctor.versions(), **device.details()),
            parameters=parameters,
            seed=seed,
        )
        self._folder, self._began = folder, time.monotonic()
        self.journal = Journal(folder, self.record, cells)
        self._cases: dict[str, Case] = {}
        self._bytes: dict[str, int] = {}
        self._total_bytes, self._used = 0, set[Path]()

    @property
    def banner(self) -> str:
        if not self._timed:
            return "Checked under the CPU emulator. No time was measured."
        return f"Measured on {self.record.machine.gpu}, {self.record.created:%Y-%m-%d}."

    def race(
        self,
        sweep: str,
        parameters: dict[str, Any],
        setup: Callable[[], Trial],
        cold: bool,
        budget: float,
    ) -> Case:
        def run() -> dict[str, Any]:
            trial = setup()
            if not isinstance(trial, Trial):
                raise TypeError(f"a sweep's set-up must return a gpukit.Trial, not {trial!r}")
            seed = self.record.seed + len(self._cases)
            race, watches = measure(trial, cold, budget, seed) if self._timed else verify(trial)
            files_used.update(p for w in watches for source, *_ in w.launches for p in source.read)
            return dict(race)

        def count(names: list[str]) -> None:
            current().make_room()
            add_counters(case, setup(), names)

        case = self._case(sweep, parameters, run)
        case._count = count
        return case

    def observe(self, name: str, parameters: dict[str, Any], look: Callable[[], Any]) -> Case:
        def run() -> dict[str, Any]:
            if not self._timed:
                raise UnavailableError("the emulator measures nothing")
            seen = to_jsonable_python(look(), fallback=plain, inf_nan_mode="null")
            return {"timings": {}, "observation": seen}

        return self._case(name, parameters, run)

    def _case(
        self, sweep: str, parameters: dict[str, Any], run: Callable[[], dict[str, Any]]
    ) -> Case:
        if finished := self.journal.find(case_key(sweep, parameters)):
            case, sources = finished
        else:
            current().make_room()
            files_used.clear()
            try:
                found = run()
            except OutOfMemoryError as error:
                found = {"timings": {WHOLE_CASE: Timing(status="skipped", note=str(error))}}
            except UnavailableError as error:
                found = {"timings": {WHOLE_CASE: Timing(status="unavailable", note=str(error))}}
            case = Case(sweep=sweep, parameters=parameters, **found)
            self._used |= (used := files_used | revisions.python_used)
            sources = {revisions.label_of(path): hash_file(path) for path in used}
        beside = self._total_bytes - self._bytes.get(case.key, 0)  # a cell may be run again
        self._bytes[case.key] = bytes_of(case, beside)
        self._total_bytes = beside + self._bytes[case.key]
        if not finished:
            self.journal.add(case, sources)
        self._cases[case.key] = case
        self.record.sources |= sources
        return case

    def finish(self) -> Record:
        self.record.cases = list(self._cases.values())
        self.record.sources = dict(sorted(self.record.sources.items()))
        known, self.record.diff = revisions.compared(self._used)
        self.record.revisions = [Revision(**each._asdict()) for each in known]
        self.record.seconds = round(time.monotonic() - self._began, 1)
        if self._timed:
            self.record.save(self._folder / f"{self.record.notebook}.json")
        self.journal.discard()
        return self.record
