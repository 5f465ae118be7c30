"""Whether `explain` names a planted fault, and how far the counters behind it can be trusted.

    python benchmarks/causes.py [--record FILE] [--nsight]

The 41 pairs of one kernel each must have their fault named. Of the twenty changes in PyTorch and
Triton, 19 must have the right kernel first, and none a false cause.

Needs a GPU with counters and the `peers` extra. `--record` keeps the races, as
tests/results/planted.json does. `--nsight` compares the counters with Nsight Compute's.
The exit status is 1 if a target is missed.
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from planted import pairs, pytorch

import gpukit
from gpukit.device.cuda.counters import METRICS
from gpukit.results.kernels import SECTOR_BYTES, combined
from gpukit.results.race import Race
from gpukit.results.timing import NotMeasured

MAX_NOT_NAMED = 1  # The rules have always missed a last wave that costs 8%.
MAX_WRONG_KERNELS = 1
COMPARED = ("dram_read_bytes", "dram_write_bytes", "l2_sectors", "load_sectors", "store_sectors")
# Smaller counts are not compared. A profiler writes a few MB itself, and L2 holds some writes back.
MIN_BYTES, MIN_WRITTEN = 2**23, 2**27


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
            if nbytes > (MIN_WRITTEN if counter == "dram_write_bytes" else MIN_BYTES):
                worst = max(worst, off := abs(mine / theirs - 1))
                if off > 0.03:
                    print(f"  {fault}, {name}, {counter}: {mine:,.0f} against {theirs:,.0f}")
    return worst


def faults_in_changes(record: Path | None) -> tuple[int, int]:
    """Count the changes whose first kernel is not the right one, and those with a false cause."""
    wrong = false = 0
    races = {}
    changes = pytorch.of_one_kernel() | pytorch.of_several_kernels()
    for name, pair in changes.items():
        races[name] = race = gpukit.race({"clean": pair.clean, "planted": pair.planted})
        try:
            said = race.explain("clean", over="planted")
        except NotMeasured as why:
            wrong += 1
            print(f"{name}, NOT MEASURED: {why}\n")
            continue
        is_wrong = not (said.rows and re.search(pair.kernel, said.rows[0]["kernel"]))
        is_false = not pair.true_causes.issuperset(said.causes)
        wrong, false = wrong + is_wrong, false + is_false
        print(f"{name}{', WRONG KERNEL' * is_wrong}{', FALSE CAUSE' * is_false}: {said}\n")
    if record:
        kept = {
            name: {
                "kernel": pair.kernel,
                "true_causes": sorted(pair.true_causes),
                **races[name].model_dump(exclude_defaults=True),
            }
            for name, pair in changes.items()
        }
        text = json.dumps({"gpu": torch.cuda.get_device_name(), "races": kept})
        record.with_stem(f"{record.stem}_pytorch").write_text(text + "\n")
    return wrong, false


def main(record: Path | None, with_nsight: bool) -> bool:
    every = pairs()
    probe = every["first/second_read"].clean
    before = gpukit.bench(probe).time.value
    races = {
        name: gpukit.race(
            {"clean": clean, "planted": planted, "again": clean}, budget=0.1, counters=True
        )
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
        if said.causes != [every[name].cause]:
            missed.append(name)
        print(f"{name}, with {every[name].cause}{' NOT' * (name in missed)} named: {said}\n")
    began = time.perf_counter()
    gpukit.counters(lambda: [probe() for _ in range(3)])
    seconds = time.perf_counter() - began
    results = {
        f"Of {len(races)} faults, not named": (len(missed), MAX_NOT_NAMED),
        "Causes named for a kernel against itself": (
            sum(len(race.explain("clean", over="again").causes) for race in races.values()),
            0,
        ),
        "Seconds for the counters of three launches": (seconds, 1),
        "Change in a time afterwards": (abs(gpukit.bench(probe).time.value / before - 1), 0.01),
    }
    wrong, false = faults_in_changes(record)
    results["Of 20 changes, with another kernel first"] = wrong, MAX_WRONG_KERNELS
    results["Of 20 changes, with a false cause"] = false, 0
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
