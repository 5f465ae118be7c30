"""Checks that need the result of one contender in the race, which is called the reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpukit.errors import UsageError


@dataclass(frozen=True)
class Against:
    """A check in waiting. The referee runs the reference first, and makes the check from that."""

    contender: str
    check_from: Callable[[Any], Callable[[Any], Any]]

    def __call__(self, result: Any) -> Any:
        raise UsageError(
            f"This check needs the result of {self.contender!r}: give it to a race as it is."
        )
