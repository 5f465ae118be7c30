"""cuDNN's softmax, at its safest and best, or as the discussion called it when it timed it."""

import ctypes
import functools
import math
import threading
from typing import Any

import numpy as np

from gpukit.device import doctor
from gpukit.device.cuda.context import attach
from gpukit.device.ownership import this_thread
from gpukit.errors import UnavailableError

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 9}
_NCHW = 0
_INSTANCE_MODE = 0
_CHANNEL_MODE = 1
_FAST = 0
_ACCURATE = 1
_LOG = 2
_thread = threading.local()  # A handle must not be shared between threads.


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(doctor.load(library="cudnn") or "libcudnn.so.9")
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        reason = _library().cudnnGetErrorString(status).decode()
        raise UnavailableError(f"cuDNN does not take this input: {reason}")


def _create(name: str) -> ctypes.c_void_p:
    made = ctypes.c_void_p()
    _call(name, ctypes.byref(made))
    return made


def softmax(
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
    attach()
    if not hasattr(_thread, "handle"):
        _thread.tensor = _create("cudnnCreateTensorDescriptor")
        _thread.handle = _create("cudnnCreate")
    handle = _thread.handle
    tensor = _thread.tensor
    _call("cudnnSetStream", handle, ctypes.c_void_p(this_thread.stream))
    _call("cudnnSetTensor4dDescriptor", tensor, _NCHW, _TYPES[dtype.name], *shape, 1)
    scalar = ctypes.c_double if dtype == np.float64 else ctypes.c_float
    algorithm = _FAST if fast else _ACCURATE
    mode = _CHANNEL_MODE if fast or shape[2] > 1 else _INSTANCE_MODE
    described = [part for p in reversed(inputs) for part in (tensor, ctypes.c_void_p(p))]
    _call(
        "cudnnSoftmaxForward" if len(inputs) == 1 else "cudnnSoftmaxBackward",
        *(handle, _LOG if log else algorithm, mode),
        *(ctypes.byref(scalar(1)), *described),
        *(ctypes.byref(scalar(0)), tensor, ctypes.c_void_p(output)),
    )
