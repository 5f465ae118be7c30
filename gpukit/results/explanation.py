"""Why two contenders differ: first their kernels side by side, and then one cause if there is one.

A false cause is worse than none. So the rules of ``causes.py`` see only a pair of kernels that
accounts for the difference, and never sums over unlike ones.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from html import escape
from typing import Any, NamedTuple

from gpukit.results import causes
from gpukit.results.causes import ENOUGH, Cause, Counts
from gpukit.results.kernels import KernelRun, Match, combined, matched, threads_pct
from gpukit.results.statistics import Estimate, readable

MIN_RATIO = 1.03  # A smaller difference than this is not worth a cause.
SHORT_US = 5  # A kernel that is shorter than this is mostly the cost of starting and ending one.
MAX_UNCOUNTED_SHARE = 0.05  # Kernels without counters may take this share of a group's time.
MIN_OUTSIDE = 0.02  # The time outside kernels gets a row if it differs by this share of the whole.
SHOWN_ROWS = 6
OUTSIDE = "(outside kernels)"
_DRAWN = causes.UNITS | {"threads_pct": "the GPU's room for threads"}
_MIN_DRAWN_PCT = 3


@dataclass(repr=False)
class Explanation:
    headline: str
    rows: list[dict[str, Any]]  # These set the kernels side by side.
    reason: str = ""  # This one sentence gives the cause, or else the kernel that differs.
    sentences: list[str] = field(default_factory=list)  # These are all that follow the table.
    causes: list[str] = field(default_factory=list)  # This has the cause's name, if there is one.
    counters: dict[str, Counts] = field(default_factory=dict)  # The figure draws these.

    def first_rows(self, count: int = SHOWN_ROWS) -> list[dict[str, str]]:
        """Return as text the rows that differ most, either way, in the table's order."""
        largest = sorted(self.rows, key=lambda row: -abs(row["difference (µs)"]))[:count]
        rows = [row for row in self.rows if row in largest]
        columns = [column for column in next(iter(rows), ()) if any(r[column] for r in rows)]
        return [{column: _as_text(column, row[column]) for column in columns} for row in rows]

    @property
    def figure(self) -> Any:
        """The figure shows how busy the two kernels keep each unit, if they were counted."""
        from gpukit.plots import charts

        rows = []
        for unit, label in _DRAWN.items():
            busy = {name: each[unit] for name, each in self.counters.items() if unit in each}
            if busy and (unit == "dram_pct" or max(busy.values()) >= _MIN_DRAWN_PCT):
                rows += [(label.removeprefix("the "), name, pct) for name, pct in busy.items()]
        return charts.utilisation(rows, self.headline) if rows else None

    def _table(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.first_rows())

    def __str__(self) -> str:
        table = self._table().to_string(index=False) if self.rows else ""
        return "\n".join(filter(None, [f"{self.headline}.", table, " ".join(self.sentences)]))

    __repr__ = __str__

    def html(self) -> str:
        """Return all but the figure."""
        table = self._table().to_html(index=False, border=0) if self.rows else ""
        return f"<p>{escape(self.headline)}.</p>{table}<p>{escape(' '.join(self.sentences))}</p>"

    def _repr_html_(self) -> str:
        from gpukit.plots import style

        figure = self.figure
        return self.html() + (style.as_html_image(figure) if figure else "")


