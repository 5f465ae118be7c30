"""``gpukit sweep``: a grid of notebooks and parameters, run here or as a Slurm job array."""

import functools
import shutil
from collections.abc import Generator
from pathlib import Path

from gpukit import digests, files, fingerprint
from gpukit.backends import doctor
from gpukit.errors import UsageError
from gpukit.report.templating import render
from gpukit.run.batch import local, slurm
from gpukit.run.batch.job import Job
from gpukit.run.batch.sweep_file import SweepFile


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
        yield from local.run(pending, [*doctor.visible_gpus()] or [None])
    elif pending:
        yield from slurm.run(pending, sweep.slurm)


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
