"""Replaying a loop of launches from a graph, when it comes again with the same addresses.

Arrays come from a pool, so in a training loop it does.
"""

import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from cuda.bindings import driver

from gpukit.backends.cuda import cublas, memory
from gpukit.backends.cuda.context import attach, ok
from gpukit.device.tracing import state, stream

MOST_REMEMBERED = 256


def side_stream() -> int:
    attach()
    return int(ok(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))


class Captured:
    @contextmanager
    def capturing(self) -> Iterator[None]:
        """What is queued on the current stream goes into the graph, and does not run."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        ok(driver.cuStreamBeginCapture(state.stream, relaxed))
        try:
            yield
        finally:
            captured = driver.cuStreamEndCapture(state.stream)
        graph = ok(captured, "capturing a graph")
        self.executable = ok(driver.cuGraphInstantiate(graph, 0))
        ok(driver.cuGraphDestroy(graph))
        weakref.finalize(self, driver.cuGraphExecDestroy, self.executable).atexit = False


class _Remembered(threading.local):
    def __init__(self) -> None:
        self.graphs: OrderedDict[Hashable, Captured | None] = OrderedDict()
        # A graph uses its capture stream's cuBLAS workspace, so streams must not share one.
        self.side_of: dict[int, int] = defaultdict(side_stream)


_remembered = _Remembered()


def replay(key: Hashable, launches: Callable[[], None]) -> None:
    attach()
    if state.watch is not None or memory.capturing(state.stream):
        return launches()
    graphs, key = _remembered.graphs, (state.stream, key)
    if key not in graphs:  # capturing costs more than launching, so it waits for a second call
        graphs[key] = None
        if len(graphs) > MOST_REMEMBERED:
            graphs.popitem(last=False)
        return launches()
    graphs.move_to_end(key)
    graph = graphs[key] = graphs[key] or _capture(launches)
    ok(driver.cuGraphLaunch(graph.executable, state.stream))


def _capture(launches: Callable[[], None]) -> Captured:
    graph = Captured()
    with stream(_remembered.side_of[state.stream]):
        cublas.handle()
        with graph.capturing():
            launches()
    return graph
