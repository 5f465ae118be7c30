"""An LSTM's training step, forward and then backward, against cuDNN through PyTorch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpukit import reference
from gpukit.check.matching import Check, matches, on_part
from gpukit.check.trial import Trial
from gpukit.device.arrays import to_device
from gpukit.device.interface import Work
from gpukit.device.transfer import to_host
from gpukit.ladders import named_contenders
from gpukit.measure.inputs import random
from gpukit.ops.lstm import VARIANTS, lstm, lstm_backward
from gpukit.peers import library

# Rounding builds up over the steps, so halves get more room than in a single operation.
_RTOL = {"float16": 1e-2, "bfloat16": 6e-2}
_CUDNN_LSTM = 2
_MAX_FOR_NUMPY = 5e8  # Past this much steps * batch * hidden^2, the reference takes seconds.


def inputs(
    steps: int, batch: int, hidden: int, dtype: str, seed: int = 0, width: int | None = None
) -> list[Any]:
    """Make dy, x, w_ih, w_hh and bias at PyTorch's scale. x is ``width`` wide, or ``hidden``."""
    rng = np.random.default_rng(seed)
    bound = hidden**-0.5
    width = width or hidden
    shapes = [(4 * hidden, width), (4 * hidden, hidden), (4 * hidden,)]
    weights = [to_device(rng.uniform(-bound, bound, shape).astype(dtype)) for shape in shapes]
    sizes = enumerate((hidden, width))
    return [*(random((steps, batch, size), dtype, seed + n) for n, size in sizes), *weights]


def training_step(arrays: Sequence[Any], lengths: Any = None) -> Callable[..., tuple[Any, ...]]:
    def step(variant: str) -> tuple[Any, ...]:
        y, _, _, state = lstm(*arrays[1:], lengths=lengths, variant=variant)
        return y, *lstm_backward(arrays[0], state)[:4]

    return step


def trial(
    contenders: Sequence[str],
    steps: int,
    batch: int,
    hidden: int,
    dtype: str,
    seed: int = 0,
    width: int | None = None,
    ragged: bool = False,
) -> Trial:
    """Every contender is replayed from a graph. A timing's ``wall_us`` is that of an eager call.

    If ``ragged``, lengths fall evenly from ``steps`` to a quarter of that. Ours then take padded
    sequences, and cuDNN gets them already packed.
    """
    arrays = inputs(steps, batch, hidden, dtype, seed, width)
    lengths = np.ceil(np.linspace(steps, steps / 4, batch)).astype(np.int32) if ragged else None
    ours = training_step(arrays, None if lengths is None else to_device(lengths))
    works = named_contenders(
        contenders, VARIANTS, ours, {"cudnn": functools.partial(_cudnn, lengths)}, arrays
    )
    return Trial(works, _check(arrays, lengths), graph=True)


def _expected(arrays: list[Any], lengths: Any) -> tuple[Any, ...]:
    """Return the right results. A large case uses cuBLAS for every product, in float64."""
    dy, *rest = wide = [to_host(array).astype(float) for array in arrays]
    if dy.size * dy.shape[2] > _MAX_FOR_NUMPY:
        return training_step(wide, lengths)("saved_state")
    y, _, _, state = reference.lstm(*rest, lengths=lengths)
    return y, *reference.lstm_backward(dy, state)[:4]


def _check(arrays: list[Any], lengths: Any) -> Check:
    """Make the check. Of a large result it compares a few thousand rows, spread over the whole."""
    steps, batch, _ = arrays[0].shape
    valid = np.arange(steps)[:, None] < (np.full(batch, steps) if lengths is None else lengths)

    def some_rows(array: np.ndarray) -> np.ndarray:
        if array.ndim < 3:
            return array[:: array.size // 2**18 | 1]
        places = np.argwhere(valid)[:: valid.sum() * array.shape[2] // 2**18 | 1]
        return array[places[:, 0], places[:, 1]]

    def sampled(results: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(map(some_rows, map(to_host, results)))

    check = matches(sampled(_expected(arrays, lengths)), rtol=_RTOL.get(arrays[0].dtype.name))
    return on_part(check, sampled)


def _cudnn(lengths: Any, dy: Any, x: Any, w_ih: Any, w_hh: Any, bias: Any) -> Work:
    torch = library("torch")
    module = torch.nn.LSTM(x.shape[2], w_hh.shape[1], device=x.device, dtype=x.dtype)
    weights = list(module.parameters())
    with torch.no_grad():
        for weight, value in zip(weights, (w_ih, w_hh, bias, 0 * bias), strict=True):
            weight.copy_(value)
    if x.dtype == torch.bfloat16:  # PyTorch would otherwise gather such weights at every call.
        with torch.no_grad():
            sizes = module.input_size, _CUDNN_LSTM, module.hidden_size
            torch._cudnn_rnn_flatten_weight(weights, 4, *sizes, 0, 1, False, False)
    given = leaf = x.detach()
    if lengths is not None:
        given, dy = (torch.nn.utils.rnn.pack_padded_sequence(a, lengths.tolist()) for a in (x, dy))
        leaf = given.data
        dy = dy.data
    leaf.requires_grad_()

    def step() -> tuple[Any, ...]:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            y, _ = module(given)
            y = y if lengths is None else y.data
            return y.detach(), *torch.autograd.grad(y, [leaf, *weights[:3]], dy)

    return step
