"""Write an ELF shared library around code that is already linked, with no system linker.

The file's first page has the headers, the symbols, and a global offset table (GOT). A "slot" is one
entry of the GOT, which holds the address of an imported function. That page is mapped writable at
address 0. The code follows, and is mapped executable at CODE_BASE plus its offset in the file. It
calls an imported function through a stub, or PLT entry, which jumps to the address in the slot.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import NamedTuple

from .linking import Image, stub
from .objects import PAGE

CODE_BASE = 0x10000  # This is the largest page size on aarch64.
_CODE = PAGE  # This is the code's offset in the file.
# These are the ELF machine number, and the number of its GLOB_DAT relocation.
_MACHINES = {"x86_64": (62, 6), "aarch64": (183, 1025)}

# These are Elf64_Ehdr and Phdr, Shdr and Sym, and Rela and Dyn.
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBxHQQ")
_RELOCATION, _TAG = struct.Struct("<QII8x"), struct.Struct("<QQ")
_SHARED_OBJECT, _GLOBAL_FUNCTION = 3, 0x12
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_EXECUTE, _READ_WRITE = 5, 6
_PROGBITS, _STRTAB, _DYNAMIC, _DYNSYM = 1, 3, 6, 11
_WRITABLE, _LOADED, _EXECUTABLE = 1, 2, 4
_DT_NULL, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = 0, 4, 5, 6, 10, 11
_DT_RELA, _DT_RELASZ, _DT_RELAENT = 7, 8, 9
# Only debuggers and profilers read sections. They are numbered from 1.
_SECTION_NAMES = ".text", ".dynstr", ".dynsym", ".dynamic"
_TEXT, _STRINGS = 1, 2
_FIRST_SLOT = _HEADER.size + 4 * _SEGMENT.size  # The GOT follows the four program headers.


class _Extent(NamedTuple):
    """Some bytes of the first page, where an offset in the file is also an address."""

    start: int
    size: int


def slots(image: Image) -> dict[str, int]:
    """Return the address of each imported function's GOT entry, relative to the library's base."""
    return {name: _FIRST_SLOT + 8 * number for number, name in enumerate(image.stubs)}


def address(offset: int) -> int:
    """Return the address of an offset in the image's code, relative to the library's base."""
    return CODE_BASE + _CODE + offset


def shared_library(
    architecture: str, image: Image, exports: Mapping[str, range], fills_slots: bool
) -> bytes:
    """Return the library's file. `exports` gives each symbol's range in the image's code.

    With `fills_slots`, the system's loader fills the slots. Otherwise whoever loads the library
    must.
    """
    machine, slot_relocation = _MACHINES[architecture]
    code = bytearray(image.code)
    slot_addresses = slots(image)
    for name, offset in image.stubs.items():
        jump = stub(architecture, address(offset), slot_addresses[name])
        code[offset : offset + len(jump)] = jump

    imports = list(image.stubs) if fills_slots else []
    strings = "\0".join(["", *_SECTION_NAMES, *imports, *exports, ""]).encode()

    def name_offset(name: str) -> int:
        return strings.index(f"\0{name}\0".encode()) + 1

    symbols = [bytes(_SYMBOL.size)]
    symbols += (_SYMBOL.pack(name_offset(name), _GLOBAL_FUNCTION, 0, 0, 0) for name in imports)
    for name, span in exports.items():
        symbols.append(
            _SYMBOL.pack(name_offset(name), _GLOBAL_FUNCTION, _TEXT, address(span.start), len(span))
        )
    relocations = [
        _RELOCATION.pack(slot_addresses[name], slot_relocation, symbol)
        for symbol, name in enumerate(imports, 1)
    ]
    # The hash table has one bucket, whose chain runs from the last symbol down to the first.
    chains = (1, len(symbols), len(symbols) - 1, 0, *range(len(symbols) - 1))

    head = bytearray(_FIRST_SLOT + 8 * len(slot_addresses))

    def add(content: bytes) -> _Extent:
        """Append to the first page, at a multiple of 8 bytes."""
        head.extend(bytes(-len(head) % 8) + content)
        return _Extent(len(head) - len(content), len(content))

    names = add(strings)
    table = add(b"".join(symbols))
    relocation_table = add(b"".join(relocations))
    tags = {
        _DT_HASH: add(struct.pack(f"<{len(chains)}I", *chains)).start,
        _DT_STRTAB: names.start,
        _DT_STRSZ: names.size,
        _DT_SYMTAB: table.start,
        _DT_SYMENT: _SYMBOL.size,
        _DT_RELA: relocation_table.start,
        _DT_RELASZ: relocation_table.size,
        _DT_RELAENT: _RELOCATION.size,
        _DT_NULL: 0,
    }
    dynamic = add(b"".join(_TAG.pack(*tag) for tag in tags.items()))
    # The fields are the type, flags, address, offset, size, link, info, alignment and entry size.
    sections = [
        (_PROGBITS, _LOADED | _EXECUTABLE, address(0), _CODE, len(code), 0, 0, PAGE, 0),
        (_STRTAB, _LOADED, names.start, *names, 0, 0, 1, 0),
        (_DYNSYM, _LOADED, table.start, *table, _STRINGS, 1, 8, _SYMBOL.size),
        (_DYNAMIC, _LOADED | _WRITABLE, dynamic.start, *dynamic, _STRINGS, 0, 8, _TAG.size),
    ]
    described = (
        _SECTION.pack(name_offset(n), *fields) for n, fields in zip(_SECTION_NAMES, sections)
    )
    first_section, _ = add(bytes(_SECTION.size) + b"".join(described))
    if len(head) > _CODE:
        raise RuntimeError("a library's names do not fit before its code")

    # The fields are the type, access, offset, address, size and alignment.
    segments = [
        _segment(_PT_LOAD, _READ_WRITE, 0, 0, len(head), CODE_BASE),
        _segment(_PT_LOAD, _READ_EXECUTE, _CODE, address(0), len(code), CODE_BASE),
        _segment(_PT_DYNAMIC, _READ_WRITE, dynamic.start, *dynamic, 8),
        _segment(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 16),  # The stack is not executable.
    ]
    identity = b"\x7fELF\2\1\1", _SHARED_OBJECT, machine, 1  # ELF64, little-endian, version 1.
    sizes = _HEADER.size, _SEGMENT.size, len(segments), _SECTION.size, 1 + len(sections)
    entry_point = flags = 0
    header = _HEADER.pack(
        *identity, entry_point, _HEADER.size, first_section, flags, *sizes, _STRINGS
    )
    head[:_FIRST_SLOT] = header + b"".join(segments)
    return bytes(head.ljust(_CODE, b"\0") + code)


def _segment(kind: int, access: int, offset: int, start: int, size: int, align: int) -> bytes:
    return _SEGMENT.pack(kind, access, offset, start, start, size, size, align)
