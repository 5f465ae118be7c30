"""cuBLAS multiplies matrices. float32 is never lowered to TF32, and halves add up in float32."""

import math
from typing import Any

from gpukit.device import transfer
from gpukit.device.arrays import View
from gpukit.device.current import current
from gpukit.device.interface import Gemm
from gpukit.ops.arguments import floating, like, operation, produce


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
    """Return ``a @ b``, where all but the last axis of each count as rows.

    The result keeps the leading axes of ``a``, unless that is transposed. With ``add``, it is added
    to ``out``.
    """
    left = floating(a, "a")
    right = floating(b, "b")
    like(right, "b", left.dtype, right.shape)
    for name, view in (("a", left), ("b", right)):
        if len(view.shape) < 2 or max(math.prod(view.shape[:-1]), view.shape[-1]) >= 2**31:
            raise ValueError(f"{name} must be a matrix with sides under 2^31, not {view.shape}")
    _, left_depth = _sides(left, transpose_a)
    right_depth, columns = _sides(right, transpose_b)
    if left_depth != right_depth:
        raise ValueError(f"b of shape {right.shape} does not fit a of shape {left.shape}")
    if add and out is None:
        raise ValueError("add needs out, the array to add to")
    row_axes = left.shape[-1:] if transpose_a else left.shape[:-1]
    shape = (*row_axes, columns)
    addend = like(out, "out", left.dtype, shape) if add else None

    def run(sources: list[View], result: View) -> None:
        if addend and addend.ptr != result.ptr:
            transfer.copy(transfer.dense(addend), result)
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
    """Do ``c = a @ b``, or ``c += a @ b``, on dense arrays whose leading axes count as rows."""
    m, k = _sides(a, transpose_a)
    _, n = _sides(b, transpose_b)
    if m and n and k:
        shape = Gemm(m, n, k, transpose_a, transpose_b, add, a.dtype, c.dtype)
        current().gemm(shape, a.ptr, b.ptr, c.ptr)
    elif not add:
        current().fill(c.ptr, 0, c.nbytes)


def _sides(matrix: View, transposed: bool) -> tuple[int, int]:
    """Return the numbers of rows and of columns, after any transposing."""
    rows = math.prod(matrix.shape[:-1])
    columns = matrix.shape[-1]
    return (columns, rows) if transposed else (rows, columns)
