"""The GEMM kernel for AMX. A tile is two strips of rows by a panel of one or two vectors.

A strip is what one AMX register loads: 16 evenly spaced slots, each of which may be a row of the
left operand. In a convolution some slots fall on the padding between image rows, and their sums are
dropped. Registers 0 to 3 hold the accumulators, 4 and 5 the strips, and 6 and 7 the weights.

The loops take panels, tiles, segments and iterations, as in `kernel.py`. AMX can only store its
accumulators to memory. So the epilogue is software-pipelined: the vector units finish a few rows of
the previous tile after each iteration of this one.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from ...core.elements import FLOAT32, INT32, INT64
from ...core.sizes import ceil_div
from ...numerics.scaling import Rounding
from ...simd import amx
from ...simd.loops import quotient, repeat_if_any
from ...simd.portable import Grid, Isa
from ...simd.tile import LoopNest, tile, tile_returning
from ...simd.vector import (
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
from ...target.dots import Dot
from ..weighted.epilogue_kernel import load_requantization, scale_tile, store_tile
from .call import GemmCall
from .inner_loop_kernel import Outliers
from .start_kernel import start_rows

# These are the numbers of the AMX registers, by strip and by vector of channels.
_ACCUMULATORS = (0, 1), (2, 3)
_ACTIVATIONS = 4, 5
_WEIGHTS = 6, 7


class _Strip(NamedTuple):
    start: Pointer
    rows: Value  # It holds this many rows of the left operand, which may be none.
    slots: Value  # This vector has the slot of each of those rows.


def amx_gemm(isa: Isa, rounding: Rounding, dot: Dot, width: int) -> LoopNest:
    """Build the kernel for a `GemmCall` whose panels have `width` channels."""
    height = dot.packing.row_multiple  # A strip has this many slots.
    vectors = ceil_div(width, isa.lanes)
    row_stride = vectors * isa.lanes
    iteration_depth = dot.loop.unroll * dot.kr
    rows_per_register = 4 // vectors  # The 8-bit results of this many rows fill a vector.

    def slots_in_use(args: GemmCall) -> Value:
        return scalar(height, INT64) if args.left.row_offsets else minimum(args.rows, height)

    def strip_from(args: GemmCall, row: Value) -> _Strip:
        remaining = minimum(args.rows - row, height)
        # The last strip moves back, so that it reads nothing beyond the last row.
        if not args.left.row_offsets:
            first = minimum(row, args.rows - slots_in_use(args))
            slots = vector(range(height), INT32) + (row - first).astype(INT32)
            return _Strip(args.left.source + first * args.left.source_stride, remaining, slots)
        offsets = (args.left.row_offsets + row).load(height)
        distances = offsets - offsets[0]
        step = args.left.source_stride.astype(INT32)
        # The strip ends before the first row that is beyond its last slot.
        beyond = (distances >= height * step).as_bits()
        within = call("llvm.cttz.i16", beyond.dtype, 0, beyond, scalar(0, bool)).astype(INT64)
        # A row's slot is its distance over `step`. x86 can divide vectors only as floats.
        slots = distances.astype(FLOAT32) * (1 / step.astype(FLOAT32)) + 0.5
        return _Strip(
            args.left.source + offsets[0], minimum(within, remaining), slots.astype(INT32)
        )

    def multiply_iteration(
        args: GemmCall, strips: list[_Strip], k: Value, weights: Pointer
    ) -> None:
        for number, strip in enumerate(strips):
            with when(strip.rows > 0):
                amx.load(_ACTIVATIONS[number], strip.start + k, args.left.source_stride)
                for column in range(vectors):
                    if number == 0:  # The second strip uses the same weights.
                        address = weights + column * amx.ROW_BYTES
                        amx.load(_WEIGHTS[column], address, row_stride * dot.kr)
                    amx.accumulate(
                        _ACCUMULATORS[number][column], _ACTIVATIONS[number], _WEIGHTS[column]
                    )

    def multiply(
        args: GemmCall,
        panel: Value,
        strips: list[_Strip],
        finish_previous: Callable[[Value], Value],
    ) -> None:
        """Emit a tile's multiplies, and call `finish_previous` after each iteration.

        That function takes and returns a count of finished rows, which starts at zero.
        """

        def start_of(segment: Value) -> Operand:
            return (
                args.left.segment_offsets[segment].astype(INT64) if args.left.segment_offsets else 0
            )

        def segment(number: Value, state: Any) -> Any:
            start = start_of(number)

            def iteration(index: Value, state: tuple[Pointer, Value]) -> tuple[Pointer, Value]:
                weights, count = state
                multiply_iteration(args, strips, index * iteration_depth + start, weights)
                return weights + iteration_depth * row_stride, finish_previous(count)

            return repeat(args.depth.iterations, iteration, state)

        def outlier(_: Grid, segment: Value, k: Value, weights: Pointer) -> Grid:
            multiply_iteration(args, strips, k.astype(INT64) + start_of(segment), weights)
            return []

        for registers in _ACCUMULATORS:
            for register in registers[:vectors]:
                amx.clear(register)
        weights = args.right.weights + panel * args.right.panel_size
        repeat(segments_of(args), segment, (weights, scalar(0, INT64)))
        if args.outliers:
            Outliers(args.outliers, panel, dot, row_stride).fold(outlier, [])

    def segments_of(args: GemmCall) -> Value:
        return args.left.segments if args.left.segment_offsets else scalar(1, INT64)

    def finisher(
        args: GemmCall, previous: list[Value], sums: Pointer, slots: Pointer
    ) -> Callable[[Value], Value]:
        """Return a function that emits the epilogue for one iteration's share of a tile's rows.

        The function takes and returns the number of rows that are finished.
        """
        panel, first, count = previous
        channel_offset = panel * width
        requantization = []
        if args.epilogue.requantization:
            requantization = [
                load_requantization(isa, rounding, args.epilogue, channel_offset, column)
                for column in range(vectors)
            ]
        iterations = (args.depth.iterations * segments_of(args)).astype(INT32)
        # Each iteration takes an even share of the two strips' registers of results, rounded up.
        share = ((2 * height // rows_per_register - 1) / iterations + 1).astype(INT64)

        def finish(_: Value, done: Value) -> Value:
            numbers = [
                minimum(done + n, count - 1) if n else done for n in range(rows_per_register)
            ]
            rows = [first + number for number in numbers]
            starts = start_rows(isa, dot, rounding, args, channel_offset, vectors, rows)
            stored = [
                (sums + slots[number]).load(row_stride).pieces(isa.lanes) for number in numbers
            ]
            accumulators = [list(map(operator.add, *row)) for row in zip(stored, starts)]
            if rounding == Rounding.SCALED:
                accumulators = scale_tile(isa, args.epilogue, accumulators, channel_offset, rows)
            offsets = [row * args.target_stride + channel_offset for row in rows]
            store_tile(
                isa,
                rounding,
                args.epilogue,
                accumulators,
                channel_offset,
                offsets,
                width,
                requantization,
            )
            return done + rows_per_register  # type: ignore[no-any-return]

        def finish_share(done: Value) -> Value:
            remaining = quotient(count - done + (rows_per_register - 1), rows_per_register)
            return repeat_if_any(minimum(remaining, share), finish, done)  # type: ignore[no-any-return]

        return finish_share

    @tile_returning(INT64)
    def multiply_tile(args: GemmCall, panel: Value, row: Value, previous: list[Value]) -> Value:
        """Multiply one tile while finishing the previous one, and return how many rows it took.

        `previous` is that tile's panel, first row and number of rows.
        """
        sums = on_stack(INT32, 2 * height * row_stride, amx.ROW_BYTES)
        slots = on_stack(INT32, 2 * height)
        upper = strip_from(args, row)
        strips = [upper, strip_from(args, row + upper.rows)]
        multiply(args, panel, strips, finisher(args, previous, sums, slots))
        count = scalar(0, INT64)
        for number, strip in enumerate(strips):
            with when(strip.rows > 0):
                (slots + count).store((strip.slots + number * height) * row_stride)
                address = sums + number * height * row_stride
                for column, register in enumerate(_ACCUMULATORS[number][:vectors]):
                    amx.store(register, address + column * isa.lanes, row_stride)
            count += strip.rows
        return count

    @tile
    def configure(args: GemmCall) -> None:
        k_groups = [scalar(dot.loop.unroll, INT64)] * len(_WEIGHTS)
        # A register of weights has a row for each k-group. Those before have one for each slot.
        amx.configure([slots_in_use(args)] * _WEIGHTS[0] + k_groups)

    release = tile(amx.release)

    def nest(args: GemmCall) -> None:
        if args.rows > 0 and args.right.panels > 0:
            configure(args)
            panel, row, previous = 0, 0, (0, 0, 0)
            # The last tile has no rows, and only finishes the one before it.
            # There must be just one call site, since the sums wait in its stack memory.
            while True:
                count = multiply_tile(args, panel, row, previous)
                if not count:
                    break
                previous = panel, row, count
                row += count
                if row == args.rows and panel + 1 < args.right.panels:
                    panel, row = panel + 1, 0
            release()

    return nest
