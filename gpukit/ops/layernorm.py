"""Layer normalisation works on the trailing axes of an array."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukit import processes, reference
from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, View, allocate
from gpukit.device.current import current, on_gpu
from gpukit.device.interface import Limits
from gpukit.device.kernel import WARP, Builtin, builtin, ceil_div, geometry_of
from gpukit.device.transfer import to_host
from gpukit.ops.arguments import (
    alignment,
    choose,
    floating,
    integer,
    like,
    one_axis,
    operation,
    produce,
    real_dtype,
    returned,
)
from gpukit.ops.planners.launches import (
    Launcher,
    SliceKernel,
)
from gpukit.ops.planners.layernorm import (
    WeightedJob,
    backward_launcher,
    forward_launcher,
)
from gpukit.ops.planners.reduction import ReductionJob, Slices, widest_vector
from gpukit.reference import LayernormGradients

VARIANTS = {
    "block_per_row": "the discussion's forward kernel, with a block for each row",
    "tuned": "as many threads, blocks or clusters for a row as its length needs",
}
BLOCK_SIZES = (32, 64, 128, 256, 512, 1024)


@operation
def layernorm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    block_size: int | str | None = None,
    variant: str = "tuned",
    out: Any = None,
) -> Any:
    """Return ``(x - mean) / sqrt(variance + eps) * weight + bias`` over the axes from ``axis`` on.

    ``block_size`` is the most threads that a block may have: a power of two from 32 to 1024, or
    for ``block_per_row`` any multiple of 32. None leaves it to the planner (256 for that variant).
    ``"auto"`` times the powers of two on the first call with this shape, and remembers the winner
    on disk.

    A row whose squared deviations add up past 3e38 (2e308 in float64) is NaN. ``block_per_row``
    has no backward, and compiles a kernel for each row length.
    """
    choose(VARIANTS, variant)
    given = floating(x, "x")
    rows, row_shape = as_rows(given, axis)
    affine = {}
    for name, array in (("weight", weight), ("bias", bias)):
        if array is not None:
            affine[name] = like(array, name, given.dtype, row_shape)
    eps = checked_eps(eps, given.dtype)
    if block_size is not None and block_size != "auto":
        block_size = _checked_block_size(block_size, variant)
    flags = {"WEIGHT": weight is not None, "BIAS": bias is not None}

    def run(sources: list[View], y: View) -> None:
        dense = dict(zip(["x", *affine], sources, strict=True))
        pointers = [dense[name].ptr if name in dense else 0 for name in ("x", "weight", "bias")]
        size = block_size
        if size == "auto":
            size = best_block_size(
                _with_block_size, BLOCK_SIZES, rows, y.dtype, variant, tuple(affine)
            )
        aligned = alignment(*pointers, y.ptr)
        launch = prepared(variant, rows, y.dtype, aligned, current().limits, size, **flags)
        launch(*pointers, y.ptr, eps)

    # Where x has the shape of a row, `out` might be the weight, which kernels take as read-only.
    in_place = given.shape != row_shape
    return produce(run, [given, *affine.values()], given.shape, given.dtype, out, in_place)


@operation
def layernorm_backward(
    dy: Any,
    x: Any,
    weight: Any = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
    variant: str = "tuned",
) -> LayernormGradients:
    """Return the gradients for ``x``, the weight and the bias, with the same bits on every run.

    A weight of None counts as ones. A constant float16 row's gradient saturates where it would
    overflow. On an H100, rows of over 131,072 elements (65,536 in float64) may be read twice.
    """
    choose({"tuned": VARIANTS["tuned"]}, variant)
    given = floating(x, "x")
    dtype = given.dtype
    rows, row_shape = as_rows(given, axis)
    inputs = [like(dy, "dy", dtype, given.shape), given]
    if weight is not None:
        inputs.append(like(weight, "weight", dtype, row_shape))
    eps = checked_eps(eps, dtype)

    sources = [transfer.dense(view) for view in inputs]
    dx = allocate(given.shape, dtype)
    dweight = allocate(row_shape, dtype)
    dbias = allocate(row_shape, dtype)
    device = current()
    if given.size:
        pointers = [view.ptr for view in sources]
        if weight is None:
            pointers.append(0)
        aligned = alignment(*pointers)
        launch = backward_launcher(rows, dtype, aligned, device.limits, weight is not None)
        launch(*pointers, dx.ptr, dweight.ptr, dbias.ptr, eps)
    else:
        device.fill(dweight.ptr, 0, dweight.nbytes)
        device.fill(dbias.ptr, 0, dbias.nbytes)
    return LayernormGradients(*(returned(result, inputs) for result in (dx, dweight, dbias)))


def _with_block_size(variant: str, *arrays: Any, block_size: int) -> Any:
    return layernorm(*arrays, variant=variant, block_size=block_size)


def as_rows(x: View, axis: Any) -> tuple[Slices, tuple[int, ...]]:
    """Return ``x`` seen as rows, and the shape of one row."""
    first = one_axis(axis, len(x.shape))
    row_shape = x.shape[first:]
    return Slices(math.prod(x.shape[:first]), math.prod(row_shape)), row_shape


def checked_eps(eps: Any, dtype: np.dtype) -> float:
    if isinstance(eps, str | bool) or not hasattr(eps, "__float__"):
        raise TypeError(f"eps must be a number, not {eps!r}")
    value = float(eps)
    if not 0 <= value < 1e38:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    if 0 < value < 1e-37:
        # A positive eps must not round to zero, or a constant row would be NaN.
        return max(value, float(np.finfo(real_dtype(dtype)).tiny))
    return value


def _checked_block_size(block_size: Any, variant: str) -> int:
    sizes = BLOCK_SIZES if variant == "tuned" else range(WARP, 1024 + 1, WARP)
    if isinstance(block_size, str) or integer(block_size, "block_size") not in sizes:
        kind = "a power of two" if variant == "tuned" else f"a multiple of {WARP}"
        raise ValueError(f"block_size must be 'auto' or {kind} from 32 to 1024, not {block_size!r}")
    return int(block_size)


@functools.lru_cache(maxsize=4096)
def prepared(
    variant: str,
    rows: Slices,
    dtype: np.dtype,
    aligned: int,
    limits: Limits,
    block_size: Any,
    **flags: bool,
) -> Launcher:
    """Return a launch that takes the addresses of x, the weight, the bias and y, and then eps.

    ``flags`` says whether there is a WEIGHT and a BIAS.
    """
    job_type = WeightedJob if any(flags.values()) else ReductionJob
    job = job_type(rows, dtype.itemsize, aligned, inputs=1, limits=limits, block_size=block_size)
    prepare = forward_launcher if variant == "tuned" else _block_per_row
    return prepare(kernel_of(dtype, flags), job)


def kernel_of(dtype: np.dtype, flags: dict[str, bool]) -> SliceKernel:
    return SliceKernel(
        "layernorm/tuned.cu",
        "layernorm",
        stats=4,
        dtype=dtype,
        defines=flags,
        loads_weights=flags["WEIGHT"],
    )


@functools.lru_cache(maxsize=4096)
def best_block_size(
    run: Callable[..., Any],
    sizes: Sequence[int],
    rows: Slices,
    dtype: np.dtype,
    variant: str,
    affine: tuple[str, ...],
) -> int | None:
    """Return the size with which ``run`` is fastest. ``affine`` names the arrays that are given.

    It tunes on random input of the caller's shape.
    Return None under the emulator or compute-sanitizer, where there is no speed to tune.
    """
    # The tuner brings pandas, which other calls should not have to wait for.
    from gpukit.check.matching import matches
    from gpukit.measure.inputs import Sample, random
    from gpukit.measure.tools.tuner import tune

    if not on_gpu() or processes.under_sanitizer():
        return None
    x = random((rows.outer, rows.length), dtype, seed=0)
    sample = Sample(rows, seed=0)
    weight = random(rows.length, dtype, seed=1) if "weight" in affine else None
    bias = random(rows.length, dtype, seed=1) if "bias" in affine else None
    host_weight = None if weight is None else to_host(weight)
    host_bias = None if bias is None else to_host(bias)
    check = matches(reference.layernorm(sample(x), host_weight, host_bias))
    tuning = tune(
        run,
        {"block_size": sizes},
        args=(variant, x, weight, bias),
        check=lambda y: check(sample(y)),
        budget=0.1,
    )
    return int(tuning.best["block_size"])


# The block_per_row variant follows MIGraphX's rules for its vectors, block and form.

DEFAULT_CAP = 256  # A block has at most this many threads, unless the caller says otherwise.
KEPT_VECTORS = 256  # A thread keeps its share of the row only if that is smaller than this.
KEEPS = "layernorm_keeps_the_row"
READS_AGAIN = "layernorm_reads_again"
WORDS = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}  # by their size in bytes


class Design(NamedTuple):
    vector: int  # A vector has this many elements.
    threads: int
    kernel: str  # This is KEEPS or READS_AGAIN.


def design(job: ReductionJob, fused: bool) -> Design:
    """Vectors widen with the size of the job, and are widest where a weight or a bias is fused."""
    rows, length, _ = job.slices
    elements_per_thread = rows * length // job.limits.threads_on_chip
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


def block_per_row_kernel(
    dtype: np.dtype, affine: Mapping[str, Any], job: ReductionJob
) -> tuple[Builtin, int]:
    """Return the kernel for this row length, and the threads of its block.

    ``affine`` says whether there is a WEIGHT and a BIAS.
    """
    vector, threads, name = design(job, fused=any(affine.values()))
    length = job.slices.length
    access = widest_vector(job.itemsize, job.alignment, vector)
    kernel = builtin(
        "layernorm/block_per_row.cu",
        name,
        KEEPS=name == KEEPS,
        T=C_TYPES[dtype],
        LENGTH=length,
        THREADS=threads,
        VECTOR=vector,
        ACCESS=access,
        BITS=WORDS[access * job.itemsize],
        COUNTER="unsigned" if length < 2**31 else "Index",
        **affine,
    )
    return kernel, threads


def _block_per_row(tuned: SliceKernel, job: ReductionJob) -> Launcher:
    """Return a launch that has the dtype, the WEIGHT and the BIAS of the ``tuned`` kernel."""
    kernel, threads = block_per_row_kernel(tuned.dtype, tuned.defines, job)
    geometry = geometry_of(job.slices.outer, threads)
    return lambda *arguments: kernel.launch(geometry, *arguments)
