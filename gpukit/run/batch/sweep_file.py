"""Reading a sweep's YAML file, and making its jobs."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from gpukit import parameters
from gpukit.errors import UsageError
from gpukit.run import notebooks
from gpukit.run.batch.job import Job

MOST_JOBS = 10_000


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


def read(path: Path) -> tuple[SweepFile, list[Job]]:
    """Everything is checked here, before any job starts or any file is written."""
    sweep = _validated(path)
    home = path.resolve().parent
    count = len(sweep.notebooks) * math.prod(map(len, sweep.grid.values()))
    if not 0 < count <= MOST_JOBS:
        raise UsageError(
            f"{path}: it makes {count:,} jobs, and a sweep must have 1 to {MOST_JOBS:,}."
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


def _validated(path: Path) -> SweepFile:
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
