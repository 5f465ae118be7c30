"""Deciding whether each contender is right, wrong, failed or unchecked.

Every call starts from the same state. The arrays that a contender writes are first filled with
NaN, so that nobody is credited with an answer that was already there.
"""

import gc
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from gpukit.device.arrays import POISON
from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.device.tracing import Watch, for_nsight, watching
from gpukit.errors import GpukitError, OutOfMemoryError, UnavailableError, UsageError
from gpukit.measure import outputs
from gpukit.measure.buffers import Buffer, within_reach
from gpukit.measure.check import agrees_with, can_fail, judge
from gpukit.measure.matching import Check, parts
from gpukit.measure.start import Start
from gpukit.measure.trial import Trial
from gpukit.results.timing import Launch, Timing
from gpukit.revisions.folders import guarding

MOST_RIVALS = 4  # that are run straight after a contender, to see whether it spoils their input
_DECLARE = "If that is meant, declare it with inputs= or reset="


@dataclass(eq=False)
class Entry:
    """A contender, and what the referee has learnt of it."""

    name: str
    work: Work
    reach: list[Buffer]
    timing: Timing = field(default_factory=lambda: Timing(status="unchecked"))
    watch: Watch = field(default_factory=Watch)
    dtype: Any = None  # of its first result that is not integers
    raised: type[Exception] | None = None
    outputs: list[Buffer] = field(default_factory=list)  # that outlive a call, and get poisoned
    changes: set[Buffer] = field(default_factory=set)  # shared arrays that it leaves different
    accepted: list[Any] | None = None  # the summary of a result that needs no second look

    @property
    def standing(self) -> bool:
        return self.timing.result in ("right", "unchecked")

    @property
    def spoils(self) -> set[Buffer]:
        """What it changes, less the outputs that it was seen to overwrite without reading."""
        proven = self.outputs if self.timing.checked else []
        return {buffer for buffer in self.changes if not buffer.overlaps(proven)}


