"""How far the timer and `gpukit compare` can be trusted on this GPU.

    python benchmarks/timer_trust.py [PART ...] [--keep FOLDER] [--before CHECKOUT]

The parts are streams, peers, alarms, capped, runs, cost and large; by default, all. `--keep` adds
this machine's runs to a folder, and compares them with those that another machine left there.
`--before` is another checkout of gpukit, whose races ours may take twice as long as.
The exit status is 1 if any part falls short.
"""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import gpukit
from gpukit.device import timer
from gpukit.ladders import layernorm, maxout, softmax
from gpukit.results import compare
from gpukit.results.record import Record, load

RACES, RUNS, COLUMNS = 200, 3, 4096
CAPPED_RACES = 20  # So many self-races are run at each of two sizes.


def kernel_us(work: Callable[[], Any]) -> float:
    """CUPTI's duration of the one kernel that ``work`` launches, just after a flush."""
    with gpukit.profile() as profile:
        for _ in range(12):
            timer.timer().sample(work, 0, cold=True)
    kernels = [each for each in profile.activities if each.kind == "kernel"]
    pairs = itertools.pairwise(kernels)
    theirs = [b for a, b in pairs if a.name == "evict"]
    return float(np.median([each.end - each.start for each in theirs]))


def negations(size: int) -> dict[str, Callable[[], Any]]:
    import cupy
    import jax
    import torch

    tensor, side, other = torch.ones(size, device="cuda"), torch.cuda.Stream(), cupy.cuda.Stream()
    array, immutable = cupy.ones(size, "float32"), jax.numpy.ones(size)

    def on(stream: Callable[[], Any], x: Any) -> Any:
        with stream():
            return -x

    return {
        "default stream": lambda: -tensor,
        "side stream": lambda: on(lambda: torch.cuda.stream(side), tensor),
        "CuPy stream": lambda: on(lambda: other, array),
        "JAX": functools.partial(jax.jit(lambda x: -x), immutable),
    }


def streams() -> bool:
    print("Work on other streams, against its kernel's time plus the default stream's overhead:")
    works, met = {size: negations(size) for size in (2**8, 2**20, 2**26)}, True
    races = {size: gpukit.race(each, check="default stream") for size, each in works.items()}
    for size, race in races.items():  # only now, so that no race runs under CUPTI
        kernels = {name: kernel_us(work) for name, work in works[size].items()}
        overhead = race.time("default stream").value - kernels.pop("default stream")
        for name, us in kernels.items():
            timed, expected = race.time(name).value, us + overhead
            met &= abs(timed - expected) <= max(0.03 * expected, 1)
            print(f"  {4 * size:>11,} bytes, {name}: {timed:.2f} µs against {expected:.2f}")
    return met


def peers_beside() -> bool:
    print("A contender without, and with, torch.compile and Liger, in the median of five races:")
    both, met = ["torch.compile", "liger"], True
    trials: list[tuple[Any, list[str], list[str], tuple[Any, ...]]] = [
        (maxout, ["per_output", "tuned"], both[:1], (1024, 300, 3)),
        (softmax, ["cudnn", "tuned"], both, ((256, 1000), 1)),
        (softmax, ["cudnn", "tuned"], both, ((4096, 1024), 1)),
        (layernorm, ["cap 256", "tuned"], both, (1024, 2096)),
        (layernorm, ["cap 256", "tuned"], both, (8192, 4096)),
    ]
    for ladder, ours, peers, sizes in trials:
        trial = ladder.trial(ours + peers, *sizes)
        race = functools.partial(gpukit.race, check=trial.check, budget=0.1, counters=False)
        races = [
            race({name: trial.contenders[name] for name in names})
            for names in [ours, ours + peers] * 5
        ]
        met &= all(map(races[1].timed, peers))
        for name in ours:
            times = np.reshape([each.time(name).value for each in races], (-1, 2))
            one, other = np.median(times, axis=0)
            met &= abs(one - other) <= max(0.02 * one, 0.3)
            apart = np.abs(np.diff(times)).max()
            print(f"  {sizes} {name}: {one:.2f} and {other:.2f} µs; one pair {apart:.2f} apart")
    return met


