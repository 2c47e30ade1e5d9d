"""The matrix product: rows of activations times panels of packed weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..core.elements import FLOAT32, INT64, UINT8
from ..core.sizes import ceil_div
from ..core.tiers import Dot
from ..numerics.nibbles import NIBBLES
from ..numerics.scaling import Rounding
from ..signatures.products import GemmCall, GemmTile
from ..simd.loops import quotient, repeat_if_any
from ..simd.nibbles import NibblePlies
from ..simd.portable import Grid, Isa
from ..simd.tile import LoopNest, tile
from ..simd.vector import Pointer, Value, math, maximum, minimum, repeat, scalar
from .epilogue import scale_tile, start_tile, store_tile
from .pairs import PairedPanel
from .totals import WideSums, joined, with_high_halves

_MOST_UNROLLED_TURNS = 4


def gemm(
    isa: Isa,
    rounding: Rounding,
    dot: Dot,
    shape: GemmTile,
    block: int,
    loops: bool,
    tail: int | None,
) -> LoopNest:
    (height, width, ragged), isa = shape, isa.for_dot(dot)
    multiplier, vectors = isa.multiplier(dot), ceil_div(width, isa.lanes)
    ply_size = vectors * isa.lanes * dot.depth

    def is_amplified(weights: Pointer) -> bool:
        """Whether totals come out 16 times too large. Products that share 16 bits have no room."""
        return weights.dtype == NIBBLES and dot.is_bytewise and dot.ply_multiple == 1

    def has_bursts(args: GemmCall) -> bool:
        return bool(dot.burst) or args.burst is not None

    def row_numbers(args: GemmCall) -> list[Any]:
        """The last row is done again for a Dot that takes rows in pairs, or to fill the tile."""
        numbers = [*range(height), *[height - 1] * (-height % dot.row_multiple)]
        return [
            minimum(args.rows - 1, number) if ragged and number else number for number in numbers
        ]

    def stays_paired(args: GemmCall) -> bool:
        is_plain = args.target.dtype == UINT8 and not is_amplified(args.weights)
        return is_plain and dot.is_bytewise and height >= dot.row_multiple > 1

    def row_terms(args: GemmCall, row: Value) -> list[Value]:
        if args.row_terms is None:
            return []
        rows = [row + number for number in row_numbers(args)]
        return [(args.row_terms + number * isa.lanes).load(isa.lanes) for number in rows]

    def initial_totals(args: GemmCall, row: Value, lane: Value) -> Grid:
        if terms := row_terms(args, row):
            (bias,) = multiplier.copies(args.bias + lane, vectors, 1)
            return [[vector - term for vector in bias] for term in terms]
        rows = [row + number for number in row_numbers(args)]
        return start_tile(isa, dot, rounding, args, lane, vectors, rows)

    def advance(plies: int, state: Any) -> Any:
        totals, starts, weights, ahead = state
        in_nibbles = weights.dtype == NIBBLES
        panel = weights
        if in_nibbles:
            panel = NibblePlies(isa, weights, ply_size, dot.weight, is_amplified(weights))
        return (
            multiplier.multiply(totals, starts, panel, plies),
            [start + plies * dot.depth for start in starts],
            weights + plies * ply_size // (1 + in_nibbles),
            ahead,
        )

    def turn(args: GemmCall, state: Any, plies: int = dot.unroll) -> Any:
        for pointer in state[-1]:
            pointer.prefetch()
        *state, ahead = advance(plies, state)
        return *state, [pointer + args.prefetch_step for pointer in ahead]

    def in_bursts(args: GemmCall, sums: WideSums, state: Any) -> Any:
        """Each segment has one at least, since the tails of short ones also add up."""
        length = dot.burst or args.burst

        def burst(index: Value, state: Any) -> Any:
            turns = minimum(args.turns - index * length, length)
            totals, *rest = repeat_if_any(turns, lambda _, state: turn(args, state), state)
            return sums.take(totals), *rest

        return repeat(maximum((args.turns + length - 1) / length, 1), burst, state)

    def multiply_segment(
        args: GemmCall,
        sums: WideSums | None,
        starts: list[Pointer],
        totals: Grid,
        weights: Pointer,
        ahead: list[Pointer],
    ) -> Any:
        state: Any = totals, starts, weights, ahead
        if sums and has_bursts(args):
            state = in_bursts(args, sums, state)
        elif tail is None:
            state = repeat_if_any(args.turns, lambda _, state: turn(args, state), state)
        elif loops:
            state = repeat(args.turns, lambda _, state: turn(args, state), state)
        if tail is None:
            state = repeat_if_any(args.tail_plies, lambda _, state: advance(1, state), state)
        elif tail:
            state = advance(tail, state)
        totals, _, weights, ahead = state
        return totals, weights, ahead

    def multiply_blocks(args: GemmCall, lane: Value, state: Any) -> Grid:
        """The integer totals run on from block to block, which the scales allow for."""
        assert args.scales
        scales, (turns, rest) = args.scales + lane * args.turns, divmod(block, dot.unroll)

        def one_block(index: Value, state: Any) -> Any:
            reals, state = state
            if turns > _MOST_UNROLLED_TURNS:
                state = repeat(scalar(turns, INT64), lambda _, state: turn(args, state), state)
            for _ in range(turns if turns <= _MOST_UNROLLED_TURNS else 0):
                state = turn(args, state)
            state = turn(args, state, rest) if rest else state
            own = scales + index * (vectors * isa.lanes)
            row = [(own + at * isa.lanes).load(isa.lanes) for at in range(vectors)]
            (factors,) = multiplier.begin([row] * dot.row_multiple)
            reals = [
                [math("fmuladd", t.astype(FLOAT32), f, r) for t, f, r in zip(totals, factors, sums)]
                for totals, sums in zip(state[0], reals)
            ]
            return reals, state

        zeros = [[total.view(FLOAT32) for total in row] for row in state[0]]
        return list(repeat(args.turns, one_block, (zeros, state))[0])

    def multiply_rows(
        args: GemmCall, row: Value, panel: Value, totals: Grid, sums: WideSums | None = None
    ) -> Grid:
        """Through the whole depth. The totals are as the multiplier arranges them."""
        numbers, weights = row_numbers(args), args.weights + panel * args.panel_size
        # Each tile asks for its share of the next panel, a little at every turn.
        ahead: list[Pointer] = []
        if args.prefetch_step is not None:
            ahead = [(weights + args.panel_size).view(UINT8) + row * args.prefetch_share]
        if args.row_offsets:
            offsets = [(args.row_offsets + row + number).load() for number in numbers]

            def segment(index: Value, state: Any) -> Any:
                assert args.segment_offsets
                source = args.source + (args.segment_offsets + index).load()
                return multiply_segment(args, sums, [source + at for at in offsets], *state)

            return list(repeat(args.segments, segment, (totals, weights, ahead))[0])
        first = args.source + row * args.source_pitch
        # Undisguised, LLVM keeps one address and adds the pitch again at every turn.
        starts = [(first + n * args.source_pitch).disguised() for n in numbers]
        if block:
            return multiply_blocks(args, panel * width, (totals, starts, weights, ahead))
        return list(multiply_segment(args, sums, starts, totals, weights, ahead)[0])

    def places(args: GemmCall, row: Value, panel: Value) -> list[Value]:
        corner = row * args.target_pitch + panel * width
        return [corner + number * args.target_pitch for number in row_numbers(args)[:height]]

    def multiply_tile(args: GemmCall, row: Value, panel: Value) -> None:
        numbers, lane = row_numbers(args), panel * width
        totals = [[isa.zeros(dot)] * vectors for _ in numbers]
        sums = None
        if args.bias.dtype == INT64 or dot.burst:
            sums = WideSums(multiplier, args.bias + lane, height, vectors, has_bursts(args))
        elif not is_amplified(args.weights):
            totals = initial_totals(args, row, lane)
        totals = multiplier.begin(with_high_halves(dot, totals))
        totals = multiply_rows(args, row, panel, totals, sums)
        totals = sums.plus(totals) if sums else joined(dot, multiplier.end(totals)[:height])
        if is_amplified(args.weights):
            totals = [
                [total * (1 / 16) if block else (total >> 4) + start for total, start in zip(*pair)]
                for pair in zip(totals, initial_totals(args, row, lane))
            ]
        if rounding == Rounding.SCALED:
            totals = scale_tile(isa, args, totals, lane, [row + number for number in numbers])
        store_tile(isa, rounding, args, totals, lane, places(args, row, panel), width)

    def multiply_pairs(paired: PairedPanel, args: GemmCall, row: Value, panel: Value) -> None:
        totals = paired.start(len(row_numbers(args)), row_terms(args, row))
        totals = multiply_rows(args, row, panel, totals)
        paired.store(totals, [args.target + place for place in places(args, row, panel)], width)

    @tile
    def multiply_panel(args: GemmCall, panel: Value) -> None:
        multiply: Callable[[GemmCall, Value, Value], None] = multiply_tile
        if stays_paired(args):
            paired = PairedPanel(isa, rounding, args, panel * width, vectors)
            multiply = partial(multiply_pairs, paired)
        # The last tile steps back to stay whole, and stores some rows a second time.
        last = maximum(args.rows - height, 0) if ragged else args.rows - height
        tiles = quotient(args.rows + (height - 1), height)
        repeat(tiles, lambda number, _: multiply(args, minimum(number * height, last), panel))

    def nest(args: GemmCall) -> None:
        if args.rows > 0:
            for panel in range(args.panels):
                multiply_panel(args, panel)

    return nest
