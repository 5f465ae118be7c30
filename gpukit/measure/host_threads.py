"""Keeping one contender's threads on the host out of the next one's time.

A library such as OpenBLAS leaves its threads spinning for a tenth of a second after a call. They
share the cores with whatever runs next, whose Python then takes half as long again.
"""

import time
from collections.abc import Callable

PROBE_SECONDS = 0.015  # A system may count other threads' time only every 10 ms.
# Threads that stay busy for this long have other work, and for a while nobody waits for them.
MAX_SECONDS = 0.5
IGNORED_SECONDS = 10
_BUSY_SHARE = 0.25
_MIN_SECONDS = 0.001  # Less than this may be only the error of reading two clocks.

_ignored_until = 0.0


def watch() -> Callable[[], bool]:
    """Return a function that says whether this process's other threads have been busy since."""
    began = time.perf_counter()
    spent = _seconds_of_others()

    def were_busy() -> bool:
        elapsed = time.perf_counter() - began
        return _seconds_of_others() - spent > max(_BUSY_SHARE * elapsed, _MIN_SECONDS)

    return were_busy


def _seconds_of_others() -> float:
    return time.process_time() - time.thread_time()


def await_rest() -> bool:
    """Wait for the other threads to rest. Return False if they were resting, or never do."""
    global _ignored_until
    if time.perf_counter() < _ignored_until:
        return False
    for probes in range(round(MAX_SECONDS / PROBE_SECONDS)):
        were_busy = watch()
        end = time.perf_counter() + PROBE_SECONDS
        while time.perf_counter() < end:  # A core that has slept would be slow for a while.
            pass
        if not were_busy():
            return probes > 0
    _ignored_until = time.perf_counter() + IGNORED_SECONDS
    return False
