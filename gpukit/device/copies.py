"""A deep copy of arrays, modules and optimizers, in which views still share their memory.

``copy.deepcopy`` does the work, and is told beforehand what each array becomes. Left to itself, it
would separate views, drop a parameter's gradient and unpack cuDNN's flat weights.
"""

import copy
import ctypes
import functools
import inspect
import operator
import sys
import types
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gpukit import processes
from gpukit.device.arrays import host_array, is_array, is_tensor, to_device, view_of
from gpukit.device.buffers import Buffer, has_plain_memory, is_freed, is_jax
from gpukit.device.current import current
from gpukit.device.find_arrays import is_data, is_script, is_used_up_by_reading, walk
from gpukit.device.interface import AddressRange, Allocation
from gpukit.errors import OutOfMemoryError, UsageError

MARGIN = 512  # A tensor's copy has this many spare bytes behind it, where stray writes are sought.
# A view comes with the rest of its allocation, which a stencil may read, unless that is far larger.
_MAX_SURROUNDINGS = 2**24


class Copy(NamedTuple):
    value: Any
    allocations: list[Allocation]  # These have margins that their allocator does not know of.
    twins: dict[int, Any]  # This has each object's copy, under the original's id.


def private_copy(original: Any, widen: bool = False) -> Copy:
    """Copy all the data in ``original``. With ``widen``, floats become float64."""
    current().synchronize()
    things = [thing for _, thing in walk(original)]
    arrays = [thing for thing in things if is_array(thing)]
    memo = {id(thing): thing for thing in things if not (is_array(thing) or _is_copied(thing))}
    memo |= {id(thing): _NoIterator() for thing in things if is_used_up_by_reading(thing)}
    functions = _Functions(things, memo)
    allocations: list[Allocation] = []
    try:
        for script in filter(is_script, things):
            memo |= {} if id(script) in memo else _twins_of_script(script)
        arrays = [array for array in arrays if id(array) not in memo]
        memo |= {id(array): _widened(array) for array in arrays if widen and _has_floats(array)}
        plain = [array for array in arrays if id(array) not in memo and _is_plain(array)]
        for span, members in _overlapping(plain):
            allocations += _copy_together(span, members, memo)
        memo |= {id(array): _copy_alone(array) for array in arrays if id(array) not in memo}
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        raise OutOfMemoryError(f"a copy does not fit on the GPU: {error}".split(". ")[0]) from None
    try:
        value = copy.deepcopy(original, memo)
        functions.complete()
    except Exception as error:  # An object's own way of being copied may raise anything.
        raise UsageError(
            f"gpukit works on a copy, and copy.deepcopy fails with {error!r:.200}. "
            "Leave that object out of args, and let the contenders reach it as closures do."
        ) from error
    for thing in things:
        if memo.get(id(thing), thing) is not thing:
            _complete(thing, memo[id(thing)], memo)
    current().synchronize()
    return Copy(value, allocations, memo)


class _NoIterator(Iterator[Any]):
    def __next__(self) -> Any:
        raise UsageError(
            "A contender reads an iterator among args, which would use it up. "
            "Take a batch from it, and give that in its place."
        )


class _Functions:
    """This makes each function follow the objects that are copied, as a method does.

    After ``model.forward = torch.compile(model.forward)``, a copy would otherwise run the original.
    """

    def __init__(self, things: list[Any], memo: dict[int, Any]) -> None:
        self._memo = memo
        self._copied = {id(each) for each in things if type(each) is not tuple} - memo.keys()
        self._seen: set[int] = set()
        self._unset: list[tuple[Any, str, Any]] = []  # Each attribute waits for an object's copy.
        for thing in things:
            self._follows(thing)

    def _follows(self, thing: Any) -> bool:
        if type(thing) is dict and thing and {*map(id, thing)} <= self._copied:
            return True  # A hook looks up each weight's name or optimizer in such a table.
        if type(thing) is not types.FunctionType:
            return id(thing.__self__ if type(thing) is types.MethodType else thing) in self._copied
        if id(thing) not in self._seen:
            self._seen.add(id(thing))
            cells = tuple(map(self._cell_for, thing.__closure__ or ()))
            if any(map(operator.is_not, cells, thing.__closure__ or ())):
                parts = thing.__code__, thing.__globals__, None, thing.__defaults__, cells
                self._memo[id(thing)] = twin = types.FunctionType(*parts)
                twin.__kwdefaults__, twin.__dict__ = thing.__kwdefaults__, dict(vars(thing))
                self._unset += [
                    (twin, *pair) for pair in vars(thing).items() if self._follows(pair[1])
                ]
        return self._memo.get(id(thing), thing) is not thing

    def _cell_for(self, cell: types.CellType) -> types.CellType:
        with suppress(ValueError):  # The variable has no value yet.
            if self._follows(cell.cell_contents):
                self._unset.append((twin := types.CellType(), "cell_contents", cell.cell_contents))
                return twin
        return cell

    def complete(self) -> None:
        for holder, name, contents in self._unset:
            setattr(holder, name, copy.deepcopy(contents, self._memo))


