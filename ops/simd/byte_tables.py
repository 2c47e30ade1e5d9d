"""Looking bytes up in a table of 256 entries, with each tier's shuffle instructions.

`compute.lut` packs the table in four forms, one after the other:

- The 256 entries as they are.
- 16 rows of 16 differences for `RowShuffles`, each row twice. Row r of the table is xored with row
  r - 1, and each of the last eight results then with the result eight rows before it.
- 128 words for `WordPermutes`. Word i has entry i in its low byte, and entry i + 128 above that.
- The window for `RegisterLookups`. It has the `span` entries from index `first` on, modulo 256,
  each xored with the one value that all other entries have. With no `first` it is the table.
"""

from __future__ import annotations

import operator

from ..core.elements import INT8, UINT8
from .arm_multipliers import neon
from .loops import pairwise
from .portable import Isa
from .vector import Pointer, Value, call, concatenate, math, scalar, select

_ROWS_START = 256
_WORDS_START = _ROWS_START + 16 * 32
_WINDOW_START = _WORDS_START + 256


def look_up_lanes(table: Pointer, indices: Value) -> Value:
    """Return table[indices], with a load for each lane."""
    return concatenate([(table + indices[lane]).load(1) for lane in range(indices.lanes)])


class ByteTable:
    """A callable that looks up a vector of 1 or of `lanes` uint8s. This default takes only 1.

    The constructor loads whatever stays in registers, so a kernel makes one before its loop.
    `span` and `first` describe the window, which only Arm's tables use.
    """

    lanes = 1

    def __init__(self, table: Pointer, span: int, first: Value | None) -> None:
        self.table = table

    def __call__(self, indices: Value) -> Value:
        if indices.lanes == 1:
            return look_up_lanes(self.table, indices)
        return self._look_up(indices)

    def _look_up(self, indices: Value) -> Value:
        raise NotImplementedError


class RowShuffles(ByteTable):
    """AVX2's vpshufb, on each of the table's 16 rows in turn.

    vpshufb gives zero for a negative index. As the index steps down by 16, it therefore lets a run
    of rows through, and the xor of their packed differences is the entry.
    """

    lanes = 32

    def _look_up(self, indices: Value) -> Value:
        index = indices.view(INT8)
        result = scalar(0, UINT8)
        for row in range(16):
            entries = (self.table + _ROWS_START + 32 * row).load(32)
            result ^= call("llvm.x86.avx2.pshuf.b", UINT8, 32, entries, index)
            # The first eight steps wrap. The others saturate, so a negative index stays negative.
            index = index - 16 if row < 8 else math("ssub.sat", index, 16)
        return result


class BytePermutes(ByteTable):
    """AVX-512's vpermi2b, which chooses among 128 entries. The top bit picks one of two results."""

    lanes = 64

    def __init__(self, table: Pointer, span: int, first: Value | None) -> None:
        super().__init__(table, span, first)
        self.entries = [(table + start).load(64) for start in range(0, 256, 64)]

    def _look_up(self, indices: Value) -> Value:
        low, high = (
            call("llvm.x86.avx512.vpermi2var.qi.512", UINT8, 64, first, indices, second)
            for first, second in (self.entries[:2], self.entries[2:])
        )
        return select(indices.view(INT8) < 0, high, low)  # type: ignore[no-any-return]


class WordPermutes(ByteTable):
    """vpermi2w, for AVX-512 without permutes of bytes.

    A word holds the entries for both values of an index's top bit, so four registers hold them all.
    """

    lanes = 64

    def __init__(self, table: Pointer, span: int, first: Value | None) -> None:
        super().__init__(table, span, first)
        words = (table + _WORDS_START).view("uint16")
        self.words = [(words + start).load(32) for start in range(0, 128, 32)]

    def _pairs(self, indices: Value) -> Value:
        """Return the word for the low seven bits of each 16-bit index."""
        low, high = (
            call("llvm.x86.avx512.vpermi2var.hi.512", "uint16", 32, first, indices, second)
            for first, second in (self.words[:2], self.words[2:])
        )
        return select((indices & 64).differs(0), high, low)  # type: ignore[no-any-return]

    def _look_up(self, indices: Value) -> Value:
        words = indices.view("uint16")
        even, odd = self._pairs(words), self._pairs(words >> 8)
        low, high = even & 0xFF | odd << 8, even >> 8 | odd & 0xFF00
        return select(indices.view(INT8) < 0, high.view(UINT8), low.view(UINT8))  # type: ignore[no-any-return]


class RegisterLookups(ByteTable):
    """NEON's tbl, which takes up to 64 entries at a time.

    tbl gives zero for an index out of range. So only the window is looked up, and an xor with the
    value of all other entries completes the result.
    """

    lanes = 32

    def __init__(self, table: Pointer, span: int, first: Value | None) -> None:
        super().__init__(table, span, first)
        self.loaded = [(table + _WINDOW_START + at).load(16) for at in range(0, span, 16)]
        self.first = scalar(0, UINT8) if first is None else first.astype(UINT8)
        # The entry just before the window has the value that all entries outside it share.
        self.rest = scalar(0, UINT8) if first is None else table[self.first - 1]

    def _by_vector(self, indices: Value) -> Value:
        parts = []
        for at in range(0, len(self.loaded), 4):
            entries, start = self.loaded[at : at + 4], self.first + 16 * at
            parts.append(neon(f"tbl{len(entries)}.v16i8", indices, *entries, indices - start))
        return pairwise(operator.or_, parts) ^ self.rest  # type: ignore[no-any-return]

    def _look_up(self, indices: Value) -> Value:
        return concatenate([*map(self._by_vector, indices.pieces(16))])


class SharedPipes(RegisterLookups):
    """tbl on three registers of indices, and scalar loads for the fourth.

    On the cores of the `neon` tier, tbl keeps both vector pipes busy for a long time. The loads go
    through general registers meanwhile, on pipes that would be idle.
    """

    lanes = 64

    def _by_loads(self, word: Value) -> Value:
        # Without `opaque`, LLVM loads into lanes, which takes the vector pipes after all.
        word = word.opaque("r")
        result = scalar(0, word.dtype)
        for shift in range(0, 64, 8):
            entry = self.table[(word >> shift & 255).opaque("r")]
            result |= entry.astype(word.dtype).opaque("r") << shift
        return result.opaque("r").view(UINT8)

    def _look_up(self, indices: Value) -> Value:
        *vectors, last = indices.pieces(16)
        words = [last.view("uint64")[at] for at in (0, 1)]
        return concatenate([*map(self._by_vector, vectors), *map(self._by_loads, words)])


def byte_table(isa: Isa) -> type[ByteTable]:
    """Return the tier's kind of table."""
    if isa.tier.is_arm:
        return SharedPipes if isa.tier.runs_on_cortex_a53 else RegisterLookups
    if "+avx512vbmi" in isa.tier.features:
        return BytePermutes
    if "+avx512bw" in isa.tier.features:
        return WordPermutes
    return RowShuffles if "+avx2" in isa.tier.features else ByteTable
