"""What a race costs beside `do_bench`, and whether its eager ratio is what a plain loop sees.

    python benchmarks/everyday_cost.py [--profile] [NAME ...]

Needs a GPU to itself, and the `peers` extra. Each of the thirty everyday races is run once to warm
its kernels, and again to be timed, with default settings. `--profile` adds where the time went.
The exit status is 1 if a target is missed.
"""

import argparse
import cProfile
import functools
import pstats
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from everyday_races import RACES
from triton.testing import do_bench

import gpukit
from gpukit.results.timing import HOST_BOUND, NotMeasured

MAX_COST = 3  # In the median, a race may take this many times as long as do_bench does for both.
MAX_OFF = 0.15  # The eager ratio may be this far from a plain loop's.
LOOP_CALLS = 200


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - began, result


def loop(work: Callable[[], Any]) -> None:
    for _ in range(LOOP_CALLS):
        work()


def one_race(name: str, profile: cProfile.Profile | None) -> tuple[float, float]:
    """Return its cost over do_bench's, and where the host binds, its ratio over the loop's."""
    torch.compiler.reset()
    reference, rival, _, args = RACES[name]("cuda")
    works = {"reference": reference, "rival": rival}
    run = functools.partial(gpukit.race, works, args=args, check="reference")
    run()
    seconds, race = timed(run)
    if profile:
        profile.runcall(run)
    speedup = race.speedup("rival", over="reference")

    plain = [functools.partial(work, *args) for work in works.values()]
    for work in plain * 3:  # These are other tensors than the race's, which may be compiled anew.
        work()
    theirs, _ = timed(lambda: [do_bench(work) for work in plain])

    def loops() -> list[float]:
        return [1e6 * timed(functools.partial(loop, work))[0] / LOOP_CALLS for work in plain]

    first = loops()
    pairs = zip(works, first, strict=True)
    is_bound = speedup.eager or any(us > HOST_BOUND * race.time(name).value for name, us in pairs)
    # A host has slow spells, so where it binds there are more loops.
    ratios = [before / after for before, after in [first, *(loops() for _ in range(4) if is_bound)]]
    in_a_loop = statistics.median(ratios)

    sustained = race.conditions and race.conditions.sustained
    method = "at the power cap" if sustained else race["rival"].method
    print(
        f"{name}: {seconds:.2f} s against {theirs:.2f}, {len(race['rival'].samples)} rounds, "
        f"{method}\n  {speedup}; a plain loop gains {in_a_loop:.2f}× "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )
    if race["rival"].ran_eagerly:
        print("  torch.compile ran the rival eagerly, so this race says nothing of its kernels")
    said = (speedup.eager or speedup).value
    return seconds / theirs, said / in_a_loop if is_bound else 1


def main(names: list[str], with_profile: bool) -> bool:
    profile = cProfile.Profile() if with_profile else None
    costs, misses = [], []
    for name in names or RACES:
        try:
            cost, off = one_race(name, profile)
        except NotMeasured as why:
            misses.append(f"{name} ({why})")
            continue
        costs.append(cost)
        if abs(off - 1) > MAX_OFF:
            misses.append(f"{name} ({off - 1:+.0%})")
    if profile:
        pstats.Stats(profile).sort_stats("cumulative").print_stats("gpukit/", 60)
    cost = statistics.median(costs)
    print(f"A race over do_bench: {cost:.1f}× in the median, at most {MAX_COST}×.")
    print(f"Further than {MAX_OFF:.0%} from a plain loop: {', '.join(misses) or 'none'}.")
    return cost <= MAX_COST and not misses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    sys.exit(not main(arguments.names, arguments.profile))