def _twins_of_script(script: Any) -> dict[int, Any]:
    """A scripted module copies its own tensors, as results of an operation and not as leaves."""
    twin = copy.deepcopy(script)
    mine, theirs = (
        [*each.modules(), *each.buffers(), *each.parameters()] for each in (script, twin)
    )
    for original, parameter in zip(script.parameters(), twin.parameters(), strict=True):
        parameter.detach_().requires_grad_(original.requires_grad)
    return dict(zip(map(id, mine), theirs, strict=True))


def _is_copied(thing: Any) -> bool:
    """Kernels, streams and locks are passed on as they are. A method must follow its object."""
    return is_data(thing) or isinstance(thing, types.MethodType | functools.partial)


def _is_plain(array: Any) -> bool:
    """Say whether we know how to make an array of its type over memory of our choice."""
    if is_tensor(array):
        torch = sys.modules["torch"]
        is_known = type(array).__deepcopy__ is torch.Tensor.__deepcopy__
        is_known = is_known or type(array) is torch.nn.Parameter
        is_known = is_known and has_plain_memory(array) and not (array.is_conj() or array.is_neg())
    else:
        is_numpy = type(array) in (np.ndarray, np.memmap)
        is_known = is_numpy or _is_cupy(array) or hasattr(array, "gpudata")
    return is_known and has_plain_memory(array) and not (0 in array.shape or is_freed(array))


def _is_cupy(array: Any) -> bool:
    return type(array).__module__.startswith("cupy")


def _has_floats(array: Any) -> bool:
    """Scalars stay as they are, as an optimizer's step must, and so do floats of eight bits."""
    if not (_is_plain(array) and array.shape):
        return False
    buffer = Buffer(array, "an argument")
    return buffer.holds_floats and buffer.view.dtype.itemsize > 1


def _widened(array: Any) -> Any:
    if is_tensor(array):
        torch = sys.modules["torch"]
        return _like(
            array, array.detach().to(torch.promote_types(array.dtype, torch.float64), copy=True)
        )
    dtype = complex if array.dtype.kind == "c" else float
    if hasattr(array, "gpudata"):
        return to_device(Buffer(array, "an argument").read().astype(dtype))
    return array.astype(dtype)


def _copy_alone(array: Any) -> Any:
    if is_tensor(array):
        if sys.modules["torch"].nn.parameter.is_lazy(array):
            return type(array)(array.requires_grad, array.data.device, array.data.dtype)
        if array.is_leaf and str(array.layout) == "torch.strided" and not array.is_nested:
            return copy.deepcopy(array)
        return _like(array, array.detach().clone())
    return array.copy() if isinstance(array, np.ndarray) or is_jax(array) else array


def _like(tensor: Any, values: Any) -> Any:
    if type(tensor) is (parameter := sys.modules["torch"].nn.Parameter):
        return parameter(values, tensor.requires_grad)
    if type(values) is not type(tensor):
        return values._make_subclass(type(tensor), values, tensor.requires_grad)
    return values.requires_grad_(tensor.requires_grad)


def allocation_of(array: Any) -> AddressRange:
    if is_tensor(array):
        storage = array.untyped_storage()
        return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    while is_array(base := getattr(array, "base", None)) and has_plain_memory(base):
        array = base
    return Buffer(array, "an argument").span


