"""Streams and events."""

from typing import Any

from cuda.bindings import driver

from gpukit.backends.cuda.context import attach, ok, relaxed


def create(blocking: bool = False) -> int:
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
