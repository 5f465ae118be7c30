"""Whether two processes take turns as fairly as two functions do. This needs a GPU.

    python benchmarks/two_processes.py

A softmax is raced against itself through `gpukit.isolated`, and against the same work with 2% more
of it. The exit status is 1 if a target is missed.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

import gpukit

PAIRS = 10
RACES_PER_PAIR = 20
PLANTED_PER_PAIR = 6
MAX_ALARMS = 0.025
MIN_FOUND = 0.95
ROWS = {"8 µs": 256, "100 µs": 9000}
COLUMNS = 4096


def case(rows: int, seed: int, more: float = 0) -> Callable[[], Any]:
    """Both sides have the same array and return the same rows. One may work on more of them."""
    x = gpukit.random((int(1.02 * rows), COLUMNS), seed=seed)
    used = int((1 + more) * rows)
    return lambda: gpukit.softmax(x[:used])[:8]


def main() -> None:
    found = defaultdict(list)
    for _ in range(PAIRS):
        one, other = (gpukit.isolated(f"{__file__}:case") for _ in range(2))
        plan = [(label, rows, 0.0) for label, rows in ROWS.items()] * RACES_PER_PAIR
        plan += [("planted", ROWS["100 µs"], 0.02)] * PLANTED_PER_PAIR
        for seed, (label, rows, more) in enumerate(plan):
            works = {
                "one": one(rows=rows, seed=seed),
                "other": other(rows=rows, seed=seed, more=more),
            }
            race = gpukit.race(works, check="one", counters=False, budget=0.15)
            found[label].append([*race.speedup("one", over="other"), race.time("one").value])

    met = True
    for label, rows_found in found.items():
        ratio, low, high, us = np.array(rows_found).T
        differ = np.sum(low > 1) if label == "planted" else np.sum((low > 1) | (high < 1))
        share = differ / len(ratio)
        met &= share >= MIN_FOUND if label == "planted" else share <= MAX_ALARMS
        print(
            f"{label}: {differ} of {len(ratio)} races report a difference. The work takes "
            f"{np.median(us):.1f} µs, with ratios from {ratio.min():.3f} to {ratio.max():.3f}."
        )
    sys.exit(not met)


if __name__ == "__main__":
    main()
