"""Looking bytes up in a table of 256, which `steps.lookup` packed."""

from __future__ import annotations

from ..core.elements import INT8, UINT8
from .portable import Isa
from .vector import Pointer, Value, call, select

_WORDS_START = 256 + 16 * 32


class ByteTable:
    """Making one loads what stays in registers."""

    def __init__(self, isa: Isa, table: Pointer) -> None:
        self.isa, self.table, self.loaded = isa, table, isa.load_table(table)

    @staticmethod
    def lanes(isa: Isa) -> int:
        """How many bytes it does best at a time."""
        return isa.table_lanes

    def __call__(self, indices: Value) -> Value:
        return self.isa.look_up(indices, self.table, self.loaded)


class WordPermutes(ByteTable):
    """AVX-512 need not have permutes of bytes. So a word holds the entries for both values of an
    index's top bit, and four registers hold them all."""

    def __init__(self, isa: Isa, table: Pointer) -> None:
        super().__init__(isa, table)
        words = (table + _WORDS_START).view("uint16")
        self.words = [(words + start).load(32) for start in range(0, 128, 32)]

    @staticmethod
    def lanes(isa: Isa) -> int:
        return 64

    def _pairs(self, indices: Value) -> Value:
        low, high = (
            call("llvm.x86.avx512.vpermi2var.hi.512", "uint16", 32, first, indices, second)
            for first, second in (self.words[:2], self.words[2:])
        )
        return select((indices & 64).differs(0), high, low)  # type: ignore[no-any-return]

    def __call__(self, indices: Value) -> Value:
        if indices.lanes != 64:
            return super().__call__(indices)
        words = indices.view("uint16")
        even, odd = self._pairs(words), self._pairs(words >> 8)
        low, high = even & 0xFF | odd << 8, even >> 8 | odd & 0xFF00
        return select(indices.view(INT8) < 0, high.view(UINT8), low.view(UINT8))  # type: ignore[no-any-return]


def byte_table(isa: Isa) -> type[ByteTable]:
    return WordPermutes if "+avx512bw" in isa.tier.features else ByteTable
