"""Maxout finds the largest of each output's pieces, and which piece it was.

"The discussion" is the pull request that notebooks/maxout_parallelism.ipynb re-runs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, View, allocate
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.device.kernel import builtin, ceil_div, geometry_of, next_power_of_two
from gpukit.ops.arguments import (
    alignment,
    choose,
    floating,
    integer,
    like,
    operation,
    produce,
    returned,
)
from gpukit.ops.planners.reduction import widest_vector
from gpukit.reference import Maxout

VARIANTS = {
    "per_row": "the discussion's kernel before its change, with a thread for each row",
    "per_output": "the discussion's kernel after it, with a thread for each output",
    "tuned": "wide loads, and as many threads for an output as its pieces need",
}
DISCUSSED_LAUNCH = geometry_of(128, 128)
_INT32 = np.dtype("int32")
_FEW_PIECES = 8  # Up to this many pieces, their number is compiled into the kernel.

# Forward's launch takes the addresses of x, best and which. Backward's takes dy, which and dx.
Launch = Callable[[int, int, int], None]


class Variant(NamedTuple):
    """Each field makes a launch for the array that holds the pieces: x or dx.

    It is given that array's shape, its dtype, its bytes past a 16-byte boundary, and the limits.
    """

    forward: Callable[[tuple[int, ...], np.dtype, int, Limits], Launch]
    backward: Callable[[tuple[int, ...], np.dtype, int, Limits], Launch]


@operation
def maxout(x: Any, *, variant: str = "tuned") -> Maxout:
    """Return the maximum over the last axis, and its int32 index.

    The first piece wins a tie, and the first NaN beats every number.
    ``per_row`` and ``per_output`` skip a NaN after the first piece, as the discussion's kernels do.
    """
    prepare = _variant(variant).forward
    given = floating(x, "x")
    if not given.shape or not 0 < given.shape[-1] < 2**31:
        raise ValueError(
            f"x needs a last axis of 1 to 2^31 - 1 pieces, but has shape {given.shape}"
        )
    pieces = transfer.dense(given)
    best = allocate(given.shape[:-1], given.dtype)
    which = allocate(given.shape[:-1], _INT32)
    if pieces.size:
        launch = prepare(given.shape, given.dtype, pieces.ptr % 16, current().limits)
        launch(pieces.ptr, best.ptr, which.ptr)
    return Maxout(returned(best, [given]), returned(which, [given]))


@operation
def maxout_backward(
    dy: Any, which: Any, pieces: int, *, variant: str = "tuned", out: Any = None
) -> Any:
    """Return the gradient for ``x``: ``dy`` at the chosen piece, and zero at the others.

    A ``which`` out of range is a ``ValueError`` on the host. On the device it chooses no piece.
    """
    prepare = _variant(variant).backward
    gradient = floating(dy, "dy")
    chosen = like(which, "which", _INT32, gradient.shape)
    count = integer(pieces, "pieces")
    if not 0 < count < 2**31:
        raise ValueError(f"pieces must lie between 1 and 2^31 - 1, got {count}")
    if chosen.on_host and chosen.size and not 0 <= chosen.owner.min() <= chosen.owner.max() < count:
        raise ValueError(f"which must lie between 0 and {count - 1}")

    def run(sources: list[View], dx: View) -> None:
        launch = prepare(dx.shape, dx.dtype, dx.ptr % 16, current().limits)
        launch(sources[0].ptr, sources[1].ptr, dx.ptr)

    return produce(run, [gradient, chosen], (*gradient.shape, count), gradient.dtype, out)


def _discussed(file: str, name: str, shape: tuple[int, ...], dtype: np.dtype, *_: Any) -> Launch:
    """Return a launch of one of the discussion's kernels, whose geometry is fixed."""
    size = math.prod(shape)
    rows = shape[0] if len(shape) > 1 else 1
    outputs_per_row = math.prod(shape[:-1]) // rows
    # A loop's counter steps past the end by as much as the launch has threads.
    threads = math.prod(DISCUSSED_LAUNCH.grid) * math.prod(DISCUSSED_LAUNCH.block)
    counter = "int" if size + threads < 2**31 else "Index"
    kernel = builtin(f"maxout/{file}.cu", name, T=C_TYPES[dtype], COUNTER=counter)

    def launch(*pointers: int) -> None:
        if name == "maxout_backward":  # It writes only the chosen pieces, so dx is cleared first.
            current().fill(pointers[-1], 0, size * dtype.itemsize)
        kernel.launch(DISCUSSED_LAUNCH, *pointers, rows, outputs_per_row, shape[-1])

    return launch


def _variant(name: str) -> Variant:
    choose(VARIANTS, name)
    if name == "tuned":
        return Variant(_tuned, _tuned_backward)
    return Variant(
        forward=functools.partial(_discussed, name, "maxout"),
        backward=functools.partial(_discussed, name, "maxout_backward"),
    )


@functools.lru_cache(maxsize=4096)
def _tuned(shape: tuple[int, ...], dtype: np.dtype, offset: int, limits: Limits) -> Launch:
    prepare = _few_pieces if shape[-1] <= _FEW_PIECES else _many_pieces
    return prepare(math.prod(shape[:-1]), shape[-1], dtype, offset, limits)


