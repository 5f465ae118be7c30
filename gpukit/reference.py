"""The operations in float64 NumPy, written to be read. They use nothing else of gpukit's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

Axes = int | tuple[int, ...] | None


def softmax(x: ArrayLike, axis: Axes = -1, *, log: bool = False) -> np.ndarray:
    values = np.array(x, np.float64)  # This copy becomes the result.
    with np.errstate(all="ignore"):  # Here inf - inf is meant to be NaN.
        values -= values.max(axis, keepdims=True, initial=-np.inf)
        if log:
            values -= np.log(np.exp(values).sum(axis, keepdims=True))
        else:
            np.exp(values, out=values)
            values /= values.sum(axis, keepdims=True)
    return values


def softmax_backward(
    dy: ArrayLike, y: ArrayLike, axis: Axes = -1, *, log: bool = False
) -> np.ndarray:
    gradient = np.asarray(dy, np.float64)
    result = np.asarray(y, np.float64)
    if log:
        return gradient - np.exp(result) * gradient.sum(axis, keepdims=True)
    return result * (gradient - (gradient * result).sum(axis, keepdims=True))


class Maxout(NamedTuple):
    best: Any
    which: Any


def maxout(x: ArrayLike) -> Maxout:
    pieces = np.asarray(x, np.float64)
    return Maxout(pieces.max(-1), pieces.argmax(-1).astype(np.int32))


def maxout_backward(dy: ArrayLike, which: ArrayLike, pieces: int) -> np.ndarray:
    chosen = np.asarray(which)[..., None] == np.arange(pieces)
    return np.where(chosen, np.asarray(dy, np.float64)[..., None], 0.0)


class LayernormGradients(NamedTuple):
    dx: Any
    dweight: Any
    dbias: Any


def _normalise(
    x: ArrayLike, axis: int, eps: float
) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    values = np.asarray(x, np.float64)
    axes = tuple(range(axis % values.ndim, values.ndim))
    deviation = np.sqrt(values.var(axes, keepdims=True) + eps)
    return (values - values.mean(axes, keepdims=True)) / deviation, deviation, axes


def _or(array: ArrayLike | None, default: float) -> np.ndarray:
    return np.asarray(default if array is None else array, np.float64)


def layernorm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> np.ndarray:
    normalised, _, _ = _normalise(x, axis, eps)
    return normalised * _or(weight, 1) + _or(bias, 0)


def layernorm_backward(
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> LayernormGradients:
    normalised, deviation, axes = _normalise(x, axis, eps)
    gradient = np.asarray(dy, np.float64)
    scaled = gradient * _or(weight, 1)
    along = normalised * (scaled * normalised).mean(axes, keepdims=True)
    dx = (scaled - scaled.mean(axes, keepdims=True) - along) / deviation
    rows = tuple(range(axes[0]))
    return LayernormGradients(dx, (gradient * normalised).sum(rows), gradient.sum(rows))


class LstmSteps(NamedTuple):
    w_ih: np.ndarray
    w_hh: np.ndarray
    x: np.ndarray
    h_before: np.ndarray  # This and the others have an entry for every step.
    steps: list[tuple[Any, ...]]


class Lstm(NamedTuple):
    y: Any
    h: Any
    c: Any
    state: Any


class LstmGradients(NamedTuple):
    dx: Any
    dw_ih: Any
    dw_hh: Any
    dbias: Any
    dh0: Any
    dc0: Any


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _or_zeros(array: ArrayLike | None, like: np.ndarray) -> np.ndarray:
    return np.zeros(like.shape[1:], like.dtype) if array is None else np.asarray(array, like.dtype)


def _rows(steps: np.ndarray) -> np.ndarray:
    """Stack all steps into one matrix, so that one product serves them."""
    return steps.reshape(len(steps) * steps.shape[1], steps.shape[2])


def lstm(
    x: ArrayLike,
    w_ih: ArrayLike,
    w_hh: ArrayLike,
    bias: ArrayLike,
    h0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    dtype: DTypeLike = np.float64,
) -> Lstm:
    inputs, from_input, from_state, offset = (np.asarray(a, dtype) for a in (x, w_ih, w_hh, bias))
    count, batch, _ = inputs.shape
    hidden = from_state.shape[1]
    ends = np.full(batch, count) if lengths is None else np.asarray(lengths)
    inside = (np.arange(count)[:, None] < ends)[..., None]
    inputs = np.where(inside, inputs, 0)
    sums = (_rows(inputs) @ from_input.T + offset).reshape(count, batch, 4 * hidden)
    y, h_before = np.zeros((2, count, batch, hidden), dtype)
    h = _or_zeros(h0, y)
    c = _or_zeros(c0, y)
    steps = []
    for time in range(ends.max(initial=0))[:: -1 if reverse else 1]:
        active = inside[time]
        h_before[time] = h
        gates = (sums[time] + h @ from_state.T).reshape(batch, 4, hidden).swapaxes(0, 1)
        i, f, _, o = _sigmoid(gates)
        g = np.tanh(gates[2])
        tanh_c = np.tanh(memory := f * c + i * g)
        steps.append((time, active, c, i, f, g, o, tanh_c))
        y[time] = np.where(active, o * tanh_c, 0)
        h = np.where(active, y[time], h)
        c = np.where(active, memory, c)
    return Lstm(y, h, c, LstmSteps(from_input, from_state, inputs, h_before, steps))


def lstm_backward(
    dy: ArrayLike, state: LstmSteps, dh: ArrayLike | None = None, dc: ArrayLike | None = None
) -> LstmGradients:
    w_ih, w_hh, x, h_before, steps = state
    from_output = np.asarray(dy, x.dtype)
    dsums = np.zeros((*x.shape[:2], len(w_hh)), x.dtype)
    d_h = _or_zeros(dh, h_before)
    d_c = _or_zeros(dc, h_before)
    for time, active, c_before, i, f, g, o, tanh_c in reversed(steps):
        for_h = d_h + from_output[time]
        for_c = d_c + for_h * o * (1 - tanh_c**2)
        di = for_c * g * i * (1 - i)
        df = for_c * c_before * f * (1 - f)
        dg = for_c * i * (1 - g**2)
        do = for_h * tanh_c * o * (1 - o)
        dsums[time] = np.where(active, np.hstack([di, df, dg, do]), 0)
        d_h = np.where(active, dsums[time] @ w_hh, d_h)
        d_c = np.where(active, for_c * f, d_c)
    dw_ih, dw_hh = (_rows(dsums).T @ _rows(each) for each in (x, h_before))
    return LstmGradients(
        (_rows(dsums) @ w_ih).reshape(x.shape), dw_ih, dw_hh, dsums.sum((0, 1)), d_h, d_c
    )


class CrfInputs(NamedTuple):
    emissions: np.ndarray
    transitions: np.ndarray
    start: np.ndarray
    end: np.ndarray
    lengths: np.ndarray
    tags: np.ndarray | None = None

    def sequences(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each sequence that is not empty, with start and end folded into its emissions."""
        for b in np.flatnonzero(self.lengths):
            scores = self.emissions[: self.lengths[b], b].copy()
            scores[0] += self.start
            scores[-1] += self.end
            yield int(b), scores


