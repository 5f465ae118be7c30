"""Measuring an experiment's cases one by one, and writing their record."""

import dataclasses
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from tqdm import tqdm

from gpukit import code_digest, digests, files, git, paths
from gpukit.check.entry import WrongResult
from gpukit.check.trial import Trial
from gpukit.device import doctor
from gpukit.device.current import current
from gpukit.device.timer import can_time, conditions_if_shared
from gpukit.errors import UnavailableError
from gpukit.lab import change
from gpukit.lab.journal import FinishedCase, Journal
from gpukit.lab.request import LiveCase, Provenance, Request, fields_from, trial_of
from gpukit.measure.race import measure, verify
from gpukit.measure.tools.counters import add_counters
from gpukit.paths import in_code, without_paths
from gpukit.results.record import Case, Machine, Record, Revision, bytes_of, case_key, describe
from gpukit.results.sweep import plain
from gpukit.results.timing import Timing

# Given a case's bound function, this returns the case's fields, and for a race also its twins.
Run = Callable[[Callable[[], Any]], dict[str, Any]]
_TRIALS_AND_OPERATIONS = re.compile(
    r"gpukit\.(ladders|ops|tagger|torch|reference|peers|measure\.inputs)\b"
)

SANITIZER_VARIABLE = "GPUKIT_SANITIZER_RESULT"


