"""A grid of notebooks and parameters, run here or as a Slurm job array."""

import functools
import hashlib
import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from gpukit import files, parameters
from gpukit.backends import doctor
from gpukit.errors import UnavailableError, UsageError
from gpukit.lab import notebooks, sealing
from gpukit.report import export
from gpukit.report.templating import render
from gpukit.results.summary import Problem, Summary
from gpukit.revisions.folders import Known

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


@dataclass
class Job:
    notebook: Path
    values: dict[str, Any]
    varied: tuple[str, ...]
    root: Path
    minutes: float
    outcome: str = "finished earlier"

    @property
    def name(self) -> str:
        return self.notebook.stem

    @property
    def folder(self) -> Path:
        identity = json.dumps([self.notebook.name, self.values], sort_keys=True)
        return self.root / f"{self.name}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"

    @property
    def page(self) -> Path:
        """A run writes it last, so a job that has one has finished."""
        return self.folder / f"{self.name}.html"

    @property
    def seal(self) -> Path:
        return self.folder / ".seal"

    def still_holds(self, confirmed: set[Known]) -> bool:
        return self.page.exists() and sealing.holds(self.seal, self.notebook, confirmed)

    @property
    def sound(self) -> bool:
        return self.summary is not None and self.summary.sound

    @property
    def label(self) -> str:
        shown = {k: Path(v).name if k in parameters.PATHS else v for k, v in self.values.items()}
        return ", ".join(f"{key} {shown[key]}" for key in self.varied) or "as given"

    @functools.cached_property
    def summary(self) -> Summary | None:
        return export.summary_in(self.page) if self.page.exists() else None

    @property
    def problems(self) -> list[Problem]:
        return [each for each in getattr(self.summary, "problems", []) if not each.on_purpose]

    def start(self, gpu: str | None) -> subprocess.Popen[bytes]:
        """In a process of its own, which hears of Ctrl-C only from the sweep."""
        self.folder.mkdir(exist_ok=True)
        self.seal.unlink(missing_ok=True)
        settings = self.folder / "parameters.yaml"
        files.write_atomically(settings, json.dumps(self.values, ensure_ascii=False))
        command = [sys.executable, "-m", "gpukit", "run", self.notebook, "-f", settings]
        env = os.environ | sealing.asking_for(self.seal, self.notebook)
        if gpu is not None:
            env["CUDA_VISIBLE_DEVICES"] = gpu
        with (self.folder / "log.txt").open("wb") as log:
            words = [*map(str, command), "--out", str(self.folder)]
            return subprocess.Popen(words, stdout=log, stderr=log, env=env, process_group=0)

    def __call__(self) -> str:
        """What Slurm runs."""
        return next(_here([self], [None])).outcome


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
    if twice := {"out", *sweep.parameters} & sweep.grid.keys() or {"out"} & sweep.parameters.keys():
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


def run(sweep: SweepFile, jobs: list[Job]) -> Generator[Job, None, None]:
    """Each job with its outcome, as it ends. One is not run again if all that it read is unchanged.

    Closing the generator stops the jobs that are left.
    """
    if sweep.executor == "slurm" and not shutil.which("sbatch"):
        raise UsageError("The executor is slurm, but there is no sbatch on this machine.")
    files.require_writable(jobs[0].root)
    confirmed: set[Known] = set()
    pending = [job for job in jobs if not job.still_holds(confirmed)]
    for job in pending:
        job.page.unlink(missing_ok=True)  # If the job now fails, its old report must not stand.
    yield from (job for job in jobs if job.page.exists())
    if sweep.executor == "local":
        yield from _here(pending, [*doctor.visible_gpus()] or [None])
    elif pending:
        yield from _on_slurm(pending, sweep.slurm)


def _here(jobs: list[Job], free: list[str | None]) -> Iterator[Job]:
    """One at a time on each of the ``free`` GPUs."""
    waiting = deque(jobs)
    running: dict[subprocess.Popen[bytes], tuple[Job, str | None, float]] = {}
    try:
        while waiting or running:
            while waiting and free:
                job, gpu = waiting.popleft(), free.pop(0)
                running[job.start(gpu)] = job, gpu, time.monotonic() + 60 * job.minutes
            time.sleep(0.05)
            for process, (job, gpu, deadline) in list(running.items()):
                if late := process.poll() is None and time.monotonic() > deadline:
                    _end(process)
                if process.returncode is not None:
                    del running[process]
                    free.append(gpu)
                    ended = "failed" if process.returncode else "finished"
                    job.outcome = "timed out" if late else ended
                    yield job
    finally:
        for process in running:
            _end(process)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # upon which it stops its notebook's kernel
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    process.kill()
    process.wait()


def _on_slurm(jobs: list[Job], slurm: Slurm) -> Iterator[Job]:
    try:
        import submitit
    except ImportError:
        raise UnavailableError('Slurm needs submitit: `pip install ".[slurm]"`.') from None
    failures = submitit.core.utils.UncompletedJobError, submitit.core.utils.FailedJobError
    cluster = submitit.SlurmExecutor(str(jobs[0].root / "submitit"))
    options = {key: value for key, value in slurm.model_dump().items() if value}
    # A job stops itself at its limit. The scheduler's is later, for one that cannot.
    cluster.update_parameters(time=math.ceil(jobs[0].minutes) + 3, job_name="gpukit", **options)
    try:
        left = dict(enumerate(cluster.submit_array(jobs)))
    except failures as error:
        raise UsageError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
    try:
        for index in _as_they_leave([each.job_id for each in left.values()]):
            submitted, jobs[index].outcome = left.pop(index), "failed"
            if submitted.paths.result_pickle.exists():
                with suppress(*failures):
                    jobs[index].outcome = submitted.result()
            yield jobs[index]
    finally:
        if left:
            subprocess.run(["scancel", *(each.job_id for each in left.values())], check=False)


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


def write_page(title: str, jobs: list[Job]) -> Path:
    """For each notebook, how each run ended, and then each claim's verdict in every run."""
    page = files.index_in(jobs[0].root)
    files.write_atomically(page, render("sweep.html", title=title, jobs=jobs))
    return page
