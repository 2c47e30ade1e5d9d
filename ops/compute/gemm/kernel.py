"""The GEMM kernel: rows of activations times panels of packed weights.

The outer loop takes the panels, and the inner one goes down each panel in tiles. A tile keeps
`height` by `width / lanes` vectors of accumulators in registers. It starts them, runs along the
whole depth (`inner_loop_kernel.py`), and applies the epilogue. The other registers hold the current
k-groups of both operands. A weight-stationary kernel also keeps the whole panel and its
requantization parameters in registers. With long k-groups, a vector of channels is spread over up
to four registers until the end of the depth.

`channel_offset` is the index of a panel's first channel in the bias and other per-channel arrays.
"""

from typing import Any

from ...core.elements import BYTES, INT64
from ...core.sizes import ceil_div, round_up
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
from .inner_product_kernel import inner_product_gemm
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
        self.isa = isa
        self.rounding = rounding
        self.depth = depth
        self.requantization = requantization
        self.args = depth.args
        self.dot = depth.dot
        self.height, self.width = shape.height, shape.width
        self.channel_offset = depth.panel * shape.width
        # Row numbers count from the tile's first. The last row is repeated to complete a pair, for
        # a Dot that takes rows in pairs, and to fill a ragged tile.
        padded_height = round_up(shape.height, self.dot.packing.row_multiple)
        row_numbers = [min(number, shape.height - 1) for number in range(padded_height)]
        self.row_numbers: list[Any] = [
            minimum(self.args.rows - 1, each) if shape.ragged and each else each
            for each in row_numbers
        ]
        self.paired = None
        # PairedPanel stores only bytes, and cannot divide the sums by 16 first.
        stores_plain_bytes = self.args.epilogue.target.dtype in BYTES and not depth.is_times_16
        is_smmla = self.dot.is_bytewise and self.dot.packing.row_multiple > 1
        if stores_plain_bytes and is_smmla and shape.height >= self.dot.packing.row_multiple:
            self.paired = PairedPanel(
                isa, rounding, self.args.epilogue, self.channel_offset, depth.vectors
            )

    def multiply(self, row: Value) -> None:
        """Emit the tile whose first row is `row`, from its start to its stores."""
        isa, args = self.isa, self.args
        rows = [row + number for number in self.row_numbers]
        if self.paired:
            accumulators = self.paired.start(len(rows), row_terms(isa, args, rows))
            accumulators = self.depth.multiply(
                row, self.row_numbers, edge=None, accumulators=accumulators, sums=None
            )
            self.paired.store(
                accumulators,
                [args.epilogue.target + at for at in self._output_offsets(row)],
                self.width,
            )
            return
        accumulators = self._accumulate(row, rows)
        if self.rounding == Rounding.SCALED:
            accumulators = scale_tile(isa, args.epilogue, accumulators, self.channel_offset, rows)
        offsets = self._output_offsets(row)
        store_tile(
            isa,
            self.rounding,
            args.epilogue,
            accumulators,
            self.channel_offset,
            offsets,
            self.width,
            self.requantization,
        )

    def _accumulate(self, row: Value, rows: list[Value]) -> Grid:
        """Emit the loop along the depth, and return the sums as [row][vector of channels]."""
        args, dot, depth = self.args, self.dot, self.depth
        channel_offset = self.channel_offset
        multiplier = depth.multiplier
        edge = self._edge_of(row)

        def starts(offset: Value) -> Grid:
            return start_rows(self.isa, dot, self.rounding, args, offset, depth.vectors, rows)

        accumulators = [[self.isa.zeros(dot)] * depth.vectors for _ in rows]
        sums = None
        if args.epilogue.bias.dtype == INT64 or dot.loop.flush_interval:
            bias = args.epilogue.bias + channel_offset
            sums = WideSums(multiplier, bias, self.height, depth.vectors, depth.flushes)
        elif not depth.is_times_16:
            offset = channel_offset
            if args.edges:  # The top and the bottom have biases of their own.
                offset = channel_offset + edge * args.edges.bias_stride
            accumulators = starts(offset)
        accumulators = multiplier.begin(with_high_halves(dot, accumulators))
        accumulators = depth.multiply(row, self.row_numbers, edge, accumulators, sums)
        if sums:
            accumulators = sums.plus(accumulators)
        else:
            accumulators = combine_halves(dot, multiplier.end(accumulators)[: self.height])
        if not depth.is_times_16:
            return accumulators
        # The int4 weights were read as 16 times their values, so the start is added only now.
        # Sums over quantization blocks are floats, which the epilogue adds the bias to.
        return [
            [
                total * (1 / 16) if depth.block else (total >> 4) + start
                for total, start in zip(row_totals, row_starts)
            ]
            for row_totals, row_starts in zip(accumulators, starts(channel_offset))
        ]

    def _edge_of(self, row: Value) -> Value | None:
        """Return 1 for a tile that lies in the top rows, 2 for one in the bottom rows, or 0."""
        if self.args.edges is None:
            return None
        otherwise = (row >= self.args.edges.bottom_row).astype(INT64) * 2
        return select(row + self.height <= self.args.edges.top_rows, 1, otherwise)  # type: ignore[no-any-return]

    def _output_offsets(self, row: Value) -> list[Value]:
        row_stride = self.args.target_stride
        corner = row * row_stride + self.channel_offset
        return [corner + number * row_stride for number in self.row_numbers[: self.height]]


def gemm(
    isa: Isa,
    rounding: Rounding,
    dot: Dot,
    shape: GemmTile,
    block: int,
    loops: bool,
    tail: int | None,
    parts: int,
) -> LoopNest:
    """Build the kernel for a `GemmCall`, which multiplies with `dot` in tiles of `shape`.

    `rounding` selects the epilogue, and `DepthArgs` explains the other settings.
    """
    settings = LoopSettings(block, loops, tail, parts)
    if dot.packing.is_amx:
        return amx_gemm(isa, rounding, dot, shape.width)
    if dot.loop.along_depth:
        return inner_product_gemm(isa, rounding, dot, shape, settings)
    height, width, ragged, rest = shape
    isa = isa.for_dot(dot)
    multiplier = isa.multiplier(dot)
    vectors = ceil_div(width, isa.lanes)

    @tile
    def multiply_panel(args: GemmCall, panel: Value) -> None:
        depth = DepthLoop(isa, multiplier, settings, args, panel, width)
        requantization = []
        if dot.loop.stationary_k_groups and args.epilogue.requantization:
            requantization = [
                load_requantization(isa, rounding, args.epilogue, panel * width, column)
                for column in range(vectors)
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
        # Whole tiles cover all the rows but at most `rest`, which the short tile then takes.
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