class CrfLoss(NamedTuple):
    loss: Any
    state: Any


class CrfGradients(NamedTuple):
    demissions: Any
    dtransitions: Any
    dstart: Any
    dend: Any


class CrfPath(NamedTuple):
    tags: Any
    scores: Any


def _crf_inputs(
    emissions: ArrayLike, transitions: ArrayLike, *optional: ArrayLike | None
) -> CrfInputs:
    scores = np.asarray(emissions, np.float64)
    start, end, lengths = optional
    time, batch, count = scores.shape
    first, last = (
        np.zeros(count) if a is None else np.asarray(a, np.float64) for a in (start, end)
    )
    ends = np.full(batch, time) if lengths is None else np.asarray(lengths)
    return CrfInputs(scores, np.asarray(transitions, np.float64), first, last, ends)


def _alphas(scores: np.ndarray, transitions: np.ndarray) -> np.ndarray:
    """Return, for each step and tag, the log of the summed weight of all paths that end there."""
    alphas = scores.copy()
    for t in range(1, len(scores)):
        alphas[t] += np.logaddexp.reduce(alphas[t - 1, :, None] + transitions)
    return alphas


def crf_loss(
    emissions: ArrayLike,
    tags: ArrayLike,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
) -> CrfLoss:
    given = np.asarray(tags)
    state = _crf_inputs(emissions, transitions, start, end, lengths)._replace(tags=given)
    loss = np.zeros(len(state.lengths))
    for b, scores in state.sequences():
        path = given[: len(scores), b]
        gold = (
            scores[np.arange(len(path)), path].sum() + state.transitions[path[:-1], path[1:]].sum()
        )
        log_z = np.logaddexp.reduce(_alphas(scores, state.transitions)[-1])
        loss[b] = np.inf if gold == -np.inf else log_z - gold
    return CrfLoss(loss, state)


def crf_backward(state: CrfInputs, dloss: ArrayLike | None = None) -> CrfGradients:
    """Each score's gradient is how often it is expected to be used, less how often it was."""
    assert state.tags is not None
    weights = np.ones(len(state.lengths)) if dloss is None else np.asarray(dloss, np.float64)
    demissions, dtransitions, dstart, dend = map(np.zeros_like, state[:4])
    for b, scores in state.sequences():
        path = state.tags[: len(scores), b]
        alphas = _alphas(scores, state.transitions)
        # This is the weight of the paths that begin at each tag.
        onward = _alphas(scores[::-1], state.transitions.T)[::-1]
        log_z = np.logaddexp.reduce(alphas[-1])
        used = np.zeros_like(scores)
        used[-1] = np.exp(alphas[-1] - log_z)
        for t in range(len(scores) - 1):
            pairs = np.exp(alphas[t, :, None] + state.transitions + onward[t + 1] - log_z)
            used[t] = pairs.sum(axis=1)
            dtransitions += weights[b] * pairs
            dtransitions[path[t], path[t + 1]] -= weights[b]
        used[np.arange(len(path)), path] -= 1
        demissions[: len(path), b] = weights[b] * used
        dstart += weights[b] * used[0]
        dend += weights[b] * used[-1]
    return CrfGradients(demissions, dtransitions, dstart, dend)


def crf_decode(
    emissions: ArrayLike,
    transitions: ArrayLike,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
) -> CrfPath:
    state = _crf_inputs(emissions, transitions, start, end, lengths)
    tags = np.full(state.emissions.shape[:2], -1, np.int32)
    totals = np.zeros(len(state.lengths))
    for b, best in state.sequences():
        for t in range(1, len(best)):
            best[t] += (best[t - 1, :, None] + state.transitions).max(axis=0)
        totals[b] = best[-1].max()
        if totals[b] > -np.inf:
            tags[len(best) - 1, b] = best[-1].argmax()
            for t in reversed(range(len(best) - 1)):
                tags[t, b] = (best[t] + state.transitions[:, tags[t + 1, b]]).argmax()
    return CrfPath(tags, totals)