class Referee:
    """Making one checks every contender, which also warms it up."""

    def __init__(self, trial: Trial) -> None:
        trial.validate()
        self._start = start = Start(trial)
        self.entries = [Entry(n, work, start.reach[n]) for n, work in trial.contenders.items()]
        self._check: Check | None = None if isinstance(trial.check, str) else trial.check
        self._no_check = "there is no check"
        self._can_fail: dict[str, bool] = {}  # for each form of result
        self._dirty: set[Buffer] = set()  # since the last restoring
        self._unexplained: set[Buffer] = set()
        self.kept = start.kept
        with self.kept():
            for entry in sorted(self.entries, key=lambda entry: entry.name != trial.check):
                with self._turn(entry):
                    self._examine(entry, is_reference=entry.name == trial.check)
                if entry.name == trial.check and not entry.timing.checked:
                    self._check, self._no_check = None, f"{entry.name} gave nothing to compare with"
            self._hide_old_answers()
            self._blame()
        _note_lower_precision(self.standing)

    @property
    def standing(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.standing]

    @contextmanager
    def attempt(self, entry: Entry) -> Iterator[None]:
        """What goes wrong inside becomes the contender's outcome, and the race goes on."""
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            current().synchronize()  # after a fault nobody can run: let it surface
            entry.raised = type(error)
            entry.timing.disqualify(*_outcome_of(error))
        if entry.timing.status == "skipped":
            gc.collect()

    def prepare(self, entry: Entry, after_itself: bool = False) -> bool:
        """Undo what earlier calls did, before a timed one. False if there was nothing to do."""
        spoilt = set() if after_itself else self._dirty | self._unexplained
        self._dirty = entry.spoils
        if needed := bool(spoilt or self._start.declared):
            self._start.restore(spoilt)
        return needed

    def recheck(self, works: Mapping[Entry, Work]) -> bool:
        """Check them again, as they were timed. False if they must be timed again, because a
        shared array changed that no first call had touched."""
        known = self._unexplained.union(*(entry.changes for entry in self.entries))
        surprises = set(self._start.changed()) - known
        self._unexplained |= surprises
        for entry, work in works.items():
            if entry.standing and (self._check or surprises):
                with self._turn(entry):
                    self._confirm(entry, work, "when called again, ")
        if surprises:
            self._blame()
        self._dirty = set(self._start.shared)
        return not surprises

    def finish(self, last: Sequence[Entry]) -> None:
        """Leave the declared inputs as they were, and the outputs as ``last`` write them."""
        self._start.restore(self._start.shared)
        for entry in last:
            if entry.standing and entry.changes:
                with self.attempt(entry):
                    entry.work()
                self._start.restore()

    @contextmanager
    def _turn(self, entry: Entry) -> Iterator[None]:
        with self.attempt(entry):
            yield
        entry.changes.update(self._start.changed())

    def _call(self, work: Work, poisoned: Sequence[Buffer] = (), restore: bool = True) -> Any:
        self._start.restore(self._start.shared if restore else (), poisoned)
        result = work()
        current().synchronize()
        return result

    def _examine(self, entry: Entry, is_reference: bool) -> None:
        def watched() -> Any:
            with watching() as entry.watch, for_nsight(entry.name), guarding():
                return entry.work()

        timing, first = entry.timing, self._call(entry.work)
        if is_reference:
            self._check = agrees_with(first)
        entry.reach = within_reach(entry.work)  # it may have made arrays that it keeps
        unpoisoned = self._summary(entry, first)
        if self._check:
            self._find_outputs(entry, first)
            self._poison_fresh(entry, first)
        del first
        result = self._call(watched, entry.outputs)
        summary, timing.launches = self._summary(entry, result), _launches(entry.watch)
        dtypes = (buffer.view.dtype for buffer in outputs.returned(result))
        entry.dtype = next((dtype for dtype in dtypes if dtype.kind not in "biu"), None)
        if timing.launches:
            held = sum(buffer.view.nbytes for buffer in outputs.handed_back(result))
            timing.extra_bytes = max(entry.watch.peak - held, 0)
        if not self._check:
            timing.note, entry.accepted = self._no_check, summary if summary == unpoisoned else None
            return
        try:
            timing.error, entry.accepted = _judged(self._check, result), summary
        except _Wrong as wrong:
            if entry.outputs and summary != unpoisoned:
                used = f"It reads {_names(entry.outputs)} or leaves a part unwritten"
                raise _Wrong(f"{wrong}. {used}. {_DECLARE}") from None
            raise
        form = repr([(type(part), getattr(part, "dtype", "")) for _, part in parts(result)])
        if not self._can_fail.get(form):
            behind = [*outputs.returned(result), *entry.outputs, *within_reach(result)]
            self._can_fail[form] = can_fail(self._check, result, behind)
        if self._can_fail[form]:
            timing.status, timing.checked = "checked", True
            timing.note = "the others are held to its result" * is_reference
        else:
            measured = "" if timing.error is None else f"; it measured an error of {timing.error:g}"
            entry.accepted = summary if summary == unpoisoned else None
            timing.note = f"the check also passes a spoilt result{measured}"
        self._poison_fresh(entry, result, foreign_only=True)

    def _summary(self, entry: Entry, result: Any) -> list[Any] | None:
        seen = [buffer for buffer in self._start.of_check if buffer.overlaps(entry.reach)]
        return outputs.summary(result, seen)

    def _find_outputs(self, entry: Entry, result: Any) -> None:
        for buffer in outputs.handed_back(result):
            if kept := next((each for each in entry.reach if each.overlaps([buffer])), None):
                buffer.name = kept.name
                entry.outputs.append(buffer)
        if suspects := outputs.suspects(result, entry.reach, self._start.of_check):
            self._start.restore(self._start.shared)
            entry.outputs += outputs.written(
                suspects, lambda: self._call(entry.work, restore=False)
            )

    def _poison_fresh(self, entry: Entry, result: Any, foreign_only: bool = False) -> None:
        """The next allocation may reuse this memory. gpukit's own are poisoned as they are made."""
        for buffer in outputs.handed_back(result):
            ours = hasattr(buffer.view.owner, "usage")
            if not buffer.overlaps(entry.reach) and not (ours and foreign_only):
                buffer.fill(POISON)

    def _confirm(self, entry: Entry, work: Work, when: str, also: Sequence[Buffer] = ()) -> None:
        """Two more calls: one as it is timed, and one into poisoned memory."""
        result = self._call(work)
        if self._check:
            complaint = self._complaint(entry, result)
            self._poison_fresh(entry, result)
            del result
            if complaint := complaint or self._complaint(
                entry, self._call(work, [*entry.outputs, *also])
            ):
                raise _Wrong(when + complaint)

    def _complaint(self, entry: Entry, result: Any) -> str:
        """What the check has against a later result. The same bits need no second look."""
        if self._check and not self._is_accepted(entry, result):
            try:
                _judged(self._check, result)
            except _Wrong as wrong:
                return str(wrong)
        return ""

    def _is_accepted(self, entry: Entry, result: Any) -> bool:
        return entry.accepted is not None and self._summary(entry, result) == entry.accepted

    def _hide_old_answers(self) -> None:
        """An output that its writer left unchanged held the answer before the race began."""
        answers = {
            buffer.key: buffer
            for entry in self.entries
            for buffer in entry.outputs
            if entry.timing.checked and not buffer.overlaps([*entry.changes, *self._start.inputs])
        }
        answers |= {buffer.key: buffer for buffer in self._rewritten() if self._is_scratch(buffer)}
        for entry in self.standing:
            visible = (buffer for buffer in answers.values() if buffer.overlaps(entry.reach))
            if unproven := [buffer for buffer in visible if not buffer.overlaps(entry.outputs)]:
                with self.attempt(entry):
                    when = f"without the answer that {_names(unproven)} held, "
                    self._confirm(entry, entry.work, when, unproven)

    def _rewritten(self) -> list[Buffer]:
        """Shared arrays of floats that look like inputs, but get the same values written again."""
        known = [b for entry in self.entries for b in (*entry.changes, *entry.outputs)]
        quiet = [b for b in self._start.shared if b.is_device_float and not b.overlaps(known)]
        if not (quiet and self._check):
            return []
        self._start.restore(self._start.shared)
        nudged = {
            buffer: buffer.blur(n % 127 + 1) for n, buffer in enumerate(quiet)
        }  # each its own
        for entry in self.standing:
            with suppress(Exception):  # it may refuse the altered input
                self._call(entry.work, restore=False)
        return [buffer for buffer, then in nudged.items() if buffer.fingerprint() != then]

    def _is_scratch(self, buffer: Buffer) -> bool:
        """Whether some contender writes it, and is right without what it held."""
        buffer.fill(POISON)
        poison = buffer.fingerprint()
        for entry in self.standing:
            with suppress(Exception):
                result = self._call(entry.work, [buffer])
                if buffer.fingerprint() != poison and not self._complaint(entry, result):
                    return entry.timing.checked
        return False

    def _blame(self) -> None:
        """Name those that change what a rival reads. Their rivals were checked from the start."""
        rivals = self.standing
        for entry in self.entries:
            if not entry.spoils or entry.timing.result not in ("right", "unchecked", "wrong"):
                continue
            exposed = (r for r in rivals if r is not entry and _exposed(entry, r))
            for _, rival in zip(range(MOST_RIVALS), exposed, strict=False):
                changed = _exposed(entry, rival)
                if self._harms(entry, rival):
                    cause = f"it changes {_names(changed)}, which {rival.name} reads. {_DECLARE}"
                    entry.timing.disqualify("wrong", cause)
                    break
                unseen = [buffer for buffer in changed if buffer not in rival.changes]
                if unseen and entry.standing and "restored" not in entry.timing.note:
                    entry.timing.add_note(
                        f"it changes {_names(unseen)}, which is restored for rivals"
                    )
        self._dirty = set(self._start.shared)

    def _harms(self, entry: Entry, rival: Entry) -> bool:
        with self.attempt(entry):
            self._call(entry.work)
        try:
            result = self._call(rival.work, restore=False)
            if rival.timing.checked:
                return bool(self._complaint(rival, result))
            return rival.accepted is not None and not self._is_accepted(rival, result)
        except Exception:
            current().synchronize()
            return True


