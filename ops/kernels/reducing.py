"""Sums, products and extremes over windows and rows. `steps.reducing` chooses among them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..core.elements import BYTES, FLOAT32, INT16, INT32, INT64, dispatch
from ..signatures.reducing import ReduceCall, ReduceRowsCall, ReduceShortRowsCall, ReduceWindowsCall
from ..simd.loops import across_lanes, cover, pairwise, quotient, repeat_if_any
from ..simd.portable import Isa
from ..simd.tile import LoopNest, tile
from ..simd.vector import Pointer, Value, math, maximum, minimum, repeat, scalar, select, vector
from ..steps.reducing import NO_FACTOR_YET

_TAPS_AT_ONCE = 4
_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": lambda total, value: total + value,
    "squares": lambda total, value: total + value * value,
    "product": lambda total, value: total * value,
    "max": maximum,
    "min": minimum,
}


def _keep(isa: Isa, args: ReduceCall, total: Value, count: Value) -> Value:
    return total


def _average(
    isa: Isa, args: ReduceCall, total: Value, count: Value, precision: str = "float32"
) -> Value:
    if total.dtype != INT32:
        return total / count.astype(total.dtype)
    # Levels round half away from zero. The extra half keeps the reciprocal's error harmless.
    real, nudge = total.astype(precision), (count >> 1).astype(precision) + 0.5
    nudged = real + (math("copysign", nudge, real) if args.source.dtype.kind == "i" else nudge)
    return (nudged * (1 / count.astype(precision))).astype(INT32)


def _rescale(isa: Isa, args: ReduceCall, total: Value, count: Value) -> Value:
    offset, multiplier, left, right, zero_point = (
        value.astype(INT32).splat(total.lanes)
        for value in (args.offset, args.multiplier, args.shift_left, args.shift_right, args.zero)
    )
    return isa.rescale(total - offset, multiplier, left, right) + zero_point


def _root_of_average(isa: Isa, args: ReduceCall, total: Value, count: Value) -> Value:
    return math("sqrt", total / count.astype(total.dtype))


def _scaled_product(args: ReduceCall, product: Value) -> Value:
    """By a multiplier of 16 bits, with one rounding. The result wraps in 32 bits."""
    return (product * args.multiplier + (1 << args.shift_right - 1) >> args.shift_right).astype(
        INT32
    )


def _quantized_product(args: ReduceCall, total: Value, value: Value) -> Value:
    levels = value.astype(INT64) - args.offset
    product = _scaled_product(args, total * levels).astype(INT64)
    return select(total.equals(NO_FACTOR_YET), levels, product)  # type: ignore[no-any-return]


def _rescale_product(isa: Isa, args: ReduceCall, total: Value, count: Value) -> Value:
    return (_scaled_product(args, total) + args.zero.astype(INT32)).astype(INT64)


FINISHES: dict[str, Callable[[Isa, ReduceCall, Value, Value], Value]] = {
    "keep": _keep,
    "average": _average,
    "long_average": partial(_average, precision="float64"),
    "root_of_average": _root_of_average,
    "rescale": _rescale,
    "rescale_product": _rescale_product,
}


class _Reducer:
    """Emits the arithmetic of one Reduction."""

    def __init__(self, isa: Isa, args: ReduceCall, combine: str, finish: str) -> None:
        self.isa, self.args, self.finish = isa, args, FINISHES[finish]
        self.combine = _COMBINE.get(combine) or partial(_quantized_product, args)
        self.sums, self.stored = combine == "sum", args.source.dtype
        self.dtype = INT64 if combine == "quantized_product" else self.stored
        if self.sums:
            self.dtype = np.dtype(dispatch(self.stored, floats="f4", quantized="i4", integers="i8"))
        self.initial = args.initial.astype(self.dtype)

    def add(self, total: Value, values: list[Value]) -> Value:
        if self.sums:
            wide = INT16 if self.stored in BYTES else self.dtype
            subtotal = pairwise(self.combine, [value.astype(wide) for value in values])
            return total + subtotal.astype(self.dtype)
        for value in values:  # in order, so that a NaN is passed over
            total = self.combine(total, value)
        return total

    def store(self, target: Pointer, total: Value, count: Value) -> None:
        result, low, high = (
            self.finish(self.isa, self.args, total, count),
            self.args.low,
            self.args.high,
        )
        if self.sums and self.stored in BYTES and result.lanes >= 8:
            target.store(self.isa.to_bytes([result], scalar(0, INT64), low, high))
        elif self.sums and self.stored == INT16:
            target.store(self.isa.to_shorts([result], low, high))
        else:
            result = self.isa.clamp(result, low.astype(self.dtype), high.astype(self.dtype))
            target.store(result.astype(self.stored))


def _planes(args: ReduceWindowsCall, output: Value) -> tuple[Value, Value | None]:
    """The first plane of inputs for a plane of outputs, and how many it reads of a volume."""
    if args.depth is None:
        return output, None
    front = output % args.output_depth * args.stride_depth - args.front
    first = maximum(front, 0)
    count = minimum(front + args.window_depth, args.depth) - first
    return output / args.output_depth * args.depth + first, count


def reduce_windows(
    isa: Isa, combine: str, finish: str, block: int, unrolled: tuple[int, int] | None
) -> LoopNest:
    """Each window is cut to the image, and must overlap it."""

    def reduce_pixel(
        args: ReduceWindowsCall,
        reducer: _Reducer,
        image: Pointer,
        planes: Value | None,
        top: Value,
        left: Value,
        target: Pointer,
    ) -> None:
        pitch, initial = args.width * args.source_pitch, reducer.initial.splat(block)
        first_y, first_x = maximum(top, 0), maximum(left, 0)
        rows = minimum(top + args.window_height, args.height) - first_y
        columns = minimum(left + args.window_width, args.width) - first_x

        def reduce_unrolled(channel: Value) -> None:
            assert unrolled
            ys = [isa.clamp(top + y, 0, args.height - 1) for y in range(unrolled[0])]
            xs = [isa.clamp(left + x, 0, args.width - 1) for x in range(unrolled[1])]
            taps = [image + y * pitch + x * args.source_pitch + channel for y in ys for x in xs]
            total = reducer.add(initial, [tap.load(block) for tap in taps])
            reducer.store(target + channel, total, scalar(len(taps), INT64))

        def reduce_in_loops(channel: Value) -> None:
            corner = image + first_y * pitch + first_x * args.source_pitch + channel

            def add_row(corner: Pointer, y: Value, total: Value) -> Value:
                def add(start: Value, taps: int, total: Value) -> Value:
                    first = corner + y * pitch + start * args.source_pitch
                    loads = [(first + tap * args.source_pitch).load(block) for tap in range(taps)]
                    return reducer.add(total, loads)

                groups = quotient(columns, _TAPS_AT_ONCE)
                done = groups * _TAPS_AT_ONCE
                total = repeat_if_any(
                    groups, lambda group, t: add(group * _TAPS_AT_ONCE, _TAPS_AT_ONCE, t), total
                )
                return repeat_if_any(columns - done, lambda x, t: add(done + x, 1, t), total)

            def add_plane(z: Value | int, total: Value) -> Value:
                start = corner + z * args.height * pitch if planes is not None else corner
                return repeat(rows, partial(add_row, start), total)  # type: ignore[no-any-return]

            if planes is None:
                reducer.store(target + channel, add_plane(0, initial), rows * columns)
            else:
                total = repeat(planes, add_plane, initial)
                reducer.store(target + channel, total, planes * rows * columns)

        channels = args.stop_channel - args.first_channel
        cover(channels, block, reduce_unrolled if unrolled else reduce_in_loops)

    @tile
    def reduce_row(args: ReduceWindowsCall, row: Value) -> None:
        reducer = _Reducer(isa, args, combine, finish)
        if isa.tier.is_arm and combine in ("max", "min") and reducer.dtype == FLOAT32:
            reducer.combine = partial(math, f"{combine}num")  # one instruction, and it skips NaNs
        plane, planes = _planes(args, row / args.output_height)
        pixels = plane * args.height * args.width
        image = args.source + pixels * args.source_pitch + args.first_channel
        top = row % args.output_height * args.stride_height - args.top

        def pixel(x: Value, _: None) -> None:
            offset = (row * args.output_width + x) * args.target_pitch + args.first_channel
            left = x * args.stride_width - args.left
            reduce_pixel(args, reducer, image, planes, top, left, args.target + offset)

        repeat(args.output_width, pixel)

    def nest(args: ReduceWindowsCall) -> None:
        for row in range(args.first_row, args.stop_row):
            reduce_row(args, row)

    return nest


def _row_start(args: ReduceRowsCall, reducer: _Reducer, first: Value) -> Value:
    return reducer.initial if reducer.sums else select(args.from_first > 0, first, reducer.initial)


def reduce_rows(isa: Isa, combine: str, finish: str, lanes: int) -> LoopNest:
    """Rows of at least `lanes` elements."""

    @tile
    def reduce_row(args: ReduceRowsCall, row: Value) -> None:
        reducer, source = _Reducer(isa, args, combine, finish), args.source + row * args.length
        whole = quotient(args.length - 1, lanes)
        # The last vector steps back to stay whole, so a sum blanks the lanes that it repeats.
        last = (source + (args.length - lanes)).load(lanes)
        if reducer.sums:
            repeated = ((whole + 1) * lanes - args.length).astype(last.dtype)
            last = select(vector(range(lanes), last.dtype) >= repeated, last, 0)
        total = reducer.add(_row_start(args, reducer, source.load()).splat(lanes), [last])
        total = repeat_if_any(
            whole, lambda at, total: reducer.add(total, [(source + at * lanes).load(lanes)]), total
        )
        reducer.store(args.target + row, across_lanes(reducer.combine, total), args.length)

    def nest(args: ReduceRowsCall) -> None:
        for row in range(args.rows):
            reduce_row(args, row)

    return nest


def reduce_short_rows(isa: Isa, combine: str, finish: str, length: int, lanes: int) -> LoopNest:
    """A row to each lane, for at least `lanes` rows."""

    @tile
    def reduce_all(args: ReduceShortRowsCall) -> None:
        reducer = _Reducer(isa, args, combine, finish)

        def reduction(row: Value) -> None:
            loaded = (args.source + row * length).load(lanes * length)
            columns = [loaded[start::length] for start in range(length)]
            total = reducer.add(reducer.initial.splat(lanes), columns)
            reducer.store(args.target + row, total, scalar(length, INT64))

        cover(args.rows, lanes, reduction)

    def nest(args: ReduceShortRowsCall) -> None:
        reduce_all(args)

    return nest
