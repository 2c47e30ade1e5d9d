"""Kernels that map each byte of a block to a byte. They may work in place.

The outer loop takes a group of rows, and the inner loop goes along them. If rows are narrower than
a vector, each vector joins pieces from several rows. `simd/byte_tables.py` does the lookup, and
keeps the table in registers on the tiers where it fits.
"""

from collections.abc import Callable
from typing import Any

from ...core.elements import UINT8
from ...simd.byte_tables import byte_table
from ...simd.loops import quotient
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Value, concatenate, minimum, repeat, when
from .call import ByteMapCall, ShiftedClampCall

Function = Callable[[Value], Value]
_SHORTEST_PIECE = 16  # A piece of a row is at least one 128-bit register, or else a single byte.


def lut(isa: Isa, span: int) -> LoopNest:
    table = byte_table(isa)
    return _map_bytes(lambda args: table(args.table, span, args.first), table.lanes)


def shifted_clamp(isa: Isa) -> LoopNest:
    def prepare(args: ShiftedClampCall) -> Function:
        low, high, offset = (
            v.astype(args.source.dtype) for v in (args.low, args.high, args.offset)
        )
        return lambda values: (isa.clamp(values, low, high) + offset).view(UINT8)

    return _map_bytes(prepare, lanes=32)


def _map_rows(args: ByteMapCall, function: Function, piece: int, stacked: int) -> None:
    """Map the block with vectors that join `piece` bytes from each of `stacked` rows.

    Rows must be at least `piece` bytes wide. A short last group repeats its last row.
    """

    def map_stack(stack: Value, _: None) -> None:
        rows = [stack * stacked]
        rows += [minimum(rows[0] + row, args.rows - 1) for row in range(1, stacked)]
        sources = [args.source + row * args.source_stride for row in rows]
        targets = [args.target + row * args.row_stride for row in rows]

        def compute(at: Value) -> Value:
            return function(concatenate([(source + at).load(piece) for source in sources]))

        def store(at: Value, results: Value) -> None:
            for target, part in zip(targets, results.pieces(piece)):
                (target + at).store(part)

        # The last vector overlaps the others, so it is read before they are overwritten.
        last = args.width - piece
        tail = compute(last)
        leading = quotient(args.width - 1, piece)
        with when(leading > 0):
            repeat(leading, lambda n, _: store(n * piece, compute(n * piece)))
        store(last, tail)

    repeat(quotient(args.rows + (stacked - 1), stacked), map_stack)


def _map_bytes(prepare: Callable[[Any], Function], lanes: int) -> LoopNest:
    """Return a nest that picks the piece size for its block at run time.

    `prepare` loads what stays in registers, and returns the function that maps one vector.
    """
    pieces = [size for size in range(lanes, 0, -_SHORTEST_PIECE) if lanes % size == 0 and size > 1]

    @tile
    def map_block(args: ByteMapCall) -> None:
        function = prepare(args)
        # `pending` holds until a piece size has taken the block. The widest is tried first.
        pending = (args.rows > 0) & (args.width > 0)
        for piece in pieces:
            suits = args.width >= piece
            # A row's last piece overlaps the one before it. A wide piece is taken only if that
            # wastes little, or if there is no other row to fill the vector.
            if piece > _SHORTEST_PIECE:
                is_long_or_only = args.rows.equals(1) | (args.width >= 8 * piece)
                suits &= is_long_or_only | (args.width % piece).equals(0)
            with when(pending & suits):
                _map_rows(args, function, piece, lanes // piece)
            pending &= ~suits
        with when(pending):
            _map_rows(args, function, piece=1, stacked=1)

    def nest(args: ByteMapCall) -> None:
        map_block(args)

    return nest
