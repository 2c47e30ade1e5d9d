"""The little that we read and change in an ELF object."""

import numpy as np

from ..core.model import Array

PAGE = 4096  # as ADRP counts it, whatever the system's is
_HEADER = np.dtype({"names": ["sections", "count"], "formats": ["u8", "u2"], "offsets": [40, 60]})
_SECTION = np.dtype(
    {
        "names": ["kind", "flags", "start", "size", "link", "alignment"],
        "formats": ["u4", "u8", "u8", "u8", "u4", "u8"],
        "offsets": [4, 8, 24, 32, 40, 48],
        "itemsize": 64,
    }
)
_SYMBOL = np.dtype(
    {"names": ["name", "section"], "formats": ["u4", "u2"], "offsets": [0, 6], "itemsize": 24}
)
_SYMBOL_TABLE, _EXECUTABLE = 2, 4
_ADRP_MASK, _ADRP = 0x9F000000, 0x90000000


def undefined_symbols(code: bytes) -> set[str]:
    sections = _sections(code)
    (table,) = sections[sections["kind"] == _SYMBOL_TABLE]
    symbols, names = (_content(code, part) for part in (table, sections[table["link"]]))
    starts = [name for name, section in np.frombuffer(symbols, _SYMBOL).tolist() if not section]
    return {names[start : names.index(0, start)].decode() for start in starts} - {""}


def instructions(code: bytes) -> list[Array]:
    """The words of each section of aarch64 code."""
    sections = _sections(code)
    return [np.frombuffer(_content(code, part), "u4") for part in sections[_is_code(sections)]]


def has_adrp_at_page_end(code: bytes) -> bool:
    places = (4 * np.flatnonzero(words & _ADRP_MASK == _ADRP) for words in instructions(code))
    return any((offsets % PAGE >= PAGE - 8).any() for offsets in places)


def with_page_aligned_code(code: bytes) -> bytes:
    changed = bytearray(code)
    sections = _sections(changed)
    sections["alignment"][_is_code(sections)] = PAGE
    return bytes(changed)


def _sections(code: bytes | bytearray) -> Array:
    start, count = np.frombuffer(code, _HEADER, 1).item()
    return np.frombuffer(code, _SECTION, count, start)


def _is_code(sections: Array) -> Array:
    return np.not_equal(sections["flags"] & _EXECUTABLE, 0)


def _content(code: bytes, section: Array) -> bytes:
    return code[int(section["start"]) :][: int(section["size"])]
