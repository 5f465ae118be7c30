"""Tracing the GPU: the timeline of a block of code, and the kernels that a function launches."""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpukit.device import timer
from gpukit.device.arrays import allocate
from gpukit.device.current import current
from gpukit.device.interface import Raw, Trace, Work
from gpukit.device.kernel import WARP, builtin, ceil_div, geometry_of
from gpukit.device.timer import empty_launch
from gpukit.device.watch import HostSpan, counting, recording_spans
from gpukit.errors import DeviceError, UnavailableError
from gpukit.results.kernels import KernelRun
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


# Finding a function's kernels, and reading their counters, happen apart from the timed samples, and
# start from the same state as those do. To be counted, the function is called five times or so,
# and its launches run one at a time.

MAX_COUNTED = 256  # Later launches are taken to be like earlier ones of the same kernel.
_MARK = "gpukit_mark"
_MAX_NAME = 240  # PyTorch names the operation deep in a template's arguments.
_RESOURCES = ("registers", "shared_bytes", "local_bytes")
_QUICK_US = 2000  # Work that is quicker than this is traced three times, and the median is kept.


class Subject:
    """A subject is a function, with what brings the GPU to the state that each call starts from."""

    def __init__(self, work: Work, restore: Callable[[], Any], cold: bool, us: float = 0) -> None:
        self._work = work
        self._restore = restore
        self._cold = cold
        self.repeats = 3 if us < _QUICK_US else 1
        self.order: list[Any] = []  # Tracing fills in the name and geometry of each launch.
        self.copies: list[KernelRun] = []  # It also lists the copies and memsets.

    def prepare(self) -> None:
        if not self._cold:
            self._restore()
            self.run()
        self._restore()
        if self._cold:
            timer.timer().flush()
        current().synchronize()

    def run(self) -> None:
        counting.set()
        try:
            self._work()
        finally:
            counting.clear()
        current().synchronize()


def _mark() -> None:
    builtin("measure/empty.cu", _MARK).launch(geometry_of(1, 1))
    current().synchronize()


def kernels_of(subjects: Sequence[Subject]) -> list[list[KernelRun]]:
    """Return the kernels of each subject. A marker kernel is launched round each call."""
    with current().tracing(calls=False) as seen:
        for subject in subjects:
            for _ in range(subject.repeats):
                subject.prepare()
                _mark()
                subject.run()
                _mark()
    stretches: list[list[Raw]] = [[]]
    for raw in sorted(seen.activities, key=lambda raw: (raw.call, raw.start)):
        if raw.name == _MARK:
            stretches.append([])
        else:
            stretches[-1].append(raw)
    if len(stretches) != 1 + 2 * sum(subject.repeats for subject in subjects):
        raise UnavailableError(
            "CUPTI missed some launches: another profiler may have taken it over"
        )
    calls = iter(stretches[1::2])  # The stretches between them prepared the next call.
    found = []
    for subject in subjects:
        repeated = [next(calls) for _ in range(subject.repeats)]
        repeated.sort(key=lambda call: sum(raw.end - raw.start for raw in call))
        call = repeated[len(repeated) // 2]
        launches = [raw for raw in call if raw.kind == "kernel"]
        subject.order = [(raw.name, raw.launch) for raw in launches]
        subject.copies = _distinct([raw for raw in call if raw.kind != "kernel"])
        found.append(_distinct(launches))
    return found


def _distinct(call: list[Raw]) -> list[KernelRun]:
    kernels: dict[Any, KernelRun] = {}
    for raw in call:
        if (key := (raw.name, raw.launch)) not in kernels:
            launch = raw.launch or (0,) * 9
            sizes: Any = dict(zip(_RESOURCES, launch[6:], strict=True))
            sizes |= {"grid": launch[:3], "block": launch[3:6]}
            if threads := math.prod(sizes["block"]):
                sizes |= _occupancy(threads, sizes["registers"], sizes["shared_bytes"])
            name = raw.name.removeprefix("void ")[:_MAX_NAME]
            kernels[key] = KernelRun(name=name, calls=0, us=0, **sizes)
        kernels[key].calls += 1
        kernels[key].us = round(kernels[key].us + (raw.end - raw.start) / 1000, 3)
    return list(kernels.values())


def _occupancy(threads: int, registers: int, shared_bytes: int) -> dict[str, Any]:
    """Work out how many blocks the GPU holds at once. Every kernel has these three sizes."""
    limits = current().limits
    warps = ceil_div(threads, WARP)
    # Registers are given to a warp in units of 256, from one of four equal files.
    registers_of_warp = max(ceil_div(registers * WARP, 256), 1) * 256
    reserved = 1024 if limits.tensor_cores else 0  # From Ampere on, each block has this much more.
    fitting = {
        "threads": limits.resident_threads // WARP // warps,
        "blocks": 32 if limits.resident_threads == 2048 else 16,
        "registers": limits.registers // 4 // registers_of_warp * 4 // warps,
        "shared memory": (limits.shared_bytes + reserved) // max(shared_bytes + reserved, 1),
    }
    limited_by = min(fitting, key=fitting.__getitem__)
    blocks = max(fitting[limited_by], 1)
    return {
        "resident_blocks": blocks * limits.multiprocessors,
        "limited_by": limited_by,
        "room_pct": round(100 * blocks * warps * WARP / limits.resident_threads, 1),
    }


def count(subject: Subject, kernels: list[KernelRun]) -> None:
    """Give counters to the kernels that ``kernels_of`` found."""
    order = subject.order[:MAX_COUNTED]
    if not order:
        raise UnavailableError("it launches no kernel")
    # Asking for one launch more than was traced shows whether this call makes more.
    try:
        readings = current().count(subject.prepare, subject.run, len(order) + 1)
    except UnavailableError:
        _require_no_fault()
        raise
    if len(readings) != min(len(subject.order), len(order) + 1):
        raise UnavailableError("its launches are inside a graph, or change from call to call")
    readings_of = defaultdict(list)
    for key, reading in zip(order, readings, strict=False):
        readings_of[key].append(reading)
    for kernel, key in zip(kernels, dict.fromkeys(subject.order), strict=True):
        kernel.counters = _totals(readings_of[key], kernel.calls) or None


def _require_no_fault() -> None:
    """CUPTI reports a fault as an error of its own, and the next call would take the blame."""
    try:
        current().synchronize()
    except DeviceError as fault:
        when = "It happened while CUPTI read the counters, and not in a timed call."
        raise DeviceError(f"{fault} {when}") from None


def _totals(readings: list[dict[str, float]], calls: int) -> dict[str, float]:
    """Return the mean of each percentage, and the sum over all calls of each other counter."""
    totals: dict[str, float] = {}
    for name in readings[0] if readings else ():
        mean = float(np.mean([reading[name] for reading in readings]))
        if 0 <= mean < math.inf:
            totals[name] = round(mean, 2) if name.endswith("_pct") else round(mean * calls)
    return totals
