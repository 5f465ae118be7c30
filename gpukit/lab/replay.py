"""Serving an experiment's cases from a stored record, in place of a GPU.

A record serves a case only to the code that made it. An edited set-up, and a contender that is
new or edited, are checked under the emulator.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpukit import digests
from gpukit.errors import RecordError
from gpukit.lab import emulation
from gpukit.lab.request import LiveCase, Provenance, Request
from gpukit.results.record import Case, Record, case_key, describe, listing, load, replace_record
from gpukit.results.timing import COPIES, EMPTY, WHOLE_CASE, Timing

# Version 3 knew a set-up from ``gpukit.ladders`` only by this name, which says nothing of its code.
_ONLY_A_NAME = digests.of_text("trial")[:16]


class Replay:
    leaves_record = True

    def __init__(
        self, name: str, path: Path, parameters: dict[str, Any], folder: Path, in_notebook: bool
    ) -> None:
        self.record = load(path)
        if self.record.notebook != name:
            raise RecordError(f"{path}: a record of {self.record.notebook}, not of {name}")
        self._path = path
        self._folder = folder
        self._recorded = {case.key: case for case in self.record.cases}
        self._knows_code = any(case.code for case in self.record.cases)
        # With the record's own parameters, only another notebook can ask for another case.
        held = self.record.parameters
        same = all(held[key] == value for key, value in parameters.items() if key in held)
        self._others_are_edits = in_notebook and same

    @property
    def banner(self) -> str:
        text = (
            "Nothing was measured in this run. It re-analyses the record made on "
            f"{self.record.machine.gpu}, {self.record.created:%Y-%m-%d}."
        )
        if changed := self.record.changed_sources():
            text += f" These sources have changed since: {', '.join(changed)}."
        lacks_code = any(case.code in (None, _ONLY_A_NAME) for case in self.record.cases)
        if lacks_code or not self.record.names_its_operations:
            text += " It lacks digests of some Python behind it, so an edit there would not show."
        return text

    def sweep(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        served = [self._served(request, parameters) for parameters, _ in request.cases]
        if not self._knows_code:
            note = f"the record is of another version of this notebook, and lacks {request.name!r}"
            pairs = zip(served, request.cases, strict=True)
            whole = [case or _without_times(request, each, note) for case, (each, _) in pairs]
            return list(map(LiveCase.of, whole)), Provenance()

        cases, notice = [], ""
        checker = emulation.Checker(request.small)
        for case, (parameters, setup) in zip(served, request.cases, strict=True):
            if case is None:
                notice = "was edited, or a value that it reads was, so it has no record."
                timings = checker.check(setup)
                case = Case(sweep=request.name, parameters=parameters, timings=timings)
            elif new := _lacking(case, request):
                notice = notice or f"has no record of {', '.join(new)}."
                case.timings = case.timings | checker.check(setup, new)
            case.take_out_paths()
            cases.append(LiveCase.of(case))
        return cases, Provenance(notice=notice and f"{notice} {checker.outcome}")

    def observe(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        ((parameters, _),) = request.cases
        note = "the record holds none that was made by this code, with these values"
        case = self._served(request, parameters) or _without_times(request, parameters, note)
        return [LiveCase.of(case)], Provenance()

    def _served(self, request: Request, parameters: dict[str, Any]) -> Case | None:
        """Return the recorded case, or None if the notebook's code is not that of the record.

        A parameter that asks for more than the record holds is refused.
        """
        case = self._recorded.get(case_key(request.name, parameters))
        of_sweep = [case] if case else [c for c in self.record.cases if c.sweep == request.name]
        if not any(_same_code(each.code, request.code) for each in of_sweep):
            return None
        if case is None:
            if self._others_are_edits:
                return None
            raise RecordError(
                f"The record has no case with {describe(parameters)}, and only a GPU can measure "
                f"one. For {request.name!r} it holds {listing(self.record.cases, request.name)}. "
                f"{emulation.HOW_TO}"
            )
        if request.contenders is None or WHOLE_CASE in case.timings:
            return case
        missing = _lacking(case, request)
        if missing and not (request.contender_code or self._others_are_edits):
            raise RecordError(
                f"The record has no contender {missing[0]!r} for {request.name!r}. "
                f"It holds {', '.join(case.timings)}. {emulation.HOW_TO}"
            )
        wanted = [name for name in (*request.contenders, *COPIES, EMPTY) if name not in missing]
        kept = {name: timing for name, timing in case.timings.items() if name in wanted}
        return case.model_copy(update={"timings": kept})

    def finish(self, cases: Sequence[Case], _: Provenance) -> Record:
        """The record goes to the folder unchanged. The result holds the cases that were used."""
        replace_record(self._folder / f"{self.record.notebook}.json", self._path.read_bytes())
        return self.record.model_copy(update={"cases": list(cases)})


def _same_code(recorded: str | None, now: str | None) -> bool:
    return not (recorded and now) or recorded in (now, _ONLY_A_NAME)


def _lacking(case: Case, request: Request) -> list[str]:
    """List the contenders that the case does not hold, or holds of other code."""
    if WHOLE_CASE in case.timings:
        return []
    recorded = case.contender_code or {}
    return [
        name
        for name in request.contenders or ()
        if name not in case.timings
        or not _same_code(recorded.get(name), request.contender_code.get(name))
    ]


def _without_times(request: Request, parameters: dict[str, Any], why: str) -> Case:
    absent = Timing(status="unavailable", note=why)
    return Case(sweep=request.name, parameters=parameters, timings={WHOLE_CASE: absent})
