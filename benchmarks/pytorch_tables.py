"""Races from PyTorch's own tables of operators, modules and optimizers, which need expecttest."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map

SAMPLES_SEEN = 12  # Of a table's first samples for an entry, the largest is raced.


class Pair(NamedTuple):
    reference: Callable[..., Any]
    rival: Callable[..., Any]
    args: tuple[Any, ...]


def _tensors(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _largest(samples: Iterable[Any], inputs_of: Callable[[Any], Any]) -> Any:
    first = itertools.islice(samples, SAMPLES_SEEN)
    return max(first, key=lambda sample: sum(t.numel() for t in _tensors(inputs_of(sample))))


def _gradients(result: Any, inputs: list[Any]) -> Any:
    """Weigh the outputs unevenly, since the gradient of a plain sum is often zero."""
    outputs = [each for each in _tensors(result) if each.requires_grad]
    weights = [
        torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in outputs
    ]
    leaves = [each for each in inputs if each.requires_grad]
    assert outputs and leaves, "it has no gradient"
    return torch.autograd.grad(outputs, leaves, weights, allow_unused=True)


def _cast(tree: Any, old: Any, new: Any) -> Any:
    def cast(leaf: Any) -> Any:
        return leaf.to(new) if isinstance(leaf, torch.Tensor) and leaf.dtype == old else leaf

    return tree_map(cast, tree)


def _in_float32(work: Callable[..., Any]) -> Callable[..., Any]:
    """Return the twin that computes in float32, and rounds its result to bfloat16."""

    def twin(*args: Any) -> Any:
        def widened(arg: Any) -> Any:
            if isinstance(arg, torch.nn.Module):
                return copy.deepcopy(arg).float()
            return _cast(arg, torch.bfloat16, torch.float32)

        return _cast(work(*map(widened, args)), torch.float32, torch.bfloat16)

    return twin


def operator(op: Any, device: str, backward: bool, twin: bool) -> Pair:
    dtype = torch.bfloat16 if twin else torch.float32
    samples = op.sample_inputs(device, dtype, requires_grad=backward)
    sample = _largest(samples, lambda each: (each.input, each.args))

    def work(x: Any, args: Any, kwargs: Any) -> Any:
        result = op(x, *args, **kwargs)
        return _gradients(result, _tensors((x, args, kwargs))) if backward else result

    return Pair(
        work, _in_float32(work) if twin else work, (sample.input, sample.args, sample.kwargs)
    )


def _module_and_inputs(info: Any, device: str, dtype: Any, training: bool) -> tuple[Any, ...]:
    samples = info.module_inputs_func(info, device, dtype, False, training)
    sample = _largest(samples, lambda each: each.forward_input.args)
    made, given = sample.constructor_input, sample.forward_input
    model = info.module_cls(*made.args, **made.kwargs).to(device, dtype).train(training)
    return model, given.args, given.kwargs


def module(info: Any, device: str, backward: bool, twin: bool) -> Pair:
    """A twin works on a copy of the module, so it is raced where a call leaves no state."""
    dtype = torch.bfloat16 if twin else torch.float32
    model, args, kwargs = _module_and_inputs(info, device, dtype, training=not twin)
    if twin:
        model(*args, **kwargs)  # A lazy module gets its weights.
    for each in _tensors(args):
        if each.is_leaf:
            each.requires_grad_(backward and each.is_floating_point())

    def work(model: Any, args: Any, kwargs: Any) -> Any:
        result = model(*args, **kwargs)
        return _gradients(result, [*_tensors(args), *model.parameters()]) if backward else result

    return Pair(work, _in_float32(work) if twin else work, (model, args, kwargs))


def entries() -> Iterator[tuple[str, Callable[[str, bool, bool], Pair]]]:
    """Yield each entry's name, and what makes its pair: of a device, backward and twin."""
    for op in op_db:
        yield f"{op.name}.{op.variant_test_name}".rstrip("."), functools.partial(operator, op)
    for info in module_db:
        yield info.name, functools.partial(module, info)


def training(number: int, device: str) -> tuple[Any, ...]:
    """Return a module with weights, an optimizer and inputs. The number chooses them all."""
    torch.manual_seed(number)
    for info in itertools.islice(itertools.cycle(module_db), 7 * number, None):
        model, args, kwargs = _module_and_inputs(info, device, torch.float32, training=True)
        if list(model.parameters()):
            break
    kinds = [each.optim_cls for each in optim_db if each.optim_cls.__name__ not in _NEED_MORE]
    return model, kinds[number % len(kinds)](model.parameters(), lr=0.01), args, kwargs


_NEED_MORE = ("SparseAdam", "Muon")  # They take only sparse gradients, or only matrices.


def train_step(model: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
    def closure() -> Any:
        optimizer.zero_grad()
        loss = (_tensors(model(*args, **kwargs))[0] - 1).square().mean()
        loss.backward()
        return loss

    return optimizer.step(closure)
