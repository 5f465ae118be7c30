"""Turning Python arguments into a kernel's parameter block, by the types it declares."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpukit.device.arrays import View, view_of

_MARK = b"gpukit:params:1\0"
_SCALARS = {
    "b": {1: "?"},
    "c": {1: "B"},
    "f": {4: "f", 8: "d"},
    "i": {1: "b", 2: "h", 4: "i", 8: "q"},
    "u": {2: "H", 4: "I", 8: "Q"},
}


class Parameter(NamedTuple):
    pointer: bool
    kind: str  # as NumPy's dtype.kind, "c" for a byte and "V" for a struct
    size: int  # of the value, or of what is pointed to
    alignment: int


class Signature:
    """Read from the table that signature.h leaves in a binary."""

    def __init__(self, name: str, binary: bytes) -> None:
        start = binary.index(_MARK) + len(_MARK)
        (count,) = struct.unpack_from("<H", binary, start)
        rows = struct.iter_unpack("<?cHH", binary[start + 2 : start + 2 + 6 * count])
        self.name = name
        self.parameters = [Parameter(p, kind.decode(), *sizes) for p, kind, *sizes in rows]
        layout = "<"
        for parameter in self.parameters:
            layout += "x" * (-struct.calcsize(layout) % parameter.alignment) + _code(parameter)
        # Takes addresses, numbers and bytes as they are: the fast way, for checked arguments.
        self.pack = struct.Struct(layout).pack

    def convert(self, arguments: Sequence[Any]) -> bytes:
        if len(arguments) != len(self.parameters):
            expected = len(self.parameters)
            raise TypeError(f"{self.name} takes {expected} arguments, not {len(arguments)}")
        pairs = enumerate(zip(arguments, self.parameters, strict=True), start=1)
        return self.pack(*(_value(f"argument {n} of {self.name}", *pair) for n, pair in pairs))


def _code(parameter: Parameter) -> str:
    if parameter.pointer:
        return "Q"
    if parameter.kind == "V":
        return f"{parameter.size}s"
    return _SCALARS[parameter.kind][parameter.size]


def _value(name: str, argument: Any, parameter: Parameter) -> Any:
    if parameter.pointer:
        return 0 if argument is None else _address(name, view_of(argument, name), parameter)
    if parameter.kind == "V":
        raw = argument.tobytes() if hasattr(argument, "tobytes") else argument
        if not isinstance(raw, bytes) or len(raw) != parameter.size:
            raise TypeError(f"{name} is a struct: pass {parameter.size} bytes or a NumPy record")
        return raw
    try:
        struct.pack("<" + _code(parameter), argument)
    except (struct.error, OverflowError) as error:
        raise TypeError(f"{name} must fit {_describe(parameter)}, got {argument!r}") from error
    return argument


def _address(name: str, view: View, parameter: Parameter) -> int:
    if view.on_host:
        raise TypeError(f"{name} must be a device array: see gpukit.to_device")
    if view.strides is not None:
        raise ValueError(f"{name} must be contiguous: a kernel sees only its address")
    declared = (parameter.kind, parameter.size)
    if parameter.kind not in "cV" and (view.dtype.kind, view.dtype.itemsize) != declared:
        raise TypeError(f"{name} points to {_describe(parameter)}, but the array is {view.dtype}")
    return view.ptr


def _describe(parameter: Parameter) -> str:
    names = {"f": "float", "i": "int"}
    bits = 8 * parameter.size
    return "bool" if parameter.kind == "b" else f"{names.get(parameter.kind, 'uint')}{bits}"
