"""Byte-to-byte maps over a block. They may work in place."""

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
_SHORTEST_PIECE = 16


def lut(isa: Isa, span: int) -> LoopNest:
    table = byte_table(isa)
    return _map_bytes(lambda args: table(args.table, span, args.first), table.lanes)


def shifted_clamp(isa: Isa) -> LoopNest:
    def prepare(args: ShiftedClampCall) -> Function:
        low, high, offset = (
            v.astype(args.source.dtype) for v in (args.low, args.high, args.offset)
        )
        return lambda values: (isa.clamp(values, low, high) + offset).view(UINT8)

    return _map_bytes(prepare, 32)


def _map_rows(args: ByteMapCall, function: Function, piece: int, stacked: int) -> None:
    """Each vector is a piece from each of some rows, which are at least that wide."""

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
        ending, leading = compute(last), quotient(args.width - 1, piece)
        with when(leading > 0):
            repeat(leading, lambda n, _: store(n * piece, compute(n * piece)))
        store(last, ending)

    repeat(quotient(args.rows + (stacked - 1), stacked), map_stack)


def _map_bytes(prepare: Callable[[Any], Function], lanes: int) -> LoopNest:
    pieces = [size for size in range(lanes, 0, -_SHORTEST_PIECE) if lanes % size == 0 and size > 1]

    @tile
    def map_block(args: ByteMapCall) -> None:
        function, pending = prepare(args), (args.rows > 0) & (args.width > 0)
        for piece in pieces:
            suits = args.width >= piece
            if piece > _SHORTEST_PIECE:  # shorter ones may do less of each row twice
                is_long = args.rows.equals(1) | (args.width >= 8 * piece)
                suits &= is_long | (args.width % piece).equals(0)
            with when(pending & suits):
                _map_rows(args, function, piece, lanes // piece)
            pending &= ~suits
        with when(pending):
            _map_rows(args, function, 1, 1)

    def nest(args: ByteMapCall) -> None:
        map_block(args)

    return nest
