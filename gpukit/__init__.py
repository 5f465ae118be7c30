"""Settle GPU performance claims: checked kernels, a fair timer, and verdicts with intervals."""

import importlib
import sys
from typing import Any

from gpukit import backends, reference
from gpukit.device import current
from gpukit.device.arrays import empty, to_device
from gpukit.device.kernel import Kernel
from gpukit.device.tracing import no_transfers, span, stream
from gpukit.errors import (
    CompileError,
    DeviceError,
    GpukitError,
    NoGPUError,
    OutOfMemoryError,
    TransferError,
    UnavailableError,
)
from gpukit.magic import load_ipython_extension
from gpukit.ops.crf import crf_backward, crf_decode, crf_loss
from gpukit.ops.layernorm.backward import layernorm_backward
from gpukit.ops.layernorm.forward import layernorm
from gpukit.ops.lstm import lstm, lstm_backward
from gpukit.ops.matmul import matmul
from gpukit.ops.maxout import maxout, maxout_backward
from gpukit.ops.softmax import softmax, softmax_backward

current.open_device = backends.open_device

# Imported on first use, so that the operations need neither pydantic nor the plotting stack.
_LAZY = {
    "Estimate": "gpukit.results.statistics",
    "NotMeasured": "gpukit.results.timing",
    "figures": "gpukit.figures",
    "peers": "gpukit.peers",
    "Experiment": "gpukit.experiment",
    "Graph": "gpukit.device.graph",
    "Trial": "gpukit.measure.trial",
    "bench": "gpukit.measure.race",
    "matches": "gpukit.measure.matching",
    "profile": "gpukit.measure.profiler",
    "race": "gpukit.measure.race",
    "random": "gpukit.measure.inputs",
    "tune": "gpukit.measure.tuner",
}

__all__ = [
    "CompileError",
    "DeviceError",
    "Estimate",
    "Experiment",
    "GpukitError",
    "Graph",
    "Kernel",
    "NoGPUError",
    "NotMeasured",
    "OutOfMemoryError",
    "TransferError",
    "Trial",
    "UnavailableError",
    "bench",
    "crf_backward",
    "crf_decode",
    "crf_loss",
    "empty",
    "figures",
    "layernorm",
    "layernorm_backward",
    "lstm",
    "lstm_backward",
    "matches",
    "matmul",
    "maxout",
    "maxout_backward",
    "no_transfers",
    "peers",
    "profile",
    "race",
    "random",
    "reference",
    "softmax",
    "softmax_backward",
    "span",
    "stream",
    "to_device",
    "tune",
]


if "IPython" in sys.modules and (_shell := sys.modules["IPython"].get_ipython()):
    load_ipython_extension(_shell)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'gpukit' has no attribute {name!r}")
    module = importlib.import_module(_LAZY[name])
    return module if module.__name__ == f"gpukit.{name}" else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
