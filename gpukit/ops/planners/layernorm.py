"""Layernorm's tuned launches, and the ways in which they depart from the rules of reduction.py."""

import functools
import math

import numpy as np

from gpukit.device.arrays import C_TYPES, allocate
from gpukit.device.interface import Geometry, Limits
from gpukit.device.kernel import WARP, Builtin, builtin, ceil_div, geometry_of, next_power_of_two
from gpukit.ops.arguments import real_dtype
from gpukit.ops.planners import ring, staging
from gpukit.ops.planners.direct import DirectPlan, arrange, plan
from gpukit.ops.planners.launches import (
    Launcher,
    SliceKernel,
    direct,
    planned,
    resident_groups,
    staged,
)
from gpukit.ops.planners.reduction import (
    BANDWIDTH_BOUND_BYTES,
    CACHE_LINE_BYTES,
    LATENCY_BOUND_BYTES,
    TWO_WAVES_BYTES,
    Choice,
    ReductionJob,
    Slices,
    WindowSize,
)


class WeightedJob(ReductionJob):
    """This is forward with a weight or a bias, which each thread loads once its row is reduced."""

    @property
    def vector(self) -> int:
        """In a tiny job, the code that lines up ragged weights takes longer to fetch than a row."""
        if self.bytes_per_multiprocessor < LATENCY_BOUND_BYTES:
            return self.even_vector
        return super().vector

    @property
    def _packed_halves(self) -> bool:
        """Say whether rows are whole vectors of halves. Widened, their weights double in size."""
        return self.vector == 8 and self.slices.length % 8 == 0

    def scattered(self) -> bool:
        """Rows that tile a cache line exactly share their weights best when loaded directly."""
        length = self.slices.length
        if self.vector_bytes == 16 and length == next_power_of_two(length):
            return False
        return super().scattered()

    def item_counts(self) -> tuple[int, int]:
        return (6, 20) if self._packed_halves else super().item_counts()

    def fewest_items(self) -> int:
        """One wide item is enough, since the weights are further loads in flight."""
        return 1 if self.vector_bytes == 16 else 2

    def shortest_run(self) -> int:
        """Halves are bound by their arithmetic, which fewer threads with more items spare."""
        return CACHE_LINE_BYTES // 2 if self._packed_halves else CACHE_LINE_BYTES

    def data_registers(self, items: int, blocks: int, cluster: int) -> int:
        """Leave room for four items' weights at once, or for all if a block is alone."""
        if cluster == 1 and blocks <= self.limits.multiprocessors:
            return self.limits.registers
        registers = super().data_registers(items, blocks, cluster)
        if self._packed_halves:
            return max(registers, 8 * min(items, 4))
        return registers

    def choices(self) -> list[Choice]:
        """Blocks all over the chip wait for their weights as well, so any cluster comes first."""
        return sorted(super().choices(), key=lambda choice: choice.spread)

    def window_size(self, which_pass: str) -> WindowSize | None:
        """Weights are as many bytes again to wait for, so blocks of halves fetch ahead."""
        _, usual, _ = self.block_sizes
        if self.itemsize == 2 and which_pass == "SECOND":
            elements = 8 if self.even_vector > 1 else 16
            return WindowSize(usual, elements, stages=2)
        if self.itemsize > 2 and which_pass != "ONLY":
            return WindowSize(usual, elements=16)
        return None


