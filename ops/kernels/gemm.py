"""The matrix product: rows of activations times panels of packed weights."""

from typing import Any

from ..core.elements import UINT8
from ..core.sizes import ceil_div
from ..core.tiers import Dot
from ..numerics.scaling import Rounding
from ..signatures.products import GemmCall, GemmTile
from ..simd.loops import repeat_if_any
from ..simd.portable import Grid, Isa
from ..simd.tile import LoopNest, tile
from ..simd.vector import Pointer, Value, minimum, repeat
from .epilogue import store_tile


def gemm(
    isa: Isa, rounding: Rounding, dot: Dot, shape: GemmTile, loops: bool, tail: int | None
) -> LoopNest:
    height, width, ragged = shape
    multiplier, vectors = isa.multiplier(dot), ceil_div(width, isa.lanes)
    ply_size = vectors * isa.lanes * dot.depth

    def row_numbers(args: GemmCall) -> list[Any]:
        """The last row is done again for a Dot that takes rows in pairs, or to fill the tile."""
        numbers = [*range(height), *[height - 1] * (-height % dot.row_multiple)]
        return [
            minimum(args.rows - 1, number) if ragged and number else number for number in numbers
        ]

    def initial_totals(args: GemmCall, row: Value, lane: Value) -> Grid:
        numbers = row_numbers(args)
        if rounding == Rounding.RAW:
            return [[isa.zeros(dot)] for _ in numbers]
        if args.row_terms is None:
            return multiplier.copies(args.bias + lane, vectors, len(numbers))
        (bias,) = multiplier.copies(args.bias + lane, vectors, 1)
        terms = args.row_terms + row * isa.lanes
        loaded = [(terms + number * isa.lanes).load(isa.lanes) for number in numbers]
        return [[vector + term for vector in bias] for term in loaded]

    def multiply_segment(
        args: GemmCall,
        starts: list[Pointer],
        totals: Grid,
        weights: Pointer,
        ahead: list[Pointer],
    ) -> Any:
        def advance(plies: int, state: Any) -> Any:
            totals, starts, weights, ahead = state
            return (
                multiplier.multiply(totals, starts, weights, plies),
                [start + plies * dot.depth for start in starts],
                weights + plies * ply_size,
                ahead,
            )

        def turn(_: Value, state: Any) -> Any:
            for pointer in state[-1]:
                pointer.prefetch()
            *state, ahead = advance(dot.unroll, state)
            return *state, [pointer + args.prefetch_step for pointer in ahead]

        state: Any = totals, starts, weights, ahead
        if tail is None:
            state = repeat_if_any(args.turns, turn, state)
            state = repeat_if_any(args.tail_plies, lambda _, state: advance(1, state), state)
        else:
            state = repeat(args.turns, turn, state) if loops else state
            state = advance(tail, state) if tail else state
        totals, _, weights, ahead = state
        return totals, weights, ahead

    @tile
    def multiply_tile(args: GemmCall, row: Value, panel: Value) -> None:
        numbers = row_numbers(args)
        lane, weights = panel * width, args.weights + panel * args.panel_size
        totals = multiplier.begin(initial_totals(args, row, lane))
        # Each tile asks for its share of the next panel, a little at every turn.
        ahead: list[Pointer] = []
        if args.prefetch_step is not None:
            ahead = [(weights + args.panel_size).view(UINT8) + row * args.prefetch_share]
        if args.row_offsets:
            offsets = [(args.row_offsets + row + number).load() for number in numbers]

            def segment(index: Value, state: Any) -> Any:
                assert args.segment_offsets
                source = args.source + (args.segment_offsets + index).load()
                return multiply_segment(args, [source + offset for offset in offsets], *state)

            totals, *_ = repeat(args.segments, segment, (totals, weights, ahead))
        else:
            first = args.source + row * args.source_pitch
            # Undisguised, LLVM keeps one address and adds the pitch again at every turn.
            starts = [(first + n * args.source_pitch).disguised() for n in numbers]
            totals, *_ = multiply_segment(args, starts, totals, weights, ahead)
        corner = row * args.target_pitch + lane
        places = [corner + number * args.target_pitch for number in numbers[:height]]
        store_tile(isa, rounding, args, multiplier.end(totals)[:height], lane, places, width)

    def nest(args: GemmCall) -> None:
        last = args.rows - height
        if ragged and last < 0:
            last = 0
        for panel in range(args.panels):
            row = 0
            while row < args.rows:
                # The last tile steps back to stay whole, and stores some rows a second time.
                multiply_tile(args, row if row < last else last, panel)
                row += height

    return nest
