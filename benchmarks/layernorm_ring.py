"""These functions launch kernels/layernorm/ring_backward.cu, whose terms are those of ring.cuh.

No plan chooses that kernel yet: race_layernorm.py finds out where it should.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpukit.device.arrays import C_TYPES, allocate
from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, Builtin, builtin, ceil_div, geometry_of
from gpukit.ops.arguments import real_dtype
from gpukit.ops.planners.launches import Launcher, resident_groups
from gpukit.ops.planners.layernorm import _sum_partials
from gpukit.ops.planners.reduction import Slices, blocks_that_fit

VECTOR_BYTES = 16
MAX_CLUSTER = 8
# For each itemsize, a thread with so many items is given this many registers.
REGISTERS = {
    2: {2: 96, 3: 128, 4: 168, 5: 255, 6: 255, 7: 255},
    4: {2: 80, 3: 96, 4: 128, 5: 168},
    8: {2: 96, 3: 128, 4: 168},
}


class Ring(NamedTuple):
    """These are the sizes of a launch."""

    items: int  # A thread holds this many vectors of a row.
    warps: int  # This many warps of a block share a row.
    teams: int  # A block works on this many rows at once.
    cluster: int  # This many blocks share a row.
    stages: int  # A warp has slots for this many rows.
    resident: int = 1  # This many blocks should fit on a multiprocessor.
    lockstep: bool = False  # If true, the block meets in every turn. Before Hopper it must.

    @property
    def threads(self) -> int:
        return self.teams * self.warps * WARP


class RingJob(NamedTuple):
    """This is what a launch depends on. dx must start on a boundary of 16 bytes."""

    rows: Slices
    dtype: np.dtype
    limits: Limits
    weighted: bool = True
    x_phase: int = 0  # x starts this many elements past a boundary: see phase_of.
    dy_phase: int = 0

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def period(self) -> int:
        """Rows that lie this far apart start at the same place within a vector."""
        return self.vector // math.gcd(self.vector, self.rows.length)

    @property
    def vectors(self) -> int:
        """Return the most vectors that a row touches."""
        latest_start = self.vector - self.vector // self.period
        return ceil_div(latest_start + self.rows.length, self.vector)

    def warps(self, items: int, cluster: int) -> int:
        """Return the warps that each block needs for a row."""
        return ceil_div(self.vectors, WARP * items * cluster)

    def ring_bytes(self, ring: Ring) -> int:
        """Return a block's dynamic shared memory."""
        slot = 2 * ring.items * WARP + bool(self.x_phase) + bool(self.dy_phase)
        return ring.teams * ring.warps * ring.stages * slot * VECTOR_BYTES

    def fits(self, ring: Ring) -> bool:
        """Say whether a multiprocessor has shared memory for the resident blocks."""
        letters = ring.cluster * ring.warps * 5 * real_dtype(self.dtype).itemsize
        mailboxes = ring.teams * 4 * (letters + 16)
        reserved = 1024 * (ring.resident - 1)  # The limit leaves out only one block's.
        needed = ring.resident * (self.ring_bytes(ring) + mailboxes) + reserved
        return needed <= self.limits.shared_bytes and ring.threads <= self.limits.threads


def phase_of(pointer: int, dtype: np.dtype) -> int:
    return pointer % VECTOR_BYTES // dtype.itemsize


def plausible(job: RingJob) -> Iterator[Ring]:
    """Yield the launches that fill a multiprocessor with few idle lanes, in small clusters."""
    limits = job.limits
    for items, registers in REGISTERS[job.dtype.itemsize].items():
        # Each quarter of a multiprocessor has registers of its own.
        room = 4 * blocks_that_fit(limits, 4 * WARP, registers)
        sizes = range(1, min(MAX_CLUSTER, limits.cluster) + 1)
        clusters = [size for size in sizes if job.warps(items, size) <= room]
        for cluster, stages in itertools.product(clusters[:3], (3, 4)):
            warps = job.warps(items, cluster)
            idles = job.vectors < 0.75 * cluster * warps * WARP * items
            fewer_items_do = items > 2 and job.warps(items - 1, cluster) == warps
            needless_cluster = cluster > 1 and job.warps(items, 1) <= room // 2
            if idles or fewer_items_do or needless_cluster:
                continue
            teams = room // warps
            ring = Ring(items, warps, teams, cluster, stages, lockstep=not limits.since_hopper)
            while ring.teams > 1 and not job.fits(ring):
                ring = ring._replace(teams=ring.teams - 1)
            if job.fits(ring):
                yield ring


def compiled(job: RingJob, ring: Ring) -> Builtin:
    if ring.cluster * ring.warps * WARP * ring.items < job.vectors:
        raise ValueError(f"{ring} cannot hold a row of {job.rows.length}")
    return builtin(
        "layernorm/ring_backward.cu",
        "layernorm_backward",
        T=C_TYPES[job.dtype],
        WEIGHT=job.weighted,
        RAGGED=job.period > 1,
        X_PHASE=job.x_phase,
        DY_PHASE=job.dy_phase,
        ITEMS=ring.items,
        TEAM_WARPS=ring.warps,
        TEAMS=ring.teams,
        CLUSTER=ring.cluster,
        STAGES=ring.stages,
        RESIDENT=ring.resident,
        LOCKSTEP=ring.lockstep,
    )


def prepare(job: RingJob, ring: Ring) -> Launcher:
    """Return a launch that takes the addresses of dy, x, weight, dx, dweight and dbias, and eps."""
    rows, length, _ = job.rows
    kernel = compiled(job, ring)
    shared_bytes = job.ring_bytes(ring)
    one_group = geometry_of(ring.cluster, ring.threads, shared_bytes, ring.cluster)
    groups = min(resident_groups(kernel, one_group, rows), ceil_div(rows, ring.teams))
    # A group's rows must all start alike, as they also do if it has only one.
    groups = max(groups // job.period * job.period, min(job.period, rows))
    geometry = geometry_of(groups * ring.cluster, ring.threads, shared_bytes, ring.cluster)
    sum_partials = _sum_partials(groups, length, job.dtype, job.limits)

    def launch(dy: int, x: int, weight: int, dx: int, dweight: int, dbias: int, eps: float) -> None:
        partials = allocate((groups, 2, length), real_dtype(job.dtype))
        kernel.launch(geometry, dy, x, weight, dx, partials.ptr, eps, rows, length)
        sum_partials(partials.ptr, dweight, dbias)

    return launch
