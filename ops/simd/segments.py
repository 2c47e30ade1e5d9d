"""Finding a curve's segments and moving along them, in vectors of int16."""

from ..core.elements import INT16, INT32, UINT8, UINT16, UINT64
from .arm import neon
from .portable import Isa
from .vector import Pointer, Value, call, concatenate, scalar, select


def _has(isa: Isa, feature: str) -> bool:
    return f"+{feature}" in isa.tier.features


def find_segments(isa: Isa, table: Pointer, count: int, indices: Value) -> tuple[Value, Value]:
    """The starts and the rises, in a table of `count` segments that `numerics.curves` packed."""
    if _has(isa, "avx512bw") and indices.lanes % 32 == 0:
        starts, rises = (
            concatenate([_permute(table + at * count, count, p) for p in indices.pieces(32)])
            for at in (2, 3)
        )
        return starts, rises
    pairs = table.view(INT32)
    if _has(isa, "avx2") and indices.lanes % 8 == 0:
        found = concatenate([_gather(pairs, piece) for piece in indices.pieces(8)])
        return found.astype(INT16), (found >> 16).astype(INT16)
    halves = concatenate([(pairs + at).load(1) for at in _scalars(indices, count)]).view(INT16)
    return halves[::2], halves[1::2]


def _scalars(indices: Value, count: int) -> list[Value]:
    """A word at a time, since each move out of a vector takes a turn on its pipes."""
    narrow = indices.astype(UINT8 if count <= 256 else UINT16)
    bits = 8 * narrow.dtype.itemsize
    if narrow.lanes * bits % 64:
        return [narrow[lane] for lane in range(narrow.lanes)]
    words = [word.view(UINT64)[0].disguised("r") for word in narrow.pieces(64 // bits)]
    return [word >> at & (1 << bits) - 1 for word in words for at in range(0, 64, bits)]


def _gather(words: Pointer, indices: Value) -> Value:
    zeros, every = (scalar(bits, INT32).splat(8) for bits in (0, -1))
    operands = zeros, words.view(UINT8), indices.astype(INT32), every, scalar(4, UINT8)
    return call("llvm.x86.avx2.gather.d.d.256", INT32, 8, *operands)  # type: ignore[no-any-return]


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

    def by_register(lanes: int) -> list[tuple[Value, Value]]:
        return list(zip(rises.pieces(lanes), fractions.pieces(lanes)))

    if isa.tier.is_arm and rises.lanes % 8 == 0:
        name = "sqrdmulh.v8i16" if rounds else "sqdmulh.v8i16"
        return concatenate([neon(name, pair[0], *pair) for pair in by_register(8)])
    if not rounds:  # LLVM makes pmulhw of this
        return ((rises * 2).astype(INT32) * fractions.astype(INT32) >> 16).astype(INT16)
    for feature, suffix, lanes in ("avx512bw", ".512", 32), ("avx2", "", 16):
        if _has(isa, feature) and rises.lanes % lanes == 0:
            name = f"llvm.x86.{feature.removesuffix('bw')}.pmul.hr.sw{suffix}"
            return concatenate([call(name, INT16, lanes, *pair) for pair in by_register(lanes)])
    return (rises.astype(INT32) * fractions.astype(INT32) + (1 << 14) >> 15).astype(INT16)
