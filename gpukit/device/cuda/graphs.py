"""Capturing the work of gpukit, PyTorch and CuPy in one graph, and replaying loops of launches."""

import sys
import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from cuda.bindings import driver

from gpukit.device.cuda import context, libraries, memory
from gpukit.device.cuda.context import attach, ok
from gpukit.device.interface import Work
from gpukit.device.ownership import running_torch, stream, this_thread
from gpukit.device.watch import counting, watcher
from gpukit.errors import DeviceError, GpukitError, UsageError

_thread = threading.local()
_REFUSED = (
    "This work cannot be captured in a graph. It must not wait for the GPU or use the default "
    "stream, as a GPUArray's arithmetic does, and autograd for a forward pass made outside"
)


def capture(work: Work, warm_up: Work, owning: Callable[[], Any]) -> tuple[Work, Any]:
    attach()
    if context.capture_id(this_thread.stream):
        raise UsageError("a Graph cannot be made while another is captured")
    if not hasattr(_thread, "side"):
        # Since it blocks, work on the default stream fails the capture, and is not left out.
        _thread.side = context.create_stream(blocking=True)
    with _all_libraries_on(_thread.side):
        warm_up()  # After this, workspaces exist and libraries have met the stream.
    held: list[Any] = []  # This keeps the graph alive, and the other libraries' memory in it.
    with _all_libraries_on(_thread.side), memory.nothing_freed(), ExitStack() as stack:
        if cupy := sys.modules.get("cupy"):
            held.append(cupy.cuda.MemoryPool())
            stack.enter_context(cupy.cuda.using_allocator(held[0].malloc))
        torch = running_torch()  # PyTorch's allocator has to know of the capture.
        held.append(graph := _TorchCaptured(torch) if torch else Captured())
        with _explained(), graph.capturing(), owning():
            try:
                result = work()
            finally:
                this_thread.workspace = None  # The workspace now belongs to the graph.

    def launch(held: Any = held) -> None:
        attach()
        if isinstance(graph, _TorchCaptured):
            return graph.replay()
        ok(driver.cuGraphLaunch(graph.executable, this_thread.stream))

    return launch, result


@contextmanager
def _explained() -> Iterator[None]:
    """A spoilt capture fails twice: at the call that spoilt it, and at its end."""
    try:
        yield
    except Exception as error:
        first: BaseException = error
        while first.__context__ and "previous error" in str(first):
            first = first.__context__
        if "captur" not in f"{first} {error}".lower() or (
            isinstance(first, GpukitError) and not isinstance(first, DeviceError)
        ):
            raise
        raise DeviceError(f"{_REFUSED}. CUDA said: {str(first).splitlines()[0]}") from None


class _TorchCaptured:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._graph = torch.cuda.CUDAGraph()

    def replay(self) -> None:
        """PyTorch's own replay moves its generators on, so that dropout gets a new mask."""
        cuda = self._torch.cuda
        handle = this_thread.stream
        if self._torch._C._cuda_getCurrentRawStream(0) == handle:
            self._graph.replay()
            return
        with cuda.stream(cuda.ExternalStream(handle) if handle else cuda.default_stream()):
            self._graph.replay()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        self._graph.capture_begin(capture_error_mode="relaxed")
        try:
            yield
        finally:
            with warnings.catch_warnings(action="ignore"):  # PyTorch warns of an empty graph.
                self._end()

    def _end(self) -> None:
        try:
            self._graph.capture_end()
        except RuntimeError:
            # PyTorch would go on thinking that it captures, so it is given an empty one to end.
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            driver.cuStreamBeginCapture(this_thread.stream, mode)
            with suppress(RuntimeError):
                self._graph.capture_end()
            if context.capture_id(this_thread.stream):
                driver.cuStreamEndCapture(this_thread.stream)
            raise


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


MAX_REMEMBERED = 256


class Captured:
    @contextmanager
    def capturing(self) -> Iterator[None]:
        """What is queued on the current stream goes into the graph, and does not run."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        ok(driver.cuStreamBeginCapture(this_thread.stream, relaxed))
        try:
            yield
        finally:
            captured = driver.cuStreamEndCapture(this_thread.stream)
        graph = ok(captured, "capturing a graph")
        self.executable = ok(driver.cuGraphInstantiate(graph, 0))
        ok(driver.cuGraphDestroy(graph))
        weakref.finalize(self, driver.cuGraphExecDestroy, self.executable).atexit = False


class _Remembered(threading.local):
    def __init__(self) -> None:
        self.graphs: OrderedDict[Hashable, Captured | None] = OrderedDict()
        self.side = context.create_stream()


_remembered = _Remembered()


def replay(key: Hashable, launches: Callable[[], None]) -> None:
    """Replay a loop of launches from a graph, when it comes again with the same addresses.

    Arrays come from a pool, so in a training loop it does.
    """
    attach()
    graphs = _remembered.graphs
    key = (libraries.cublas_workspace(), key)
    if watcher.watch is not None or counting.is_set() or context.capture_id(this_thread.stream):
        return launches()
    if key not in graphs:  # Capturing costs more than launching, so it waits for a second call.
        graphs[key] = None
        if len(graphs) > MAX_REMEMBERED:
            graphs.popitem(last=False)
        return launches()
    graphs.move_to_end(key)
    graph = graphs[key] = graphs[key] or _capture_launches(launches)
    ok(driver.cuGraphLaunch(graph.executable, this_thread.stream))


def _capture_launches(launches: Callable[[], None]) -> Captured:
    graph = Captured()
    workspace = this_thread.workspace
    with stream(_remembered.side), graph.capturing():
        this_thread.workspace = workspace
        launches()
    return graph
