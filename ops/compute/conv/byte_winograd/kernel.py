"""Winograd's F(2, 3) on bytes: sampling rows, mending the samples that wrap, and interpolating."""

from typing import Any

from ....core.elements import INT8, INT16, INT32, INT64, UINT8
from ....numerics.scaling import Rounding
from ....numerics.winograd import TAPS
from ....simd.arm import neon
from ....simd.loops import either, quotient
from ....simd.portable import Grid, Isa
from ....simd.tile import LoopNest, tile
from ....simd.vector import Pointer, Value, call, minimum, on_stack, repeat, scalar, select, when
from ....target.dots import Dot
from ...gemm.inner_loop_kernel import Outliers
from ...weighted.epilogue_kernel import load_requantization, store_tile
from .call import (
    CHANNEL,
    COLUMN,
    K_GROUP,
    PAIR,
    POSITION,
    POSITIONS,
    SAFE_LEVELS,
    SAMPLED_TOGETHER,
    WRAP_WORDS,
    InterpolateRowsCall,
    SampleRowsCall,
    UnwrapCall,
)

_SIGNS = 0x8080808080808080 - 2**64  # of eight bytes


def _is_below(index: Value, limit: Value) -> Value:
    """And not negative."""
    return index.view("uint64") < limit.view("uint64")


def _samples(levels: list[Value]) -> list[Value]:
    """Of four rows' levels above the lowest safe one."""
    first, second, third, fourth = levels
    return [first - third, second + third - SAFE_LEVELS, third - second, fourth - second]


def _nibbles(conditions: Value) -> Value:
    """Four bits for each of 16 lanes, which NEON makes more quickly than one."""
    words = (-conditions.astype(UINT8)).disguised("w").view("uint16")
    return (words >> 4).astype(UINT8).view(INT64)[0]


def _list_wraps(args: SampleRowsCall, inputs: list[Value], place: dict[int, Value]) -> None:
    lanes = SAMPLED_TOGETHER
    exact = _samples([each.astype(INT16) - args.lowest_safe.astype(INT16) for each in inputs])
    lacking = on_stack(INT8, POSITIONS * lanes)
    for position, samples in enumerate(exact):
        (lacking + position * lanes).store((samples + 128 >> 8).astype(INT8))

    def list_position(position: Value, _: None) -> None:
        row = lacking + position * lanes
        marks = _nibbles(row.load(lanes).differs(0)) & 0x1111111111111111

        def list_one(_: Value, marks: Value) -> Value:
            lane = call("llvm.cttz.i64", INT64, 0, marks, scalar(1, bool)) >> 2
            args.wraps.store(count := args.wraps.load() + 1)
            entry = {**place, POSITION: position, CHANNEL: place[CHANNEL] + lane}
            entry[K_GROUP] = row[lane].view(UINT8).astype(INT64) << (lane & 3) * 8
            for word, value in entry.items():
                (args.wraps + count * WRAP_WORDS + word).store(value.astype(INT32))
            return marks & (marks - 1)  # type: ignore[no-any-return]

        with when(marks.differs(0)):
            repeat(call("llvm.ctpop.i64", INT64, 0, marks), list_one, marks)

    repeat(scalar(POSITIONS, INT64), list_position)


def sample_rows(isa: Isa) -> LoopNest:
    lanes = SAMPLED_TOGETHER

    def sample_pixel(args: SampleRowsCall, rows: list[Pointer], pair: Value, column: Value) -> None:
        target = args.target + (pair * args.columns + column) * args.channels

        def sample(number: Value, _: None) -> None:
            inputs = [(row + number * lanes).load(lanes) for row in rows]
            levels = [each.view(UINT8) - args.lowest_safe.astype(UINT8) for each in inputs]
            for position, samples in enumerate(_samples(levels)):
                (target + position * args.position_stride + number * lanes).store(samples)
            union = levels[0] | levels[1] | levels[2] | levels[3]
            is_safe = (neon("umaxp.v16i8", union, union, union).view(INT64)[0] & _SIGNS).equals(0)

            def list_wraps() -> None:
                with when(args.wraps.load().astype(INT64) <= args.most_wraps):
                    _list_wraps(args, inputs, {PAIR: pair, COLUMN: column, CHANNEL: number * lanes})

            either(is_safe, lambda: None, list_wraps)

        repeat(quotient(args.channels, lanes), sample)

    @tile
    def sample_pairs(args: SampleRowsCall) -> None:
        def sample_pair(pair: Value, _: None) -> None:
            lines = [args.top + 2 * pair + line for line in range(POSITIONS)]
            starts = [args.source + line * args.width * args.pixel_stride for line in lines]
            widths = [select(_is_below(line, args.height), args.width, 0) for line in lines]

            def sample_column(column: Value, _: None) -> None:
                x = column - args.left
                rows = [
                    select(_is_below(x, width), start + x * args.pixel_stride, args.blank)
                    for start, width in zip(starts, widths)
                ]
                sample_pixel(args, rows, pair, column)

            repeat(args.columns, sample_column)

        args.wraps.store(scalar(0, INT32))
        repeat(args.pairs, sample_pair)

    def nest(args: SampleRowsCall) -> None:
        sample_pairs(args)

    return nest


