"""The GPU's primary context, shared with PyTorch and CuPy, and usable from any thread."""

import atexit
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pycuda.driver as pycuda
from cuda.bindings import driver

from gpukit.errors import DeviceError

pycuda.init()
device = pycuda.Device(0)
context = device.retain_primary_context()

recent_kernels: deque[str] = deque(maxlen=3)
# After one of these the context is lost, and every later call fails too.
_FAULTS = {700, 710, 714, 715, 716, 717, 718, 719}


class _Thread(threading.local):
    attached = False
    on_stack = False  # of PyCUDA's own stack of contexts


thread = _Thread()


def ok(result: tuple[Any, ...], doing: str = "a CUDA call") -> Any:
    """The value that a driver call returned, or its status as an error."""
    status = result[0]
    if not status:
        return result[-1]
    reason = driver.cuGetErrorString(status)[1].decode()
    if int(status) in _FAULTS:
        suspects = ", ".join(dict.fromkeys(reversed(recent_kernels))) or "none of gpukit's"
        raise DeviceError(
            f"The GPU faulted: {reason}. Suspect the kernels launched last, latest first: "
            f"{suspects}. CUDA cannot recover: restart Python, or the notebook's kernel."
        )
    raise DeviceError(f"{doing} failed: {reason}")


def attach() -> None:
    """Make the context current in this thread."""
    if thread.attached:
        return
    ok(driver.cuCtxSetCurrent(context.handle))
    if threading.current_thread() is threading.main_thread():
        context.push()  # for good, so that GPUArray's own arithmetic works
        atexit.register(context.pop)
        thread.on_stack = True
    thread.attached = True


@contextmanager
def pushed() -> Iterator[None]:
    """For PyCUDA's calls. It aborts the process if a thread ends with a context on its stack."""
    attach()
    if thread.on_stack:
        yield
        return
    context.push()
    thread.on_stack = True
    try:
        yield
    finally:
        thread.on_stack = False
        context.pop()
