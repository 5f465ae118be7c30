"""Turning Python arguments into a block of parameters, by the types that were declared."""

import numbers
import struct
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukit.device.arrays import BFLOAT16, View, view_of
from gpukit.device.current import current
from gpukit.device.ownership import handle_of, this_thread

_MARK = b"gpukit:params:1\0"
_SCALARS = {
    "b": {1: "?"},
    "c": {1: "B"},
    "f": {4: "f", 8: "d"},
    "i": {1: "b", 2: "h", 4: "i", 8: "q"},
    "u": {2: "H", 4: "I", 8: "Q"},
}
# For the letters of signature.h: the element's dtype, and another that holds the same bits.
_ELEMENTS: dict[str, list[Any]] = {
    "H": ["float16", "uint16"],
    "B": [BFLOAT16, "uint16"],
    "F": ["float32", "complex64"],
    "D": ["float64", "complex128"],
    "G": ["uint32"],
}
READ_ONLY = 2
STREAM, CUBLAS, OPAQUE, ERROR, VOID, UNSUPPORTED = "sLOEv?"  # Only a Module's functions have these.


class Parameter(NamedTuple):
    pointer: int  # This is 0 for a value, and READ_ONLY for a pointer to const.
    kind: str  # This is NumPy's dtype.kind, "c" for a byte, "V" for a struct, or a letter above.
    size: int  # A pointer has the size of what it points to.
    alignment: int

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the parameter's elements. Those of a struct are bytes."""
        if self.kind in _ELEMENTS:
            return np.dtype(_ELEMENTS[self.kind][0])
        return np.dtype(_SCALARS.get(self.kind, {}).get(self.size, "B"))

    @property
    def code(self) -> str:
        """The parameter's format in the struct module."""
        return "Q" if self.pointer else _SCALARS.get(self.kind, {}).get(self.size, f"{self.size}s")


def parameters_in(table: bytes) -> list[Parameter]:
    return [
        Parameter(p, kind.decode(), *rest) for p, kind, *rest in struct.iter_unpack("<BcHH", table)
    ]


def declared_in(binary: bytes) -> list[Parameter]:
    """Read from the table that signature.h leaves there."""
    start = binary.index(_MARK) + len(_MARK) + 2
    (count,) = struct.unpack_from("<H", binary, start - 2)
    return parameters_in(binary[start : start + 6 * count])


class Signature:
    def __init__(self, name: str, parameters: list[Parameter], written: Sequence[str] = ()) -> None:
        """``written`` has each parameter as the source declares it, for messages."""
        self.name = name
        self.parameters = parameters
        self._written = written
        layout = "<"
        self.offsets = []
        for parameter in parameters:
            layout += "x" * (-struct.calcsize(layout) % parameter.alignment)
            self.offsets.append(struct.calcsize(layout))
            layout += parameter.code
        # Takes addresses, numbers and bytes as they are: the fast way, for checked arguments.
        self.pack = struct.Struct(layout).pack
        self._labels = [f"argument {n + 1} of {name}" for n in range(len(parameters))]
        for n, text in enumerate(written[: len(parameters)]):
            self._labels[n] += f" ({text})"

    def convert(self, arguments: Sequence[Any], places: Collection[str] = ("device",)) -> bytes:
        """``places`` says where arrays may be: on the device, on the host or both."""
        if len(arguments) != (expected := len(self.parameters)):
            listed = f": {', '.join(self._written)}" if self._written else ""
            raise TypeError(f"{self.name} takes {expected} arguments, not {len(arguments)}{listed}")
        return self.pack(
            *(
                _pointer(*each, places) if each[2].pointer else _value(*each)
                for each in zip(self._labels, arguments, self.parameters, strict=True)
            )
        )


def _value(name: str, argument: Any, parameter: Parameter) -> Any:
    if parameter.kind in _SCALARS:
        try:
            struct.pack("<" + parameter.code, argument)
        except (struct.error, OverflowError) as error:
            raise TypeError(f"{name} must fit {parameter.dtype}, got {argument!r:.60}") from error
        return argument
    raw_bits = isinstance(argument, np.generic) and argument.dtype.kind in "uV"
    if parameter.kind in _ELEMENTS and isinstance(argument, numbers.Real | tuple) and not raw_bits:
        values = np.array(argument).ravel()
        padded = [*values, 1, 1][: max(3, len(values))] if parameter.kind == "G" else values
        with np.errstate(over="ignore"):
            argument = np.array(padded, parameter.dtype)
        if np.isfinite(values.astype(float)).all() and not np.isfinite(argument).all():
            raise TypeError(f"{name} must fit {parameter.dtype}, got {values}")
    raw = argument.tobytes() if hasattr(argument, "tobytes") else argument
    if not isinstance(raw, bytes) or len(raw) != parameter.size:
        raise TypeError(f"{name} is a struct: pass {parameter.size} bytes or a NumPy record")
    return raw


def _pointer(name: str, argument: Any, parameter: Parameter, places: Collection[str]) -> int:
    if parameter.kind == STREAM:
        return this_thread.stream if argument is None else handle_of(argument, name)
    if argument is None:
        return current().cublas_handle() if parameter.kind == CUBLAS else 0
    if parameter.kind in (OPAQUE, CUBLAS) and isinstance(argument, int):
        return argument
    if hasattr(argument, "data_as"):  # An array's .ctypes says that host memory is meant.
        argument = argument._arr
        places = ["host"]
    view = view_of(argument, name, writes=parameter.pointer != READ_ONLY)
    if view.on_host and ("host" not in places or view.owner is not argument):
        wanted = "a device array: see gpukit.to_device" if "device" in places else "a NumPy array"
        raise TypeError(f"{name} must be {wanted}")
    if not view.on_host and "device" not in places:
        raise TypeError(f"{name} must be a NumPy array: this function runs on the CPU alone")
    if view.strides is not None or (view.on_host and not view.owner.flags.c_contiguous):
        raise ValueError(f"{name} must be contiguous: a kernel sees only its address")
    if not _holds(view, parameter):
        raise TypeError(f"{name} points to {parameter.dtype}, but the array is {view.dtype}")
    return view.owner.ctypes.data if view.on_host else view.ptr


def _holds(view: View, parameter: Parameter) -> bool:
    if parameter.kind in _ELEMENTS:  # Structs and bytes say nothing of what they hold.
        return view.dtype in (*_ELEMENTS[parameter.kind], "uint8") or bool(view.dtype.names)
    return parameter.kind not in "bfiu" or view.dtype == parameter.dtype
