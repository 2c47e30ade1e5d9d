"""Load some bytes as a shared library with one data symbol, and with no file on any disk.

`dlopen` compares its argument with the SONAME of each loaded library before it looks for a file. So
other code in the process can then open the library under that name, even if it is no real path.
"""

from __future__ import annotations

import ctypes
import os
import platform
import struct

_MACHINES = {"x86_64": 62, "aarch64": 183}
_LARGEST_PAGE = 0x10000

# These are Elf64_Ehdr, Phdr, Sym and Dyn.
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHH6x"), struct.Struct("<IIQQQQQQ")
_SYMBOL, _TAG = struct.Struct("<IBxHQQ"), struct.Struct("<QQ")
_SHARED_OBJECT, _GLOBAL_DATA, _READ_WRITE = 3, 0x11, 6
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_DT_SONAME = 14


def load(soname: str, symbol: str, data: bytes) -> None:
    """Load the library for the life of the process. Raises OSError if the system refuses."""
    with open(os.memfd_create("tflite-accel"), "wb") as file:
        file.write(_content(soname, symbol, data))
        file.flush()
        # `dlopen` also knows a library by the path that it came from. The "." keeps this one apart
        # from the paths of other libraries, whose descriptors may get the same number. A debugger
        # would take "self" for itself.
        ctypes.CDLL(f"{os.path.realpath('/proc/self')}/fd/./{file.fileno()}")


def _content(soname: str, symbol: str, data: bytes) -> bytes:
    """Return the file. It is one segment, in which an offset is also an address."""
    content = bytearray(_HEADER.size + 3 * _SEGMENT.size)

    def add(part: bytes) -> int:
        content.extend(bytes(-len(content) % 8) + part)
        return len(content) - len(part)

    names = f"\0{symbol}\0{soname}\0".encode()
    name = section = 1  # Any section but 0 says that the symbol is defined.
    definition = _SYMBOL.pack(name, _GLOBAL_DATA, section, add(data), len(data))
    tags = {
        _DT_HASH: add(struct.pack("<5I", 1, 2, 1, 0, 0)),  # Its one bucket leads to symbol 1 of 2.
        _DT_SYMTAB: add(bytes(_SYMBOL.size) + definition),
        _DT_SYMENT: _SYMBOL.size,
        _DT_STRTAB: add(names),
        _DT_STRSZ: len(names),
        _DT_SONAME: names.index(soname.encode()),
        _DT_NULL: 0,
    }
    dynamic = add(b"".join(_TAG.pack(*tag) for tag in tags.items()))
    segments = [
        _segment(_PT_LOAD, 0, len(content), _LARGEST_PAGE),
        _segment(_PT_DYNAMIC, dynamic, len(content) - dynamic, 8),
        _segment(_PT_GNU_STACK, 0, 0, 16),  # The stack is not executable.
    ]
    identity = b"\x7fELF\2\1\1", _SHARED_OBJECT, _MACHINES[platform.machine()], 1
    entry_point = first_section = flags = 0
    sizes = _HEADER.size, _SEGMENT.size, len(segments)
    header = _HEADER.pack(*identity, entry_point, _HEADER.size, first_section, flags, *sizes)
    header += b"".join(segments)
    return header + content[len(header) :]


def _segment(kind: int, start: int, size: int, alignment: int) -> bytes:
    return _SEGMENT.pack(kind, _READ_WRITE, start, start, start, size, size, alignment)
