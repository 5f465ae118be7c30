"""Maxout, forward or backward, against PyTorch."""

import functools
from collections.abc import Sequence
from typing import Any

from gpukit import reference
from gpukit.check.matching import matches, on_part
from gpukit.check.trial import Trial
from gpukit.device.interface import Work
from gpukit.ladders import is_forward, named_contenders
from gpukit.measure.inputs import Sample, shifted
from gpukit.ops.maxout import VARIANTS, maxout, maxout_backward
from gpukit.ops.planners.reduction import Slices
from gpukit.peers import compiled, eager, library


def trial(
    contenders: Sequence[str],
    batch: int,
    outputs: int,
    pieces: int,
    dtype: str = "float32",
    direction: str = "forward",
    seed: int = 0,
    offset: int = 0,
) -> Trial:
    x = shifted((batch, outputs, pieces), dtype, seed, offset)
    sample = Sample(Slices(batch * outputs, pieces), seed)
    nbytes = x.nbytes + batch * outputs * (x.dtype.itemsize + 4)
    best, which = reference.maxout(sample(x))

    if is_forward(direction):
        recipes = {"torch": eager(_max), "torch.compile": compiled(_max_with_int32)}
        check = matches((best[:, None], which[:, None]), tolerance=0)
        works = named_contenders(contenders, VARIANTS, functools.partial(maxout, x), recipes, [x])
        return Trial(works, on_part(check, lambda result: tuple(map(sample, result))), nbytes)

    def scatter(dy: Any, chosen: Any) -> Work:
        """Run what autograd does for ``max``, on the int64 indices that it would have kept."""
        backward = library("torch").ops.aten.value_selecting_reduction_backward
        return functools.partial(backward, dy, 2, chosen.long(), [batch, outputs, pieces], False)

    def select(dy: Any, chosen: Any) -> Work:
        torch = library("torch")

        def formula(dy: Any, chosen: Any) -> Any:
            piece = torch.arange(pieces, device=dy.device)
            return torch.where(chosen[..., None] == piece, dy[..., None], 0)

        return compiled(formula)(dy, chosen)

    arrays = [shifted((batch, outputs), dtype, seed + 1, offset), maxout(x).which]
    check = matches(reference.maxout_backward(sample(arrays[0])[:, 0], which, pieces), tolerance=0)
    ours = functools.partial(maxout_backward, arrays[0], arrays[1], pieces)
    works = named_contenders(
        contenders, VARIANTS, ours, {"torch": scatter, "torch.compile": select}, arrays
    )
    return Trial(works, on_part(check, sample), nbytes)


def _max(x: Any) -> Any:
    return tuple(x.max(-1))


def _max_with_int32(x: Any) -> Any:
    """The cast fuses, so the compiled peer writes no more bytes than we do."""
    best, which = x.max(-1)
    return best, which.int()
