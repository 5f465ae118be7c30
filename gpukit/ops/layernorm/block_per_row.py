"""The ``block_per_row`` layernorm follows MIGraphX's rules for its vectors, block and form."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpukit.device.arrays import C_TYPES
from gpukit.device.kernel import WARP, Builtin, builtin, ceil_div, geometry_of
from gpukit.ops.reduction.launches import Launch, SliceKernel
from gpukit.ops.reduction.plan import Job, widest_vector

DEFAULT_CAP = 256  # A block has at most this many threads, unless the caller says otherwise.
KEPT_VECTORS = 256  # A thread keeps its share of the row only if that is smaller than this.
KEEPS = "layernorm_keeps_the_row"
READS_AGAIN = "layernorm_reads_again"


class Design(NamedTuple):
    vector: int  # A vector has this many elements.
    threads: int
    kernel: str  # This is KEEPS or READS_AGAIN.


def design(job: Job, fused: bool) -> Design:
    """Vectors widen with the size of the job, and are widest where a weight or a bias is fused."""
    rows, length, _ = job.slices
    threads_on_chip = job.limits.multiprocessors * job.limits.resident_threads
    elements_per_thread = rows * length // threads_on_chip
    widest = 2
    if elements_per_thread > 4:
        widest = 4
    if elements_per_thread > 8 and fused:
        widest = 8
    vector = math.gcd(widest, length)
    vectors = length // vector
    threads = min(ceil_div(vectors, WARP) * WARP, job.block_size or DEFAULT_CAP)
    kernel = KEEPS if vectors < KEPT_VECTORS * threads else READS_AGAIN
    return Design(vector, threads, kernel)


def kernel_for(dtype: np.dtype, affine: Mapping[str, Any], job: Job) -> tuple[Builtin, int]:
    """Return the kernel for this row length, and the threads of its block.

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


def prepare(tuned: SliceKernel, job: Job) -> Launch:
    """Return a launch that has the dtype, the WEIGHT and the BIAS of the ``tuned`` kernel."""
    kernel, threads = kernel_for(tuned.dtype, tuned.defines, job)
    geometry = geometry_of(job.slices.outer, threads)
    return lambda *arguments: kernel.launch(geometry, *arguments)
