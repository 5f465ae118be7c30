"""Serving an experiment's cases from a stored record, in place of a GPU.

A record serves a case only to the code that made it. An edited set-up, and a contender that is
new or edited, are checked under the emulator.

It runs in a process of its own, which can be stopped: a trial that was sized for a GPU could keep
the CPU for hours, and the notebook must go on using no device.
"""

import dataclasses
import functools
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from gpukit import digests, files
from gpukit.check.trial import Trial
from gpukit.device import current
from gpukit.errors import GpukitError, RecordError, UnavailableError
from gpukit.lab.request import LiveCase, Provenance, Request, fields_from, trial_of
from gpukit.measure.race import verify
from gpukit.results.record import Case, Record, case_key, describe, listing, load, replace_record
from gpukit.results.timing import COPIES, EMPTY, WHOLE_CASE, Timing

MAX_SECONDS_PER_SWEEP = 60
MAX_BYTES_PER_ARRAY = 2**28
_NAME_ONLY = digests.of_text("trial")[:16]  # This stands for any ``trial`` of gpukit's own.
HOW_TO = "To check it without a GPU, set GPUKIT_DEVICE=emulator and the parameter source to gpu."

Value = TypeVar("Value")


class Replay:
    leaves_record = True

    def __init__(
        self, name: str, path: Path, parameters: dict[str, Any], folder: Path, in_notebook: bool
    ) -> None:
        self.record = load(path)
        if self.record.notebook != name:
            raise RecordError(f"{path}: a record of {self.record.notebook}, not of {name}")
        self._path = path
        self._folder = folder
        self._recorded = {case.key: case for case in self.record.cases}
        self._knows_code = any(case.code for case in self.record.cases)
        if not self.record.names_its_operations:
            # It knows gpukit's own trials only by name, and our notebooks' set-ups by the names of
            # modules that have moved. Either says as little as no digest.
            is_ours = (files.NOTEBOOKS / f"{name}.ipynb").exists()
            for case in (each for each in self.record.cases if is_ours or each.code == _NAME_ONLY):
                case.code, self._knows_code = None, False
        # With the record's own parameters, only another notebook can ask for another case.
        held = self.record.parameters
        same = all(held[key] == value for key, value in parameters.items() if key in held)
        self._others_are_edits = in_notebook and same

    @property
    def banner(self) -> str:
        made = f"{self.record.machine.gpu}, {self.record.created:%Y-%m-%d}"
        text = f"Nothing was measured in this run. Its times are from a record made on {made}."
        if self._path.resolve().parent == self._folder.resolve():  # The report is that run's own.
            text = f"Measured on {made}. These times are read from that run's record."
        if changed := self.record.changed_sources():
            text += f" These sources have changed since: {', '.join(changed)}."
        lacks_code = any(not case.code for case in self.record.cases)
        if lacks_code or not self.record.names_its_operations:
            text += " The record cannot tell whether the Python has changed."
        return text

    def sweep(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        served = [self._served(request, parameters) for parameters, _ in request.cases]
        cases, notice = [], ""
        checker = Checker(request.small)
        for case, (parameters, setup) in zip(served, request.cases, strict=True):
            if case is None and not self._knows_code:
                note = f"the record is of an older notebook, and lacks {request.name!r}"
                case = _without_times(request, parameters, note)
            elif case is None:
                notice = "was edited, or a value that it reads was, so it has no record."
                timings = checker.check(setup)
                case = Case(sweep=request.name, parameters=parameters, timings=timings)
            elif new := _lacking(case, request):
                notice = notice or f"has no record of {', '.join(new)}."
                case.timings = case.timings | checker.check(setup, new)
            case.take_out_paths()
            cases.append(LiveCase.of(case))
        return cases, Provenance(notice=notice and f"{notice} {checker.outcome}")

    def observe(self, request: Request) -> tuple[list[LiveCase], Provenance]:
        ((parameters, _),) = request.cases
        note = "the record holds none that was made by this code, with these values"
        case = self._served(request, parameters) or _without_times(request, parameters, note)
        return [LiveCase.of(case)], Provenance()

    def _served(self, request: Request, parameters: dict[str, Any]) -> Case | None:
        """Return the recorded case, or None if the notebook's code is not that of the record.

        A parameter that asks for more than the record holds is refused.
        """
        case = self._recorded.get(case_key(request.name, parameters))
        of_sweep = [case] if case else [c for c in self.record.cases if c.sweep == request.name]
        if not any(_same_code(each.code, request.code) for each in of_sweep):
            return None
        if case is None:
            if self._others_are_edits:
                return None
            raise RecordError(
                f"The record has no case with {describe(parameters)}, and only a GPU can measure "
                f"one. For {request.name!r} it holds {listing(self.record.cases, request.name)}. "
                f"{HOW_TO}"
            )
        if request.contenders is None or WHOLE_CASE in case.timings:
            return case
        missing = _lacking(case, request)
        if missing and not (request.contender_code or self._others_are_edits):
            raise RecordError(
                f"The record has no contender {missing[0]!r} for {request.name!r}. "
                f"It holds {', '.join(case.timings)}. {HOW_TO}"
            )
        wanted = [name for name in (*request.contenders, *COPIES, EMPTY) if name not in missing]
        kept = {name: timing for name, timing in case.timings.items() if name in wanted}
        return case.model_copy(update={"timings": kept})

    def finish(self, cases: Sequence[Case], _: Provenance) -> Record:
        """The record goes to the folder unchanged. The result holds the cases that were used."""
        replace_record(self._folder / f"{self.record.notebook}.json", self._path.read_bytes())
        return self.record.model_copy(update={"cases": list(cases)})


def _same_code(recorded: str | None, now: str | None) -> bool:
    return not (recorded and now) or recorded == now


def _lacking(case: Case, request: Request) -> list[str]:
    """List the contenders that the case does not hold, or holds of other code."""
    if WHOLE_CASE in case.timings:
        return []
    recorded = case.contender_code or {}
    return [
        name
        for name in request.contenders or ()
        if name not in case.timings
        or not _same_code(recorded.get(name), request.contender_code.get(name))
    ]


def _without_times(request: Request, parameters: dict[str, Any], why: str) -> Case:
    absent = Timing(status="unavailable", note=why)
    return Case(sweep=request.name, parameters=parameters, timings={WHOLE_CASE: absent})


def emulated(function: Callable[[], Value], seconds: float = MAX_SECONDS_PER_SWEEP) -> Value:
    """Call the function in a process whose device is the emulator."""
    context = multiprocessing.get_context("fork")  # A notebook's functions cannot be pickled.
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_call_and_send, args=(function, writer), daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child.start()
    writer.close()
    try:
        if not reader.poll(max(seconds, 0)):
            raise UnavailableError(
                f"the emulator did not finish it in {MAX_SECONDS_PER_SWEEP} s: "
                "give the sweep small sizes, with small="
            )
        result = reader.recv()
    except EOFError:
        raise UnavailableError("it stopped the emulator") from None
    finally:
        child.kill()
        child.join()
    if isinstance(result, GpukitError):
        raise result
    return result


def _call_and_send(function: Callable[[], Any], results: Connection) -> None:
    os.environ["GPUKIT_DEVICE"] = "emulator"
    current._device = current.open_device()
    current._device.memory_bytes = MAX_BYTES_PER_ARRAY
    try:
        results.send(function())
    except GpukitError as error:
        results.send(error)


class Checker:
    """This checks the cases of one sweep. With ``small``, several may come to the same case."""

    def __init__(self, small: Mapping[str, Any] | None) -> None:
        self._small = dict(small or {})
        self._deadline = time.monotonic() + MAX_SECONDS_PER_SWEEP
        self._checked: dict[str, dict[str, Timing]] = {}

    def check(
        self, setup: functools.partial[Any], names: Collection[str] = ()
    ) -> dict[str, Timing]:
        """Return an untimed result for each of these contenders, or for all."""
        setup = functools.partial(setup, **self._small)
        key = repr((setup.keywords, names))
        if key not in self._checked:
            work = functools.partial(self._verified, setup, names)
            try:
                self._checked[key] = emulated(work, self._deadline - time.monotonic())
            except UnavailableError as why:
                self._checked[key] = {WHOLE_CASE: Timing(status="skipped", note=str(why))}
        found = self._checked[key]
        return {
            name: (found.get(name) or found[WHOLE_CASE]).model_copy() for name in names or found
        }

    def _verified(self, setup: Callable[[], Any], names: Collection[str]) -> dict[str, Timing]:
        try:
            timings = fields_from(lambda: dict(verify(_only(names, setup))[0]))["timings"]
        except Exception as error:
            return {WHOLE_CASE: Timing(status="failed", note=f"{type(error).__name__}: {error}")}
        for timing in timings.values():
            if timing.status not in ("unavailable", "skipped"):
                timing.add_note(self._where)
        return timings

    @property
    def _where(self) -> str:
        return "under the CPU emulator" + f", at {describe(self._small)}" * bool(self._small)

    @property
    def outcome(self) -> str:
        """This says how far the check came."""
        results = self._checked.values()
        if notes := [timings[WHOLE_CASE].note for timings in results if WHOLE_CASE in timings]:
            return f"{len(notes)} of {len(results)} cases could not be checked: {notes[0]}."
        rows = [each for timings in results for each in timings.items()]
        absent = {name: each.note for name, each in rows if each.status == "unavailable"}
        sentences = [f"{name} cannot run here: {why}." for name, why in absent.items()]
        if found := {each.result for name, each in rows if name not in absent} - {""}:
            subject = "The rest" if absent else "It"
            verb = "is right" if found == {"right"} else "was checked"
            sentences.append(f"{subject} {verb} {self._where}. Only a GPU can time it.")
        return " ".join(sentences)


def _only(names: Collection[str], setup: Callable[[], Any]) -> Trial:
    """Return the trial with only these contenders, if any are named, and the one that checks."""
    trial = trial_of(setup)
    if not names:
        return trial
    kept = {*names, trial.reference}
    return dataclasses.replace(
        trial,
        contenders={name: work for name, work in trial.contenders.items() if name in kept},
        graph=trial.named("graph") & kept,
        wall=trial.named("wall") & kept,
    )
