"""Hardware counters, through CUPTI's range profiler. No Python library wraps it, so ctypes does."""

import ctypes
import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_void_p
from typing import Any

from gpukit.backends.cuda import context
from gpukit.backends.cuda.cupti import library
from gpukit.device.current import current
from gpukit.device.interface import Work
from gpukit.errors import UnavailableError

_OF_PEAK = "pct_of_peak_sustained_elapsed"
# Ours, which results/kernels.py explains, and NVIDIA's names for them.
METRICS = {
    "dram_read_bytes": "dram__bytes_read.sum",
    "dram_write_bytes": "dram__bytes_write.sum",
    "l2_sectors": "lts__t_sectors.sum",
    "load_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "load_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    "store_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "store_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum",
    "local_load_sectors": "l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum",
    "local_store_sectors": "l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum",
    "shared_accesses": "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum",
    "bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "instructions": "smsp__inst_executed.sum",
    "thread_instructions": "smsp__thread_inst_executed_pred_on.sum",
    "occupancy_pct": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "multiprocessors_pct": f"sm__cycles_active.avg.{_OF_PEAK}",
    "dram_pct": f"dram__throughput.avg.{_OF_PEAK}",
    "l2_pct": f"lts__t_sectors.avg.{_OF_PEAK}",
    "l1_pct": f"l1tex__data_pipe_lsu_wavefronts.avg.{_OF_PEAK}",
    "atomics_pct": f"lts__d_atomic_input_cycles_active.max.{_OF_PEAK}",
    "issue_pct": f"smsp__issue_active.avg.{_OF_PEAK}",
    "float32_pct": f"sm__pipe_fma_cycles_active.avg.{_OF_PEAK}",
    "float64_pct": f"sm__pipe_fp64_cycles_active.avg.{_OF_PEAK}",
    "tensor_pct": f"sm__pipe_tensor_cycles_active.avg.{_OF_PEAK}",
    "special_pct": f"sm__inst_executed_pipe_xu.avg.{_OF_PEAK}",
} | {
    f"stall_{ours}_pct": f"smsp__warp_issue_stalled_{theirs}_per_warp_active.pct"
    for ours, theirs in {
        "memory": "long_scoreboard",
        "memory_queue": "lg_throttle",
        "shared": "short_scoreboard",
        "shared_queue": "mio_throttle",
        "barrier": "barrier",
        "arithmetic": "math_pipe_throttle",
        "dependency": "wait",
    }.items()
}
_AUTO_RANGE = 1
_USER_REPLAY = 3
_BUSY = 26
_NOT_ALLOWED = 35
# Only one process can count at a time. Ours waits for others no longer than this, in all.
_waits = [0.02] * 250
_HOW_TO_ALLOW = (
    "the driver keeps them from this user. Run as root, give a container CAP_SYS_ADMIN, or load "
    "the nvidia module with NVreg_RestrictProfilingToAdminUsers=0"
)


@functools.cache
def _structure(kinds: tuple[Any, ...]) -> Any:
    fields = [(f"f{n}", kind) for n, kind in enumerate((c_size_t, c_void_p, *kinds))]
    return type("Parameters", (ctypes.Structure,), {"_fields_": fields})


def _call(name: str, *values: Any) -> list[Any]:
    """Call a CUPTI function, and return its fields as the call left them.

    Each function takes a struct: its size without padding, a null pointer and then its fields.
    """
    structure = _structure(tuple(map(type, values)))
    last = getattr(structure, f"f{len(values) + 1}")
    filled = structure(last.offset + last.size, None, *values)
    if not hasattr(library(), f"cupti{name}"):
        raise UnavailableError("they need the CUPTI of CUDA 12.6 or newer")
    while (status := getattr(library(), f"cupti{name}")(ctypes.byref(filled))) == _BUSY and _waits:
        time.sleep(_waits.pop())
    if status:
        library().cuptiGetResultString(status, ctypes.byref(text := c_char_p()))
        said = f"CUPTI's {name} gave {(text.value or b'').decode()}, as under another profiler"
        raise UnavailableError(_HOW_TO_ALLOW if status == _NOT_ALLOWED else said)
    return [getattr(filled, f"f{n + 2}") for n in range(len(values))]


def _span(array: Any) -> tuple[c_void_p, c_size_t]:
    return c_void_p(ctypes.addressof(array)), c_size_t(len(array))


def _names(ours: list[str]) -> Any:
    return (c_char_p * len(ours))(*(METRICS[name].encode() for name in ours))


def _host(chip: bytes) -> c_void_p:
    made = _call("ProfilerHostInitialize", c_int(0), c_char_p(chip), c_void_p(), c_void_p())
    return c_void_p(made[3])


def _takes(host: c_void_p, ours: list[str]) -> bool:
    names = _names(ours)
    try:
        return bool(_call("ProfilerHostConfigAddMetrics", host, *_span(names)))
    except UnavailableError:
        return False


@functools.cache
def schedule(chip: bytes) -> tuple[c_void_p, list[str], Any]:
    """Return the evaluator, the counters that this chip has, and their division into passes.

    The counters must be added in one call. Added one by one, each gets a pass of its own.
    """
    if not _takes(host := _host(chip), known := [*METRICS]):
        known = [name for name in METRICS if _takes(host, [name])]
        _takes(host := _host(chip), known)
    image = ctypes.create_string_buffer(
        _call("ProfilerHostGetConfigImageSize", host, c_size_t())[1]
    )
    _call("ProfilerHostGetConfigImage", host, *_span(image)[::-1])
    return host, known, image


@contextmanager
def _profiler() -> Iterator[c_void_p]:
    context.attach()
    _call("ProfilerInitialize")
    try:
        made = c_void_p(
            _call("RangeProfilerEnable", c_void_p(context.context.handle), c_void_p())[1]
        )
        try:
            yield made
        finally:
            _call("RangeProfilerDisable", made)
    finally:
        _call("ProfilerDeInitialize")


def count(prepare: Work, work: Work, launches: int) -> list[dict[str, float]]:
    """Count ``work``, running it again for each pass. CUPTI's own replay would warm the caches."""
    with _profiler() as profiler:
        host, known, image = schedule(_call("DeviceGetChipName", c_size_t(0), c_char_p())[1])
        names = _names(known)
        most = c_size_t(launches)
        sizes = (*_span(names), most, c_uint32(launches), c_size_t())
        data = ctypes.create_string_buffer(
            _call("RangeProfilerGetCounterDataSize", profiler, *sizes)[5]
        )
        _call("RangeProfilerCounterDataImageInitialize", profiler, *_span(data)[::-1])
        images = (*_span(image)[::-1], *_span(data)[::-1])
        levels = (c_uint16(1), c_uint16(1), c_size_t(0), c_uint16(1))
        _call(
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
            _call("RangeProfilerStart", profiler)
            try:
                work()
                current().synchronize()
            finally:
                stop = _call("RangeProfilerStop", profiler, c_size_t(), c_size_t(), c_uint8())
            finished = stop[3]
        _call("RangeProfilerDecodeData", profiler, c_size_t())
        found = []
        values = (ctypes.c_double * len(known))()
        for n in range(_call("RangeProfilerGetCounterDataInfo", *_span(data), c_size_t())[2]):
            where = (*_span(data), c_size_t(n), *_span(names), _span(values)[0])
            _call("ProfilerHostEvaluateToGpuValues", host, *where)
            found.append(dict(zip(known, values, strict=True)))
    return found
