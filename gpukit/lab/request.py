"""An experiment makes a request of a GPU or of a record, and gets cases back."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from gpukit.check.trial import Trial
from gpukit.digests import FilesRead
from gpukit.errors import OutOfMemoryError, UnavailableError, UsageError
from gpukit.results.record import Case
from gpukit.results.timing import WHOLE_CASE, Timing

# This pairs each case's parameters, as a record holds them, with a function bound to their values.
Bound = list[tuple[dict[str, Any], functools.partial[Any]]]


@dataclass(frozen=True)
class Request:
    """A request stands for one call of ``lab.sweep`` or ``lab.observe``."""

    name: str
    function: Callable[..., Any]  # This is the set-up, or the function that observes.
    cases: Bound
    code: str  # A record keeps this digest of the function. It is empty if there is no source.
    contenders: Collection[str] | None = None  # These are names, or a dict with their functions.
    cold: bool = True
    budget: float = 0
    small: Mapping[str, Any] | None = None  # These values make a case small enough to emulate.
    contender_code: dict[str, str] = field(default_factory=dict)  # It has a dict's digests.


@dataclass
class Provenance:
    """This says what the cases of one request were made from."""

    made: FilesRead = field(default_factory=FilesRead)
    modules: dict[Path, str] = field(default_factory=dict)  # The user had these loaded.
    twins: tuple[str, str] | None = None  # These two contenders made the very same call.
    notice: str = ""  # This says why a record could not serve the cases, if it could not.


class LiveCase(Case):
    """A case of a running experiment reads hardware counters when they are first asked for."""

    _finding: Any = PrivateAttr(None)  # This Finding holds the case.

    @classmethod
    def of(cls, case: Case) -> "LiveCase":
        return cls.model_construct(**dict(case))

    def rows(self) -> list[dict[str, Any]]:
        why = self._finding and self._finding.say_if_out_of_date()
        mark = {"result": "out of date", "note": why} if why else {}
        return [row | mark for row in super().rows()]

    def _trusted(self, name: str) -> Timing:
        if self._finding:
            self._finding.say_if_out_of_date()
        return super()._trusted(name)


def trial_of(setup: Callable[[], Any]) -> Trial:
    trial = setup()
    if not isinstance(trial, Trial):
        raise TypeError(f"a sweep's set-up must return a gpukit.Trial, not {trial!r}")
    return trial


def fields_from(run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A case that cannot run here becomes a row that says why."""
    try:
        return run()
    except OutOfMemoryError as error:
        return {"timings": {WHOLE_CASE: Timing(status="skipped", note=str(error))}}
    except UnavailableError as error:
        return {"timings": {WHOLE_CASE: Timing(status="unavailable", note=str(error))}}


_SIZES = ("n", "size")  # Any other parameter may only number the repetitions of one case.


def require_that_it_uses(setup: Callable[..., Any], cases: Sequence[Mapping[str, Any]]) -> None:
    """Refuse a set-up that ignores what is swept, whose rows would bear sizes that never ran."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(setup))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return
    named = {each.arg for each in (*function.args.args, *function.args.kwonlyargs)}
    for name in sorted(named & {key for case in cases for key in case}):
        first = next(
            (each for each in function.body if _reads(each, name) or _sets(each, name)), None
        )
        if first and not _reads(first, name):
            raise UsageError(
                f"{function.name} overwrites `{name}`, which is swept, so its rows would name "
                f"values that never ran. Take out `{ast.unparse(first)}`, or rename that variable."
            )
        if not first and name in _SIZES and len({repr(case.get(name)) for case in cases}) > 1:
            raise UsageError(
                f"{function.name} never uses `{name}`, so every size would be the same."
            )


def _reads(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.AugAssign) and ast.unparse(statement.target) == name:
        return True
    names = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
    return any(each.id in (name, "locals") and isinstance(each.ctx, ast.Load) for each in names)


def _sets(statement: ast.stmt, name: str) -> bool:
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    return any(getattr(each, "id", "") == name for target in targets for each in ast.walk(target))
