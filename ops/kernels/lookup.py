"""Byte-to-byte maps over a block. They may work in place."""

from collections.abc import Callable
from typing import Any

from ..core.elements import UINT8
from ..signatures.elementwise import BytesCall, LookUpCall, ShiftedClampCall
from ..simd.portable import Isa
from ..simd.tile import LoopNest, tile
from ..simd.vector import Value, repeat, when


def look_up(isa: Isa) -> LoopNest:
    def prepare(args: LookUpCall) -> Callable[[Value], Value]:
        loaded = isa.load_table(args.table)
        return lambda indices: isa.look_up(indices, args.table, loaded)

    return _map_bytes(prepare, isa.table_lanes)


def shifted_clamp(isa: Isa) -> LoopNest:
    def prepare(args: ShiftedClampCall) -> Callable[[Value], Value]:
        low, high, offset = (
            v.astype(args.source.dtype) for v in (args.low, args.high, args.offset)
        )
        return lambda values: (isa.clamp(values, low, high) + offset).view(UINT8)

    return _map_bytes(prepare, 32)


def _map_bytes(prepare: Callable[[Any], Callable[[Value], Value]], lanes: int) -> LoopNest:
    @tile
    def map_row(args: BytesCall, start: Value) -> None:
        function, source, target = prepare(args), args.source + start, args.target + start

        def run(count: Value, size: int) -> None:
            def step(index: Value, _: None) -> None:
                (target + index * size).store(function((source + index * size).load(size)))

            with when(count > 0):
                repeat(count, step)

        with when(args.width < lanes):
            run(args.width, 1)
        with when(args.width >= lanes):
            # The last vector overlaps the others, so it is read before they are overwritten.
            last = args.width - lanes
            ending = function((source + last).load(lanes))
            run((args.width - 1) / lanes, lanes)
            (target + last).store(ending)

    def nest(args: BytesCall) -> None:
        for row in range(args.rows):
            map_row(args, row * args.pitch)

    return nest
