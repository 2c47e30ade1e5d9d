"""The GEMM kernel: rows of activations times panels of packed weights.

The outer loop takes the panels, and the inner one goes down each panel in tiles. A tile keeps
`height` by `width / lanes` vectors of accumulators in registers. It starts them, runs along the
whole depth (`inner_loop_kernel.py`), and applies the epilogue. The other registers hold the current
k-groups of both operands. A weight-stationary kernel also keeps the whole panel and its
requantization parameters in registers.

`lane` is the index of a panel's first channel, in the bias and the other per-channel arrays.
"""

from typing import Any

from ...core.elements import BYTES, INT64
from ...core.sizes import ceil_div
from ...numerics.scaling import Rounding
from ...simd.loops import quotient, repeat_if_any
from ...simd.portable import Grid, Isa
from ...simd.tile import LoopNest, tile
from ...simd.vector import Value, maximum, minimum, repeat, select, when
from ...target.dots import Dot
from ..weighted.epilogue_kernel import Requantization, load_requantization, scale_tile, store_tile
from ..weighted.wide_sums_kernel import WideSums, combine_halves, with_high_halves
from .amx_kernel import amx_gemm
from .call import GemmCall, GemmTile
from .inner_loop_kernel import DepthLoop, LoopSettings
from .mmla_kernel import PairedPanel
from .start_kernel import row_terms, start_rows


class _Microkernel:
    """Emits the tiles of one height in one panel."""

    def __init__(
        self,
        isa: Isa,
        rounding: Rounding,
        depth: DepthLoop,
        shape: GemmTile,
        requantization: list[Requantization],
    ) -> None:
        self.isa, self.rounding, self.depth = isa, rounding, depth
        self.requantization = requantization
        self.args, self.dot, self.height, self.width = depth.args, depth.dot, *shape[:2]
        self.lane, last = depth.panel * shape.width, shape.height - 1
        # These count a tile's rows from its first. The last row is repeated to complete a pair, for
        # a Dot that takes rows in pairs, and to fill a ragged tile.
        row_numbers = [
            *range(shape.height),
            *[last] * (-shape.height % self.dot.packing.row_multiple),
        ]
        self.row_numbers: list[Any] = [
            minimum(self.args.rows - 1, each) if shape.ragged and each else each
            for each in row_numbers
        ]
        self.paired = None
        is_plain = self.args.epilogue.target.dtype in BYTES and not depth.is_times_16
        if is_plain and self.dot.is_bytewise and shape.height >= self.dot.packing.row_multiple > 1:
            self.paired = PairedPanel(isa, rounding, self.args.epilogue, self.lane, depth.vectors)

    def multiply(self, row: Value) -> None:
        """Emit the tile whose first row is `row`, from its start to its stores."""
        isa, args, rows = self.isa, self.args, [row + number for number in self.row_numbers]
        if self.paired:
            accumulators = self.paired.start(len(rows), row_terms(isa, args, rows))
            accumulators = self.depth.multiply(row, self.row_numbers, None, accumulators, None)
            self.paired.store(
                accumulators,
                [args.epilogue.target + at for at in self._output_offsets(row)],
                self.width,
            )
            return
        accumulators = self._accumulate(row, rows)
        if self.rounding == Rounding.SCALED:
            accumulators = scale_tile(isa, args.epilogue, accumulators, self.lane, rows)
        offsets = self._output_offsets(row)
        store_tile(
            isa,
            self.rounding,
            args.epilogue,
            accumulators,
            self.lane,
            offsets,
            self.width,
            self.requantization,
        )

    def _accumulate(self, row: Value, rows: list[Value]) -> Grid:
        """Emit the loop along the depth, and return the sums as [row][vector of channels]."""
        args, dot, depth, lane = self.args, self.dot, self.depth, self.lane
        multiplier, edge = depth.multiplier, self._edge_of(row)

        def starts(lane: Value) -> Grid:
            return start_rows(self.isa, dot, self.rounding, args, lane, depth.vectors, rows)

        accumulators, sums = [[self.isa.zeros(dot)] * depth.vectors for _ in rows], None
        if args.epilogue.bias.dtype == INT64 or dot.loop.flush_interval:
            bias = args.epilogue.bias + lane
            sums = WideSums(multiplier, bias, self.height, depth.vectors, depth.flushes)
        elif not depth.is_times_16:
            accumulators = starts(lane + edge * args.edges.bias_stride if args.edges else lane)
        accumulators = multiplier.begin(with_high_halves(dot, accumulators))
        accumulators = depth.multiply(row, self.row_numbers, edge, accumulators, sums)
        accumulators = (
            sums.plus(accumulators)
            if sums
            else combine_halves(dot, multiplier.end(accumulators)[: self.height])
        )
        if not depth.is_times_16:
            return accumulators
        # The int4 weights were read as 16 times their values, so the start is added only now.
        return [
            [each * (1 / 16) if depth.block else (each >> 4) + start for each, start in zip(*pair)]
            for pair in zip(accumulators, starts(lane))
        ]

    def _edge_of(self, row: Value) -> Value | None:
        """Return 1 for a tile that lies in the top rows, 2 for one in the bottom rows, or 0."""
        if self.args.edges is None:
            return None
        otherwise = (row >= self.args.edges.bottom_row).astype(INT64) * 2
        return select(row + self.height <= self.args.edges.top_rows, 1, otherwise)  # type: ignore[no-any-return]

    def _output_offsets(self, row: Value) -> list[Value]:
        row_stride = self.args.target_stride
        corner = row * row_stride + self.lane
        return [corner + number * row_stride for number in self.row_numbers[: self.height]]


def gemm(
    isa: Isa,
    rounding: Rounding,
    dot: Dot,
    shape: GemmTile,
    block: int,
    loops: bool,
    tail: int | None,
) -> LoopNest:
    if dot.packing.is_amx:
        return amx_gemm(isa, rounding, dot, shape.width)
    (height, width, ragged, rest), isa = shape, isa.for_dot(dot)
    multiplier, vectors = isa.multiplier(dot), ceil_div(width, isa.lanes)

    @tile
    def multiply_panel(args: GemmCall, panel: Value) -> None:
        depth = DepthLoop(isa, multiplier, LoopSettings(block, loops, tail), args, panel, vectors)
        preloaded = range(
            vectors if dot.loop.stationary_k_groups and args.epilogue.requantization else 0
        )
        requantization = [
            load_requantization(isa, rounding, args.epilogue, panel * width, column)
            for column in preloaded
        ]
        multiply = _Microkernel(isa, rounding, depth, shape, requantization).multiply
        # The last tile moves back to overlap the one before, and so stores some rows twice.
        last = maximum(args.rows - height, 0) if ragged else args.rows - height
        if dot.loop.stationary_k_groups:
            # These tiles are so short that clamping each one's row would show in the time, and so
            # small that the last one can have a copy of the code.
            repeat_if_any(quotient(args.rows, height), lambda n, _: multiply(n * height), ())
            with when(args.rows % height > 0):
                multiply(last)
            return
        tiles = quotient(args.rows + (height - 1 - rest), height)
        repeat(tiles, lambda number, _: multiply(minimum(number * height, last)))
        if rest:
            with when(tiles * height < args.rows):
                rest_tile = _Microkernel(
                    isa, rounding, depth, GemmTile(rest, width), requantization
                )
                rest_tile.multiply(args.rows - rest)

    def nest(args: GemmCall) -> None:
        if args.rows > 0:
            for panel in range(args.right.panels):
                multiply_panel(args, panel)

    return nest
