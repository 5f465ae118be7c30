"""Choosing the launches for an array that goes through shared memory."""

from gpukit.device.seam import Limits
from gpukit.ops.plan import WARP, Job, ceil_div, power_of_two, steps_of, widest_vector
from gpukit.ops.windows import Staging, resident_of


def vector_of(job: Job) -> int:
    _, length, inner = job.slices
    return widest_vector(job.itemsize, job.alignment, inner if inner > 1 else length)


def plan(job: Job, limits: Limits) -> tuple[Staging, ...]:
    vector = vector_of(job)
    steps, inner = steps_of(job, vector), job.slices.inner
    threads = job.block_size or min(256, limits.threads)
    usual = max(
        min(128 // (vector * job.itemsize), 32 if vector == 1 else 16)
        // job.inputs
        // (2 if job.sums else 1),
        1,
    )
    lanes = (
        min(power_of_two(inner // vector), WARP, 128 // (vector * job.itemsize)) if inner > 1 else 1
    )
    team = power_of_two(ceil_div(steps, usual))
    more = {"stages": 3, "each": 0} if job.sums else {}
    if team * lanes <= threads:
        turns = max(usual // ceil_div(steps, team), 1)
        return (Staging(vector, lanes, team, threads, 1, turns, **more),)
    for size in (threads, job.block_size or min(512, limits.threads)):
        team = size // lanes
        for factor in (1, 2):
            parts = power_of_two(ceil_div(steps, team * usual * factor))
            chosen = Staging(vector, lanes, team, size, parts, **more)
            if parts <= min(limits.cluster, team) and resident_of(job, chosen, limits):
                return (chosen,)
    team = threads // lanes
    part = Staging(vector, lanes, team, threads, ceil_div(steps, team * usual))
    return twice(job, limits, part, part._replace(**more))


def twice(job: Job, limits: Limits, first: Staging, second: Staging) -> tuple[Staging, ...]:
    lanes = (
        min(power_of_two(job.slices.inner // first.vector), first.lanes)
        if job.slices.inner > 1
        else 1
    )
    most = job.block_size or min(512, limits.threads)
    team = min(power_of_two(ceil_div(first.parts, 4)), most // lanes)
    merge = Staging(
        first.vector, lanes, team, max(team * lanes, min(most, 128)), first.parts, step="MERGE"
    )
    return first._replace(step="FIRST"), merge, second._replace(step="SECOND")
