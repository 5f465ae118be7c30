"""Serving an experiment's cases from a stored record, in place of a GPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpukit.errors import RecordError
from gpukit.results.record import (
    Case,
    Record,
    case_key,
    describe,
    listing,
    load,
    replace_record,
)
from gpukit.results.timing import COPIES, EMPTY, WHOLE_CASE, Timing


class Replay:
    def __init__(self, name: str, path: Path, folder: Path) -> None:
        self.record = load(path)
        if self.record.notebook != name:
            raise RecordError(f"{path}: a record of {self.record.notebook}, not of {name}")
        self._path, self._folder = path, folder
        self._recorded = {case.key: case for case in self.record.cases}
        self._served: dict[str, Case] = {}

    @property
    def banner(self) -> str:
        text = (
            "Nothing was measured in this run. It re-analyses the record made on "
            f"{self.record.machine.gpu}, {self.record.created:%Y-%m-%d}."
        )
        if changed := self.record.changed_sources():
            text += f" These kernel sources have changed since: {', '.join(changed)}."
        return text

    def case(
        self, sweep: str, parameters: dict[str, Any], contenders: Sequence[str] | None
    ) -> Case:
        case = self._recorded.get(case_key(sweep, parameters))
        if case is None and all(each.sweep != sweep for each in self.record.cases):
            # The notebook has gained a sweep since, and the record must still open.
            absent = Timing(status="unavailable", note=f"the record has no sweep called {sweep!r}")
            return Case(sweep=sweep, parameters=parameters, timings={WHOLE_CASE: absent})
        if case is None:
            raise RecordError(
                f"The record has no case with {describe(parameters)}, and only a GPU can measure "
                f"one. For {sweep!r} it holds {listing(self.record.cases, sweep)}."
            )
        if contenders is not None and WHOLE_CASE not in case.timings:
            if missing := [name for name in contenders if name not in case.timings]:
                raise RecordError(
                    f"The record has no contender {missing[0]!r} for {sweep!r}. "
                    f"It holds {', '.join(case.timings)}."
                )
            kept = {n: t for n, t in case.timings.items() if n in (*contenders, *COPIES, EMPTY)}
            case = case.model_copy(update={"timings": kept})
        self._served[case.key] = case
        return case

    def finish(self) -> Record:
        """The record goes to the folder unchanged. The result holds the cases that were used."""
        replace_record(self._folder / f"{self.record.notebook}.json", self._path.read_bytes())
        return self.record.model_copy(update={"cases": list(self._served.values())})
