"""The GPU's side of device/interface.py.

PyCUDA owns the context, the memory pool and the arrays. Launches go through NVIDIA's bindings,
because PyCUDA can neither launch a cluster nor use a stream that another library made.
"""

import ctypes
import functools
import gc
import math
import threading
import weakref
from typing import Any

import numpy as np
from cuda.bindings import driver

from gpukit import files
from gpukit.backends.cuda import (
    context,
    cublas,
    cudnn,
    cupti,
    graph_cache,
    graphs,
    memory,
    modules,
    monitor,
)
from gpukit.backends.cuda.context import attach, ok
from gpukit.backends.cuda.nvrtc import compile_cubin
from gpukit.device.interface import Geometry, Limits
from gpukit.device.source import Source, assemble
from gpukit.device.tracing import state

_FUNCTION = driver.CUfunction_attribute


class _ParameterBlock(threading.local):
    """cuLaunchKernel's ``extra`` argument: where the packed parameters are, and their size."""

    def __init__(self) -> None:
        self.bytes, self.size = ctypes.create_string_buffer(32768), ctypes.c_size_t()
        where, size = ctypes.addressof(self.bytes), ctypes.addressof(self.size)
        self.extra = (ctypes.c_size_t * 5)(1, where, 2, size, 0)
        self.address = ctypes.addressof(self.extra)


_parameters = _ParameterBlock()


