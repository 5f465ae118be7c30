"""Hardware counters: which ones a chip has, and reading them through CUPTI's range profiler.

No Python library wraps that, so ctypes does. Only ``count`` needs a GPU.
"""

import ctypes
import functools
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_void_p
from typing import Any

from gpukit.device.cuda.cupti import library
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
    "shared_atomic_accesses": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_atom.sum",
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
# Some chips have these other names.
_OTHER_NAMES = {
    "dram_read_bytes": "dram__bytes_op_read.sum",
    "dram_write_bytes": "dram__bytes_op_write.sum",
}
_BUSY = 26
# Only one process can count at a time. Ours waits for others no longer than this, in all.
_waits = [0.02] * 250
# Each of these words in the name of an error stands for one reason why there are no counters.
_REASONS = {
    "_MIG_": "this GPU is partitioned by MIG, and its partition cannot be profiled",
    "_VIRTUALIZED_": "this is a vGPU, whose host has not allowed profiling",
    "_WSL_": "WSL allows them only from Windows 11 on, if NVIDIA's control panel does",
    "_PRIVILEGES": (
        "the driver keeps them from this user. Run as root, give a container CAP_SYS_ADMIN, or "
        "load the nvidia module with NVreg_RestrictProfilingToAdminUsers=0"
    ),
}


@functools.cache
def _structure(kinds: tuple[Any, ...]) -> Any:
    fields = [(f"f{n}", kind) for n, kind in enumerate((c_size_t, c_void_p, *kinds))]
    return type("Parameters", (ctypes.Structure,), {"_fields_": fields})


def reason_for(status: int, function: str) -> str:
    library().cuptiGetResultString(status, ctypes.byref(text := c_char_p()))
    error = (text.value or b"").decode()
    unknown = f"CUPTI's {function} gave {error}, as under another profiler"
    return next((reason for word, reason in _REASONS.items() if word in error), unknown)


def call(name: str, *values: Any) -> list[Any]:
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
        raise UnavailableError(reason_for(status, name))
    return [getattr(filled, f"f{n + 2}") for n in range(len(values))]


def span(array: Any) -> tuple[c_void_p, c_size_t]:
    return c_void_p(ctypes.addressof(array)), c_size_t(len(array))


def names_of(metrics: Collection[str]) -> Any:
    return (c_char_p * len(metrics))(*(name.encode() for name in metrics))


def _host(chip: bytes) -> c_void_p:
    made = call("ProfilerHostInitialize", c_int(0), c_char_p(chip), c_void_p(), c_void_p())
    return c_void_p(made[3])


def _taking(chip: bytes, metrics: Collection[str]) -> c_void_p | None:
    """Return an evaluator of these metrics, if the chip has them all.

    One that has refused a metric refuses every other, so each try has one of its own.
    """
    host = _host(chip)
    names = names_of(metrics)
    try:
        call("ProfilerHostConfigAddMetrics", host, *span(names))
    except UnavailableError:
        call("ProfilerHostDeinitialize", host)
        return None
    return host


def _listed(chip: bytes) -> set[str]:
    """Return the chip's metrics as CUPTI lists them, without what follows the first dot."""
    host = _host(chip)
    found: set[str] = set()
    for kind in range(3):  # They are counters, ratios or throughputs.
        *_, names, count = call(
            "ProfilerHostGetBaseMetrics", host, c_int(kind), c_void_p(), c_size_t()
        )
        found.update(name.decode() for name in (c_char_p * count).from_address(names))
    call("ProfilerHostDeinitialize", host)
    return found


@functools.cache
def schedule(chip: bytes) -> tuple[c_void_p, dict[str, str], Any]:
    """Return the evaluator, the counters that this chip has, and their division into passes.

    The counters must be added in one call. Added one by one, each gets a pass of its own.
    """
    listed = _listed(chip)
    candidates = (*_OTHER_NAMES.items(), *METRICS.items())
    known = {ours: theirs for ours, theirs in candidates if theirs.partition(".")[0] in listed}
    if not (host := _taking(chip, known.values())):
        raise UnavailableError(f"CUPTI refuses the counters that it lists for {chip.decode()}")
    image = ctypes.create_string_buffer(call("ProfilerHostGetConfigImageSize", host, c_size_t())[1])
    call("ProfilerHostGetConfigImage", host, *span(image)[::-1])
    return host, known, image


_AUTO_RANGE = 1
_USER_REPLAY = 3


@contextmanager
def _profiler(context: int) -> Iterator[c_void_p]:
    call("ProfilerInitialize")
    try:
        made = c_void_p(call("RangeProfilerEnable", c_void_p(context), c_void_p())[1])
        try:
            yield made
        finally:
            call("RangeProfilerDisable", made)
    finally:
        call("ProfilerDeInitialize")


def count(context: int, prepare: Work, work: Work, launches: int) -> list[dict[str, float]]:
    """Count ``work``, running it again for each pass. CUPTI's own replay would warm the caches."""
    current().synchronize()
    with _profiler(context) as profiler:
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
    return found
