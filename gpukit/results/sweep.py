"""The cases of one sweep, and the questions that a notebook asks of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpukit.results import evidence
from gpukit.results.drawing import figure
from gpukit.results.explanation import Explanation
from gpukit.results.record import Case, describe
from gpukit.results.statistics import Estimate, readable
from gpukit.results.timing import NotMeasured, warnings_of
from gpukit.revisions.paths import without_paths


class Sweep:
    def __init__(
        self,
        cases: Sequence[Case],
        asked: dict[str, Any] | None = None,
        left_out: Sequence[tuple[Case, str]] = (),
    ) -> None:
        self._cases, self._asked = list(cases), asked or {}
        self._left_out = left_out  # by ``timed``, for want of these contenders' times

    def __iter__(self) -> Iterator[Case]:
        for case, name in self._left_out:
            evidence.note(case, name)
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

    def where(self, **wanted: Any) -> "Sweep":
        """The cases whose parameters equal these values, or pass these tests."""
        tests = {k: v for k, v in wanted.items() if callable(v) and not isinstance(v, type)}
        values = {key: recorded(value) for key, value in wanted.items() if key not in tests}

        def passes(case: Case) -> bool:
            found = case.parameters.get
            equal = all(found(key) == value for key, value in values.items())
            return equal and all(test(found(key)) for key, test in tests.items())

        left_out = [(case, name) for case, name in self._left_out if passes(case)]
        return Sweep([*filter(passes, self._cases)], self._asked | values, left_out)

    def timed(self, *contenders: str) -> "Sweep":
        """The cases in which all these contenders were timed."""
        lacking = [(c, name) for c in self._cases for name in contenders if not c.timed(name)]
        kept = [case for case in self._cases if all(map(case.timed, contenders))]
        return Sweep(kept, self._asked, [*self._left_out, *lacking])

    def some(self) -> list[Case]:
        """The cases, of which there must be at least one."""
        if not (cases := list(self)):
            raise NotMeasured(f"this run has no such case ({describe(self._asked)})")
        return cases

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
            beside(
                case, dict(zip(("speedup", "low", "high"), case.speedup(name, over), strict=True))
            )
            for case in self._both(name, over)
        ]
        return pd.DataFrame(rows)

    def table(self) -> pd.DataFrame:
        """A row for each case and contender. Times are in microseconds."""
        return pd.DataFrame([beside(case, row) for case in self.some() for row in case.rows()])

    def times(self) -> pd.DataFrame:
        """The rows of ``table`` that have a time."""
        table = self.table()
        if table.empty or not (timed := table.status == "timed").any():
            raise NotMeasured("nothing was timed")
        return table[timed]

    def explain(self, name: str, over: str, **wanted: Any) -> Explanation:
        """In the case with these parameters, or of several, that in which the two differ most."""
        cases = self.where(**wanted)._both(name, over)
        widest = max(cases, key=lambda case: abs(np.log(case.speedup(name, over).value)))
        return widest.explain(name, over)

    def counters(self, *contenders: str) -> pd.DataFrame:
        """A row for each case, contender and kernel. On a GPU, this reads what is not yet known."""
        tables = [(case, case.counters(*contenders)) for case in self.timed(*contenders).some()]
        return pd.DataFrame([beside(c, row) for c, t in tables for row in t.to_dict("records")])

    def roofline(self) -> Any:
        """A figure that places the contenders under the limits of memory and of arithmetic."""
        return figure("roofline", self.some())

    def plot(self, x: str) -> Any:
        """A figure of every contender's time against the parameter ``x``."""
        return figure("against", self, x)

    def _repr_html_(self) -> str:
        if not self._cases:
            return "<p>No cases.</p>"
        table = self.table().to_html(index=False, float_format=readable, na_rep="")
        return warnings_of(self) + str(table)


def beside(case: Case, row: dict[str, Any]) -> dict[str, Any]:
    """A case's parameters and then ``row``. If both have a ``method``, say, the parameter's column
    is ``parameter method``."""
    values = {key: tuple(v) if isinstance(v, list) else v for key, v in case.parameters.items()}
    if "result" in values:  # a parameter has held this name for longer than a row has
        row = {"check result" if key == "result" else key: value for key, value in row.items()}
    return {f"parameter {key}" if key in row else key: value for key, value in values.items()} | row


def is_dtype(value: Any) -> bool:
    """NumPy's, in either of its forms, or PyTorch's."""
    scalar_type = isinstance(value, type) and issubclass(value, np.generic | int | float | complex)
    return scalar_type or isinstance(value, np.dtype) or type(value).__name__ == "dtype"


def recorded(value: Any) -> Any:
    """A parameter's value as a record holds it, which is without this machine's folders."""
    return without_paths(plain(value))


def plain(value: Any) -> Any:
    """A parameter's value as JSON holds it."""
    if is_dtype(value):
        return getattr(value, "__name__", str(value).removeprefix("torch."))
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a parameter must be a number, text or a list of them, not {value!r}")
