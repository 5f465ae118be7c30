"""Counting the other processes that NVML lists on the GPU. It may miss one in another container."""

import weakref
from contextlib import suppress
from typing import Any

from gpukit.device import timer as timing
from gpukit.errors import UnavailableError
from gpukit.results.timing import Conditions

# These are gpukit's own other processes, each of which uses the GPU only in its turn.
workers: weakref.WeakSet[Any] = weakref.WeakSet()


def listed() -> int:
    """Count all other processes that hold the GPU now."""
    with suppress(UnavailableError):
        return int((timing.timer().conditions() or {}).get("other_processes", 0))
    return 0


def without_workers(processes: int) -> int:
    return max(processes - len(workers), 0)


def conditions() -> Conditions | None:
    """Return conditions that say so if somebody else's process is on the GPU now."""
    others = without_workers(listed())
    return Conditions(throttled=[], other_processes=others) if others else None
