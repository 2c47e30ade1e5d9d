"""The matrix product: rows of activations times panels of packed weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..core.elements import BYTES, INT64
from ..core.sizes import ceil_div
from ..core.tiers import Dot
from ..numerics.scaling import Rounding
from ..signatures.products import GemmCall, GemmTile
from ..simd.loops import quotient, repeat_if_any
from ..simd.portable import Grid, Isa
from ..simd.tile import LoopNest, tile
from ..simd.vector import Value, maximum, minimum, repeat, select, when
from .depth import Depth, Loops
from .epilogue import Planes, load_planes, row_terms, scale_tile, start_rows, store_tile
from .matrix_gemm import matrix_gemm
from .pairs import PairedPanel
from .totals import WideSums, joined, with_high_halves


def gemm(
    isa: Isa,
    rounding: Rounding,
    dot: Dot,
    shape: GemmTile,
    block: int,
    loops: bool,
    tail: int | None,
) -> LoopNest:
    if dot.in_matrices:
        return matrix_gemm(isa, rounding, dot, shape.width)
    (height, width, ragged), isa = shape, isa.for_dot(dot)
    multiplier, vectors = isa.multiplier(dot), ceil_div(width, isa.lanes)

    def row_numbers(args: GemmCall) -> list[Any]:
        """The last row is done again for a Dot that takes rows in pairs, or to fill the tile."""
        numbers = [*range(height), *[height - 1] * (-height % dot.row_multiple)]
        return [
            minimum(args.rows - 1, number) if ragged and number else number for number in numbers
        ]

    def stays_paired(depth: Depth) -> bool:
        is_plain = depth.args.target.dtype in BYTES and not depth.is_amplified
        return is_plain and dot.is_bytewise and height >= dot.row_multiple > 1

    def edge_of(args: GemmCall, row: Value) -> Value | None:
        """1 for a tile that lies in the top rows, 2 for one in the bottom rows, and else 0."""
        if args.edge_segments is None:
            return None
        otherwise = (row >= args.bottom_row).astype(INT64) * 2
        return select(row + height <= args.top_rows, 1, otherwise)  # type: ignore[no-any-return]

    def initial_totals(args: GemmCall, row: Value, lane: Value) -> Grid:
        rows = [row + number for number in row_numbers(args)]
        return start_rows(isa, dot, rounding, args, lane, vectors, rows)

    def places(args: GemmCall, row: Value, panel: Value) -> list[Value]:
        corner = row * args.target_pitch + panel * width
        return [corner + number * args.target_pitch for number in row_numbers(args)[:height]]

    def multiply_tile(depth: Depth, planes: list[Planes], row: Value) -> None:
        args, panel = depth.args, depth.panel
        numbers, lane, edge = row_numbers(args), panel * width, edge_of(args, row)
        totals = [[isa.zeros(dot)] * vectors for _ in numbers]
        sums = None
        if args.bias.dtype == INT64 or dot.burst:
            sums = WideSums(multiplier, args.bias + lane, height, vectors, depth.has_bursts)
        elif not depth.is_amplified:
            totals = initial_totals(
                args, row, lane if edge is None else lane + edge * args.edge_pitch
            )
        totals = multiplier.begin(with_high_halves(dot, totals))
        totals = depth.multiply(row, numbers, edge, totals, sums)
        totals = sums.plus(totals) if sums else joined(dot, multiplier.end(totals)[:height])
        if depth.is_amplified:
            totals = [
                [total * (1 / 16) if block else (total >> 4) + start for total, start in zip(*pair)]
                for pair in zip(totals, initial_totals(args, row, lane))
            ]
        if rounding == Rounding.SCALED:
            totals = scale_tile(isa, args, totals, lane, [row + number for number in numbers])
        store_tile(isa, rounding, args, totals, lane, places(args, row, panel), width, planes)

    def multiply_pairs(depth: Depth, paired: PairedPanel, row: Value) -> None:
        args, numbers = depth.args, row_numbers(depth.args)
        totals = paired.start(
            len(numbers), row_terms(isa, args, [row + number for number in numbers])
        )
        totals = depth.multiply(row, numbers, None, totals, None)
        paired.store(totals, [args.target + at for at in places(args, row, depth.panel)], width)

    @tile
    def multiply_panel(args: GemmCall, panel: Value) -> None:
        depth = Depth(isa, multiplier, Loops(block, loops, tail), args, panel, vectors)
        held = range(vectors if dot.held and args.planes else 0)
        planes = [load_planes(isa, rounding, args, panel * width, column) for column in held]
        multiply: Callable[[Value], None] = partial(multiply_tile, depth, planes)
        if stays_paired(depth):
            paired = PairedPanel(isa, rounding, args, panel * width, vectors)
            multiply = partial(multiply_pairs, depth, paired)
        # The last tile steps back to stay whole, and stores some rows a second time.
        last = maximum(args.rows - height, 0) if ragged else args.rows - height
        if dot.held:  # its tiles are small enough to have twice, and too short to pay for a test
            repeat_if_any(quotient(args.rows, height), lambda n, _: multiply(n * height), ())
            with when(args.rows % height > 0):
                multiply(last)
            return
        tiles = quotient(args.rows + (height - 1), height)
        repeat(tiles, lambda number, _: multiply(minimum(number * height, last)))

    def nest(args: GemmCall) -> None:
        if args.rows > 0:
            for panel in range(args.panels):
                multiply_panel(args, panel)

    return nest
