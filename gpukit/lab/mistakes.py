"""A mistake in a notebook's own cell is shown as one line, in place of our frames."""

import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from gpukit.errors import GpukitError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_PACKAGE = str(Path(__file__).parents[1])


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
