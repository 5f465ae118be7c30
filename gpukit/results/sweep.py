"""A ``Sweep`` holds the cases of one sweep, and answers the questions that a notebook asks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from gpukit.errors import UsageError
from gpukit.parameters import unknown
from gpukit.paths import without_paths
from gpukit.results.explanation import Explanation
from gpukit.results.race import roofline
from gpukit.results.record import Case, as_shown, describe
from gpukit.results.statistics import Estimate, readable
from gpukit.results.timing import (
    NotMeasured,
    Timing,
    note_read,
    problems_as_html,
    with_headings,
)


class Sweep:
    """This is a sweep's cases, or those of them that ``where`` and ``timed`` have chosen."""

    def __init__(
        self,
        cases: Sequence[Case],
        asked: dict[str, Any] | None = None,
        left_out: Sequence[tuple[Case, str]] = (),
    ) -> None:
        self._cases = list(cases)
        self._asked = asked or {}  # ``where`` was given these values, which a message may name.
        self._left_out = left_out  # ``timed`` dropped each case for want of that contender's time.

    def __iter__(self) -> Iterator[Case]:
        # A claim rests on the dropped cases too, or dropping a wrong one would hide it.
        for case, name in self._left_out:
            note_read(case, name)
        return iter(self._cases)

    def __len__(self) -> int:
        return len(self._cases)

    def where(self, **wanted: Any) -> "Sweep":
        """Keep the cases whose parameters equal these values, or pass these tests."""
        tests = {}
        values = {}
        for key, value in wanted.items():
            if callable(value) and not isinstance(value, type):  # A type such as float is a value.
                tests[key] = value
            else:
                values[key] = recorded(value)

        def passes(case: Case) -> bool:
            equal = all(case.parameters.get(key) == value for key, value in values.items())
            return equal and all(test(case.parameters.get(key)) for key, test in tests.items())

        left_out = [(case, name) for case, name in self._left_out if passes(case)]
        kept = [case for case in self._cases if passes(case)]
        return Sweep(kept, self._asked | values, left_out)

    def timed(self, *contenders: str) -> "Sweep":
        """Keep the cases in which all these contenders were timed."""
        kept = []
        left_out = list(self._left_out)
        for case in self._cases:
            lacking = [name for name in contenders if not case.timed(name)]
            left_out += [(case, name) for name in lacking]
            if not lacking:
                kept.append(case)
        return Sweep(kept, self._asked, left_out)

    def some(self) -> list[Case]:
        """Return the cases, or raise ``NotMeasured`` if there is none."""
        cases = list(self)
        if not cases:
            raise NotMeasured(f"this run has no such case ({describe(self._asked)})")
        return cases

    def one(self, **wanted: Any) -> Case:
        """Return the only case that has these parameters."""
        cases = self.where(**wanted).some()
        if len(cases) > 1:
            first, *others = (case.parameters for case in cases)
            differing = (
                key for key in first if any(each.get(key) != first[key] for each in others)
            )
            example = ", ".join(f"{key}={as_shown(first[key])!r}" for key in differing)
            raise UsageError(f"{len(cases)} cases match: choose one, as with {example}")
        return cases[0]

    def speedup(self, name: str, over: str, **wanted: Any) -> Estimate:
        """Return the speed-up in the only case that has these parameters."""
        return self.one(**wanted).speedup(name, over)

    def each_speedup(self, name: str, over: str) -> list[Estimate]:
        """Return the speed-up in each case in which both were timed. There must be such a case."""
        return [case.speedup(name, over) for case in self._timed_in_both(name, over)]

    def _timed_in_both(self, name: str, over: str) -> list[Case]:
        self.some()  # A sweep with no case at all has its own message.
        cases = list(self.timed(name, over))
        if not cases:
            raise NotMeasured(f"no case has a time for both {name} and {over}")
        return cases

    def speedups(self, name: str, over: str) -> pd.DataFrame:
        """Tabulate the parameters, speedup, low and high of each case in which both were timed."""
        rows = []
        for case in self._timed_in_both(name, over):
            speedup, low, high = case.speedup(name, over)
            rows.append(beside(case, {"speedup": speedup, "low": low, "high": high}))
        return pd.DataFrame(rows)

    def table(self) -> pd.DataFrame:
        """Return a row for each case and contender. Times are in microseconds."""
        return pd.DataFrame([beside(case, row) for case in self.some() for row in case.rows()])

    def times(self) -> pd.DataFrame:
        """Return the rows of ``table`` that have a time."""
        table = self.table()
        if table.empty or not (table.status == "timed").any():
            raise NotMeasured("nothing was timed")
        return table[table.status == "timed"]

    def explain(self, name: str, over: str, **wanted: Any) -> Explanation:
        """Explain the case with these parameters, or of several, that where the two differ most."""
        cases = self.where(**wanted)._timed_in_both(name, over)
        counted = [case for case in cases if case[name].counted and case[over].counted]
        if counted and not all(case.can_count for case in cases):  # A record has only some.
            cases = counted
        widest = max(cases, key=lambda case: abs(np.log(case.speedup(name, over).value)))
        return widest.explain(name, over)

    def counters(self, *contenders: str) -> pd.DataFrame:
        """Return a row for each case, contender and kernel.

        In a running experiment, a case first reads from the GPU any counters that it lacks.
        """
        rows = []
        for case in self.timed(*contenders).some():
            rows += [beside(case, row) for row in case.counters(*contenders).to_dict("records")]
        return pd.DataFrame(rows)

    def roofline(self) -> Any:
        """Draw the contenders under the limits of memory and of arithmetic."""
        return roofline(self.some())

    def plot(self, x: str, **others: "Sweep") -> Any:
        """Draw every contender's time against the parameter ``x``.

        Each keyword adds the same sweep from another run, as in ``plot("batch", H200=other)``.
        Other parameters that vary get a panel each, or past 12 panels one cloud of points.
        """
        for name, other in others.items():
            if not isinstance(other, Sweep):
                sweep = self.some()[0].sweep
                raise UsageError(f"{name}= takes one sweep of a run, as in {name}=run[{sweep!r}]")
        if others:
            cases = _with_other_runs(self.some(), {k: each.some() for k, each in others.items()})
            return Sweep(cases).plot(x)
        times = self.times()
        if not (timed := [case for case in self if case.fastest()]):
            raise NotMeasured("no contender has a time")
        return _time_against(x, timed, times)

    def _repr_html_(self) -> str:
        if not self._cases:
            return "<p>No cases.</p>"
        # The cases are read backwards, so that each contender ends with its first problem.
        problems: dict[str, Timing] = {}
        for case in reversed(list(self)):
            problems |= case.problems()
        table = with_headings(self.table()).to_html(index=False, float_format=readable, na_rep="")
        return problems_as_html(problems) + str(table)


