"""Softmax, forward or backward, against cuDNN, PyTorch and Liger."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpukit import reference
from gpukit.check.matching import Check, matches, on_part, rounding_of
from gpukit.check.trial import Trial
from gpukit.device.interface import Work
from gpukit.errors import UnavailableError
from gpukit.ladders import is_forward, liger, named_contenders
from gpukit.measure.inputs import Sample, shifted
from gpukit.ops.arguments import one_axis
from gpukit.ops.softmax import VARIANTS, fold, softmax, softmax_backward
from gpukit.peers import Recipe, compiled, eager, library


def trial(
    contenders: Sequence[str],
    shape: Sequence[int],
    axis: int,
    dtype: str = "float32",
    direction: str = "forward",
    seed: int = 0,
    offset: int = 0,
) -> Trial:
    axis = one_axis(axis, len(shape))
    sample = Sample(fold(tuple(shape), (axis,))[0], seed)
    x = shifted(shape, dtype, seed, offset)
    if is_forward(direction):
        arrays = [x]
        check = matches(reference.softmax(sample(x)))
        ours = functools.partial(_ours, softmax, x, axis)
    else:
        arrays = [shifted(shape, dtype, seed + 1, offset), softmax(x, axis, out=x)]
        check = _backward_check(sample(arrays[0]).astype(float), sample(x).astype(float), dtype)
        ours = functools.partial(_ours, softmax_backward, *arrays, axis)
    return Trial(
        named_contenders(contenders, VARIANTS, ours, _recipes(axis, direction), arrays),
        check=on_part(check, sample),
        nbytes=(len(arrays) + 1) * x.nbytes,
        graph={"composed", "composed_julia"} & set(contenders),
    )


def _backward_check(dy: np.ndarray, y: np.ndarray, dtype: str) -> Check:
    """dx is y (dy - sum(y dy)), and each element may keep the rounding of its own terms."""
    terms = y * (np.abs(dy) + np.abs(y * dy).sum(1, keepdims=True))
    return matches(reference.softmax_backward(dy, y), atol=rounding_of(terms, dtype))


def _ours(operation: Callable[..., Any], *arguments: Any, variant: str) -> Any:
    if variant != "ignores_axis":
        return operation(*arguments, variant=variant)
    with warnings.catch_warnings(action="ignore"):  # The check, not a warning, says if it is wrong.
        return operation(*arguments, variant=variant)


def _recipes(axis: int, direction: str) -> dict[str, Recipe]:
    def forward(x: Any) -> Any:
        return x.softmax(axis)

    def backward(dy: Any, y: Any) -> Work:
        return functools.partial(library("torch")._softmax_backward_data, dy, y, axis, y.dtype)

    def formula(dy: Any, y: Any) -> Any:
        wide = y.float() if y.element_size() == 2 else y
        return (wide * (dy - (dy * wide).sum(axis, keepdim=True))).to(y.dtype)

    def from_liger(*tensors: Any) -> Work:
        if axis != tensors[0].ndim - 1:
            raise UnavailableError("Liger takes the last axis only")
        ops = liger("softmax", tensors[0].shape[-1])
        if direction == "forward":
            return lambda: ops._softmax_forward(*tensors)[0]
        _, *settings = ops._softmax_forward(tensors[0])
        return lambda: ops._softmax_backward(*tensors, *settings)

    if direction == "forward":
        return {"torch": eager(forward), "torch.compile": compiled(forward), "liger": from_liger}
    return {"torch": backward, "torch.compile": compiled(formula), "liger": from_liger}
