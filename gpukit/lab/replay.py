"""Serving an experiment's cases from a stored record, in place of a GPU.

A record serves a case only to the code that made it. An edited trial is checked under the emulator.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpukit.errors import RecordError
from gpukit.lab import emulation
from gpukit.lab.request import LiveCase, Provenance, Request
from gpukit.results.record import Case, Record, case_key, describe, listing, load, replace_record
from gpukit.results.timing import COPIES, EMPTY, WHOLE_CASE, Timing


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
        if not self.record.names_its_operations:
            text += " It does not name gpukit's Python files, so an edit to those would not show."
        if self.record.cases and not all(case.code for case in self.record.cases):
            text += (
                " It does not hold the code of its trials, so an edited cell would not be noticed."
            )
        return text

    def sweep(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        served = [self._served(request, parameters) for parameters, _ in request.cases]
        lacking = [each for each, case in zip(request.cases, served, strict=True) if case is None]
        if lacking and self._knows_code:
            stand_ins, outcome = emulation.check(request, lacking)
            notice = f"was edited, or a value that it reads was, so it has no record. {outcome}"
        else:
            note = f"the record is of another version of this notebook, and lacks {request.name!r}"
            stand_ins = [_without_times(request, parameters, note) for parameters, _ in lacking]
            notice = ""
        cases = [LiveCase.of(case or stand_ins.pop(0)) for case in served]
        return cases, Provenance(notice=notice)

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
            return self._refuse(
                f"The record has no case with {describe(parameters)}, and only a GPU can measure "
                f"one. For {request.name!r} it holds {listing(self.record.cases, request.name)}."
            )
        if request.contenders is None or WHOLE_CASE in case.timings:
            return case
        if missing := [name for name in request.contenders if name not in case.timings]:
            return self._refuse(
                f"The record has no contender {missing[0]!r} for {request.name!r}. "
                f"It holds {', '.join(case.timings)}."
            )
        wanted = (*request.contenders, *COPIES, EMPTY)
        kept = {name: timing for name, timing in case.timings.items() if name in wanted}
        return case.model_copy(update={"timings": kept})

    def _refuse(self, why: str) -> Case | None:
        if self._others_are_edits:
            return None
        raise RecordError(f"{why} {emulation.HOW_TO}")

    def finish(self, cases: Sequence[Case], _: Provenance) -> Record:
        """The record goes to the folder unchanged. The result holds the cases that were used."""
        replace_record(self._folder / f"{self.record.notebook}.json", self._path.read_bytes())
        return self.record.model_copy(update={"cases": list(cases)})


def _same_code(recorded: str | None, now: str) -> bool:
    return not (recorded and now) or recorded == now


def _without_times(request: Request, parameters: dict[str, Any], why: str) -> Case:
    absent = Timing(status="unavailable", note=why)
    return Case(sweep=request.name, parameters=parameters, timings={WHOLE_CASE: absent})
