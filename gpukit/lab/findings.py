"""Keeping an experiment's findings, and telling whether each is still about the code it names.

A finding belongs to the cell that made it, and goes when that cell is run again or deleted. It is
out of date once its set-up, a kernel that it launched or a module of the user's has changed.
"""

import inspect
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpukit import code_digest, digests
from gpukit.lab import cells
from gpukit.lab.cells import Cell
from gpukit.lab.request import LiveCase, Provenance
from gpukit.paths import label_of
from gpukit.results.timing import NotMeasured, Reads, is_collecting

# This gives a digest of what a finding would be made from if it were made now.
Digest = Callable[[], str]


@dataclass(eq=False)
class Finding:
    kind: str  # It is an experiment, a sweep, an observation, a claim, a target, and so on.
    name: str
    cell: Cell
    value: Any = None
    cases: list[LiveCase] = field(default_factory=list)
    provenance: Provenance = field(default_factory=Provenance)
    rests_on: list["Finding"] = field(default_factory=list)
    code: Digest = str
    first_code: str = ""  # This is what ``code`` gave when the finding was made.
    stale: str = ""  # This says why it is out of date, where that does not show in its files.
    newer_kernel: tuple[str, str] | None = None  # This name now stands for this machine code.
    owner: "Findings | None" = None
    definers: dict[str, str] = field(default_factory=dict)  # These cells gave it its globals.
    since: int = 0  # The experiment's own cell had last run at this count.
    _said: tuple[int, str] | None = None

    def __str__(self) -> str:
        return f"the {self.kind} “{self.name}”"

    @property
    def out_of_date(self) -> str:
        """Say why the finding is out of date, or return nothing if it is current."""
        if self.stale:
            return self.stale
        if edited := digests.changed(self.provenance.modules):
            return (
                f"{label_of(edited[0])} has changed since it was imported (restart the kernel to "
                "import it again, unless %autoreload does)"
            )
        if edited := self.provenance.made.changed():
            return f"{label_of(edited[0])} has changed since it was read"
        if self.newer_kernel:
            return f"another cell has defined the kernel {self.newer_kernel[0]} since"
        for each in self.rests_on:
            if why := each.out_of_date:
                return f"it rests on {each}, and {why}"
        return ""

    def require_current(self) -> None:
        if why := self.out_of_date:
            raise NotMeasured(f"{self} is out of date: {why}. Run its cell again")

    def say_if_out_of_date(self) -> str:
        """Old times may still be looked at, so say it once in a cell, and return the reason.

        Claims and ``lab.show`` collect what they read, and refuse it themselves.
        """
        why = "" if is_collecting() else self.out_of_date
        if why and self.owner and self._said != (now := (self.owner.run, why)):
            self._said = now
            print(f"Out of date: {self}: {why}.")
        return why

    def launched(self, machine_code: str) -> bool:
        return (None, machine_code) in self.provenance.made.machine_code


_latest = weakref.WeakKeyDictionary[Any, dict[str, "Findings"]]()  # Each shell has its own.


