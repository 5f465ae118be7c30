"""Whether ten times the job costs at most about ten times the time.

    python benchmarks/growth.py

Records need no GPU. The exit status is 1 if anything takes over 13 times as long.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from gpukit.report.outputs import as_csv

import gpukit
from gpukit import files
from gpukit.device import doctor
from gpukit.ladders import crf, lstm
from gpukit.results.record import load


def record(cases: int) -> float:
    """Saving, loading and tabulating copies of one case, in a temporary folder."""
    published = load(files.PUBLISHED / "maxout_parallelism.json")
    published.cases = [
        published.cases[0].model_copy(update={"parameters": {"copy": n}}) for n in range(cases)
    ]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        published.save(Path(folder) / "copies.json")
        as_csv(load(Path(folder) / "copies.json"))
        return 1e6 * (time.perf_counter() - began)


def on_gpu(trial: gpukit.Trial) -> float:
    return gpukit.bench(trial.contenders["tuned"], graph=True, budget=0.2).time.value


def fastest(job: Callable[[int], float], size: int) -> float:
    return min(job(size) for _ in range(3))


if __name__ == "__main__":
    jobs: dict[str, Callable[[int], float]] = {"cases in a record": record}
    if doctor.gpu_present():
        jobs["LSTM steps"] = lambda steps: on_gpu(lstm.trial(["tuned"], steps, 8, 128, "float32"))
        jobs["CRF steps"] = lambda steps: on_gpu(crf.trial(["tuned"], steps, 10, 64))
    growth = {name: fastest(job, 2000) / fastest(job, 200) for name, job in jobs.items()}
    for name, ratio in growth.items():
        print(f"2,000 {name} take {ratio:.1f}× the time of 200")
    sys.exit(max(growth.values()) > 13)
