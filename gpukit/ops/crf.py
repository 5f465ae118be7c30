"""A linear-chain conditional random field: its loss, the loss's gradients, and decoding."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import C_TYPES, View, address, allocate, read_again, to_device, view_of
from gpukit.device.current import current
from gpukit.device.kernel import builtin, ceil_div, geometry_of, next_power_of_two
from gpukit.ops.arguments import choose, indices, lengths_of, like, operation, returned
from gpukit.ops.crf_host import (
    Chain,
    numpy_decode,
    numpy_loss,
    per_sequence_decode,
    per_sequence_loss,
)
from gpukit.ops.planners.crf import plan
from gpukit.reference import CrfGradients, CrfLoss, CrfPath

MAX_TAGS = 1024


class OnHost(NamedTuple):
    """A variant for the CPU, and how often each of its parts carries an array across the bus."""

    loss: Callable[..., tuple[np.ndarray, Callable[..., list[np.ndarray]]]]
    decode: Callable[[Chain], tuple[np.ndarray, np.ndarray]]
    loss_copies: int = 1
    decode_copies: int = 1


VARIANTS = {
    # The discussion's operator also kept its state on the GPU. Its decoder made no copy of its own.
    "per_sequence_double_copy": OnHost(
        functools.partial(per_sequence_loss, via_device=True), per_sequence_decode, loss_copies=2
    ),
    # The discussion's compiled loops on the CPU, over one sequence at a time.
    "per_sequence": OnHost(per_sequence_loss, per_sequence_decode),
    # NumPy on the CPU, with and without the operator's own copies.
    "host_double_copy": OnHost(numpy_loss, numpy_decode, loss_copies=2, decode_copies=2),
    "host": OnHost(numpy_loss, numpy_decode),
    "per_step": None,  # On the GPU, with a launch for each step.
    "tuned": None,  # On the GPU, with a fixed number of launches.
}


class Scores(NamedTuple):
    emissions: View
    transitions: View
    start: View | None
    end: View | None
    lengths: View | None


@dataclass(frozen=True, repr=False)
class CrfState:
    """What ``crf_backward`` needs. It refers to device inputs, so leave those unchanged."""

    _backward: Callable[..., Sequence[Any]]
    _variant: str
    _batch: int
    _dtype: np.dtype
    _on_device: list[View]  # This holds one of the inputs, if any was on the device.

    def __repr__(self) -> str:
        return f"<state of a {self._variant} CRF>"


@operation
def crf_loss(
    emissions: Any,
    tags: Any,
    transitions: Any,
    start: Any = None,
    end: Any = None,
    *,
    lengths: Any = None,
    variant: str = "tuned",
) -> CrfLoss:
    """Return each sequence's negative log-likelihood of ``tags`` (T, B). Emissions are (T, B, K).

    ``transitions[i, j]`` scores tag j after tag i, and -inf forbids it. A tag or length out of
    range is a ``ValueError`` on the host, and gives that sequence NaN on the device.

    It takes float32 or float64, and up to 1,024 tags. The ``per_sequence`` variants need nvcc, and
    transitions within ±15.
    """
    on_host = choose(VARIANTS, variant)
    scores = checked(emissions, transitions, start, end, lengths)
    time, batch, count = scores.emissions.shape
    dtype = scores.emissions.dtype
    gold = indices(tags, "tags", (time, batch))
    if gold.on_host and (scores.lengths is None or scores.lengths.on_host):
        inside = np.arange(time)[:, None] < (scores.lengths.owner if scores.lengths else time)
        if (inside & ((gold.owner < 0) | (gold.owner >= count))).any():
            raise ValueError(f"tags must lie between 0 and {count - 1}, up to each length")

    there = _on_device(*scores, gold)
    if on_host:
        copies = on_host.loss_copies
        losses, backward = on_host.loss(_chain(scores, copies), _fetch(gold, copies))
        state = CrfState(backward, variant, batch, dtype, there)
        return CrfLoss(_deliver(losses.astype(dtype), there, copies), state)
    result, kept = device_loss(scores, gold, variant == "per_step")
    gradients = functools.partial(device_backward, kept, variant == "per_step")
    return CrfLoss(returned(result, there), CrfState(gradients, variant, batch, dtype, there))


@operation
def crf_backward(state: CrfState, dloss: Any = None, *, variant: str | None = None) -> CrfGradients:
    """Return the gradients of ``sum(dloss * loss)``, with ``dloss`` ones by default.

    The state is not changed. It decides the variant: ``variant``, if given, must agree.
    """
    if not isinstance(state, CrfState):
        raise TypeError(f"state must be what gpukit.crf_loss returned, not {type(state).__name__}")
    if variant not in (None, state._variant):
        raise ValueError(f"variant must be the state's own, {state._variant!r}, not {variant!r}")
    weights = None if dloss is None else like(dloss, "dloss", state._dtype, (state._batch,))
    there = state._on_device + _on_device(weights)
    if on_host := VARIANTS[state._variant]:
        copies = on_host.loss_copies
        found = state._backward(weights and _fetch(weights, copies))
        return CrfGradients(*(_deliver(a.astype(state._dtype), there, copies) for a in found))
    return CrfGradients(*(returned(view, there) for view in state._backward(weights)))


@operation
def crf_decode(
    emissions: Any,
    transitions: Any,
    start: Any = None,
    end: Any = None,
    *,
    lengths: Any = None,
    variant: str = "tuned",
) -> CrfPath:
    """Return each sequence's best tags, as int32 (T, B), and their score.

    Tags are -1 past a sequence's end, and throughout one for which every path is forbidden.
    """
    on_host = choose(VARIANTS, variant)
    scores = checked(emissions, transitions, start, end, lengths)
    there = _on_device(*scores)
    if on_host:
        copies = on_host.decode_copies
        tags, best = on_host.decode(_chain(scores, copies))
        best = best.astype(scores.emissions.dtype)
        return CrfPath(_deliver(tags, there, copies), _deliver(best, there, copies))
    return CrfPath(
        *(returned(view, there) for view in device_decode(scores, variant == "per_step"))
    )


def checked(emissions: Any, transitions: Any, start: Any, end: Any, lengths: Any) -> Scores:
    given = view_of(emissions, "emissions")
    if given.dtype not in (np.float32, np.float64):
        raise TypeError(f"emissions must be float32 or float64, not {given.dtype}")
    if len(given.shape) != 3 or not 1 <= given.shape[2] <= MAX_TAGS:
        raise ValueError(
            f"emissions must be (time, batch, 1 to {MAX_TAGS} tags), not {given.shape}"
        )
    time, batch, count = given.shape
    if time * batch >= 2**31:
        raise ValueError("emissions is too large: time * batch must be under 2^31")
    return Scores(
        given,
        like(transitions, "transitions", given.dtype, (count, count)),
        None if start is None else like(start, "start", given.dtype, (count,)),
        None if end is None else like(end, "end", given.dtype, (count,)),
        lengths_of(lengths, batch, time),
    )


def _on_device(*views: View | None) -> list[View]:
    return [view for view in views if view and not view.on_host][:1]


def _fetch(view: View, copies: int) -> np.ndarray:
    return [transfer.to_host(view) for _ in range(copies)][-1]


def _deliver(array: np.ndarray, there: list[View], copies: int) -> Any:
    return [to_device(array) for _ in range(copies)][-1] if there else array


def _chain(scores: Scores, copies: int) -> Chain:
    time, batch, count = scores.emissions.shape
    small = [_fetch(v, copies).astype(float) if v else np.zeros(count) for v in scores[1:4]]
    lengths = _fetch(scores.lengths, copies) if scores.lengths else np.full(batch, time)
    usable = np.where((lengths < 0) | (lengths > time), -1, lengths)
    return Chain(_fetch(scores.emissions, copies), small[0], small[1], small[2], usable)


# On the device, there is one launch for a whole recurrence, or one for each of its steps.

_DOUBLE, _INT32, _INT16 = map(np.dtype, ("float64", "int32", "int16"))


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


def device_loss(given: Scores, gold: View, per_step: bool) -> tuple[View, Kept]:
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


def device_backward(kept: Kept, per_step: bool, dloss: View | None) -> list[View]:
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
    sharing = min(next_power_of_two(2**19 // tags**2), 32)
    kernel = builtin(
        "crf/pairs.cu", "crf_totals", T=C_TYPES[dtype], TAGS=tags, THREADS_PER_SUM=sharing
    )
    arrays = map(address, (partials, demissions, usable, *results))
    geometry = geometry_of(ceil_div(tags * (tags + 2), 512 // sharing), 512)
    kernel.launch(geometry, *arrays, partials.shape[0], batch)
    return results


def device_decode(given: Scores, per_step: bool) -> tuple[View, View]:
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
