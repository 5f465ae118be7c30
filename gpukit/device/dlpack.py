"""Reading and writing DLPack capsules, which unlike the array interface can name bfloat16."""

import ctypes
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

CPU = 1
CUDA = 2
_MANAGED = 13
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BFLOAT = 4
# These types have a code of their own, whatever their bits.
_NAMED = {6: "bool"} | {
    code: f"float8_{name}"
    for code, name in enumerate(
        ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"), 7
    )
}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor(capsule: Any) -> _Tensor:
    return _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def on_gpu(array: Any) -> bool:
    return array.__dlpack_device__()[0] in (CUDA, _MANAGED)


def read(
    array: Any, stream: int
) -> tuple[int, tuple[int, ...], np.dtype, tuple[int, ...] | None, Any]:
    """Return address, shape, dtype, strides in bytes, and the capsule that keeps them valid."""
    capsule = array.__dlpack__(stream=stream or 1)
    tensor = _tensor(capsule)
    dtype = np.dtype(_NAMED.get(tensor.code, f"{_KINDS.get(tensor.code)}{tensor.bits}"))
    axes = range(tensor.ndim)
    # CuPy divides a negative stride as if it were unsigned. Wrapping round undoes that.
    steps = (ctypes.c_int64(tensor.strides[n] * dtype.itemsize).value for n in axes)
    strides = tuple(steps) if tensor.strides else None
    pointer = (tensor.data or 0) + tensor.byte_offset
    return pointer, tuple(tensor.shape[n] for n in axes), dtype, strides, capsule


def write(array: Any) -> Any:
    """Return a capsule for a device array.

    NumPy makes it, from a view that is never read, because its deleter is safe to call from any
    thread at any time. Only the device and the type are then corrected.
    """
    bfloat = array.dtype == ml_dtypes.bfloat16
    interface = {
        "version": 3,
        "shape": array.shape,
        "strides": array.strides,
        "typestr": "<u2" if bfloat else array.dtype.str,
        "data": (array.ptr, False),
    }
    holder: Any = SimpleNamespace(__array_interface__=interface, keeps_alive=array)
    unread = np.asarray(holder) if array.size else np.empty(array.shape, interface["typestr"])
    capsule = unread.__dlpack__()
    tensor = _tensor(capsule)
    tensor.device_type = CUDA
    tensor.data = array.ptr
    if bfloat:
        tensor.code = _BFLOAT
    return capsule
