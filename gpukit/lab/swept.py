"""Refusing a set-up that ignores what is swept, whose rows would bear sizes that never ran."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpukit.errors import UsageError

_SIZES = ("n", "size")  # Any other parameter may only number the repetitions of one case.


def require_that_it_uses(setup: Callable[..., Any], cases: Sequence[Mapping[str, Any]]) -> None:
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
