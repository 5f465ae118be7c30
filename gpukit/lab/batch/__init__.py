"""``gpukit sweep``: a grid of notebooks and parameters, run here or as a Slurm job array."""

import shutil
from collections.abc import Generator
from pathlib import Path

from gpukit import files
from gpukit.backends import doctor
from gpukit.errors import UsageError
from gpukit.lab.batch import local, slurm
from gpukit.lab.batch.job import Job
from gpukit.lab.batch.sweep_file import SweepFile
from gpukit.report.templating import render
from gpukit.revisions.folders import Known


def run(sweep: SweepFile, jobs: list[Job]) -> Generator[Job, None, None]:
    """Yield each job with its outcome, as it ends.

    A job is not run again if all that it read is unchanged. Closing the generator stops the jobs
    that are left.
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
        yield from local.run(pending, [*doctor.visible_gpus()] or [None])
    elif pending:
        yield from slurm.run(pending, sweep.slurm)


def write_page(title: str, jobs: list[Job]) -> Path:
    """Write the page that shows how each run ended, and each claim's verdict in every run."""
    page = files.index_in(jobs[0].root)
    files.write_atomically(page, render("sweep.html", title=title, jobs=jobs))
    return page
