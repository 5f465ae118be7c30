"""Noting which timings a claim's measure looks at, so that its verdict can say what it rests on."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

# A race and one of its contenders, or None for an observation.
Used = list[tuple[Any, str | None]]
_used = ContextVar[Used | None]("used", default=None)


def judging() -> bool:
    return _used.get() is not None


def note(race: Any, contender: str | None) -> None:
    if (used := _used.get()) is not None:
        used.append((race, contender))


@contextmanager
def collecting() -> Iterator[Used]:
    used: Used = []
    token = _used.set(used)
    try:
        yield used
    finally:
        _used.reset(token)
        if (outer := _used.get()) is not None:
            outer += used
