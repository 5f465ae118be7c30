"""Whether `explain` names a planted fault, and how far the counters behind it can be trusted.

    python benchmarks/causes.py [--record FILE]

Needs a GPU with counters, the `peers` extra, and Nsight Compute's `ncu`. `--record` keeps the
races, as tests/results/planted.json does. The exit status is 1 if a target is missed.
"""

import argparse
import csv
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

import gpukit
from gpukit.backends.cuda.counters import METRICS
from gpukit.results.kernels import SECTOR_BYTES, combined
from gpukit.results.timing import Race

Pair = dict[str, Callable[[], Any]]
N, ROW, SIDE = 2**26, 16384, 128
COMPARED = ("dram_read_bytes", "dram_write_bytes", "l2_sectors", "load_sectors", "store_sectors")
# Smaller counts are not compared. A profiler writes a few MB itself, and L2 holds some writes back.
LEAST_BYTES, LEAST_WRITTEN = 2**23, 2**27


@triton.jit
def softmax(x: tl.tensor, y: tl.tensor, length: tl.constexpr) -> None:
    places = tl.program_id(0) * length + tl.arange(0, length)
    row = tl.load(x + places)
    raised = tl.exp(row - tl.max(row))
    tl.store(y + places, raised / tl.sum(raised))


@triton.jit
def project(x: tl.tensor, y: tl.tensor, side: tl.constexpr, how: tl.constexpr) -> None:
    """The rows of x times its first ``side`` of them, transposed."""
    rows = tl.program_id(0) * side + tl.arange(0, side)[:, None]
    columns, total = tl.arange(0, side)[None, :], tl.zeros((side, side), tl.float32)
    for first in range(0, side, 32):
        inner = first + tl.arange(0, 32)
        a = tl.load(x + rows * side + inner[None, :])
        total = tl.dot(a, tl.load(x + columns * side + inner[:, None]), total, input_precision=how)
    tl.store(y + rows * side + columns, total)


def pairs() -> dict[str, Pair]:
    """By the name that results/causes.py has for the fault."""
    x, y = torch.randn(N, device="cuda"), torch.zeros(N, device="cuda")

    def cuda(name: str, clean: int, planted: int = 0) -> Pair:
        def work(fault: bool, blocks: int) -> Callable[[], None]:
            kernel = gpukit.Kernel(Path(__file__).with_name("planted.cu"), name, PLANTED=int(fault))
            return lambda: kernel(x, y, N, grid=blocks, block=256)

        return {"clean": work(False, clean), "planted": work(True, planted or clean)}

    def spilling(registers: int) -> None:
        softmax[N // ROW,](x, y, ROW, num_warps=8, maxnreg=registers)

    def product(how: str) -> None:
        project[N // SIDE**2,](x, y, SIDE, how, num_warps=8)

    return {
        "uncoalesced loads": cuda("uncoalesced", N // 8192),
        "bank conflicts": cuda("conflicts", N // 1024),
        "spills": {"clean": lambda: spilling(128), "planted": lambda: spilling(32)},
        "too few threads": cuda("few_blocks", 8192, 64),
        "extra traffic": cuda("second_read", N // 512, N // 256),
        "divergence": cuda("divergent", N // 256),
        "contended atomics": cuda("atomics", N // 4096),
        "no tensor cores": {"clean": lambda: product("tf32"), "planted": lambda: product("ieee")},
    }


def launch_in_ranges() -> None:
    for work in (work for pair in pairs().values() for work in pair.values()):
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


def main(record: Path | None) -> bool:
    every = pairs()
    before = gpukit.bench(probe := every["extra traffic"]["clean"]).time.value
    races = {
        fault: gpukit.race(pair | {"again": pair["clean"]}, budget=0.1)
        for fault, pair in every.items()
    }
    if record:
        kept = {fault: race.model_dump(exclude_defaults=True) for fault, race in races.items()}
        record.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), "races": kept}) + "\n")
    found = {fault: race.explain("clean", over="planted") for fault, race in races.items()}
    print(*(f"{fault}: {said}" for fault, said in found.items()), sep="\n\n", end="\n\n")
    began = time.perf_counter()
    gpukit.counters(lambda: [probe() for _ in range(3)])
    seconds = time.perf_counter() - began
    results = {
        "Faults not named first": (sum(e.causes[:1] != [f] for f, e in found.items()), 1),
        "Causes named for a kernel against itself": (
            sum(len(race.explain("clean", over="again").causes) for race in races.values()),
            0,
        ),
        "Seconds for the counters of three launches": (seconds, 1),
        "Change in a time afterwards": (abs(gpukit.bench(probe).time.value / before - 1), 0.01),
        "Largest difference from Nsight Compute": (disagreement(races), 0.05),
    }
    for what, (value, most) in results.items():
        print(f"{what:<46}{value:8.3g} (at most {most})")
    return all(value <= most for value, most in results.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", type=Path)
    parser.add_argument("--ranges", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.ranges:
        launch_in_ranges()
    else:
        sys.exit(0 if main(arguments.record) else 1)
