"""A private copy of a Module's shared library, loaded into this process."""

import ctypes
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpukit import files
from gpukit.errors import CompileError

_shared_libraries: dict[str, str] = {}  # This maps each loaded library's name to its digest.


class Export(ctypes.Structure):
    """The struct of the same name in exports.h."""

    _fields_ = (
        ("address", ctypes.c_void_p),
        ("run", ctypes.c_void_p),
        ("count", ctypes.c_longlong),
        ("shape", ctypes.c_longlong * 8),
        ("parameters", ctypes.c_ubyte * (6 * 128)),
    )


class Library:
    """A built module. It is loaded from a file of its own, so it shares no variable with others."""

    def __init__(
        self,
        binary: bytes,
        names: list[str],
        missing: list[str],
        linked: dict[Path, str],
        machine_code: tuple[Path | None, str],
    ) -> None:
        self.linked = linked
        self.machine_code = machine_code
        for path, digest in linked.items():
            if ".so" in path.suffixes:
                _require_first_of_its_name(path, digest)
        with tempfile.NamedTemporaryFile(dir=files.cache_folder("loading"), buffering=0) as copy:
            copy.write(binary)
            try:
                loaded = ctypes.CDLL(copy.name)
            except OSError as error:
                raise CompileError(f"the module does not load: {error}") from None
        exports = (Export * len(names))()
        loaded.gpukit_export(exports)
        self.exports = dict(zip(names, exports, strict=True))
        self.missing = missing
        self.used = False
        self._run = loaded.gpukit_run
        self._run.restype = ctypes.c_char_p

    def run(
        self, name: str, arguments: bytes, geometry: Sequence[int], stream: int, uses_cuda: bool
    ) -> tuple[bytes, str]:
        """Call an export. Return its result, and what went wrong if anything did."""
        self.used = True
        result = ctypes.create_string_buffer(4096)
        complaint = self._run(
            *(ctypes.byref(self.exports[name]), arguments, ctypes.c_size_t(len(arguments))),
            *((ctypes.c_uint * 8)(*geometry), ctypes.c_void_p(stream), result, uses_cuda),
        )
        return result.raw, complaint.decode(errors="replace")


def _require_first_of_its_name(path: Path, digest: str) -> None:
    """A process loads one shared library of each name, and would quietly go on using that one."""
    if _shared_libraries.setdefault(path.name, digest) != digest:
        raise CompileError(
            f"another {path.name} is already loaded in this process, and would run in place of "
            "this one: link it statically, or restart Python"
        )
