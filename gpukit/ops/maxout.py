"""Maxout: the largest of each output's pieces, and which piece it was."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, View, allocate
from gpukit.device.current import current
from gpukit.device.interface import Limits
from gpukit.device.kernel import builtin, ceil_div, geometry_of, power_of_two
from gpukit.device.tracing import operation
from gpukit.ops.arguments import alignment, choose, floating, integer, like, produce, returned
from gpukit.ops.reduction.plan import widest_vector
from gpukit.reference.maxout import Maxout

DISCUSSED_LAUNCH = geometry_of(128, 128)
_INT32 = np.dtype("int32")
_FEW = 8  # up to this many pieces, their number is compiled in

# Given the pieces' shape, dtype and bytes past a 16-byte boundary, a variant gives a function of
# three addresses.
Launch = Callable[[int, int, int], None]


@operation
def maxout(x: Any, *, variant: str = "tuned") -> Maxout:
    """The maximum over the last axis and its int32 index. The first wins a tie, or the first NaN.

    ``per_row`` and ``per_output`` skip a NaN after the first piece, as the discussion's kernels do.
    """
    prepare, _ = choose(VARIANTS, variant)
    given = floating(x, "x")
    if not given.shape or not 0 < given.shape[-1] < 2**31:
        raise ValueError(
            f"x needs a last axis of 1 to 2^31 - 1 pieces, but has shape {given.shape}"
        )
    pieces = transfer.dense(given)
    best, which = allocate(given.shape[:-1], given.dtype), allocate(given.shape[:-1], _INT32)
    if pieces.size:
        launch = prepare(given.shape, given.dtype, pieces.ptr % 16, current().limits)
        launch(pieces.ptr, best.ptr, which.ptr)
    return Maxout(returned(best, [given]), returned(which, [given]))


@operation
def maxout_backward(
    dy: Any, which: Any, pieces: int, *, variant: str = "tuned", out: Any = None
) -> Any:
    """The gradient for ``x``: ``dy`` at the chosen piece, and zero at the others.

    A ``which`` out of range is a ``ValueError`` on the host. On the device it chooses no piece.
    """
    _, prepare = choose(VARIANTS, variant)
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
    rows, size = shape[0] if len(shape) > 1 else 1, math.prod(shape)
    sizes = (rows, math.prod(shape[:-1]) // rows, shape[-1])
    # The loops step past the end by as many as the launch has threads.
    counter = "int" if size + 128 * 128 < 2**31 else "Index"
    kernel = builtin(f"maxout/{file}.cu", name, T=C_TYPES[dtype], COUNTER=counter)

    def launch(*pointers: int) -> None:
        if name == "maxout_backward":  # It writes only the chosen pieces.
            current().fill(pointers[-1], 0, size * dtype.itemsize)
        kernel.launch(DISCUSSED_LAUNCH, *pointers, *sizes)

    return launch


@functools.lru_cache(maxsize=4096)
def _tuned(shape: tuple[int, ...], dtype: np.dtype, offset: int, limits: Limits) -> Launch:
    outputs, pieces = math.prod(shape[:-1]), shape[-1]
    threads, wide = min(256, limits.threads), 16 // dtype.itemsize
    room = limits.multiprocessors * limits.resident_threads
    if pieces <= _FEW:
        # Four make a 16-byte store of `which`. In a small job more threads matter more.
        each = min(4 if pieces <= 4 else 2, wide) if outputs >= room else 1
        return few_pieces(outputs, pieces, dtype, offset, threads, each)
    # A team takes its output in one round of loads if it can, and else several vectors at a time.
    vectors = ceil_div(pieces, wide) + bool(offset or pieces % wide)
    each = 7 if outputs * vectors >= 4 * room else 3
    # Too few outputs to fill the GPU get larger blocks, and then parts, which cost a second launch.
    # A few more than one for each multiprocessor are as bad: most would wait for those with two.
    if 2 * outputs <= 3 * limits.multiprocessors and vectors > 24 * threads:
        # Parts are whole rounds of loads, and more of them in float64, whose reduction is slow.
        rounds = ceil_div(outputs * vectors, (8 if wide == 2 else 64) * room)
        parts = ceil_div(vectors, rounds * 4 * threads - 1)  # a part may start inside a vector
        return many_pieces(outputs, pieces, dtype, threads, threads, 4, parts)
    if 2 * outputs <= 5 * limits.multiprocessors and vectors > 8 * threads:
        threads = min(2 * threads, limits.threads)
    team = min(power_of_two(ceil_div(vectors, each)), threads)
    items = ceil_div(vectors, team) if vectors <= 8 * team else 4 if team > 256 else 8
    return many_pieces(outputs, pieces, dtype, threads, team, items, 1)


def few_pieces(
    outputs: int, pieces: int, dtype: np.dtype, offset: int, threads: int, each: int
) -> Launch:
    vector = widest_vector(dtype.itemsize, 16, each * pieces)
    sizes = {"PIECES": pieces, "OUTPUTS": each, "VECTOR": vector, "THREADS": threads}
    skew = offset // dtype.itemsize % vector
    kernel = builtin("maxout/tuned.cu", "maxout", T=C_TYPES[dtype], SKEW=skew, **sizes)
    geometry = geometry_of(ceil_div(outputs, each * threads), threads)
    return lambda *pointers: kernel.launch(geometry, *pointers, outputs)


def many_pieces(
    outputs: int, pieces: int, dtype: np.dtype, threads: int, team: int, items: int, parts: int
) -> Launch:
    span = ceil_div(pieces, parts)
    parts = ceil_div(pieces, span)

    def search(count: int, span: int, team: int) -> Callable[..., None]:
        sizes = {"TEAM": team, "ITEMS": items, "THREADS": threads}
        kernel = builtin("maxout/tuned.cu", "maxout", T=C_TYPES[dtype], **sizes)
        geometry = geometry_of((ceil_div(outputs * team, threads), ceil_div(count, span)), threads)
        return lambda *pointers: kernel.launch(geometry, *pointers, outputs, count, span)

    within = search(pieces, span, team)
    if parts == 1:
        return lambda *pointers: within(*pointers, 0)
    among = search(parts, parts, team)

    def launch(x: int, best: int, which: int) -> None:
        values, places = (allocate((outputs, parts), kind) for kind in (dtype, _INT32))
        within(x, values.ptr, places.ptr, 0)
        among(values.ptr, best, which, places.ptr)

    return launch


@functools.lru_cache(maxsize=4096)
def _tuned_backward(shape: tuple[int, ...], dtype: np.dtype, offset: int, limits: Limits) -> Launch:
    room = limits.multiprocessors * limits.resident_threads
    outputs, pieces, threads = math.prod(shape[:-1]), shape[-1], min(256, limits.threads)
    items = 2 if outputs * pieces * dtype.itemsize >= 64 * room else 1
    vector = max(alignment(offset) // dtype.itemsize, 1)
    kernel = builtin(
        "maxout/tuned_backward.cu",
        "maxout_backward",
        T=C_TYPES[dtype],
        VECTOR=vector,
        THREADS=threads,
        ITEMS=items,
        SPANNED=(pieces - math.gcd(vector, pieces) + vector - 1) // pieces + 1,
        PIECES=pieces if pieces <= _FEW else "pieces",
        AHEAD=2 * room // threads if pieces > 4 and items > 1 else 0,
        COUNTER="unsigned" if outputs * pieces < 2**31 else "Index",
    )
    geometry = geometry_of(ceil_div(outputs * pieces, threads * vector * items), threads)
    return lambda *pointers: kernel.launch(geometry, *pointers, outputs, pieces)


VARIANTS: dict[str, list[Callable[..., Launch]]] = {
    file: [functools.partial(_discussed, file, name) for name in ("maxout", "maxout_backward")]
    for file in ("per_row", "per_output")
}
VARIANTS["tuned"] = [_tuned, _tuned_backward]
