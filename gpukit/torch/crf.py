"""A CRF layer with pytorch-crf's interface."""

import functools
from typing import Any

import torch

import gpukit
from gpukit.device.current import emulator_requested
from gpukit.ops.arguments import indices, operation
from gpukit.ops.crf import Kept, checked, device_backward, device_loss
from gpukit.torch.bridge import as_int32, call, capturing, like, operator

_REDUCTIONS = ("none", "sum", "mean", "token_mean")
_INPUTS = (
    "Tensor emissions, Tensor transitions, Tensor start, Tensor end, Tensor tags, Tensor? lengths"
)
_FOUR = "(Tensor, Tensor, Tensor, Tensor)"


@operation
def crf_loss(emissions: Any, transitions: Any, start: Any, end: Any, tags: Any, ends: Any) -> Any:
    scores = checked(emissions, transitions, start, end, ends)
    losses, kept = device_loss(scores, indices(tags, "tags", emissions.shape[:2]), per_step=False)
    return tuple(view.owner for view in (losses, *kept[:5]))


@operation
def crf_backward(dloss: Any, loss: Any, *kept: Any) -> Any:
    """The loss is given only so that autograd knows what the gradients depend on."""
    return tuple(view.owner for view in device_backward(Kept(*kept), False, dloss))


def _described(emissions: Any, *_: Any) -> Any:
    batch = emissions.shape[1:2]
    final = like(emissions, emissions.shape[1:])
    steps = [like(emissions) for _ in range(3)]
    return like(emissions, batch), *steps, final, like(emissions, batch, dtype=torch.int32)


def _described_gradients(emissions: Any) -> Any:
    count = emissions.shape[2]
    return like(emissions), *(like(emissions, shape) for shape in [(count, count), count, count])


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, inputs[4], inputs[1])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


_backward = operator(
    "crf_backward(Tensor dloss, Tensor loss, Tensor alphas, Tensor peaks, Tensor inverses,"
    f" Tensor final, Tensor usable, Tensor tags, Tensor transitions) -> {_FOUR}",
    functools.partial(call, crf_backward),
    lambda dloss, loss, alphas, *_: _described_gradients(alphas),
)
_loss = operator(
    f"crf_loss({_INPUTS}) -> ({', '.join(['Tensor'] * 6)})",
    functools.partial(call, crf_loss, zeroed=True),  # An operator must write its padding too.
    _described,
    _keep,
    lambda ctx, dloss, *_: (
        (None,) * 6 if dloss is None else (*_backward(dloss, *ctx.saved_tensors), None, None)
    ),
)


def _arrays(*tensors: Any) -> list[Any]:
    return [each if each is None else each.detach().numpy() for each in tensors]


def _on_the_cpu(*tensors: Any) -> Any:
    emissions, *chain, tags, lengths = _arrays(*tensors)
    return gpukit.crf_loss(emissions, tags, *chain, lengths=lengths, variant="host")


def _gradients_on_the_cpu(dloss: Any, *tensors: Any) -> Any:
    """Compute the gradients on the CPU. Its state is not tensors, so it is made again."""
    found = gpukit.crf_backward(_on_the_cpu(*tensors).state, *_arrays(dloss))
    return tuple(torch.from_numpy(each).contiguous() for each in found)


_cpu_backward = operator(
    f"cpu_crf_backward(Tensor dloss, {_INPUTS}) -> {_FOUR}",
    _gradients_on_the_cpu,
    lambda dloss, emissions, *_: _described_gradients(emissions),
)
_cpu_loss = operator(
    f"cpu_crf_loss({_INPUTS}) -> Tensor",
    lambda *tensors: torch.from_numpy(_on_the_cpu(*tensors).loss),
    lambda emissions, *_: like(emissions, emissions.shape[1]),
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    lambda ctx, dloss: (*_cpu_backward(dloss, *ctx.saved_tensors), None, None),
)


