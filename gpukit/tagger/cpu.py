"""The tagger's operations in float32 NumPy, for the run that uses no GPU at all."""

import functools

import numpy as np

from gpukit import reference
from gpukit.tagger.model import EMBEDDED, WIDTH, Weights

lstm = functools.partial(reference.lstm, dtype=np.float32)
lstm_backward = reference.lstm_backward


def matmul(
    a: np.ndarray,
    b: np.ndarray,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out: np.ndarray | None = None,
    add: bool = False,
) -> np.ndarray:
    left = a.reshape(-1, a.shape[-1])
    right = b.reshape(-1, b.shape[-1])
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


def adam(weights: Weights, gradients: Weights, moments: Weights, rate: float) -> None:
    for name, gradient in gradients.items():
        mean, square = moments[name]
        mean += 0.1 * (gradient - mean)
        square += 0.001 * (gradient * gradient - square)
        weights[name] -= rate * mean / (np.sqrt(square) + 1e-8)
