"""The tiled depthwise kernels. `filter.py` explains the k-groups and the layout of the weights.

A tile is some neighbouring pixels of one output row by a block of channels. Its accumulators stay
in registers, with channels in the lanes. For each k-group the kernel loads the weights of a few
taps, and then loads each input column once for all the outputs that it reaches.

`direct` reads the input in place, and loops over rows, then tiles, then blocks of channels.
`interleaved` loops over blocks, then rows, then tiles. Before each output row it stages the
interleaved rows that are new to it in a ring buffer.

`block * lanes` is a block's first index in the packed per-channel arrays.
"""

from collections.abc import Callable

from ...core.elements import INT16, INT64, UINT8
from ...core.sizes import ceil_div
from ...numerics.scaling import Rounding
from ...simd.loops import is_within
from ...simd.portable import Grid, Isa, Multiplier
from ...simd.tile import LoopNest, tile
from ...simd.vector import (
    Bounded,
    Pointer,
    Value,
    fence,
    interleave,
    minimum,
    repeat,
    scalar,
    select,
    when,
)
from ...target.dots import Dot
from ..copy.padding_kernel import convert
from ..weighted.epilogue_kernel import scale_tile, start_tile, store_tile
from ..weighted.wide_sums_kernel import WideSums
from .call import TAPS_IN_REGISTERS, DepthwiseCall, DepthwiseTile, InterleavedDepthwiseCall

# The loop over k-groups is unrolled only up to this many taps in all, to bound the code's size. It
# is an estimate, which unrolls a 3x3 float filter but not a 5x5 one.
_MAX_UNROLLED_TAPS = 15


def _accumulate_row(
    multiplier: Multiplier,
    shape: DepthwiseTile,
    accumulators: Grid,
    column_at: Callable[[int], Pointer],
    weights: Pointer,
) -> Grid:
    """Add one k-group's products. Each input column is loaded once for all outputs that use it."""
    vectors = len(accumulators[0])
    accumulators = [list(row) for row in accumulators]
    vector_size = multiplier.lanes * multiplier.dot.kr
    for first in range(0, vectors, multiplier.loaded_together):
        count = min(multiplier.loaded_together, vectors - first)
        at = first * vector_size
        for start in range(0, shape.taps, TAPS_IN_REGISTERS):
            # `uses` maps an input column to each output pixel that reads it, and its weights.
            uses: dict[int, list[tuple[int, list[Value]]]] = {}
            for tap in range(start, min(start + TAPS_IN_REGISTERS, shape.taps)):
                tap_weights = multiplier.load(weights + tap * vectors * vector_size + at, count)
                for x in range(shape.pixels):
                    uses.setdefault(x * shape.stride + tap, []).append((x, tap_weights))
            for column in sorted(uses):
                loaded = multiplier.load(column_at(column) + at, count)
                for x, tap_weights in uses[column]:
                    for vector, pair in enumerate(zip(loaded, tap_weights), first):
                        accumulators[x][vector] = multiplier.accumulate(
                            accumulators[x][vector], *pair
                        )
    return accumulators


def _each_k_group(shape: DepthwiseTile, body: Callable[..., Grid], accumulators: Grid) -> Grid:
    if shape.k_groups * shape.taps > _MAX_UNROLLED_TAPS:
        return list(repeat(scalar(shape.k_groups, INT64), body, accumulators))
    for number in range(shape.k_groups):
        accumulators = body(number, accumulators)
    return accumulators


def _widen_sums(
    multiplier: Multiplier, args: DepthwiseCall, accumulators: Grid, channel_offset: Value
) -> Grid:
    """Add the bias to the accumulators in 64 bits, if it is an int64. Otherwise do nothing."""
    if args.epilogue.bias.dtype != INT64:
        return accumulators
    return WideSums(
        multiplier, args.epilogue.bias + channel_offset, len(accumulators), len(accumulators[0])
    ).plus(accumulators)


