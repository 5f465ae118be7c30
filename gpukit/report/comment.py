"""The comment for a pull request, which sets each contender of a small run against the first."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpukit.report import as_text, render, table
from gpukit.results.record import Case, Record
from gpukit.results.statistics import Estimate, readable, simultaneous
from gpukit.results.summary import Summary
from gpukit.results.timing import NotMeasured, Timing

MAX_ROWS = 40  # A run with more pairs than this lists none, so that its comment stays short.
MAX_EXPLAINED = 4
MAX_KERNELS = 3
SLOWER_EAGER = 1.1  # A host is noisy, so eager calls must surely take this many times as long.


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


def pairs_in(cases: Sequence[Case], has_answer: bool = False) -> list[Pair]:
    """The baseline is the contender called "before", or else the first.

    A study of many cases, or of several sweeps with an answer of its own, is left to its report.
    """
    pairs = []
    for case in cases:
        names = case.contenders
        baseline = "before" if "before" in names else next(iter(names), "")
        pairs += [Pair(case, baseline, name) for name in names if name != baseline or not names[1:]]
    is_a_change = all("before" in pair.case.contenders for pair in pairs)
    is_a_study = len(pairs) > MAX_ROWS or (has_answer and len({case.sweep for case in cases}) > 1)
    return pairs if is_a_change or not is_a_study else []


def to_explain(pairs: Sequence[Pair]) -> list[Pair]:
    """Choose the pair that got slower by most, and each contender's pair that takes longest."""
    timed = [pair for pair in pairs if pair.speedup and pair.name != pair.baseline]
    timed.sort(key=lambda pair: pair.case[pair.baseline].time.value)
    longest = {(pair.case.sweep, pair.name): pair for pair in timed}
    chosen = [*_slower(timed)[:1], *longest.values()]
    return list({(pair.case.key, pair.name): pair for pair in chosen}.values())[:MAX_EXPLAINED]


def of_run(summary: Summary, record: Record, command: str) -> str:
    pairs = pairs_in(record.cases, bool(summary.reply))
    several_sweeps = len({pair.case.sweep for pair in pairs}) > 1
    functions = (pair.case[n].function for pair in pairs for n in (pair.baseline, pair.name))
    return render(
        "summary.md",
        summary=summary,
        slower=[_loss(pair, several_sweeps) for pair in _slower(pairs)],
        functions=list(dict.fromkeys(filter(None, functions))),
        tables=list(_tables(pairs, several_sweeps)) if len(pairs) <= MAX_ROWS else [],
        notes=list(dict.fromkeys(_notes(pairs))),
        explanations=[_explanation(pair) for pair in to_explain(pairs)],
        command=command,
        text=as_text,
    )


def _slower(pairs: Sequence[Pair]) -> list[Pair]:
    """Return the pairs that lost, the worst first. Of many that are alike, none does by luck."""
    timed = [(pair, s) for pair in pairs if pair.name != pair.baseline and (s := pair.speedup)]
    if not timed:
        return []
    _, _, highs = simultaneous([speedup for _, speedup in timed]).T
    _, _, eager_highs = simultaneous([speedup.eager or speedup for _, speedup in timed]).T
    is_slower = (highs < 1) | (eager_highs < 1 / SLOWER_EAGER)
    lost = sorted(itertools.compress(timed, is_slower), key=lambda each: _worst(each[1]))
    return [pair for pair, _ in lost]


def _worst(speedup: Estimate) -> float:
    return min(speedup.value, (speedup.eager or speedup).value)


def _explanation(pair: Pair) -> str:
    found = pair.case.explain_as_recorded(pair.name, pair.baseline)
    rows = found.first_rows(MAX_KERNELS)
    kernels = table([*map(as_text, rows[0])], ([*row.values()] for row in rows)) if rows else ""
    parts = [as_text(f"{found.headline}."), kernels.strip(), as_text(" ".join(found.sentences))]
    return "\n\n".join(filter(None, parts))


def _label(case: Case, with_sweep: bool) -> str:
    return ", ".join(filter(None, [case.sweep if with_sweep else "", case.label])) or case.sweep


def _loss(pair: Pair, with_sweep: bool) -> str:
    ratio = pair.case.speedup(pair.baseline, pair.name)
    subject = f"at {_label(pair.case, with_sweep)}, {pair.name}"
    if ratio.eager:
        return f"{subject}'s time over {pair.baseline}'s is {ratio}"
    if ratio.value >= 2:
        times, least, most = (f"{each:.2f}×" for each in ratio)
        return f"{subject} takes {times} as long as {pair.baseline} [{least}, {most}]"
    more, least, most = (f"{each - 1:.1%}" for each in ratio)
    return f"{subject} takes {more} longer than {pair.baseline} [{least}, {most}]"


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
    speedup = pair.speedup
    peaks = [case[each].peak_bytes or 0 for each in both]
    memory = " → ".join(readable(each / 1e6) for each in peaks) if speedup and all(peaks) else ""
    has_limit = speedup and not any(math.isnan(shares[each]) for each in both)
    return {
        "Case": _label(case, with_sweep),
        "Inputs": case.inputs or "",
        **{f"Time of {n}": _time(case, n, timing) for n, timing in case.alike(*both).items()},
        "Speed-up [99% interval]": speedup.in_words() if speedup and name != baseline else "",
        "Peak memory (MB)": memory,
        "Relative error": "" if error is None else f"{error:.2g}",
        "Share of the limit": " → ".join(f"{shares[n]:.0%}" for n in both) if has_limit else "",
    }


def _time(case: Case, name: str, timing: Timing) -> str:
    return f"{timing.time.value:,.2f} µs" if case.timed(name) else timing.shown_status


def _notes(pairs: Sequence[Pair]) -> Iterator[str]:
    """A problem's note is given with it. These are the remarks on contenders that are right."""
    for case, *names in pairs:
        yield from (f"At {case.label}, {each}." for each in case.caveats(*names) if case.label)
        for name in names:
            notes = case[name].note.split("; ") if case[name].result == "right" else []
            yield from (f"{name}: {note}." for note in notes if note)
