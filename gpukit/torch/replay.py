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


class _Needs:
    """The results are tensors of their own. All scratch space is cut from one more."""

    def __init__(self, made: list[View], results: Any) -> None:
        self.tensors = [(tuple(each.shape), each.dtype) for each in results]
        numbers = {id(each): n for n, each in enumerate(results)}
        self._parts, scratch = [], 0
        for view in made:
            number = numbers.get(id(view.owner), -1)
            self._parts.append((view.shape, view.dtype, number, scratch * (number < 0)))
            scratch += -(-view.nbytes // _ALIGNMENT) * _ALIGNMENT * (number < 0)
        self.tensors.append(((scratch,), torch.uint8))

    def allocator(self, tensors: list[Any]) -> Callable[[tuple[int, ...], np.dtype], View]:
        left = defaultdict(list)
        for shape, dtype, n, offset in reversed(self._parts):
            view = View(tensors[n].data_ptr() + offset, shape, dtype, None, tensors[n])
            left[shape, dtype].append(view)
        return lambda shape, dtype: left[shape, dtype].pop()


@functools.lru_cache(maxsize=1024)
def _known(*signature: Any) -> list[_Needs]:
    return []


def call(operation: Callable[..., Any], *arguments: Any) -> Any:
    """All but the last argument are tensors or None, and the first is a tensor."""
    *arrays, option = arguments
    stream, new, device = stream_for(*arrays), arrays[0].new_empty, current()
    described = [a if a is None else (a.shape, a.stride(), a.dtype) for a in arrays]
    known, allocate = _known(operation, option, device.limits, *described), allocating(new)

    def run(key: Any, allocator: Callable[[], Any]) -> None:
        def launches() -> None:
            state.allocator = allocator()
            results[:] = operation(*(a if a is None else tensor_view(a) for a in arrays), option)

        launch_on(stream, allocate, device.replay, key, launches)

    if known:
        *results, _ = tensors = [new(shape, dtype=dtype) for shape, dtype in known[0].tensors]
        addresses = [a if a is None else a.data_ptr() for a in (*arrays, *tensors)]
        run((known[0], *addresses), lambda: known[0].allocator(tensors))
        return tuple(results)

    def noting(shape: tuple[int, ...], dtype: np.dtype) -> View:
        made.append(allocate(shape, dtype))
        return made[-1]

    results, made = [], list[View]()
    run(object(), lambda: noting)
    known.append(_Needs(made, results))
    return tuple(results)
