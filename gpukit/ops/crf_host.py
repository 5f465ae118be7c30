"""The CRF on the CPU: in NumPy, vectorised over the batch, and in the discussion's loops.

In NumPy, a step is a matrix product with exp(transitions) in float64. Only a step in which that
could underflow is done term by term.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpukit import files
from gpukit.device.arrays import C_TYPES, to_device
from gpukit.device.current import current
from gpukit.device.interface import Device
from gpukit.device.module import Module
from gpukit.device.transfer import to_host

_SAFE = 1e-200  # A sum above this has lost nothing that matters to underflow.


class Chain(NamedTuple):
    emissions: np.ndarray
    transitions: np.ndarray
    start: np.ndarray
    end: np.ndarray
    lengths: np.ndarray  # A sequence that cannot be used has -1.


def _peak(scores: np.ndarray, axis: int) -> np.ndarray:
    return np.nan_to_num(scores.max(axis, keepdims=True), neginf=0)


def _softmax(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the softmax along axis 1, and its logsumexp. If all are -inf, the shares are zero."""
    peak = _peak(scores, 1)
    terms = np.exp(scores - peak)
    sums = terms.sum(1, keepdims=True)
    return terms / np.where(sums == 0, 1, sums), (peak + np.log(sums))[:, 0]


class GivenPaths:
    """The given tags' part in the loss and its gradients. The rest comes from all the paths."""

    def __init__(self, chain: Chain, tags: np.ndarray) -> None:
        time, _, count = chain.emissions.shape
        inside = np.arange(time)[:, None] < chain.lengths
        out_of_range = (inside & ((tags < 0) | (tags >= count))).any(0)
        self.lengths = np.where(out_of_range, -1, chain.lengths)
        self.inside = inside & (self.lengths > 0)
        (self.used,) = (self.lengths > 0).nonzero()
        self._chain = chain
        self._tags = tags

        times, sequences = self.inside.nonzero()
        self._emitted = times, sequences, tags[times, sequences]
        later = times[times > 0]
        self._sequence_of_pair = sequences[times > 0]
        self._pairs = tags[later - 1, self._sequence_of_pair], tags[later, self._sequence_of_pair]
        self._first = np.zeros_like(self.used), self.used
        self._last = self.lengths[self.used] - 1, self.used

    @np.errstate(all="ignore")
    def losses(self, log_z: np.ndarray) -> np.ndarray:
        emissions, transitions, start, end, _ = self._chain
        scores = np.zeros(len(log_z))
        np.add.at(scores, self._emitted[1], emissions[self._emitted])
        np.add.at(scores, self._sequence_of_pair, transitions[self._pairs])
        scores[self.used] += start[self._tags[self._first]] + end[self._tags[self._last]]
        cases = [self.lengths < 0, self.lengths == 0, scores == -np.inf]
        return np.select(cases, [np.nan, 0, np.inf], log_z - scores)

    def gradients(
        self, demissions: np.ndarray, dtransitions: np.ndarray, weights: np.ndarray
    ) -> list[np.ndarray]:
        """Turn two gradients of the weighted ``log_z``, overwriting them, into the loss's four."""
        demissions[self._emitted] -= weights[self._emitted[1]]
        np.subtract.at(dtransitions, self._pairs, weights[self._sequence_of_pair])
        demissions[:, self.lengths < 0] = np.nan
        dstart, dend = (demissions[edge].sum(0) for edge in (self._first, self._last))
        return [demissions, dtransitions, dstart, dend]


@np.errstate(all="ignore")
def numpy_loss(
    chain: Chain, tags: np.ndarray
) -> tuple[np.ndarray, Callable[..., list[np.ndarray]]]:
    emissions, transitions, start, end, _ = chain
    _, batch, count = emissions.shape
    given = GivenPaths(chain, tags)
    column_peak = _peak(transitions, 0)
    factors = np.exp(transitions - column_peak)

    alpha = np.zeros((batch, count))
    steps = []
    for t in range(given.lengths.max(initial=0)):
        (rows,) = given.inside[t].nonzero()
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

    @np.errstate(all="ignore")
    def backward(dloss: np.ndarray | None) -> list[np.ndarray]:
        weights = np.ones(batch) if dloss is None else dloss
        demissions = np.zeros(emissions.shape)
        dtransitions = np.zeros(transitions.shape)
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
        demissions[np.zeros_like(given.used), given.used] = flow[given.used]
        return given.gradients(demissions, dtransitions, weights)

    return given.losses(log_z), backward


