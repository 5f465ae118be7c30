"""``gpukit sweep``: a YAML file's grid of notebooks and parameters, run here or on Slurm."""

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
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from gpukit import digests, files, fingerprint, parameters
from gpukit.device import doctor
from gpukit.errors import UnavailableError, UsageError
from gpukit.fingerprint import Fingerprint
from gpukit.lab import journal
from gpukit.paths import without_passwords
from gpukit.report import export, render
from gpukit.results.summary import Problem, Summary
from gpukit.run import notebooks

MAX_JOBS = 10_000


class Slurm(BaseModel):
    """These go to submitit, as its options of the same names."""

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
    grid: dict[str, list[Any]] = {}  # Every combination is a job.
    parameters: dict[str, Any] = {}  # These are the same in all jobs.
    out: str = ""
    executor: Literal["local", "slurm"] = "local"
    timeout_minutes: float = Field(30, gt=0, allow_inf_nan=False)
    slurm: Slurm = Slurm()


@dataclass
class Job:
    """One notebook with one set of parameters, in a folder of its own."""

    notebook: Path
    values: dict[str, Any]
    varied: tuple[str, ...]  # These parameters differ from job to job.
    root: Path  # The sweep's folder holds the folders of its jobs.
    minutes: float  # The job is stopped after this long.
    outcome: str = "finished earlier"
    start_digest: str = ""  # This covers the project, the software and the notebook.
    results: tuple[Path, ...] = ()  # These folders hold the sweep's results.

    @property
    def name(self) -> str:
        return self.notebook.stem

    @property
    def folder(self) -> Path:
        identity = json.dumps([self.notebook.name, self.values], sort_keys=True, default=str)
        return self.root / f"{self.name}-{hashlib.sha256(identity.encode()).hexdigest()[:10]}"

    @property
    def page(self) -> Path:
        """A run writes its page last, so a job that has one has finished."""
        return self.folder / f"{self.name}.html"

    @property
    def fingerprint_file(self) -> Path:
        return self.folder / ".fingerprint"

    def still_holds(self) -> bool:
        """Say whether the job has finished, and nothing has changed since.

        A failure may come from memory that was short, so such a job is always run again.
        """
        try:
            stored = Fingerprint.model_validate_json(self.fingerprint_file.read_bytes())
        except (OSError, ValidationError):
            return False
        summary = export.summary_in(self.page) if self.page.exists() else None
        if summary is None or any(each.outcome == "failed" for each in summary.problems):
            return False
        return stored.holds(self.start_digest, self.results)

    @property
    def label(self) -> str:
        shown = {k: Path(v).name if k in parameters.PATHS else v for k, v in self.values.items()}
        return without_passwords(", ".join(f"{k} {shown[k]}" for k in self.varied)) or "as given"

    @functools.cached_property
    def summary(self) -> Summary | None:
        return export.summary_in(self.page) if self.page.exists() else None

    @property
    def sound(self) -> bool:
        return self.summary is not None and self.summary.sound

    @property
    def problems(self) -> list[Problem]:
        if self.summary is None:
            return []
        return [problem for problem in self.summary.problems if not problem.on_purpose]

    def start(self, gpu: str | None) -> subprocess.Popen[bytes]:
        """Start it in a process group of its own, so that it hears of Ctrl-C only from us."""
        self.folder.mkdir(exist_ok=True)
        self.fingerprint_file.unlink(missing_ok=True)
        settings = self.folder / "parameters.yaml"
        files.write_atomically(settings, json.dumps(self.values, ensure_ascii=False, default=str))
        command = [sys.executable, "-m", "gpukit", "run", str(self.notebook)]
        command += ["-f", str(settings), "--out", str(self.folder)]
        env = os.environ | journal.job_environment(
            self.fingerprint_file, self.start_digest, self.results
        )
        if gpu is not None:
            env["CUDA_VISIBLE_DEVICES"] = gpu
        with (self.folder / "log.txt").open("wb") as log:
            return subprocess.Popen(command, stdout=log, stderr=log, env=env, process_group=0)


