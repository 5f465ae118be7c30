"""The CRF on the CPU, as the discussion's framework ran it, vectorised over the batch.

A step is a matrix product with exp(transitions) in float64. Only a step in which that could
underflow is done term by term.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_SAFE = 1e-200  # a sum above this has lost nothing that matters to underflow


class Chain(NamedTuple):
    emissions: np.ndarray
    transitions: np.ndarray
    start: np.ndarray
    end: np.ndarray
    lengths: np.ndarray  # -1 for a sequence that cannot be used


def _peak(scores: np.ndarray, axis: int) -> np.ndarray:
    return np.nan_to_num(scores.max(axis, keepdims=True), neginf=0)


def _softmax(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Along axis 1, with its logsumexp. Where all are -inf, the shares are zero."""
    peak = _peak(scores, 1)
    terms = np.exp(scores - peak)
    sums = terms.sum(1, keepdims=True)
    return terms / np.where(sums == 0, 1, sums), (peak + np.log(sums))[:, 0]


@np.errstate(all="ignore")
def loss(chain: Chain, tags: np.ndarray) -> tuple[np.ndarray, Callable[..., list[np.ndarray]]]:
    emissions, transitions, start, end, lengths = chain
    time, batch, count = emissions.shape
    inside = np.arange(time)[:, None] < lengths
    lengths = np.where((inside & ((tags < 0) | (tags >= count))).any(0), -1, lengths)
    inside &= lengths > 0
    column_peak = _peak(transitions, 0)
    factors = np.exp(transitions - column_peak)

    alpha, steps = np.zeros((batch, count)), []
    for t in range(lengths.max(initial=0)):
        (rows,) = inside[t].nonzero()
        before = alpha[rows]
        if t == 0:
            alpha[rows] = start + emissions[0, rows]
            continue
        peak = _peak(before, 1)
        shares = np.exp(before - peak)
        sums = shares @ factors
        if fast := sums.min() > _SAFE:
            alpha[rows] = np.log(sums) + peak + column_peak + emissions[t, rows]
        else:
            alpha[rows] = _softmax(before[:, :, None] + transitions)[1] + emissions[t, rows]
        steps.append((t, rows, shares if fast else before, sums if fast else None))
    final, log_z = _softmax(alpha + end)

    (times, sequences), (used,) = inside.nonzero(), (lengths > 0).nonzero()
    given, later = tags[times, sequences], times > 0
    pairs = (tags[times[later] - 1, sequences[later]], given[later])
    gold = np.zeros(batch)
    np.add.at(gold, sequences, emissions[times, sequences, given])
    np.add.at(gold, sequences[later], transitions[pairs])
    edges = [(0 * used, used), (lengths[used] - 1, used)]
    gold[used] += start[tags[edges[0]]] + end[tags[edges[1]]]
    cases = [lengths < 0, lengths == 0, gold == -np.inf]
    losses = np.select(cases, [np.nan, 0, np.inf], log_z - gold)

    @np.errstate(all="ignore")
    def backward(dloss: np.ndarray | None) -> list[np.ndarray]:
        weights = np.ones(batch) if dloss is None else dloss
        demissions, dtransitions = np.zeros(emissions.shape), np.zeros(transitions.shape)
        flow = final * weights[:, None]
        for t, rows, saved, sums in reversed(steps):
            demissions[t, rows] = here = flow[rows]
            if sums is None:
                each_pair = _softmax(saved[:, :, None] + transitions)[0] * here[:, None]
                flow[rows] = each_pair.sum(2)
                dtransitions += each_pair.sum(0)
            else:
                flow[rows] = saved * (here / sums @ factors.T)
                dtransitions += factors * (saved.T @ (here / sums))
        demissions[edges[0]] = flow[used]
        demissions[times, sequences, given] -= weights[sequences]
        np.subtract.at(dtransitions, pairs, weights[sequences[later]])
        demissions[:, lengths < 0] = np.nan
        return [demissions, dtransitions, *(demissions[edge].sum(0) for edge in edges)]

    return losses, backward


@np.errstate(all="ignore")
def decode(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    emissions, transitions, start, end, lengths = chain
    time, batch, count = emissions.shape
    into = np.ascontiguousarray(transitions.T)
    best, came_from = np.zeros((batch, count)), np.zeros(emissions.shape, np.int16)
    for t in range(lengths.max(initial=0)):
        (rows,) = (t < lengths).nonzero()
        if t == 0:
            best[rows] = start + emissions[0, rows]
            continue
        candidates = best[rows, None, :] + into
        came_from[t, rows] = chosen = candidates.argmax(2)
        best[rows] = (
            np.take_along_axis(candidates, chosen[..., None], 2)[..., 0] + emissions[t, rows]
        )
    scores = np.select([lengths < 0, lengths == 0], [np.nan, 0], (best + end).max(1))

    tags, current = np.full((time, batch), -1, np.int32), (best + end).argmax(1)
    for t in reversed(range(lengths.max(initial=0))):
        (rows,) = ((t < lengths) & (scores > -np.inf)).nonzero()
        tags[t, rows] = current[rows]
        current[rows] = came_from[t, rows, current[rows]]
    return tags, scores
