"""The compiled kernels that are on the GPU. Those unused for longest make way for new ones."""

import functools
from collections import deque
from typing import Any

from cuda.bindings import driver

from gpukit.backends.cuda.context import ok
from gpukit.backends.cuda.memory import capturing
from gpukit.device.tracing import state

MOST_LOADED = 1024
_ATTRIBUTE = driver.CUfunction_attribute
_in_graphs: set["Module"] = set()  # a graph may launch from these at any time, so they stay
_dropped: deque[Any] = deque()


class Module:
    def __init__(self, binary: bytes, symbol: str, name: str, clusters: bool) -> None:
        self._name, self._shared_allowed, self._handle = name, 0, None
        if len(_dropped) >= MOST_LOADED // 8 and not capturing(state.stream):
            ok(driver.cuCtxSynchronize())  # their last launches may still be queued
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

    def allow(self, shared: int) -> "Module":
        if shared > self._shared_allowed:
            self._set(_ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
            self._shared_allowed = shared
        return self

    def keep_if_captured(self, stream: int) -> None:
        if self not in _in_graphs and capturing(stream):
            _in_graphs.add(self)


loaded = functools.lru_cache(maxsize=MOST_LOADED)(Module)
