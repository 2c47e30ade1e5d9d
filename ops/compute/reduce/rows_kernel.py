"""The kernels that reduce contiguous rows, each to one element.

A long row is accumulated a vector at a time, and then reduced across the lanes. Rows of a few
elements take one lane each, so a vector of accumulators gives several outputs.
"""

from ...core.elements import INT64
from ...simd.loops import across_lanes, cover, quotient, repeat_if_any
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import (
    Value,
    scalar,
    select,
    vector,
)
from .call import (
    ReduceRowsCall,
    ReduceShortRowsCall,
)
from .reducer_kernel import Reducer


def _row_start(args: ReduceRowsCall, reducer: Reducer, first: Value) -> Value:
    """Return the accumulator's starting value, given the row's `first` element."""
    return (
        reducer.initial if reducer.is_sum else select(args.from_first > 0, first, reducer.initial)
    )


def reduce_rows(isa: Isa, combine: str, finish: str, lanes: int) -> LoopNest:
    """Build the kernel that reduces along each row, and then across the lanes."""

    @tile
    def reduce_row(args: ReduceRowsCall, row: Value) -> None:
        reducer = Reducer(isa, args, combine, finish)
        source = args.source + row * args.length
        leading = quotient(args.length - 1, lanes)
        # The last vector overlaps the one before it, so a sum zeroes the lanes that it repeats.
        last = (source + (args.length - lanes)).load(lanes)
        if reducer.is_sum:
            repeated = ((leading + 1) * lanes - args.length).astype(last.dtype)
            last = select(vector(range(lanes), last.dtype) >= repeated, last, 0)
        accumulator = reducer.add(_row_start(args, reducer, source.load()).splat(lanes), [last])
        accumulator = repeat_if_any(
            leading,
            lambda at, accumulator: reducer.add(accumulator, [(source + at * lanes).load(lanes)]),
            accumulator,
        )
        reducer.store(args.target + row, across_lanes(reducer.combine, accumulator), args.length)

    def nest(args: ReduceRowsCall) -> None:
        for row in range(args.rows):
            reduce_row(args, row)

    return nest


def reduce_short_rows(isa: Isa, combine: str, finish: str, length: int, lanes: int) -> LoopNest:
    """Build the kernel that transposes `lanes` rows in registers, and combines their columns."""

    @tile
    def reduce_all(args: ReduceShortRowsCall) -> None:
        reducer = Reducer(isa, args, combine, finish)

        def reduce_group(row: Value) -> None:
            loaded = (args.source + row * length).load(lanes * length)
            columns = [loaded[start::length] for start in range(length)]
            accumulator = reducer.add(reducer.initial.splat(lanes), columns)
            reducer.store(args.target + row, accumulator, scalar(length, INT64))

        cover(args.rows, lanes, reduce_group)

    def nest(args: ReduceShortRowsCall) -> None:
        reduce_all(args)

    return nest
