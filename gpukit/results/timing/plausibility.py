"""A time that is too short to be true is put in doubt here, so that no verdict rests on it."""

from collections.abc import Collection, Mapping

from gpukit.results.statistics import median
from gpukit.results.timing.schema import COPIES, EMPTY, Timing

# No kernel is far quicker than an empty one. Two events with nothing between them read 0.4 of it.
LEAST_OF_EMPTY = 0.6
# Work that only reads reaches 1.1 times the copy limit. In a warm cache it can do better.
MOST_OF_LIMIT_COLD = 2
MOST_OF_LIMIT_WARM = 4


def doubt_impossible_times(
    timings: Mapping[str, Timing], contenders: Collection[str], cold: bool
) -> None:
    """Set the ``doubt`` of each contender that far outruns an empty launch or the copy limit."""
    us = {name: median(timing.samples).value for name, timing in timings.items() if timing.samples}
    empty_us = us.get(EMPTY, 0)
    copy_us = min((us[name] for name in COPIES if name in us), default=0)
    most_of_limit = MOST_OF_LIMIT_COLD if cold else MOST_OF_LIMIT_WARM
    for name in us.keys() & contenders:
        timing = timings[name]
        if us[name] < LEAST_OF_EMPTY * empty_us and timing.method != "ungated":
            timing.doubt = (
                f"it takes less than an empty launch ({empty_us:.1f} µs), so it launches no "
                "kernel on this GPU's primary context before it returns"
            )
        elif copy_us > most_of_limit * us[name]:
            timing.doubt = (
                f"it is {copy_us / us[name]:.1f} times as fast as a copy of nbytes, so some of "
                "its work is not timed, or nbytes is too large"
            )
