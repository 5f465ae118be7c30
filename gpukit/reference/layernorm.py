from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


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
