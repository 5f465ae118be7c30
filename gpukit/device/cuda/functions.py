"""Loading and launching compiled kernels. Those unused for longest make way for new ones."""

import ctypes
import functools
import math
import threading
from collections import deque
from typing import Any

from cuda.bindings import driver

from gpukit.device.cuda import context
from gpukit.device.cuda.context import attach, capture_id, ok
from gpukit.device.cuda.nvrtc import compile_cubin
from gpukit.device.interface import Geometry
from gpukit.device.ownership import this_thread
from gpukit.device.signature import Signature, declared_in
from gpukit.device.source import Source

MAX_LOADED = 1024
_ATTRIBUTE = driver.CUfunction_attribute
_in_graphs: set["LoadedKernel"] = (
    set()
)  # These stay loaded, since a graph may launch them at any time.
_dropped: deque[Any] = deque()


class LoadedKernel:
    def __init__(self, binary: bytes, symbol: str, name: str, clusters: bool) -> None:
        self._name = name
        self._shared_allowed = 0
        self._handle = None
        if len(_dropped) >= MAX_LOADED // 8 and not capture_id(this_thread.stream):
            ok(driver.cuCtxSynchronize())  # Their last launches may still be queued.
            while _dropped:
                ok(driver.cuModuleUnload(_dropped.pop()))
        self._handle = ok(driver.cuModuleLoadData(binary), f"loading {name}")
        self.kernel = ok(driver.cuModuleGetFunction(self._handle, symbol.encode()))
        if clusters:
            self._set(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)

    def __del__(self, dropped: deque[Any] = _dropped) -> None:
        if self._handle is not None:
            dropped.append(self._handle)

    def _set(self, attribute: Any, value: int) -> None:
        ok(driver.cuFuncSetAttribute(self.kernel, attribute, value), f"launching {self._name}")

    def allow(self, shared: int) -> "LoadedKernel":
        if shared > self._shared_allowed:
            self._set(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
            self._shared_allowed = shared
        return self


loaded = functools.lru_cache(maxsize=MAX_LOADED)(LoadedKernel)


class _ParameterBlock(threading.local):
    """The ``extra`` argument of cuLaunchKernel, which gives the packed parameters and size."""

    def __init__(self) -> None:
        block = ctypes.create_string_buffer(32768)
        size = ctypes.c_size_t()
        self.extra = (ctypes.c_size_t * 5)(1, ctypes.addressof(block), 2, ctypes.addressof(size), 0)
        self.parts = block, size, ctypes.addressof(self.extra)


_parameters = _ParameterBlock()


@functools.lru_cache(maxsize=4096)
def configuration(geometry: Geometry, stream: int) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes = geometry.shared
    config.hStream = driver.CUstream(stream)
    attribute = driver.CUlaunchAttribute()
    kinds = driver.CUlaunchAttributeID
    if geometry.cluster > 1:
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x = geometry.cluster
        size.y = 1
        size.z = 1
    elif geometry.cooperative:
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
    elif geometry.early:
        attribute.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    else:
        return config
    config.attrs = [attribute]
    config.numAttrs = 1
    return config


class GpuFunction:
    def __init__(self, source: Source, architecture: str, clusters: bool) -> None:
        symbol, self.binary = compile_cubin(source, architecture)
        self._name = f"{source.name} ({source.label})"
        self._image = (self.binary, symbol, self._name, clusters)
        self.module()

    @functools.cached_property
    def _offsets(self) -> list[int]:
        return Signature(self._name, declared_in(self.binary)).offsets

    def module(self, shared: int = 0) -> LoadedKernel:
        attach()
        return loaded(*self._image).allow(shared)

    def _resident_blocks(self, geometry: Geometry) -> int:
        kernel = self.module(geometry.shared).kernel
        occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        return int(ok(occupancy(kernel, math.prod(geometry.block), geometry.shared)))

    def capacity(self, geometry: Geometry) -> int:
        module = self.module(geometry.shared)
        if geometry.cluster == 1:
            return self._resident_blocks(geometry) * int(context.device.multiprocessor_count)
        clusters = driver.cuOccupancyMaxActiveClusters(module.kernel, configuration(geometry, 0))
        return int(ok(clusters)) * geometry.cluster

    def launch(self, geometry: Geometry, arguments: bytes) -> None:
        attach()
        module = loaded(*self._image)
        stream = this_thread.stream
        block, size, extra = _parameters.parts
        if geometry.shared:
            module.allow(geometry.shared)
        if stream and module not in _in_graphs and capture_id(stream):
            _in_graphs.add(module)
        block.raw = arguments
        size.value = len(arguments)
        config = configuration(geometry, stream)
        if geometry.cooperative:  # A graph takes such a launch's parameters only one by one.
            start = ctypes.addressof(block)
            places = (ctypes.c_size_t * len(self._offsets))(*[start + n for n in self._offsets])
            result = driver.cuLaunchKernelEx(config, module.kernel, ctypes.addressof(places), 0)
        else:
            result = driver.cuLaunchKernelEx(config, module.kernel, 0, extra if arguments else 0)
        if result[0]:
            ok(result, f"launching {self._name} with {geometry}")
        context.recent_kernels.append(self._name)

    def resources(self, geometry: Geometry) -> dict[str, Any]:
        def attribute(name: Any) -> int:
            return int(ok(driver.cuFuncGetAttribute(name, self.module().kernel)))

        resident = self._resident_blocks(geometry) * math.prod(geometry.block)
        return {
            "registers": attribute(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_NUM_REGS),
            "shared_bytes": attribute(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
            + geometry.shared,
            "local_bytes": attribute(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES),
            "occupancy": resident / context.device.max_threads_per_multiprocessor,
        }
