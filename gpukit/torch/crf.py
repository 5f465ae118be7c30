"""A CRF layer with pytorch-crf's interface."""

import functools
from typing import Any

import torch

import gpukit
from gpukit.torch.bridge import Differentiable, as_int32, call

_REDUCTIONS = ("none", "sum", "mean", "token_mean")


def _variant(emissions: Any) -> str:
    """As elsewhere in PyTorch, the work is done where the tensors are."""
    return "tuned" if emissions.is_cuda else "host"


def _loss(tags: Any, lengths: Any, emissions: Any, *chain: Any) -> Any:
    variant = _variant(emissions)
    loss, state = call(gpukit.crf_loss, emissions, tags, *chain, lengths=lengths, variant=variant)
    backward = functools.partial(call, gpukit.crf_backward, state, variant=variant)
    return loss, [chain[0], tags], lambda dloss, *_: backward(dloss)


class CRF(torch.nn.Module):
    """Has the constructor, methods and parameter names of ``torchcrf.CRF``.

    A mask must be on at a sequence's start, and stay off once it is off.
    """

    def __init__(self, num_tags: int, batch_first: bool = False) -> None:
        if not 1 <= num_tags <= 1024:
            raise ValueError(f"num_tags must lie between 1 and 1024, got {num_tags}")
        super().__init__()
        self.num_tags, self.batch_first = num_tags, batch_first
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
        """The log-likelihood of ``tags``: negate it for a loss."""
        if reduction not in _REDUCTIONS:
            raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}")
        scores, lengths = self._prepared(emissions, mask)
        given = as_int32(tags, emissions)
        loss = functools.partial(_loss, given.t() if self.batch_first else given, lengths)
        likelihood = -Differentiable.apply(loss, *scores)
        if reduction == "token_mean":
            return likelihood.sum() / (tags.numel() if lengths is None else lengths.sum())
        return likelihood if reduction == "none" else getattr(likelihood, reduction)()

    def decode(self, emissions: Any, mask: Any = None) -> list[list[int]]:
        """Each sequence's most likely tags."""
        scores, lengths = self._prepared(emissions, mask)
        tags, _ = call(gpukit.crf_decode, *scores, lengths=lengths, variant=_variant(emissions))
        return [path[: path.index(-1)] if -1 in path else path for path in tags.t().tolist()]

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
            if (on[1:] & ~on[:-1]).any() | ~on[0].all():
                raise ValueError("mask must be on at the first step, and stay off once it is off")
            lengths = on.sum(0, dtype=torch.int32)
        by_time = emissions.transpose(0, 1) if self.batch_first else emissions
        wide = torch.float64 in (by_time.dtype, self.transitions.dtype)
        scores = (by_time, self.transitions, self.start_transitions, self.end_transitions)
        return [each.double() if wide else each.float() for each in scores], lengths
