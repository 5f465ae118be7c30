"""The decorator that every public operation has."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gpukit.device.ownership import hand_back, this_thread
from gpukit.device.spans import recorder

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def operation(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make each call a span in a profile, and hand back the arrays that it borrowed.

    This repeats ``ownership.borrowing``, because a context manager would add to every call's cost.
    """

    @functools.wraps(function)
    def spanned(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        outer = this_thread.borrowed
        this_thread.borrowed = []
        try:
            if recorder.spans is None:
                return function(*arguments, **options)
            with recorder.spans.named(function.__name__, operation=True):
                return function(*arguments, **options)
        finally:
            borrowed = this_thread.borrowed
            this_thread.borrowed = outer
            if borrowed:
                hand_back(borrowed)

    return spanned
