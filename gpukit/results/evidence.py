"""This module records which results a piece of code reads, so that a verdict knows its grounds.

    with evidence.collecting() as used:
        race.speedup("after", over="before")

``used`` now holds ``(race, "after")`` and ``(race, "before")``. Recording changes nothing that the
results return. claims.py decides what follows from it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# Each entry is one of these, in the order of reading:
#   (race, name)     A contender's time was asked for.
#   (race, None)     The race was read but no time of it was, as for an observation.
#   (timing, None)   A time that is in doubt was read straight from its ``Timing``.
Used = list[tuple[Any, str | None]]
_used = ContextVar[Used | None]("used", default=None)


def note(result: Any, contender: str | None) -> None:
    """Record that a result was read, if anybody is collecting."""
    used = _used.get()
    if used is not None:
        used.append((result, contender))


def is_collecting() -> bool:
    return _used.get() is not None


@contextmanager
def collecting() -> Iterator[Used]:
    """Collect what is read inside the block. An enclosing block gets those entries too."""
    used: Used = []
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)
        enclosing = _used.get()
        if enclosing is not None:
            enclosing.extend(used)
