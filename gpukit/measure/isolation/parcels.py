"""Carrying a result from a side's process to the race's. An array that is unchanged is not sent."""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpukit.device import transfer
from gpukit.device.arrays import is_array, to_device, view_of
from gpukit.device.buffers import fingerprints
from gpukit.measure.harness.parts import parts_of

Place = tuple[Any, ...]  # These are the positions and keys that lead to one part of a result.


@dataclass
class Parcel:
    values: np.ndarray | None  # None stands for the array that was last sent from this place.
    on_host: bool = False


class Sender:
    def __init__(self) -> None:
        self._sent: dict[Place, Any] = {}

    def pack(self, result: Any) -> Any:
        return _rebuilt(result, self._pack_part)

    def _pack_part(self, place: Place, part: Any) -> Any:
        if isinstance(part, numbers.Number | np.generic | str | None):
            return part
        parts = parts_of(part)
        if list(parts) != [""]:  # The other process may not be able to import its class.
            return {name: self._pack_part((*place, name), each) for name, each in parts.items()}
        view = view_of(parts[""], "its result")
        mark = view.shape, view.dtype, fingerprints([view])
        if self._sent.get(place) == mark:
            return Parcel(None)
        self._sent[place] = mark
        return Parcel(np.array(transfer.to_host(view)), view.on_host)


class Receiver:
    def __init__(self) -> None:
        self._received: dict[Place, Any] = {}

    def unpack(self, packed: Any) -> Any:
        return _rebuilt(packed, self._unpack_part)

    def _unpack_part(self, place: Place, part: Any) -> Any:
        if not isinstance(part, Parcel):
            return part
        if part.values is not None:
            self._received[place] = part.values if part.on_host else to_device(part.values)
        return self._received[place]


def _rebuilt(thing: Any, convert: Callable[[Place, Any], Any], place: Place = ()) -> Any:
    """Containers become plain ones, since the other process cannot import the revision's own."""
    if isinstance(thing, Mapping):
        return {key: _rebuilt(part, convert, (*place, key)) for key, part in thing.items()}
    if isinstance(thing, list | tuple) and not is_array(thing):
        parts = [_rebuilt(part, convert, (*place, index)) for index, part in enumerate(thing)]
        return parts if isinstance(thing, list) else tuple(parts)
    return convert(place, thing)
