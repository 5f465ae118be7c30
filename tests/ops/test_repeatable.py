"""The same input gives the same bits."""

import numpy as np
import pytest

import gpukit
from tests.helpers import PATHS, normal


def assert_repeats(work):
    first, second = ([part.tobytes() for part in work()] for _ in range(2))
    assert first == second


@pytest.mark.parametrize("path", PATHS)
def test_reductions(tiny, path):
    x, dy = normal(PATHS[path]), normal(PATHS[path], seed=1)
    assert_repeats(lambda: [gpukit.softmax(x, 1), gpukit.softmax_backward(dy, x, 1)])
    if x.shape[2] == 1:
        weight = x[0]
        assert_repeats(lambda: [gpukit.layernorm(x, weight, weight, axis=1)])
        assert_repeats(lambda: gpukit.layernorm_backward(dy, x, weight, axis=1))


@pytest.mark.parametrize("steps", [2, 40])
def test_crf(steps):
    emissions, transitions = normal((steps, 9, 5)), normal((5, 5))
    tags, dloss = np.random.default_rng(0).integers(0, 5, (steps, 9)), normal(9)
    assert_repeats(
        lambda: gpukit.crf_backward(gpukit.crf_loss(emissions, tags, transitions).state, dloss)
    )


def test_lstm():
    x, weights, bias = normal((5, 9, 8)), normal((32, 8)), normal(32)
    assert_repeats(lambda: gpukit.lstm_backward(x, gpukit.lstm(x, weights, weights, bias).state))
