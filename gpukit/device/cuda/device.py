"""The GPU's side of device/interface.py.

PyCUDA owns the context and the arrays. Launches and allocations go through NVIDIA's bindings,
because PyCUDA can neither launch a cluster nor use a stream that another library made.
"""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver

from gpukit import files
from gpukit.device.cuda import (
    arrays,
    context,
    counters,
    cupti,
    dirty,
    graphs,
    libraries,
    memory,
    monitor,
)
from gpukit.device.cuda.context import attach, ok
from gpukit.device.cuda.functions import GpuFunction, configuration
from gpukit.device.interface import Allocation, Device, Geometry, Limits, Work
from gpukit.device.ownership import running_torch, this_thread
from gpukit.device.source import Source, assemble
from gpukit.results.kernels import without_shared_units

_COOPERATIVE = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH


class Gpu(Device):
    emulated = False

    def __init__(self) -> None:
        device = context.device
        self.name: str = device.name()
        self.capability: tuple[int, int] = device.compute_capability()
        self.memory_bytes: int = device.total_memory()
        self._free_when_tidy = self.memory_bytes
        self._functions = weakref.WeakValueDictionary[str, GpuFunction]()
        self.limits = Limits(
            multiprocessors=device.multiprocessor_count,
            threads=device.max_threads_per_block,
            resident_threads=device.max_threads_per_multiprocessor,
            registers=device.max_registers_per_multiprocessor,
            cluster=self._largest_cluster(),
            l2_bytes=device.l2_cache_size,
            shared_bytes=device.max_shared_memory_per_block_optin,
            tensor_cores=self.capability >= (8, 0),
            cooperative=bool(ok(driver.cuDeviceGetAttribute(_COOPERATIVE, 0))),
        )

    def _largest_cluster(self) -> int:
        """Ask the driver, since the size depends on the chip and on how it is partitioned."""
        if self.capability < (9, 0):
            return 1
        probe = self.load(assemble(files.KERNELS / "measure" / "empty.cu", "nothing", {}))
        config = configuration(Geometry((16, 1, 1), (1024, 1, 1)), 0)
        status, size = driver.cuOccupancyMaxPotentialClusterSize(probe.module().kernel, config)
        return 1 if status or size < 2 else 1 << (min(int(size), 16).bit_length() - 1)

    def load(self, source: Source) -> GpuFunction:
        if not (function := self._functions.get(source.digest)):
            architecture = "sm_{}{}".format(*self.capability)
            function = GpuFunction(source, architecture, clusters=self.capability >= (9, 0))
            self._functions[source.digest] = function
        return function

    allocate = staticmethod(arrays.allocate)
    wrap = staticmethod(arrays.wrap)
    free_bytes = staticmethod(memory.free_bytes)
    dirty_memory = staticmethod(dirty.dirty_memory)
    poison_like = staticmethod(dirty.poison_like)
    as_bytes = staticmethod(dirty.as_bytes)
    cublas_handle = staticmethod(libraries.cublas_handle)
    gemm = staticmethod(libraries.gemm)
    replay = staticmethod(graphs.replay)
    cudnn_softmax = staticmethod(libraries.cudnn_softmax)
    capture = staticmethod(graphs.capture)
    capture_id = staticmethod(context.capture_id)
    captured_nodes = staticmethod(context.captured_nodes)
    record = staticmethod(context.Event)
    wait = staticmethod(context.wait)
    reached = staticmethod(context.reached)
    keeping_memory = staticmethod(memory.keeping_all)
    tracing = staticmethod(cupti.tracing)

    def allocation_of(self, array: Any) -> Allocation:
        block: memory.Block = array.base.block
        return block.allocation

    @functools.cache  # noqa: B019 - there is one device, for the life of the process
    def timer(self) -> Any:
        # It brings SciPy, which the operations should not have to wait for.
        from gpukit.device.cuda.timer import EventTimer

        return EventTimer()

    def compiler(self) -> Any:
        from gpukit.device.module.build import Nvcc  # Its folder imports a large parser.

        major, minor = self.capability
        # From Hopper on, the suffix allows the instructions that only this architecture has.
        suffix = "a" if major >= 9 else ""
        return Nvcc(f"sm_{major}{minor}{suffix}")

    def run_module(self, name: str, run: Callable[[], bytes], for_a_gpu: bool) -> bytes:
        attach()
        context.recent_kernels.append(name)
        return run()

    def count(self, prepare: Work, work: Work, launches: int) -> list[dict[str, float]]:
        found = counters.count(context.context.handle, prepare, work, launches)
        if not monitor.Monitor(monitor.nvml_for(context.device.pci_bus_id())).processes():
            return list(map(without_shared_units, found))  # There is no telling who else is here.
        return found

    def details(self) -> dict[str, Any]:
        return {
            "compute_capability": "{}.{}".format(*self.capability),
            "multiprocessors": self.limits.multiprocessors,
            "resident_threads": self.limits.resident_threads,
            "memory_bytes": self.memory_bytes,
            "l2_bytes": self.limits.l2_bytes,
            "driver": monitor.driver_version(context.device.pci_bus_id()),
        }

    def make_room(self) -> None:
        attach()
        free = memory.unclaimed_bytes()
        # Collecting takes a tenth of a second, and cannot free what other processes hold.
        if free < self._free_when_tidy * 0.85:
            gc.collect()
            memory.release()
            if torch := running_torch():
                torch.cuda.empty_cache()
            self._free_when_tidy = memory.unclaimed_bytes()
        self._free_when_tidy = max(self._free_when_tidy, free)

    def fill(self, pointer: int, byte: int, count: int) -> None:
        attach()
        if count:
            ok(driver.cuMemsetD8Async(pointer, byte, count, this_thread.stream))

    def copy(self, target: int, source: int, count: int) -> None:
        attach()
        ok(driver.cuMemcpyDtoDAsync(target, source, count, this_thread.stream))

    def upload(self, pointer: int, host: np.ndarray) -> None:
        attach()
        ok(driver.cuMemcpyHtoDAsync(pointer, host.ctypes.data, host.nbytes, this_thread.stream))
        # The driver has read ordinary memory by now. Pinned memory, which has flags, comes later.
        if not driver.cuMemHostGetFlags(host.ctypes.data)[0]:
            ok(driver.cuStreamSynchronize(this_thread.stream))

    def download(self, host: np.ndarray, pointer: int) -> None:
        attach()
        ok(driver.cuMemcpyDtoHAsync(host.ctypes.data, pointer, host.nbytes, this_thread.stream))
        ok(driver.cuStreamSynchronize(this_thread.stream))

    def index_of(self, pointer: int) -> int:
        attach()
        ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, index = driver.cuPointerGetAttribute(ordinal, pointer)
        return 0 if status else int(index)

    def synchronize(self) -> None:
        attach()
        ok(driver.cuCtxSynchronize())