class Findings:
    def __init__(self, experiment: str, shell: Any, digests: code_digest.Portable) -> None:
        self._experiment = experiment
        self.definers: Callable[[], dict[str, str]] = (
            cells.follow(shell).definers if shell else dict
        )
        self._began = began = cells.running(shell)
        self.digests = digests
        self.run = began.run  # This counts the cells that have been run so far.
        self._cell = began.id
        self._settings = ""
        self._live: list[Finding] = []
        self._of_this_cell: list[Finding] = []  # The running cell made these in its last run.
        self._states: dict[Finding, Any] = {}  # These were taken when the running cell began.

    def or_continued(self, shell: Any, settings: str) -> "Findings":
        """Return the earlier findings instead, if the experiment's own cell is being run again.

        That cell often holds the imports too. With other parameters, they are out of date.
        """
        latest = _latest.setdefault(shell, {})
        cell, earlier = self._began, latest.get(self._experiment)
        same_cell = earlier and earlier._began.id == cell.id and earlier._began.run != cell.run
        if (
            earlier
            and same_cell
            and not cell.in_order
            and (cell.id or earlier._settings == settings)
        ):
            if earlier._settings != settings:
                for each in earlier.of("sweep", "observation"):
                    each.stale = "a parameter has changed since"
            earlier._began, earlier._settings = cell, settings
            return earlier
        self._settings = settings
        latest[self._experiment] = self
        return self

    def of(self, *kinds: str) -> list[Finding]:
        return [each for each in self._live if each.kind in kinds]

    @property
    def cases(self) -> list[LiveCase]:
        """A case that was measured twice counts as it was the second time."""
        return list({case.key: case for each in self._live for case in each.cases}.values())

    @property
    def provenance(self) -> Provenance:
        whole = Provenance()
        for each in self._live:
            whole.made.add(each.provenance.made)
            whole.twins = whole.twins or each.provenance.twins
        return whole

    def add(self, new: Finding) -> None:
        new.owner = self
        new.since = self._began.run
        new.first_code = new.code()
        for case in new.cases:
            case._finding = new
        self._retire([old for old in self._live if _gives_way(old, new)], "it was run again")
        for each in self._live:  # A notebook may sweep one version of a kernel after another.
            if each.newer_kernel and new.launched(each.newer_kernel[1]):
                each.newer_kernel = None
        self._live.append(new)

    def kernel_defined(self, name: str, old: str, new: str) -> None:
        """A ``%%kernel`` cell has given a name other machine code."""
        for each in self._live:
            if each.launched(old) or each.newer_kernel == (name, old):
                each.newer_kernel = None if each.launched(new) else (name, new)

    def sources_of(self, used: Reads) -> list[Finding]:
        """Return the findings that these cases come from."""
        cases = (race for race, _ in used if isinstance(race, LiveCase))
        found = list(dict.fromkeys(case._finding for case in cases))
        for each in found:
            if each.owner is not self and each.owner._experiment == self._experiment:
                each.stale = each.stale or "the experiment was begun again after it"
        return found

    def out_of_date(self) -> list[str]:
        """List what is out of date. A finding that only rests on a listed one is left out."""
        reasons = {each: why for each in self._live if (why := each.out_of_date)}
        causes = (each for each in reasons if not any(other in reasons for other in each.rests_on))
        return [f"{each}: {reasons[each]}" for each in causes]

    def _retire(self, findings: Iterable[Finding], why: str) -> None:
        for each in findings:
            each.stale = why
            self._live.remove(each)

    def cell_begins(self, cell: Cell, deleted: Collection[str]) -> None:
        self.run, self._cell = cell.run, cell.id
        self._retire([each for each in self._live if each.cell.id in deleted], "its cell is gone")
        self._of_this_cell = [each for each in self._live if cell.id and each.cell.id == cell.id]
        self._retire(self._of_this_cell, "its cell was run again")
        watched = self.of("experiment", "sweep", "observation")
        below = (each for each in watched if cell.leads_to(each.cell, each.since))
        self._states = {each: each.code() for each in below}

    def notice_changes(self) -> None:
        """Mark the findings whose code this cell has changed so far."""
        now = self.definers()
        for each, before in self._states.items():
            # A name that another cell has taken over is being used for something else.
            is_reused = any(now.get(name) != cell for name, cell in each.definers.items())
            is_edited = any(now.get(n) == cell == self._cell for n, cell in each.definers.items())
            if not each.stale and (is_edited or not is_reused) and each.code() != before:
                what = "a parameter" if each.kind == "experiment" else "its code or its input"
                each.stale = f"{what} has changed since"

    @contextmanager
    def measuring(self, cell: Cell) -> Iterator[None]:
        """What a set-up changes as it runs is no edit.

        Nor is a new definition in a cell that has no name: that may be a copy, for another sweep.
        """
        if cell.id:
            self.notice_changes()
        try:
            yield
        finally:
            self._states = {each: each.code() for each in self._states}

    def cell_ends(self, succeeded: bool) -> None:
        self.notice_changes()
        if not succeeded:
            made_again = {(each.kind, each.name) for each in self._live}
            for each in self._of_this_cell:
                if (each.kind, each.name) not in made_again:
                    each.stale = "its cell failed when it was run again"
                    self._live.append(each)
        self._of_this_cell = []
        self._states = {}


def _gives_way(old: Finding, new: Finding) -> bool:
    """Say whether ``new`` is ``old`` made again, as far as that shows without the cells' ids."""
    if old.kind != new.kind:
        return False
    maybe_same_cell = not (new.cell.in_order or new.cell.id) and old.cell.run != new.cell.run
    if old.kind not in ("sweep", "observation"):
        same_sweeps = [each.name for each in old.rests_on] == [each.name for each in new.rests_on]
        reworded = maybe_same_cell and same_sweeps and old.first_code == new.first_code
        return old.name == new.name or reworded
    if old.name != new.name:
        return False
    all_again = {case.key for case in old.cases} <= {case.key for case in new.cases}
    edited = maybe_same_cell and old.first_code != new.first_code
    return all_again or edited or bool(old.out_of_date)


def digest_of_parameters(namespace: dict[str, Any], names: list[str]) -> Digest:
    return lambda: code_digest.of([namespace.get(name) for name in names]).digest


def digest_of_function(function: Callable[..., Any], contenders: object) -> Digest:
    """A cell that is run again defines a new function, so the name leads to the current one."""
    namespace = getattr(function, "__globals__", {})
    name = getattr(function, "__name__", "")
    if namespace.get(name) is function:
        return lambda: code_digest.of((namespace.get(name), contenders)).digest
    return lambda: code_digest.of((function, contenders)).digest


def digest_of_claim(measure: Callable[..., Any], bounds: object) -> Digest:
    """The digest stays the same when only the claim's words change.

    Claims that a loop makes share their source, so each of those gets a digest of its own.
    """
    code = ""
    if inspect.isfunction(measure) and not (measure.__closure__ or measure.__defaults__):
        code = code_digest.of_function(measure.__code__)
    digest = digests.of_text(code or uuid.uuid4(), bounds)
    return lambda: digest
