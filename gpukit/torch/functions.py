"""Softmax, maxout and layer norm. Their kernels are short, so the way to them is too."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

import gpukit
from gpukit.device.arrays import tensor_view
from gpukit.device.current import current
from gpukit.device.ownership import run_on_stream
from gpukit.ops.arguments import alignment, axis_set, floating
from gpukit.ops.layernorm import checked_eps, prepared
from gpukit.ops.planners.layernorm import backward_launcher
from gpukit.ops.planners.reduction import Slices
from gpukit.torch.bridge import allocating, autocast, call, like, operator, stream_for

_HALVES = (torch.float16, torch.bfloat16)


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


@functools.lru_cache(maxsize=4096)
def _planned(shape: Any, dims: int, dtype: Any, eps: float, aligned: int, *rest: Any) -> Any:
    """Return the launches both ways, each planned when first used, and eps as they take it."""
    limits, weight, bias = rest
    for name, each in (("weight", weight), ("bias", bias)):
        if each and each[0] != dtype:
            raise TypeError(f"{name} must be {dtype}, not {each[0]}")
        if each and each[1] != shape[-dims:]:
            raise ValueError(f"{name} must have shape {tuple(shape[-dims:])}, not {tuple(each[1])}")
    ours = floating(tensor_view(torch.empty(0, dtype=dtype, device="cpu")), "input").dtype
    sizes = Slices(math.prod(shape[:-dims]), math.prod(shape[-dims:])), ours, aligned, limits
    flags = {"WEIGHT": bool(weight), "BIAS": bool(bias)}
    ahead = functools.partial(prepared, "tuned", *sizes, None, **flags)
    back = functools.partial(backward_launcher, *sizes, bool(weight))
    return functools.cache(ahead), functools.cache(back), checked_eps(eps, ours)


def _dense(tensor: Any) -> tuple[Any, int, Any]:
    """Return the tensor made contiguous, its address, and its dtype and shape."""
    if tensor is None:
        return None, 0, None
    return (kept := tensor.contiguous()), kept.data_ptr(), (kept.dtype, kept.shape)


def _forward(x: Any, weight: Any, bias: Any, dims: int, eps: float) -> Any:
    stream = stream_for(x, weight, bias)
    x, at, (dtype, shape) = _dense(x)
    weight, weight_at, weighted = _dense(weight)
    bias, bias_at, biased = _dense(bias)
    y = torch.empty_like(x)
    aligned = alignment(at | weight_at | bias_at)
    launch, _, eps = _planned(shape, dims, dtype, eps, aligned, current().limits, weighted, biased)
    if 0 not in shape:
        run_on_stream(
            stream, allocating(x.new_empty), launch(), at, weight_at, bias_at, y.data_ptr(), eps
        )
    return y


def _gradients(dy: Any, x: Any, weight: Any, dims: int, eps: float) -> Any:
    stream = stream_for(x, dy, weight)
    weight, weight_at, weighted = _dense(weight)
    dy, dy_at, given = _dense(dy)
    x, at, (dtype, shape) = _dense(x)
    if given != (dtype, shape):
        raise ValueError("dy must have the shape and the dtype of x")
    aligned = alignment(at | dy_at | weight_at)
    _, launch, eps = _planned(shape, dims, dtype, eps, aligned, current().limits, weighted, None)
    dweight = x.new_empty(shape[-dims:]) if weight is None else torch.empty_like(weight)
    dx = torch.empty_like(x)
    dbias = torch.empty_like(dweight)
    if 0 in shape:
        return dx, dweight.zero_(), dbias.zero_()
    results = dx.data_ptr(), dweight.data_ptr(), dbias.data_ptr()
    run_on_stream(stream, allocating(x.new_empty), launch(), dy_at, at, weight_at, *results, eps)
    return dx, dweight, dbias


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(inputs[0], inputs[1])
    ctx.options = inputs[3:]


def _backward(ctx: Any, dy: Any) -> Any:
    dx, dweight, dbias = _layer_norm_backward(dy, *ctx.saved_tensors, *ctx.options)
    _, weight, bias, *_ = ctx.needs_input_grad
    return dx, dweight if weight else None, dbias if bias else None, None, None


_layer_norm_backward = operator(
    "layer_norm_backward(Tensor dy, Tensor x, Tensor? weight, int dims, float eps)"
    " -> (Tensor, Tensor, Tensor)",
    _gradients,
    lambda dy, x, weight, dims, eps: (like(x), like(x, x.shape[-dims:]), like(x, x.shape[-dims:])),
)
_layer_norm = operator(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, int dims, float eps) -> Tensor",
    _forward,
    lambda x, *_: like(x),
    _keep,
    _backward,
    lambda op, has_batch, *inputs: None if any(has_batch[1:]) else op(*inputs),
)


def layer_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape {shape} does not end the input's {tuple(input.shape)}")
    if torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu"):
        dtype = torch.float32 if input.is_cuda else input.dtype
        input, weight, bias = autocast(dtype, input, weight, bias)
    affine = bias if weight is None else weight
    if affine is not None and affine.dtype == torch.float32 and input.dtype in _HALVES:
        return _layer_norm(input.float(), weight, bias, len(shape), eps).to(input.dtype)
    return _layer_norm(input, weight, bias, len(shape), eps)


class LayerNorm(torch.nn.LayerNorm):
    """PyTorch's layer, running gpukit's kernels."""

    def forward(self, input: Any) -> Any:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
