from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Maxout(NamedTuple):
    best: Any
    which: Any


def maxout(x: ArrayLike) -> Maxout:
    pieces = np.asarray(x, np.float64)
    return Maxout(pieces.max(-1), pieces.argmax(-1).astype(np.int32))


def maxout_backward(dy: ArrayLike, which: ArrayLike, pieces: int) -> np.ndarray:
    chosen = np.asarray(which)[..., None] == np.arange(pieces)
    return np.where(chosen, np.asarray(dy, np.float64)[..., None], 0.0)