class Session:
    """Under the emulator a session checks the contenders, times nothing and writes no record."""

    def __init__(
        self,
        name: str,
        parameters: dict[str, Any],
        folder: Path,
        cells: Sequence[str] = (),
        inputs: Sequence[Path] = (),
    ) -> None:
        device = current()
        self.leaves_record = can_time()
        self.record = Record(
            notebook=name,
            created=datetime.now(UTC).replace(microsecond=0),
            machine=Machine(gpu=device.name, libraries=doctor.versions(), **device.details()),
            parameters=parameters,
            seed=parameters["seed"],
        )
        self._folder = folder
        self._began = time.monotonic()
        self._cells = cells  # This is IPython's own list, which grows as the notebook runs.
        self._journal = Journal(folder, self.record, list(inputs))
        self._asked_before = len(paths.asked)
        self._sanitizer = SanitizerResult.from_environment()
        self._bytes: dict[str, int] = {}  # Each case takes this many bytes of the record.

    @property
    def banner(self) -> str:
        if not self.leaves_record:
            return "Checked under the CPU emulator. No time was measured."
        return f"Measured on {self.record.machine.gpu}, {self.record.created:%Y-%m-%d}."

    def sweep(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        def run(setup: Callable[[], Any]) -> dict[str, Any]:
            trial = trial_of(setup)
            seed = self.record.seed + len(self._bytes)
            trial = self._sanitizer.apply(request.name, trial)
            if self.leaves_record:
                race, watches = measure(trial, request.cold, request.budget, seed)
            else:
                race, watches = verify(trial)
            return dict(race) | {"twins": change.twins_in(trial, watches)}

        pending = tqdm(
            request.cases, request.name, unit="case", file=sys.stderr, mininterval=1, ncols=80
        )
        cases, provenance = self._each(request, pending, run)
        for case, (_, setup) in zip(cases, request.cases, strict=True):
            case._count = functools.partial(_count, setup)
        return cases, provenance

    def observe(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        def run(look: Callable[[], Any]) -> dict[str, Any]:
            if not self.leaves_record:
                raise UnavailableError("the emulator measures nothing")
            before = conditions_if_shared()
            seen = to_jsonable_python(look(), fallback=plain, inf_nan_mode="null")
            conditions = before or conditions_if_shared()
            return {"timings": {}, "observation": without_paths(seen), "conditions": conditions}

        heading = filter(None, [request.name, describe(request.cases[0][0])])
        print(": ".join(heading), file=sys.stderr, flush=True)
        return self._each(request, request.cases, run)

    def _each(self, request: Request, pending: Any, run: Run) -> tuple[list[LiveCase], Provenance]:
        """Each case comes from the journal if it can, and is otherwise run and put there."""
        reached = code_digest.of((request.function, request.contenders, request.budget))
        findings = self._sanitizer.findings.get(request.name)
        code = digests.of_text(sorted(set(self._cells)), reached.digest, findings)
        cases = []
        provenance = Provenance(modules=digests.users_modules())
        self._journal.begin_sweep(code)
        for parameters, bound in pending:
            entry = self._journal.find(case_key(request.name, parameters))
            resumed = entry is not None
            if entry is None:
                current().make_room()
                with digests.track_reads() as work:
                    fields = fields_from(functools.partial(run, bound))
                twins = fields.pop("twins", None)
                _blank_untracked_lines(fields["timings"].values(), work)
                entry = FinishedCase(
                    case=_case_of(request, parameters, fields), made=work, twins=twins
                )
            self._require_room(entry.case)
            if not resumed and _may_be_reused(entry.case):
                self._journal.add(entry)
            provenance.made.add(entry.made)
            provenance.twins = provenance.twins or entry.twins
            cases.append(LiveCase.of(entry.case))
        self._journal.end_sweep(cases)
        provenance.modules |= digests.users_modules()
        for path in reached.files:
            provenance.made.python[path] = provenance.modules.get(path) or digests.of_file(path)
        return cases, provenance

    def _require_room(self, case: Case) -> None:
        others = sum(size for key, size in self._bytes.items() if key != case.key)
        self._bytes[case.key] = bytes_of(case, others)

    def finish(self, cases: Sequence[Case], provenance: Provenance) -> Record:
        found = change.of(provenance.made, paths.asked[self._asked_before :], provenance.twins)
        self.record.cases = list(cases)
        self.record.sources = _sources(provenance.made)
        self.record.revisions = [Revision(name=r.name, commit=r.commit) for r in found.revisions]
        self.record.diff = in_code(found.diff)
        self.record.no_change = found.no_change
        sweeps = dict.fromkeys(case.sweep for case in cases if case.contenders)
        self.record.sanitizer = self._sanitizer.sentence(sweeps)
        self.record.seconds = round(time.monotonic() - self._began, 1)
        if self.leaves_record:
            self.record.save(self._folder / f"{self.record.notebook}.json")
        self._journal.discard()
        return self.record


def _case_of(request: Request, parameters: dict[str, Any], fields: dict[str, Any]) -> Case:
    case = Case(sweep=request.name, parameters=parameters, code=request.code or None, **fields)
    case.contender_code = request.contender_code or None
    case.take_out_paths()
    return case


def _blank_untracked_lines(timings: Iterable[Timing], work: digests.FilesRead) -> None:
    """A compiler's error quotes the line that it is about."""
    for timing in timings:
        if timing.status == "failed":
            untracked = filter(git.is_untracked, work.built)
            timing.note = git.without_quotes_from(untracked, timing.note)


def _may_be_reused(case: Case) -> bool:
    """A failure may come from a file that is missing, or from memory that was short at the time."""
    return not any(timing.status in ("failed", "skipped") for timing in case.timings.values())


def _count(setup: Callable[[], Trial], case: LiveCase, names: list[str]) -> None:
    case._finding.require_current()  # Another build's counters would explain nothing.
    current().make_room()
    add_counters(setup(), case, names)
    case.take_out_paths()


def _sources(work: digests.FilesRead) -> dict[str, str]:
    """A short file's digest can give its contents away, so an untracked one gets none."""
    used = {path: each for path, each in (work.opened | work.built | work.python).items() if each}
    private = {p for p in used if not p.is_relative_to(files.KERNELS) and git.is_untracked(p)}
    labelled = {paths.label_of(path): "" if path in private else used[path] for path in used}
    for name, file in digests.module_files().items():
        if _TRIALS_AND_OPERATIONS.match(name):
            label = Path(file).resolve().relative_to(files.IMPORTED_FROM).as_posix()
            labelled[label] = digests.of_file(Path(file))
    return dict(sorted(labelled.items()))


class SanitizerResult(BaseModel):
    # This is the reason if no sweep went through it.
    why_not: str = "only the command gpukit run asks it"
    sweeps: list[str] = []  # All three tools got through these.
    findings: dict[str, dict[str, str]] = {}  # These are listed by sweep, and then by contender.
    stopped: str = ""  # This names the cell at which the pass stopped, if one failed.
    doubt: str = ""  # This is what a tool that blamed nobody gave in place of a clean summary.

    @classmethod
    def from_environment(cls) -> "SanitizerResult":
        return cls.model_validate_json(os.environ.get(SANITIZER_VARIABLE) or "{}")

    def apply(self, sweep: str, trial: Trial) -> Trial:
        """Make each contender with a finding wrong. It is not called: it could fault the GPU."""
        found = self.findings.get(sweep, {})
        contenders = {
            name: functools.partial(_refuse, found[name]) if name in found else work
            for name, work in trial.contenders.items()
        }
        return dataclasses.replace(trial, contenders=contenders)

    def sentence(self, sweeps: Collection[str]) -> str:
        """Say what the sanitizer did for a run with these sweeps."""
        missed = [sweep for sweep in sweeps if sweep not in self.sweeps]
        count = sum(map(len, self.findings.values()))
        if len(missed) == len(sweeps) and not count:
            if why := self.stopped or self.doubt:
                return f"compute-sanitizer got through no sweep: {why}."
            return f"compute-sanitizer did not run: {self.why_not}."
        if count:
            found = f"found a fault in {count} of the contenders"
        else:
            found = "were inconclusive" if self.doubt else "found nothing"
        tools = "compute-sanitizer's memcheck, racecheck and initcheck"
        parts = [f"On each sweep's smallest case, {tools} {found}", self.doubt]
        if missed:
            parts += [f"it did not get through {', '.join(missed)}", self.stopped]
        return f"{'; '.join(filter(None, parts))}."


def _refuse(finding: str, *args: object) -> None:
    raise WrongResult("sanitizer", finding)
