"""Evaluating a piecewise-linear table on vectors of int16, with each tier's instructions.

`numerics.piecewise_linear` packs the table. A segment is one linear piece. It has a start, which is
the value at its left end, and a rise from there to its right end.
"""

from ..core.elements import INT16, INT32, UINT8, UINT16, UINT32, UINT64
from .arm_multipliers import neon
from .portable import Isa
from .vector import Pointer, Value, call, concatenate, minimum, scalar, select


def widening_multiply(isa: Isa, value: Value, gain: Value) -> Value:
    """Multiply int16s by a scalar of 0 to 2**15 - 1, into int32s. Arm uses smull."""
    if isa.tier.is_arm and value.lanes % 4 == 0:
        name, gains = "llvm.aarch64.neon.smull.v4i32", gain.astype(INT16).splat(4)
        return concatenate([call(name, INT32, 4, four, gains) for four in value.pieces(4)])
    # The mask changes no gain, but shows LLVM that both factors fit 16 bits.
    return value.astype(INT32) * (gain.astype(INT32) & 0x7FFF)  # type: ignore[no-any-return]


def saturated_positions(isa: Isa, value: Value) -> Value:
    """Saturate uint32s to uint16. Arm uses uqxtn."""
    if isa.tier.is_arm and value.lanes % 4 == 0:
        name = "llvm.aarch64.neon.uqxtn.v4i16"
        return concatenate([call(name, UINT16, 4, four) for four in value.pieces(4)])
    return minimum(value, 0xFFFF).astype(UINT16)


def find_segments(isa: Isa, table: Pointer, count: int, positions: Value) -> tuple[Value, Value]:
    """Return the start and the rise of the segment that each uint16 position lies in.

    The `count` segments share the range of uint16 equally, and `count` is a power of two from 64
    up. AVX-512 uses vpermi2w, AVX2 uses vpgatherdd, and other tiers use scalar loads.
    """
    index_bits = count.bit_length() - 1
    fraction_bits = 16 - index_bits
    indices = (positions >> fraction_bits).view(INT16)
    pairs = table.view(UINT32)
    if "+avx512bw" in isa.tier.features and indices.lanes % 32 == 0:
        # After its 2 * count int16s of pairs, the table has all the starts and then all the rises.
        starts, rises = (
            concatenate([_permute(table + at * count, count, p) for p in indices.pieces(32)])
            for at in (2, 3)
        )
    elif "+avx2" in isa.tier.features and indices.lanes % 16 == 0:
        starts, rises = map(concatenate, zip(*(_gather(pairs, p) for p in indices.pieces(16))))
    else:
        if indices.lanes % 4 == 0:
            words = positions.view(UINT64)
            loaded = [_load_four(pairs, words[at], fraction_bits) for at in range(words.lanes)]
        else:
            loaded = [(pairs + indices[lane]).load(1) for lane in range(indices.lanes)]
        halves = concatenate([part.view(INT16) for part in loaded])
        starts, rises = halves[::2], halves[1::2]
    return starts, rises


def _load_four(pairs: Pointer, positions: Value, fraction_bits: int) -> Value:
    """Load the (start, rise) pairs for the four positions in a 64-bit word.

    It works in general registers, which leaves the vector pipes to the arithmetic.
    """
    word, mask = positions.opaque("r"), 0xFFFF >> fraction_bits
    indices = [(word >> at + fraction_bits & mask).opaque("r") for at in range(0, 64, 16)]
    loaded = [pairs[index].astype(UINT64) for index in indices]
    joined = [(low | high << 32).opaque("r") for low, high in zip(loaded[::2], loaded[1::2])]
    return concatenate([part.splat(1) for part in joined])


def _gather(pairs: Pointer, indices: Value) -> list[Value]:
    """Return the starts and the rises for 16 indices.

    It gathers the even lanes and then the odd ones, so nothing crosses between a register's halves.
    """
    name = "llvm.x86.avx2.gather.d.d.256"
    zeros = scalar(0, INT32).splat(8)
    all_lanes = scalar(-1, INT32).splat(8)
    words = indices.view(UINT32)
    table = pairs.view(UINT8)
    pair_bytes = scalar(4, UINT8)
    even, odd = (
        call(name, UINT32, 8, zeros, table, part, all_lanes, pair_bytes)
        for part in (words & 0xFFFF, words >> 16)
    )
    order = [lane + 16 * (lane % 2) for lane in range(16)]
    halves = (even, odd << 16), (even >> 16, odd)
    return [low.view(INT16).shuffle(order, high.view(INT16)) for low, high in halves]


def _permute(entries: Pointer, count: int, indices: Value) -> Value:
    """Return entries[indices]. vpermi2w chooses among 64, and the higher bits among its results."""
    if count == 64:
        operands = entries.load(32), indices, (entries + 32).load(32)
        return call("llvm.x86.avx512.vpermi2var.hi.512", INT16, 32, *operands)  # type: ignore[no-any-return]
    lower, upper = (_permute(entries + at, count // 2, indices) for at in (0, count // 2))
    return select((indices & count // 2).equals(0), lower, upper)  # type: ignore[no-any-return]


def part_of_rise(isa: Isa, rises: Value, fractions: Value, rounds: bool) -> Value:
    """Multiply rises by Q15 fractions that are not negative, rounding half up or else down.

    To round down, the rises must fit in 15 bits. Arm then uses sqdmulh, and x86 pmulhw.
    """
    if rounds:
        return isa.high_multiply_shorts(rises, fractions)
    if isa.tier.is_arm and rises.lanes % 8 == 0:
        pairs = zip(rises.pieces(8), fractions.pieces(8))
        return concatenate([neon("sqdmulh.v8i16", pair[0], *pair) for pair in pairs])
    return ((rises * 2).astype(INT32) * fractions.astype(INT32) >> 16).astype(INT16)
