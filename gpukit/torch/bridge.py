"""Calling gpukit on PyTorch's stream, with results and scratch space from PyTorch's allocator."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from gpukit.backends import emulator_requested
from gpukit.device.tracing import setting, stream


def _allocate(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    return torch.empty(shape, dtype=getattr(torch, dtype.name), device="cuda:0")


def call(operation: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """CPU tensors are for the emulator and the host CRF alone: nothing is copied quietly."""
    tensors = [each for each in (*arguments, *options.values()) if isinstance(each, torch.Tensor)]
    if len({tensor.device for tensor in tensors}) > 1:
        raise ValueError("all tensors must be on one device")
    if tensors[0].is_cuda:
        with setting("allocator", _allocate), stream(torch.cuda.current_stream(0)):
            return operation(*arguments, **options)
    if options.get("variant") != "host" and not emulator_requested():
        raise ValueError(
            f"{operation.__name__} needs tensors on the GPU, not on {tensors[0].device}"
        )
    found = operation(*map(_as_array, arguments), **{k: _as_array(v) for k, v in options.items()})
    return tuple(map(_as_tensor, found)) if isinstance(found, tuple) else _as_tensor(found)


def _as_array(value: Any) -> Any:
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value


class Differentiable(torch.autograd.Function):
    """``forward(*inputs)`` gives its results, the tensors to save, and a function of the results'
    gradients and those tensors, which gives the gradients of the first inputs."""

    @staticmethod
    def forward(context: Any, forward: Callable[..., Any], *inputs: Any) -> Any:
        results, saved, context.gradients = forward(*inputs)
        context.save_for_backward(*saved)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *gradients: Any) -> Any:
        found = context.gradients(*gradients, *context.saved_tensors)
        pairs = zip_longest(context.needs_input_grad, [None, *found])
        return tuple(gradient if needed else None for needed, gradient in pairs)


def as_int32(values: Any, like: Any) -> Any:
    """Clamped first, so that a value out of range cannot wrap round into range."""
    tensor = torch.as_tensor(values, device=like.device)
    if tensor.is_floating_point():
        raise TypeError(f"tags and lengths must be integers, not {tensor.dtype}")
    return tensor.clamp(-1, 2**31 - 1).int() if tensor.dtype == torch.int64 else tensor.int()
