"""Each can be differentiated once."""

from collections.abc import Sequence
from typing import Any

from torch.autograd import Function
from torch.autograd.function import once_differentiable

import gpukit
from gpukit.torch.bridge import as_int32, call, wanted


class _Softmax(Function):
    @staticmethod
    def forward(context: Any, x: Any, dim: Any, log: bool) -> Any:
        context.options = {"axis": dim, "log": log}
        y = call(gpukit.softmax, x, **context.options)
        context.save_for_backward(y)
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Any) -> Any:
        dx = call(gpukit.softmax_backward, dy, *context.saved_tensors, **context.options)
        return wanted(context, [dx])


class _LayerNorm(Function):
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, bias: Any, axis: int, eps: float) -> Any:
        context.options = {"axis": axis, "eps": eps}
        context.save_for_backward(x, weight)
        return call(gpukit.layernorm, x, weight, bias, **context.options)

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Any) -> Any:
        found = call(gpukit.layernorm_backward, dy, *context.saved_tensors, **context.options)
        return wanted(context, found)


class _Maxout(Function):
    @staticmethod
    def forward(context: Any, x: Any) -> Any:
        best, which = call(gpukit.maxout, x)
        context.pieces = x.shape[-1]
        context.save_for_backward(which)
        context.mark_non_differentiable(which)
        return best, which

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Any, _: Any) -> Any:
        return call(gpukit.maxout_backward, dy, *context.saved_tensors, context.pieces)


class _Lstm(Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Any:
        *tensors, lengths, reverse = arguments
        *results, context.state = call(gpukit.lstm, *tensors, lengths=lengths, reverse=reverse)
        context.save_for_backward(*tensors[:3], lengths)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Any, dh: Any, dc: Any) -> Any:
        _ = context.saved_tensors  # raises if one that the state refers to has been changed
        return wanted(context, call(gpukit.lstm_backward, dy, context.state, dh, dc))


def softmax(input: Any, dim: int | tuple[int, ...] = -1) -> Any:
    return _Softmax.apply(input, dim, False)


def log_softmax(input: Any, dim: int | tuple[int, ...] = -1) -> Any:
    return _Softmax.apply(input, dim, True)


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
    return _LayerNorm.apply(input, weight, bias, -len(shape), eps)


def maxout(input: Any) -> tuple[Any, Any]:
    """The maximum over the last axis, and its int32 index."""
    return _Maxout.apply(input)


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
    return _Lstm.apply(x, w_ih, w_hh, bias, h0, c0, ends, reverse)
