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
    EMPTY_PRODUCT,
    NarrowPixels,
    ReduceCall,
    ReduceRowsCall,
    ReduceShortRowsCall,
    ReduceWindowsCall,
)

Taps = tuple[int, int]
# A loop along a window's row adds this many taps at a time. The figure is an estimate.
_UNROLLED_COLUMNS = 4
_COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": lambda accumulator, value: accumulator + value,
    "squares": lambda accumulator, value: accumulator + value * value,
    "product": lambda accumulator, value: accumulator * value,
    "max": maximum,
    "min": minimum,
}


def _unchanged(isa: Isa, args: ReduceCall, accumulator: Value, count: Value) -> Value:
    return accumulator


def _average(
    isa: Isa, args: ReduceCall, accumulator: Value, count: Value, precision: str = "float32"
) -> Value:
    """Divide by the count. Quantized sums go through floats of the given `precision`."""
    if accumulator.dtype != INT32:
        return accumulator / count.astype(accumulator.dtype)
    # Quantized values round half away from zero. The extra 0.5 keeps the reciprocal's error from
    # crossing an integer.
    real, nudge = accumulator.astype(precision), (count >> 1).astype(precision) + 0.5
    nudged = real + (math("copysign", nudge, real) if args.source.dtype.kind == "i" else nudge)
    return (nudged * (1 / count.astype(precision))).astype(INT32)


def _rescale(isa: Isa, args: ReduceCall, accumulator: Value, count: Value) -> Value:
    offset, multiplier, left, right, zero_point = (
        value.astype(INT32).splat(accumulator.lanes)
        for value in (args.offset, args.multiplier, args.shift_left, args.shift_right, args.zero)
    )
    return isa.rescale(accumulator - offset, multiplier, left, right) + zero_point


def _root_of_average(isa: Isa, args: ReduceCall, accumulator: Value, count: Value) -> Value:
    return math("sqrt", accumulator / count.astype(accumulator.dtype))


def _scaled_product(args: ReduceCall, product: Value) -> Value:
    """Scale by a 16-bit multiplier, with one rounding. The result wraps in 32 bits."""
    nudged = product * args.multiplier + (1 << args.shift_right - 1)
    return (nudged >> args.shift_right).astype(INT32)


def _quantized_product(args: ReduceCall, accumulator: Value, value: Value) -> Value:
    factor = value.astype(INT64) - args.offset
    product = _scaled_product(args, accumulator * factor).astype(INT64)
    return select(accumulator.equals(EMPTY_PRODUCT), factor, product)  # type: ignore[no-any-return]


def _rescale_product(isa: Isa, args: ReduceCall, accumulator: Value, count: Value) -> Value:
    return (_scaled_product(args, accumulator) + args.zero.astype(INT32)).astype(INT64)


FINISHES: dict[str, Callable[[Isa, ReduceCall, Value, Value], Value]] = {
    "keep": _unchanged,
    "average": _average,
    "long_average": partial(_average, precision="float64"),
    "root_of_average": _root_of_average,
    "rescale": _rescale,
    "rescale_product": _rescale_product,
}


class _Reducer:
    """Emits the arithmetic of one `Reduction`."""

    def __init__(self, isa: Isa, args: ReduceCall, combine: str, finish: str) -> None:
        self.isa, self.args, self.finish = isa, args, FINISHES[finish]
        self.combine = _COMBINE.get(combine) or partial(_quantized_product, args)
        self.sums, self.stored = combine == "sum", args.source.dtype
        self.dtype = INT64 if combine == "quantized_product" else self.stored
        if self.sums:
            self.dtype = np.dtype(dispatch(self.stored, floats="f4", quantized="i4", integers="i8"))
        self.initial = args.initial.astype(self.dtype)
        self.is_not_idempotent = combine not in ("max", "min")

    def add(self, accumulator: Value, values: list[Value]) -> Value:
        """Combine some vectors of inputs into the accumulator."""
        if self.sums:
            wide = INT16 if self.stored in BYTES else self.dtype
            subtotal = pairwise(self.combine, [value.astype(wide) for value in values])
            return accumulator + subtotal.astype(self.dtype)
        # The order matters: a NaN among the values is skipped, and a product rounds at each factor.
        for value in values:
            accumulator = self.combine(accumulator, value)
        return accumulator

    def store(self, target: Pointer, accumulator: Value, count: Value) -> None:
        """Finish an accumulator of `count` elements, clamp it, and store it."""
        result = self.finish(self.isa, self.args, accumulator, count)
        low, high = self.args.low, self.args.high
        if self.sums and self.stored in BYTES and result.lanes >= 8:
            target.store(self.isa.to_bytes([result], scalar(0, INT64), low, high))
        elif self.sums and self.stored == INT16:
            target.store(self.isa.to_shorts([result], low, high))
        else:
            result = self.isa.clamp(result, low.astype(self.dtype), high.astype(self.dtype))
            target.store(result.astype(self.stored))


