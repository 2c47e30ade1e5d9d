"""Finds the indices along the depth at which a tile of rows is not all zeros.

The kernel loops over tiles, then `kc` blocks, then vectors of inputs. It turns every 8 inputs into
a bit mask, and looks up the indices of the set bits in a table. It stores all 8 bytes of that entry
and advances by the number of set bits, so the loop has no branch on the data.
"""

import operator

from ....core.elements import INT32, INT64, UINT8
from ....simd.loops import pairwise, quotient
from ....simd.portable import Isa
from ....simd.tile import LoopNest, tile
from ....simd.vector import Pointer, Value, minimum, opaque_table, repeat, scalar
from .call import ENTRIES, LIST_BYTES, SCAN_LANES, FindNonzeroCall

_EACH_BYTE = 0x0101010101010101  # Multiplying by it repeats a number in all 8 bytes.


class _SetBits:
    """Two tables over every 8-bit mask: the indices of its set bits, and how many there are."""

    def __init__(self) -> None:
        numbers = [bytes(bit for bit in range(8) if mask >> bit & 1) for mask in range(256)]
        self.numbers = opaque_table([int.from_bytes(entry, "little") for entry in numbers], INT64)
        self.counts = opaque_table([*map(len, numbers)], UINT8)


def _scan(bits: _SetBits, rows: list[Pointer], length: Value, index_list: Pointer) -> None:
    """Write one tile's list. Floats are tested by their bits, so that a NaN is listed."""
    lanes = SCAN_LANES

    def iteration(number: Value, count: Value) -> Value:
        loaded = [(row + number * lanes).view(INT32).load(lanes) for row in rows]
        mask = pairwise(operator.or_, loaded).differs(0).as_bits()
        indices = bits.numbers[mask] + number * (lanes * _EACH_BYTE)
        (index_list + ENTRIES + count).view(INT64).store(indices)
        return count + bits.counts[mask].astype(INT64)  # type: ignore[no-any-return]

    count = repeat(quotient(length, lanes), iteration, scalar(0, INT64))
    index_list.view(INT32).store(count.astype(INT32))


def find_nonzero(isa: Isa, height: int) -> LoopNest:
    """Build the kernel that writes a list for each tile of `height` rows and each `kc` block."""

    @tile
    def scan_tiles(args: FindNonzeroCall) -> None:
        bits = _SetBits()
        tiles = quotient(args.rows + (height - 1), height)
        kc_blocks = (args.depth + args.kc - 1) / args.kc

        def scan_tile(number: Value, _: None) -> None:
            # A last, partial tile repeats its last row.
            numbers = [minimum(number * height + row, args.rows - 1) for row in range(height)]

            def scan_kc_block(kc_block: Value, _: None) -> None:
                start = kc_block * args.kc
                rows = [args.source + row * args.source_stride + start for row in numbers]
                length = minimum(args.kc, args.depth - start)
                index_list = args.index_lists + (kc_block * tiles + number) * LIST_BYTES
                _scan(bits, rows, length, index_list)

            repeat(kc_blocks, scan_kc_block)

        repeat(tiles, scan_tile)

    def nest(args: FindNonzeroCall) -> None:
        if args.rows > 0:
            scan_tiles(args)

    return nest
