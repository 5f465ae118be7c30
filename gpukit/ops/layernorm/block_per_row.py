"""The ``block_per_row`` layernorm, with MIGraphX's rules for its vectors, block and form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpukit.device.arrays import C_TYPES
from gpukit.device.kernel import WARP, Builtin, builtin, ceil_div, geometry_of
from gpukit.ops.reduction.launches import Launch, SliceKernel
from gpukit.ops.reduction.plan import Job, widest_vector

DEFAULT_CAP = 256
KEPT_VECTORS = 256  # A thread keeps its share of the row only if that is smaller than this.
KEEPS, READS_AGAIN = "layernorm_keeps_the_row", "layernorm_reads_again"


class Design(NamedTuple):
    vector: int  # elements
    threads: int
    kernel: str  # KEEPS or READS_AGAIN


def design(job: Job, fused: bool) -> Design:
    """Vectors widen with the size of the job, and are widest where a weight or a bias is fused."""
    rows, length, _ = job.slices
    room = job.limits.multiprocessors * job.limits.resident_threads
    for_each_thread = rows * length // room
    widest = 2
    if for_each_thread > 4:
        widest = 4
    if for_each_thread > 8 and fused:
        widest = 8
    vector = next(width for width in (8, 4, 2, 1) if width <= widest and length % width == 0)
    vectors = length // vector
    threads = min(ceil_div(vectors, WARP) * WARP, job.block_size or DEFAULT_CAP)
    return Design(vector, threads, KEEPS if vectors < KEPT_VECTORS * threads else READS_AGAIN)


def kernel_for(dtype: np.dtype, affine: Mapping[str, Any], job: Job) -> tuple[Builtin, int]:
    """The kernel for this row length, and the threads of its block.

    ``affine`` says whether there is a WEIGHT and a BIAS.
    """
    vector, threads, name = design(job, fused=any(affine.values()))
    length = job.slices.length
    kernel = builtin(
        "layernorm/block_per_row.cu",
        name,
        NAME=name,
        KEEPS=name == KEEPS,
        T=C_TYPES[dtype],
        LENGTH=length,
        THREADS=threads,
        VECTOR=vector,
        ACCESS=widest_vector(job.itemsize, job.alignment, vector),
        COUNTER="unsigned" if length < 2**31 else "Index",
        **affine,
    )
    return kernel, threads


def prepare(operation: SliceKernel, job: Job) -> Launch:
    kernel, threads = kernel_for(operation.dtype, operation.defines, job)
    geometry = geometry_of(job.slices.outer, threads)
    return lambda *arguments: kernel.launch(geometry, *arguments)
