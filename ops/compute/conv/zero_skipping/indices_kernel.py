"""Finds the indices along the depth at which a tile of rows is not all zeros.

The kernel loops over tiles, then `kc` blocks, then vectors of inputs. It turns every 8 inputs into
a bit mask, and looks up the indices of the set bits in a table. It stores all 8 bytes of that entry
and advances by the number of set bits, so the loop has no branch on the data.
"""

import operator

from ....core.elements import INT8, INT32, INT64, UINT8
from ....simd.arm_multipliers import neon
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
    CAPACITY,
    COUNT,
    DENSE_OFFSET,
    ENTRIES,
    IS_DENSE,
    ROW_SUM,
    SCAN_LANES,
    FindNonzeroCall,
    index_list_bytes,
)

_FLOAT_LANES, _BYTE_LANES = SCAN_LANES[True], SCAN_LANES[False]
_EACH_BYTE = 0x0101010101010101  # Multiplying by it repeats a number in all 8 bytes.


class _SetBits:
    """Two tables over every 8-bit mask: the indices of its set bits, and how many there are."""

    def __init__(self) -> None:
        numbers = [bytes(bit for bit in range(8) if mask >> bit & 1) for mask in range(256)]
        self.numbers = opaque_table([int.from_bytes(entry, "little") for entry in numbers], INT64)
        self.counts = opaque_table([*map(len, numbers)], UINT8)


def _scan_floats(bits: _SetBits, rows: list[Pointer], length: Value, index_list: Pointer) -> None:
    """Write one tile's list. Floats are tested by their bits, so that a NaN is listed."""
    lanes = _FLOAT_LANES

    def iteration(number: Value, count: Value) -> Value:
        loaded = [(row + number * lanes).view(INT32).load(lanes) for row in rows]
        mask = pairwise(operator.or_, loaded).differs(0).as_bits()
        indices = bits.numbers[mask] + number * (lanes * _EACH_BYTE)
        (index_list + ENTRIES + count).view(INT64).store(indices)
        return count + bits.counts[mask].astype(INT64)  # type: ignore[no-any-return]

    count = repeat(quotient(length, lanes), iteration, scalar(0, INT64))
    (index_list.view(INT32) + COUNT).store(count.astype(INT32))


def _masks(first: Value, second: Value) -> list[Value]:
    """Return four 8-bit masks of the non-zero bytes, one for each half of the two registers."""
    weights = vector([1 << lane % 8 for lane in range(16)], UINT8)
    bits = [(-part.differs(0).astype(UINT8)).opaque("w") & weights for part in (first, second)]
    sums = neon("addp.v16i8", first, *bits)
    for _ in range(2):
        sums = neon("addp.v16i8", sums, sums, sums)
    word = sums.view(INT64)[0].opaque("r")
    return [word >> shift & 255 for shift in range(0, 32, 8)]


def _scan_bytes(
    bits: _SetBits, row: Pointer, length: Value, index_list: Pointer, total: Value
) -> Value:
    """Write one row's list of indices and values, and return `total` plus the sum of its inputs.

    Inputs run from 0 to 255, but the multiplies are signed. So the values are negated, and an input
    above 128 becomes two entries. If that makes the list longer than its row, it is replaced by a
    dense list.
    """
    lanes = _BYTE_LANES
    header = index_list.view(INT32)
    values, indices = index_list + ENTRIES, index_list + ENTRIES + CAPACITY

    def load_unsigned(number: Value) -> Value:
        loaded = (row + number * lanes).view(UINT8).load(lanes)
        return loaded ^ 128 if row.dtype == INT8 else loaded  # type: ignore[no-any-return]

    def iteration(number: Value, state: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
        count, first_index, sums = state
        inputs = load_unsigned(number)
        capped = minimum(inputs, 128)
        parts = -capped, capped - inputs
        for at, mask in enumerate(_masks(*parts)):
            numbers = (bits.numbers + mask).view(UINT8).load(8)
            if at % 2:  # The mask is of a register's upper half.
                numbers = numbers | 8
            (indices + count).store(numbers + first_index)
            (values + count).store(neon("tbl1.v8i8", numbers, parts[at // 2], numbers))
            count += bits.counts[mask].astype(INT64)
        sums += neon("uaddlp.v8i16.v16i8", sums, inputs)
        # A count of `length` + 1 asks for a dense list, and stopping there bounds the overrun.
        return minimum(count, length + 1), first_index + lanes, sums

    def dense_iteration(number: Value, numbers: Value) -> Value:
        (indices + number * lanes).store(numbers)
        (values + number * lanes).store(DENSE_OFFSET - load_unsigned(number))
        return numbers + lanes  # type: ignore[no-any-return]

    iterations = quotient(length, lanes)
    start = scalar(0, INT64), scalar(0, UINT8).splat(8), scalar(0, "uint16").splat(8)
    count, _, sums = repeat(iterations, iteration, start)
    # The GEMM takes entries in pairs, so pad the list with a zero.
    for part in (indices, values):
        (part + count).store(scalar(0, UINT8))
    with when(count > length):
        repeat(iterations, dense_iteration, vector(range(lanes), UINT8))
    total += call("llvm.aarch64.neon.uaddlv.i32.v8i16", INT32, 0, sums)
    (header + COUNT).store(minimum(count, length).astype(INT32))
    (header + IS_DENSE).store((count > length).astype(INT32))
    (header + ROW_SUM).store(total)
    return total


def find_nonzero(isa: Isa, dot: Dot, height: int) -> LoopNest:
    """Build the kernel that writes a list for each tile of `height` rows and each `kc` block."""

    @tile
    def scan_tiles(args: FindNonzeroCall) -> None:
        bits = _SetBits()
        tiles = quotient(args.rows + (height - 1), height)
        kc_blocks = (args.depth + args.kc - 1) / args.kc

        def scan_tile(number: Value, _: None) -> None:
            # A last, partial tile repeats its last row.
            numbers = [minimum(number * height + row, args.rows - 1) for row in range(height)]

            def scan_kc_block(kc_block: Value, total: Value) -> Value:
                start = kc_block * args.kc
                rows = [args.source + row * args.source_stride + start for row in numbers]
                length = minimum(args.kc, args.depth - start)
                index_list = args.index_lists + (kc_block * tiles + number) * index_list_bytes(dot)
                if not dot.is_float:
                    return _scan_bytes(bits, rows[0], length, index_list, total)
                _scan_floats(bits, rows, length, index_list)
                return total

            repeat(kc_blocks, scan_kc_block, scalar(0, INT32))

        repeat(tiles, scan_tile)

    def nest(args: FindNonzeroCall) -> None:
        if args.rows > 0:
            scan_tiles(args)

    return nest
