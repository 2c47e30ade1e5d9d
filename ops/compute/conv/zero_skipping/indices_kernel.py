"""List the places along the depth at which a tile of rows is not all zeros."""

import operator

from ....core.elements import INT8, INT32, INT64, UINT8
from ....simd.arm import neon
from ....simd.loops import pairwise, quotient
from ....simd.portable import Isa
from ....simd.tile import LoopNest, tile
from ....simd.vector import (
    Pointer,
    Value,
    call,
    minimum,
    opaque_table,
    repeat,
    scalar,
    vector,
    when,
)
from ....target.dots import Dot
from .call import (
    COUNT,
    ENTRIES,
    IS_WHOLE,
    LISTED_TOGETHER,
    ROOM,
    ROW_SUM,
    WHOLE_OFFSET,
    ListCall,
    list_bytes,
)

_EACH_BYTE = 0x0101010101010101


class _SetBits:
    """Tables for a mask of 8 bits: the numbers of those that are set, and how many they are."""

    def __init__(self) -> None:
        numbers = [bytes(bit for bit in range(8) if mask >> bit & 1) for mask in range(256)]
        self.numbers = opaque_table([int.from_bytes(each, "little") for each in numbers], INT64)
        self.counts = opaque_table([*map(len, numbers)], UINT8)


def _list_floats(bits: _SetBits, rows: list[Pointer], length: Value, into: Pointer) -> None:
    """By their bits, so that a NaN is listed."""
    lanes = LISTED_TOGETHER[True]

    def iteration(number: Value, count: Value) -> Value:
        loaded = [(row + number * lanes).view(INT32).load(lanes) for row in rows]
        mask = pairwise(operator.or_, loaded).differs(0).as_bits()
        places = bits.numbers[mask] + number * (lanes * _EACH_BYTE)
        (into + ENTRIES + count).view(INT64).store(places)
        return count + bits.counts[mask].astype(INT64)  # type: ignore[no-any-return]

    count = repeat(quotient(length, lanes), iteration, scalar(0, INT64))
    (into.view(INT32) + COUNT).store(count.astype(INT32))


def _masks(first: Value, second: Value) -> list[Value]:
    """Which bytes are not zero, for each half of two registers."""
    weights = vector([1 << lane % 8 for lane in range(16)], UINT8)
    bits = [(-each.differs(0).astype(UINT8)).disguised("w") & weights for each in (first, second)]
    sums = neon("addp.v16i8", first, *bits)
    for _ in range(2):
        sums = neon("addp.v16i8", sums, sums, sums)
    word = sums.view(INT64)[0].disguised("r")
    return [word >> shift & 255 for shift in range(0, 32, 8)]


def _list_bytes(bits: _SetBits, row: Pointer, length: Value, into: Pointer, total: Value) -> Value:
    """The multiplies are signed. So values are negated, and one above 128 is listed in two parts.
    If that makes a list longer than its row, it has the whole row instead.

    Returns the `total` with the row's sum.
    """
    lanes, header = LISTED_TOGETHER[False], into.view(INT32)
    values, places = into + ENTRIES, into + ENTRIES + ROOM

    def levels(number: Value) -> Value:
        loaded = (row + number * lanes).view(UINT8).load(lanes)
        return loaded ^ 128 if row.dtype == INT8 else loaded  # type: ignore[no-any-return]

    def iteration(number: Value, state: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
        count, first_place, sums = state
        whole = levels(number)
        capped = minimum(whole, 128)
        parts = -capped, capped - whole
        for at, mask in enumerate(_masks(*parts)):
            numbers = (bits.numbers + mask).view(UINT8).load(8)
            numbers = numbers | 8 if at % 2 else numbers
            (places + count).store(numbers + first_place)
            (values + count).store(neon("tbl1.v8i8", numbers, parts[at // 2], numbers))
            count += bits.counts[mask].astype(INT64)
        sums += neon("uaddlp.v8i16.v16i8", sums, whole)
        return minimum(count, length + 1), first_place + lanes, sums

    def whole_iteration(number: Value, numbers: Value) -> Value:
        (places + number * lanes).store(numbers)
        (values + number * lanes).store(WHOLE_OFFSET - levels(number))
        return numbers + lanes  # type: ignore[no-any-return]

    iterations = quotient(length, lanes)
    start = scalar(0, INT64), scalar(0, UINT8).splat(8), scalar(0, "uint16").splat(8)
    count, _, sums = repeat(iterations, iteration, start)
    for part in (places, values):  # entries go in pairs
        (part + count).store(scalar(0, UINT8))
    with when(count > length):
        repeat(iterations, whole_iteration, vector(range(lanes), UINT8))
    total += call("llvm.aarch64.neon.uaddlv.i32.v8i16", INT32, 0, sums)
    (header + COUNT).store(minimum(count, length).astype(INT32))
    (header + IS_WHOLE).store((count > length).astype(INT32))
    (header + ROW_SUM).store(total)
    return total


def list_rows(isa: Isa, dot: Dot, height: int) -> LoopNest:
    @tile
    def list_tiles(args: ListCall) -> None:
        bits, tiles = _SetBits(), quotient(args.rows + (height - 1), height)
        slabs = (args.depth + args.slab - 1) / args.slab

        def list_tile(number: Value, _: None) -> None:
            numbers = [minimum(number * height + row, args.rows - 1) for row in range(height)]

            def list_slab(slab: Value, total: Value) -> Value:
                start = slab * args.slab
                rows = [args.source + row * args.source_stride + start for row in numbers]
                length = minimum(args.slab, args.depth - start)
                into = args.lists + (slab * tiles + number) * list_bytes(dot)
                if not dot.is_float:
                    return _list_bytes(bits, rows[0], length, into, total)
                _list_floats(bits, rows, length, into)
                return total

            repeat(slabs, list_slab, scalar(0, INT32))

        repeat(tiles, list_tile)

    def nest(args: ListCall) -> None:
        if args.rows > 0:
            list_tiles(args)

    return nest