class BackwardJob(ReductionJob):
    """Backward's blocks stay and take rows in turn, adding up dweight and dbias as they go.

    These rules are for the rows that ring.py does not take.
    """

    running_sums = 2

    @property
    def vector(self) -> int:
        """A thread's sums must meet the same columns in every row, so no row is ragged."""
        return self.even_vector

    def scattered(self) -> bool:
        """The next row is already on its way, which hides all but the narrowest loads."""
        longest = 1024 if self.vector_bytes == 2 else 12
        return self.slices.length <= longest

    def item_counts(self) -> tuple[int, int]:
        """Each element takes six registers, or twelve in float64.

        A thread takes half as many again if a small block's threads then hold a row. Fewer blocks
        are then resident, and so fewer write sums. Narrow loads gain only with a warp to a row.
        """
        elements = 8 if self.itemsize == 8 else 16
        usual = elements // self.vector
        more = 3 * usual // 2
        threads = next_power_of_two(ceil_div(self.steps(self.vector), more))
        long_runs = self.vector_bytes == 16 or threads >= WARP
        tiny = self.bytes_per_multiprocessor < LATENCY_BOUND_BYTES
        takes_more = threads <= self.block_sizes[0] and long_runs and not tiny
        return (more if takes_more else usual), 2 * usual

    def data_registers(self, items: int, blocks: int, cluster: int) -> int:
        """A thread holds its share of this row and of the next, and its sums."""
        one_row = super().data_registers(items, blocks, cluster)
        sums = self.running_sums * items * self.vector * max(self.itemsize // 4, 1)
        return 2 * one_row + sums

    def choices(self) -> list[Choice]:
        _, usual, large = self.block_sizes
        items, most = self.item_counts()
        return [
            Choice("usual block", usual, items, 1),
            # With only two items to a thread, a row seldom fills a large block.
            Choice("large block", large, items, 1, self.itemsize < 8 and items > 2),
            Choice("cluster, most items", usual, most, 16),
        ]

    def prefetches(self, threads_per_slice: int, cluster: int) -> bool:
        """The next row is enough in flight, except for halves in long rows or in few blocks."""
        if self.inputs * self.bytes_per_multiprocessor < TWO_WAVES_BYTES:
            return False
        length = self.slices.length
        few_blocks = length > 16 * threads_per_slice * cluster  # Only one then has the registers.
        return self.itemsize == 2 and self.vector > 1 and (few_blocks or length > 2048)

    def window_size(self, which_pass: str) -> WindowSize | None:
        """The pass that keeps sums stays resident, so it needs a second stage to fetch ahead."""
        small, usual, _ = self.block_sizes
        if which_pass == "FIRST":
            return WindowSize(usual, elements=32)
        threads = small if which_pass == "SECOND" else usual
        return WindowSize(threads, elements=32, stages=2)


def forward_launcher(kernel: SliceKernel, job: ReductionJob) -> Launcher:
    if isinstance(job, WeightedJob) and not job.block_size:
        chosen = _plan_long_rows(job)
        if chosen:
            return _long_rows_launcher(kernel, chosen, job)
    return planned(kernel, job)


@functools.lru_cache(maxsize=4096)
def backward_launcher(
    rows: Slices, dtype: np.dtype, aligned: int, limits: Limits, weighted: bool
) -> Launcher:
    """Return a launch that takes the addresses of dy, x, weight, dx, dweight and dbias, and eps."""
    ring_job = ring.RingJob(rows, dtype, limits, weighted)
    if aligned == 16 and (sizes := ring.plan(ring_job)):
        return ring_launcher(ring_job, sizes)

    job = BackwardJob(rows, dtype.itemsize, aligned, inputs=2, limits=limits)
    kernel = SliceKernel(
        "layernorm/tuned_backward.cu",
        "layernorm_backward",
        stats=6,
        dtype=dtype,
        defines={"WEIGHT": weighted},
        loads_weights=weighted,
    )
    chosen = plan(job)
    if chosen:
        # At the end, a block adds up its threads' running sums in shared memory.
        shared_bytes = chosen.threads * chosen.items * chosen.vector * real_dtype(dtype).itemsize
        gradients, groups = direct(kernel, chosen, job, shared_bytes, resident_groups)
    else:
        gradients, groups = staged(kernel, staging.plan(job), job)

    def launch(dy: int, x: int, weight: int, dx: int, dweight: int, dbias: int, eps: float) -> None:
        if groups == 1:  # The one group's sums are the results, so there are no partial sums.
            gradients(dy, x, weight, dx, 0, dweight, dbias, eps)
            return
        partials = allocate((groups, 2, rows.length), real_dtype(dtype))
        gradients(dy, x, weight, dx, partials.ptr, dweight, dbias, eps)
        _sum_partials(groups, rows.length, dtype, limits)(partials.ptr, dweight, dbias)

    return launch


def ring_launcher(job: ring.RingJob, sizes: ring.Ring) -> Launcher:
    gradients, groups = ring.prepare(job, sizes)
    sum_partials = _sum_partials(groups, job.rows.length, job.dtype, job.limits)

    def launch(dy: int, x: int, weight: int, dx: int, dweight: int, dbias: int, eps: float) -> None:
        partials = allocate((groups, 2, job.rows.length), real_dtype(job.dtype))
        gradients(dy, x, weight, dx, partials.ptr, eps)
        sum_partials(partials.ptr, dweight, dbias)

    return launch


@functools.lru_cache(maxsize=4096)
def _sum_partials(groups: int, length: int, dtype: np.dtype, limits: Limits) -> Launcher:
    """Return a launch that takes the addresses of the groups' partial sums, dweight and dbias."""
    columns = 2 * length
    if groups <= 16 and columns >= 256 * limits.multiprocessors:
        # Blocks that add little take longer to start than to run, so each thread takes a column.
        threads = min(256, limits.threads)
        tile_width = threads
    else:
        tile_width = min(next_power_of_two(columns), WARP)
        threads_per_column = next_power_of_two(groups // 8)
        threads = min(max(tile_width * threads_per_column, 128), limits.threads)
    kernel = builtin(
        "layernorm/sum_partials.cu",
        "sum_partials",
        T=C_TYPES[dtype],
        TILE_WIDTH=tile_width,
        THREADS=threads,
    )
    geometry = geometry_of(ceil_div(columns, tile_width), threads)
    geometry = geometry._replace(early=limits.since_hopper)
    return lambda *pointers: kernel.launch(geometry, *pointers, groups, length)


# Many long rows with weights get kernels/layernorm/tuned_long.cu, which keeps those on chip.

ROWS_PER_CLUSTER = 32  # Where rows are plenty, a cluster takes this many in turn.
MAX_ITEMS = 10  # A thread holds up to this many vectors of a row, and as many of the next.


def _plan_long_rows(weighted: ReductionJob) -> DirectPlan | None:
    """Return a plan if the rows need a cluster, and there are enough of them to take in turn."""
    rows, length, _ = weighted.slices
    limits = weighted.limits
    vector = 16 // weighted.itemsize
    if weighted.alignment < 16 or rows < 2 * vector:
        return None
    # A block holds this row and the next, which takes the registers of two inputs.
    job = ReductionJob(weighted.slices, weighted.itemsize, alignment=16, inputs=2, limits=limits)

    block_sizes = job.block_sizes
    fewest_parts = limits.cluster // 2
    if job.bytes_per_multiprocessor >= BANDWIDTH_BOUND_BYTES:
        # tuned.cu has twice the items to a thread, and prefetches. Given this many rows, it is
        # faster until it too needs a large cluster.
        block_sizes = block_sizes[1:]
        fewest_parts = limits.cluster

    for threads in block_sizes:
        parts = next_power_of_two(ceil_div(length, threads * vector * MAX_ITEMS))
        fills_the_chip = rows * parts * threads >= 768 * limits.multiprocessors
        if max(fewest_parts, 2) <= parts <= limits.cluster and fills_the_chip:
            chosen = arrange(
                job, tile_width=1, threads_per_slice=threads, threads=threads, parts=parts
            )
            if _shared_bytes(chosen, arrays=2) < limits.shared_bytes - 1024:
                return chosen._replace(prefetch=False)  # The next row is on its way already.
    return None


def _long_rows_launcher(kernel: SliceKernel, chosen: DirectPlan, job: ReductionJob) -> Launcher:
    arrays = kernel.defines["WEIGHT"] + kernel.defines["BIAS"]
    long_kernel = kernel._replace(path="layernorm/tuned_long.cu", stats=0)
    count_clusters = functools.partial(_count_clusters, job.slices.length, chosen.vector)
    launch, _ = direct(long_kernel, chosen, job, _shared_bytes(chosen, arrays), count_clusters)
    return launch


def _shared_bytes(chosen: DirectPlan, arrays: int) -> int:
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
