"""Depthwise convolution. `steps.depthwise_filter` explains the layout."""

from collections.abc import Callable

from ...core.elements import INT16, INT64, UINT8
from ...core.sizes import ceil_div
from ...numerics.scaling import Rounding
from ...simd.portable import Grid, Isa, Multiplier
from ...simd.tile import LoopNest, tile
from ...simd.vector import Pointer, Value, fence, interleave, minimum, repeat, scalar, select, when
from ...target.dots import Dot
from ..copy.padding_kernel import convert
from ..weighted.epilogue_kernel import scale_tile, start_tile, store_tile
from ..weighted.wide_sums_kernel import WideSums
from .call import DepthwiseCall, DepthwiseTile, InterleavedDepthwiseCall

_HELD_TAPS = 5  # weights that stay in registers while the columns pass by
_MOST_UNROLLED_TAPS = 15


def _accumulate_row(
    multiplier: Multiplier,
    shape: DepthwiseTile,
    accumulators: Grid,
    column_at: Callable[[int], Pointer],
    weights: Pointer,
) -> Grid:
    """One filter row. Each input column is loaded once for all the outputs that it reaches."""
    accumulators, vectors = [list(row) for row in accumulators], len(accumulators[0])
    vector_size = multiplier.lanes * multiplier.dot.kr
    for first in range(0, vectors, multiplier.loaded_together):
        count, at = min(multiplier.loaded_together, vectors - first), first * vector_size
        for start in range(0, shape.taps, _HELD_TAPS):
            uses: dict[int, list[tuple[int, list[Value]]]] = {}
            for tap in range(start, min(start + _HELD_TAPS, shape.taps)):
                held = multiplier.load(weights + tap * vectors * vector_size + at, count)
                for x in range(shape.pixels):
                    uses.setdefault(x * shape.stride + tap, []).append((x, held))
            for column in sorted(uses):
                loaded = multiplier.load(column_at(column) + at, count)
                for x, held in uses[column]:
                    for vector, pair in enumerate(zip(loaded, held), first):
                        accumulators[x][vector] = multiplier.accumulate(
                            accumulators[x][vector], *pair
                        )
    return accumulators


def _each_pass(shape: DepthwiseTile, body: Callable[..., Grid], accumulators: Grid) -> Grid:
    if shape.passes * shape.taps > _MOST_UNROLLED_TAPS:
        return list(repeat(scalar(shape.passes, INT64), body, accumulators))
    for number in range(shape.passes):
        accumulators = body(number, accumulators)
    return accumulators


def _whole_sums(
    multiplier: Multiplier, args: DepthwiseCall, accumulators: Grid, lane: Value
) -> Grid:
    if args.epilogue.bias.dtype != INT64:
        return accumulators
    return WideSums(
        multiplier, args.epilogue.bias + lane, len(accumulators), len(accumulators[0])
    ).plus(accumulators)


def input_row(args: DepthwiseCall, y: Value, channel: Value | int) -> Pointer:
    exists = (y >= 0) & (y < args.image.bottom)
    row: Pointer = select(
        exists, args.image.source + y * args.image.source_stride + channel, args.image.blank_row
    )
    return row


def _places(
    args: DepthwiseCall, shape: DepthwiseTile, row: Value, x: Value, channel: Value
) -> list[Value]:
    start = row * args.region.target_stride + x * args.region.pixel_stride + channel
    return [start + pixel * args.region.pixel_stride for pixel in range(shape.pixels)]


def direct(
    isa: Isa, rounding: Rounding, dot: Dot, shape: DepthwiseTile, margins: tuple[int, int]
) -> LoopNest:
    """Inputs read in place. A tile's first `left` and last `right` columns may be padding."""
    isa = isa.for_dot(dot)
    multiplier, vectors = isa.multiplier(dot), ceil_div(shape.width, isa.lanes)
    lanes = vectors * isa.lanes
    left, right = margins
    span = (shape.pixels - 1) * shape.stride + shape.taps

    @tile
    def convolve_tile(args: DepthwiseCall, block: Value, row: Value, x: Value) -> None:
        channel = minimum(block * shape.width, args.region.channels - shape.width)
        weights = args.weights + block * (shape.passes * shape.taps * lanes)
        x = minimum(x, args.region.outputs - shape.pixels)  # the last tile steps back to stay whole
        first = x * shape.stride - args.image.left

        def one_pass(number: Value, accumulators: Grid) -> Grid:
            start = input_row(args, args.image.top + row * args.region.row_step + number, channel)
            columns = [start + first * args.image.column_stride]
            while len(columns) < span:
                columns.append(columns[-1] + args.image.column_stride)

            def column_at(column: int) -> Pointer:
                if left <= column < span - right:
                    return columns[column]
                inside = (first + column).view("uint64") < args.image.inside.view("uint64")
                return select(inside, columns[column], args.image.blank_row)  # type: ignore[no-any-return]

            taps = weights + number * (shape.taps * lanes)
            return _accumulate_row(multiplier, shape, accumulators, column_at, taps)

        accumulators = start_tile(
            isa, dot, rounding, args.epilogue, block * lanes, vectors, [0] * shape.pixels
        )
        accumulators = _whole_sums(
            multiplier, args, _each_pass(shape, one_pass, accumulators), block * lanes
        )
        places = _places(args, shape, row, x, channel)
        store_tile(isa, rounding, args.epilogue, accumulators, block * lanes, places, shape.width)

    pixels = shape.pixels

    def nest(args: DepthwiseCall) -> None:
        for row in range(args.region.rows):
            for x in range(0, args.region.outputs, pixels):
                for block in range(args.region.first_block, args.region.stop_block):
                    convolve_tile(args, block, row, x)

    return nest


