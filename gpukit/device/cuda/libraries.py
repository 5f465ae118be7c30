"""NVIDIA's libraries: cuBLAS's products, through nvmath-python, and cuDNN's softmax."""

import ctypes
import functools
import math
import threading
import weakref
from typing import Any

import numpy as np

from gpukit.device import doctor
from gpukit.device.cuda import arrays, context, memory
from gpukit.device.current import current
from gpukit.device.interface import Gemm
from gpukit.device.ownership import this_thread
from gpukit.errors import DeviceError, OutOfMemoryError, UnavailableError

# cuBLAS has a handle for each thread, and a workspace for each stream.

_CUBLAS_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F = 68
_COMPUTE_64F = 70
_DEFAULT_ALGORITHM = -1
_ON_THE_HOST = _NO_ATOMICS = 0
_FULL_PRECISION = 16  # This is CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, without TF32.
_WORKSPACE = (32 * 2**20,), np.dtype("uint8")  # Without one, cuBLAS would allocate inside graphs.
_cublas = functools.partial(doctor.load, "nvmath.bindings.cublas")
_thread = threading.local()  # A handle must not be shared between threads.
_SCALARS: dict[int, Any] = {4: (ctypes.c_float * 2)(0, 1), 8: (ctypes.c_double * 2)(0, 1)}


class _Handle:
    def __init__(self) -> None:
        context.attach()
        cublas = _cublas()
        with context.relaxed():
            self.value: int = cublas.create()
        cublas.set_math_mode(self.value, _FULL_PRECISION)
        self.bound: tuple[int, int] | None = None  # It is bound to this stream and workspace.
        # The handle is destroyed when its thread ends.
        weakref.finalize(self, cublas.destroy, self.value).atexit = False


def cublas_workspace() -> int:
    """Return the workspace's address. It lasts as long as the block that chose the stream."""
    if this_thread.workspace is None:
        this_thread.workspace = (this_thread.allocator or arrays.allocate)(*_WORKSPACE)
    return int(this_thread.workspace.ptr)


def _bound(which: str) -> _Handle:
    """Return this thread's handle of that name, on the current stream."""
    if not hasattr(_thread, which):
        setattr(_thread, which, _Handle())
    own: _Handle = getattr(_thread, which)
    wanted = (this_thread.stream, cublas_workspace())
    if own.bound != wanted:
        _cublas().set_stream(own.value, this_thread.stream)
        _cublas().set_workspace(own.value, wanted[1], _WORKSPACE[0][0])
    own.bound = wanted
    return own


def cublas_handle() -> int:
    """Return a handle for a launcher, which may change its state. Our products never use it."""
    lent = _bound("lent")
    lent.bound = None
    cublas = _cublas()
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
    return _CUBLAS_TYPES[inputs.name], _CUBLAS_TYPES[result.name], compute, zero, zero + size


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
    cublas = _cublas()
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


# cuDNN's softmax, at its safest and best, or as the discussion called it when it timed it.

_CUDNN_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}
_NCHW = 0
_INSTANCE_MODE = 0
_CHANNEL_MODE = 1
_FAST = 0
_ACCURATE = 1
_LOG = 2


@functools.cache
def _cudnn() -> ctypes.CDLL:
    library = ctypes.CDLL(doctor.load(library="cudnn") or "libcudnn.so.9")
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _call_cudnn(name: str, *arguments: Any) -> None:
    if status := getattr(_cudnn(), name)(*arguments):
        reason = _cudnn().cudnnGetErrorString(status).decode()
        raise UnavailableError(f"cuDNN does not take this input: {reason}")


def _create(name: str) -> ctypes.c_void_p:
    made = ctypes.c_void_p()
    _call_cudnn(name, ctypes.byref(made))
    return made


def cudnn_softmax(
    inputs: tuple[int, ...],
    output: int,
    shape: tuple[int, int, int],
    dtype: np.dtype,
    log: bool,
    fast: bool,
) -> None:
    """Run forward from ``(x,)`` or backward from ``(dy, y)``, on an (outer, length, inner) array.

    ``fast`` is the discussion's call: it subtracts no maximum, and takes channel mode for rows too.
    """
    if math.prod(shape) >= 2**31:
        raise UnavailableError("cuDNN's softmax takes fewer than 2^31 elements")
    context.attach()
    if not hasattr(_thread, "cudnn"):
        _thread.tensor = _create("cudnnCreateTensorDescriptor")
        _thread.cudnn = _create("cudnnCreate")
    handle = _thread.cudnn
    tensor = _thread.tensor
    _call_cudnn("cudnnSetStream", handle, ctypes.c_void_p(this_thread.stream))
    _call_cudnn("cudnnSetTensor4dDescriptor", tensor, _NCHW, _CUDNN_TYPES[dtype.name], *shape, 1)
    scalar = ctypes.c_double if dtype == np.float64 else ctypes.c_float
    algorithm = _FAST if fast else _ACCURATE
    mode = _CHANNEL_MODE if fast or shape[2] > 1 else _INSTANCE_MODE
    described = [part for p in reversed(inputs) for part in (tensor, ctypes.c_void_p(p))]
    _call_cudnn(
        "cudnnSoftmaxForward" if len(inputs) == 1 else "cudnnSoftmaxBackward",
        *(handle, _LOG if log else algorithm, mode),
        *(ctypes.byref(scalar(1)), *described),
        *(ctypes.byref(scalar(0)), tensor, ctypes.c_void_p(output)),
    )
