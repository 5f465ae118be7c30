"""Many long rows with weights get kernels/layernorm/tuned_long.cu, which keeps those on chip."""

import functools
import math

from gpukit.device.interface import Geometry
from gpukit.device.kernel import Builtin, ceil_div, power_of_two
from gpukit.ops.reduction.launches import Launch, SliceKernel, direct
from gpukit.ops.reduction.plan import BANDWIDTH_BOUND_BYTES, Job, Plan, arrange

ROWS_PER_CLUSTER = 32  # Where rows are plenty, a cluster takes this many in turn.
MOST_ITEMS = 10  # A thread holds up to this many vectors of a row, and as many of the next.


def plan(weighted: Job) -> Plan | None:
    """Return a plan if the rows need a cluster, and there are enough of them to take in turn."""
    rows, length, _ = weighted.slices
    limits = weighted.limits
    vector = 16 // weighted.itemsize
    if weighted.alignment < 16 or rows < 2 * vector:
        return None
    # A block holds this row and the next, which takes the registers of two inputs.
    job = Job(weighted.slices, weighted.itemsize, alignment=16, inputs=2, limits=limits)

    block_sizes = job.block_sizes
    fewest_parts = limits.cluster // 2
    if job.bytes_per_multiprocessor >= BANDWIDTH_BOUND_BYTES:
        # tuned.cu has twice the items to a thread, and prefetches. Given this many rows, it is
        # faster until it too needs a large cluster.
        block_sizes = block_sizes[1:]
        fewest_parts = limits.cluster

    for threads in block_sizes:
        parts = power_of_two(ceil_div(length, threads * vector * MOST_ITEMS))
        fills_the_chip = rows * parts * threads >= 768 * limits.multiprocessors
        if max(fewest_parts, 2) <= parts <= limits.cluster and fills_the_chip:
            chosen = arrange(
                job, tile_width=1, threads_per_slice=threads, threads=threads, parts=parts
            )
            if _shared_bytes(chosen, arrays=2) < limits.shared_bytes - 1024:
                return chosen._replace(prefetch=False)  # The next row is on its way already.
    return None


def prepare(kernel: SliceKernel, chosen: Plan, job: Job) -> Launch:
    arrays = kernel.defines["WEIGHT"] + kernel.defines["BIAS"]
    long_kernel = kernel._replace(path="layernorm/tuned_long.cu", stats=0)
    count_clusters = functools.partial(_count_clusters, job.slices.length, chosen.vector)
    launch, _ = direct(long_kernel, chosen, job, _shared_bytes(chosen, arrays), count_clusters)
    return launch


def _shared_bytes(chosen: Plan, arrays: int) -> int:
    """Return the bytes in which a block keeps its columns of the weight, the bias, or both."""
    return arrays * chosen.items * chosen.threads * 16


def _count_clusters(
    length: int, vector: int, compiled: Builtin, one_cluster: Geometry, rows: int
) -> int:
    """Return the number of clusters to launch. All are resident at once, unless rows are many.

    Rows that lie a period apart start at the same place within a vector, so they line up with the
    same weights. Clusters come in sets of one period, so that each meets only such rows.
    """
    period = vector // math.gcd(vector, length)
    blocks_per_set = one_cluster.cluster * period
    resident_sets = max(compiled.function.capacity(one_cluster) // blocks_per_set, 1)
    rows_per_cluster = max(ceil_div(rows, resident_sets * period), 2)
    if rows_per_cluster > 2 * ROWS_PER_CLUSTER:
        rows_per_cluster = ROWS_PER_CLUSTER
    return ceil_div(rows, period * rows_per_cluster) * period
