"""Softmax and maxout."""

from typing import Any

import torch

import gpukit
from gpukit.ops.arguments import axis_set
from gpukit.torch.bridge import autocast, call, like, operator


def _keep_y(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.options = inputs[1:]
    ctx.save_for_backward(output)


def _batched_backward(op: Any, _: Any, dy: Any, y: Any, dim: list[int], log: bool) -> Any:
    return op(*torch.broadcast_tensors(dy, y), [axis + 1 for axis in dim], log)


_softmax_backward = operator(
    "softmax_backward(Tensor dy, Tensor y, int[] dim, bool log) -> Tensor",
    lambda dy, y, dim, log: call(lambda *a: gpukit.softmax_backward(*a, log=log), dy, y, dim),
    lambda dy, y, dim, log: like(y),
    batched=_batched_backward,
)
_softmax = operator(
    "softmax(Tensor x, int[] dim, bool log) -> Tensor",
    lambda x, dim, log: call(lambda *a: gpukit.softmax(*a, log=log), x, dim),
    lambda x, dim, log: like(x),
    _keep_y,
    lambda ctx, dy: (_softmax_backward(dy, *ctx.saved_tensors, *ctx.options), None, None),
    lambda op, _, x, dim, log: op(x, [axis + 1 for axis in dim], log),
)


def _normalised(x: Any, dim: Any, log: bool) -> Any:
    if x.is_cuda and torch.is_autocast_enabled("cuda"):
        (x,) = autocast(torch.float32, x)
    return _softmax(x, list(axis_set(dim, x.dim())), log)


def softmax(input: Any, dim: int | tuple[int, ...] = -1) -> Any:
    return _normalised(input, dim, False)


def log_softmax(input: Any, dim: int | tuple[int, ...] = -1) -> Any:
    return _normalised(input, dim, True)


def _keep_which(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.pieces = inputs[0].shape[-1]
    ctx.save_for_backward(output[1])


_maxout_backward = operator(
    "maxout_backward(Tensor dy, Tensor which, SymInt pieces) -> Tensor",
    lambda dy, which, pieces: call(gpukit.maxout_backward, dy, which, pieces),
    lambda dy, which, pieces: like(dy, (*dy.shape, pieces)),
)
_maxout = operator(
    "maxout(Tensor x) -> (Tensor, Tensor)",
    lambda x: tuple(call(gpukit.maxout, x)),
    lambda x: (like(x, x.shape[:-1]), like(x, x.shape[:-1], dtype=torch.int32)),
    _keep_which,
    lambda ctx, dy, _: _maxout_backward(dy, *ctx.saved_tensors, ctx.pieces),
)


def maxout(input: Any) -> tuple[Any, Any]:
    """Return the maximum over the last axis, and its int32 index."""
    return _maxout(input)