def _few_pieces(outputs: int, pieces: int, dtype: np.dtype, offset: int, limits: Limits) -> Launch:
    """Return a launch in which a thread takes one or more whole outputs."""
    threads = min(256, limits.threads)
    if outputs < limits.threads_on_chip:
        outputs_per_thread = 1  # In a small job, more threads matter more than wide stores.
    else:
        outputs_per_thread = 4 if pieces <= 4 else 2  # Four make a 16-byte store of `which`.
        outputs_per_thread = min(outputs_per_thread, 16 // dtype.itemsize)
    vector = widest_vector(dtype.itemsize, 16, outputs_per_thread * pieces)
    kernel = builtin(
        "maxout/tuned.cu",
        "maxout",
        T=C_TYPES[dtype],
        PIECES=pieces,
        OUTPUTS=outputs_per_thread,
        VECTOR=vector,
        THREADS=threads,
        MISALIGNMENT=offset // dtype.itemsize % vector,
    )
    geometry = geometry_of(ceil_div(outputs, outputs_per_thread * threads), threads)
    return lambda *pointers: kernel.launch(geometry, *pointers, outputs)


def _many_pieces(outputs: int, pieces: int, dtype: np.dtype, offset: int, limits: Limits) -> Launch:
    """Return a launch in which several threads share each output."""
    threads = min(256, limits.threads)
    vector = 16 // dtype.itemsize
    vectors = ceil_div(pieces, vector)
    if offset or pieces % vector:
        vectors += 1  # An output may start inside a vector.

    # Too few outputs to fill the GPU get larger blocks, and then parts, which cost a second launch.
    # A few more than one for each multiprocessor are as bad: most would wait for those with two.
    if 2 * outputs <= 3 * limits.multiprocessors and vectors > 24 * threads:
        # A part is whole rounds of 4 loads, and more of them in float64, whose reduction is slow.
        vectors_per_added_round = (8 if dtype.itemsize == 8 else 64) * limits.threads_on_chip
        rounds = ceil_div(outputs * vectors, vectors_per_added_round)
        parts = ceil_div(vectors, rounds * 4 * threads - 1)  # A part too may start inside a vector.
        return _search(outputs, pieces, dtype, threads, threads, items=4, parts=parts)
    if 2 * outputs <= 5 * limits.multiprocessors and vectors > 8 * threads:
        threads = min(2 * threads, limits.threads)

    large_job = outputs * vectors >= 4 * limits.threads_on_chip
    wanted_items = 7 if large_job else 3
    threads_per_output = min(next_power_of_two(ceil_div(vectors, wanted_items)), threads)
    items = ceil_div(vectors, threads_per_output)
    if items > 8:
        # One round of loads cannot take the whole output, so there are several smaller rounds.
        items = 4 if threads_per_output > 256 else 8
    return _search(outputs, pieces, dtype, threads, threads_per_output, items, parts=1)


def _search(
    outputs: int,
    pieces: int,
    dtype: np.dtype,
    threads: int,
    threads_per_output: int,
    items: int,
    parts: int,
) -> Launch:
    """Return a launch that finds the best piece of each part, and then the best of the parts."""
    span = ceil_div(pieces, parts)
    parts = ceil_div(pieces, span)
    kernel = builtin(
        "maxout/tuned.cu",
        "maxout",
        T=C_TYPES[dtype],
        THREADS_PER_OUTPUT=threads_per_output,
        ITEMS=items,
        THREADS=threads,
    )
    blocks = ceil_div(outputs * threads_per_output, threads)
    within_parts = geometry_of((blocks, parts), threads)
    among_parts = geometry_of(blocks, threads)

    def launch(x: int, best: int, which: int) -> None:
        if parts == 1:
            kernel.launch(within_parts, x, best, which, 0, outputs, pieces, span)
            return
        part_best = allocate((outputs, parts), dtype)
        part_which = allocate((outputs, parts), _INT32)
        kernel.launch(within_parts, x, part_best.ptr, part_which.ptr, 0, outputs, pieces, span)
        kernel.launch(
            among_parts, part_best.ptr, best, which, part_which.ptr, outputs, parts, parts
        )

    return launch


@functools.lru_cache(maxsize=4096)
def _tuned_backward(shape: tuple[int, ...], dtype: np.dtype, offset: int, limits: Limits) -> Launch:
    """Return a launch in which a thread writes one or two vectors of dx."""
    outputs = math.prod(shape[:-1])
    pieces = shape[-1]
    size = outputs * pieces
    threads = min(256, limits.threads)
    large_job = size * dtype.itemsize >= 64 * limits.threads_on_chip
    items = 2 if large_job else 1
    vector = max(alignment(offset) // dtype.itemsize, 1)
    # A vector touches the most outputs when it starts as late within one as it can.
    latest_start = pieces - math.gcd(vector, pieces)
    two_waves_of_blocks = 2 * limits.threads_on_chip // threads
    kernel = builtin(
        "maxout/tuned_backward.cu",
        "maxout_backward",
        T=C_TYPES[dtype],
        VECTOR=vector,
        THREADS=threads,
        ITEMS=items,
        OUTPUTS_PER_VECTOR=ceil_div(latest_start + vector, pieces),
        PIECES=pieces if pieces <= _FEW_PIECES else "pieces",
        PREFETCH_DISTANCE=two_waves_of_blocks if large_job and pieces > 4 else 0,
        COUNTER="unsigned" if size < 2**31 else "Index",
    )
    geometry = geometry_of(ceil_div(size, threads * vector * items), threads)
    return lambda *pointers: kernel.launch(geometry, *pointers, outputs, pieces)
