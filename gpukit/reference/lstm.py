from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


class State(NamedTuple):
    w_ih: np.ndarray
    w_hh: np.ndarray
    x: np.ndarray
    h_before: np.ndarray  # This and the others have an entry for every step.
    steps: list[tuple[Any, ...]]


class Lstm(NamedTuple):
    y: Any
    h: Any
    c: Any
    state: Any


class LstmGradients(NamedTuple):
    dx: Any
    dw_ih: Any
    dw_hh: Any
    dbias: Any
    dh0: Any
    dc0: Any


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _or_zeros(array: ArrayLike | None, like: np.ndarray) -> np.ndarray:
    return np.zeros(like.shape[1:], like.dtype) if array is None else np.asarray(array, like.dtype)


def _rows(steps: np.ndarray) -> np.ndarray:
    """Stack all steps into one matrix, so that one product serves them."""
    return steps.reshape(len(steps) * steps.shape[1], steps.shape[2])


def lstm(
    x: ArrayLike,
    w_ih: ArrayLike,
    w_hh: ArrayLike,
    bias: ArrayLike,
    h0: ArrayLike | None = None,
    c0: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
    dtype: DTypeLike = np.float64,
) -> Lstm:
    inputs, from_input, from_state, offset = (np.asarray(a, dtype) for a in (x, w_ih, w_hh, bias))
    count, batch, _ = inputs.shape
    hidden = from_state.shape[1]
    ends = np.full(batch, count) if lengths is None else np.asarray(lengths)
    inside = (np.arange(count)[:, None] < ends)[..., None]
    inputs = np.where(inside, inputs, 0)
    sums = (_rows(inputs) @ from_input.T + offset).reshape(count, batch, 4 * hidden)
    y, h_before = np.zeros((2, count, batch, hidden), dtype)
    h = _or_zeros(h0, y)
    c = _or_zeros(c0, y)
    steps = []
    for time in range(ends.max(initial=0))[:: -1 if reverse else 1]:
        active = inside[time]
        h_before[time] = h
        gates = (sums[time] + h @ from_state.T).reshape(batch, 4, hidden).swapaxes(0, 1)
        i, f, _, o = _sigmoid(gates)
        g = np.tanh(gates[2])
        tanh_c = np.tanh(memory := f * c + i * g)
        steps.append((time, active, c, i, f, g, o, tanh_c))
        y[time] = np.where(active, o * tanh_c, 0)
        h = np.where(active, y[time], h)
        c = np.where(active, memory, c)
    return Lstm(y, h, c, State(from_input, from_state, inputs, h_before, steps))


def lstm_backward(
    dy: ArrayLike, state: State, dh: ArrayLike | None = None, dc: ArrayLike | None = None
) -> LstmGradients:
    w_ih, w_hh, x, h_before, steps = state
    from_output = np.asarray(dy, x.dtype)
    dsums = np.zeros((*x.shape[:2], len(w_hh)), x.dtype)
    d_h = _or_zeros(dh, h_before)
    d_c = _or_zeros(dc, h_before)
    for time, active, c_before, i, f, g, o, tanh_c in reversed(steps):
        for_h = d_h + from_output[time]
        for_c = d_c + for_h * o * (1 - tanh_c**2)
        di = for_c * g * i * (1 - i)
        df = for_c * c_before * f * (1 - f)
        dg = for_c * i * (1 - g**2)
        do = for_h * tanh_c * o * (1 - o)
        dsums[time] = np.where(active, np.hstack([di, df, dg, do]), 0)
        d_h = np.where(active, dsums[time] @ w_hh, d_h)
        d_c = np.where(active, for_c * f, d_c)
    dw_ih, dw_hh = (_rows(dsums).T @ _rows(each) for each in (x, h_before))
    return LstmGradients(
        (_rows(dsums) @ w_ih).reshape(x.shape), dw_ih, dw_hh, dsums.sum((0, 1)), d_h, d_c
    )