@functools.lru_cache(maxsize=4096)
def _configuration(geometry: Geometry, stream: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes, config.hStream = geometry.shared, driver.CUstream(stream)
    if geometry.cluster > 1:
        cluster = driver.CUlaunchAttribute()
        cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = geometry.cluster, 1, 1
        config.attrs, config.numAttrs = [cluster], 1
    return config


class GpuFunction:
    def __init__(self, source: Source, architecture: str, clusters: bool) -> None:
        symbol, self.binary = compile_cubin(source, architecture)
        self._name = f"{source.name} ({source.label})"
        self._image = (self.binary, symbol, self._name, clusters)
        self.module()

    def module(self, shared: int = 0) -> modules.Module:
        attach()
        return modules.loaded(*self._image).allow(shared)

    def _resident_blocks(self, geometry: Geometry) -> int:
        occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        return int(ok(occupancy(self.module().kernel, math.prod(geometry.block), geometry.shared)))

    def capacity(self, geometry: Geometry) -> int:
        module = self.module(geometry.shared)
        if geometry.cluster == 1:
            return self._resident_blocks(geometry) * int(context.device.multiprocessor_count)
        clusters = driver.cuOccupancyMaxActiveClusters(module.kernel, _configuration(geometry, 0))
        return int(ok(clusters)) * geometry.cluster

    def launch(self, geometry: Geometry, arguments: bytes) -> None:
        module, block = self.module(geometry.shared), _parameters
        if state.stream:
            module.keep_if_captured(state.stream)
        block.bytes.raw, block.size.value = arguments, len(arguments)
        config = _configuration(geometry, state.stream)
        extra = block.address if arguments else 0
        result = driver.cuLaunchKernelEx(config, module.kernel, 0, extra)
        if result[0]:
            ok(result, f"launching {self._name} with {geometry}")
        context.recent_kernels.append(self._name)

    def resources(self, geometry: Geometry) -> dict[str, Any]:
        def attribute(name: Any) -> int:
            return int(ok(driver.cuFuncGetAttribute(name, self.module().kernel)))

        resident = self._resident_blocks(geometry) * math.prod(geometry.block)
        return {
            "registers": attribute(_FUNCTION.CU_FUNC_ATTRIBUTE_NUM_REGS),
            "shared_bytes": attribute(_FUNCTION.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
            + geometry.shared,
            "local_bytes": attribute(_FUNCTION.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES),
            "occupancy": resident / context.device.max_threads_per_multiprocessor,
        }


class Gpu:
    emulated = False

    def __init__(self) -> None:
        device = context.device
        self.name: str = device.name()
        self.capability: tuple[int, int] = device.compute_capability()
        self.memory_bytes: int = device.total_memory()
        self._functions = weakref.WeakValueDictionary[str, GpuFunction]()
        self.limits = Limits(
            multiprocessors=device.multiprocessor_count,
            threads=device.max_threads_per_block,
            resident_threads=device.max_threads_per_multiprocessor,
            registers=device.max_registers_per_multiprocessor,
            cluster=self._largest_cluster(),
            l2_bytes=device.l2_cache_size,
            shared_bytes=device.max_shared_memory_per_block_optin,
        )

    def _largest_cluster(self) -> int:
        """Asked of the driver: it depends on the chip, and on how it is partitioned."""
        if self.capability < (9, 0):
            return 1
        probe = self.load(assemble(files.KERNELS / "measure" / "empty.cu", "nothing", {}))
        config = _configuration(Geometry((16, 1, 1), (1024, 1, 1)), 0)
        status, size = driver.cuOccupancyMaxPotentialClusterSize(probe.module().kernel, config)
        return 1 if status or size < 2 else 1 << (min(int(size), 16).bit_length() - 1)

    def load(self, source: Source) -> GpuFunction:
        if not (function := self._functions.get(source.digest)):
            architecture = "sm_{}{}".format(*self.capability)
            function = GpuFunction(source, architecture, clusters=self.capability >= (9, 0))
            self._functions[source.digest] = function
        return function

    allocate = staticmethod(memory.allocate)
    gemm = staticmethod(cublas.gemm)
    replay = staticmethod(graph_cache.replay)
    cudnn_softmax = staticmethod(cudnn.softmax)
    capture = staticmethod(graphs.Recording)
    tracing = staticmethod(cupti.tracing)

    @functools.cache  # noqa: B019 - there is one device, for the life of the process
    def timer(self) -> Any:
        # It brings SciPy, which the operations should not have to wait for.
        from gpukit.backends.cuda.timer import EventTimer

        return EventTimer()

    def details(self) -> dict[str, Any]:
        return {
            "compute_capability": "{}.{}".format(*self.capability),
            "multiprocessors": self.limits.multiprocessors,
            "resident_threads": self.limits.resident_threads,
            "memory_bytes": self.memory_bytes,
            "l2_bytes": self.limits.l2_bytes,
            "driver": monitor.driver_version(),
        }

    def make_room(self) -> None:
        attach()
        _, free, total = driver.cuMemGetInfo()
        if free < 0.85 * total:
            gc.collect()
            memory.release()
            if torch := graphs.running_torch():
                torch.cuda.empty_cache()

    def fill(self, pointer: int, byte: int, count: int) -> None:
        attach()
        if count:
            ok(driver.cuMemsetD8Async(pointer, byte, count, state.stream))

    def copy(self, target: int, source: int, count: int) -> None:
        attach()
        ok(driver.cuMemcpyDtoDAsync(target, source, count, state.stream))

    def upload(self, pointer: int, host: np.ndarray) -> None:
        attach()
        ok(driver.cuMemcpyHtoDAsync(pointer, host.ctypes.data, host.nbytes, state.stream))
        # The driver has read ordinary memory by now. Pinned memory, which has flags, comes later.
        if not driver.cuMemHostGetFlags(host.ctypes.data)[0]:
            ok(driver.cuStreamSynchronize(state.stream))

    def download(self, host: np.ndarray, pointer: int) -> None:
        attach()
        ok(driver.cuMemcpyDtoHAsync(host.ctypes.data, pointer, host.nbytes, state.stream))
        ok(driver.cuStreamSynchronize(state.stream))

    def wait_for(self, stream: int) -> None:
        memory.order_streams(first=stream, then=state.stream)

    def synchronize(self) -> None:
        attach()
        ok(driver.cuCtxSynchronize())
