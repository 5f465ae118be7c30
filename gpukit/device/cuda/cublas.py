"""cuBLAS, through nvmath-python, with a handle for each thread and a workspace for each stream."""

import ctypes
import functools
import threading
import weakref
from typing import Any

import numpy as np

from gpukit.device import doctor
from gpukit.device.cuda import arrays, context, memory
from gpukit.device.current import current
from gpukit.device.interface import Gemm
from gpukit.device.ownership import this_thread
from gpukit.errors import DeviceError, OutOfMemoryError

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F = 68
_COMPUTE_64F = 70
_DEFAULT_ALGORITHM = -1
_ON_THE_HOST = _NO_ATOMICS = 0
_FULL_PRECISION = 16  # This is CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, without TF32.
_WORKSPACE = (32 * 2**20,), np.dtype("uint8")  # Without one, cuBLAS would allocate inside graphs.
_library = functools.partial(doctor.load, "nvmath.bindings.cublas")
_thread = threading.local()
_SCALARS: dict[int, Any] = {4: (ctypes.c_float * 2)(0, 1), 8: (ctypes.c_double * 2)(0, 1)}


class _Handle:
    def __init__(self) -> None:
        context.attach()
        cublas = _library()
        with context.relaxed():
            self.value: int = cublas.create()
        cublas.set_math_mode(self.value, _FULL_PRECISION)
        self.bound: tuple[int, int] | None = None  # It is bound to this stream and workspace.
        # The handle is destroyed when its thread ends.
        weakref.finalize(self, cublas.destroy, self.value).atexit = False


def workspace() -> int:
    """Return the workspace's address. It lasts as long as the block that chose the stream."""
    if this_thread.workspace is None:
        this_thread.workspace = (this_thread.allocator or arrays.allocate)(*_WORKSPACE)
    return int(this_thread.workspace.ptr)


def _bound(which: str) -> _Handle:
    """Return this thread's handle of that name, on the current stream."""
    if not hasattr(_thread, which):
        setattr(_thread, which, _Handle())
    own: _Handle = getattr(_thread, which)
    wanted = (this_thread.stream, workspace())
    if own.bound != wanted:
        _library().set_stream(own.value, this_thread.stream)
        _library().set_workspace(own.value, wanted[1], _WORKSPACE[0][0])
    own.bound = wanted
    return own


def handle() -> int:
    """Return a handle for a launcher, which may change its state. Our products never use it."""
    lent = _bound("lent")
    lent.bound = None
    cublas = _library()
    # One launcher's settings must not reach its rival, which is lent the same handle.
    cublas.set_math_mode(lent.value, _FULL_PRECISION)
    cublas.set_pointer_mode(lent.value, _ON_THE_HOST)
    cublas.set_atomics_mode(lent.value, _NO_ATOMICS)
    return lent.value


@functools.cache
def _types(inputs: np.dtype, result: np.dtype) -> tuple[int, int, int, int, int]:
    size = max(inputs.itemsize, 4)
    zero = ctypes.addressof(_SCALARS[size])
    compute = _COMPUTE_64F if size == 8 else _COMPUTE_32F
    return _TYPES[inputs.name], _TYPES[result.name], compute, zero, zero + size


@functools.lru_cache(maxsize=4096)
def _may_lose_its_tail(m: int, n: int, k: int) -> bool:
    """Say whether cuBLAS may leave the last terms out of this product's sums.

    cuBLAS 12 and 13 cut a deep product of halves into splits, of whole blocks of k. If those
    divide evenly and outnumber the terms that are left over, it leaves these terms out.

    Splits are there to fill the GPU, so there are at most enough for two waves of large tiles.
    """
    most = min(2 * context.device.multiprocessor_count * 128 * 256 // (m * n), 512)
    return any(
        tail and any(blocks % splits == 0 for splits in range(tail + 1, min(blocks, most) + 1))
        for blocks, tail in (divmod(k, 64), divmod(k, 128))
    )


def gemm(shape: Gemm, a: int, b: int, c: int) -> None:
    m, n, k, transpose_a, transpose_b, add, inputs, result = shape
    if memory.exact and not add:  # initcheck does not see the bulk stores of newer cuBLAS kernels.
        current().fill(c, 0xFF, m * n * result.itemsize)
    if inputs.itemsize > 2 or k < 128 or not _may_lose_its_tail(m, n, k):
        return _gemm(shape, a, b, c, k, add)
    body = k - k % 128  # The body is added second, so that the large sum is rounded only once.
    skip_a = 2 * body * (m if transpose_a else 1)
    skip_b = 2 * body * (1 if transpose_b else n)
    _gemm(shape, a + skip_a, b + skip_b, c, k - body, add)
    _gemm(shape, a, b, c, body, True)


def _gemm(shape: Gemm, a: int, b: int, c: int, terms: int, add: bool) -> None:
    """cuBLAS is column-major, so it is asked for the transpose: b' a' = c'."""
    m, n, k, transpose_a, transpose_b, _, inputs, result = shape
    given, wanted, compute, zero, one = _types(inputs, result)
    cublas = _library()
    try:
        cublas.gemm_ex(
            *(_bound("ours").value, int(transpose_b), int(transpose_a), n, m, terms, one),
            *(b, given, k if transpose_b else n),
            *(a, given, m if transpose_a else k),
            *(one if add else zero, c, wanted, n, compute, _DEFAULT_ALGORITHM),
        )
    except cublas.cuBLASError as error:
        if "CUBLAS_STATUS_ALLOC_FAILED" in str(error):
            raise OutOfMemoryError("the GPU has too little memory free for cuBLAS") from None
        raise DeviceError(f"cuBLAS refused a product of {inputs} matrices: {error}") from None