def _overlapping(arrays: list[Any]) -> list[tuple[AddressRange, list[Any]]]:
    """Return the stretches of memory to copy, each with the arrays that lie in it."""
    spans = [(allocation_of(array), Buffer(array, "an argument").span) for array in arrays]
    used: Counter[AddressRange] = Counter()
    for whole, (low, high) in spans:
        used[whole] += high - low
    chosen = [
        whole if whole[1] - whole[0] <= 2 * used[whole] + _MAX_SURROUNDINGS else own
        for whole, own in spans
    ]
    groups: list[tuple[AddressRange, list[Any]]] = []
    for (low, high), array in sorted(zip(chosen, arrays, strict=True), key=lambda pair: pair[0]):
        if groups and low < groups[-1][0][1]:
            (start, end), members = groups.pop()
            groups.append(((start, max(end, high)), [*members, array]))
        else:
            groups.append(((low, high), [array]))
    return groups


def _copy_together(
    span: AddressRange, members: list[Any], memo: dict[int, Any]
) -> list[Allocation]:
    """Copy one stretch of memory, at the same alignment, and make each array over the copy."""
    low, high = span
    on_host = view_of(members[0], "an argument").on_host
    lead = low % (16 if on_host or current().emulated else 256)
    size = lead + high - low
    margin = 0
    if tensor := [each for each in members if is_tensor(each)][:1]:
        torch = sys.modules["torch"]
        margin = 0 if on_host or processes.under_sanitizer() else MARGIN
        pinned = on_host and torch.cuda.is_initialized() and tensor[0].is_pinned()
        block = torch.empty(
            size + margin, dtype=torch.uint8, device=tensor[0].device, pin_memory=pinned
        )
    elif on_host:
        block = np.empty(size, np.uint8)
    else:
        block = current().allocate((size,), np.dtype("uint8"))
    start = Buffer(block, "a copy").address
    (ctypes.memmove if on_host else current().copy)(start + lead, low, high - low)
    for array in members:
        buffer = Buffer(array, "an argument")
        memo[id(array)] = _over(block, start, lead + buffer.address - low, array, buffer.strides)
    return [Allocation(start, start + size, 0, margin)] if margin else []


def _over(block: Any, start: int, offset: int, array: Any, strides: tuple[int, ...]) -> Any:
    """Return an array like ``array``, at this offset into the block that begins at ``start``."""
    if is_tensor(array):
        layout = offset // array.element_size(), array.shape, array.stride()
        return _like(
            array, block.new_empty(0, dtype=array.dtype).set_(block.untyped_storage(), *layout)
        )
    if isinstance(array, np.ndarray):
        return host_array(start + offset, array.shape, array.dtype, strides, block)
    if _is_cupy(array):
        cupy = sys.modules["cupy"]
        memory = cupy.cuda.UnownedMemory(start, block.nbytes, block, 0)
        return cupy.ndarray(
            array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, offset), strides
        )
    return current().wrap(start + offset, array.shape, array.dtype, strides, block)


def _complete(original: Any, twin: Any, memo: dict[int, Any]) -> None:
    """Add what ``copy.deepcopy`` leaves out."""
    torch = sys.modules.get("torch")
    if is_tensor(original) and _is_plain(original):
        vars(twin).update(copy.deepcopy(vars(original), memo))
        if original.is_leaf and original.grad is not None:
            grad = copy.deepcopy(original.grad, memo)  # A sparse one has not been widened.
            twin.grad = grad if twin.dtype == original.dtype else grad.to(twin.dtype)
        if original.is_leaf and original.requires_grad:
            for hook in (original._backward_hooks or {}).values():
                twin.register_hook(copy.deepcopy(hook, memo))
            for hook in (original._post_accumulate_grad_hooks or {}).values():
                twin.register_post_accumulate_grad_hook(copy.deepcopy(hook, memo))
    elif isinstance(original, dict) and getattr(original, "__dict__", None) is original:
        twin.__dict__ = twin  # Its items are its attributes.
    elif torch and isinstance(original, torch.optim.Optimizer):
        members = {name: each for name, each in vars(original).items() if name != "step"}
        vars(twin).update(copy.deepcopy(members, memo))
        if "step" in vars(original):  # A scheduler has wrapped it, and looks for these two marks.
            twin.step = functools.partial(type(twin).step, twin)
            twin.step._wrapped_by_lr_sched = twin._opt_called = True
    elif torch and isinstance(original, torch.nn.Module) and original._compiled_call_impl:
        # This is ``module.compile()``, whose options only the compiled function knows.
        compiler = inspect.getclosurevars(original._compiled_call_impl).nonlocals["self"]
        twin._compiled_call_impl = compiler(twin._call_impl)
