"""What an experiment displays in its notebook, and the CSV and Markdown that it leaves."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import display
from markupsafe import escape
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatterMathtext

from gpukit import files
from gpukit.report import markdown, style
from gpukit.report.templating import macro
from gpukit.results.claims import Verdict
from gpukit.results.record import Case, Record
from gpukit.results.statistics import readable
from gpukit.results.summary import MIME, Summary, problems_in
from gpukit.results.sweep import beside
from gpukit.results.timing import NotMeasured

NOTEBOOK_ONLY = {"gpukit": "notebook only"}  # the report has these at its top


def _display(data: dict[str, Any], **options: Any) -> None:
    if get_ipython():
        display(data, raw=True, **options)
    else:  # a plain script, where IPython would print every format
        print(data["text/plain"])


def _html(html: str, text: str, **options: Any) -> None:
    _display({"text/html": html, "text/plain": text}, **options)


def begin(banner: str) -> None:
    style.apply()
    _html(f"<p><b>{escape(banner)}</b></p>", banner, metadata=NOTEBOOK_ONLY)


def show_verdict(verdict: Verdict) -> None:
    _html(macro("verdict_line")(verdict), str(verdict))


def show_problems(cases: Iterable[Case]) -> None:
    if problems := problems_in(cases):
        text = "\n".join(map(str, problems))
        _html(macro("problem_list")(problems), text, metadata=NOTEBOOK_ONLY)


def show(make: Callable[[], Any]) -> None:
    open_before = set(plt.get_fignums())
    try:
        thing = make()
        thing = getattr(thing, "figure", thing)  # an Axes, or one of seaborn's grids
        if isinstance(thing, Figure):
            _show_figure(thing)
        elif isinstance(thing, pd.DataFrame):
            # A pivot names its columns, and the name would head an empty one.
            thing = thing.rename_axis(columns=[None] * thing.columns.nlevels)
            table = thing.to_html(index=False, border=0, na_rep="", float_format=readable)
            _html(table, thing.to_string(index=False))
        else:
            _html(f"<p>{escape(thing)}</p>", str(thing))
    except NotMeasured as why:
        _html(f"<p><i>Not measured: {escape(why)}.</i></p>", f"Not measured: {why}.")
    finally:
        for number in set(plt.get_fignums()) - open_before:
            plt.close(number)


def _show_figure(figure: Figure) -> None:
    title = figure.get_suptitle() or figure.axes[0].get_title("left") or figure.axes[0].get_title()
    alt = " ".join(title.split()) or "A figure"
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
            style.plain_numbers(axis)
    data = {"image/png": style.as_png(figure), "text/plain": alt}
    size = {"alt": alt, "width": round(100 * figure.get_figwidth())}
    _display(data, metadata={"image/png": size})


def end(record: Record, banner: str, parameters: Any, found: dict[str, Any], folder: Path) -> None:
    files.write_atomically(folder / f"{record.notebook}.csv", as_csv(record))
    results = [case[name].result for case in record.cases for name in case.contenders]
    summary = Summary(
        name=record.notebook,
        banner=banner,
        machine=record.machine,
        measured=record.created,
        parameters=parameters,
        sources=list(record.sources),
        revisions=record.revisions,
        diff=record.diff,
        conditions=_conditions(record),
        problems=problems_in(record.cases),
        nothing_ran=bool(record.cases)
        and not any(results)
        and not any(c.observation for c in record.cases),
        untimed=_untimed(record),
        **found,
    )
    files.write_atomically(folder / f"{record.notebook}.md", markdown.of_run(summary, record))
    html, text = str(macro("findings")(summary)), str(summary)
    data = {"text/html": html, "text/plain": text, MIME: {"json": summary.model_dump_json()}}
    _display(data, metadata=NOTEBOOK_ONLY)


def as_csv(record: Record) -> str:
    rows = [
        beside(case, {"sweep": case.sweep, **row, "gpu": record.machine.gpu})
        for case in record.cases
        for row in case.rows()
    ]
    parameters = [key for row in rows for key in takewhile("sweep".__ne__, row)]
    columns = list(dict.fromkeys(["sweep", *parameters, *(key for row in rows for key in row)]))
    cells = [[_cell(row.get(column)) for column in columns] for row in rows]
    return str(pd.DataFrame(cells, None, [*map(_cell, columns)], object).to_csv(index=False))


def _cell(value: Any) -> Any:
    """A leading quote keeps a spreadsheet from taking text for a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return list(value) if isinstance(value, tuple) else value


def _conditions(record: Record) -> str:
    seen = [case.conditions for case in record.cases if case.conditions]
    if not seen:
        return "not reported by NVML"
    clocks = [each.sm_mhz for each in seen]
    span = " to ".join(map(str, sorted({min(clocks), max(clocks)})))
    reasons = sorted({reason for each in seen for reason in each.throttled})
    throttled = f"throttled in {sum(bool(each.throttled) for each in seen)} of {len(seen)} cases"
    dropped = f"{sum(each.dropped_rounds for each in seen)} rounds dropped"
    return (
        f"{span} MHz, up to {max(each.celsius for each in seen)} °C, "
        + (f"{throttled} ({', '.join(reasons)}; {dropped}), " if reasons else "no throttling, ")
        + f"{max(each.other_processes for each in seen)} other processes on the GPU"
    )


def _untimed(record: Record) -> list[str]:
    groups = defaultdict(list)
    for case in record.cases:
        for name, timing in case.timings.items():
            if timing.status in ("unavailable", "skipped"):
                reason = (
                    re.sub(r"[\d.]+", "", timing.note) if timing.status == "unavailable" else ""
                )
                groups[name, timing.status, reason].append((case, timing))
    return [
        f"{name} is {status} in {len(found)} of the cases, first with {found[0][0].label}: "
        f"{found[0][1].note}"
        for (name, status, _), found in groups.items()
    ]
