"""Calling gpukit on PyTorch's stream and allocator, and making that a PyTorch operator."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpukit.backends import emulator_requested
from gpukit.device.arrays import View, require_first_gpu, tensor_view
from gpukit.device.ownership import run_as_guest, this_thread

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def stream_for(first: Any, *others: Any) -> int:
    """Return the stream that PyTorch is on for these tensors.

    Under the emulator, CPU tensors are device memory. Otherwise they are refused, so that nothing
    is copied unnoticed.
    """
    index = first.get_device()
    for each in others:
        if each is not None and each.get_device() != index:
            raise ValueError("all tensors must be on one device")
    if first.is_cuda:
        if index:
            require_first_gpu(index, "a tensor")
        return torch._C._cuda_getCurrentRawStream(0)  # type: ignore[no-any-return]
    if not (first.is_cpu and emulator_requested()):
        raise ValueError(f"gpukit needs tensors on the GPU, not on {first.device}")
    if this_thread.capture:
        raise ValueError("the emulator's graphs cannot hold PyTorch's work")
    return 0


@functools.cache
def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)


def _allocate(new: Callable[..., Any], shape: tuple[int, ...], dtype: np.dtype) -> View:
    tensor = new(shape, dtype=_torch_dtype(dtype))
    return View(tensor.data_ptr(), shape, dtype, None, tensor)


def allocating(new: Callable[..., Any]) -> Callable[[tuple[int, ...], np.dtype], View]:
    """Make an allocator of a tensor's ``new_empty`` or ``new_zeros``."""
    return functools.partial(_allocate, new)


def call(operation: Callable[..., Any], *arguments: Any, zeroed: bool = False) -> Any:
    """Tensors go in as arrays. The results, and any scratch space, are tensors."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    new = tensors[0].new_zeros if zeroed else tensors[0].new_empty
    views = [tensor_view(each) if isinstance(each, torch.Tensor) else each for each in arguments]
    return run_as_guest(stream_for(*tensors), allocating(new), operation, *views)


def operator(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    setup: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register ``torch.ops.gpukit.NAME`` for torch.compile, and return a function that calls it.

    Eager calls go round the dispatcher, which costs more than the kernels do. An operator with no
    ``backward`` raises if it is differentiated.
    """
    name, bracket, signature = schema.partition("(")

    def refuse(*_: Any) -> Any:
        raise RuntimeError(f"gpukit has no second derivative, which here needs that of {name}")

    keep = setup or (lambda ctx, inputs, output: None)
    gradients = backward or refuse
    made = torch.library.custom_op(
        f"gpukit::{name}", run, mutates_args=(), schema=bracket + signature
    )
    made.register_fake(fake)
    made.register_autograd(gradients, setup_context=keep)
    registered = getattr(torch.ops.gpukit, name).default

    def forward(context: Any, *inputs: Any) -> Any:
        keep(context, inputs, output := run(*inputs))
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    eager: Any = type(f"gpukit_{name}", (torch.autograd.Function,), methods)
    apply = super(torch.autograd.Function, eager).apply  # This skips the checks for torch.func.

    def dispatch(*inputs: Any) -> Any:
        if torch.compiler.is_compiling() or type(inputs[0]) not in _PLAIN:
            return registered(*inputs)
        if not (backward or torch.is_grad_enabled()):
            return run(*inputs)
        return (eager.apply if torch._C._are_functorch_transforms_active() else apply)(*inputs)

    return dispatch


def like(tensor: Any, *shape: Any, dtype: Any = None) -> Any:
    """Describe a result for torch.compile. It is contiguous, whatever the input's strides."""
    return tensor.new_empty(*shape or [tensor.shape], dtype=dtype)


def as_int32(values: Any, beside: Any) -> Any:
    """Convert tags or lengths. They are clamped first, so that none can wrap round into range."""
    tensor = torch.as_tensor(values, device=beside.device)
    if tensor.is_floating_point():
        raise TypeError(f"tags and lengths must be integers, not {tensor.dtype}")
    narrow = tensor.clamp(-1, 2**31 - 1) if tensor.dtype == torch.int64 else tensor
    return narrow.int().contiguous()


def autocast(dtype: Any, *tensors: Any) -> list[Any]:
    """Convert tensors to ``dtype``. As autocast itself does, this leaves float64 alone."""
    return [t if t is None or t.dtype == torch.float64 else t.to(dtype) for t in tensors]


def capturing(tensor: Any) -> bool:
    """Say whether a graph is being made, in which case the host may not look at values."""
    compiling = torch.compiler.is_compiling()
    return bool(compiling or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))
