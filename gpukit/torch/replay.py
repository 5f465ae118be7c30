"""Calling an operation of many launches as one graph, when it comes again with the same addresses.

PyTorch's allocator gives a training loop the same addresses each time round. The first call with
given shapes notes what the operation allocates. Later ones allocate that beforehand, so that every
address is known before anything is launched.
"""

import functools
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpukit import digests
from gpukit.device.arrays import View, tensor_view
from gpukit.device.current import current
from gpukit.device.kernel import Builtin
from gpukit.device.ownership import run_on_stream, this_thread
from gpukit.digests import track_reads
from gpukit.torch.bridge import allocating, stream_for

_ALIGNMENT = 512
Shape = tuple[int, ...]
Allocator = Callable[[Shape, np.dtype], View]


class _Needs:
    """What a call allocates: a tensor for each result, and one more for all its scratch space."""

    def __init__(
        self, workspace: list[View], made: list[View], results: Any, built: dict[Path, str]
    ) -> None:
        self._built = built
        self._checked = time.monotonic()
        self.tensors = [(tuple(each.shape), each.dtype) for each in results]
        numbers = {id(each): n for n, each in enumerate(results)}
        self._parts = []
        scratch = sum(view.nbytes for view in workspace)  # cuBLAS's workspace comes first.
        for view in made:
            if id(view.owner) in numbers:
                self._parts.append((view.shape, view.dtype, numbers[id(view.owner)], 0))
            else:
                self._parts.append((view.shape, view.dtype, -1, scratch))
                scratch += -(-view.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.tensors.append(((scratch,), torch.uint8))

    def is_stale(self) -> bool:
        """Say whether a kernel has been edited, which a replay would not notice."""
        now = time.monotonic()
        if now - self._checked < Builtin.edit_check_interval:
            return False
        self._checked = now
        return bool(digests.changed(self._built))

    def allocator(self, tensors: list[Any]) -> Allocator:
        left = defaultdict(list)
        for shape, dtype, n, offset in reversed(self._parts):
            view = View(tensors[n].data_ptr() + offset, shape, dtype, None, tensors[n])
            left[shape, dtype].append(view)
        return lambda shape, dtype: left[shape, dtype].pop()


@functools.lru_cache(maxsize=1024)
def _known(*signature: Any) -> list[_Needs]:
    return []


def _logging_allocator(made: list[View], new: Any) -> Allocator:
    def allocate(shape: Shape, dtype: np.dtype) -> View:
        made.append(allocating(new)(shape, dtype))
        return made[-1]

    return allocate


def call(operation: Callable[..., Any], *arguments: Any) -> Any:
    """Call an operation. Its arguments are a tensor, more tensors or None, and last an option."""
    *arrays, option = arguments
    stream = stream_for(*arrays)
    new = arrays[0].new_empty
    device = current()
    described = [a if a is None else (a.shape, a.stride(), a.dtype) for a in arrays]
    known = _known(operation, option, device.limits, *described)
    if known and known[0].is_stale():
        known.clear()

    def launches() -> None:
        this_thread.allocator = needs.allocator(tensors) if needs else _logging_allocator(made, new)
        results[:] = operation(*(a if a is None else tensor_view(a) for a in arrays), option)

    if needs := known[0] if known else None:
        *results, scratch = tensors = [new(shape, dtype=dtype) for shape, dtype in needs.tensors]
        key = needs, *[a if a is None else a.data_ptr() for a in (*arrays, *tensors)]
        run_on_stream(
            stream,
            lambda shape, dtype: View(scratch.data_ptr(), shape, dtype, None, scratch),
            device.replay,
            key,
            launches,
        )
    else:
        results = []
        workspace: list[View] = []
        made: list[View] = []
        with track_reads() as sources:
            run_on_stream(
                stream, _logging_allocator(workspace, new), device.replay, object(), launches
            )
        known.append(_Needs(workspace, made, results, sources.built))
    return tuple(results)
