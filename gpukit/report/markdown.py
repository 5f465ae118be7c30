"""Markdown to paste into a pull request, in which every label stays text."""

import re
from collections.abc import Iterable, Sequence

from gpukit.results.record import Record
from gpukit.results.summary import Summary

MOST_ROWS = 24  # of times, past which a summary is no longer short


def as_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$@#])", r"\\\1", " ".join(text.split()))


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *([*map(as_text, row)] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def of_run(summary: Summary, record: Record) -> str:
    parts = [f"### {as_text(summary.name)}\n"]
    parts += [f"**{each.outcome.upper()}**: {as_text(str(each))}\n" for each in summary.problems]
    parts.append(f"{as_text(summary.banner)}\n")
    if summary.verdicts:
        rows = [
            (v.claim, v.claimed, v.found, "; ".join([v.outcome, *v.caveats]))
            for v in summary.verdicts
        ]
        parts.append(table(["Claim", "Claimed", "Measured, with 99% interval", "Verdict"], rows))
    times = [
        (case.label, row["contender"], str(case[row["contender"]]))
        for case in record.cases
        for row in case.rows()
    ]
    if 0 < len(times) <= MOST_ROWS:
        parts.append(table(["Case", "Contender", "Median time"], times))
    else:
        parts += [f"- {as_text(line)}" for line in summary.untimed]
    return "\n".join(parts)