def _as_text(column: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if column == "share":
        return f"{round(100 * value)}%"
    return f"{value:,}" if isinstance(value, int) else f"{value:z,.1f}"


class Side(NamedTuple):
    """This is what is known of one of the two contenders."""

    name: str
    us: float
    work: list[KernelRun]  # These are its kernels and copies.
    launched: set[str]  # These functions were launched through gpukit.
    uncounted: str  # This says why, if a kernel has no counters.


class Difference:
    """This sets the slower of two contenders against the faster, kernel by kernel."""

    def __init__(self, slow: Side, fast: Side, speedup: Estimate, sustained: bool) -> None:
        self.slow, self.fast, self.speedup = slow, fast, speedup
        self.slower, self.faster = self.names = slow.name, fast.name
        self.matches = matched(slow.work, fast.work) if slow.work and fast.work else []
        # At the power cap the clock is slower than in a trace, and that would pass for gaps.
        self.outside_us = [
            0.0 if sustained else max(each.us - sum(k.us for k in each.work), 0.0)
            for each in (self.slow, self.fast)
        ]
        self.extra_outside_us = self.outside_us[0] - self.outside_us[1]
        self.us = sum(match.extra_us for match in self.matches) + self.extra_outside_us
        self.has_shares = self.speedup.low > 1 and self.us > 0

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each kernel or pair of kernels, by its share of the difference."""
        rows = []
        for match in self.matches:
            sides = [(each.calls, each.us) if each else (None, None) for each in match]
            rows.append(self._row(match.name, sides, match.extra_us, match.differences(self.names)))
        if rows and abs(self.extra_outside_us) > max(MIN_OUTSIDE * self.slow.us, 1):
            outside = [(None, us) for us in self.outside_us]
            rows.append(self._row(OUTSIDE, outside, self.extra_outside_us, ""))
        return sorted(rows, key=lambda row: -row["difference (µs)"])

    def _row(self, kernel: str, sides: Any, extra_us: float, launch: str) -> dict[str, Any]:
        row: dict[str, Any] = {"kernel": kernel}
        for name, (calls, us) in zip(self.names, sides, strict=True):
            row |= {f"{name}: calls": calls, f"{name}: µs": us}
        share = extra_us / self.us if self.has_shares else None
        return row | {"difference (µs)": extra_us, "share": share, "launch": launch}

    def explain(self, label: str) -> Explanation:
        """``label`` names the case, if the race is in a sweep."""
        found = Explanation(self._headline(), self.rows())
        if not self.matches:
            found.sentences = [f"Their kernels are not known: {self._why_uncounted()}."]
        elif self.has_shares and self._is_worth_a_cause():
            self._find_cause(found)
        found.headline += "".join(f" ({cause})" for cause in found.causes)
        found.headline += f", at {label}" if label else ""
        return found

    def _is_worth_a_cause(self) -> bool:
        """A small part of a long call may have changed much."""
        first = self.matches[0]
        has_changed_much = first.one is not None and first.extra_us > max(first.one.us / 10, 1)
        return has_changed_much or self.speedup.value >= MIN_RATIO

    def _headline(self) -> str:
        speedup = self.speedup
        if speedup.low <= 1:
            return f"{self.faster} over {self.slower} is {speedup.in_words()}"
        takes = f"{self.slower} takes {speedup.value:.2f}× as long as {self.faster}"
        if not speedup.eager:
            return takes
        eager = f"{speedup.eager.value:.2f}×"
        if speedup.eager_differs:
            takes = f"{self.slower} takes {eager} as long as {self.faster} in eager calls"
            return f"{takes}, and {speedup.value:.2f}× on the GPU"
        return f"{takes} on the GPU, and {eager} in eager calls"

    def _find_cause(self, found: Explanation) -> None:
        if cause := self._launches():
            return _give(found, self.slower, cause)
        if self.extra_outside_us >= max(ENOUGH * self.us, self.matches[0].extra_us):
            found.reason = f"Most of the time that {self.slower} loses is outside its kernels."
            return found.sentences.append(found.reason)

        pair = self._accounting_pair()
        changed = [pair] if pair else list(filter(self._has_changed, self.matches))
        slow = [match.one for match in changed if match.one]
        fast = [match.other for match in changed if match.other]
        is_counted = _is_counted(slow) and _is_counted(fast)
        if is_counted and slow and fast:
            for name, counts in zip(self.names, map(combined, (slow, fast)), strict=True):
                found.counters[name] = counts | {"threads_pct": threads_pct(counts)}

        if pair and is_counted:
            if cause := causes.cause_of(slow[0], fast[0], self._is_one_algorithm(slow[0], fast[0])):
                cause = cause if slow[0].is_users else cause._replace(advice="")
                return _give(found, f"In {self.slower}, {slow[0].short_name}", cause)
        elif cause := (self._traffic(slow, fast) if is_counted else None) or self._repeats():
            return _give(found, self.slower, cause)

        if len(self.matches) > 1:
            found.reason = self._first_kernel()
            found.sentences.append(found.reason)
        if found.counters:
            found.sentences += self._largest_differences(*found.counters.values())
        elif not all(each.is_copy or each.counters for each in slow + fast):
            why = self._why_uncounted()
            found.sentences.append(f"Without counters there is no telling why: {why}.")
        return None

    def _has_changed(self, match: Match) -> bool:
        """The same launch is changed if its time is, as it is by other data or other code."""
        return not match.is_same_launch or abs(match.extra_us) > 0.1 * self.us

    def _accounting_pair(self) -> Match | None:
        """Return the first match, unless its work may have moved to or from other kernels."""
        first, *others = self.matches
        if not all(first) or _is_repeat(first) or first.extra_us < ENOUGH * self.us:
            return None
        moved_us = sum(abs(each.extra_us) for each in others if not all(each) or each.extra_us < 0)
        return first if moved_us < ENOUGH * first.extra_us else None

    def _is_one_algorithm(self, slow: KernelRun, fast: KernelRun) -> bool:
        """A library chooses among algorithms by name. Kernels that are written by hand may not."""
        launched = self.slow.launched | self.fast.launched
        by_hand = all(each.is_users or each.function in launched for each in (slow, fast))
        return by_hand or slow.name == fast.name

    def _launches(self) -> Cause | None:
        """Launches cost the gaps between them, and the whole time of those that are short."""
        mine, theirs = (sum(k.calls for k in each.work) for each in (self.slow, self.fast))
        short_us, their_short_us = (
            sum(k.us for k in each.work if k.us < SHORT_US * k.calls)
            for each in (self.slow, self.fast)
        )
        us = min(short_us - their_short_us + self.extra_outside_us, SHORT_US * (mine - theirs))
        if mine < 1.2 * theirs or us < ENOUGH * self.us:
            return None
        return Cause("launches", f"makes {mine:,} launches against {theirs:,}")

    def _traffic(self, slow: list[KernelRun], fast: list[KernelRun]) -> Cause | None:
        us, sentence = _extra_traffic(slow, fast) or (0, "")
        return Cause("extra traffic", sentence) if us >= ENOUGH * self.us else None

    def _repeats(self) -> Cause | None:
        repeats = list(filter(_is_repeat, self.matches))
        us = sum(match.extra_us for match in repeats)
        calls = sum(one.calls - other.calls for one, other in repeats if one and other)
        times = "once more" if calls == 1 else f"{calls:,} more times"
        sentence = f"runs the same kernels {times}, which takes {readable(us)} µs"
        return Cause("repeated kernels", sentence) if us >= ENOUGH * self.us else None

    def _first_kernel(self) -> str:
        first = self.matches[0]
        us = f"{readable(first.extra_us)} µs"
        if not first.other:
            return f"Only {self.slower} runs {first.name}, which takes {us}."
        mine, *theirs = first.names
        than = f" than {theirs[0]} does in {self.faster}" if theirs else ""
        return f"In {self.slower}, {mine} takes {us} longer{than}."

    def _why_uncounted(self) -> str:
        if why := self.slow.uncounted or self.fast.uncounted:
            return why.rstrip(".?")
        if all(any(each.counters for each in side.work) for side in (self.slow, self.fast)):
            return "it makes too many launches to count"
        return "none were recorded"

    def _largest_differences(self, slow: Counts, fast: Counts) -> list[str]:
        sentences = ["No counter is worse by a tenth, so they do not tell why."]
        if largest := "; ".join(_worst_counters(slow, fast)):
            sentences = [f"No rule names a cause. {self.slower} differs most in these: {largest}."]
        if "l2_sectors" not in slow.keys() & fast.keys():
            sentences.append("Those of L2 and DRAM are left out, as the GPU may be shared.")
        return sentences


def _give(found: Explanation, subject: str, cause: Cause) -> None:
    found.causes = [cause.name]
    found.reason = f"{subject} {cause.sentence}."
    found.sentences = [found.reason, *[f"Try {cause.advice}."] * bool(cause.advice)]


def _is_counted(kernels: list[KernelRun]) -> bool:
    uncounted_us = sum(each.us for each in kernels if not each.counters)
    return uncounted_us <= MAX_UNCOUNTED_SHARE * sum(each.us for each in kernels)


def _is_repeat(match: Match) -> bool:
    """Say whether the first makes the same launch more often, and each takes about as long."""
    one, other = match
    if not (one and other and match.is_same_launch and one.calls > other.calls):
        return False
    return 0.75 * other.us / other.calls < one.us / one.calls < other.us / other.calls / 0.75


def _extra_traffic(slower: Sequence[KernelRun], faster: Sequence[KernelRun]) -> causes.Found:
    """Bytes are all that can be added up over unlike kernels. They cost time where DRAM binds."""
    with suppress(KeyError):
        mine, theirs = (
            causes.dram_bytes(combined(each)) if each else 0 for each in (slower, faster)
        )
        bound = [each for each in slower if (each.counters or {})["dram_pct"] >= causes.BUSY]
        if bound and mine > theirs:
            share = min((mine - theirs) / causes.dram_bytes(combined(bound)), 1)
            return share * sum(each.us for each in bound), (
                f"moves {readable((mine - theirs) / 1e6)} MB more to and from DRAM"
            )
    return None


def _worst_counters(slower: Counts, faster: Counts) -> list[str]:
    """Describe the counters in which the slower is worse by most, leaving out the negligible."""
    worse = {}
    for name in slower.keys() & faster.keys() - {"thread_instructions", "threads_pct"}:
        mine, theirs = slower[name], faster[name]
        if name in ("occupancy_pct", "multiprocessors_pct", "active_threads"):
            worse[name] = causes.ratio(theirs, mine)
        elif name.endswith("_pct"):  # How busy a unit is follows from the others.
            if name.startswith("stall") and mine > theirs + 10:
                worse[name] = causes.ratio(mine, theirs)
        elif name == "shared_accesses" and causes.shared_share_of_l1(slower) < 0.1:
            continue  # A kernel that has no shared memory still counts a few for each warp.
        elif name.startswith("sectors_per") or mine > slower.get("instructions", 0) / 100:
            worse[name] = causes.ratio(mine, theirs)
    chosen = sorted((n for n in worse if worse[n] >= 1.1), key=lambda n: (-worse[n], n))[:3]
    return [f"{name} {readable(slower[name])} against {readable(faster[name])}" for name in chosen]
