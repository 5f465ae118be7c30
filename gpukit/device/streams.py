"""Events, host-visible flags, and graphs: what a timer needs of a GPU."""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from cuda.bindings import driver

from gpukit.device import context, memory
from gpukit.device.context import attach, ok
from gpukit.device.replay import Captured, side_stream
from gpukit.device.seam import state, stream

_EVERY_STREAM = "timing every stream, which cannot be done while one is captured,"


class Event:
    def __init__(self, timed: bool = True) -> None:
        attach()
        untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
        self._handle = ok(driver.cuEventCreate(0 if timed else untimed))
        weakref.finalize(self, driver.cuEventDestroy, self._handle).atexit = False

    def record(self) -> None:
        ok(driver.cuEventRecord(self._handle, state.stream))

    def hold_every_stream(self) -> None:
        """Whatever the context is given from now on waits for this event."""
        ok(driver.cuCtxWaitEvent(context.context.handle, self._handle), _EVERY_STREAM)

    def await_every_stream(self) -> None:
        """The current stream waits for whatever the context has been given."""
        ok(driver.cuCtxRecordEvent(context.context.handle, self._handle), _EVERY_STREAM)
        ok(driver.cuStreamWaitEvent(state.stream, self._handle, 0))

    def microseconds_since(self, start: "Event") -> float:
        ok(driver.cuEventSynchronize(self._handle))
        return 1000 * float(ok(driver.cuEventElapsedTime(start._handle, self._handle)))


def shared_flags(count: int) -> Any:
    """Integers that the host and running kernels both see, at the same address. Never freed."""
    attach()
    address = ok(driver.cuMemHostAlloc(8 * count, driver.CU_MEMHOSTALLOC_DEVICEMAP))
    ctypes.memset(address, 0, 8 * count)
    return (ctypes.c_int64 * count).from_address(address)


def unpin_cache() -> None:
    """Lines that were loaded with the evict_last policy, as torch.compile's kernels do, outlive
    any flush until this makes them ordinary. A GPU without that policy refuses, harmlessly."""
    driver.cuCtxResetPersistingL2Cache()


_capture_stream = functools.cache(side_stream)


class Recording:
    """A graph of the work of several libraries, with the memory that it runs in."""

    def __init__(self, work: Callable[[], Any], warm_up: Callable[[], Any]) -> None:
        attach()
        side = _capture_stream()
        try:
            with _all_libraries_on(side):
                warm_up()  # so that workspaces exist and libraries have met the stream
                ok(driver.cuCtxSynchronize())
                with self._capturing():
                    self._result = work()
        finally:
            # Blocks that were freed during capture are still the graph's: it keeps the pool.
            self._pool = memory.detach_pool(side)

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        if torch := _running_torch():  # its allocator has to know of the capture
            self._torch_graph = torch.cuda.CUDAGraph()
            self._torch_graph.capture_begin(capture_error_mode="relaxed")
            try:
                yield
            finally:
                self._torch_graph.capture_end()
            self._executable = self._torch_graph.raw_cuda_graph_exec()
            return
        self._captured = Captured()
        with self._captured.capturing():
            yield
        self._executable = self._captured.executable

    def __call__(self) -> Any:
        ok(driver.cuGraphLaunch(self._executable, state.stream))
        return self._result


def _running_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


@contextmanager
def _all_libraries_on(handle: int) -> Iterator[None]:
    with ExitStack() as stack:
        ok(driver.cuCtxSynchronize())
        stack.enter_context(stream(handle))
        if torch := _running_torch():
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(handle)))
        if cupy := sys.modules.get("cupy"):
            stack.enter_context(cupy.cuda.ExternalStream(handle))
        yield


def memory_is_short() -> bool:
    attach()
    _, free, total = driver.cuMemGetInfo()
    return bool(free < 0.85 * total)


def release_memory() -> None:
    """Empty the pools of gpukit and PyTorch, so that neither starves the other."""
    memory.release()
    if torch := _running_torch():
        torch.cuda.empty_cache()
