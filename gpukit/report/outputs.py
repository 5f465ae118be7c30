"""What an experiment displays in its notebook, and the CSV and Markdown that it leaves."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import quote

import matplotlib.pyplot as plt
import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import Markdown, display
from markupsafe import Markup, escape
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatterMathtext

from gpukit import files
from gpukit.report import figures, markdown, style
from gpukit.report.templating import macro
from gpukit.results.claims import Verdict
from gpukit.results.explanation import Explanation
from gpukit.results.record import Case, Record
from gpukit.results.statistics import readable
from gpukit.results.summary import MIME, Summary, problems_in
from gpukit.results.sweep import beside
from gpukit.results.timing import NotMeasured

MOST_NUMBERS = 500  # rows under a figure
NOTEBOOK_ONLY = {"gpukit": "notebook only"}  # the report has these at its top


def _display(data: dict[str, Any], **options: Any) -> None:
    if get_ipython():
        display(data, raw=True, **options)
    else:  # a plain script, where IPython would print every format
        print(data["text/plain"])


def _html(html: str, text: str, **options: Any) -> None:
    _display({"text/html": html, "text/plain": text}, **options)


def _in_notebook(html: str) -> str:
    """With the style that a page has for itself."""
    return str(macro("styled")(Markup(html)))


def begin(banner: str) -> None:
    style.apply()
    _html(_in_notebook(f'<p class="banner">{escape(banner)}</p>'), banner, metadata=NOTEBOOK_ONLY)


def show_verdict(verdict: Verdict) -> None:
    html = f'<div class="gpukit">{macro("verdict_line")(verdict)}</div>'
    _html(html, f"{verdict}\n{verdict.account}")


def show_problems(cases: Iterable[Case]) -> None:
    if problems := problems_in(cases):
        text = "\n".join(map(str, problems))
        _html(_in_notebook(macro("problem_list")(problems)), text, metadata=NOTEBOOK_ONLY)


def show(make: Callable[[], Any], anchor: str = "") -> bool:
    """Whether it gave a figure, which ``anchor`` then names."""
    open_before = set(plt.get_fignums())
    try:
        thing = make()
        if isinstance(thing, Explanation):
            if drawn := thing.figure:
                _show_figure(drawn, anchor)
            _html(f"<p>{escape(' '.join(thing.sentences) if drawn else thing)}</p>", str(thing))
            return bool(drawn)
        thing = getattr(thing, "figure", thing)  # an Axes, or one of seaborn's grids
        if isinstance(thing, Figure):
            _show_figure(thing, anchor)
            return True
        if isinstance(thing, pd.DataFrame):
            _html(_table(thing), thing.to_string(index=False))
        elif isinstance(thing, Markdown):
            _display({"text/markdown": thing.data, "text/plain": thing.data})
        else:
            _html(f"<p>{escape(thing)}</p>", str(thing))
    except NotMeasured as why:
        _html(f"<p><i>Not measured: {escape(why)}.</i></p>", f"Not measured: {why}.")
    finally:
        for number in set(plt.get_fignums()) - open_before:
            plt.close(number)
    return False


def _table(table: pd.DataFrame) -> str:
    # A pivot names its columns, and the name would head an empty one.
    table = table.rename_axis(columns=[None] * table.columns.nlevels)
    return re.sub(
        r"\n +", "\n", table.to_html(index=False, border=0, na_rep="", float_format=readable)
    )


def _show_figure(figure: Figure, anchor: str) -> None:
    title = figure.get_suptitle() or figure.axes[0].get_title("left") or figure.axes[0].get_title()
    alt, numbers = " ".join(title.split()) or "A figure", figures.numbers_of(figure)
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
            style.plain_numbers(axis)
    details = {"alt": alt, "width": round(100 * figure.get_figwidth()), "anchor": anchor}
    if not numbers.empty:
        thinned = numbers[:: -(-len(numbers) // MOST_NUMBERS)]
        note = f"<p>{len(thinned):,} of {len(numbers):,} rows, evenly spaced.</p>"
        details["numbers"] = note * (len(thinned) < len(numbers)) + _table(thinned)
    data = {"image/svg+xml": style.as_svg(figure), "text/plain": alt}
    _display(data, metadata={"image/svg+xml": details})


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
    html, text = _in_notebook(macro("findings")(summary)), str(summary)
    data = {"text/html": html, "text/plain": text, MIME: {"json": summary.model_dump_json()}}
    _display(data, metadata=NOTEBOOK_ONLY)
    stem = Path(os.path.relpath(folder / record.notebook))
    written = [f"{stem}{end}" for end in (".json", ".csv", ".md") if Path(f"{stem}{end}").exists()]
    where = f"Wrote {', '.join(written)}. For the HTML report, run this notebook with `gpukit run`"
    where += f" and `-p record {shlex.quote(written[0])}`." if len(written) == 3 else "."
    link = f' <a href="{quote(stem.as_posix())}.html">Open the last one</a>.'
    link *= Path(f"{stem}.html").is_file()
    _html(f"<p>{escape(where)}{link}</p>", where, metadata=NOTEBOOK_ONLY)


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
