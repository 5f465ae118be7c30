"""Layer normalisation. Its kernels take a few microseconds, so the way to them is kept short."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from gpukit.device.arrays import tensor_view
from gpukit.device.current import current
from gpukit.ops.arguments import alignment, floating
from gpukit.ops.layernorm import backward, forward
from gpukit.ops.reduction.plan import Slices
from gpukit.torch.bridge import allocating, autocast, launch_on, like, operator, stream_for


@functools.lru_cache(maxsize=4096)
def _planned(shape: Any, dims: int, dtype: Any, eps: float, aligned: int, *rest: Any) -> Any:
    """The launches both ways, each made when it is first used, and eps as they take it."""
    limits, weight, bias = rest
    ours = floating(tensor_view(torch.empty(0, dtype=dtype, device="cpu")), "input").dtype
    sizes = Slices(math.prod(shape[:-dims]), math.prod(shape[-dims:])), ours, aligned, limits
    ahead = functools.partial(forward.prepared, "tuned", *sizes, None, WEIGHT=weight, BIAS=bias)
    back = functools.partial(backward.prepared, *sizes, weight)
    return functools.cache(ahead), functools.cache(back), forward.checked_eps(eps, ours)


def _dense(*tensors: Any) -> tuple[list[Any], list[int]]:
    kept = [each if each is None else each.contiguous() for each in tensors]
    return kept, [0 if each is None else each.data_ptr() for each in kept]


def _forward(x: Any, weight: Any, bias: Any, dims: int, eps: float) -> Any:
    stream, shape = stream_for(x, weight, bias), x.shape
    for name, each in (("weight", weight), ("bias", bias)):
        if each is not None and each.dtype != x.dtype:
            raise TypeError(f"{name} must be {x.dtype}, not {each.dtype}")
        if each is not None and each.shape != shape[-dims:]:
            raise ValueError(
                f"{name} must have shape {tuple(shape[-dims:])}, not {tuple(each.shape)}"
            )
    kept, pointers = _dense(x, weight, bias)
    y, flags = torch.empty_like(kept[0]), (current().limits, weight is not None, bias is not None)
    launch, _, eps = _planned(shape, dims, x.dtype, eps, alignment(*pointers), *flags)
    if y.numel():
        launch_on(stream, allocating(x.new_empty), launch(), *pointers, y.data_ptr(), eps)
    return y


def _gradients(dy: Any, x: Any, weight: Any, dims: int, eps: float) -> Any:
    stream, (kept, pointers) = stream_for(x, dy, weight), _dense(dy, x, weight)
    if dy.shape != x.shape or dy.dtype != x.dtype:
        raise ValueError("dy must have the shape and the dtype of x")
    new = x.new_empty if x.numel() else x.new_zeros
    found = torch.empty_like(kept[1]), new(x.shape[-dims:]), new(x.shape[-dims:])
    flags = current().limits, weight is not None, False
    _, launch, eps = _planned(x.shape, dims, x.dtype, eps, alignment(*pointers), *flags)
    if x.numel():
        results = [each.data_ptr() for each in found]
        launch_on(stream, allocating(new), launch(), *pointers, *results, eps)
    return found


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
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
    return _layer_norm(input, weight, bias, len(shape), eps)


class LayerNorm(torch.nn.LayerNorm):
    """PyTorch's, with gpukit's kernels."""

    def forward(self, input: Any) -> Any:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
