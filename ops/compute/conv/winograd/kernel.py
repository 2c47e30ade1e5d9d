"""Winograd's kernels: the input, filter and output transforms, and the GEMMs between them.

In every kernel a vector's lanes are channels, so a transform needs only adds and multiplies by
constants, and no shuffles. It takes one tile and one vector of channels at a time. It applies the
one-dimensional transform along one axis, keeps the results as vectors, and applies it along the
other. The 36 vectors of a 6x6 tile outnumber the registers, so some pass through the stack.

The GEMM kernel loops over points, then over groups of `height` tiles, then over the depth. Its
registers hold `height` rows of accumulators, each as wide as the panel.

`zero` and `infinity` are the values at those two transform points.
"""

from collections.abc import Iterable
from functools import partial

from ....core.buffers import ALIGNMENT
from ....core.elements import INT16, INT64, UINT8
from ....numerics.scaling import Rounding
from ....numerics.winograd import TAPS, Transform
from ....simd.loops import cover, either, quotient
from ....simd.portable import Grid, Isa
from ....simd.tile import LoopNest, tile
from ....simd.vector import (
    Pointer,
    Value,
    fence,
    math,
    maximum,
    minimum,
    pinned,
    repeat,
    scalar,
    select,
)
from ....target.dots import Dot
from ...gemm.inner_loop_kernel import lookahead_addresses
from ...weighted.epilogue_kernel import scale_tile, start_tile, store_tile
from .call import FilterTransformCall, InputTransformCall, OutputTransformCall, PointGemmsCall

Line = list[Value]  # This is one row or column of a tile, with a vector for each element.
# Factors are rounded to this many decimal places, so that a product of irrational points can equal
# 1 and cost no multiply.
_DIGITS = 12


def _times(value: Value, factor: float) -> Value:
    return value if factor == 1 else value * factor


def _multiply_add(total: Value, factor: float, value: Value) -> Value:
    """Return `total + factor * value`, with no multiply if the factor is 1 or -1."""
    if value.dtype.kind == "f" and abs(factor) != 1:
        return math("fmuladd", value, factor, total)
    return total + _times(value, factor) if factor > 0 else total - _times(value, -factor)


def _weighted_sum(terms: Iterable[tuple[float, Value]]) -> Value:
    """Return the sum of (factor, value) terms, starting from one that needs no multiply if any."""
    nonzero = [(round(factor, _DIGITS), value) for factor, value in terms if factor]
    (first, value), *rest = sorted(nonzero, key=lambda term: (term[0] != 1, term[0] < 0))
    total = _times(value, first)
    for factor, value in rest:
        total = _multiply_add(total, factor, value)
    return total


def _input_transform(transform: Transform, line: Line) -> Line:
    """Apply the input transform B^T to one line.

    Each row of B^T has the coefficients of a polynomial whose roots are all the other finite
    points. Opposite points share their even and odd terms.
    """

    def with_roots(points: Iterable[float], values: Line) -> Line:
        for point in points:
            values = [
                _multiply_add(later, -(point**2), value) for value, later in zip(values, values[2:])
            ]
        return values

    zero, infinity = with_roots(transform.positive_points, line)
    pairs = []
    for point in transform.positive_points:
        odd, even = with_roots(
            (other for other in transform.positive_points if other != point), line[1:-1]
        )
        pairs += [_multiply_add(even, point, odd), _multiply_add(even, -point, odd)]
    return [zero, *pairs, infinity]


def _filter_transform(transform: Transform, line: Line) -> Line:
    """Apply the filter transform G to one line of three taps."""
    zero, *pairs, infinity = transform.filter_matrix.tolist()
    transformed = [_weighted_sum(zip(zero, line))]
    for first, middle, last in pairs[::2]:
        even, odd = _times(line[0] + line[2], first), _times(line[1], middle)
        if first != last:
            even = _weighted_sum([(first, line[0]), (last, line[2])])
        transformed += [even + odd, even - odd]
    return [*transformed, _weighted_sum(zip(infinity, line))]


def _output_transform(transform: Transform, line: Line) -> Line:
    """Apply the output transform A^T to one line of sums."""
    zero, *pairs, infinity = line
    evens = [plus + minus for plus, minus in zip(pairs[::2], pairs[1::2])]
    odds = [plus - minus for plus, minus in zip(pairs[::2], pairs[1::2])]
    first, *gains, last = transform.output_gains
    # The point 0 reaches only the first output, and infinity only the last.
    outer_terms = {0: [(first, zero)], transform.side - 1: [(last, infinity)]}
    outputs = []
    for power in range(transform.side):
        factors = [gain * point**power for gain, point in zip(gains, transform.positive_points)]
        terms = zip(factors, odds if power % 2 else evens)
        outputs.append(_weighted_sum([*outer_terms.get(power, []), *terms]))
    return outputs


