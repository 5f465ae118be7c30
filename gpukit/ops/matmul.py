"""Matrix products, by cuBLAS. float32 is never lowered to TF32, and halves add up in float32."""

import math

from gpukit.device.arrays import View
from gpukit.device.choice import current
from gpukit.device.seam import Gemm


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
