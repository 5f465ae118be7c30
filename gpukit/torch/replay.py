"""Calling an operation of many launches as one graph, when it comes again with the same addresses.

PyTorch's allocator gives a training loop the same addresses each time round. The first call with
given shapes notes what the operation allocates. Later ones allocate that beforehand, so that every
address is known before anything is launched.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gpukit.device.arrays import View, tensor_view
from gpukit.device.current import current
from gpukit.device.tracing import state
from gpukit.torch.bridge import allocating, launch_on, stream_for

_ALIGNMENT = 512
Shape = tuple[int, ...]
Allocator = Callable[[Shape, np.dtype], View]


class _Needs:
    """The results are tensors of their own. One more has cuBLAS's workspace and all scratch."""

    def __init__(self, workspace: list[View], made: list[View], results: Any) -> None:
        self.tensors = [(tuple(each.shape), each.dtype) for each in results]
        numbers = {id(each): n for n, each in enumerate(results)}
        self._parts, scratch = [], sum(view.nbytes for view in workspace)
        for view in made:
            number = numbers.get(id(view.owner), -1)
            self._parts.append((view.shape, view.dtype, number, scratch * (number < 0)))
            scratch += -(-view.nbytes // _ALIGNMENT) * _ALIGNMENT * (number < 0)
        self.tensors.append(((scratch,), torch.uint8))

    def allocator(self, tensors: list[Any]) -> Allocator:
        left = defaultdict(list)
        for shape, dtype, n, offset in reversed(self._parts):
            view = View(tensors[n].data_ptr() + offset, shape, dtype, None, tensors[n])
            left[shape, dtype].append(view)
        return lambda shape, dtype: left[shape, dtype].pop()


@functools.lru_cache(maxsize=1024)
def _known(*signature: Any) -> list[_Needs]:
    return []


def _noting(made: list[View], new: Any) -> Allocator:
    def allocate(shape: Shape, dtype: np.dtype) -> View:
        made.append(allocating(new)(shape, dtype))
        return made[-1]

    return allocate


def call(operation: Callable[..., Any], *arguments: Any) -> Any:
    """All but the last argument are tensors or None, and the first is a tensor."""
    *arrays, option = arguments
    stream, new, device = stream_for(*arrays), arrays[0].new_empty, current()
    described = [a if a is None else (a.shape, a.stride(), a.dtype) for a in arrays]
    known = _known(operation, option, device.limits, *described)

    def launches() -> None:
        state.allocator = needs.allocator(tensors) if needs else _noting(made, new)
        results[:] = operation(*(a if a is None else tensor_view(a) for a in arrays), option)

    if needs := known[0] if known else None:
        *results, scratch = tensors = [new(shape, dtype=dtype) for shape, dtype in needs.tensors]
        key = needs, *[a if a is None else a.data_ptr() for a in (*arrays, *tensors)]
        launch_on(
            stream,
            lambda shape, dtype: View(scratch.data_ptr(), shape, dtype, None, scratch),
            device.replay,
            key,
            launches,
        )
    else:
        results, workspace, made = [], list[View](), list[View]()
        launch_on(stream, _noting(workspace, new), device.replay, object(), launches)
        known.append(_Needs(workspace, made, results))
    return tuple(results)