def _keep_in_order(isa: Isa, line: Line) -> Line:
    """Pin a line's values on Arm, where LLVM would hoist the next lines' loads and then spill."""
    return pinned(line) if isa.tier.is_arm else line


def _store_points(target: Pointer, point_stride: Value, transformed: Line) -> Pointer:
    """Store a line at consecutive points, and return the next point's address."""
    for value in transformed:
        target.store(value)
        # Without `opaque`, LLVM computes every point's address beforehand, and spills them.
        target = (target + point_stride).opaque()
    fence()
    return target


def transform_input(isa: Isa, transform: Transform, parts: int, lanes: int) -> LoopNest:
    """Build the kernel that computes B^T d B for each input tile d."""

    @tile
    def transform_tile(args: InputTransformCall, number: Value) -> None:
        corner = args.source + args.row_offsets[quotient(number, parts)]
        channels = args.kc * args.kc_blocks

        def load(source: Pointer) -> Value:
            if parts == 1:
                return source.load(lanes)
            # An even row takes the unsigned low bytes, and an odd row the signed high bytes.
            is_high = (number & 1).astype(INT16)
            return (source.load(lanes) >> (8 * is_high)) & (255 | -is_high)  # type: ignore[no-any-return]

        def transform_channels(kc_block: Value, channel: Value) -> None:
            start = corner + (kc_block * args.kc + channel)
            rows = []
            for _ in range(transform.span):
                row = [load(start + x * channels) for x in range(transform.span)]
                rows.append(_input_transform(transform, row))
                start = (start + args.row_stride).opaque()
            target = args.target + kc_block * transform.point_count * args.point_stride
            target += number * args.kc + channel
            for column in zip(*rows):
                transformed = _input_transform(transform, list(column))
                target = _store_points(target, args.point_stride, transformed)

        repeat(
            args.kc_blocks,
            lambda kc_block, _: cover(args.kc, lanes, partial(transform_channels, kc_block)),
        )

    def nest(args: InputTransformCall) -> None:
        for number in range(args.tiles * parts):
            transform_tile(args, number)

    return nest


def transform_filter(isa: Isa, transform: Transform, lanes: int) -> LoopNest:
    """Build the kernel that computes G g G^T for each 3x3 filter g of a panel."""

    @tile
    def transform_group(args: FilterTransformCall, number: Value) -> None:
        source, target = args.source + number * (TAPS**2 * lanes), args.target + number * lanes
        taps = [(source + n * lanes).load(lanes).astype(target.dtype) for n in range(TAPS**2)]
        if args.zero_point is not None:
            taps = [tap - args.zero_point.astype(tap.dtype) for tap in taps]
        rows = [_filter_transform(transform, taps[n : n + TAPS]) for n in range(0, TAPS**2, TAPS)]
        for column in zip(*rows):
            transformed = _filter_transform(transform, list(column))
            target = _store_points(target, args.point_stride, transformed)

    def nest(args: FilterTransformCall) -> None:
        for number in range(args.groups):
            transform_group(args, number)

    return nest


def point_gemms(
    isa: Isa, dot: Dot, point_count: int, height: int, width: int, tail: int
) -> LoopNest:
    """Build the kernel that runs one GEMM at each transform point, and stores its raw sums."""
    isa = isa.for_dot(dot)
    multiplier = isa.multiplier(dot)
    vectors = width // isa.lanes
    State = tuple[Grid, list[Pointer], Pointer]

    def advance(k_groups: int, state: State) -> State:
        accumulators, starts, weights = state
        return (
            multiplier.multiply(accumulators, starts, weights, k_groups),
            [start + k_groups * dot.kr for start in starts],
            weights + k_groups * dot.kr * width,
        )

    def iteration(args: PointGemmsCall, state: State) -> State:
        if args.lookahead:
            _, starts, weights = state
            nbytes = dot.loop.unroll * dot.kr * width * dot.weight.itemsize
            for address in lookahead_addresses(args.lookahead, starts, [weights], nbytes):
                address.prefetch()
        accumulators, starts, weights = advance(dot.loop.unroll, state)
        return accumulators, [row.opaque() if args.lookahead else row for row in starts], weights

    def first_sums(args: PointGemmsCall, target: Pointer) -> Grid:
        zeros = [[isa.zeros(dot)] * vectors] * height
        if args.kc_block is None:
            return zeros

        def load() -> Grid:
            starts = (target + row * point_count * width for row in range(height))
            return [multiplier.copies(start, vectors, rows=1)[0] for start in starts]

        return list(either(args.kc_block > 0, load, lambda: zeros))

    @tile
    def prefetch_filter(args: PointGemmsCall, point: Value) -> None:
        if following := args.next_filter:
            first = following.taps.view(UINT8) + point * following.lines_per_point * ALIGNMENT
            repeat(following.lines_per_point, lambda n, _: (first + n * ALIGNMENT).prefetch(2))

    @tile
    def multiply_tiles(args: PointGemmsCall, point: Value, first: Value) -> None:
        target = args.target + (first * point_count + point) * width
        first = maximum(minimum(first, args.tiles - height), 0)
        source = args.source + point * args.input_point_stride + first * args.kc
        starts = [(source + row * args.kc).opaque() for row in range(height)]
        weights = args.weights + point * args.filter_point_stride
        state = first_sums(args, target), starts, weights
        state = repeat(args.iterations, lambda _, state: iteration(args, state), state)
        if tail:
            state = advance(tail, state)
        rows, _, _ = state
        for accumulators in rows:
            for column, total in enumerate(accumulators):
                (target + column * isa.lanes).store(total)
            # A new base for each row keeps the offsets small enough for paired stores.
            target = (target + point_count * width).opaque()

    def nest(args: PointGemmsCall) -> None:
        for point in range(point_count):
            prefetch_filter(args, point)
            first = 0
            while first < args.tiles:
                multiply_tiles(args, point, first)
                first += height

    return nest