def unwrap(isa: Isa, dot: Dot, panel_width: int) -> LoopNest:
    multiplier, vectors = isa.multiplier(dot), panel_width // isa.lanes

    @tile
    def unwrap_sample(args: UnwrapCall, number: Value) -> None:
        entry = args.wraps + (number + 1) * WRAP_WORDS
        position, pair, column, channel = (
            entry[word].astype(INT64) for word in (POSITION, PAIR, COLUMN, CHANNEL)
        )
        k_group = [(entry + K_GROUP).view(INT8)]
        panel = args.weights + position * args.channels * (TAPS * panel_width)
        outliers = Outliers(args.outliers, position, dot, panel_width)

        def add_tap(tap: int) -> None:
            place = tap * args.channels + (channel & -dot.kr)

            def add_outlier(accumulators: Grid, _: Value, own: Value, weights: Pointer) -> Any:
                return either(
                    own.astype(INT64).differs(place),
                    lambda: accumulators,
                    lambda: multiplier.multiply(accumulators, k_group, weights, 1),
                )

            accumulators = [[isa.zeros(dot)] * vectors]
            accumulators = multiplier.multiply(
                accumulators, k_group, panel + place * panel_width, 1
            )
            pixel = pair * args.width + column - tap
            sums = args.sums + (pixel * POSITIONS + position) * panel_width
            for at, total in enumerate(outliers.fold(add_outlier, accumulators)[0]):
                own = sums + at * isa.lanes
                own.store(own.load(isa.lanes) + (total << 8))

        for tap in range(TAPS):
            with when(_is_below(column - tap, args.width)):
                add_tap(tap)

    def nest(args: UnwrapCall) -> None:
        for number in range(args.wraps[0]):
            unwrap_sample(args, number)

    return nest


def interpolate_rows(isa: Isa, rounding: Rounding, panel_width: int) -> LoopNest:
    lanes, first = isa.lanes, range(0, panel_width, isa.lanes)

    @tile
    def interpolate(args: InterpolateRowsCall) -> None:
        lane = scalar(0, INT64)
        requantization = [
            load_requantization(isa, rounding, args.epilogue, lane, at // lanes) for at in first
        ]
        biases = [
            (args.epilogue.bias + at).load(lanes) + (args.lift + at).load(lanes) for at in first
        ]

        def outputs(source: Pointer, bias: Value) -> tuple[Value, Value]:
            sums = [(source + at * panel_width).load(lanes) for at in range(POSITIONS)]
            shared = neon("shadd.v4i32", bias, sums[1], sums[2]) + bias
            return shared - sums[2] + sums[3], shared + sums[0]

        def interpolate_pair(pair: Value, _: None) -> None:
            # A row beyond the image falls on its last one, which is stored after it.
            lines = minimum(2 * pair + 1, args.height - 1), 2 * pair

            def interpolate_column(x: Value, _: None) -> None:
                source = args.source + (pair * args.width + x) * (POSITIONS * panel_width)
                columns = [outputs(source + at, bias) for at, bias in zip(first, biases)]
                offsets = [(line * args.width + x) * args.pixel_stride for line in lines]
                accumulators = [list(row) for row in zip(*columns)]
                store_tile(
                    isa,
                    rounding,
                    args.epilogue,
                    accumulators,
                    lane,
                    offsets,
                    panel_width,
                    requantization,
                )

            repeat(args.width, interpolate_column)

        repeat(quotient(args.height + 1, 2), interpolate_pair)

    def nest(args: InterpolateRowsCall) -> None:
        interpolate(args)

    return nest
