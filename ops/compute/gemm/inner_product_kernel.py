"""The GEMM kernel for unpacked weights, whose vectors run along the depth.

Every output of a tile has a whole register of accumulators, which are summed across their lanes at
the end. So no lane idles when there are few output channels, and weights need no packing.

The loops are over panels, tiles, a few columns of the panel at a time, segments, and vectors along
the depth. A segment's last vector steps back to end with it, and its repeated lanes are zeroed.

Bytes that are widened lose their zero points on the way. If they are multiplied as bytes, the tile
has one more row or column, which holds a zero point in every lane. Its sums are subtracted from
the others.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ...core.elements import UINT8, DType
from ...core.sizes import ceil_div, round_up
from ...numerics.scaling import Rounding
from ...simd.loops import quotient
from ...simd.portable import Grid, Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import (
    Pointer,
    Value,
    concatenate,
    maximum,
    minimum,
    pinned,
    repeat,
    select,
    vector,
)
from ...target.dots import Dot
from ..weighted.epilogue_kernel import scale_tile, start_tile, store_tile
from .call import GemmCall, GemmTile, columns_at_once
from .inner_loop_kernel import LoopSettings, row_starts, unless_padding

Load = Callable[[], Value]
# With fewer accumulators than this, each k-group of an iteration gets a set of its own, to hide
# the latency of the multiplies.
_INDEPENDENT_CHAINS = 8
_BLOCK = 4  # This many accumulators fill 128 bits.


def _transposed(grid: Grid) -> Grid:
    return [list(line) for line in zip(*grid)]


def _one_ahead(loads: Iterator[Value]) -> Iterator[Value]:
    """Yield each vector only once the next one has been loaded."""
    current = next(loads)
    for following in loads:
        yield current
        current = following
    yield current


def _sums_across_lanes(vectors: Sequence[Value]) -> Value:
    """Return a vector whose lane i is the sum of all the lanes of `vectors[i]`.

    Each round adds neighbours, and joins two vectors into one. The first two rounds stay within
    128-bit blocks, where x86's shuffles are quickest, and the others add whole blocks.
    """
    lanes, count = vectors[0].lanes, len(vectors)
    evens = [block + at for block in range(0, lanes, _BLOCK) for at in (0, 2, lanes, lanes + 2)]
    odds = [lane + 1 for lane in evens]
    for _ in range(2):
        pairs = zip(vectors[0::2], [*vectors[1::2], vectors[-1]])
        vectors = [one.shuffle(evens, other) + one.shuffle(odds, other) for one, other in pairs]
    for _ in range((lanes // _BLOCK).bit_length() - 1):
        joined = [concatenate(vectors[at : at + 2]) for at in range(0, len(vectors), 2)]
        vectors = [_alternate_blocks(each, 0) + _alternate_blocks(each, 1) for each in joined]
    return concatenate(vectors)[:count]


def _alternate_blocks(value: Value, first: int) -> Value:
    return value.shuffle([lane for lane in range(value.lanes) if lane // _BLOCK % 2 == first])


class _InnerProducts:
    """Emits the sums of some rows times some columns, along the whole depth."""

    def __init__(self, isa: Isa, dot: Dot, loops: LoopSettings, args: GemmCall) -> None:
        assert args.right.unpacked and dot.loop.along_depth
        self.isa, self.dot, self.loops, self.args = isa, dot, loops, args
        self.unpacked = args.right.unpacked
        self.lanewise = dot.loop.along_depth
        self.multiplier = isa.multiplier(self.lanewise)
        self.operand_lanes = isa.lanes * self.lanewise.kr

    def _side(self, starts: list[Pointer], zero_point: Value | None, dtype: DType) -> list[Load]:
        """Return functions that each load one of a side's vectors, in the multiply's type."""
        kr, stored, is_bytewise = self.dot.kr, starts[0].dtype, self.lanewise.is_bytewise

        def convert(values: Value) -> Value:
            values = values.astype(dtype)
            if is_bytewise:
                return values if stored == dtype else values ^ -128
            return values if zero_point is None else values - zero_point.astype(dtype)

        loads: list[Load] = [partial(lambda at: convert(at.load(kr)), start) for start in starts]
        if is_bytewise and zero_point is not None:
            zeros = convert(zero_point.astype(stored).splat(kr))
            loads.append(lambda: zeros)
        return loads

    def _add_products(
        self, sums: Grid, rows: list[Pointer], columns: list[Pointer], keep: Value | None
    ) -> Grid:
        """Add the products of one vector from each row and column. `keep` masks the lanes.

        The shorter side stays in registers, while the other is loaded one vector at a time.
        """
        lefts = self._side(rows, self.unpacked.left_zero, self.lanewise.activation)
        rights = self._side(columns, self.unpacked.right_zero, self.lanewise.weight)
        holds_lefts = len(lefts) <= len(rights)

        def operand(load: Load, is_masked: bool) -> Value:
            values = select(keep, load(), 0) if keep is not None and is_masked else load()
            return values.resized(self.operand_lanes)

        held = [operand(load, True) for load in (lefts if holds_lefts else rights)]
        passing_side, lines_before = (rights, _transposed(sums)) if holds_lefts else (lefts, sums)
        register_class = "w" if self.isa.tier.architecture == "aarch64" else "v"
        lines = []
        # Zero times an infinity is not zero, so floats are masked on both sides.
        loaded: Iterator[Value] = (operand(load, self.dot.is_float) for load in passing_side)
        # An in-order core would wait for each load. AVX2's tiles have no register to spare.
        if self.isa.tier.is_arm:
            loaded = _one_ahead(loaded)
        for passing, line in zip(loaded, lines_before):
            pairs = [(one, passing) if holds_lefts else (passing, one) for one in held]
            updated = [self.multiplier.accumulate(total, *pair) for total, pair in zip(line, pairs)]
            # Otherwise LLVM hoists the loads, and then spills the accumulators.
            lines.append(pinned(updated, register_class))
        return _transposed(lines) if holds_lefts else lines

    def _segment(self, chains: list[Grid], rows: list[Pointer], columns: list[Pointer]) -> Any:
        """Add one segment's products. Return the sums, and the columns' next segments."""
        kr, unroll = self.dot.kr, self.dot.loop.unroll

        def add_k_group(sums: Grid, at: Value, keep: Value | None = None) -> Grid:
            lefts, rights = ([start + at for start in side] for side in (rows, columns))
            return self._add_products(sums, lefts, rights, keep)

        def add_k_groups(count: int, chains: list[Grid], at: Value) -> list[Grid]:
            chains = list(chains)
            for number in range(count):
                chain = number % len(chains)
                chains[chain] = add_k_group(chains[chain], at + number * kr)
            return chains

        def iterate(number: Value, chains: list[Grid]) -> list[Grid]:
            at = number * (unroll * kr)
            if lookahead := self.args.lookahead:
                # The longer side comes from further away, since the other is read again and again.
                starts, ahead = columns, lookahead.weights_ahead
                if len(rows) > len(columns):
                    starts, ahead = rows, lookahead.rows_ahead
                for start in starts:
                    ((start + at).view(UINT8) + ahead).prefetch()
            return add_k_groups(unroll, chains, at)

        iterations, length = self.args.depth.iterations, self.unpacked.segment_length
        if self.loops.loops:
            chains = repeat(iterations, iterate, chains)
        chains = add_k_groups(self.loops.tail or 0, chains, iterations * (unroll * kr))
        if (repeated := self.unpacked.repeated_lanes) is not None:
            keep = vector(range(kr), "int8") >= repeated.astype("int8")
            chains[-1] = add_k_group(chains[-1], length - kr, keep)
        return chains, [column + length for column in columns]

    def sums(
        self, numbers: list[Value], rows: list[Pointer], columns: list[Pointer]
    ) -> list[Value]:
        """Return a vector for each row, with a lane for each column. `numbers` are the rows'."""
        left, is_bytewise = self.args.left, self.lanewise.is_bytewise
        has_zero_row = is_bytewise and self.unpacked.left_zero is not None
        has_zero_column = is_bytewise and self.unpacked.right_zero is not None
        height, width = len(rows) + has_zero_row, len(columns) + has_zero_column
        count = self.dot.loop.unroll if height * width < _INDEPENDENT_CHAINS else 1
        chains = [[[self.isa.zeros(self.dot)] * width] * height] * count
        if offsets := left.segment_offsets:

            def add_segment(n: Value, state: Any) -> Any:
                starts = unless_padding(left, numbers, n, [row + offsets[n] for row in rows])
                return self._segment(state[0], starts, state[1])

            chains, _ = repeat(left.segments, add_segment, (chains, columns))
        else:
            chains, _ = self._segment(chains, rows, columns)
        grid = [[sum(each[1:], each[0]) for each in zip(*row)] for row in zip(*chains)]
        if has_zero_row:
            grid = [[total - zero for total, zero in zip(row, grid[-1])] for row in grid[:-1]]
        if has_zero_column:
            grid = [[total - row[-1] for total in row[:-1]] for row in grid]
        return _sums_across_lanes([total for row in grid for total in row]).pieces(len(columns))


