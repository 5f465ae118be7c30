"""A digest of compiled code that is the same wherever and whenever it was built."""

import hashlib
import re
import struct
from collections.abc import Iterator
from pathlib import Path

# These sections describe the build. The fat binary is left out since we have its cubins.
_NOT_CODE = re.compile(rb"\.(comment|note|nv_fatbin|nvFatBin|nv_debug|debug)|\.rela?\.(nv_)?debug")
# nvcc puts a digest of the source's path into the names of things that are private to a file.
_OF_THE_PATH = re.compile(rb"[0-9a-f]{8}_\d+_unit_cu_\w{8}(_\d+)?")
_SYMBOL_TABLE = 2
_NO_BITS = 8


def digest(objects: list[Path]) -> str:
    whole = hashlib.sha256()
    for path in objects:
        for name, content in _sections(path.read_bytes()):
            if not _NOT_CODE.match(name):
                whole.update(_OF_THE_PATH.sub(b"", name + content))
    return whole.hexdigest()


def _sections(elf: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and the content of each section of a 64-bit ELF file."""
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    step, count, of_names = struct.unpack_from("<3H", elf, 0x3A)
    if count == 0:  # There are too many sections for the header, so the whole file has to do.
        yield b"", elf
        return
    headers = [struct.unpack_from("<II16xQQ", elf, table + n * step) for n in range(count)]
    names = headers[of_names][2]
    for name, kind, start, size in headers:
        content = elf[start : start + size]
        if kind in (_SYMBOL_TABLE, _NO_BITS):  # Symbols hold the size of the fat binary.
            content = str(size).encode()
        yield elf[names + name : elf.index(0, names + name)], content
