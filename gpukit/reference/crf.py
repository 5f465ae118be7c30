from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class State(NamedTuple):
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


def _state(emissions: ArrayLike, transitions: ArrayLike, *optional: ArrayLike | None) -> State:
    scores = np.asarray(emissions, np.float64)
    start, end, lengths = optional
    time, batch, count = scores.shape
    first, last = (
        np.zeros(count) if a is None else np.asarray(a, np.float64) for a in (start, end)
    )
    ends = np.full(batch, time) if lengths is None else np.asarray(lengths)
    return State(scores, np.asarray(transitions, np.float64), first, last, ends)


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
    state = _state(emissions, transitions, start, end, lengths)._replace(tags=given)
    loss = np.zeros(len(state.lengths))
    for b, scores in state.sequences():
        path = given[: len(scores), b]
        gold = (
            scores[np.arange(len(path)), path].sum() + state.transitions[path[:-1], path[1:]].sum()
        )
        log_z = np.logaddexp.reduce(_alphas(scores, state.transitions)[-1])
        loss[b] = np.inf if gold == -np.inf else log_z - gold
    return CrfLoss(loss, state)


def crf_backward(state: State, dloss: ArrayLike | None = None) -> CrfGradients:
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
    state = _state(emissions, transitions, start, end, lengths)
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
