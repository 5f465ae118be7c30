"""The CRF's loss with its gradients, or decoding, against PyTorch operations and pytorch-crf."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpukit import reference
from gpukit.check.matching import Check, matches, on_part
from gpukit.check.trial import Trial
from gpukit.device.arrays import to_device
from gpukit.device.interface import Work
from gpukit.device.transfer import to_host
from gpukit.ladders import named_contenders
from gpukit.measure.inputs import random
from gpukit.ops.crf import VARIANTS, crf_backward, crf_decode, crf_loss
from gpukit.peers import Recipe, library

GRAPHED = {"per_step", "torch graph"}
# These wait for the GPU as they go.
ON_THE_HOST = {"pytorch-crf", *(name for name, on_host in VARIANTS.items() if on_host)}
_PICKED = [0, -1]  # The reference is run on these sequences.


def trial(
    contenders: Sequence[str], steps: int, batch: int, tags: int, task: str = "loss", seed: int = 0
) -> Trial:
    """``task`` is ``"loss"``, which includes the gradients, or ``"decode"``."""
    shapes = [(steps, batch, tags), (tags, tags), (tags,), (tags,)]
    emissions, *chain = (random(shape, "float32", seed + n) for n, shape in enumerate(shapes))
    gold = to_device(np.random.default_rng(seed).integers(0, tags, (steps, batch), np.int32))
    arrays = [emissions, gold, *chain]

    def loss(variant: str) -> tuple[Any, ...]:
        losses, state = crf_loss(*arrays, variant=variant)
        return losses, *crf_backward(state)

    def decode(variant: str) -> Any:
        return crf_decode(emissions, *chain, variant=variant).tags

    recipes: dict[str, Recipe] = {
        "torch graph": _torch_loss,
        "pytorch-crf": functools.partial(_pytorch_crf, task),
    }
    on_host = [to_host(array) for array in arrays]
    return Trial(
        named_contenders(contenders, VARIANTS, loss if task == "loss" else decode, recipes, arrays),
        check=_loss_check(on_host) if task == "loss" else _path_check(on_host),
        graph=GRAPHED & set(contenders),
        wall=ON_THE_HOST & set(contenders),
    )


def _loss_check(arrays: list[np.ndarray]) -> Check:
    """The shared gradients need every sequence, so they come from the host variant in float64."""
    emissions, gold, *chain = arrays
    losses, state = reference.crf_loss(emissions[:, _PICKED], gold[:, _PICKED], *chain)
    wide = [array.astype(float) for array in chain]
    shared = crf_backward(crf_loss(emissions.astype(float), gold, *wide, variant="host").state)[1:]
    # The peers let scores grow with the length, and lose digits to that.
    check = matches((losses, reference.crf_backward(state).demissions, *shared), rtol=5e-3)

    def picked(got: Any) -> tuple[Any, ...]:
        return to_host(got[0])[_PICKED], to_host(got[1])[:, _PICKED], *got[2:]

    return on_part(check, picked)


def _path_check(arrays: list[np.ndarray]) -> Check:
    """Rounding may choose between paths that are as good, so paths are judged by their scores."""
    emissions, _, transitions, start, end = arrays
    best = reference.crf_decode(emissions[:, _PICKED], transitions, start, end).scores

    def scores(found: Any) -> np.ndarray:
        paths = (np.array(found).T if isinstance(found, list) else to_host(found))[:, _PICKED]
        assert ((paths >= 0) & (paths < len(start))).all(), "a tag is out of range"
        emitted = np.take_along_axis(emissions[:, _PICKED], paths[..., None], 2).sum((0, 2), float)
        steps = transitions[paths[:-1], paths[1:]].sum(0, float)
        return np.asarray(emitted + steps + start[paths[0]] + end[paths[-1]])

    return on_part(matches(best, rtol=1e-5), scores)


def _torch_loss(emissions: Any, gold: Any, *chain: Any) -> Work:
    torch = library("torch")
    gold = gold.long()
    leaves = [tensor.detach().requires_grad_() for tensor in (emissions, *chain)]
    # The given path's score is linear in these counts, which costs the peer least.
    used = torch.nn.functional.one_hot(gold, emissions.shape[2]).float()
    pairs = torch.einsum("tbi,tbj->bij", used[:-1], used[1:]).flatten(1)

    def step() -> tuple[Any, ...]:
        scores, transitions, start, end = leaves
        first, *later = scores.unbind(0)
        alpha = first + start
        for emission in later:
            alpha = (alpha[:, :, None] + transitions).logsumexp(1) + emission
        given = (scores * used).sum((0, 2)) + pairs @ transitions.flatten()
        loss = (alpha + end).logsumexp(1) - given - used[0] @ start - used[-1] @ end
        return loss.detach(), *torch.autograd.grad(loss.sum(), leaves)

    return step


def _pytorch_crf(task: str, emissions: Any, gold: Any, *chain: Any) -> Work:
    torch = library("torch")
    names = ("transitions", "start_transitions", "end_transitions")
    module = library("torchcrf").CRF(emissions.shape[2]).to(emissions.device)
    module.load_state_dict(dict(zip(names, chain, strict=True)))
    leaves = [emissions.detach().requires_grad_(), *(getattr(module, name) for name in names)]
    gold = gold.long()
    mask = torch.ones_like(gold, dtype=torch.bool)

    def step() -> tuple[Any, ...]:
        loss = -module(leaves[0], gold, mask, reduction="none")
        return loss.detach(), *torch.autograd.grad(loss.sum(), leaves)

    return step if task == "loss" else torch.no_grad()(lambda: module.decode(emissions, mask))