@torch.compiler.assume_constant_result
def _has_kernels(kind: str) -> bool:
    """Say whether tensors of this kind use kernels. As in PyTorch, work is done where they are."""
    return kind != "cpu" or emulator_requested()


class CRF(torch.nn.Module):
    """A CRF with the constructor, methods and parameter names of ``torchcrf.CRF``.

    A mask must be on at a sequence's start, and stay off once it is off. In a compiled or captured
    graph, which cannot raise, a sequence whose mask does not gets NaN.
    """

    def __init__(self, num_tags: int, batch_first: bool = False) -> None:
        if not 1 <= num_tags <= 1024:
            raise ValueError(f"num_tags must lie between 1 and 1024, got {num_tags}")
        super().__init__()
        self.num_tags = num_tags
        self.batch_first = batch_first
        self.start_transitions = torch.nn.Parameter(torch.empty(num_tags))
        self.end_transitions = torch.nn.Parameter(torch.empty(num_tags))
        self.transitions = torch.nn.Parameter(torch.empty(num_tags, num_tags))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.uniform_(parameter, -0.1, 0.1)

    def extra_repr(self) -> str:
        return f"num_tags={self.num_tags}"

    def forward(self, emissions: Any, tags: Any, mask: Any = None, reduction: str = "sum") -> Any:
        """Return the log-likelihood of ``tags``. Negate it for a loss."""
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}")
        scores, lengths = self._prepared(emissions, mask)
        given = as_int32(tags, emissions)
        inputs = *scores, given.t().contiguous() if self.batch_first else given, lengths
        likelihood = -(
            _loss(*inputs)[0] if _has_kernels(emissions.device.type) else _cpu_loss(*inputs)
        )
        if reduction == "token_mean":
            return likelihood.sum() / (tags.numel() if lengths is None else lengths.sum())
        return likelihood if reduction == "none" else getattr(likelihood, reduction)()

    def decode(self, emissions: Any, mask: Any = None) -> list[list[int]]:
        """Return each sequence's most likely tags. Where no path is possible, they are all 0."""
        scores, lengths = self._prepared(emissions, mask)
        if _has_kernels(emissions.device.type):
            tags = call(lambda *a: gpukit.crf_decode(*a[:4], lengths=a[4]).tags, *scores, lengths)
        else:
            *arrays, ends = _arrays(*scores, lengths)
            tags = torch.from_numpy(gpukit.crf_decode(*arrays, lengths=ends, variant="host").tags)
        paths = tags.clamp(0, self.num_tags - 1).t().tolist()
        counts = [len(tags)] * len(paths) if lengths is None else lengths.tolist()
        return [path[:count] for path, count in zip(paths, counts, strict=True)]

    def _prepared(self, emissions: Any, mask: Any) -> tuple[list[Any], Any]:
        if emissions.dim() != 3 or emissions.shape[2] != self.num_tags:
            shape = tuple(emissions.shape)
            raise ValueError(
                f"emissions must have three axes, the last of {self.num_tags}: {shape}"
            )
        lengths = None
        if mask is not None:
            if mask.shape != emissions.shape[:2]:
                raise ValueError(f"mask must have shape {tuple(emissions.shape[:2])}")
            on = (mask.t() if self.batch_first else mask).bool()
            holed = (on[1:] & ~on[:-1]).any(0) | ~on[0]
            lengths = on.sum(0, dtype=torch.int32)
            if capturing(on):
                lengths = lengths.masked_fill(holed, -1)
            elif holed.any():
                raise ValueError("mask must be on at the first step, and stay off once it is off")
        by_time = emissions.transpose(0, 1) if self.batch_first else emissions
        wide = torch.float64 in (by_time.dtype, self.transitions.dtype)
        scores = (by_time, self.transitions, self.start_transitions, self.end_transitions)
        return [each.double() if wide else each.float() for each in scores], lengths
