from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Step(NamedTuple):
    time: int
    active: np.ndarray  # (batch, 1): the sequences that are not yet past their length
    x: np.ndarray
    h_before: np.ndarray
    c_before: np.ndarray
    gates: tuple[np.ndarray, ...]
    c: np.ndarray


class State(NamedTuple):
    w_ih: np.ndarray
    w_hh: np.ndarray
    steps: list[Step]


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


def _or_zeros(array: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    return np.zeros(shape) if array is None else np.asarray(array, np.float64)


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
) -> Lstm:
    inputs, from_input, from_state, offset = (
        np.asarray(a, np.float64) for a in (x, w_ih, w_hh, bias)
    )
    (count, batch, _), hidden = inputs.shape, from_state.shape[1]
    ends = np.full(batch, count) if lengths is None else np.asarray(lengths)
    h, c = _or_zeros(h0, (batch, hidden)), _or_zeros(c0, (batch, hidden))
    y, steps = np.zeros((count, batch, hidden)), []
    for time in reversed(range(count)) if reverse else range(count):
        active = (time < ends)[:, None]
        now = np.where(active, inputs[time], 0)
        sums = np.split(now @ from_input.T + h @ from_state.T + offset, 4, axis=1)
        i, f, g, o = _sigmoid(sums[0]), _sigmoid(sums[1]), np.tanh(sums[2]), _sigmoid(sums[3])
        memory = f * c + i * g
        steps.append(Step(time, active, now, h, c, (i, f, g, o), memory))
        y[time] = np.where(active, o * np.tanh(memory), 0)
        h, c = np.where(active, y[time], h), np.where(active, memory, c)
    return Lstm(y, h, c, State(from_input, from_state, steps))


def lstm_backward(
    dy: ArrayLike, state: State, dh: ArrayLike | None = None, dc: ArrayLike | None = None
) -> LstmGradients:
    w_ih, w_hh, steps = state
    from_output = np.asarray(dy, np.float64)
    d_h, d_c = (_or_zeros(given, from_output.shape[1:]) for given in (dh, dc))
    dx = np.zeros((*from_output.shape[:2], w_ih.shape[1]))
    dw_ih, dw_hh, dbias = np.zeros_like(w_ih), np.zeros_like(w_hh), np.zeros(len(w_hh))
    for time, active, x, h_before, c_before, (i, f, g, o), c in reversed(steps):
        for_h = d_h + from_output[time]
        for_c = d_c + for_h * o * (1 - np.tanh(c) ** 2)
        di, df = for_c * g * i * (1 - i), for_c * c_before * f * (1 - f)
        dg, do = for_c * i * (1 - g**2), for_h * np.tanh(c) * o * (1 - o)
        dsums = np.where(active, np.hstack([di, df, dg, do]), 0)
        dx[time] = dsums @ w_ih
        dw_ih += dsums.T @ x
        dw_hh += dsums.T @ h_before
        dbias += dsums.sum(axis=0)
        d_h, d_c = np.where(active, dsums @ w_hh, d_h), np.where(active, for_c * f, d_c)
    return LstmGradients(dx, dw_ih, dw_hh, dbias, d_h, d_c)
