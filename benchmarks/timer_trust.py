"""How far the timer and `gpukit compare` can be trusted on this GPU.

    python benchmarks/timer_trust.py

It races a kernel against itself, plants a 2% slowdown, and compares separate runs of unchanged
code. The exit status is 1 if any of the three falls short.
"""

import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import gpukit
from gpukit.ladders import layernorm, maxout, softmax
from gpukit.measure.session import Session
from gpukit.results import compare
from gpukit.results.record import Record, load

RACES, RUNS, COLUMNS = 200, 5, 4096


def races_that_differ(rows: int, other_rows: int) -> list[int]:
    """For each race, 1 if the second was found slower, -1 if faster, and 0 if neither."""
    x, y = gpukit.random((other_rows, COLUMNS), seed=0), gpukit.empty((other_rows, COLUMNS))
    some_x, some_y = x[:rows], y[:rows]
    contenders = {
        "first": lambda: gpukit.softmax(some_x, out=some_y),
        "second": lambda: gpukit.softmax(x, out=y),
    }
    races = [gpukit.race(contenders, seed=seed) for seed in range(RACES)]
    ratios = [race.speedup("first", over="second") for race in races]
    took = np.median([race.time("first").value for race in races])
    print(f"  {took:.0f} µs, and the second {np.median([r.value for r in ratios]):.4f} times that")
    return [int(ratio.low > 1) - int(ratio.high < 1) for ratio in ratios]


def one_run(folder: Path) -> None:
    """Kernels from 4 µs to 2 ms, in a process of their own."""
    session = Session("unchanged", {}, 0, folder)
    trials = {
        "softmax": lambda n: softmax.trial(["composed", "tuned"], (n, 1000), 1),
        "strided softmax": lambda n: softmax.trial(["composed", "tuned"], (n // 64, 64, 1000), 1),
        "maxout": lambda n: maxout.trial(["per_row", "per_output", "tuned"], n, 300, 3),
        "layernorm": lambda n: layernorm.trial(["cap 256", "tuned"], n, 2096),
    }
    for (name, trial), n in itertools.product(trials.items(), (64, 512, 4096, 32768, 131072)):
        session.race(name, {"rows": n}, lambda t=trial, n=n: t(n), cold=True, budget=0.15)  # type: ignore[misc]
    session.finish()


def separate_runs() -> list[Record]:
    with tempfile.TemporaryDirectory() as folder:
        records = []
        for _ in range(RUNS):
            subprocess.run([sys.executable, __file__, folder], check=True)
            records.append(load(Path(folder) / "unchanged.json"))
    return records


def report_noise(records: list[Record]) -> None:
    medians = np.array(
        [[t.time.value for case in record.cases for t in case.timings.values() if t.samples]
         for record in records]
    )  # fmt: skip
    typical, deviation = medians.mean(axis=0), medians.std(axis=0, ddof=1)
    short, long = deviation[typical < 20], 100 * (deviation / typical)[typical >= 20]
    for what, spread, unit in (("under", short, " µs"), ("over", long, "%")):
        print(
            f"  standard deviation of a median {what} 20 µs: "
            f"root mean square {np.sqrt(np.mean(spread**2)):.3f}{unit}, "
            f"worst {spread.max():.3f}{unit}"
        )


def main() -> bool:
    rows = 9200  # about 100 µs on an H100
    print("A kernel against itself:")
    false_alarms = sum(map(abs, races_that_differ(rows, rows)))
    print(f"  {false_alarms} of {RACES} races report a difference (at most 5% may)")
    print("Against itself with 2% more rows:")
    found = races_that_differ(rows, rows * 102 // 100).count(1)
    print(f"  {found} of {RACES} races find the slowdown (at least 95% must)")
    print(f"{RUNS} separate runs of unchanged code:")
    records = separate_runs()
    report_noise(records)
    pairs = list(itertools.permutations(records, 2))
    regressions = sum(compare.compare([old], [new], threshold=0).failed for old, new in pairs)
    print(
        f"  {regressions} of {len(pairs)} comparisons find a regression at threshold 0 (none may)"
    )
    return false_alarms <= 0.05 * RACES and found >= 0.95 * RACES and not regressions


if __name__ == "__main__":
    if len(sys.argv) > 1:
        one_run(Path(sys.argv[1]))
    else:
        sys.exit(0 if main() else 1)
