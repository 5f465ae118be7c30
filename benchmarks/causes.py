"""Whether `explain` names a planted fault, and how far the counters behind it can be trusted.

    python benchmarks/causes.py [--record FILE] [--nsight]

Needs a GPU with counters and the `peers` extra. `--record` keeps the races, as
tests/results/planted.json does. `--nsight` compares the counters with Nsight Compute's.
The exit status is 1 if a target is missed.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from planted import pairs

import gpukit
from gpukit.device.cuda.metrics import METRICS
from gpukit.results.kernels import SECTOR_BYTES, combined
from gpukit.results.timing import Race

FEWEST_NAMED = 0.9
COMPARED = ("dram_read_bytes", "dram_write_bytes", "l2_sectors", "load_sectors", "store_sectors")
# Smaller counts are not compared. A profiler writes a few MB itself, and L2 holds some writes back.
LEAST_BYTES, LEAST_WRITTEN = 2**23, 2**27


def launch_in_ranges() -> None:
    for work in (work for _, *works in pairs().values() for work in works):
        work()
        with gpukit.span("pair"):
            work()
    torch.cuda.synchronize()


def by_nsight() -> list[dict[str, str]]:
    """A row for each contender, in order."""
    metrics = ",".join(METRICS[name] for name in COMPARED)
    options = "--csv --page raw --print-units base --clock-control none --nvtx --nvtx-include"
    command = ["ncu", "--metrics", metrics, *options.split(), "gpukit@pair/"]
    printed = subprocess.check_output([*command, sys.executable, __file__, "--ranges"], text=True)
    return [*csv.DictReader(line for line in printed.splitlines() if line.startswith('"'))][1:]


def disagreement(races: dict[str, Race]) -> float:
    ours = [(fault, name, race[name]) for fault, race in races.items() for name in race.contenders]
    ours, worst = [each for each in ours if each[1] != "again"], 0.0
    for (fault, name, timing), row in zip(ours, by_nsight(), strict=True):
        counted = combined(timing.kernels or [])
        for counter in COMPARED:
            mine, theirs = counted[counter], float(row[METRICS[counter]].replace(",", ""))
            nbytes = max(mine, theirs) * (1 if "bytes" in counter else SECTOR_BYTES)
            if nbytes > (LEAST_WRITTEN if counter == "dram_write_bytes" else LEAST_BYTES):
                worst = max(worst, off := abs(mine / theirs - 1))
                if off > 0.03:
                    print(f"  {fault}, {name}, {counter}: {mine:,.0f} against {theirs:,.0f}")
    return worst


def main(record: Path | None, with_nsight: bool) -> bool:
    every = pairs()
    probe = every["first/second_read"].clean
    before = gpukit.bench(probe).time.value
    races = {
        name: gpukit.race({"clean": clean, "planted": planted, "again": clean}, budget=0.1)
        for name, (_, clean, planted) in every.items()
    }
    if record:
        kept = {
            name: {"cause": every[name].cause, **race.model_dump(exclude_defaults=True)}
            for name, race in races.items()
        }
        record.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "races": kept}) + "\n")
    missed = []
    for name, race in races.items():
        said = race.explain("clean", over="planted")
        if said.causes[:1] != [every[name].cause]:
            missed.append(name)
        print(f"{name}, with {every[name].cause}{' NOT' * (name in missed)} named first: {said}\n")
    began = time.perf_counter()
    gpukit.counters(lambda: [probe() for _ in range(3)])
    seconds = time.perf_counter() - began
    results = {
        f"Of {len(races)} faults, not named first": (len(missed), (1 - FEWEST_NAMED) * len(races)),
        "Causes named for a kernel against itself": (
            sum(len(race.explain("clean", over="again").causes) for race in races.values()),
            0,
        ),
        "Seconds for the counters of three launches": (seconds, 1),
        "Change in a time afterwards": (abs(gpukit.bench(probe).time.value / before - 1), 0.01),
    }
    if with_nsight:
        results["Largest difference from Nsight Compute"] = disagreement(races), 0.05
    for what, (value, most) in results.items():
        print(f"{what:<46}{value:8.3g} (at most {most:.3g})")
    return all(value <= most for value, most in results.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path)
    parser.add_argument("--nsight", action="store_true")
    parser.add_argument("--ranges", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.ranges:
        launch_in_ranges()
    else:
        sys.exit(0 if main(arguments.record, arguments.nsight) else 1)