def interleaved(
    isa: Isa, dot: Dot, shape: DepthwiseTile, advance: int, rounding: Rounding
) -> LoopNest:
    """Inputs read from a ring of word rows that is filled as the outputs move down."""
    isa = isa.for_dot(dot)
    multiplier, vectors = isa.multiplier(dot), ceil_div(shape.width, isa.lanes)
    lanes, width = vectors * isa.lanes, shape.width
    column_size = lanes * dot.kr
    pass_size = shape.taps * column_size
    pass_step = dot.kr // advance
    slots = (shape.passes - 1) * pass_step + 1

    def word_row(args: InterleavedDepthwiseCall, number: Value) -> Pointer:
        slot = (number.view("uint64") % slots).view(INT64)
        return args.ring + slot * args.span * column_size

    def store_words(args: InterleavedDepthwiseCall, rows: list[Pointer], target: Pointer) -> None:
        for start in range(0, lanes, 16):
            loaded = [(row + start).load(min(16, lanes - start)) for row in rows]
            if dot.is_bytewise and loaded[0].dtype != dot.activation:
                loaded = [
                    convert(values, args.conversion.offset, dot.activation) for values in loaded
                ]
            for number, words in enumerate(_interleave_rows(isa, loaded)):
                if not dot.is_bytewise:
                    words = convert(words, args.conversion.offset, dot.activation)
                (target + start * dot.kr + 16 * number).store(words)

    @tile
    def pad_column(args: InterleavedDepthwiseCall, slot: Value, column: Value) -> None:
        target = args.ring + (slot * args.span + column) * column_size
        zero = convert(args.image.blank_row.load(), args.conversion.offset, dot.activation)
        target.store(zero.splat(column_size))

    @tile
    def stage_row(args: InterleavedDepthwiseCall, channel: Value, number: Value) -> None:
        top = args.image.top + number * advance
        rows = [input_row(args, top + lane, channel) for lane in range(dot.kr)]
        target = word_row(args, number) + args.image.left * column_size

        def column(x: Value, _: None) -> None:
            store_words(
                args, [row + x * args.image.column_stride for row in rows], target + x * column_size
            )

        with when(args.image.inside > 0):
            repeat(args.image.inside, column)

    @tile
    def convolve_row(
        args: InterleavedDepthwiseCall, block: Value, channel: Value, row: Value
    ) -> None:
        top = row * args.region.row_step
        first, phase = top >> (advance.bit_length() - 1), top & (advance - 1)
        weights = args.weights + (block * advance + phase) * (shape.passes * pass_size)
        layers = (args.conversion.layers + block).load() if args.conversion.layers else None

        def convolve_tile(index: Value, _: None) -> None:
            # The last tile steps back to stay whole.
            x = minimum(index * shape.pixels, args.region.outputs - shape.pixels)

            def one_layer(weights: Pointer, accumulators: Grid) -> Grid:
                def one_pass(number: Value, accumulators: Grid) -> Grid:
                    words = word_row(args, first + number * pass_step)
                    words += x * (shape.stride * column_size)
                    taps = weights + number * pass_size
                    return _accumulate_row(
                        multiplier, shape, accumulators, lambda at: words + at * column_size, taps
                    )

                return _each_pass(shape, one_pass, accumulators)

            def next_layer(number: Value, accumulators: Grid) -> Grid:
                fence()  # or LLVM hoists the words out of this loop, onto the stack
                return one_layer(weights + number * args.conversion.layer_size, accumulators)

            ranges = [0] * shape.pixels
            accumulators = start_tile(
                isa, dot, rounding, args.epilogue, block * lanes, vectors, ranges
            )
            if layers is None:
                accumulators = one_layer(weights, accumulators)
            else:
                accumulators = repeat(layers, next_layer, accumulators)
            accumulators = _whole_sums(multiplier, args, accumulators, block * lanes)
            if rounding == Rounding.SCALED:
                accumulators = scale_tile(isa, args.epilogue, accumulators, block * lanes, ranges)
            places = _places(args, shape, row, x, channel)
            store_tile(isa, rounding, args.epilogue, accumulators, block * lanes, places, width)

        repeat((args.region.outputs + (shape.pixels - 1)) / shape.pixels, convolve_tile)

    def nest(args: InterleavedDepthwiseCall) -> None:
        for slot in range(slots):
            for gap in range(args.span - args.image.inside):
                pad_column(args, slot, gap if gap < args.image.left else gap + args.image.inside)
        last = args.region.channels - width
        for block in range(args.region.first_block, args.region.stop_block):
            channel = block * width if block * width < last else last
            staged = 0
            for row in range(args.region.rows):
                first = row * args.region.row_step // advance
                if staged < first:
                    staged = first
                while staged < first + slots:
                    stage_row(args, channel, staged)
                    staged += 1
                convolve_row(args, block, channel, row)

    return nest


def _interleave_rows(isa: Isa, rows: list[Value]) -> list[Value]:
    """Element i of every row, then element i + 1 of every row, in pieces of 16."""
    if len(rows) == 1:
        return rows
    pairs = [interleave(*pair) for pair in zip(rows[::2], rows[1::2])]
    if len(pairs) == 2:
        pairs = [interleave(*(pair.view(INT16) for pair in pairs)).view(UINT8)]
    return [isa.in_own_register(piece.astype(rows[0].dtype)) for piece in pairs[0].pieces(16)]
