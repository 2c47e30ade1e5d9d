"""Finding a curve's segments and moving along them, in vectors of int16."""

from ..core.elements import INT16, INT32, UINT8, UINT16, UINT32, UINT64
from .arm import neon
from .portable import Isa
from .vector import Pointer, Value, call, concatenate, minimum, scalar, select


def _has(isa: Isa, feature: str) -> bool:
    return f"+{feature}" in isa.tier.features


def widened_product(isa: Isa, value: Value, gain: Value) -> Value:
    """As int32s, by a scalar of 15 bits."""
    if isa.tier.is_arm and value.lanes % 4 == 0:
        name, gains = "llvm.aarch64.neon.smull.v4i32", gain.astype(INT16).splat(4)
        return concatenate([call(name, INT32, 4, four, gains) for four in value.pieces(4)])
    return value.astype(INT32) * (gain.astype(INT32) & 0x7FFF)  # type: ignore[no-any-return]


def saturated_positions(isa: Isa, value: Value) -> Value:
    """From uint32 to uint16."""
    if isa.tier.is_arm and value.lanes % 4 == 0:
        name = "llvm.aarch64.neon.uqxtn.v4i16"
        return concatenate([call(name, UINT16, 4, four) for four in value.pieces(4)])
    return minimum(value, 0xFFFF).astype(UINT16)


def find_segments(isa: Isa, table: Pointer, count: int, positions: Value) -> tuple[Value, Value]:
    """The starts and the rises. `numerics.curves` packed the segments, which span uint16."""
    fraction_bits = 17 - count.bit_length()  # the bits of a position inside its segment
    indices, pairs = (positions >> fraction_bits).view(INT16), table.view(UINT32)
    if _has(isa, "avx512bw") and indices.lanes % 32 == 0:
        starts, rises = (
            concatenate([_permute(table + at * count, count, p) for p in indices.pieces(32)])
            for at in (2, 3)
        )
    elif _has(isa, "avx2") and indices.lanes % 16 == 0:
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
    """In general registers, a word at a time, which leaves the vector pipes to the arithmetic."""
    word, mask = positions.disguised("r"), 0xFFFF >> fraction_bits
    indices = [(word >> at + fraction_bits & mask).disguised("r") for at in range(0, 64, 16)]
    loaded = [pairs[index].astype(UINT64) for index in indices]
    joined = [(low | high << 32).disguised("r") for low, high in zip(loaded[::2], loaded[1::2])]
    return concatenate([part.splat(1) for part in joined])


def _gather(pairs: Pointer, indices: Value) -> list[Value]:
    """The even lanes and then the odd ones, so that nothing crosses between a register's halves."""
    (zeros, all_lanes), words = (
        (scalar(bits, INT32).splat(8) for bits in (0, -1)),
        indices.view(UINT32),
    )
    name, table, size = "llvm.x86.avx2.gather.d.d.256", pairs.view(UINT8), scalar(4, UINT8)
    even, odd = (
        call(name, UINT32, 8, zeros, table, part, all_lanes, size)
        for part in (words & 0xFFFF, words >> 16)
    )
    order = [lane + 16 * (lane % 2) for lane in range(16)]
    halves = (even, odd << 16), (even >> 16, odd)
    return [low.view(INT16).shuffle(order, high.view(INT16)) for low, high in halves]


def _permute(entries: Pointer, count: int, indices: Value) -> Value:
    """vpermi2w chooses among 64 entries, and the higher bits among its results."""
    if count == 64:
        operands = entries.load(32), indices, (entries + 32).load(32)
        return call("llvm.x86.avx512.vpermi2var.hi.512", INT16, 32, *operands)  # type: ignore[no-any-return]
    lower, upper = (_permute(entries + at, count // 2, indices) for at in (0, count // 2))
    return select((indices & count // 2).equals(0), lower, upper)  # type: ignore[no-any-return]


def part_of_rise(isa: Isa, rises: Value, fractions: Value, rounds: bool) -> Value:
    """Times Q15 fractions that are not negative: rounded half up, or else down.

    To round down, the rises must have a bit to spare.
    """
    if rounds:
        return isa.high_multiply_shorts(rises, fractions)
    if isa.tier.is_arm and rises.lanes % 8 == 0:
        pairs = zip(rises.pieces(8), fractions.pieces(8))
        return concatenate([neon("sqdmulh.v8i16", pair[0], *pair) for pair in pairs])
    return ((rises * 2).astype(INT32) * fractions.astype(INT32) >> 16).astype(INT16)  # pmulhw
