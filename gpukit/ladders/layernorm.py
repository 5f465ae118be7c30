"""Layernorm, forward or backward, against PyTorch and Liger.

Beside the variants and the peers, ``"cap 256"`` and its like name ``block_per_row`` with that
block size, and ``"cap auto"`` with the tuner's choice.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpukit import reference
from gpukit.check.matching import matches, on_part, rounding_of
from gpukit.check.trial import Trial
from gpukit.device.arrays import C_TYPES, allocate
from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.device.kernel import builtin, ceil_div, geometry_of
from gpukit.device.transfer import to_host
from gpukit.errors import UnavailableError
from gpukit.ladders import is_forward, liger, named_contenders
from gpukit.measure.inputs import Sample, random, shifted
from gpukit.ops.layernorm import BLOCK_SIZES, VARIANTS, layernorm, layernorm_backward
from gpukit.ops.planners.reduction import Slices
from gpukit.peers import Recipe, compiled, eager, library

EPS = 1e-5
_RUN = 256  # A thread of the reference adds up this many elements.
Way = Callable[[Callable[..., Any]], Recipe]  # A peer's function runs eagerly, or compiled.
CAPS: dict[str, int | str] = {f"cap {size}": size for size in (*BLOCK_SIZES, "auto")}


def trial(
    contenders: Sequence[str],
    rows: int,
    length: int,
    dtype: str = "float32",
    fused: bool = True,
    direction: str = "forward",
    seed: int = 0,
    offset: int = 0,
) -> Trial:
    """``fused`` adds the multiply by a weight and the add of a bias."""
    x = shifted((rows, length), dtype, seed, offset)
    affine = [random(length, dtype, seed + n) for n in (1, 2)] if fused else []
    if is_forward(direction):
        return forward_trial(contenders, x, affine, seed)
    return backward_trial(contenders, shifted(x.shape, dtype, seed + 3, offset), x, affine, seed)


def forward_trial(contenders: Sequence[str], x: Any, affine: list[Any], seed: int = 0) -> Trial:
    """``affine`` has the weight and the bias, or neither."""

    def ours(variant: str) -> Any:
        if variant in CAPS:
            return layernorm(x, *affine, variant="block_per_row", block_size=CAPS[variant])
        return layernorm(x, *affine, variant=variant)

    def from_liger(*tensors: Any) -> Work:
        ops = _liger(x)
        return lambda: ops.layer_norm_forward(*tensors, EPS)[0]

    def native(way: Way, *tensors: Any) -> Work:
        layer_norm = library("torch.nn.functional").layer_norm
        shape = x.shape[1:]
        return way(lambda x, *affine: layer_norm(x, shape, *affine, eps=EPS))(*tensors)

    recipes = _recipes(native, from_liger)
    sample = Sample(Slices(*x.shape), seed)
    rows_of_x = sample(x).astype(float)
    on_host = [to_host(array).astype(float) for array in affine]
    terms = _spread(rows_of_x)[1] * np.abs(on_host[0] if affine else 1)
    check = matches(reference.layernorm(rows_of_x, *on_host), atol=rounding_of(terms, x.dtype) / 2)
    return Trial(
        named_contenders(contenders, [*VARIANTS, *CAPS], ours, recipes, [x, *affine]),
        check=on_part(check, sample),
        nbytes=2 * x.nbytes + sum(array.nbytes for array in affine),
    )


def backward_trial(
    contenders: Sequence[str], dy: Any, x: Any, affine: list[Any], seed: int = 0
) -> Trial:
    """Peers get the mean and deviation that their forward would have saved. We get neither."""

    def native(way: Way, dy: Any, x: Any, weight: Any, bias: Any) -> Work:
        ops = library("torch").ops.aten
        shape = list(x.shape[1:])
        _, mean, rstd = ops.native_layer_norm(x, shape, weight, bias, EPS)

        def gradients(dy: Any, x: Any, *saved: Any) -> Any:
            return tuple(ops.native_layer_norm_backward(dy, x, shape, *saved, [True] * 3))

        return way(gradients)(dy, x, mean, rstd, weight, bias)

    def from_liger(dy: Any, x: Any, weight: Any, bias: Any) -> Work:
        ops = _liger(x)
        _, _, mean, rstd, *_ = ops.layer_norm_forward(x, weight, bias, EPS)
        return functools.partial(ops.layer_norm_backward, dy, x, weight, bias, mean, rstd)

    sample = Sample(Slices(*x.shape), seed)
    weight = [to_host(array).astype(float) for array in affine[:1]]
    some_dy, some_x = (sample(array).astype(float) for array in (dy, x))
    deviation, reach = _spread(some_x)
    scaled = some_dy * weight[0] if weight else some_dy
    terms = np.sqrt(np.mean(scaled**2, 1, keepdims=True)) * reach / deviation
    dx = reference.layernorm_backward(some_dy, some_x, *weight).dx
    check_dx = on_part(matches(dx, atol=rounding_of(terms, x.dtype)), sample)
    # Each is a sum over the rows of terms of about 1, with either sign.
    sums = column_sums(dy, x)
    check_sums = matches(sums, atol=rounding_of(2 * x.shape[0] ** 0.5, x.dtype))
    ours = functools.partial(layernorm_backward, dy, x, *affine[:1])
    return Trial(
        named_contenders(
            contenders, ["tuned"], ours, _recipes(native, from_liger), [dy, x, *affine]
        ),
        check=lambda result: max(check_dx(result[0]), check_sums(result[1:])),
        nbytes=3 * x.nbytes + 3 * x.nbytes // x.shape[0],
    )


def _spread(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's deviation, and in that unit the size of what cancels in centring it."""
    deviation = np.sqrt(rows.var(1, keepdims=True) + EPS)
    return deviation, 1 + np.abs(rows.mean(1, keepdims=True)) / deviation


def _liger(x: Any) -> Any:
    if x.dtype.itemsize == 8:
        raise UnavailableError("Liger's layernorm has only float32's precision")
    return liger("layer_norm", x.shape[1])


def _recipes(native: Recipe, from_liger: Recipe) -> dict[str, Recipe]:
    return {
        "torch": functools.partial(native, eager),
        "torch.compile": functools.partial(native, compiled),
        "liger": from_liger,
    }


def column_sums(dy: Any, x: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return dweight and dbias in float64. They need every row, so they are found on the GPU."""
    rows, length = x.shape
    of_row, dweight, dbias = (allocate((n,), np.dtype(float)) for n in (2 * rows, length, length))
    for sums in (of_row, dweight, dbias):
        current().fill(sums.ptr, 0, sums.nbytes)

    def launch(name: str, threads: int, *arguments: Any) -> None:
        kernel = builtin("measure/column_sums.cu", name, T=C_TYPES[x.dtype])
        kernel.launch(geometry_of(ceil_div(threads, 256), 256), *arguments)

    sizes = rows, length, _RUN
    for centred in (False, True):
        launch("row_sums", rows * ceil_div(length, _RUN), x.ptr, *sizes, centred, of_row.ptr)
    results = of_row.ptr, dweight.ptr, dbias.ptr
    launch("column_sums", length * ceil_div(rows, _RUN), dy.ptr, x.ptr, *sizes, EPS, *results)
    return to_host(dweight), to_host(dbias)
