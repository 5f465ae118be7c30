"""A grid of notebooks and parameters, run through submitit: locally, or as a Slurm job array."""

import hashlib
import itertools
import json
import math
import os
import queue
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from gpukit import files, parameters
from gpukit.device import stack
from gpukit.errors import UnavailableError, UsageError
from gpukit.report import export, notebooks
from gpukit.report.templating import render

MOST_JOBS = 10_000


class Slurm(BaseModel):
    """submitit's options of these names."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    mem: str | None = None
    gpus_per_node: int = Field(default=1, ge=0)
    cpus_per_task: int | None = None
    array_parallelism: int = Field(default=64, ge=1)


class SweepFile(BaseModel):
    notebooks: list[str] = Field(min_length=1)
    grid: dict[str, list[Any]] = {}  # every combination is a job
    parameters: dict[str, Any] = {}  # the same in all jobs
    out: str = ""
    executor: Literal["local", "slurm"] = "local"
    timeout_minutes: float = Field(30, gt=0, allow_inf_nan=False)
    slurm: Slurm = Slurm()


@dataclass(frozen=True)
class Job:
    notebook: Path
    values: dict[str, Any]
    varied: tuple[str, ...]
    root: Path
    minutes: float

    @property
    def folder(self) -> Path:
        identity = json.dumps([self.notebook.name, self.values], sort_keys=True)
        return (
            self.root / f"{self.notebook.stem}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"
        )

    @property
    def page(self) -> Path:
        """A run writes it last, so a job that has one has finished."""
        return self.folder / f"{self.notebook.stem}.html"

    @property
    def label(self) -> str:
        shown = {k: Path(v).name if k in parameters.PATHS else v for k, v in self.values.items()}
        return ", ".join(f"{key} {shown[key]}" for key in self.varied) or "as given"

    def __call__(self, gpu: str | None = None) -> str:
        """Run it in a process of its own, and say how that went."""
        self.folder.mkdir(exist_ok=True)
        settings = self.folder / "parameters.yaml"
        files.write_atomically(settings, json.dumps(self.values, ensure_ascii=False))
        command = [sys.executable, "-m", "gpukit", "run", self.notebook, "-f", settings]
        visible = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        with (self.folder / "log.txt").open("wb") as log:
            try:
                run = subprocess.run(
                    [*map(str, command), "--out", str(self.folder)],
                    stdout=log,
                    stderr=log,
                    env=os.environ | visible,
                    timeout=60 * self.minutes,
                    check=False,
                )
            except subprocess.TimeoutExpired:
                return "timed out"
        return "failed" if run.returncode else "finished"


def read(path: Path) -> tuple[SweepFile, list[Job]]:
    """Everything is checked here, before any job starts or any file is written."""
    sweep, home = _validated(path), path.resolve().parent
    count = len(sweep.notebooks) * math.prod(map(len, sweep.grid.values()))
    if not 0 < count <= MOST_JOBS:
        raise UsageError(
            f"{path}: it makes {count:,} jobs, and a sweep must have 1 to {MOST_JOBS:,}."
        )
    bundled = notebooks.bundled()
    chosen = [notebooks.find(n if n in bundled else str(home / n)) for n in sweep.notebooks]
    notebooks.require_known([*sweep.parameters, *sweep.grid], chosen)
    if twice := (sweep.parameters.keys() & sweep.grid.keys()) | (
        {"out"} & {*sweep.parameters, *sweep.grid}
    ):
        raise UsageError(f"{path}: {twice.pop()} is set in two places; `out` belongs at the top.")

    root, jobs = home / (sweep.out or f"reports/runs/{path.stem}"), {}
    for notebook in chosen:
        fixed = notebook.values(sweep.parameters)
        axes = {
            key: [notebook.values({key: value})[key] for value in values]
            for key, values in sweep.grid.items()
            if key in notebook.parameters
        }
        for combination in itertools.product(*axes.values()):
            values = fixed | dict(zip(axes, combination, strict=True))
            values |= {key: str(home / values[key]) for key in filter(values.get, parameters.PATHS)}
            job = Job(notebook.path, values, tuple(axes), root, sweep.timeout_minutes)
            jobs[job.folder] = job
    return sweep, list(jobs.values())


def _validated(path: Path) -> SweepFile:
    content = parameters.read_file(path)
    for given, model in ((content, SweepFile), (content.get("slurm"), Slurm)):
        for key in given if isinstance(given, dict) else ():
            if key not in model.model_fields:
                raise UsageError(f"{path}: {parameters.unknown('key', key, model.model_fields)}")
    if isinstance(content.get("notebooks"), str):
        content["notebooks"] = [content["notebooks"]]
    try:
        return SweepFile.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def run(sweep: SweepFile, jobs: list[Job]) -> Iterator[tuple[Job, str]]:
    """Each job with its outcome, as it ends. Those that finished earlier are not run again."""
    try:
        import submitit
    except ImportError:
        raise UnavailableError('A sweep needs submitit: `pip install ".[slurm]"`.') from None
    if sweep.executor == "slurm" and not shutil.which("sbatch"):
        raise UsageError("The executor is slurm, but there is no sbatch on this machine.")
    root, pending = jobs[0].root, [job for job in jobs if not job.page.exists()]
    files.require_writable(root)
    yield from ((job, "finished earlier") for job in jobs if job.page.exists())
    # A job stops itself at its limit. The scheduler's is later, for one that cannot.
    logs, minutes = str(root / "submitit"), math.ceil(sweep.timeout_minutes) + 3

    def outcome(submitted: Any) -> str:
        try:
            return str(submitted.result())
        except (submitit.core.utils.UncompletedJobError, submitit.core.utils.FailedJobError):
            return "failed"

    if pending and sweep.executor == "slurm":
        cluster = submitit.SlurmExecutor(logs)
        options = {key: value for key, value in sweep.slurm.model_dump().items() if value}
        cluster.update_parameters(time=minutes, job_name="gpukit", **options)
        try:
            array = cluster.submit_array(pending)
        except submitit.core.utils.FailedJobError as error:
            raise UsageError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
        for index in _as_they_leave([each.job_id for each in array]):
            left_a_result = array[index].paths.result_pickle.exists()
            yield pending[index], outcome(array[index]) if left_a_result else "failed"
    elif pending:
        local, free = submitit.LocalExecutor(logs), queue.SimpleQueue[str | None]()
        local.update_parameters(timeout_min=minutes)
        gpus: list[str | None] = [*stack.visible_gpus()] or [None]
        for gpu in gpus:
            free.put(gpu)

        def on_a_free_gpu(job: Job) -> tuple[Job, str]:
            gpu = free.get()
            try:
                return job, outcome(local.submit(job, gpu))
            finally:
                free.put(gpu)

        pool = ThreadPoolExecutor(len(gpus))
        try:
            futures = [pool.submit(on_a_free_gpu, job) for job in pending]
            yield from (future.result() for future in as_completed(futures))
        finally:
            pool.shutdown(cancel_futures=True)


def _as_they_leave(ids: list[str]) -> Iterator[int]:
    """Watches the queue. submitit would ask sacct, and without accounting wait for ever on a
    job that Slurm has killed."""
    waiting, pause = dict(enumerate(ids)), 1.0
    command = ["squeue", "--noheader", "--array", "--format=%i", "--jobs", ids[0].partition("_")[0]]
    while waiting:
        time.sleep(pause := min(1.2 * pause, 30))
        asked = subprocess.run(command, capture_output=True, text=True, check=False)
        if asked.returncode and "Invalid job id" not in asked.stderr:
            continue  # the controller is busy
        listed = set(asked.stdout.split())
        for index in [index for index, name in waiting.items() if name not in listed]:
            del waiting[index]
            yield index


def write_page(title: str, jobs: list[Job], outcomes: dict[Path, str]) -> Path:
    """For each notebook, how each run ended, and then each claim's verdict in every run."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for job in jobs:
        finished = job.page.exists()
        groups.setdefault(job.notebook.stem, []).append(
            {
                "label": job.label,
                "link": f"{job.folder.name}/{job.page.name if finished else 'log.txt'}",
                "outcome": outcomes.get(job.folder, "not run"),
                "summary": export.summary_in(job.page) if finished else None,
            }
        )
    page = jobs[0].root / "index.html"
    files.write_atomically(page, render("sweep.html", title=title, groups=groups))
    return page
