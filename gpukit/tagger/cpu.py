"""The tagger's operations in float32 NumPy, for the run that uses no GPU at all."""

from typing import Any

import numpy as np
from scipy.special import expit

from gpukit.tagger.model import EMBEDDED, WIDTH, Weights


def matmul(
    a: np.ndarray,
    b: np.ndarray,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out: np.ndarray | None = None,
    add: bool = False,
) -> np.ndarray:
    left, right = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    if transpose_a:
        return left.T @ right
    result = (left @ (right.T if transpose_b else right)).reshape(*a.shape[:-1], -1)
    return np.add(out, result, out=out) if add and out is not None else result


def embed(table: np.ndarray, features: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(table[features].reshape(*features.shape[:2], -1)[..., :EMBEDDED])


def embed_backward(
    dembedded: np.ndarray, features: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    dtable = np.zeros(shape, np.float32)
    whole = np.pad(dembedded, [(0, 0), (0, 0), (0, -EMBEDDED % WIDTH)])
    np.add.at(dtable, features.ravel(), whole.reshape(-1, WIDTH))
    return dtable


def lstm(
    x: np.ndarray,
    w_ih: np.ndarray,
    w_hh: np.ndarray,
    bias: np.ndarray,
    lengths: np.ndarray,
    reverse: bool,
) -> tuple[Any, ...]:
    """From a zero state, which padding keeps at zero. Products span all steps where they can."""
    (time, batch, _), cells = x.shape, w_hh.shape[1]
    active = (np.arange(time)[:, None] < lengths)[..., None]
    gates = (matmul(x, w_ih, transpose_b=True) + bias).reshape(time, batch, 4, cells)
    y, cs, hs_before, cs_before = np.zeros((4, time, batch, cells), np.float32)
    h = c = np.zeros((batch, cells), np.float32)
    order = range(lengths.max())[:: -1 if reverse else 1]
    for t in order:
        hs_before[t], cs_before[t] = h, c
        sums = gates[t] + (h @ w_hh.T).reshape(batch, 4, cells)
        gates[t], gates[t, :, 2] = expit(sums), np.tanh(sums[:, 2])
        i, f, g, o = gates[t].swapaxes(0, 1)
        c = cs[t] = (f * c + i * g) * active[t]
        h = y[t] = o * np.tanh(c)
    return y, h, c, (x, w_ih, w_hh, active, order, gates, cs, hs_before, cs_before)


def lstm_backward(dy: np.ndarray, state: tuple[Any, ...]) -> tuple[np.ndarray, ...]:
    x, w_ih, w_hh, active, order, gates, cs, hs_before, cs_before = state
    dgates = np.zeros((*x.shape[:2], len(w_hh)), np.float32)
    dh = dc = np.zeros_like(dy[0])
    for t in reversed(order):
        (i, f, g, o), squashed = gates[t].swapaxes(0, 1), np.tanh(cs[t])
        dh = (dh + dy[t]) * active[t]
        dc = dc * active[t] + dh * o * (1 - squashed**2)
        di, df = dc * g * i * (1 - i), dc * cs_before[t] * f * (1 - f)
        dgates[t] = np.hstack([di, df, dc * i * (1 - g**2), dh * squashed * o * (1 - o)])
        dh, dc = dgates[t] @ w_hh, dc * f
    dweights = (matmul(dgates, inputs, transpose_a=True) for inputs in (x, hs_before))
    return matmul(dgates, w_ih), *dweights, dgates.sum((0, 1))


def adam(weights: Weights, gradients: Weights, moments: Weights, rate: float) -> None:
    for name, gradient in gradients.items():
        mean, square = moments[name]
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient * gradient - square)
        weights[name] -= rate * mean / (np.sqrt(square) + 1e-8)
