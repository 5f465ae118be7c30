import numpy as np
from numpy.typing import ArrayLike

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
