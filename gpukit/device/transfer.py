"""Moving arrays between layouts, and between device and host."""

import struct
from typing import Any

import numpy as np

from gpukit.device.arrays import View, allocate, permit_transfer, to_device, view_of
from gpukit.device.current import current
from gpukit.device.kernel import builtin, ceil_div, geometry_of

WORDS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_THREADS = 256


def dense(view: View) -> View:
    """Return ``view`` as a C-contiguous device array, copied only if it is not one."""
    if view.on_host:
        return view_of(to_device(view), "array")
    if is_dense(view):
        return view
    result = allocate(view.shape, view.dtype)
    copy(view, result)
    return result


def is_dense(view: View) -> bool:
    return not view.on_host and view.strides is None and view.ptr % view.dtype.itemsize == 0


def copy(source: View, target: View) -> None:
    """Copy between two device arrays of one shape and dtype, whatever their strides."""
    if source.size == 0:
        return
    if source.strides is None and target.strides is None:
        return current().copy(target.ptr, source.ptr, source.nbytes)
    # The widest unit that every address is a multiple of: the element, unless it is misaligned.
    unit = min(source.dtype.itemsize, 8)
    while any(n % unit for n in (source.ptr, target.ptr, *source.steps, *target.steps)):
        unit //= 2
    units = source.dtype.itemsize // unit
    axes: list[tuple[int, int, int]] = []
    every = (*zip(source.shape, source.steps, target.steps, strict=True), (units, unit, unit))
    for size, read, write in every:
        if axes and axes[-1][1:] == (size * read, size * write):
            axes[-1] = (axes[-1][0] * size, read, write)
        elif size > 1:
            axes.append((size, read, write))
    axes = axes or [(1, 0, 0)]
    layouts = struct.pack(f"{3 * len(axes)}q", *(axis[n] for n in range(3) for axis in axes))
    count = source.size * units
    kernel = builtin("common/strided_copy.cu", "strided_copy", AXES=len(axes), BITS=WORDS[unit])
    geometry = geometry_of(ceil_div(count, _THREADS), _THREADS)
    kernel.launch(geometry, source.ptr, target.ptr, layouts, count)


def to_host(array: Any) -> np.ndarray:
    """Return any array as a NumPy array. This waits for the device."""
    view = view_of(array, "array")
    if view.on_host:
        return np.asarray(view.owner)
    view = dense(view)
    host = np.empty(view.shape, view.dtype)
    if host.size:
        permit_transfer(host.nbytes, "to the host")
        current().download(host, view.ptr)
    return host
