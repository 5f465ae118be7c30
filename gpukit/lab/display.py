"""This displays an experiment's banner, figures, verdicts and summary in its notebook."""

import base64
import math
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
from matplotlib.collections import PolyCollection
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatterMathtext

from gpukit.plots import narrow, parts, style
from gpukit.report.templating import macro
from gpukit.results.claims import Verdict
from gpukit.results.explanation import Explanation
from gpukit.results.record import Case
from gpukit.results.statistics import readable
from gpukit.results.summary import MIME, Problem, Summary, problems_in
from gpukit.results.timing import NotMeasured
from gpukit.results.timing.display import with_headings

MOST_NUMBERS = 500  # The table under a figure has at most this many rows.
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
    html = f'<div class="gpukit">{macro("evidence")(verdict)}</div>'
    _html(html, f"{verdict}\n{verdict.account}")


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
            if drawn := thing.figure:
                _show_figure(drawn)
            _html(f"<p>{escape(' '.join(thing.sentences) if drawn else thing)}</p>", str(thing))
            return
        thing = getattr(thing, "figure", thing)  # An Axes has one, as do seaborn's grids.
        if isinstance(thing, Figure):
            _show_figure(thing)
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


def _table(table: pd.DataFrame) -> str:
    # A pivot names its columns, and the name would head an empty one.
    table = with_headings(table.rename_axis(columns=[None] * table.columns.nlevels))
    return re.sub(
        r"\n +", "\n", table.to_html(index=False, border=0, na_rep="", float_format=readable)
    )


def _show_figure(figure: Figure) -> None:
    title = figure.get_suptitle() or figure.axes[0].get_title("left") or figure.axes[0].get_title()
    alt = " ".join(title.split()) or "A figure"
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_formatter(), LogFormatterMathtext):
            style.plain_numbers(axis)
    details = {"alt": alt, "width": round(100 * figure.get_figwidth()), "caption": _caption(figure)}
    numbers = parts.numbers_of(figure)
    if not numbers.empty:
        details["numbers"] = _thinned_table(numbers)
    data = {"image/svg+xml": style.as_svg(figure), "text/plain": alt}
    if not numbers.empty:  # It is one of ours, whose layout we know.
        narrow.narrow(figure)
        details["narrow"] = base64.b64encode(style.as_svg(figure).encode()).decode()
    _display(data, metadata={"image/svg+xml": details})


def _caption(figure: Figure) -> str:
    """The title says what a figure shows. The caption says how to read it."""
    if own := figure.get_label():
        return str(own)
    axes = figure.axes[0]
    x, y = (" ".join(label.split()) for label in (axes.get_xlabel(), axes.get_ylabel()))
    has_bars = any(isinstance(each, BarContainer) for each in axes.containers)
    has_named_rows = has_bars or axes.yaxis_inverted()
    text = f"{y} against {x}" if x and y and not has_named_rows else x or y
    if not text:
        return ""
    if "log" in (axes.get_xscale(), axes.get_yscale()):
        text += ", on a logarithmic scale"
    if any(isinstance(each, PolyCollection) for each in axes.collections):
        text += ". A band is the 99% interval"
    if any(
        getattr(each, "has_xerr", 0) or getattr(each, "has_yerr", 0) for each in axes.containers
    ):
        text += ". A whisker is the 99% interval"
    return f"{'Bars of' if has_bars else 'A plot of'} {text}."


def _thinned_table(numbers: pd.DataFrame) -> str:
    if len(numbers) <= MOST_NUMBERS:
        return _table(numbers)
    thinned = numbers[:: math.ceil(len(numbers) / MOST_NUMBERS)]
    return f"<p>{len(thinned):,} of {len(numbers):,} rows, evenly spaced.</p>{_table(thinned)}"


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
    where = f"Wrote {', '.join(written)}." + (f" They hold {held}." if held else "")
    how = " For the HTML report of this run, save the notebook, and in its folder run:"
    html = f"<p>{escape(where + how)}</p><pre>{escape(command)}</pre>"
    if Path(f"{stem}.html").is_file():
        html += f'<p><a href="{quote(stem.as_posix())}.html">Open the last report</a>.</p>'
    if command:
        _html(html, f"{where}{how}\n{command}", metadata=NOTEBOOK_ONLY)
    else:
        _html(f"<p>{escape(where)}</p>", where, metadata=NOTEBOOK_ONLY)
