"""Read the sections, symbols and relocations of a 64-bit ELF object."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..core.buffers import Array

PAGE = 4096  # ADRP counts pages of this size, whatever the system's page size is.
# These four are the fields that are needed of Elf64_Ehdr, Shdr, Sym and Rela.
_HEADER = np.dtype(
    {"names": ["sections", "count"], "formats": ["uint64", "uint16"], "offsets": [40, 60]}
)
_SECTION = np.dtype(
    {
        "names": ["kind", "flags", "start", "size", "link", "target", "alignment"],
        "formats": ["uint32", "uint64", "uint64", "uint64", "uint32", "uint32", "uint64"],
        "offsets": [4, 8, 24, 32, 40, 44, 48],
        "itemsize": 64,
    }
)
_SYMBOL = struct.Struct("<I2xHQ8x")
_RELOCATION = struct.Struct("<QIIq")
_PROGRAM, _SYMBOL_TABLE, _RELOCATIONS = 1, 2, 4  # These are SHT_PROGBITS, SYMTAB and RELA.
_LOADED, _EXECUTABLE, _MERGING = 2, 4, 0x30  # These are SHF_ALLOC, EXECINSTR and MERGE | STRINGS.
_READ_ONLY = (_LOADED, _LOADED | _EXECUTABLE)
_ADRP_MASK, _ADRP = 0x9F000000, 0x90000000


class Symbol(NamedTuple):
    name: str
    section: int  # It is 0 if the symbol is defined elsewhere.
    offset: int


class Relocation(NamedTuple):
    section: int
    offset: int
    kind: int
    symbol: Symbol
    addend: int


def symbols(code: bytes) -> list[Symbol]:
    sections = _sections(code)
    (table,) = sections[sections["kind"] == _SYMBOL_TABLE]
    names = _content(code, sections[table["link"]])
    return [
        Symbol(names[start : names.index(0, start)].decode(), section, offset)
        for start, section, offset in _SYMBOL.iter_unpack(_content(code, table))
    ]


def undefined_symbols(code: bytes) -> set[str]:
    return {symbol.name for symbol in symbols(code) if symbol.name and not symbol.section}


def loaded_sections(code: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the number, alignment and content of each section that holds code or constants."""
    for number, section in enumerate(_sections(code)):
        flags = int(section["flags"]) & ~_MERGING
        if section["kind"] == _PROGRAM and flags in _READ_ONLY:
            yield number, max(int(section["alignment"]), 1), _content(code, section)


def relocations(code: bytes) -> Iterator[Relocation]:
    sections, table = _sections(code), symbols(code)
    for section in sections[sections["kind"] == _RELOCATIONS]:
        for offset, kind, symbol, addend in _RELOCATION.iter_unpack(_content(code, section)):
            yield Relocation(int(section["target"]), offset, kind, table[symbol], addend)


def instructions(code: bytes) -> list[Array]:
    """Return the 32-bit words of each section of aarch64 code."""
    sections = _sections(code)
    return [np.frombuffer(_content(code, part), "uint32") for part in sections[_is_code(sections)]]


def has_adrp_at_page_end(code: bytes) -> bool:
    """Whether an ADRP lies in the last 8 bytes of a page, if each section starts a page."""
    places = (4 * np.flatnonzero(words & _ADRP_MASK == _ADRP) for words in instructions(code))
    return any((offsets % PAGE >= PAGE - 8).any() for offsets in places)


def _sections(code: bytes) -> Array:
    start, count = np.frombuffer(code, _HEADER, 1).item()
    return np.frombuffer(code, _SECTION, count, start)


def _is_code(sections: Array) -> Array:
    return np.not_equal(sections["flags"] & _EXECUTABLE, 0)


def _content(code: bytes, section: Array) -> bytes:
    return code[int(section["start"]) :][: int(section["size"])]
