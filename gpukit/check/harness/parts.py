"""Taking a result apart into named arrays, whatever holds them."""

import dataclasses
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gpukit.device.arrays import View, dense_strides, is_array, is_tensor, view_of
from gpukit.device.buffers import Buffer, buffers_of, fingerprints, has_plain_memory, is_packed
from gpukit.device.find_arrays import walk

Parts = dict[str, Any]
Signature = dict[str, Any]  # Two results have equal signatures if they have the same bits.
_MAX_DENSE = 2**27  # A larger sparse tensor is compared by its indices and values.


def parts_of(result: Any, name: str = "") -> Parts:
    """Return the arrays in a result, each named by its position or key, as in "0.dx"."""
    if (array := _as_array(result)) is not None:
        return {name: array}
    found: Parts = {}
    for key, member in _members(result):
        found |= parts_of(member, f"{name}.{key}".strip("."))
    return found


def _as_array(thing: Any) -> Any:
    if is_tensor(thing):
        if thing.is_nested or (thing.is_sparse and math.prod(thing.shape) > _MAX_DENSE):
            return None
        if str(thing.dtype) == "torch.complex32":
            return thing.cfloat()
        if thing.is_quantized or has_plain_memory(thing):
            return thing.dequantize() if thing.is_quantized else thing
        return dense if has_plain_memory(dense := thing.detach().to_dense().clone()) else None
    if is_packed(thing):
        return np.asarray(thing)
    if isinstance(thing, str | bytes):
        return np.frombuffer(thing.encode() if isinstance(thing, str) else thing, np.uint8)
    if is_array(thing) or isinstance(thing, np.generic):
        is_text = isinstance(thing, np.ndarray) and thing.dtype.kind in "OSUT"
        return None if is_text or _fields_of(thing) else thing
    if hasattr(type(thing), "toarray") or hasattr(type(thing), "__array__"):
        return _as_array(thing.toarray() if hasattr(thing, "toarray") else np.asarray(thing))
    first = thing
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(first, numbers.Number | np.generic):
        with suppress(ValueError, TypeError), np.errstate(all="ignore"):  # Lists may be uneven.
            values = np.asarray(thing)
            # Python's floats do not say what they were computed in, but their last bits do.
            narrow = values.astype("float32") if type(first) is float else values
            if values.dtype != object:
                return narrow if np.array_equal(narrow, values) else values
    return None


def _fields_of(thing: Any) -> Sequence[str]:
    dtype = (is_array(thing) or isinstance(thing, np.generic)) and getattr(thing, "dtype", None)
    return getattr(dtype, "names", None) or ()


def _field(structs: View, name: str) -> Any:
    if structs.on_host:
        return structs.owner[name]
    fields: Any = structs.dtype.fields
    dtype, offset, *_ = fields[name]
    strides = structs.steps + dense_strides(dtype.shape, dtype.base.itemsize)
    return View(
        structs.ptr + offset, structs.shape + dtype.shape, dtype.base, strides, structs.owner
    )


def _members(thing: Any) -> Iterator[tuple[Any, Any]]:
    if is_tensor(thing):
        if thing.is_nested:
            yield from enumerate(thing.unbind())
        elif thing.is_sparse:
            yield from {
                "indices": thing.coalesce().indices(),
                "values": thing.coalesce().values(),
            }.items()
        elif hasattr(thing, "__tensor_flatten__"):
            yield from ((name, getattr(thing, name)) for name in thing.__tensor_flatten__()[0])
    elif fields := _fields_of(thing):
        yield from ((name, _field(view_of(thing, "its result"), name)) for name in fields)
    elif isinstance(thing, np.ndarray):
        yield from enumerate(thing.reshape(-1).tolist())
    elif isinstance(thing, Mapping):
        yield from thing.items()
    elif isinstance(thing, tuple | list):
        yield from zip(getattr(thing, "_fields", range(len(thing))), thing, strict=True)
    elif isinstance(thing, set | frozenset):
        yield from enumerate(sorted(thing, key=repr))
    elif dataclasses.is_dataclass(thing):
        yield from ((each.name, getattr(thing, each.name)) for each in dataclasses.fields(thing))
    else:
        yield from enumerate(member for _, member in walk(thing) if is_array(member))


def signature_of(parts: Parts) -> Signature:
    views = [view_of(part, "its result") for part in parts.values()]
    marks = zip(parts, views, fingerprints(views), strict=True)
    return {name: (view.shape, view.dtype, fingerprint) for name, view, fingerprint in marks}


def buffers_in(parts: Parts) -> list[Buffer]:
    return buffers_of((f"its result {name}".strip(), part) for name, part in parts.items())
