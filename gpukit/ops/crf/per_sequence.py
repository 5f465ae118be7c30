"""The discussion's CRF: compiled loops on the CPU, over one sequence at a time."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpukit import files
from gpukit.device.arrays import C_TYPES, to_device
from gpukit.device.current import current
from gpukit.device.interface import Device
from gpukit.device.module import Module
from gpukit.device.transfer import to_host
from gpukit.ops.crf.host import Chain, GivenPaths

# Within this, a path whose exponential underflows at one step can never matter at a later one.
MOST_TRANSITION = 15


@functools.cache
def _module(dtype: np.dtype, _: Device) -> Module:
    return Module(files.KERNELS / "crf" / "per_sequence.hpp", defines={"T": C_TYPES[dtype]})


def _call(name: str, first: np.ndarray, *others: Any) -> None:
    _module(first.dtype, current()).function(name)(first, *others)


def _scores(chain: Chain) -> np.ndarray:
    return np.vstack([chain.transitions, chain.start, chain.end]).astype(chain.emissions.dtype)


def loss(
    chain: Chain, tags: np.ndarray, via_device: bool = False
) -> tuple[np.ndarray, Callable[..., list[np.ndarray]]]:
    """With ``via_device``, what backward needs is sent to the GPU, and fetched from there again."""
    emissions = np.ascontiguousarray(chain.emissions)
    scores = _scores(chain)
    if not (np.abs(scores) <= MOST_TRANSITION).all():
        raise ValueError(
            "the per_sequence CRF works on exponentials, so transitions, start and end must lie "
            f"within ±{MOST_TRANSITION}: use another variant"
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


def decode(chain: Chain) -> tuple[np.ndarray, np.ndarray]:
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
