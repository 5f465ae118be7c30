"""Hardware counters, through CUPTI's range profiler."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_void_p

from gpukit.device.cuda import context
from gpukit.device.cuda.metrics import call, names_of, schedule, span
from gpukit.device.cuda.monitor import Monitor, nvml_for
from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.results.kernels import without_shared_units

_AUTO_RANGE = 1
_USER_REPLAY = 3


@contextmanager
def _profiler() -> Iterator[c_void_p]:
    context.attach()
    call("ProfilerInitialize")
    try:
        made = c_void_p(
            call("RangeProfilerEnable", c_void_p(context.context.handle), c_void_p())[1]
        )
        try:
            yield made
        finally:
            call("RangeProfilerDisable", made)
    finally:
        call("ProfilerDeInitialize")


def count(prepare: Work, work: Work, launches: int) -> list[dict[str, float]]:
    """Count ``work``, running it again for each pass. CUPTI's own replay would warm the caches."""
    current().synchronize()
    with _profiler() as profiler:
        host, known, image = schedule(call("DeviceGetChipName", c_size_t(0), c_char_p())[1])
        names = names_of(known.values())
        most = c_size_t(launches)
        sizes = (*span(names), most, c_uint32(launches), c_size_t())
        data = ctypes.create_string_buffer(
            call("RangeProfilerGetCounterDataSize", profiler, *sizes)[5]
        )
        call("RangeProfilerCounterDataImageInitialize", profiler, *span(data)[::-1])
        images = (*span(image)[::-1], *span(data)[::-1])
        levels = (c_uint16(1), c_uint16(1), c_size_t(0), c_uint16(1))
        call(
            "RangeProfilerSetConfig",
            profiler,
            *images,
            c_int(_AUTO_RANGE),
            c_int(_USER_REPLAY),
            most,
            *levels,
        )
        finished = False
        while not finished:
            prepare()
            current().synchronize()
            call("RangeProfilerStart", profiler)
            try:
                work()
                current().synchronize()
            finally:
                stop = call("RangeProfilerStop", profiler, c_size_t(), c_size_t(), c_uint8())
            finished = stop[3]
        call("RangeProfilerDecodeData", profiler, c_size_t())
        found = []
        values = (ctypes.c_double * len(known))()
        for n in range(call("RangeProfilerGetCounterDataInfo", *span(data), c_size_t())[2]):
            where = (*span(data), c_size_t(n), *span(names), span(values)[0])
            call("ProfilerHostEvaluateToGpuValues", host, *where)
            found.append(dict(zip(known, values, strict=True)))
    if not Monitor(nvml_for(context.device.pci_bus_id())).processes():
        return list(map(without_shared_units, found))  # There is no telling who else is here.
    return found
