"""cuBLAS, through nvmath-python, with a handle and a workspace for each thread and stream."""

import ctypes
import functools
import threading
import weakref
from collections import defaultdict
from typing import Any

import numpy as np
from cuda.bindings import driver

from gpukit.backends import doctor
from gpukit.backends.cuda import context
from gpukit.device.interface import Gemm
from gpukit.device.tracing import state
from gpukit.errors import DeviceError

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
_COMPUTE_32F, _COMPUTE_64F, _DEFAULT_ALGORITHM = 68, 70, -1
_FULL_PRECISION = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, and no TF32
_WORKSPACE_BYTES = 32 * 2**20  # without one of our own, cuBLAS would allocate inside graphs
_library = functools.partial(doctor.load, "nvmath.bindings.cublas")
_thread = threading.local()
_SCALARS: dict[int, Any] = {4: (ctypes.c_float * 2)(0, 1), 8: (ctypes.c_double * 2)(0, 1)}


class _Handle:
    def __init__(self) -> None:
        context.attach()
        cublas = _library()
        self.value: int = cublas.create()
        workspace = int(context.ok(driver.cuMemAlloc(_WORKSPACE_BYTES), "allocating for cuBLAS"))
        cublas.set_stream(self.value, state.stream)
        cublas.set_workspace(self.value, workspace, _WORKSPACE_BYTES)
        cublas.set_math_mode(self.value, _FULL_PRECISION)
        for release, held in ((cublas.destroy, self.value), (driver.cuMemFree, workspace)):
            weakref.finalize(self, release, held).atexit = False  # when its thread ends


def handle() -> int:
    """For this thread's current stream."""
    return vars(_thread).setdefault("handles", defaultdict(_Handle))[state.stream].value


@functools.cache
def _types(inputs: np.dtype, result: np.dtype) -> tuple[int, int, int, int, int]:
    size = max(inputs.itemsize, 4)
    zero, compute = ctypes.addressof(_SCALARS[size]), _COMPUTE_64F if size == 8 else _COMPUTE_32F
    return _TYPES[inputs.name], _TYPES[result.name], compute, zero, zero + size


def gemm(shape: Gemm, a: int, b: int, c: int) -> None:
    """cuBLAS is column-major, so it is asked for the transpose: b' a' = c'."""
    m, n, k, transpose_a, transpose_b, add, inputs, result = shape
    given, wanted, compute, zero, one = _types(inputs, result)
    cublas = _library()
    try:
        cublas.gemm_ex(
            *(handle(), int(transpose_b), int(transpose_a), n, m, k, one),
            *(b, given, k if transpose_b else n),
            *(a, given, m if transpose_a else k),
            *(one if add else zero, c, wanted, n, compute, _DEFAULT_ALGORITHM),
        )
    except cublas.cuBLASError as error:
        raise DeviceError(f"cuBLAS refused a product of {inputs} matrices: {error}") from None
