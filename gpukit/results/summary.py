"""A summary is what a finished notebook tells its report and the index page."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydantic import BaseModel

from gpukit.results.claims import Target, Verdict
from gpukit.results.record import Case, Machine, Revision
from gpukit.results.timing import Timing

MIME = "application/vnd.gpukit.summary+json"
# These are problems of a whole sweep or run, and not of one contender.
EDITED = "edited"
NO_CHANGE = "no change"


class Standing(BaseModel):
    """This says how a contender does against each case's fastest peer and the copy limit."""

    text: str
    reason: str = ""  # This says why there are no figures, if there are none.
    cases: int = 0
    over_peer: float = 0  # This is the geometric mean of the speed-ups.
    median_over_peer: float = 0
    least_over_peer: float = 0
    peers: list[str] = []  # Each of these was timed in some case.
    losses: int = 0  # A peer is measurably faster in this many cases.
    of_limit: float | None = None  # This is the median share of the copy limit.
    least_of_limit: float | None = None


class Problem(BaseModel):
    """This says that a contender is wrong, failed, unchecked or in doubt in some of the cases."""

    contender: str
    outcome: str
    detail: str
    output: str = ""  # These are a compiler's lines, unless an earlier problem has the same.
    on_purpose: bool = False

    def __str__(self) -> str:
        return f"{self.contender} {self.detail}"

    @property
    def in_full(self) -> str:
        return f"{self}\n{self.output}".strip()


def problems_in(cases: Iterable[Case]) -> list[Problem]:
    """Return a problem for each contender and outcome, the gravest first and the expected last."""
    groups = defaultdict(list)
    for case in cases:
        for name, timing in case.problems().items():
            if timing.result != "right":
                on_purpose = timing.on_purpose and timing.result == "wrong"
                groups[name, timing.result, on_purpose].append((case, timing))
            if timing.doubt:
                groups[name, "in doubt", False].append((case, timing))
    problems: list[Problem] = []
    for (name, outcome, on_purpose), found in groups.items():
        detail, _, output = _detail(outcome, found).partition("\n")
        problem = Problem(contender=name, outcome=outcome, detail=detail, on_purpose=on_purpose)
        if all(output != earlier.output for earlier in problems):
            problem.output = output
        else:
            problem.detail = detail.removesuffix(":")
        problems.append(problem)
    order = ["wrong", "failed", "unchecked", "in doubt"]
    return sorted(problems, key=lambda each: (each.on_purpose, order.index(each.outcome)))


def _detail(outcome: str, found: list[tuple[Case, Timing]]) -> str:
    """Write what follows the contender's name, as in "is wrong in sizes, n 4: ..."."""
    case, timing = found[0]
    what = "failed" if outcome == "failed" else f"is {outcome}"
    where = f"in {len(found)} cases, first in" if len(found) > 1 else "in"
    place = ", ".join(part for part in (case.sweep, case.label) if part)
    why = timing.doubt if outcome == "in doubt" else timing.note
    return f"{what} {where} {place}: {why or 'no check is recorded'}"


class Summary(BaseModel):
    name: str
    title: str = ""
    project: str = ""  # The discussion took place in this project, at ``link``.
    link: str = ""
    reply: str = ""  # These sentences answer it, if the notebook has worked them out.
    main: int = 0  # This is the place of the main claim among the verdicts.
    all_right: str = ""  # A run that times nothing says here that its results were right.
    banner: str  # This says where the times came from.
    machine: Machine
    measured: datetime
    parameters: dict[str, Any]
    problems: list[Problem] = []
    verdicts: list[Verdict]
    targets: list[Target]
    standings: list[Standing] = []
    sources: list[str]
    private: list[str] = []  # Git ignores these sources, so they are named and never shown.
    revisions: list[Revision] = []
    diff: str = ""
    conditions: str
    sanitizer: str = ""  # This says what compute-sanitizer found, or why it did not run.
    nothing_ran: bool = False  # The run has cases, but no contender of theirs could run.
    untimed: list[str]  # Each line names a contender that could not run here, and says why.

    @property
    def tally(self) -> str:
        counts = Counter(verdict.outcome for verdict in self.verdicts).most_common()
        return ", ".join(f"{count} {outcome}" for outcome, count in counts) or "no claims"

    @property
    def answer(self) -> str:
        """The answer is the notebook's own, or else says how the claims fared."""
        if self.reply or self.all_right or not self.verdicts:
            return self.reply or self.all_right
        first = self.main_verdict
        claim = self.main_claim.removesuffix(".")
        text = f"“{claim}”: {first.outcome}"
        if first.measured:
            text += f". On {first.measured_on} it is {first.number}"
        if len(self.verdicts) > 1:
            return f"{text}. Of all {len(self.verdicts)} claims: {self.tally}."
        return f"{text}."

    @property
    def main_verdict(self) -> Verdict:
        return self.verdicts[self.main]

    @property
    def main_claim(self) -> str:
        """This is the main claim's text, without its number."""
        return re.sub(r"^\d+[a-z]?\. ", "", self.main_verdict.claim)

    def __str__(self) -> str:
        lines = []
        for problem in self.problems:
            heading = "Expected" if problem.on_purpose else problem.outcome.upper()
            lines.append(f"{heading}: {problem.in_full}")
        if self.nothing_ran:
            lines.append("UNCHECKED: no contender could run here.")
        lines += filter(None, [self.all_right, self.banner, self.reply])
        for verdict in self.verdicts:
            lines += [f"  {verdict}", f"  {'':<20}  {verdict.account}"]
        lines += [f"  {each.outcome:<20}  {each.text}: {each.reached}" for each in self.targets]
        return "\n".join(lines)

    @property
    def sound(self) -> bool:
        """A run is sound if every contender that ran is right, but for those known to be wrong."""
        excused = (
            each.on_purpose or each.outcome in ("in doubt", EDITED) for each in self.problems
        )
        return all(excused) and not self.nothing_ran
