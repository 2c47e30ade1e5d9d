"""Link a kernel's ELF object into an image, which can run from the start of any page.

Loading a kernel then needs no LLVM, whose library alone would take 50 MiB. Calls into the C library
go through stubs, which are left blank for `libraries` to fill in.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from . import objects

_STUB_BYTES = 16
# The constants below are ELF relocation types.
_RELATIVE_WORDS = {2, 4, 261}  # These are x86's PC32 and PLT32, and Arm's PREL32.
_ADRP = 275  # This is ADR_PREL_PG_HI21.
_LOAD_64 = 286  # This is LDST64_ABS_LO12_NC.
_BRANCHES = {282, 283}  # These are JUMP26 and CALL26.
# These put an address's low 12 bits into an ADD, or into a load or store that scales its offset.
# Each maps to the log2 of that scale.
_LOW_BITS_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


class Image(NamedTuple):
    """A kernel's code and constants, with every relocation applied."""

    entry: int  # This is the offset of the kernel's entry in `code`.
    stubs: dict[str, int]  # These are the offsets of the stubs, by the name of their function.
    code: bytes


def link(code: bytes, entry: str) -> Image:
    """Lay out an object's sections and stubs, and apply its relocations. `entry` is a symbol."""
    image = bytearray()
    starts: dict[int, int] = {}  # This maps a section's number to its offset in the image.
    stubs: dict[str, int] = {}

    def append(alignment: int, content: bytes) -> int:
        image.extend(bytes(-len(image) % alignment) + content)
        return len(image) - len(content)

    for number, alignment, content in objects.loaded_sections(code):
        starts[number] = append(alignment, content)
    for name in sorted(objects.undefined_symbols(code)):
        stubs[name] = append(_STUB_BYTES, bytes(_STUB_BYTES))

    def address(symbol: objects.Symbol) -> int:
        return starts[symbol.section] + symbol.offset if symbol.section else stubs[symbol.name]

    for section, offset, kind, symbol, addend in objects.relocations(code):
        if section in starts:
            place = starts[section] + offset
            (word,) = struct.unpack_from("<I", image, place)
            word = _relocated(word, kind, place, address(symbol) + addend)
            struct.pack_into("<I", image, place, word)
    (start,) = (address(symbol) for symbol in objects.symbols(code) if symbol.name == entry)
    return Image(start, stubs, bytes(image))


def stub(architecture: str, place: int, slot: int) -> bytes:
    """Return the code for address `place` that jumps through the GOT entry at `slot`."""
    if architecture == "x86_64":
        return struct.pack("<Hi", 0x25FF, slot - place - 6)  # jmp [rip + offset], of 6 bytes
    page = _relocated(0x90000010, _ADRP, place, slot)  # adrp x16
    load = _relocated(0xF9400210, _LOAD_64, place, slot)  # ldr x16, [x16]
    return struct.pack("<3I", page, load, 0xD61F0200)  # br x16


def _relocated(word: int, kind: int, place: int, target: int) -> int:
    """Return the 32-bit word at address `place`, changed to refer to address `target`."""
    if kind in _RELATIVE_WORDS:
        return (target - place) % 2**32
    if kind in _BRANCHES:
        return word | ((target - place) >> 2) % 2**26
    if kind == _ADRP:
        pages = (target // objects.PAGE - place // objects.PAGE) % 2**21
        return word | (pages % 4) << 29 | (pages >> 2) << 5  # These fields are immlo and immhi.
    if kind in _LOW_BITS_SHIFTS:
        return word | ((target % objects.PAGE) >> _LOW_BITS_SHIFTS[kind]) << 10
    raise RuntimeError(f"relocation type {kind} is not implemented")
