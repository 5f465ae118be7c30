"""Mistakes in a notebook's own cells, each of which is reported in one line."""

import ast
import functools
import inspect
import textwrap
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from gpukit.errors import GpukitError, UsageError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_PACKAGE = str(Path(__file__).parents[1])
_SIZES = ("n", "size")  # Any other parameter may only number the repetitions of one case.


def in_one_line(call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The error keeps its type and its frames, which ``%debug`` still reaches."""

    @functools.wraps(call)
    def wrapped(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return call(*arguments, **options)
        except (NameError, TypeError, ValueError, AttributeError, LookupError) as error:
            if not isinstance(error, GpukitError) and (line := _line_for(error)):
                shown: Any = error
                shown._render_traceback_ = lambda: [line]
            raise

    return wrapped


def _line_for(error: Exception) -> str:
    """An error that another library or one of the user's modules raised keeps its traceback."""
    frames = list(traceback.walk_tb(error.__traceback__))
    in_cells = [each for each in frames if each[0].f_globals.get("__name__") == "__main__"]
    ours = [each for each in frames if each[0].f_code.co_filename.startswith(_PACKAGE)]
    if frames[-1] not in in_cells + ours:
        return ""
    text = f"{type(error).__name__}: {error}"
    if not in_cells:
        return text
    (place,) = traceback.StackSummary.extract(iter(in_cells[-1:]))
    return f"{text}, in line {place.lineno} of its cell: {place.line}"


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
