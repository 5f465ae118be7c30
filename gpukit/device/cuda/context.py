"""The GPU's context, streams and events. PyCUDA, PyTorch, CuPy and all threads share them."""

import atexit
import ctypes
import sys
import threading
import types
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pycuda.driver as pycuda
from cuda.bindings import driver

from gpukit.errors import DeviceError, DeviceFault

pycuda.init()
device = pycuda.Device(0)


def primary_is_active() -> bool:
    return bool(driver.cuDevicePrimaryCtxGetState(0)[2])


# pycuda.autoinit makes a context of its own, whose kernels can run in no other. If it came first,
# that one is used, unless another library is already on the primary one. If it comes later, it
# finds this stand-in.
adopted = "pycuda.autoinit" in sys.modules and not primary_is_active()
context = sys.modules["pycuda.autoinit"].context if adopted else device.retain_primary_context()
if "pycuda.autoinit" not in sys.modules:
    _autoinit: Any = types.ModuleType("pycuda.autoinit")
    _autoinit.context = context
    _autoinit.device = device
    sys.modules["pycuda.autoinit"] = vars(sys.modules["pycuda"])["autoinit"] = _autoinit
TWO_CONTEXTS = (
    "pycuda.autoinit has made a context apart from that of PyTorch, CuPy or JAX: "
    "import pycuda.autoprimaryctx in its place"
)

# The bindings' own gives no way to pass the new mode in.
_exchange_mode = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
recent_kernels: deque[str] = deque(maxlen=3)
# After one of these the context is lost, and every later call fails too.
_FAULTS = {700, 710, 714, 715, 716, 717, 718, 719}


class _Thread(threading.local):
    attached = False
    on_stack = False  # This says whether the context is on PyCUDA's own stack of contexts.


thread = _Thread()


def ok(result: tuple[Any, ...], doing: str = "a CUDA call") -> Any:
    """Return the value of a driver call, or raise its status as an error."""
    status = result[0]
    if not status:
        return result[-1]
    reason = driver.cuGetErrorString(status)[1].decode()
    if int(status) in _FAULTS:
        suspects = ", ".join(dict.fromkeys(reversed(recent_kernels))) or "none of gpukit's"
        raise DeviceFault(
            f"The GPU faulted: {reason}. Suspect the kernels launched last, latest first: "
            f"{suspects}."
        )
    hint = f". {TWO_CONTEXTS}" if adopted and primary_is_active() else ""
    raise DeviceError(f"{doing} failed: {reason}{hint}")


@contextmanager
def relaxed() -> Iterator[None]:
    """Allow this thread to allocate and free while a graph is captured."""
    mode = ctypes.c_int(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    _exchange_mode(ctypes.byref(mode))
    try:
        yield
    finally:
        _exchange_mode(ctypes.byref(mode))


def attach() -> None:
    """Make the context current in this thread."""
    if thread.attached:
        return
    ok(driver.cuCtxSetCurrent(context.handle))
    if threading.current_thread() is threading.main_thread():
        context.push()  # It is never popped, so that GPUArray's own arithmetic works.
        atexit.register(context.pop)
        thread.on_stack = True
    thread.attached = True


@contextmanager
def pushed() -> Iterator[None]:
    """Push the context for a PyCUDA call, and pop it: a thread that ends with one aborts."""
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


def create_stream(blocking: bool = False) -> int:
    """Make a stream. A ``blocking`` one waits for the default stream, which waits for it too."""
    attach()
    return int(ok(driver.cuStreamCreate(int(not blocking))))


def capture_id(stream: int) -> int:
    if not stream:
        return 0
    attach()
    if not ok(driver.cuStreamIsCapturing(stream)):
        return 0
    return int(driver.cuStreamGetCaptureInfo(stream)[2] or -1)


def captured_nodes(stream: int) -> int:
    """Count the nodes of the graph that a stream is being captured into."""
    graph = driver.cuStreamGetCaptureInfo(stream)[3]
    return int(ok(driver.cuGraphGetNodes(graph)))


class Event:
    handle = None

    def __init__(self, stream: int) -> None:
        attach()
        self.handle = ok(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        ok(driver.cuEventRecord(self.handle, stream))

    def __del__(self, destroy: Any = driver.cuEventDestroy) -> None:
        if self.handle:
            destroy(self.handle)


def reached(event: Event) -> bool:
    with relaxed():
        return not driver.cuEventQuery(event.handle)[0]


def wait(stream: int, event: Event) -> None:
    attach()
    ok(driver.cuStreamWaitEvent(stream, event.handle, 0))
