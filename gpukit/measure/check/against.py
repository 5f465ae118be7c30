"""Checks that are made during the race, from a contender's result or from a function's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpukit.device.interface import Work
from gpukit.errors import UsageError


@dataclass(frozen=True)
class Against:
    """A check in waiting. The referee makes it from the inputs as they are, and may do so again.

    ``check_from`` takes the answer, and the result of the contender that is named.
    """

    check_from: Callable[[Any, Any], Callable[[Any], Any]]
    contender: str | None = None
    function: Work | None = None  # This gives the answer. Without it, the answer is None.
    contender_is_the_answer: bool = False

    @property
    def follows_the_inputs(self) -> bool:
        return self.contender_is_the_answer or self.function is not None

    def __call__(self, result: Any) -> Any:
        if self.contender is not None or self.function is None:
            raise UsageError(
                f"This check needs the result of {self.contender!r}: give it to a race as it is."
            )
        return self.check_from(self.function(), None)(result)