def read(path: Path) -> tuple[SweepFile, list[Job]]:
    """Everything is checked here, before any job starts or any file is written."""
    sweep = _load(path)
    home = path.resolve().parent
    count = len(sweep.notebooks) * math.prod(map(len, sweep.grid.values()))
    if not 0 < count <= MAX_JOBS:
        raise UsageError(
            f"{path}: it makes {count:,} jobs, and a sweep must have 1 to {MAX_JOBS:,}."
        )
    bundled = notebooks.bundled()
    chosen = [notebooks.find(n if n in bundled else str(home / n)) for n in sweep.notebooks]
    keys = ["out", *sweep.parameters, *sweep.grid]
    notebooks.require_known(keys[1:], chosen)
    for key in keys:
        if keys.count(key) > 1:
            raise UsageError(f"{path}: {key} is set in two places; `out` belongs at the top.")

    root = home / (sweep.out or f"reports/runs/{path.stem}")
    # A value that is listed twice gives the same folder, and so only one job.
    jobs = {job.folder: job for each in chosen for job in _jobs_of(each, sweep, home, root)}
    return sweep, list(jobs.values())


def _jobs_of(
    notebook: notebooks.Notebook, sweep: SweepFile, home: Path, root: Path
) -> Iterator[Job]:
    fixed = notebook.values(sweep.parameters)
    axes = {
        key: [notebook.values({key: value})[key] for value in values]
        for key, values in sweep.grid.items()
        if key in notebook.parameters
    }
    for combination in itertools.product(*axes.values()):
        values = fixed | dict(zip(axes, combination, strict=True))
        for key in parameters.PATHS:
            if values.get(key):
                values[key] = str(home / values[key])
        yield Job(notebook.path, values, tuple(axes), root, sweep.timeout_minutes)


def _load(path: Path) -> SweepFile:
    content = parameters.read_file(path)
    _require_known_keys(content, SweepFile, path)
    if isinstance(content.get("slurm"), dict):
        _require_known_keys(content["slurm"], Slurm, path)
    if isinstance(content.get("notebooks"), str):
        content["notebooks"] = [content["notebooks"]]
    try:
        return SweepFile.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def _require_known_keys(given: dict[str, Any], model: type[BaseModel], path: Path) -> None:
    for key in given:
        if key not in model.model_fields:
            raise UsageError(f"{path}: {parameters.unknown('key', key, model.model_fields)}")


def run(sweep: SweepFile, jobs: list[Job]) -> Generator[Job, None, None]:
    """Yield each job with its outcome, as it ends.

    A job is not run again if its fingerprint holds. Closing the generator stops the jobs
    that are left.
    """
    if sweep.executor == "slurm" and not shutil.which("sbatch"):
        raise UsageError("The executor is slurm, but there is no sbatch on this machine.")
    files.require_writable(jobs[0].root)
    _take_digests(jobs)
    pending = [job for job in jobs if not job.still_holds()]
    for job in pending:
        job.page.unlink(missing_ok=True)  # If the job now fails, its old report must not stand.
    yield from (job for job in jobs if job.page.exists())
    if sweep.executor == "local":
        yield from _run_locally(pending, [*doctor.visible_gpus()] or [None])
    elif pending:
        yield from _run_on_slurm(pending, sweep.slurm)


def _take_digests(jobs: list[Job]) -> None:
    root = jobs[0].root.resolve()
    # Results that lie among the project's own files are left out folder by folder.
    is_shared = any(each.is_relative_to(root) for each in (Path.cwd(), jobs[0].notebook.resolve()))
    results = tuple(job.folder.resolve() for job in jobs) if is_shared else (root,)
    software = fingerprint.of_software()
    of_project = functools.cache(lambda *places: fingerprint.of_project(places, results))
    for job in jobs:
        inputs = (value for name, value in job.values.items() if name != "out")
        folders = Path.cwd().resolve(), job.notebook.resolve().parent
        project = of_project(*folders, *fingerprint.paths_among(inputs))
        job.start_digest = digests.of_text(software, project, digests.of_file(job.notebook))
        job.results = results


