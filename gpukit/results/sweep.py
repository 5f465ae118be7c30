"""The cases of one sweep, and the questions that a notebook asks of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from gpukit.results.record import Case, describe
from gpukit.results.statistics import Estimate, readable
from gpukit.results.timing import NotMeasured


class Sweep:
    def __init__(self, cases: Sequence[Case], asked: dict[str, Any] | None = None) -> None:
        self._cases, self._asked = list(cases), asked or {}

    def __iter__(self) -> Iterator[Case]:
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

    def where(self, **wanted: Any) -> "Sweep":
        """The cases whose parameters equal these values, or pass these tests."""

        def passes(value: Any, test: Any) -> bool:
            return bool(test(value)) if callable(test) else value == plain(test)

        kept = [
            case
            for case in self
            if all(passes(case.parameters.get(key), test) for key, test in wanted.items())
        ]
        return Sweep(kept, self._asked | {k: v for k, v in wanted.items() if not callable(v)})

    def timed(self, *contenders: str) -> "Sweep":
        """The cases in which all these contenders were timed."""
        return Sweep([case for case in self if all(map(case.timed, contenders))], self._asked)

    def some(self) -> list[Case]:
        """The cases, of which there must be at least one."""
        if not self._cases:
            raise NotMeasured(f"this run has no such case ({describe(self._asked)})")
        return self._cases

    def one(self, **wanted: Any) -> Case:
        first, *others = self.where(**wanted).some()
        if others:
            raise ValueError(
                f"{len(others) + 1} cases have {describe(wanted)}: name more parameters"
            )
        return first

    def speedup(self, name: str, over: str, **wanted: Any) -> Estimate:
        """In the one case with these parameters."""
        return self.one(**wanted).speedup(name, over)

    def each_speedup(self, name: str, over: str) -> list[Estimate]:
        """In every case in which both were timed, of which there must be one."""
        return [case.speedup(name, over) for case in self._both(name, over)]

    def _both(self, name: str, over: str) -> list[Case]:
        self.some()
        if not (both := list(self.timed(name, over))):
            raise NotMeasured(f"no case has a time for both {name} and {over}")
        return both

    def speedups(self, name: str, over: str) -> pd.DataFrame:
        """A row for each case in which both were timed: its parameters, speedup, low and high."""
        rows = [
            _columns(case) | dict(zip(_ESTIMATE, case.speedup(name, over), strict=True))
            for case in self._both(name, over)
        ]
        return pd.DataFrame(rows)

    def table(self) -> pd.DataFrame:
        """A row for each case and contender. Times are in microseconds."""
        return pd.DataFrame([_columns(case) | row for case in self.some() for row in case.rows()])

    def times(self) -> pd.DataFrame:
        """The rows of ``table`` that have a time."""
        table = self.table()
        if not (timed := table.status == "timed").any():
            raise NotMeasured("nothing was timed")
        return table[timed]

    def plot(self, x: str) -> Any:
        """A figure of every contender's time against the parameter ``x``."""
        from gpukit.report.figures import against

        return against(self, x)

    def _repr_html_(self) -> str:
        if not self._cases:
            return "<p>No cases.</p>"
        return str(self.table().to_html(index=False, float_format=readable, na_rep=""))


_ESTIMATE = ("speedup", "low", "high")


def _columns(case: Case) -> dict[str, Any]:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in case.parameters.items()}


def plain(value: Any) -> Any:
    """A parameter's value as JSON holds it."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a parameter must be a number, text or a list of them, not {value!r}")
