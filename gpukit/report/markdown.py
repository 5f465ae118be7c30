"""Markdown to paste into a pull request, in which every label stays text."""

import re
from collections.abc import Iterable, Mapping, Sequence

from IPython.display import Markdown

from gpukit.report.templating import render
from gpukit.results.record import Record
from gpukit.results.summary import Summary
from gpukit.results.timing import ARITHMETIC

MOST_ROWS = 24  # A summary with more times than this lists none, so that it stays short.


def as_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", " ".join(text.split()))


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *([*map(as_text, row)] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def differences(aspects: Mapping[str, tuple[str, str]]) -> Markdown:
    """Show the original beside this experiment, with a row of two texts for each aspect."""
    rows = ([aspect, theirs, ours] for aspect, (theirs, ours) in aspects.items())
    return Markdown(table(["What", "The original", "Here"], rows))


def of_run(summary: Summary, record: Record) -> str:
    times = [
        (case.label, row["contender"], str(case[row["contender"]]))
        for case in record.cases
        for row in case.rows()
        if row["contender"] != ARITHMETIC
    ]
    shown = times if len(times) <= MOST_ROWS else []
    return render("summary.md", summary=summary, times=shown, text=as_text, table=table)
