"""The windows that a staged launch cuts an array into: the host's side of common/window.cuh."""

from typing import NamedTuple

from gpukit.device.kernel import ceil_div
from gpukit.ops.reduction.plan import Job, blocks_that_fit


class Staging(NamedTuple):
    """The choices for one launch of kernels/common/staged.cuh."""

    vector: int
    lanes: int
    team: int
    threads: int
    parts: int = 1  # that a slice is cut into
    turns: int = 1  # the most in which a block works through a window
    stages: int = 1  # windows that a block has room for; with more than one, it stays resident
    step: str = "ONLY"  # or FIRST, MERGE or SECOND, where slices are read twice

    @property
    def cluster(self) -> int:
        return self.parts if self.step == "ONLY" else 1


class Cut(NamedTuple):
    """As in window.cuh."""

    windows: int
    parts: int
    span: int
    longer: int
    take: int
    across: int
    turns: int
    pitch: int
    room: int

    @property
    def flat(self) -> bool:
        return not self.pitch


def cut_of(job: Job, staging: Staging) -> Cut:
    (outer, length, inner), wide = job.slices, 16 // job.itemsize
    span, longer = divmod(job.steps(staging.vector), staging.parts)
    steps, per_turn = span + (longer > 0), staging.threads // staging.team
    columns, most = (inner // staging.vector if inner > 1 else 1), staging.turns * per_turn
    if columns <= most:
        take, across, pitch = min(most // columns, outer) if staging.parts == 1 else 1, 1, 0
        turns, windows = ceil_div(take * columns, per_turn), ceil_div(outer, take)
        held = (take - 1) * length * inner + steps * (inner if inner > 1 else staging.vector)
    else:
        turns = ceil_div(columns, ceil_div(columns, most) * per_turn)
        take = turns * per_turn * staging.vector
        across = ceil_div(inner, take)
        # Runs must not share a vector of shared memory, whatever their phases.
        gap = 0 if job.alignment == 16 and (inner | take) % wide == 0 else wide - 1
        pitch = take + gap + (inner - take - gap) % wide
        windows, held = outer * across, steps * pitch
    room = ceil_div(held + wide - 1, wide) * wide
    return Cut(windows, staging.parts, span, longer, take, across, turns, pitch, room)


def items_of(job: Job, staging: Staging) -> int:
    return ceil_div(job.steps(staging.vector), staging.parts * staging.team)


def shared_bytes(job: Job, staging: Staging) -> int:
    if staging.step == "MERGE":
        return 0
    buffers = staging.stages * job.inputs + (staging.step != "FIRST")
    elements = staging.threads * items_of(job, staging) * staging.vector
    sums = elements * max(job.itemsize, 4) if job.sums and staging.step != "FIRST" else 0
    return max(buffers * cut_of(job, staging).room * job.itemsize, sums)


def registers_of(job: Job, staging: Staging) -> int:
    """An estimate of what a thread needs."""
    words = max(job.itemsize // 4, 1)
    kept = (job.sums if staging.step != "FIRST" else 0) * staging.vector * words
    item = job.inputs * ceil_div(staging.vector * job.itemsize, 4) + kept
    slices = staging.vector if job.slices.inner > 1 else 1
    working = (30 + 2 * slices + 12 * (staging.stages > 1)) * (3 if words == 2 else 2) // 2
    return ceil_div(items_of(job, staging) * item + working, 8) * 8


def resident_of(job: Job, staging: Staging) -> int:
    """The blocks that a multiprocessor has registers for: 0 if there is no room for one."""
    registers = registers_of(job, staging)
    if registers > 255 or shared_bytes(job, staging) > job.limits.shared_bytes - 16 * 1024:
        return 0
    return blocks_that_fit(job.limits, staging.threads, registers)