@np.errstate(all="ignore")
def numpy_decode(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    emissions, transitions, start, end, lengths = chain
    time, batch, count = emissions.shape
    into = np.ascontiguousarray(transitions.T)
    best = np.zeros((batch, count))
    came_from = np.zeros(emissions.shape, np.int16)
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

    tags = np.full((time, batch), -1, np.int32)
    current = (best + end).argmax(1)
    for t in reversed(range(lengths.max(initial=0))):
        (rows,) = ((t < lengths) & (scores > -np.inf)).nonzero()
        tags[t, rows] = current[rows]
        current[rows] = came_from[t, rows, current[rows]]
    return tags, scores


# The discussion's CRF: compiled loops on the CPU, over one sequence at a time.

# Within this, a path whose exponential underflows at one step can never matter at a later one.
MAX_TRANSITION = 15


@functools.cache
def _module(dtype: np.dtype, _: Device) -> Module:
    return Module(files.KERNELS / "crf" / "per_sequence.hpp", defines={"T": C_TYPES[dtype]})


def _call(name: str, first: np.ndarray, *others: Any) -> None:
    _module(first.dtype, current()).function(name)(first, *others)


def _scores(chain: Chain) -> np.ndarray:
    return np.vstack([chain.transitions, chain.start, chain.end]).astype(chain.emissions.dtype)


def per_sequence_loss(
    chain: Chain, tags: np.ndarray, via_device: bool = False
) -> tuple[np.ndarray, Callable[..., list[np.ndarray]]]:
    """With ``via_device``, what backward needs is sent to the GPU, and fetched from there again."""
    emissions = np.ascontiguousarray(chain.emissions)
    scores = _scores(chain)
    if not (np.abs(scores) <= MAX_TRANSITION).all():
        raise ValueError(
            "the per_sequence CRF works on exponentials, so transitions, start and end must lie "
            f"within ±{MAX_TRANSITION}: use another variant"
        )
    _, batch, count = emissions.shape
    given = GivenPaths(chain, tags)
    lengths = given.lengths.astype(np.int32)
    factors = np.exp(scores)
    log_z = np.zeros(batch)
    exps = np.zeros_like(emissions)
    alpha = np.zeros_like(emissions)
    _call("crf_forward", emissions, factors, lengths, batch, count, exps, alpha, log_z)
    state = [to_device(array) if via_device else array for array in (exps, factors, alpha)]

    def backward(dloss: np.ndarray | None) -> list[np.ndarray]:
        weights = np.ones(batch, scores.dtype) if dloss is None else np.ascontiguousarray(dloss)
        beta = np.empty_like(emissions)
        demissions = np.zeros_like(emissions)
        dtransitions = np.zeros((count, count), scores.dtype)
        inputs = (*map(to_host, state), lengths, weights, batch, count)
        _call("crf_gradient", *inputs, beta, demissions, dtransitions)
        return given.gradients(demissions, dtransitions, weights)

    return given.losses(log_z), backward


def per_sequence_decode(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
    emissions = np.ascontiguousarray(chain.emissions)
    lengths = chain.lengths.astype(np.int32)
    time, batch, count = emissions.shape
    best = np.empty((time, count), emissions.dtype)
    came_from = np.empty((time, count), np.int32)
    paths = np.full((time, batch), -1, np.int32)
    path_scores = np.where(lengths < 0, np.nan, 0).astype(emissions.dtype)
    inputs = (emissions, _scores(chain), lengths, batch, count)
    _call("crf_viterbi", *inputs, best, came_from, paths, path_scores)
    return paths, path_scores
