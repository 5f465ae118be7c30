"""Replaying a loop of launches from a graph, when it comes again with the same addresses.

Arrays come from a pool, so in a training loop it does.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from cuda.bindings import driver

from gpukit.backends.cuda import cublas, streams
from gpukit.backends.cuda.context import attach, ok
from gpukit.device.ownership import stream, this_thread
from gpukit.device.watch import counting, watcher

MOST_REMEMBERED = 256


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
        self.side = streams.create()


_remembered = _Remembered()


def replay(key: Hashable, launches: Callable[[], None]) -> None:
    attach()
    graphs = _remembered.graphs
    key = (cublas.workspace(), key)
    if watcher.watch is not None or counting.is_set() or streams.capture_id(this_thread.stream):
        return launches()
    if key not in graphs:  # Capturing costs more than launching, so it waits for a second call.
        graphs[key] = None
        if len(graphs) > MOST_REMEMBERED:
            graphs.popitem(last=False)
        return launches()
    graphs.move_to_end(key)
    graph = graphs[key] = graphs[key] or _capture(launches)
    ok(driver.cuGraphLaunch(graph.executable, this_thread.stream))


def _capture(launches: Callable[[], None]) -> Captured:
    graph = Captured()
    workspace = this_thread.workspace
    with stream(_remembered.side), graph.capturing():
        this_thread.workspace = workspace
        launches()
    return graph