def transform_output(
    isa: Isa, rounding: Rounding, dot: Dot, transform: Transform, parts: int, panel_width: int
) -> LoopNest:
    """Build the kernel that computes A^T m A for each tile of sums m, and applies the epilogue."""
    isa = isa.for_dot(dot)
    side, span, lanes = transform.side, transform.span, isa.lanes

    def transform_columns(source: Pointer) -> list[Line]:
        columns = []
        for x in range(span):
            column = [(source + (x * span + y) * panel_width).load(lanes) for y in range(span)]
            columns.append(_keep_in_order(isa, _output_transform(transform, column)))
        return columns

    def transform_row(columns: list[Line], y: int) -> Line:
        """Return output row `y`. Integers are divided exactly by `transform.multiple`**2."""
        sums = _output_transform(transform, [column[y] for column in columns])
        if dot.is_float:
            return sums
        return [_times(total, transform.inverse) >> transform.shift for total in sums]

    def finish(
        args: OutputTransformCall, by_part: list[Line], channel_offset: Value, offsets: Line
    ) -> None:
        """Join the parts of one row of outputs, add the bias, and apply the epilogue."""
        ((start,),) = start_tile(
            isa, dot, rounding, args.epilogue, channel_offset, vectors=1, rows=[0]
        )
        if args.epilogue.bias.dtype == INT64:  # `start_tile` leaves such a bias to its caller.
            start = (args.epilogue.bias + channel_offset).load(lanes)
        sums, *high = ([total.astype(start.dtype) for total in line] for line in by_part)
        for line in high:  # Only int16 inputs have this second part, from their high bytes.
            sums = [total + (upper << 8) for total, upper in zip(sums, line)]
        accumulators = [[total + start] for total in sums]
        if rounding == Rounding.SCALED:
            accumulators = scale_tile(
                isa, args.epilogue, accumulators, channel_offset, rows=[0] * side
            )
        # Pixels beyond the image take the address of its last pixel. Storing in reverse order lets
        # that pixel overwrite them.
        store_tile(
            isa, rounding, args.epilogue, accumulators[::-1], channel_offset, offsets[::-1], lanes
        )

    @tile
    def transform_tile(args: OutputTransformCall, number: Value, top: Value, left: Value) -> None:
        row_stride = args.width * args.pixel_stride
        row_offsets = [minimum(top + y, args.height - 1) * row_stride for y in range(side)]
        column_offsets = [
            minimum(left + x, args.width - 1) * args.pixel_stride for x in range(side)
        ]

        rows = [number * parts + part for part in range(parts)]
        rows = [row + select(row >= args.last_group, args.overlap, 0) for row in rows]

        def transform_channels(vector: Value, _: None) -> None:
            channel_offset = vector * lanes
            size = transform.point_count * panel_width
            by_part = [transform_columns(args.source + row * size + channel_offset) for row in rows]
            for y in reversed(range(side)):
                sums = [transform_row(columns, y) for columns in by_part]
                offsets = [row_offsets[y] + channel_offset + across for across in column_offsets]
                finish(args, sums, channel_offset, offsets)

        repeat(scalar(panel_width // lanes, INT64), transform_channels)

    def nest(args: OutputTransformCall) -> None:
        across = (args.width + side - 1) // side
        top, left = args.first_tile // across * side, args.first_tile % across * side
        for number in range(args.tiles):
            transform_tile(args, number, top, left)
            left += side
            if left >= args.width:
                top, left = top + side, 0

    return nest
