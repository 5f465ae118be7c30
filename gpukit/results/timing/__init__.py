"""This package holds what one race yields: a ``Race``, with a ``Timing`` for each contender."""

from gpukit.results.timing.race import Race
from gpukit.results.timing.schema import (
    ARITHMETIC,
    COPIES,
    EMPTY,
    LIMIT,
    WHOLE_CASE,
    Conditions,
    Launch,
    NotMeasured,
    Peak,
    Status,
    Timing,
)

__all__ = [
    "ARITHMETIC",
    "COPIES",
    "EMPTY",
    "LIMIT",
    "WHOLE_CASE",
    "Conditions",
    "Launch",
    "NotMeasured",
    "Peak",
    "Race",
    "Status",
    "Timing",
]
