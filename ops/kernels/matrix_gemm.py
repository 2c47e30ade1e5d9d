"""The matrix product in AMX's registers: two strips of rows, times a panel of up to two vectors.

A strip is 16 evenly spaced slots. Those of a convolution pass over the padding between image rows,
and the totals of such slots are dropped.
"""

from typing import NamedTuple

from ..core.elements import FLOAT32, INT32, INT64
from ..core.sizes import ceil_div
from ..core.tiers import Dot
from ..numerics.scaling import Rounding
from ..signatures.products import GemmCall
from ..simd import amx
from ..simd.loops import quotient
from ..simd.portable import Grid, Isa
from ..simd.tile import LoopNest, tile, tile_returning
from ..simd.vector import (
    Operand,
    Pointer,
    Value,
    call,
    minimum,
    on_stack,
    repeat,
    scalar,
    vector,
    when,
)
from .depth import Outliers
from .epilogue import load_planes, scale_tile, start_rows, store_tile

_TOTALS, _ACTIVATIONS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)  # their registers


class _Strip(NamedTuple):
    start: Pointer
    rows: Value  # of the product that it holds, which may be none
    slots: Value  # of each of those


def matrix_gemm(isa: Isa, rounding: Rounding, dot: Dot, width: int) -> LoopNest:
    height, vectors = dot.row_multiple, ceil_div(width, isa.lanes)
    pitch, turn_depth = vectors * isa.lanes, dot.unroll * dot.depth
    together = 4 // vectors  # rows, whose bytes fill a register

    def slots_in_use(args: GemmCall) -> Value:
        return scalar(height, INT64) if args.row_offsets else minimum(args.rows, height)

    def strip_from(args: GemmCall, row: Value) -> _Strip:
        remaining = minimum(args.rows - row, height)
        if not args.row_offsets:  # the last one steps back, to read no row beyond them
            first = minimum(row, args.rows - slots_in_use(args))
            slots = vector(range(height), INT32) + (row - first).astype(INT32)
            return _Strip(args.source + first * args.source_pitch, remaining, slots)
        offsets = (args.row_offsets + row).load(height)
        distances, step = offsets - offsets[0], args.source_pitch.astype(INT32)
        beyond = (distances >= height * step).as_bits()
        within = call("llvm.cttz.i16", beyond.dtype, 0, beyond, scalar(0, bool)).astype(INT64)
        slots = distances.astype(FLOAT32) * (1 / step.astype(FLOAT32)) + 0.5
        return _Strip(args.source + offsets[0], minimum(within, remaining), slots.astype(INT32))

    def multiply_strips(args: GemmCall, panel: Value, strips: list[_Strip], sums: Pointer) -> None:
        def turn(place: Operand, weights: Pointer) -> Pointer:
            for number, strip in enumerate(strips):
                amx.load(_ACTIVATIONS[number], strip.start + place, args.source_pitch)
                for column in range(vectors):
                    if not number:
                        own = weights + column * amx.ROW_BYTES
                        amx.load(_WEIGHTS[column], own, pitch * dot.depth)
                    amx.accumulate(_TOTALS[number][column], _ACTIVATIONS[number], _WEIGHTS[column])
            return weights + turn_depth * pitch

        def start_of(segment: Value) -> Operand:
            return args.segment_offsets[segment].astype(INT64) if args.segment_offsets else 0

        def segment(number: Value, weights: Pointer) -> Pointer:
            start = start_of(number)
            return repeat(args.turns, lambda n, at: turn(n * turn_depth + start, at), weights)  # type: ignore[no-any-return]

        def outlier(_: Grid, segment: Value, place: Value, weights: Pointer) -> Grid:
            turn(place.astype(INT64) + start_of(segment), weights)
            return []

        places = [(row, column) for row in range(len(strips)) for column in range(vectors)]
        for row, column in places:
            amx.clear(_TOTALS[row][column])
        segments = args.segments if args.segment_offsets else scalar(1, INT64)
        repeat(segments, segment, args.weights + panel * args.panel_size)
        if args.outliers and args.outlier_starts:
            Outliers(args.outliers, args.outlier_starts + panel, dot, pitch).fold(outlier, [])
        for row, column in places:
            amx.store(_TOTALS[row][column], sums + row * height * pitch + column * isa.lanes, pitch)

    def finish_rows(
        args: GemmCall, panel: Value, first: Value, count: Value, sums: Pointer, slots: Pointer
    ) -> None:
        lane = panel * width
        held = range(vectors if args.planes else 0)
        planes = [load_planes(isa, rounding, args, lane, column) for column in held]

        def finish(index: Value, _: None) -> None:
            numbers = [minimum(index * together + n, count - 1) for n in range(together)]
            rows = [first + number for number in numbers]
            starts = start_rows(isa, dot, rounding, args, lane, vectors, rows)
            totals = []
            for number, row in zip(numbers, starts):
                own = sums + slots[number] * pitch
                totals.append(
                    [(own + n * isa.lanes).load(isa.lanes) + t for n, t in enumerate(row)]
                )
            if rounding == Rounding.SCALED:
                totals = scale_tile(isa, args, totals, lane, rows)
            offsets = [row * args.target_pitch + lane for row in rows]
            store_tile(isa, rounding, args, totals, lane, offsets, width, planes)

        repeat(quotient(count + (together - 1), together), finish)

    @tile_returning(INT64)
    def multiply_tile(args: GemmCall, panel: Value, row: Value) -> Value:
        """Returns how many rows it did."""
        sums, slots = (
            on_stack(INT32, 2 * height * pitch, amx.ROW_BYTES),
            on_stack(INT32, 2 * height),
        )
        upper = strip_from(args, row)
        lower = strip_from(args, row + upper.rows)
        slots.store(upper.slots)
        (slots + upper.rows).store(lower.slots + height)
        with when(lower.rows > 0):
            multiply_strips(args, panel, [upper, lower], sums)
        with when(lower.rows.equals(0)):
            multiply_strips(args, panel, [upper], sums)
        finish_rows(args, panel, row, upper.rows + lower.rows, sums, slots)
        return upper.rows + lower.rows  # type: ignore[no-any-return]

    @tile
    def configure(args: GemmCall) -> None:
        amx.configure([slots_in_use(args)] * _WEIGHTS[0] + [scalar(dot.unroll, INT64)] * 2)

    release = tile(amx.release)

    def nest(args: GemmCall) -> None:
        if args.rows > 0:
            configure(args)
            for panel in range(args.panels):
                row = 0
                while row < args.rows:
                    row += multiply_tile(args, panel, row)
            release()

    return nest