def inner_product_gemm(
    isa: Isa, rounding: Rounding, dot: Dot, shape: GemmTile, loops: LoopSettings
) -> LoopNest:
    """Build the kernel for a `GemmCall` whose Dot runs `along_depth`."""
    height, width, ragged, _ = shape
    vectors = ceil_div(width, isa.lanes)
    at_once = columns_at_once(dot, width)

    @tile
    def multiply_panel(args: GemmCall, panel: Value) -> None:
        products, unpacked = _InnerProducts(isa, dot, loops, args), args.right.unpacked
        assert unpacked
        channel = panel * width
        numbers = [channel + number for number in range(width)]
        if unpacked.columns is not None:  # A partial panel repeats the last column.
            numbers = [minimum(number, unpacked.columns - 1) for number in numbers]
        columns = [args.right.weights + number * unpacked.column_stride for number in numbers]
        row_numbers = [minimum(args.rows - 1, n) if ragged and n else n for n in range(height)]

        def multiply_tile(number: Value, _: None) -> None:
            # The last tile moves back to overlap the one before.
            row = minimum(number * height, maximum(args.rows - height, 0))
            rows, starts = [row + n for n in row_numbers], row_starts(args.left, row, row_numbers)
            parts = [
                products.sums(rows, starts, columns[at : at + at_once])
                for at in range(0, width, at_once)
            ]
            firsts = start_tile(isa, dot, rounding, args.epilogue, channel, vectors, rows)
            accumulators = []
            for sums, first in zip(zip(*parts), firsts):
                pieces = concatenate(sums).resized(round_up(width, isa.lanes)).pieces(isa.lanes)
                accumulators.append([piece + start for piece, start in zip(pieces, first)])
            if rounding == Rounding.SCALED:
                accumulators = scale_tile(isa, args.epilogue, accumulators, channel, rows)
            offsets = [each * args.target_stride + channel for each in rows]
            store_tile(isa, rounding, args.epilogue, accumulators, channel, offsets, width)

        repeat(quotient(args.rows + (height - 1), height), multiply_tile)

    def nest(args: GemmCall) -> None:
        if args.rows > 0:
            for panel in range(args.right.panels):
                multiply_panel(args, panel)

    return nest
