"""Sums, products and extremes over windows and rows. `steps.reducing` chooses among them."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...core.elements import BOOL, BYTES, INT16, INT32, INT64, dispatch
from ...simd.loops import across_lanes, cover, pairwise, quotient, repeat_if_any
from ...simd.portable import Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import (
    Pointer,
    Value,
    math,
    maximum,
    minimum,
    repeat,
    scalar,
    select,
    vector,
    when,
)
from .call import (
    NO_FACTOR_YET,
    NarrowPixels,
    ReduceCall,
    ReduceRowsCall,
    ReduceShortRowsCall,
    ReduceWindowsCall,
)

Taps = tuple[int, int]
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
    nudged = product * args.multiplier + (1 << args.shift_right - 1)
    return (nudged >> args.shift_right).astype(INT32)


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
        self.counts_repeats = combine not in ("max", "min")

    def add(self, total: Value, values: list[Value]) -> Value:
        if self.sums:
            wide = INT16 if self.stored in BYTES else self.dtype
            subtotal = pairwise(self.combine, [value.astype(wide) for value in values])
            return total + subtotal.astype(self.dtype)
        for value in values:  # in order, so that a NaN is passed over
            total = self.combine(total, value)
        return total

    def store(self, target: Pointer, total: Value, count: Value) -> None:
        result = self.finish(self.isa, self.args, total, count)
        low, high = self.args.low, self.args.high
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


class _Windows:
    """Emits the windows of one row of outputs. Each is cut to the image, and must overlap it."""

    def __init__(
        self, args: ReduceWindowsCall, reducer: _Reducer, row: Value, unrolled: Taps | None
    ) -> None:
        self.args, self.reducer, self.unrolled = args, reducer, unrolled
        plane, self.planes = _planes(args, row / args.output_height)
        self.row_stride = args.width * args.source_stride
        self.image = args.source + plane * args.height * self.row_stride + args.first_channel
        self.target = (
            args.target + row * args.output_width * args.target_stride + args.first_channel
        )
        self.top = row % args.output_height * args.stride_height - args.top
        self.first_y = maximum(self.top, 0)
        self.rows = minimum(self.top + args.window_height, args.height) - self.first_y

    def pixel(self, x: Value, block: int) -> None:
        args = self.args
        left, target = x * args.stride_width - args.left, self.target + x * args.target_stride
        columns = minimum(left + args.window_width, args.width) - maximum(left, 0)

        def reduce_by(method: Callable[..., Value], count: Value) -> None:
            def reduce_block(channel: Value) -> None:
                total = method(self.image + channel, left, columns, block)
                self.reducer.store(target + channel, total, count)

            cover(args.stop_channel - args.first_channel, block, reduce_block)

        self._choose(columns, reduce_by)

    def neighbours(self, x: Value, narrow: NarrowPixels) -> None:
        """Reduces at every position as if the stride were 1, and keeps what the stride meets."""
        args, (channels, stride, together) = self.args, narrow
        kept = [at * stride * channels + n for at in range(together) for n in range(channels)]

        def reduce_by(method: Callable[..., Value], count: Value) -> None:
            left, lanes = x * stride - args.left, together * stride * channels
            total = method(self.image, left, args.window_width, lanes).shuffle(kept)
            self.reducer.store(self.target + x * channels, total, count)

        self._choose(args.window_width, reduce_by)

    def _choose(self, columns: Value, reduce_by: Callable[..., None]) -> None:
        """An unrolled window repeats the edge in place of padding, which only a sum notices."""
        needs_loops = scalar(not self.unrolled, BOOL)
        if self.unrolled:
            if self.reducer.counts_repeats:
                needs_loops = self._missing(columns) > 0
            with when(~needs_loops):
                reduce_by(self._in_one_go, scalar(self.unrolled[0] * self.unrolled[1], INT64))
        if self.reducer.counts_repeats or not self.unrolled:
            with when(needs_loops):
                reduce_by(self._in_loops, self._count(columns))

    def _missing(self, columns: Value) -> Value:
        return self.args.window_height * self.args.window_width - self.rows * columns

    def _count(self, columns: Value) -> Value:
        if self.args.fill is not None:
            return self.args.window_height * self.args.window_width
        return self.rows * columns * (1 if self.planes is None else self.planes)

    def _start(self, columns: Value, lanes: int) -> Value:
        """The total of what lies outside the image."""
        start = self.reducer.initial
        if self.args.fill is not None:
            fill, missing = self.args.fill.astype(start.dtype), self._missing(columns)
            if self.reducer.sums:
                fill *= missing.astype(start.dtype)
            start = select(missing > 0, self.reducer.combine(start, fill), start)
        return start.splat(lanes)

    def _in_one_go(self, image: Pointer, left: Value, columns: Value, lanes: int) -> Value:
        args, clamp = self.args, self.reducer.isa.clamp
        assert self.unrolled
        ys = [clamp(self.top + y, 0, args.height - 1) for y in range(self.unrolled[0])]
        xs = [clamp(left + x, 0, args.width - 1) for x in range(self.unrolled[1])]
        taps = [image + y * self.row_stride + x * args.source_stride for y in ys for x in xs]
        return self.reducer.add(self._start(columns, lanes), [tap.load(lanes) for tap in taps])

    def _in_loops(self, image: Pointer, left: Value, columns: Value, lanes: int) -> Value:
        args, row_stride = self.args, self.row_stride
        corner = image + self.first_y * row_stride + maximum(left, 0) * args.source_stride

        def add_row(corner: Pointer, y: Value, total: Value) -> Value:
            def add(start: Value, taps: int, total: Value) -> Value:
                first = corner + y * row_stride + start * args.source_stride
                loads = [(first + tap * args.source_stride).load(lanes) for tap in range(taps)]
                return self.reducer.add(total, loads)

            groups = quotient(columns, _TAPS_AT_ONCE)
            done = groups * _TAPS_AT_ONCE
            total = repeat_if_any(
                groups, lambda group, t: add(group * _TAPS_AT_ONCE, _TAPS_AT_ONCE, t), total
            )
            return repeat_if_any(columns - done, lambda x, t: add(done + x, 1, t), total)

        def add_plane(z: Value | int, total: Value) -> Value:
            start = corner + z * args.height * row_stride if self.planes is not None else corner
            return repeat(self.rows, partial(add_row, start), total)  # type: ignore[no-any-return]

        start = self._start(columns, lanes)
        return add_plane(0, start) if self.planes is None else repeat(self.planes, add_plane, start)


def _inner_outputs(args: ReduceWindowsCall, narrow: NarrowPixels) -> tuple[Value, Value]:
    """The first output whose loads stay in a row, and how many do, if they fill a vector."""
    first = (args.left + (narrow.stride - 1)) / narrow.stride
    stop = (args.width + args.left - args.window_width + 1) / narrow.stride
    count = minimum(stop, args.output_width) - first
    return first, select(count >= narrow.together, count, 0)


def reduce_windows(
    isa: Isa,
    combine: str,
    finish: str,
    block: int,
    unrolled: Taps | None,
    narrow: NarrowPixels | None,
) -> LoopNest:
    @tile
    def reduce_row(args: ReduceWindowsCall, row: Value) -> None:
        reducer = _Reducer(isa, args, combine, finish)
        if not reducer.counts_repeats:  # it starts from a number, so no NaN can stay
            reducer.combine = partial(isa.extreme, combine)
        windows = _Windows(args, reducer, row, unrolled)
        if not narrow:
            repeat(args.output_width, lambda x, _: windows.pixel(x, block))
            return
        first, count = _inner_outputs(args, narrow)
        with when(count > 0):
            cover(count, narrow.together, lambda x: windows.neighbours(first + x, narrow))
        with when(count < args.output_width):
            others = args.output_width - count
            repeat(others, lambda x, _: windows.pixel(select(x < first, x, x + count), block))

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
