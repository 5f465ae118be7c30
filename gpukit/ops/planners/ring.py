"""The launches of kernels/layernorm/ring_backward.cu, whose terms are those of ring.cuh.

One block fills a multiprocessor. The rules come from races of benchmarks/race_layernorm.py on an
H100 and an H200, where they are on average within 2% of each shape's best launch.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpukit.device.arrays import C_TYPES
from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, builtin, ceil_div, geometry_of
from gpukit.ops.arguments import real_dtype
from gpukit.ops.planners.launches import Launcher, resident_groups
from gpukit.ops.planners.reduction import CACHE_LINE_BYTES, SECTOR_BYTES, Slices, blocks_that_fit

VECTOR_BYTES = 16
FEWEST_VECTORS = 56  # A shorter row leaves too many of its warp's lanes idle.
LONG_BYTES = 16_384  # A longer row would need a cluster of tuned_backward.cu, which is slow.
STAGES = 3  # A fourth gains nothing.
SCHEDULERS = 4  # A multiprocessor shares out its warps, and its registers, among this many.
# For each itemsize, a thread with so many items needs this many registers.
REGISTERS = {
    2: {2: 96, 3: 128, 4: 168, 5: 255},
    4: {2: 80, 3: 96, 4: 128, 5: 168},
    8: {2: 96, 3: 128, 4: 168},
}


class Ring(NamedTuple):
    """These are the sizes of a launch."""

    items: int  # A thread holds this many vectors of a row.
    warps: int  # This many warps of a block share a row.
    teams: int  # A block works on this many rows at once.
    cluster: int  # This many blocks share a row.

    @property
    def threads(self) -> int:
        return self.teams * self.warps * WARP

    @property
    def shared_bytes(self) -> int:
        return self.threads * STAGES * 2 * self.items * VECTOR_BYTES


class RingJob(NamedTuple):
    """This is what a launch depends on. Every array must start on a boundary of 16 bytes."""

    rows: Slices
    dtype: np.dtype
    limits: Limits
    weighted: bool = True

    @property
    def vectors(self) -> int:
        return self.rows.length * self.dtype.itemsize // VECTOR_BYTES

    def fits(self, ring: Ring) -> bool:
        """A team has four mailboxes, each with a barrier and five numbers from every warp."""
        letters = ring.cluster * ring.warps * 5 * real_dtype(self.dtype).itemsize
        mailboxes = ring.teams * 4 * (letters + 16)  # These are static, so they get 48 kB at most.
        room = min(self.limits.shared_bytes - ring.shared_bytes, 48 * 1024)
        return mailboxes <= room and ring.threads <= self.limits.threads


def plan(job: RingJob) -> Ring | None:
    """Return the launch, or None if tuned_backward.cu is to take these rows.

    That kernel can be the faster where rows start within a sector, or short ones within a line.
    """
    row_bytes = job.rows.length * job.dtype.itemsize
    is_aligned = row_bytes % (SECTOR_BYTES if row_bytes > LONG_BYTES else CACHE_LINE_BYTES) == 0
    if not (job.limits.since_hopper and is_aligned and job.vectors >= FEWEST_VECTORS):
        return None
    return min(candidates(job), key=_rank, default=None)


def candidates(job: RingJob) -> Iterator[Ring]:
    """Yield every launch that holds a row and fits on a multiprocessor."""
    for items, registers in REGISTERS[job.dtype.itemsize].items():
        room = SCHEDULERS * blocks_that_fit(job.limits, SCHEDULERS * WARP, registers)
        for cluster in (size for size in (1, 2, 4, 8, 16) if size <= job.limits.cluster):
            warps = ceil_div(job.vectors, WARP * items * cluster)
            rings = (Ring(items, warps, teams, cluster) for teams in range(1, room // warps + 1))
            yield from filter(job.fits, rings)


def _rank(ring: Ring) -> tuple[float, ...]:
    """Take the smallest cluster whose blocks have two teams, and then the fewest instructions.

    A narrow share of the row means few partial sums, so failing two teams, the largest cluster is
    best. But one of 16 leaves multiprocessors idle, and comes last. In each turn a warp works
    through its items, and then joins the statistics of its team's warps, 32 at a time.
    """
    cluster = ring.cluster if ring.teams > 1 else -ring.cluster
    busiest = ceil_div(ring.teams * ring.warps, SCHEDULERS)
    turn = ring.items + ceil_div(ring.cluster * ring.warps, WARP)
    instructions_per_row = busiest * turn / ring.teams
    return ring.cluster > 8, ring.teams == 1, cluster, instructions_per_row, -ring.threads


def prepare(job: RingJob, ring: Ring) -> tuple[Launcher, int]:
    """Return a launch that takes the addresses of dy, x, weight, dx and the partial sums, and eps.

    Return with it the number of groups, each of which leaves a row of those sums.
    """
    rows, length, _ = job.rows
    kernel = builtin(
        "layernorm/ring_backward.cu",
        "layernorm_backward",
        T=C_TYPES[job.dtype],
        WEIGHT=job.weighted,
        ITEMS=ring.items,
        TEAM_WARPS=ring.warps,
        TEAMS=ring.teams,
        CLUSTER=ring.cluster,
        STAGES=STAGES,
    )
    one_group = geometry_of(ring.cluster, ring.threads, ring.shared_bytes, ring.cluster)
    groups = min(resident_groups(kernel, one_group, rows), ceil_div(rows, ring.teams))
    geometry = geometry_of(groups * ring.cluster, ring.threads, ring.shared_bytes, ring.cluster)
    return lambda *arguments: kernel.launch(geometry, *arguments, rows, length), groups
