"""The matrix product: rows of activations times panels of packed weights."""

from typing import Any

from ..core.model import UINT8
from ..core.step import ceil_div
from ..core.tiers import Dot
from ..numerics.scaling import Rounding
from ..simd.portable import Grid, Isa
from ..simd.tile import Arguments, LoopNest, tile
from ..simd.vector import Pointer, Value, repeat
from .epilogue import store_tile


def gemm(
    isa: Isa, dot: Dot, rows: int, width: int, rounding: Rounding, loops: bool, tail: int
) -> LoopNest:
    """Tiles of `rows` by `width`. A segment is `args.turns` unrolled turns and `tail` plies."""
    multiplier, vectors = isa.multiplier(dot), ceil_div(width, isa.lanes)
    ply_size = vectors * isa.lanes * dot.depth
    # A Dot that takes rows in pairs does an odd last one twice.
    row_numbers = [*range(rows), *[rows - 1] * (-rows % dot.row_multiple)]

    def initial_totals(args: Arguments, row: Value, lane: Value) -> Grid:
        if rounding == Rounding.RAW:
            return [[isa.zeros(dot)] for _ in row_numbers]
        if not hasattr(args, "row_terms"):
            return multiplier.copies(args.bias + lane, vectors, len(row_numbers))
        (bias,) = multiplier.copies(args.bias + lane, vectors, 1)
        terms = args.row_terms + row * isa.lanes
        loaded = [(terms + number * isa.lanes).load(isa.lanes) for number in row_numbers]
        return [[vector + term for vector in bias] for term in loaded]

    def multiply_segment(
        args: Arguments, starts: list[Pointer], totals: Grid, weights: Pointer, ahead: list[Pointer]
    ) -> Any:
        def turn(_: Value, state: Any) -> Any:
            totals, starts, weights, ahead = state
            for pointer in ahead:
                pointer.prefetch()
            return (
                multiplier.multiply(totals, starts, weights, dot.unroll),
                [start + dot.unroll * dot.depth for start in starts],
                weights + dot.unroll * ply_size,
                [pointer + args.prefetch_step for pointer in ahead],
            )

        if loops:
            totals, starts, weights, ahead = repeat(
                args.turns, turn, (totals, starts, weights, ahead)
            )
        if tail:
            totals = multiplier.multiply(totals, starts, weights, tail)
        return totals, weights + tail * ply_size, ahead

    @tile
    def multiply_tile(args: Arguments, row: Value, panel: Value) -> None:
        lane, weights = panel * width, args.weights + panel * args.panel_size
        totals = multiplier.begin(initial_totals(args, row, lane))
        # Each tile asks for its share of the next panel, a little at every turn.
        ahead = []
        if hasattr(args, "prefetch_step"):
            ahead = [(weights + args.panel_size).view(UINT8) + row * args.prefetch_share]
        if hasattr(args, "row_offsets"):
            offsets = [(args.row_offsets + row + number).load() for number in row_numbers]

            def segment(index: Value, state: Any) -> Any:
                source = args.source + (args.segment_offsets + index).load()
                return multiply_segment(args, [source + offset for offset in offsets], *state)

            totals, *_ = repeat(args.segments, segment, (totals, weights, ahead))
        else:
            first = args.source + row * args.source_pitch
            # Undisguised, LLVM keeps one address and adds the pitch again at every turn.
            starts = [(first + n * args.source_pitch).disguised() for n in row_numbers]
            totals, *_ = multiply_segment(args, starts, totals, weights, ahead)
        corner = row * args.target_pitch + lane
        places = [corner + number * args.target_pitch for number in range(rows)]
        store_tile(isa, rounding, args, multiplier.end(totals)[:rows], lane, places, width)

    def nest(args: Arguments) -> None:
        last = args.rows - rows
        for panel in range(args.panels):
            row = 0
            while row < args.rows:
                # The last tile steps back to stay whole, and stores some rows a second time.
                multiply_tile(args, row if row < last else last, panel)
                row += rows

    return nest
