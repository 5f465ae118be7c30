"""The profiler records a timeline of what the GPU and the host did during a block of code."""

import bisect
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gpukit.device.arrays import allocate
from gpukit.device.current import current
from gpukit.device.interface import Trace
from gpukit.device.timer import empty_launch
from gpukit.device.watch import HostSpan, recording_spans
from gpukit.errors import UnavailableError
from gpukit.results.profile import Activity, Profile, Span


@contextmanager
def profile() -> Iterator[Profile]:
    """Record every kernel and copy on the GPU, and this thread's operations and ``gpukit.span``s.

    The profile is filled in when the block ends, which waits for the GPU.
    """
    result = Profile(gpu=current().name)
    spare = allocate((1,), np.dtype("int32"))
    with current().tracing() as trace:
        empty_launch()  # The first launch that CUPTI sees stalls, and so does the first copy.
        current().upload(spare.ptr, np.zeros(spare.shape, spare.dtype))
        current().synchronize()
        with recording_spans(trace.now) as spans:
            began = trace.now()
            yield result
            current().synchronize()
            ended = trace.now()
    if not trace.activities:  # It should at least have seen the empty launch.
        raise UnavailableError("CUPTI recorded nothing: another profiler may have taken it over")
    fill(result, trace, spans.finished, began, ended)


def fill(result: Profile, trace: Trace, spans: list[HostSpan], began: int, ended: int) -> None:
    """Times become microseconds from ``began``, and each activity gets the span that queued it."""

    def since(nanoseconds: int) -> float:
        return (nanoseconds - began) / 1000

    ordered = sorted(spans, key=lambda span: (span.start, span.depth))
    starts = [span.start for span in ordered]
    open_at_depth: dict[int, int] = {}
    for number, span in enumerate(ordered):
        open_at_depth[span.depth] = number
        parent = open_at_depth.get(span.depth - 1, -1)
        times = since(span.start), since(span.end)
        result.spans.append(Span(span.name, *times, parent, span.operation))

    def span_at(moment: int) -> int:
        number = bisect.bisect_right(starts, moment) - 1
        while number >= 0 and ordered[number].end < moment:
            number = result.spans[number].parent
        return number

    for raw in sorted(trace.activities, key=lambda raw: raw.start):
        if trace.called_at.get(raw.call, raw.start) < began:
            continue
        owner = span_at(trace.called_at.get(raw.call, -1))
        times = since(raw.start), since(raw.end)
        result.activities.append(
            Activity(raw.kind, raw.name, *times, raw.stream, raw.nbytes, owner)
        )
    result.wall_us = since(ended)