def input_row(args: DepthwiseCall, y: Value, channel: Value | int) -> Pointer:
    """Return the address of a channel in input row `y`, or the padding row if `y` is outside."""
    exists = (y >= 0) & (y < args.image.bottom)
    row: Pointer = select(
        exists, args.image.source + y * args.image.source_stride + channel, args.image.padding_row
    )
    return row


def _output_offsets(
    args: DepthwiseCall, shape: DepthwiseTile, row: Value, x: Value, channel: Value
) -> list[Value]:
    start = row * args.region.target_stride + x * args.region.pixel_stride + channel
    return [start + pixel * args.region.pixel_stride for pixel in range(shape.pixels)]


def direct(
    isa: Isa,
    rounding: Rounding,
    dot: Dot,
    shape: DepthwiseTile,
    margins: tuple[int, int],
    overreads: bool,
) -> LoopNest:
    """Build the kernel that reads inputs in place. Only columns in `margins` can be padding."""
    isa = isa.for_dot(dot)
    multiplier = isa.multiplier(dot)
    vectors = ceil_div(shape.width, isa.lanes)
    lanes = vectors * isa.lanes
    left_margin, right_margin = margins
    span = (shape.pixels - 1) * shape.stride + shape.taps

    @tile
    def convolve_tile(args: DepthwiseCall, block: Value, row: Value, x: Value) -> None:
        channel = minimum(block * shape.width, args.region.channels - shape.width)
        weights = args.weights + block * (shape.k_groups * shape.taps * lanes)
        # The last tile is moved back to overlap the one before it.
        x = minimum(x, args.region.outputs - shape.pixels)
        first = x * shape.stride - args.image.left

        def add_k_group(number: Value, accumulators: Grid) -> Grid:
            start = input_row(args, args.image.top + row * args.region.row_step + number, channel)
            columns = [start + first * args.image.column_stride]
            while len(columns) < span:
                columns.append(columns[-1] + args.image.column_stride)

            def column_at(column: int) -> Pointer:
                pixel = columns[column]
                if not left_margin <= column < span - right_margin:
                    inside = is_within(first + column, args.image.inside)
                    pixel = select(inside, pixel, args.image.padding_row)
                return pixel if overreads else Bounded(pixel, shape.width)

            taps = weights + number * (shape.taps * lanes)
            return _accumulate_row(multiplier, shape, accumulators, column_at, taps)

        accumulators = start_tile(
            isa, dot, rounding, args.epilogue, block * lanes, vectors, [0] * shape.pixels
        )
        accumulators = _each_k_group(shape, add_k_group, accumulators)
        accumulators = _widen_sums(multiplier, args, accumulators, block * lanes)
        offsets = _output_offsets(args, shape, row, x, channel)
        store_tile(isa, rounding, args.epilogue, accumulators, block * lanes, offsets, shape.width)

    pixels = shape.pixels

    def nest(args: DepthwiseCall) -> None:
        for row in range(args.region.rows):
            for x in range(0, args.region.outputs, pixels):
                for block in range(args.region.first_block, args.region.stop_block):
                    convolve_tile(args, block, row, x)

    return nest


