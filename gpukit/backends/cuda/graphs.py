"""Capturing the work of gpukit, PyTorch and CuPy in one graph."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from cuda.bindings import driver

from gpukit.backends.cuda import memory
from gpukit.backends.cuda.context import attach, ok
from gpukit.backends.cuda.graph_cache import Captured, side_stream
from gpukit.device.tracing import state, stream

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
        if torch := running_torch():  # its allocator has to know of the capture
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


def running_torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


@contextmanager
def _all_libraries_on(handle: int) -> Iterator[None]:
    with ExitStack() as stack:
        ok(driver.cuCtxSynchronize())
        stack.enter_context(stream(handle))
        if torch := running_torch():
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(handle)))
        if cupy := sys.modules.get("cupy"):
            stack.enter_context(cupy.cuda.ExternalStream(handle))
        yield