def write_page(title: str, jobs: list[Job]) -> Path:
    """Write the page that shows how each run ended, and each claim's verdict in every run."""
    page = files.index_in(jobs[0].root)
    files.write_atomically(page, render("sweep.html", title=title, jobs=jobs))
    return page


class _Running(NamedTuple):
    job: Job
    gpu: str | None
    process: subprocess.Popen[bytes]
    deadline: float


def _run_locally(jobs: list[Job], free_gpus: list[str | None]) -> Iterator[Job]:
    """Yield each job as it ends. A GPU of None leaves the choice to the environment."""
    waiting = deque(jobs)
    running: list[_Running] = []
    try:
        while waiting or running:
            while waiting and free_gpus:
                job = waiting.popleft()
                gpu = free_gpus.pop(0)
                deadline = time.monotonic() + 60 * job.minutes
                running.append(_Running(job, gpu, job.start(gpu), deadline))
            time.sleep(0.05)
            for each in list(running):
                if outcome := _outcome(each):
                    running.remove(each)
                    free_gpus.append(each.gpu)
                    each.job.outcome = outcome
                    yield each.job
    finally:
        for each in running:
            _stop(each.process)


def _outcome(running: _Running) -> str:
    """Say how the job ended, or return nothing if it may go on. A job that is late is stopped."""
    status = running.process.poll()
    if status is not None:
        return "failed" if status else "finished"
    if time.monotonic() < running.deadline:
        return ""
    _stop(running.process)
    return "timed out"


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()  # On this signal, the job stops its notebook's kernel.
    with suppress(subprocess.TimeoutExpired):
        process.wait(10)
    process.kill()
    process.wait()


def _run_on_slurm(jobs: list[Job], slurm: Slurm) -> Iterator[Job]:
    """Yield each job as it leaves the queue."""
    try:
        import submitit
    except ImportError:
        raise UnavailableError('Slurm needs submitit: `pip install ".[slurm]"`.') from None
    failures = submitit.core.utils.UncompletedJobError, submitit.core.utils.FailedJobError
    cluster = submitit.SlurmExecutor(str(jobs[0].root / "submitit"))
    options = {key: value for key, value in slurm.model_dump().items() if value}
    # A job stops itself at its limit. The scheduler's limit is later, for a job that cannot.
    cluster.update_parameters(time=math.ceil(jobs[0].minutes) + 3, job_name="gpukit", **options)
    try:
        queued = dict(enumerate(cluster.map_array(_run_on_a_node, jobs)))
    except failures as error:
        raise UsageError(f"Slurm refused the jobs: {' '.join(str(error).split())}") from None
    try:
        for index in _as_they_leave([each.job_id for each in queued.values()]):
            submitted = queued.pop(index)
            jobs[index].outcome = "failed"
            if submitted.paths.result_pickle.exists():
                with suppress(*failures):
                    jobs[index].outcome = submitted.result()
            yield jobs[index]
    finally:
        if queued:
            subprocess.run(["scancel", *(each.job_id for each in queued.values())], check=False)


def _run_on_a_node(job: Job) -> str:
    return next(_run_locally([job], [None])).outcome


def _as_they_leave(ids: list[str]) -> Iterator[int]:
    """Watch the queue, and yield the index of each job that has left it.

    submitit would ask sacct, and on a cluster without accounting it would wait for ever on a job
    that Slurm has killed.
    """
    waiting = dict(enumerate(ids))
    array = ids[0].partition("_")[0]
    command = ["squeue", "--noheader", "--array", "--format=%i", "--jobs", array]
    pause = 1.0
    while waiting:
        pause = min(1.2 * pause, 30)
        time.sleep(pause)
        asked = subprocess.run(command, capture_output=True, text=True, check=False)
        if asked.returncode and "Invalid job id" not in asked.stderr:
            continue  # The controller is busy.
        listed = set(asked.stdout.split())
        gone = [index for index, name in waiting.items() if name not in listed]
        for index in gone:
            del waiting[index]
            yield index
