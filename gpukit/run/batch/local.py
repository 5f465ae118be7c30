"""Running a sweep's jobs on this machine, one at a time on each GPU."""

import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from gpukit.run.batch.job import Job


class _Running(NamedTuple):
    job: Job
    gpu: str | None
    process: subprocess.Popen[bytes]
    deadline: float


def run(jobs: list[Job], free_gpus: list[str | None]) -> Iterator[Job]:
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
