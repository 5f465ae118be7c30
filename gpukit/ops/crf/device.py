"""The CRF's launches: one for a whole recurrence, or one for each of its steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, View, address, allocate, read_again
from gpukit.device.current import current
from gpukit.device.kernel import builtin, ceil_div, geometry_of, power_of_two
from gpukit.ops.crf.plan import plan

_DOUBLE, _INT32, _INT16 = map(np.dtype, ("float64", "int32", "int16"))


class Scores(NamedTuple):
    emissions: View
    transitions: View
    start: View | None
    end: View | None
    lengths: View | None


class Kept(NamedTuple):
    """What the loss keeps for its gradients. The last two arrays are its inputs."""

    alphas: View
    peaks: View
    inverses: View
    final: View
    usable: View
    tags: View
    transitions: View


def _recurrence(name: str, emissions: View, per_step: bool, **defines: bool) -> Callable[..., None]:
    """Return what launches a kernel over all steps. Its last two arguments are a range of steps."""
    time, batch, tags = emissions.shape
    dtype = emissions.dtype
    chosen = plan(tags, batch, dtype.itemsize, current().limits)
    sizes = {"TAGS": tags} | {key.upper(): size for key, size in chosen._asdict().items()}
    blocks = max(batch, 1) * chosen.cluster
    geometry = geometry_of(blocks, chosen.threads, chosen.shared_bytes, chosen.cluster)
    kernel = builtin(f"crf/{name}.cu", f"crf_{name}", T=C_TYPES[dtype], **sizes | defines)
    ranges = [(step, step + 1) for step in range(time)] if per_step and time else [(0, time)]
    if name == "marginals":
        ranges.reverse()
    if not batch:
        ranges = []

    def launch(*arguments: View | int | None) -> None:
        plain = [each if isinstance(each, int) else address(each) for each in arguments]
        for steps in ranges:
            kernel.launch(geometry, *plain, *steps)

    return launch


def _dense(scores: Scores) -> Scores:
    emissions = transfer.dense(scores.emissions)
    transitions = transfer.dense(scores.transitions)
    return Scores(emissions, transitions, *(view and transfer.dense(view) for view in scores[2:]))


def loss(given: Scores, gold: View, per_step: bool) -> tuple[View, Kept]:
    scores = _dense(given)
    tags = transfer.dense(gold)
    shape = scores.emissions.shape
    dtype = scores.emissions.dtype
    time, batch, count = shape
    alphas, peaks, inverses = (allocate(shape, dtype) for _ in range(3))
    usable = allocate((batch,), _INT32)
    final = allocate((batch, count), dtype)
    losses = allocate((batch,), dtype)
    levels = allocate((batch,), _DOUBLE) if per_step else None
    _recurrence("loss", alphas, per_step)(
        *(scores.emissions, tags, *scores[1:]),
        *(alphas, peaks, inverses, levels, usable, final, losses, time, batch),
    )
    return losses, Kept(alphas, peaks, inverses, final, usable, tags, scores.transitions)


def backward(kept: Kept, per_step: bool, dloss: View | None) -> list[View]:
    """Return the gradients of the scores."""
    read_again(kept)
    alphas, peaks, inverses, final, usable, tags, transitions = map(transfer.dense, kept)
    time, batch, count = alphas.shape
    shape = alphas.shape
    dtype = alphas.dtype
    weights = dloss and transfer.dense(dloss)
    chosen = plan(count, batch, dtype.itemsize, current().limits)
    # A matrix for each sequence must take no more memory than twice the emissions do.
    fused = chosen.holds_pairs and not per_step and count <= 2 * time
    flows = allocate((batch, count, count) if fused else shape, dtype)
    demissions = allocate(shape, dtype)
    matrix: tuple[View, int, int] = (transitions, count, 1)
    if not chosen.on_chip:
        # A transposed copy makes the reads coalesce.
        matrix = (transfer.dense(transitions.transposed((1, 0))), 1, count)
    carried = allocate(final.shape, dtype) if per_step else None
    _recurrence("marginals", alphas, per_step, FUSE_PAIRS=fused)(
        *(alphas, peaks, inverses, final, tags, usable, *matrix, weights),
        *(carried, flows, demissions, batch),
    )
    inputs = [alphas, peaks, flows, tags, usable, transitions, weights]
    return [demissions, *_totals(flows if fused else _pairs(inputs, flows), demissions, usable)]


def _pairs(inputs: list[View | None], flows: View) -> View:
    """Return matrices that add up to the gradient of the transitions."""
    time, batch, tags = flows.shape
    dtype = flows.dtype
    side = min(ceil_div(tags, 4), 16)
    across = ceil_div(tags, 4 * side)
    to_fill_the_gpu = 4 * current().limits.multiprocessors // across**2
    parts = max(1, min(ceil_div((time - 1) * batch, 4), to_fill_the_gpu))
    partials = allocate((parts, tags, tags), dtype)
    kernel = builtin("crf/pairs.cu", "crf_pairs", T=C_TYPES[dtype], TAGS=tags, THREADS_PER_SUM=1)
    geometry = geometry_of((across, across, parts), (side, side))
    kernel.launch(geometry, *map(address, (*inputs, partials)), time, batch)
    return partials


def _totals(partials: View, demissions: View, usable: View) -> list[View]:
    _, batch, tags = demissions.shape
    dtype = demissions.dtype
    results = [allocate(shape, dtype) for shape in [(tags, tags), (tags,), (tags,)]]
    # Many tags make many sums of few parts each, so fewer threads share a sum.
    sharing = min(power_of_two(2**19 // tags**2), 32)
    kernel = builtin(
        "crf/pairs.cu", "crf_totals", T=C_TYPES[dtype], TAGS=tags, THREADS_PER_SUM=sharing
    )
    arrays = map(address, (partials, demissions, usable, *results))
    geometry = geometry_of(ceil_div(tags * (tags + 2), 512 // sharing), 512)
    kernel.launch(geometry, *arrays, partials.shape[0], batch)
    return results


def decode(given: Scores, per_step: bool) -> tuple[View, View]:
    scores = _dense(given)
    time, batch, count = scores.emissions.shape
    dtype = scores.emissions.dtype
    between = (
        [allocate((batch, count), dtype), allocate((batch,), _DOUBLE)] if per_step else [None] * 2
    )
    came_from = allocate((time, batch, count), _INT16)
    tags = allocate((time, batch), _INT32)
    best = allocate((batch,), dtype)
    _recurrence("decode", scores.emissions, per_step)(
        *scores, *between, came_from, tags, best, time, batch
    )
    return tags, best