def _input_planes(args: ReduceWindowsCall, output: Value) -> tuple[Value, Value | None]:
    """Return an output plane's first input plane, and the number of planes that a 3-D pool
    reads."""
    if args.depth is None:
        return output, None
    front = output % args.output_depth * args.stride_depth - args.front
    first = maximum(front, 0)
    count = minimum(front + args.window_depth, args.depth) - first
    return output / args.output_depth * args.depth + first, count


class _Windows:
    """Emits the windows of one output row. Each window is clipped to the image, and must overlap
    it."""

    def __init__(
        self, args: ReduceWindowsCall, reducer: _Reducer, row: Value, unrolled: Taps | None
    ) -> None:
        self.args, self.reducer, self.unrolled = args, reducer, unrolled
        plane, self.planes = _input_planes(args, row / args.output_height)
        self.row_stride = args.width * args.source_stride
        self.image = args.source + plane * args.height * self.row_stride + args.first_channel
        self.target = (
            args.target + row * args.output_width * args.target_stride + args.first_channel
        )
        self.top = row % args.output_height * args.stride_height - args.top
        self.first_y = maximum(self.top, 0)
        self.rows = minimum(self.top + args.window_height, args.height) - self.first_y

    def pixel(self, x: Value, block: int) -> None:
        """Emit one output pixel, `block` channels at a time."""
        args = self.args
        left, target = x * args.stride_width - args.left, self.target + x * args.target_stride
        columns = minimum(left + args.window_width, args.width) - maximum(left, 0)

        def reduce_by(method: Callable[..., Value], count: Value) -> None:
            def reduce_block(channel: Value) -> None:
                accumulator = method(self.image + channel, left, columns, block)
                self.reducer.store(target + channel, accumulator, count)

            cover(args.stop_channel - args.first_channel, block, reduce_block)

        self._dispatch(columns, reduce_by)

    def narrow_pixels(self, x: Value, narrow: NarrowPixels) -> None:
        """Emit several output pixels at once. Reduce as if the stride were 1, and keep the lanes
        needed."""
        args, (channels, stride, pixels) = self.args, narrow
        kept = [at * stride * channels + n for at in range(pixels) for n in range(channels)]

        def reduce_by(method: Callable[..., Value], count: Value) -> None:
            left, lanes = x * stride - args.left, pixels * stride * channels
            accumulator = method(self.image, left, args.window_width, lanes).shuffle(kept)
            self.reducer.store(self.target + x * channels, accumulator, count)

        self._dispatch(args.window_width, reduce_by)

    def _dispatch(self, columns: Value, reduce_by: Callable[..., None]) -> None:
        """Call `reduce_by` with the unrolled method or the looped one, and the number of taps that
        count.

        An unrolled window reads the image's edge again in place of padding. That is harmless for a
        maximum or a minimum, but any other reduction must loop where there is padding.
        """
        needs_loops = scalar(not self.unrolled, BOOL)
        if self.unrolled:
            if self.reducer.is_not_idempotent:
                needs_loops = self._padded_taps(columns) > 0
            with when(~needs_loops):
                reduce_by(self._unrolled_window, scalar(self.unrolled[0] * self.unrolled[1], INT64))
        if self.reducer.is_not_idempotent or not self.unrolled:
            with when(needs_loops):
                reduce_by(self._looped_window, self._count(columns))

    def _padded_taps(self, columns: Value) -> Value:
        return self.args.window_height * self.args.window_width - self.rows * columns

    def _count(self, columns: Value) -> Value:
        if self.args.fill is not None:
            return self.args.window_height * self.args.window_width
        return self.rows * columns * (1 if self.planes is None else self.planes)

    def _initial(self, columns: Value, lanes: int) -> Value:
        """Return the starting accumulator, which includes any padding that takes part."""
        start = self.reducer.initial
        if self.args.fill is not None:
            fill, missing = self.args.fill.astype(start.dtype), self._padded_taps(columns)
            if self.reducer.sums:
                fill *= missing.astype(start.dtype)
            start = select(missing > 0, self.reducer.combine(start, fill), start)
        return start.splat(lanes)

    def _unrolled_window(self, image: Pointer, left: Value, columns: Value, lanes: int) -> Value:
        args, clamp = self.args, self.reducer.isa.clamp
        assert self.unrolled
        ys = [clamp(self.top + y, 0, args.height - 1) for y in range(self.unrolled[0])]
        xs = [clamp(left + x, 0, args.width - 1) for x in range(self.unrolled[1])]
        taps = [image + y * self.row_stride + x * args.source_stride for y in ys for x in xs]
        return self.reducer.add(self._initial(columns, lanes), [tap.load(lanes) for tap in taps])

    def _looped_window(self, image: Pointer, left: Value, columns: Value, lanes: int) -> Value:
        args, row_stride = self.args, self.row_stride
        corner = image + self.first_y * row_stride + maximum(left, 0) * args.source_stride

        def add_row(corner: Pointer, y: Value, accumulator: Value) -> Value:
            def add(start: Value, taps: int, accumulator: Value) -> Value:
                first = corner + y * row_stride + start * args.source_stride
                loads = [(first + tap * args.source_stride).load(lanes) for tap in range(taps)]
                return self.reducer.add(accumulator, loads)

            groups = quotient(columns, _UNROLLED_COLUMNS)
            done = groups * _UNROLLED_COLUMNS
            accumulator = repeat_if_any(
                groups,
                lambda group, t: add(group * _UNROLLED_COLUMNS, _UNROLLED_COLUMNS, t),
                accumulator,
            )
            return repeat_if_any(columns - done, lambda x, t: add(done + x, 1, t), accumulator)

        def add_plane(z: Value | int, accumulator: Value) -> Value:
            start = corner + z * args.height * row_stride if self.planes is not None else corner
            return repeat(self.rows, partial(add_row, start), accumulator)  # type: ignore[no-any-return]

        start = self._initial(columns, lanes)
        return add_plane(0, start) if self.planes is None else repeat(self.planes, add_plane, start)


