"""Looking bytes up in a table of 256, which `steps.lookup` packed."""

from __future__ import annotations

import operator

from ..core.elements import INT8, UINT8
from .arm import neon
from .loops import pairwise
from .portable import Isa
from .vector import Pointer, Value, call, concatenate, scalar, select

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


class SharedPipes(ByteTable):
    """NEON's lookups keep both vector pipes busy, and leave the others idle. So every fourth
    register's worth goes through general registers meanwhile."""

    @staticmethod
    def lanes(isa: Isa) -> int:
        return 64

    def _by_vector(self, indices: Value) -> Value:
        # tbl gives zero for an index out of range. With an orr it is cheaper than tbx.
        quarters = [
            neon("tbl4.v16i8", indices, *self.loaded[at : at + 4], indices ^ 16 * at)
            for at in range(0, 16, 4)
        ]
        return pairwise(operator.or_, quarters)  # type: ignore[no-any-return]

    def _by_loads(self, word: Value) -> Value:
        # Undisguised, LLVM loads into lanes, which takes the vector pipes after all.
        word, found = word.disguised("r"), scalar(0, word.dtype)
        for shift in range(0, 64, 8):
            entry = self.table[(word >> shift & 255).disguised("r")]
            found |= entry.astype(word.dtype).disguised("r") << shift
        return found.disguised("r").view(UINT8)

    def __call__(self, indices: Value) -> Value:
        if indices.lanes != 64:
            return super().__call__(indices)
        *vectors, last = indices.pieces(16)
        words = [last.view("uint64")[at] for at in (0, 1)]
        return concatenate([*map(self._by_vector, vectors), *map(self._by_loads, words)])


def byte_table(isa: Isa) -> type[ByteTable]:
    if isa.tier.is_arm:
        return SharedPipes
    return WordPermutes if "+avx512bw" in isa.tier.features else ByteTable
