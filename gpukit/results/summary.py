"""What a finished notebook tells its report and the index page."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from gpukit.results.claims import Target, Verdict
from gpukit.results.record import Case, Machine, Revision

MIME = "application/vnd.gpukit.summary+json"
# These are problems of a whole sweep or run, and not of one contender.
EDITED, NO_CHANGE = "edited", "no change"


class Standing(BaseModel):
    """A contender over some cases, against each one's fastest peer and the copy limit."""

    text: str
    reason: str = ""  # why there are no figures, if there are none
    cases: int = 0
    over_peer: float = 0  # a geometric mean
    least_over_peer: float = 0
    losses: int = 0  # cases in which a peer is measurably faster
    of_limit: float | None = None  # a median
    least_of_limit: float | None = None


class Problem(BaseModel):
    """A contender that is wrong, failed, unchecked or in doubt, in some of the cases."""

    contender: str
    outcome: str
    detail: str
    on_purpose: bool = False

    def __str__(self) -> str:
        return f"{self.contender} {self.detail}"


def problems_in(cases: Iterable[Case]) -> list[Problem]:
    groups = defaultdict(list)
    for case in cases:
        for name, timing in case.problems().items():
            kinds = [timing.result] * (timing.result != "right") + ["in doubt"] * bool(timing.doubt)
            for kind in kinds:
                groups[timing.on_purpose and kind == "wrong", kind, name].append((case, timing))
    order, found = ["wrong", "failed", "unchecked", "in doubt"], []
    for on_purpose, kind, name in sorted(groups, key=lambda key: (key[0], order.index(key[1]))):
        (case, timing), *others = groups[on_purpose, kind, name]
        what = ("" if kind == "failed" else "is ") + kind
        where = f"in {len(others) + 1} cases, first in" if others else "in"
        place = ", ".join(filter(None, [case.sweep, case.label]))
        why = timing.doubt if kind == "in doubt" else timing.note or "no check is recorded"
        detail = f"{what} {where} {place}: {why}"
        found.append(Problem(contender=name, outcome=kind, detail=detail, on_purpose=on_purpose))
    return found


class Summary(BaseModel):
    name: str
    title: str = ""
    question: str = ""  # its first paragraph
    banner: str  # where the times came from
    machine: Machine
    measured: datetime
    parameters: dict[str, Any]
    problems: list[Problem] = []
    verdicts: list[Verdict]
    targets: list[Target]
    standings: list[Standing] = []
    sources: list[str]
    private: list[str] = []  # sources that git ignores, which are named and never shown
    revisions: list[Revision] = []
    diff: str = ""
    conditions: str
    nothing_ran: bool = False  # of the contenders that it has
    untimed: list[str]  # contenders that could not run here, and why

    @property
    def tally(self) -> str:
        counts = Counter(verdict.outcome for verdict in self.verdicts).most_common()
        return ", ".join(f"{count} {outcome}" for outcome, count in counts) or "no claims"

    @property
    def answer(self) -> str:
        """How the claims fared, and the first of them in particular."""
        if not self.verdicts:
            return ""
        first, count = self.verdicts[0], len(self.verdicts)
        claim = re.sub(r"^\d+[a-z]?\. ", "", first.claim).removesuffix(".")
        text = f"“{claim}”, claimed on {first.claimed_on}: {first.outcome}"
        if first.measured:
            text += f", at {first.found.partition(' ')[0]} on {first.measured_on}"
        return f"{text}." + f" Of all {count} claims: {self.tally}." * (count > 1)

    @property
    def standing_sentence(self) -> str:
        ranked = [f"{s.over_peer:.2f}× ({s.text})" for s in self.standings if not s.reason]
        return f"Over the fastest peer, ours runs at {', '.join(ranked)}." * bool(ranked)

    def __str__(self) -> str:
        lines = [f"{'Expected' if p.on_purpose else p.outcome.upper()}: {p}" for p in self.problems]
        lines += ["UNCHECKED: no contender could run here."] * self.nothing_ran
        lines.append(self.banner)
        for verdict in self.verdicts:
            lines += [f"  {verdict}", f"  {'':<20}  {verdict.account}"]
        lines += [f"  {each.outcome:<20}  {each.text}: {each.reached}" for each in self.targets]
        return "\n".join(lines)

    @property
    def sound(self) -> bool:
        """Whether every contender that ran is right, but for those known to be wrong."""
        excused = (
            each.on_purpose or each.outcome in ("in doubt", EDITED) for each in self.problems
        )
        return all(excused) and not self.nothing_ran
