"""This displays an experiment's banner, figures, verdicts and summary in its notebook."""

import base64
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import matplotlib.pyplot as plt
import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import Markdown, display
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatterMathtext
from seaborn.axisgrid import Grid

from gpukit.plots import layout, style
from gpukit.report import macro
from gpukit.results.claims import Verdict
from gpukit.results.explanation import Explanation
from gpukit.results.record import Case
from gpukit.results.statistics import readable
from gpukit.results.summary import MIME, Problem, Summary, problems_in
from gpukit.results.timing import NotMeasured, with_headings

NOTEBOOK_ONLY = {"gpukit": "notebook only"}  # The report already has these outputs at its top.


def _display(data: dict[str, Any], **options: Any) -> None:
    if get_ipython():
        display(data, raw=True, **options)
    else:  # In a plain script, IPython would print every format.
        print(data["text/plain"])


def _html(html: str, text: str, **options: Any) -> None:
    _display({"text/html": html, "text/plain": text}, **options)


def _in_notebook(html: str) -> str:
    """Add the style sheet, which a notebook does not have as a report does."""
    return str(macro("styled")(Markup(html)))


def begin(banner: str) -> None:
    style.apply()
    _html(_in_notebook(f'<p class="banner">{escape(banner)}</p>'), banner, metadata=NOTEBOOK_ONLY)


def show_verdict(verdict: Verdict) -> None:
    """A report has the verdict in its table. This output tells it which figure came before."""
    html = f"<p>{macro('ruling')(verdict)} {escape(verdict.claim)}<br>"
    html += f"<small>{escape(verdict.account)}</small></p>"
    metadata = {"gpukit block": ["claim", verdict.anchor]}
    _html(_in_notebook(html), f"{verdict}\n{verdict.account}", metadata=metadata)


def show_verdicts(verdicts: list[Verdict]) -> None:
    html = _in_notebook(macro("verdict_table")(verdicts))
    _html(html, "\n".join(map(str, verdicts)), metadata={"gpukit block": ["verdicts"]})


def show_notice(notice: Problem) -> None:
    """Unlike a problem, a notice also stays beside its cell in the report."""
    _html(_in_notebook(macro("problem_list")([notice])), str(notice))


def show_problems(cases: Iterable[Case]) -> None:
    if problems := problems_in(cases):
        text = "\n".join(problem.in_full for problem in problems)
        _html(_in_notebook(macro("problem_list")(problems)), text, metadata=NOTEBOOK_ONLY)


def show(make: Callable[[], Any]) -> None:
    """Display what ``make`` gives, or why that was not measured."""
    open_before = set(plt.get_fignums())
    try:
        thing = make()
        if isinstance(thing, Explanation):
            _html(thing.html(), str(thing))
            if drawn := thing.figure:
                _show_figure(drawn)
            return
        opened = [plt.figure(number) for number in plt.get_fignums() if number not in open_before]
        if figures := _figures_in(thing, opened):
            for figure in figures:
                _show_figure(figure)
        elif isinstance(thing, pd.DataFrame):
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


def _figures_in(thing: Any, opened: list[Figure]) -> list[Figure]:
    """A function that draws may return its figure, some part of it, or nothing."""
    if isinstance(thing, Grid | Axes):
        return [layout.in_our_style(thing)]
    if isinstance(figure := getattr(thing, "figure", thing), Figure):
        return [figure]
    if isinstance(thing, str | pd.DataFrame | Markdown):
        return []
    return [layout.in_our_style(each.axes[0]) if len(each.axes) == 1 else each for each in opened]


def _table(table: pd.DataFrame) -> str:
    # A pivot names its columns, and the name would head an empty one.
    table = with_headings(table.rename_axis(columns=[None] * table.columns.nlevels))
    return re.sub(
        r"\n +", "\n", table.to_html(index=False, border=0, na_rep="", float_format=readable)
    )


def _show_figure(figure: Figure) -> None:
    """The figure's title becomes a caption in HTML, which can wrap on a phone."""
    caption = layout.take_title(figure)
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
            style.plain_numbers(axis)
    details = {"caption": caption, "width": round(100 * figure.get_figwidth())}
    data = {"image/svg+xml": style.as_svg(figure), "text/plain": caption or "A figure"}
    if layout.can_narrow(figure):
        layout.narrow(figure)
        details["narrow"] = base64.b64encode(style.as_svg(figure).encode()).decode()
    if caption and get_ipython():
        _html(f"<p><b>{escape(caption)}</b></p>", "", metadata=NOTEBOOK_ONLY)
    _display(data, metadata={"image/svg+xml": details})


def end(summary: Summary, sweeps: Iterable[str], folder: Path, command: str) -> None:
    """Display the summary, say which files were written, and say how to get the report."""
    data = {
        "text/html": _in_notebook(macro("findings")(summary)),
        "text/plain": str(summary),
        MIME: {"json": summary.model_dump_json()},
    }
    _display(data, metadata=NOTEBOOK_ONLY)
    stem = Path(os.path.relpath(folder / summary.name))
    written = [f"{stem}{end}" for end in (".json", ".csv", ".md") if Path(f"{stem}{end}").exists()]
    # A front end may not say that a cell was deleted, so the reader must see what is still here.
    held = ", ".join(f"“{name}”" for name in sweeps)
    where = f"Wrote {', '.join(written)}." + (f" The sweeps in them: {held}." if held else "")
    how = " For the HTML report of this run, save the notebook, and in its folder run:"
    html = f"<p>{escape(where + how)}</p><pre>{escape(command)}</pre>"
    if Path(f"{stem}.html").is_file():
        html += f'<p><a href="{quote(stem.as_posix())}.html">Open the last report</a>.</p>'
    if command:
        _html(html, f"{where}{how}\n{command}", metadata=NOTEBOOK_ONLY)
    else:
        _html(f"<p>{escape(where)}</p>", where, metadata=NOTEBOOK_ONLY)