def _inner_outputs(args: ReduceWindowsCall, narrow: NarrowPixels) -> tuple[Value, Value]:
    """Return the first output whose loads stay inside the row, and the number of such outputs.

    The number is 0 if they would not fill a vector.
    """
    first = (args.left + (narrow.stride - 1)) / narrow.stride
    stop = (args.width + args.left - args.window_width + 1) / narrow.stride
    count = minimum(stop, args.output_width) - first
    return first, select(count >= narrow.pixels, count, 0)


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
        # The accumulator starts from a number and so is never a NaN, as `isa.extreme` requires.
        if not reducer.is_not_idempotent:
            reducer.combine = partial(isa.extreme, combine)
        windows = _Windows(args, reducer, row, unrolled)
        if not narrow:
            repeat(args.output_width, lambda x, _: windows.pixel(x, block))
            return
        first, count = _inner_outputs(args, narrow)
        with when(count > 0):
            cover(count, narrow.pixels, lambda x: windows.narrow_pixels(first + x, narrow))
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
    """Build the kernel that reduces along each row, and then across the lanes."""

    @tile
    def reduce_row(args: ReduceRowsCall, row: Value) -> None:
        reducer, source = _Reducer(isa, args, combine, finish), args.source + row * args.length
        leading = quotient(args.length - 1, lanes)
        # The last vector overlaps the one before it, so a sum zeroes the lanes that it repeats.
        last = (source + (args.length - lanes)).load(lanes)
        if reducer.sums:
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
        reducer = _Reducer(isa, args, combine, finish)

        def reduce_group(row: Value) -> None:
            loaded = (args.source + row * length).load(lanes * length)
            columns = [loaded[start::length] for start in range(length)]
            accumulator = reducer.add(reducer.initial.splat(lanes), columns)
            reducer.store(args.target + row, accumulator, scalar(length, INT64))

        cover(args.rows, lanes, reduce_group)

    def nest(args: ReduceShortRowsCall) -> None:
        reduce_all(args)

    return nest