def _as_cell(value: Any) -> Any:
    """A shape is text in a table, since seaborn cannot put tuples on an axis."""
    return str(as_shown(value)) if isinstance(value, list) else value


def beside(
    case: Case, row: dict[str, Any], as_cell: Callable[[Any], Any] = _as_cell
) -> dict[str, Any]:
    """Return a case's parameters followed by ``row``.

    If both have a column ``method``, say, the parameter's becomes ``parameter method``. Only
    ``result`` goes the other way: the parameter keeps it, and the row's becomes ``check result``.
    """
    if "result" in case.parameters:
        row = {"check result" if key == "result" else key: value for key, value in row.items()}
    columns = {}
    for key, value in case.parameters.items():
        columns[f"parameter {key}" if key in row else key] = as_cell(value)
    return columns | row


def is_dtype(value: Any) -> bool:
    """Say whether a value is one of NumPy's dtypes or scalar types, or one of PyTorch's dtypes."""
    scalar_type = isinstance(value, type) and issubclass(value, np.generic | int | float | complex)
    return scalar_type or isinstance(value, np.dtype) or type(value).__name__ == "dtype"


def recorded(value: Any) -> Any:
    """Return a parameter's value as a record holds it, which is without this machine's folders."""
    return without_paths(plain(value))


def plain(value: Any) -> Any:
    """Return a parameter's value as JSON holds it."""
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


MAX_PANELS = 12


def _time_against(x: str, cases: list[Case], times: pd.DataFrame) -> Any:
    """Draw time against the parameter ``x``. ``times`` is the table of these cases.

    Each combination of the other parameters gets a panel. If that would make too many panels, all
    the cases share one, as points without lines.
    """
    from gpukit.plots import charts

    names = list(dict.fromkeys(name for case in cases for name in case.parameters))
    if x not in names:
        raise unknown("parameter", x, names or ["none"])
    others = [name for name in names if _varies_apart(cases, name, x)]

    # Positive numbers go on a logarithmic axis. Any other values are spaced evenly, as categories.
    values: list[Any] = [case.parameters.get(x) for case in cases]
    numeric = all(type(value) in (int, float) and value > 0 for value in values)
    if numeric:
        categories = None
        places = values
        last = max(cases, key=lambda case: case.parameters[x])
    else:
        labels = [str(as_shown(value)) for value in values]
        categories = list(dict.fromkeys(labels))
        places = [categories.index(label) for label in labels]
        last = cases[-1]

    panels: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for case, place in zip(cases, places, strict=True):
        timed = [row | {"place": place} for row in case.rows() if row["status"] == "timed"]
        panels[_describe(case, others)] += timed
    too_many = len(panels) > MAX_PANELS
    if too_many:
        panels = {"": [row for rows in panels.values() for row in rows]}

    return charts.time_panels(
        panels,
        times.contender,
        title=_title(last, [x, *others]),
        xlabel=x,
        categories=categories,
        joined=numeric and not too_many,
    )


def _with_other_runs(cases: list[Case], others: dict[str, list[Case]]) -> list[Case]:
    """Return the cases with a parameter ``from``, so that each run gets panels of its own."""
    wanted = {case.key for case in cases}
    runs = {"this run": cases, **others}
    return [
        case.model_copy(update={"parameters": case.parameters | {"from": name}})
        for name, each in runs.items()
        for case in each
        if case.key in wanted
    ]


def _varies_apart(cases: list[Case], name: str, x: str) -> bool:
    """Say whether ``name`` tells apart cases with one ``x``. A size set by a shape does not."""
    alone = {repr(case.parameters.get(x)) for case in cases}
    together = {repr([case.parameters.get(x), case.parameters.get(name)]) for case in cases}
    return len(together) > len(alone)


def _describe(case: Case, names: list[str]) -> str:
    return describe({name: case.parameters.get(name) for name in names})


def _title(case: Case, names: list[str]) -> str:
    """Say which contender is fastest in this case, and by how much it beats the first."""
    first = next(name for name in case.timings if case.timed(name))
    fastest = case.fastest()
    title = f"At {_describe(case, names)}, {fastest} has the lowest time"
    if fastest and fastest != first:
        title += f". Its speed-up over {first} is {case.speedup(fastest, first)}"
    return title
