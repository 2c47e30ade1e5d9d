"""The matrix product at the places that `listing` found, one slab of a panel at a time."""

from typing import Any

from ....core.buffers import ALIGNMENT
from ....core.elements import INT8, INT32, INT64, UINT8
from ....core.sizes import ceil_div, round_up
from ....numerics.scaling import Rounding
from ....simd.arm import broadcast_two, neon, smull
from ....simd.loops import either, quotient, repeat_if_any
from ....simd.portable import Grid, Isa
from ....simd.tile import LoopNest, tile
from ....simd.vector import Pointer, Value, minimum, pinned, repeat, scalar, select
from ....target.dots import Dot
from ...weighted.epilogue_kernel import store_tile
from .call import COUNT, ENTRIES, IS_WHOLE, ROOM, ROW_SUM, SkippingCall, list_bytes


def _header(listed: Pointer, field: int) -> Value:
    return (listed.view(INT32) + field).load()


def _sum_floats(
    isa: Isa, dot: Dot, listed: Pointer, rows: list[Pointer], weights: Pointer, accumulators: Grid
) -> Grid:
    multiplier, k_group_size = isa.multiplier(dot), len(accumulators[0]) * isa.lanes
    count = _header(listed, COUNT).astype(INT64)

    def add(entry: Value, accumulators: Grid) -> Grid:
        place = (listed + ENTRIES)[entry].astype(INT64)
        starts = [row + place for row in rows]
        return multiplier.multiply(accumulators, starts, weights + place * k_group_size, 1)

    accumulators = repeat_if_any(
        count >> 1, lambda n, t: add(2 * n + 1, add(2 * n, t)), accumulators
    )
    return list(
        either((count & 1).equals(1), lambda: add(count - 1, accumulators), lambda: accumulators)
    )


def _negated_sums(listed: Pointer, weights: Pointer, vectors: int) -> list[Value]:
    """Two entries share 16 bits. One total then takes neighbouring lanes together, and another
    the odd ones alone. Widening adds would take turns on the multiplier's pipe; these cannot."""
    k_group_size = 4 * vectors
    columns = [(weights + at).disguised() for at in range(0, k_group_size, 16)]

    def add_pair(_: Value, state: Any) -> Any:
        entry, accumulators = state
        places = [(entry + (ROOM + n)).load().astype(INT64) * k_group_size for n in (0, 1)]
        early, late = broadcast_two(entry.view(INT8))
        updated: list[Value] = []
        for column in columns:
            first, second = ((column + place).load(16).pieces(8) for place in places)
            for half in (0, 1):
                products = smull(first[half], early[half]) + smull(second[half], late[half])
                both, odd = accumulators[len(updated) : len(updated) + 2]
                updated.append(both + neon("saddlp.v4i32.v8i16", both, products))
                updated.append(odd + (products.view(INT32) >> 16))
            updated[-4:] = pinned(updated[-4:])  # unpinned, LLVM hoists the loads and then spills
        return (entry + 2).disguised(), updated

    pairs = (_header(listed, COUNT).astype(INT64) + 1) >> 1
    start = listed + ENTRIES, [scalar(0, INT32).splat(4)] * vectors
    _, accumulators = repeat_if_any(pairs, add_pair, start)
    return [
        total
        for both, odd in zip(accumulators[::2], accumulators[1::2])
        for total in (both - odd, odd)
    ]


def multiply_listed(isa: Isa, rounding: Rounding, dot: Dot, height: int, width: int) -> LoopNest:
    lanes = isa.lanes
    k_group_size = round_up(width, lanes)
    vectors = ceil_div(width, lanes)

    def load(source: Pointer) -> list[Value]:
        return [(source + at).load(lanes) for at in range(0, k_group_size, lanes)]

    def sum_bytes(
        args: SkippingCall, listed: Pointer, slab: Value, weights: Pointer, start: Pointer
    ) -> Grid:
        assert args.whole_terms
        sums, terms = (
            _negated_sums(listed, weights, vectors),
            args.whole_terms + slab * k_group_size,
        )
        sums = either(
            _header(listed, IS_WHOLE).equals(0),
            lambda: sums,
            lambda: [total - term for total, term in zip(sums, load(terms))],
        )
        return [[before - total for before, total in zip(load(start), sums)]]

    def finish(args: SkippingCall, listed: Pointer, rows: list[Value], accumulators: Grid) -> None:
        if args.excess is not None:
            term = _header(listed, ROW_SUM) * args.excess.astype(INT32)
            accumulators = [[total - term for total in row] for row in accumulators]
        places = [row * args.target_stride for row in rows]
        store_tile(isa, rounding, args.epilogue, accumulators, scalar(0, INT64), places, width)

    @tile
    def multiply_slab(args: SkippingCall, slab: Value) -> None:
        tiles = quotient(args.rows + (height - 1), height)
        weights = args.weights + slab * args.slab * k_group_size
        following = (weights + args.slab * k_group_size).view(UINT8)

        def multiply_tile(number: Value, ahead: Pointer) -> Pointer:
            def prefetch(_: Value, line: Pointer) -> Pointer:
                line.prefetch(level=2)
                return line + ALIGNMENT

            ahead = repeat_if_any(args.prefetch_lines, prefetch, ahead)
            listed = args.lists + (slab * tiles + number) * list_bytes(dot)
            rows = [minimum(number * height + row, args.rows - 1) for row in range(height)]
            kept = [
                args.partial_sums + (number * height + row) * k_group_size for row in range(height)
            ]
            starts = [select(slab > 0, sums, args.epilogue.bias) for sums in kept]
            if args.source:
                corner = args.source + slab * args.slab
                sources = [(corner + row * args.source_stride).disguised() for row in rows]
                accumulators = _sum_floats(isa, dot, listed, sources, weights, [*map(load, starts)])
            else:
                accumulators = sum_bytes(args, listed, slab, weights, starts[0])

            def keep() -> None:
                for sums, row in zip(kept, accumulators):
                    for at, total in enumerate(row):
                        (sums + at * lanes).store(total)

            either(slab < args.slabs - 1, keep, lambda: finish(args, listed, rows, accumulators))
            return ahead

        repeat(tiles, multiply_tile, following)

    def nest(args: SkippingCall) -> None:
        if args.rows > 0:
            for slab in range(args.slabs):
                multiply_slab(args, slab)

    return nest
