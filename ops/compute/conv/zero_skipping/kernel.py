"""The GEMM that multiplies only at the non-zero indices which `indices_kernel.py` found.

One call does one panel. It loops over `kc` blocks, then tiles of rows, then the entries of a tile's
list, two at a time. Each entry selects one row of the panel's weights. A tile's accumulators stay
in registers for one block, and wait in memory between blocks.

A float tile has several rows, and reads its inputs from the source. A byte tile has one row, reads
its inputs from the list, and is written for NEON without a dot product.
"""

from typing import Any

from ....core.buffers import ALIGNMENT
from ....core.elements import INT8, INT32, INT64, UINT8
from ....core.sizes import ceil_div, round_up
from ....numerics.scaling import Rounding
from ....simd.arm_multipliers import neon
from ....simd.arm_pipelined import broadcast_two
from ....simd.loops import either, quotient, repeat_if_any
from ....simd.portable import Grid, Isa
from ....simd.tile import LoopNest, tile
from ....simd.vector import Pointer, Value, call, minimum, pinned, repeat, scalar, select
from ....target.dots import Dot
from ...weighted.epilogue_kernel import store_tile
from .call import CAPACITY, COUNT, ENTRIES, IS_DENSE, ROW_SUM, SkippingGemmCall, index_list_bytes


def _header(index_list: Pointer, field: int) -> Value:
    return (index_list.view(INT32) + field).load()


def _sum_floats(
    isa: Isa,
    dot: Dot,
    index_list: Pointer,
    rows: list[Pointer],
    weights: Pointer,
    accumulators: Grid,
) -> Grid:
    """Add the products at a list's indices to the accumulators."""
    multiplier = isa.multiplier(dot)
    padded_width = len(accumulators[0]) * isa.lanes
    count = _header(index_list, COUNT).astype(INT64)

    def add(entry: Value, accumulators: Grid) -> Grid:
        index = (index_list + ENTRIES)[entry].astype(INT64)
        starts = [row + index for row in rows]
        return multiplier.multiply(accumulators, starts, weights + index * padded_width, 1)

    accumulators = repeat_if_any(
        count >> 1, lambda pair, sums: add(2 * pair + 1, add(2 * pair, sums)), accumulators
    )
    return list(
        either((count & 1).equals(1), lambda: add(count - 1, accumulators), lambda: accumulators)
    )


def smull(first: Value, second: Value) -> Value:
    return call("llvm.aarch64.neon.smull.v8i16", "int16", 8, first, second)


def _negated_sums(index_list: Pointer, weights: Pointer, vectors: int) -> list[Value]:
    """Return the sums of products over a byte list, which are negated as its values are.

    The products of two entries are added in 16 bits. One accumulator then takes the sum of each
    pair of neighbouring lanes, and another takes the odd lanes alone, so that their difference is
    the even lanes. Plain widening adds could compete for the multiplier's pipe, which these
    instructions cannot.
    """
    padded_width = 4 * vectors  # A NEON register has four accumulators.
    columns = [(weights + at).opaque() for at in range(0, padded_width, 16)]

    def add_pair(_: Value, state: Any) -> Any:
        entry, accumulators = state
        offsets = [(entry + (CAPACITY + n)).load().astype(INT64) * padded_width for n in (0, 1)]
        value0, value1 = (v.pieces(8) for v in broadcast_two(entry.view(INT8)))
        updated: list[Value] = []
        for column in columns:
            first, second = ((column + offset).load(16).pieces(8) for offset in offsets)
            for half in (0, 1):
                products = smull(first[half], value0[half]) + smull(second[half], value1[half])
                both, odd = accumulators[len(updated) : len(updated) + 2]
                updated.append(both + neon("saddlp.v4i32.v8i16", both, products))
                updated.append(odd + (products.view(INT32) >> 16))
            # Without `pinned`, LLVM hoists the loads and then spills.
            updated[-4:] = pinned(updated[-4:])
        return (entry + 2).opaque(), updated

    pairs = (_header(index_list, COUNT).astype(INT64) + 1) >> 1
    start = index_list + ENTRIES, [scalar(0, INT32).splat(4)] * vectors
    _, accumulators = repeat_if_any(pairs, add_pair, start)
    return [
        total
        for both, odd in zip(accumulators[::2], accumulators[1::2])
        for total in (both - odd, odd)
    ]


