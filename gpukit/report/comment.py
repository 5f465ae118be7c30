"""The comment for a pull request, which sets each contender of a small run against the first."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpukit.report.templating import as_text, render, table
from gpukit.results.record import Case, Record
from gpukit.results.statistics import Estimate
from gpukit.results.summary import Summary
from gpukit.results.timing import NotMeasured, Timing

MAX_ROWS = 40  # A run with more pairs than this lists none, so that its comment stays short.
MAX_EXPLAINED = 4


class Pair(NamedTuple):
    """A pair is one contender and its baseline, in one case."""

    case: Case
    baseline: str
    name: str

    @property
    def speedup(self) -> Estimate | None:
        try:
            return self.case.speedup(self.name, self.baseline)
        except NotMeasured:
            return None

    @property
    def is_slower(self) -> bool:
        return self.speedup is not None and self.speedup.high < 1


def pairs_in(cases: Sequence[Case]) -> list[Pair]:
    """The baseline is the contender called "before", or else the first."""
    pairs = []
    for case in cases:
        names = case.contenders
        baseline = "before" if "before" in names else next(iter(names), "")
        pairs += [Pair(case, baseline, name) for name in names if name != baseline or not names[1:]]
    is_a_change = all("before" in pair.case.contenders for pair in pairs)
    return pairs if is_a_change or len(pairs) <= MAX_ROWS else []


def to_explain(cases: Sequence[Case]) -> list[Pair]:
    """Choose the pair that got slower by most, and each contender's pair that takes longest."""
    timed = [pair for pair in pairs_in(cases) if pair.speedup and pair.name != pair.baseline]
    timed.sort(key=lambda pair: pair.case[pair.baseline].time.value)
    longest = {(pair.case.sweep, pair.name): pair for pair in timed}
    chosen = [*_slower(timed)[:1], *longest.values()]
    return list({(pair.case.key, pair.name): pair for pair in chosen}.values())[:MAX_EXPLAINED]


def of_run(summary: Summary, record: Record, command: str) -> str:
    pairs = pairs_in(record.cases)
    several_sweeps = len({pair.case.sweep for pair in pairs}) > 1
    functions = (pair.case[n].function for pair in pairs for n in (pair.baseline, pair.name))
    return render(
        "summary.md",
        summary=summary,
        slower=[_loss(pair, several_sweeps) for pair in _slower(pairs)],
        functions=list(dict.fromkeys(filter(None, functions))),
        tables=list(_tables(pairs, several_sweeps)) if len(pairs) <= MAX_ROWS else [],
        notes=list(dict.fromkeys(_notes(pairs))),
        explanations=[Case.explain(p.case, p.name, p.baseline) for p in to_explain(record.cases)],
        command=command,
        text=as_text,
    )


def _slower(pairs: Sequence[Pair]) -> list[Pair]:
    return sorted((pair for pair in pairs if pair.is_slower), key=lambda pair: pair.speedup or ())


def _label(case: Case, with_sweep: bool) -> str:
    return ", ".join(filter(None, [case.sweep if with_sweep else "", case.label])) or case.sweep


def _loss(pair: Pair, with_sweep: bool) -> str:
    ratio = pair.case.speedup(pair.baseline, pair.name)
    takes = f"at {_label(pair.case, with_sweep)}, {pair.name} takes"
    if ratio.value >= 2:
        times, least, most = (f"{each:.2f}×" for each in ratio)
        return f"{takes} {times} as long as {pair.baseline} [{least}, {most}]"
    more, least, most = (f"{each - 1:.1%}" for each in ratio)
    return f"{takes} {more} longer than {pair.baseline} [{least}, {most}]"


def _tables(pairs: Sequence[Pair], with_sweep: bool) -> Iterator[str]:
    for baseline, name in dict.fromkeys((pair.baseline, pair.name) for pair in pairs):
        chosen = [pair for pair in pairs if (pair.baseline, pair.name) == (baseline, name)]
        rows = [_row(pair, with_sweep) for pair in chosen]
        columns = [column for column in rows[0] if any(row[column] for row in rows)]
        yield table([*map(as_text, columns)], ([row[column] for column in columns] for row in rows))


def _row(pair: Pair, with_sweep: bool) -> dict[str, str]:
    case, baseline, name = pair
    shares = {row["contender"]: row.get("of_limit", math.nan) for row in case.rows()}
    both = list(dict.fromkeys([baseline, name]))
    error = case[name].error
    limit = " → ".join(f"{shares[each]:.0%}" for each in both) if pair.speedup else ""
    return {
        "Case": _label(case, with_sweep),
        "Inputs": case.inputs or "",
        **{f"Time of {n}": _time(case, n, timing) for n, timing in case.alike(*both).items()},
        "Speed-up [99% interval]": str(pair.speedup or "") if name != baseline else "",
        "Relative error": "" if error is None else f"{error:.2g}",
        "Share of the limit": "" if "nan" in limit else limit,
    }


def _time(case: Case, name: str, timing: Timing) -> str:
    return f"{timing.time.value:,.2f} µs" if case.timed(name) else timing.shown_status


def _notes(pairs: Sequence[Pair]) -> Iterator[str]:
    """A problem's note is given with it. These are the remarks on contenders that are right."""
    for case, *names in pairs:
        yield from (f"At {case.label}, {each}." for each in case.caveats(*names) if case.label)
        for name in names:
            notes = case[name].note.split("; ") if case[name].result == "right" else []
            yield from (f"{name}: {n}." for n in notes if n and "held to its result" not in n)
