"""What a finished experiment hands over: its summary, CSV and Markdown, and how to repeat it."""

import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import pandas as pd

from gpukit import files
from gpukit.device.current import emulator_requested
from gpukit.errors import UsageError
from gpukit.parameters import PATHS
from gpukit.paths import without_passwords
from gpukit.report import comment
from gpukit.results.record import Case, Record
from gpukit.results.summary import NO_CHANGE, Problem, Summary, problems_in
from gpukit.results.sweep import beside


def summarise(record: Record, notices: list[Problem], **found: Any) -> Summary:
    """``found`` has the fields of a summary that do not follow from the record."""
    if record.no_change:
        detail = f"raced a revision against itself: {record.no_change}."
        notices = [Problem(contender="This run", outcome=NO_CHANGE, detail=detail), *notices]
    results = [case[name].result for case in record.cases for name in case.contenders]
    observed = any(case.observation for case in record.cases)
    is_untimed = not any(t.samples for case in record.cases for t in case.timings.values())
    all_right = ""
    if is_untimed and set(results) - {""} == {"right"}:
        cases = "the one case" if len(record.cases) == 1 else f"all {len(record.cases)} cases"
        all_right = f"Every contender that ran is right, in {cases}."
    return Summary(
        all_right=all_right,
        name=record.notebook,
        machine=record.machine,
        measured=record.created,
        sources=[label for label, digest in record.sources.items() if digest],
        private=[label for label, digest in record.sources.items() if not digest],
        revisions=record.revisions,
        diff=record.diff,
        conditions=_conditions(record),
        sanitizer=record.sanitizer,
        problems=notices + problems_in(record.cases),
        nothing_ran=bool(record.cases) and not any(results) and not observed,
        untimed=_untimed(record),
        **found,
    )


def require_nothing_to_lose(folder: Path, name: str) -> None:
    """Refuse to let the empty table of a run with no case take the place of a full one."""
    table = folder / f"{name}.csv"
    if table.is_file() and len(table.read_bytes().splitlines()) > 1:
        raise UsageError(
            f"Nothing was written: this run has no case, and would replace the results in "
            f"{table.name}. Run the cells of its sweeps first."
        )


def write(summary: Summary, record: Record, folder: Path, command: str) -> None:
    files.write_atomically(folder / f"{record.notebook}.csv", as_csv(record))
    files.write_atomically(
        folder / f"{record.notebook}.md", comment.of_run(summary, record, command)
    )


def as_csv(record: Record) -> str:
    rows = [
        beside(
            case,
            {"sweep": case.sweep, **row, "gpu": record.machine.gpu},
            as_cell=lambda value: value,
        )
        for case in record.cases
        for row in case.rows()
    ]
    # A row starts with its case's parameters, and "sweep" is the first key after them.
    parameters = [key for row in rows for key in takewhile(lambda key: key != "sweep", row)]
    columns = list(dict.fromkeys(["sweep", *parameters, *(key for row in rows for key in row)]))
    cells = [[_cell(row.get(column)) for column in columns] for row in rows]
    table = pd.DataFrame(cells, columns=[_cell(column) for column in columns], dtype=object)
    return str(table.to_csv(index=False))


def _cell(value: Any) -> Any:
    """A leading quote keeps a spreadsheet from taking text for a formula."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def _conditions(record: Record) -> str:
    seen = [case.conditions for case in record.cases if case.conditions]
    if not seen:
        return "not reported by NVML"
    parts = []
    if clocks := [each.sm_mhz for each in seen if each.sm_mhz]:
        parts.append(" to ".join(map(str, sorted({min(clocks), max(clocks)}))) + " MHz")
    if temperatures := [each.celsius for each in seen if each.celsius]:
        parts.append(f"up to {max(temperatures)} °C")
    if sustained := sum(each.sustained for each in seen):
        parts.append(f"sustained use at the power cap in {sustained} of {len(seen)} cases")
    seen_passing = [each for each in seen if not each.sustained]
    reasons = sorted({reason for each in seen_passing for reason in each.throttled})
    throttling = "no throttling"
    if reasons:
        throttled = sum(bool(each.throttled) for each in seen_passing)
        dropped = sum(each.dropped_rounds for each in seen)
        throttling = (
            f"throttled in {throttled} of {len(seen)} cases "
            f"({', '.join(reasons)}; {dropped} rounds dropped)"
        )
    others = max(each.other_processes for each in seen)
    return ", ".join([*parts, throttling, f"other processes on the GPU: {others}"])


def _untimed(record: Record) -> list[str]:
    """Give one line for each reason. Reasons that differ only in numbers are one."""
    groups: dict[tuple[str, str], list[tuple[Case, str]]] = defaultdict(list)
    for case in record.cases:
        for name, timing in case.timings.items():
            if timing.status in ("unavailable", "skipped"):
                groups[timing.status, re.sub(r"[\d.,]+", "", timing.note)].append((case, name))
    lines = []
    for (status, _), found in groups.items():
        names = ", ".join(dict.fromkeys(name for _, name in found))
        count = len({case.key for case, _ in found})
        first, name = found[0]
        place = ", ".join(filter(None, [first.sweep, first.label]))
        lines.append(
            f"{names}: {status} in {count} of the cases, first in {place}: {first[name].note}"
        )
    return lines


def to_measure_again(notebook: str, parameters: Mapping[str, Any]) -> str:
    """Return the command for a comment. ``parameters`` are as the record has them."""
    settings = [word for key, value in parameters.items() for word in _setting(key, value)]
    return shlex.join(["gpukit", "run", notebook, *settings])


def to_report(notebook: Path, folder: Path, parameters: Mapping[str, Any]) -> str:
    """Return the command that writes a run's report into ``folder``.

    It is to be run in the notebook's own folder, and its paths start there.
    """
    is_bundled = not notebook.exists() and (files.NOTEBOOKS / notebook.name).exists()
    words = ["gpukit", "run", notebook.stem if is_bundled else notebook.name]
    if emulator_requested() and "record" not in parameters:
        words = ["env", "GPUKIT_DEVICE=emulator", *words]
    words += ["--out", os.path.relpath(folder, notebook.parent)]
    for key, value in parameters.items():
        value = os.path.relpath(value, notebook.parent) if key in PATHS and value else value
        words += ["--source", value] if key == "source" else _setting(key, value)
    return shlex.join(words)


def _setting(key: str, value: Any) -> list[str]:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return ["-p", key, without_passwords(text)]