def interleaved(
    isa: Isa, dot: Dot, shape: DepthwiseTile, interleave_step: int, rounding: Rounding
) -> LoopNest:
    """Build the kernel that reads a ring buffer, which it fills as the outputs move down."""
    isa = isa.for_dot(dot)
    multiplier = isa.multiplier(dot)
    vectors = ceil_div(shape.width, isa.lanes)
    lanes = vectors * isa.lanes
    width = shape.width
    column_size = lanes * dot.kr
    k_group_size = shape.taps * column_size
    ring_rows_per_k_group = dot.kr // interleave_step
    ring_rows = (shape.k_groups - 1) * ring_rows_per_k_group + 1

    def interleaved_row(args: InterleavedDepthwiseCall, number: Value) -> Pointer:
        ring_row = (number.view("uint64") % ring_rows).view(INT64)
        return args.ring_buffer + ring_row * args.span * column_size

    def store_words(args: InterleavedDepthwiseCall, rows: list[Pointer], target: Pointer) -> None:
        """Interleave one column of `kr` rows, in the Dot's type. Inputs widen only afterwards."""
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
    def pad_column(args: InterleavedDepthwiseCall, ring_row: Value, column: Value) -> None:
        target = args.ring_buffer + (ring_row * args.span + column) * column_size
        zero = convert(args.image.padding_row.load(), args.conversion.offset, dot.activation)
        target.store(zero.splat(column_size))

    @tile
    def stage_row(args: InterleavedDepthwiseCall, channel: Value, number: Value) -> None:
        top = args.image.top + number * interleave_step
        rows = [input_row(args, top + y, channel) for y in range(dot.kr)]
        target = interleaved_row(args, number) + args.image.left * column_size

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
        # `interleave_step` is a power of two, so a shift and a mask divide by it.
        first, phase = top >> (interleave_step.bit_length() - 1), top & (interleave_step - 1)
        weights = args.weights + (block * interleave_step + phase) * (shape.k_groups * k_group_size)
        term_counts = args.conversion.term_counts
        term_count = (term_counts + block).load() if term_counts else None

        def convolve_tile(index: Value, _: None) -> None:
            # The last tile is moved back to overlap the one before it.
            x = minimum(index * shape.pixels, args.region.outputs - shape.pixels)

            def add_term(weights: Pointer, accumulators: Grid) -> Grid:
                def add_k_group(number: Value, accumulators: Grid) -> Grid:
                    words = interleaved_row(args, first + number * ring_rows_per_k_group)
                    words += x * (shape.stride * column_size)
                    taps = weights + number * k_group_size
                    return _accumulate_row(
                        multiplier, shape, accumulators, lambda at: words + at * column_size, taps
                    )

                return _each_k_group(shape, add_k_group, accumulators)

            def add_numbered_term(number: Value, accumulators: Grid) -> Grid:
                # Without the fence, LLVM hoists the inputs' loads out of this loop, onto the stack.
                fence()
                return add_term(weights + number * args.conversion.term_size, accumulators)

            # All pixels share their image's dynamic quantization parameters.
            quantization_rows = [0] * shape.pixels
            accumulators = start_tile(
                isa, dot, rounding, args.epilogue, block * lanes, vectors, quantization_rows
            )
            if term_count is None:
                accumulators = add_term(weights, accumulators)
            else:
                accumulators = repeat(term_count, add_numbered_term, accumulators)
            accumulators = _widen_sums(multiplier, args, accumulators, block * lanes)
            if rounding == Rounding.SCALED:
                accumulators = scale_tile(
                    isa, args.epilogue, accumulators, block * lanes, quantization_rows
                )
            offsets = _output_offsets(args, shape, row, x, channel)
            store_tile(isa, rounding, args.epilogue, accumulators, block * lanes, offsets, width)

        repeat((args.region.outputs + (shape.pixels - 1)) / shape.pixels, convolve_tile)

    def nest(args: InterleavedDepthwiseCall) -> None:
        # Staging never writes the columns of padding, so they are filled once.
        for ring_row in range(ring_rows):
            for gap in range(args.span - args.image.inside):
                pad_column(
                    args, ring_row, gap if gap < args.image.left else gap + args.image.inside
                )
        last = args.region.channels - width
        for block in range(args.region.first_block, args.region.stop_block):
            channel = block * width if block * width < last else last
            staged = 0  # This is the number of the next interleaved row to stage.
            for row in range(args.region.rows):
                first = row * args.region.row_step // interleave_step
                if staged < first:
                    staged = first
                while staged < first + ring_rows:
                    stage_row(args, channel, staged)
                    staged += 1
                convolve_row(args, block, channel, row)

    return nest


def _interleave_rows(isa: Isa, rows: list[Value]) -> list[Value]:
    """Interleave 1, 2 or 4 rows element by element, and return the result in pieces of 16."""
    if len(rows) == 1:
        return rows
    pairs = [interleave(*pair) for pair in zip(rows[::2], rows[1::2])]
    if len(pairs) == 2:
        pairs = [interleave(*(pair.view(INT16) for pair in pairs)).view(UINT8)]
    return [isa.in_own_register(piece.astype(rows[0].dtype)) for piece in pairs[0].pieces(16)]
