"""Compiling many cases' kernels on all cores at once, where one by one would take minutes."""

import contextlib
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gpukit.device.arrays import empty
from gpukit.device.current import on_gpu
from gpukit.errors import OutOfMemoryError
from gpukit.ladders.atlas import without_clusters
from gpukit.ops.crf import crf_backward, crf_loss
from gpukit.ops.layernorm import layernorm, layernorm_backward
from gpukit.ops.lstm import lstm, lstm_backward
from gpukit.ops.maxout import maxout, maxout_backward
from gpukit.ops.softmax import softmax, softmax_backward
from gpukit.peers import library

Case = dict[str, Any]
_LIBRARIES = {
    "torch": "torch",
    "torch.compile": "torch._inductor.compile_fx",
    "liger": "liger_kernel.ops",
}


def compile_cases(
    cases: Sequence[Case], no_clusters: Sequence[Case] = (), peers: Sequence[str] = ()
) -> int:
    """Call each case's operation once, on whatever its memory holds, and count the calls."""
    count = _in_parallel(cases, peers)
    return count + int(without_clusters(lambda: _in_parallel(no_clusters, ())))


def _in_parallel(cases: Sequence[Case], peers: Sequence[str]) -> int:
    """Call the cases on up to 16 cores, and return their number.

    Meanwhile this thread imports what the peers need, which takes many seconds too.
    """
    _import(["torch"] if peers else [])  # An operation must never meet it half imported.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads:
        results = threads.map(_call, cases)
        _import(peers)
        return len(list(results))


def _import(peers: Sequence[str]) -> None:
    for name in peers if on_gpu() else ():
        with contextlib.suppress(Exception):  # The peer's own row will say what is amiss.
            library(_LIBRARIES[name])


def _call(case: Case) -> None:
    with contextlib.suppress(OutOfMemoryError):  # The case will be compiled when its turn comes.
        if "hidden" in case:
            _lstm(**case)
        elif "tags" in case:
            _crf(**case)
        else:
            _slices(**case)


def _lstm(batch: int, hidden: int, dtype: str, **_: Any) -> None:
    shapes = [(1, batch, 1), (4 * hidden, 1), (4 * hidden, hidden), (4 * hidden,)]
    found = lstm(*(empty(shape, dtype) for shape in shapes))
    lstm_backward(found.y, found.state)


def _crf(steps: int, batch: int, tags: int) -> None:
    gold = np.zeros((steps, batch), np.int32)
    crf_backward(crf_loss(empty((steps, batch, tags)), gold, empty((tags, tags))).state)


def _slices(operation: str, direction: str, dtype: str, offset: int = 0, **sizes: Any) -> None:
    shape = (sizes["outer"], sizes["length"], sizes["inner"])
    forward = direction == "forward"
    axes = shape if sizes["inner"] > 1 else shape[:2]
    x = empty(math.prod(shape) + offset, dtype)[offset:].reshape(*axes)
    if operation == "softmax" and forward:
        softmax(x, 1)
    elif operation == "softmax":
        softmax_backward(x, softmax(x, 1, out=x), 1)
    elif operation == "layernorm":
        weight = empty(shape[1], dtype)
        if forward:
            layernorm(x, weight, weight)
        else:
            layernorm_backward(x, x, weight)
    else:
        best, which = maxout(x)
        if not forward:
            maxout_backward(empty(best.size + offset, dtype)[offset:], which, shape[1])