def _exposed(entry: Entry, rival: Entry) -> list[Buffer]:
    """What the one spoils, and the other can read."""
    overwritten = rival.outputs if rival.timing.checked else []
    return [b for b in entry.spoils if b.overlaps(rival.reach) and not b.overlaps(overwritten)]


def _note_lower_precision(entries: list[Entry]) -> None:
    """A check allows for the dtype that it is given, so a narrower one would win unremarked."""
    floats = [(entry, entry.dtype) for entry in entries if entry.dtype is not None]
    widest = max((dtype for _, dtype in floats), key=lambda dtype: dtype.itemsize, default=None)
    for entry, dtype in floats:
        if widest is not None and dtype.itemsize < widest.itemsize:
            entry.timing.add_note(f"it returns {dtype}, and a rival {widest}")


def _names(buffers: Sequence[Buffer]) -> str:
    return ", ".join(sorted({f"`{buffer.name}`" for buffer in buffers})[:3])


class _Wrong(Exception):
    """The check's own AssertionError, as distinct from one in the contender."""


def _judged(check: Check, result: Any) -> float | None:
    try:
        return judge(check, result)
    except AssertionError as error:
        raise _Wrong(_one_line(error) or "the check failed") from None
    except (OutOfMemoryError, UnavailableError, UsageError):
        raise
    except Exception as error:
        raise GpukitError(f"its check raised {type(error).__name__}: {error}") from None


def _outcome_of(error: Exception) -> tuple[Any, str]:
    if isinstance(error, _Wrong):
        return "wrong", str(error)
    if isinstance(error, UnavailableError):
        return "unavailable", str(error)
    if type(error).__name__ == "OutOfMemoryError":  # ours, PyTorch's or CuPy's
        return "skipped", ". ".join(str(error).split(". ")[:2])
    kind = "" if isinstance(error, GpukitError) else f"{type(error).__name__}: "
    return "failed", kind + _one_line(error)


def _one_line(error: Exception) -> str:
    """Of a long message both ends are kept: a compiler's puts the reason last."""
    text = " ".join(str(error).split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-195:]}"


def _launches(watch: Watch) -> list[Launch]:
    distinct = {(id(function), geometry): (source, function, geometry)
                for source, function, geometry in watch.launches}  # fmt: skip
    return [
        Launch(
            kernel=source.name,
            file=source.label,
            blocks=math.prod(geometry.grid),
            threads=math.prod(geometry.block),
            cluster=geometry.cluster,
            **function.resources(geometry),
        )
        for source, function, geometry in distinct.values()
    ]
