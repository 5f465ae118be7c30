"""Matrix products, by cuBLAS. float32 is never lowered to TF32, and halves add up in float32."""

import math
from typing import Any

from gpukit.device import transfer
from gpukit.device.arrays import View
from gpukit.device.current import current
from gpukit.device.interface import Gemm
from gpukit.device.tracing import operation
from gpukit.ops.arguments import floating, like, produce


@operation
def matmul(
    a: Any,
    b: Any,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    add: bool = False,
    out: Any = None,
) -> Any:
    """``a @ b``, where all but the last axis of each count as rows. ``add`` adds it to ``out``.

    The result keeps the leading axes of ``a``, unless that is transposed.
    """
    left, right = floating(a, "a"), floating(b, "b")
    like(right, "b", left.dtype, right.shape)
    for name, view in (("a", left), ("b", right)):
        if len(view.shape) < 2 or max(math.prod(view.shape[:-1]), view.shape[-1]) >= 2**31:
            raise ValueError(f"{name} must be a matrix with sides under 2^31, not {view.shape}")
    rows, depth = (left.shape[:-1], left.shape[-1:])[:: -1 if transpose_a else 1]
    inner, columns = (math.prod(right.shape[:-1]), right.shape[-1])[:: -1 if transpose_b else 1]
    if inner != math.prod(depth):
        raise ValueError(f"b of shape {right.shape} does not fit a of shape {left.shape}")
    if add and out is None:
        raise ValueError("add needs out, the array to add to")
    shape = (*rows, columns)
    before = like(out, "out", left.dtype, shape) if add else None

    def run(sources: list[View], result: View) -> None:
        if before and before.ptr != result.ptr:
            transfer.copy(transfer.dense(before), result)
        product(sources[0], sources[1], result, transpose_a, transpose_b, add)

    return produce(run, [left, right], shape, left.dtype, out)


def product(
    a: View,
    b: View,
    c: View,
    transpose_a: bool = False,
    transpose_b: bool = False,
    add: bool = False,
) -> None:
    """``c = a @ b``, or ``c += a @ b``, on dense arrays whose leading axes count as rows."""
    rows, columns = math.prod(a.shape[:-1]), a.shape[-1]
    m, k = (columns, rows) if transpose_a else (rows, columns)
    n = math.prod(b.shape[:-1]) if transpose_b else b.shape[-1]
    if m and n and k:
        shape = Gemm(m, n, k, transpose_a, transpose_b, add, a.dtype, c.dtype)
        current().gemm(shape, a.ptr, b.ptr, c.ptr)
    elif not add:
        current().fill(c.ptr, 0, c.nbytes)