def multiply_nonzero(isa: Isa, rounding: Rounding, dot: Dot, height: int, width: int) -> LoopNest:
    """Build the kernel that multiplies a block of rows by one panel, at the listed indices."""
    lanes = isa.lanes
    padded_width = round_up(width, lanes)
    vectors = ceil_div(width, lanes)

    def load(source: Pointer) -> list[Value]:
        return [(source + at).load(lanes) for at in range(0, padded_width, lanes)]

    def sum_bytes(
        args: SkippingGemmCall,
        index_list: Pointer,
        kc_block: Value,
        weights: Pointer,
        start: Pointer,
    ) -> Grid:
        """Return the accumulators at `start` plus one `kc` block's products."""
        assert args.dense_terms
        sums = _negated_sums(index_list, weights, vectors)
        terms = args.dense_terms + kc_block * padded_width
        sums = either(
            _header(index_list, IS_DENSE).equals(0),
            lambda: sums,
            lambda: [total - term for total, term in zip(sums, load(terms))],
        )
        return [[before - total for before, total in zip(load(start), sums)]]

    def finish(
        args: SkippingGemmCall, index_list: Pointer, rows: list[Value], accumulators: Grid
    ) -> None:
        if args.excess is not None:  # Take out what was added to every weight.
            term = _header(index_list, ROW_SUM) * args.excess.astype(INT32)
            accumulators = [[total - term for total in row] for row in accumulators]
        offsets = [row * args.target_stride for row in rows]
        store_tile(isa, rounding, args.epilogue, accumulators, scalar(0, INT64), offsets, width)

    @tile
    def multiply_kc_block(args: SkippingGemmCall, kc_block: Value) -> None:
        tiles = quotient(args.rows + (height - 1), height)
        weights = args.weights + kc_block * args.kc * padded_width
        next_weights = (weights + args.kc * padded_width).view(UINT8)

        def multiply_tile(number: Value, ahead: Pointer) -> Pointer:
            def prefetch(_: Value, line: Pointer) -> Pointer:
                line.prefetch(level=2)
                return line + ALIGNMENT

            ahead = repeat_if_any(args.prefetch_lines, prefetch, ahead)
            index_list = args.index_lists + (kc_block * tiles + number) * index_list_bytes(dot)
            rows = [minimum(number * height + row, args.rows - 1) for row in range(height)]
            partial_sums = [
                args.partial_sums + (number * height + row) * padded_width for row in range(height)
            ]
            starts = [select(kc_block > 0, sums, args.epilogue.bias) for sums in partial_sums]
            if args.source:  # Only a float layer passes it.
                corner = args.source + kc_block * args.kc
                sources = [(corner + row * args.source_stride).opaque() for row in rows]
                accumulators = _sum_floats(
                    isa, dot, index_list, sources, weights, [*map(load, starts)]
                )
            else:
                accumulators = sum_bytes(args, index_list, kc_block, weights, starts[0])

            def store_partial_sums() -> None:
                for sums, row in zip(partial_sums, accumulators):
                    for at, total in enumerate(row):
                        (sums + at * lanes).store(total)

            either(
                kc_block < args.kc_blocks - 1,
                store_partial_sums,
                lambda: finish(args, index_list, rows, accumulators),
            )
            return ahead

        repeat(tiles, multiply_tile, next_weights)

    def nest(args: SkippingGemmCall) -> None:
        if args.rows > 0:
            for kc_block in range(args.kc_blocks):
                multiply_kc_block(args, kc_block)

    return nest
