"""Running a sweep's jobs as a Slurm job array, through submitit."""

import math
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress

from gpukit.errors import UnavailableError, UsageError
from gpukit.run.batch import local
from gpukit.run.batch.job import Job
from gpukit.run.batch.sweep_file import Slurm


def run(jobs: list[Job], slurm: Slurm) -> Iterator[Job]:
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
    return next(local.run([job], [None])).outcome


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
