"""A linear-chain conditional random field: its loss, the loss's gradients, and decoding.

``tuned`` takes a fixed number of launches, and ``per_step`` one for each step. The others copy
device arrays to the CPU and work there: ``per_sequence`` in the discussion's compiled loops, and
``host`` in NumPy. Each of those has a ``_double_copy``, which adds the operator's own copies.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import View, to_device, view_of
from gpukit.ops.arguments import choose, indices, lengths_of, like, returned
from gpukit.ops.crf import device, host, per_sequence
from gpukit.ops.crf.device import Scores
from gpukit.ops.operation import operation
from gpukit.reference.crf import CrfGradients, CrfLoss, CrfPath

MOST_TAGS = 1024


class OnHost(NamedTuple):
    """A variant for the CPU, and how often each of its parts carries an array across the bus."""

    loss: Callable[..., tuple[np.ndarray, Callable[..., list[np.ndarray]]]]
    decode: Callable[[host.Chain], tuple[np.ndarray, np.ndarray]]
    loss_copies: int = 1
    decode_copies: int = 1


VARIANTS = {
    # The discussion's operator also kept its state on the GPU. Its decoder made no copy of its own.
    "per_sequence_double_copy": OnHost(
        functools.partial(per_sequence.loss, via_device=True), per_sequence.decode, loss_copies=2
    ),
    "per_sequence": OnHost(per_sequence.loss, per_sequence.decode),
    "host_double_copy": OnHost(host.loss, host.decode, loss_copies=2, decode_copies=2),
    "host": OnHost(host.loss, host.decode),
    "per_step": None,
    "tuned": None,
}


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
    result, kept = device.loss(scores, gold, variant == "per_step")
    gradients = functools.partial(device.backward, kept, variant == "per_step")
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
        *(returned(view, there) for view in device.decode(scores, variant == "per_step"))
    )


def checked(emissions: Any, transitions: Any, start: Any, end: Any, lengths: Any) -> Scores:
    given = view_of(emissions, "emissions")
    if given.dtype not in (np.float32, np.float64):
        raise TypeError(f"emissions must be float32 or float64, not {given.dtype}")
    if len(given.shape) != 3 or not 1 <= given.shape[2] <= MOST_TAGS:
        raise ValueError(
            f"emissions must be (time, batch, 1 to {MOST_TAGS} tags), not {given.shape}"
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


def _chain(scores: Scores, copies: int) -> host.Chain:
    time, batch, count = scores.emissions.shape
    small = [_fetch(v, copies).astype(float) if v else np.zeros(count) for v in scores[1:4]]
    lengths = _fetch(scores.lengths, copies) if scores.lengths else np.full(batch, time)
    usable = np.where((lengths < 0) | (lengths > time), -1, lengths)
    return host.Chain(_fetch(scores.emissions, copies), small[0], small[1], small[2], usable)
