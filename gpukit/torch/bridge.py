"""Calling gpukit on PyTorch's stream and allocator, and making that a PyTorch operator."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch

from gpukit.device.arrays import View, require_first_gpu, tensor_view
from gpukit.device.current import emulator_requested
from gpukit.device.ownership import run_on_stream, this_thread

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
    return run_on_stream(stream_for(*tensors), allocating(new), operation, *views)


def operator(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    setup: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
    batched: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Register ``torch.ops.gpukit.NAME`` for torch.compile, and return a function that calls it.

    Eager calls go round the dispatcher, which costs more than the kernels do. An operator with no
    ``backward`` raises if it is differentiated. Under vmap, ``batched`` gets the operator, which
    inputs have a batch, and the inputs with that first. If it returns None, each example is a call.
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
    made.register_vmap(functools.partial(_over_a_batch, registered, batched))

    def forward(context: Any, *inputs: Any) -> Any:
        keep(context, inputs, output := run(*inputs))
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    eager: Any = type(f"gpukit_{name}", (torch.autograd.Function,), methods)
    apply = super(torch.autograd.Function, eager).apply  # This skips the checks for torch.func.

    # torch.func needs a function of this other form, which costs more.
    methods = {
        "forward": staticmethod(lambda *inputs: registered(*inputs)),
        "setup_context": staticmethod(keep),
        "backward": staticmethod(gradients),
    }
    options = {"generate_vmap_rule": True}
    transformed: Any = type(f"gpukit_{name}", (torch.autograd.Function,), methods | options)

    def dispatch(*inputs: Any) -> Any:
        if torch.compiler.is_compiling():
            return registered(*inputs)
        if torch._C._get_tracing_state():
            refuse_torchscript()
        if torch._C._are_functorch_transforms_active():
            return transformed.apply(*inputs)
        if _needs_the_dispatcher(inputs):
            return registered(*inputs)
        return apply(*inputs) if backward or torch.is_grad_enabled() else run(*inputs)

    return dispatch


def refuse_torchscript(*_: Any) -> NoReturn:
    raise RuntimeError(
        "gpukit's layers cannot be traced or scripted by torch.jit: use torch.export"
    )


def _needs_the_dispatcher(inputs: tuple[Any, ...]) -> bool:
    """A tracer must see the call, and a lazily negated tensor holds other values than it means."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled():
        return True
    for each in inputs:
        if isinstance(each, torch.Tensor) and (type(each) not in _PLAIN or each.is_neg()):
            return True
    return False


def _over_a_batch(
    registered: Any, batched: Callable[..., Any] | None, info: Any, axes: Any, *inputs: Any
) -> tuple[Any, Any]:
    """This is an operator's rule for vmap. ``axes`` has each input's batch axis, if it has one."""
    has_batch = [isinstance(axis, int) for axis in axes]
    moved = [
        each.movedim(axis, 0) if isinstance(axis, int) else each
        for each, axis in zip(inputs, axes, strict=True)
    ]
    if batched and (result := batched(registered, has_batch, *moved)) is not None:
        return result, 0
    pairs = list(zip(moved, has_batch, strict=True))
    results = [
        registered(*(each[example] if varies else each for each, varies in pairs))
        for example in range(info.batch_size)
    ]
    if isinstance(results[0], torch.Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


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
