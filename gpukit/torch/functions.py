"""Each can be differentiated once."""

import functools
from collections.abc import Sequence
from typing import Any

import gpukit
from gpukit.torch.bridge import Differentiable, as_int32, call


def _softmax(x: Any, dim: Any, log: bool) -> Any:
    y = call(gpukit.softmax, x, dim, log=log)
    return y, [y], lambda dy, y: [call(gpukit.softmax_backward, dy, y, dim, log=log)]


def _layer_norm(x: Any, weight: Any, bias: Any, options: dict[str, Any]) -> Any:
    y = call(gpukit.layernorm, x, weight, bias, **options)
    return y, [x, weight], functools.partial(call, gpukit.layernorm_backward, **options)


def _maxout(x: Any) -> Any:
    (best, which), pieces = call(gpukit.maxout, x), x.shape[-1]
    return (best, which), [which], lambda dy, _, at: [call(gpukit.maxout_backward, dy, at, pieces)]


def _lstm(lengths: Any, reverse: bool, *tensors: Any) -> Any:
    y, h, c, state = call(gpukit.lstm, *tensors, lengths=lengths, reverse=reverse)
    # What the state refers to is saved as well, so that PyTorch notices if it is changed.
    referred = [*tensors[:3], lengths]
    return (y, h, c), referred, lambda dy, dh, dc, *_: call(gpukit.lstm_backward, dy, state, dh, dc)


def softmax(input: Any, dim: int | tuple[int, ...] = -1) -> Any:
    return Differentiable.apply(_softmax, input, dim, False)


def log_softmax(input: Any, dim: int | tuple[int, ...] = -1) -> Any:
    return Differentiable.apply(_softmax, input, dim, True)


def layer_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not shape or tuple(input.shape[-len(shape) :]) != shape:
        raise ValueError(f"normalized_shape {shape} does not end the input's {tuple(input.shape)}")
    return Differentiable.apply(_layer_norm, input, weight, bias, {"axis": -len(shape), "eps": eps})


def maxout(input: Any) -> tuple[Any, Any]:
    """The maximum over the last axis, and its int32 index."""
    return Differentiable.apply(_maxout, input)


def lstm(
    x: Any,
    w_ih: Any,
    w_hh: Any,
    bias: Any,
    h0: Any = None,
    c0: Any = None,
    *,
    lengths: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any, Any]:
    """As ``gpukit.lstm``, giving ``y``, ``h`` and ``c``. ``bias`` is PyTorch's two added up."""
    ends = None if lengths is None else as_int32(lengths, x)
    return Differentiable.apply(
        functools.partial(_lstm, ends, reverse), x, w_ih, w_hh, bias, h0, c0
    )