def races_that_differ(rows: int, other_rows: int) -> list[int]:
    """For each race, 1 if the second was found slower, -1 if faster, and 0 if neither."""
    x, y = gpukit.random((other_rows, COLUMNS), seed=0), gpukit.empty((other_rows, COLUMNS))
    some_x, some_y = x[:rows], y[:rows]
    contenders = {
        "first": lambda: gpukit.softmax(some_x, out=some_y),
        "second": lambda: gpukit.softmax(x, out=y),
    }
    races = [gpukit.race(contenders, seed=seed, counters=False) for seed in range(RACES)]
    ratios = [race.speedup("first", over="second") for race in races]
    took = np.median([race.time("first").value for race in races])
    print(f"  {took:.0f} µs, and the second {np.median([r.value for r in ratios]):.4f} times that")
    return [int(ratio.low > 1) - int(ratio.high < 1) for ratio in ratios]


def alarms() -> bool:
    rows = 9200  # about 100 µs on an H100
    print("A kernel against itself:")
    false_alarms = sum(map(abs, races_that_differ(rows, rows)))
    print(f"  {false_alarms} of {RACES} races report a difference (at most 5 may)")
    print("Against itself with 1% more rows:")
    found = races_that_differ(rows, rows * 101 // 100).count(1)
    print(f"  {found} of {RACES} races find the slowdown (at least 95% must)")
    return false_alarms <= 5 and found >= 0.95 * RACES


def alone_us(work: Callable[[], Any]) -> float:
    """Run the work for 3 s, and time the second half by PyTorch's own events."""
    import torch

    for seconds in (1.5, 1.5):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        calls = 0
        deadline = time.perf_counter() + seconds
        start.record()
        while time.perf_counter() < deadline:
            for _ in range(8):
                work()
            calls += 8
            end.record()
            end.synchronize()
    return float(1000 * start.elapsed_time(end) / calls)


def capped() -> bool:
    import torch

    print("Products of bfloat16 matrices, which hold the power cap:")
    seconds = []
    false_alarms = 0
    met = True

    def speedup(works: dict[str, Callable[[], Any]]) -> gpukit.Estimate:
        began = time.perf_counter()
        race = gpukit.race(works)
        seconds.append(time.perf_counter() - began)
        if len(seconds) % (CAPPED_RACES + 1) == 1:
            print(textwrap.indent(str(race), "    "))
        return race.speedup("first", over="second")

    for side in (8192, 16384):
        a, b = (torch.randn(side, side, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        zeros = torch.zeros_like(a)
        of_random = functools.partial(torch.matmul, a, b)
        of_zeros = functools.partial(torch.matmul, zeros, zeros)
        raced = speedup({"first": of_random, "second": of_zeros}).value
        alone = alone_us(of_zeros) / alone_us(of_random)
        met &= abs(raced / alone - 1) <= 0.05
        print(f"  {side:,}: zeros take {raced:.3f} of the time, and {alone:.3f} when each is alone")
        for _ in range(CAPPED_RACES):
            _, low, high = speedup({"first": of_random, "second": of_random})
            false_alarms += low > 1 or high < 1
    print(f"  {false_alarms} of {2 * CAPPED_RACES} self-races report a difference (at most 2 may)")
    print(f"  the longest race takes {max(seconds):.1f} s (at most 15)")
    return met and false_alarms <= 2 and max(seconds) <= 15


def one_run(folder: str) -> None:
    """Kernels from 4 µs to 2 ms."""
    lab = gpukit.Experiment("unchanged", {"out": folder, "source": "gpu"})
    trials = {
        "softmax": lambda n: softmax.trial(["composed", "tuned"], (n, 1000), 1),
        "strided softmax": lambda n: softmax.trial(["composed", "tuned"], (n // 64, 64, 1000), 1),
        "maxout": lambda n: maxout.trial(["per_row", "per_output", "tuned"], n, 300, 3),
        "layernorm": lambda n: layernorm.trial(["cap 256", "tuned"], n, 2096),
    }
    for name, trial in trials.items():
        lab.sweep(name, trial, n=(64, 512, 4096, 32768, 131072))
    lab.finish()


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


def in_a_process(call: str, checkout: Path | None = None) -> str:
    path = [checkout or "", Path(__file__).parent, os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, path)))}
    command = [sys.executable, "-P", "-c", f"import timer_trust; timer_trust.{call}"]
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def runs(keep: Path | None) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        for _ in range(RUNS):
            in_a_process(f"one_run({str(folder / uuid.uuid4().hex)!r})")
        records = [load(path) for path in folder.glob("*/unchanged.json")]
    print(f"{len(records)} separate runs of unchanged code, {RUNS} of them made now:")
    pairs = list(itertools.permutations(records, 2))
    failures = sum(compare.compare([old], [new], threshold=0).failed for old, new in pairs)
    print(f"  {failures} of {len(pairs)} comparisons find a regression at threshold 0 (none may)")
    report_noise(records)
    return not failures


def ordinary_races() -> None:
    """Prints the seconds that a checked race of three takes, at each of three sizes."""
    for rows in (64, 1024, 16384):
        x, taken = gpukit.random((rows, 1000), seed=0), []
        expected = gpukit.reference.softmax(x.get())
        variants = ("composed", "cudnn", "tuned")
        works = {name: functools.partial(gpukit.softmax, x, variant=name) for name in variants}
        for _ in range(7):
            began = time.perf_counter()
            gpukit.race(works, check=gpukit.matches(expected), nbytes=2 * x.nbytes)
            taken.append(time.perf_counter() - began)
        print(np.median(taken))


def cost(before: Path | None) -> bool:
    now = np.array(in_a_process("ordinary_races()").split(), float)
    print(f"A checked race of three softmaxes, on 64, 1,024 and 16,384 rows: {now.round(3)} s")
    if before is None:
        return True
    then = np.array(in_a_process("ordinary_races()", before).split(), float)
    print(f"  {(now / then).round(2)} times the other checkout's (at most 2)")
    return bool((now <= 2 * then).all())


def large() -> bool:
    import torch

    def seconds(x: Any, others: list[Any]) -> float:
        """Each contender can reach the other arrays, as a layer can reach a whole model."""
        works = {
            "before": lambda: (x, *others)[0] * 2,
            "after": lambda: (x, *others)[0] + x,
        }
        began = time.perf_counter()
        race = gpukit.race(works, check="before", counters=False)
        taken = time.perf_counter() - began
        print(textwrap.indent(str(race), "    "))
        return taken if race["after"].result == "right" else np.inf

    x = torch.randn(2**27, device="cuda")
    seconds(x[: 2**20].clone(), [])  # This compiles gpukit's own kernels.
    alone = seconds(x, [])
    print(f"A checked race on 512 MB takes {alone:.2f} s (at most 1)")
    reaching = seconds(x, [torch.randn_like(x) for _ in range(39)])
    print(f"One that can reach 21 GB takes {reaching:.2f} s (at most 10)")
    return alone <= 1 and reaching <= 10


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    for flag in ("--keep", "--before"):
        parser.add_argument(flag, type=Path)
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    parts: dict[str, Callable[[], bool]] = {
        "runs": lambda: runs(options.keep),
        "cost": lambda: cost(options.before),
        "large": large,
        "alarms": alarms,
        "capped": capped,
        "peers": peers_beside,
        "streams": streams,
    }
    missed = [name for name in options.parts or parts if not parts[name]()]
    sys.exit(f"Fell short: {', '.join(missed)}" if missed else 0)
