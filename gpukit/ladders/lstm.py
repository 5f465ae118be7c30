"""An LSTM's training step, forward and then backward, against cuDNN through PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpukit import reference
from gpukit.device.arrays import to_device
from gpukit.device.interface import Work
from gpukit.device.transfer import to_host
from gpukit.ladders.line_up import line_up
from gpukit.measure.inputs import random
from gpukit.measure.matching import Check, matches
from gpukit.measure.trial import Trial
from gpukit.ops.lstm import VARIANTS, lstm, lstm_backward
from gpukit.peers import library

# Rounding builds up over the steps, so halves get more room than in a single operation.
_RTOL = {"float16": 1e-2, "bfloat16": 6e-2}
_MOST_CHECKED = 2e9  # steps * batch * hidden^2, past which the reference takes many seconds


def inputs(steps: int, batch: int, hidden: int, dtype: str, seed: int = 0) -> list[Any]:
    """dy, x, w_ih, w_hh and bias, with as many inputs as hidden units and PyTorch's scale."""
    rng, bound = np.random.default_rng(seed), hidden**-0.5
    shapes = [(4 * hidden, hidden), (4 * hidden, hidden), (4 * hidden,)]
    weights = [to_device(rng.uniform(-bound, bound, shape).astype(dtype)) for shape in shapes]
    return [*(random((steps, batch, hidden), dtype, seed + n) for n in (0, 1)), *weights]


def training_step(arrays: Sequence[Any]) -> Callable[..., tuple[Any, ...]]:
    def step(variant: str) -> tuple[Any, ...]:
        y, _, _, state = lstm(*arrays[1:], variant=variant)
        return y, *lstm_backward(arrays[0], state)[:4]

    return step


def trial(
    contenders: Sequence[str], steps: int, batch: int, hidden: int, dtype: str, seed: int = 0
) -> Trial:
    """All are replayed from a graph. A timing's ``wall_us`` is that of an eager call."""
    arrays = inputs(steps, batch, hidden, dtype, seed)
    works = line_up(contenders, VARIANTS, training_step(arrays), {"cudnn": _cudnn}, arrays)
    return Trial(works, _check(arrays, steps * batch * hidden**2 <= _MOST_CHECKED), graph=True)


def _check(arrays: list[Any], whole: bool) -> Check:
    """If not ``whole``, only y and dx of the first and last sequence: the rest needs them all."""
    dy, x, *weights = map(to_host, arrays)
    picked = slice(None) if whole else [0, -1]
    y, _, _, state = reference.lstm(x[:, picked], *weights)
    dx, *dweights = reference.lstm_backward(dy[:, picked], state)[:4]
    count = 3 * whole
    check = matches((y, dx, *dweights[:count]), rtol=_RTOL.get(x.dtype.name))
    return lambda got: check((*(to_host(a)[:, picked] for a in got[:2]), *got[2 : 2 + count]))


def _cudnn(dy: Any, x: Any, w_ih: Any, w_hh: Any, bias: Any) -> Work:
    torch = library("torch")
    module = torch.nn.LSTM(x.shape[2], w_hh.shape[1], device=x.device, dtype=x.dtype)
    weights = list(module.parameters())
    with torch.no_grad():
        for weight, value in zip(weights, (w_ih, w_hh, bias, 0 * bias), strict=True):
            weight.copy_(value)
    x = x.detach().requires_grad_()

    def step() -> tuple[Any, ...]:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            y, _ = module(x)
            return y.detach(), *torch.autograd.grad(y, [x, *weights[:3]], dy)

    return step
