"""The step that emits a GEMM's outer loops and its kernel calls.

Its grid has a row for each output pixel, and a column for each panel of output channels.
A run is a series of panels of one width, and a matrix has one or two. `gemm/__init__.py` shows the
whole loop nest and the packed layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...core.algebra import Size, bounded, estimate, highest, lowest, smaller
from ...core.buffers import ALIGNMENT, Array
from ...core.elements import INT32
from ...core.sizes import Span, ceil_div, fixed_or, round_up, varies
from ...core.tensor import SCRATCH, Ref, Tensor
from ...numerics.nibbles import NibbleMatrices
from ...numerics.scaling import Rounding, Scaling
from ...target.tiers import Target
from ..copy.call import MoveCall
from ..emitter import Emitter
from ..step import Block
from ..weighted.call import EpilogueArgs
from ..weighted.step import WeightedStep
from ..weighted.weights import Weights
from .blocking import plan_blocks
from .call import DepthArgs, EdgeArgs, GemmCall, GemmTile, LeftArgs, RightArgs
from .edges import PaddedEdges, can_skip_padding
from .geometry import Geometry
from .im2col import PatchBlock
from .panel_calls import PanelCalls, ReadyPanels, Stream
from .panels import pack_panels
from .patch_choice import segment_length
from .runtime_packing import RuntimeMatrices, pack_at_run_time
from .tiling import TYPICAL_ROWS, PanelRun, TileChoice

# A tile of row sums is one vector wide, so it takes the most rows that any tile may have.
_ROW_SUM_TILE_ROWS = 8


class _RowBlock(NamedTuple):
    """A block of the left operand's rows, and what the calls for all its panels share."""

    left: LeftArgs
    depth: DepthArgs
    row_terms: Ref | None  # These are each row's sum times the weight offset, from `_sum_rows`.
    edges: EdgeArgs | None
    destination: Block  # The results go to this part of the output.
    first_row: Size  # The block starts at this row of the step's grid.
    matrix: Size  # The rows are multiplied by this matrix of weights.
    first_params: Size  # The first row's dynamic quantization parameters have this index.


class Gemm(WeightedStep):
    """A GEMM whose left operand is the im2col matrix of `source`, as `geometry` describes it.

    `elements` views the weights as [matrix, output channel, taps and input channels]. The matrices
    are the groups of a convolution, unless a subclass says otherwise.
    """

    takes_pixel_strides = True  # A subclass that addresses its rows in another way clears this.
    stream: Stream | None = None  # If set, it is prefetched in place of each next panel.

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        geometry: Geometry,
        weights: Weights,
        elements: Array | NibbleMatrices | RuntimeMatrices,
        scaling: Scaling,
        target: Target,
    ) -> None:
        super().__init__(source, output, weights, scaling, target)
        self.geometry = geometry
        self.rows = geometry.rows
        self.channels = elements.shape[1]  # Each matrix has this many output channels.
        self.tile_rows = self._rows_to_tile()

        # Pack the weights.
        length = segment_length(geometry, source.dtype, self.channels, self.tier)
        rows = fixed_or(self.tile_rows, TYPICAL_ROWS)
        if isinstance(elements, RuntimeMatrices):
            self.panels = pack_at_run_time(target, weights, elements, rows)
        else:
            self.panels = pack_panels(
                target, weights, elements, source, self._bias_matrices(), length, rows
            )
        self.layout = self.panels.layout
        self.zero_points = source.zero_point, weights.tensor.zero_point
        self.first_filter_input = len(self.inputs)
        self.set_packed_filter(self.panels.packed, self.panels.channel_layout)

        # Choose the blocks of rows, and the tiles within them.
        itemsize = output.dtype.itemsize
        blocking = plan_blocks(target, geometry, source.dtype, itemsize, self.layout, rows)
        self.patches = blocking.patches
        self.tiles = blocking.tiles
        self.calls = PanelCalls(self.panels, blocking, target, itemsize, self.has_int64_sums)
        self.edges = None
        if self.patches.copies_padding and can_skip_padding(self, geometry, self.panels):
            self.edges = PaddedEdges(self, geometry, self.panels)

        # Describe the work to the scheduler. `Step` explains these attributes.
        self.kind = "im2col gemm" if self.patches.tables else "gemm"
        self.columns = geometry.groups * self.layout.panel_count
        self.row_multiple = self.patches.row_multiple
        self.cycles, self.macs = blocking.cycles, blocking.macs
        self.scratch = self.calls.scratch
        # Outliers and quantization blocks may start a tail anywhere in a segment.
        has_inner_tails = bool(self.panels.outliers or self.channel_layout.block_scales)
        loads_source = self.patches.is_in_place and not self.layout.dot.is_float
        self.overreads = blocking.overreads or (has_inner_tails and loads_source)
        self.inputs += self.patches.add_table_steps(weights.steps)

        # Say what fusion may do with this step.
        self.window = blocking.window
        self.takes_addend = not varies(self.channels)  # See the partial panel in `_call_kernel`.
        # Attention asks whether the grid's rows are a plain matrix's, in the input and the output.
        self.reads_rows = self.writes_rows = geometry.is_dense and geometry.groups == 1
        if self.takes_pixel_strides:
            # A variable count becomes 0, which rules out a pixel stride.
            self.output_channels = fixed_or(geometry.groups * self.channels, 0)
            if self.patches.takes_pixel_stride:
                self.input_channels = fixed_or(geometry.channels, 0)

    @property
    def largest_sum(self) -> float:
        depth = self.geometry.taps * self.geometry.channels
        in_bytes = self.inputs[0].dtype.itemsize == 1
        if self.weights.known or not in_bytes or varies(depth):
            return super().largest_sum
        return 255.0 * 255 * int(depth) + self.weights.largest_bias

    def set_input_stride(self, pixel_stride: int) -> None:
        super().set_input_stride(pixel_stride)
        self.overreads |= self.patches.overreads_with(self.input_channels)
        self.reads_rows = self.writes_rows = False

    def set_output_stride(self, pixel_stride: int) -> None:
        super().set_output_stride(pixel_stride)
        self.reads_rows = self.writes_rows = False

    def _rows_to_tile(self) -> Size:
        """Return how many consecutive rows of the grid are divided into tiles.

        A sliding window's tiles never span two images, so this may be fewer than the grid's rows.
        """
        geometry = self.geometry
        return self.rows if geometry.is_dense else geometry.height.outputs * geometry.width.outputs

    def _bias_matrices(self) -> int:
        """Return how many matrices the per-channel arrays hold. It is 1 if all share one set."""
        return self.geometry.groups

    def cost(self, rows: int, columns: int) -> float:
        # Each task fetches its own share of the weights, and reads or copies its own rows.
        fetched_bytes = (
            estimate(self.layout.matrix_bytes) * columns / estimate(self.layout.panel_count)
        )
        # The rows count twice, since a copy both reads and writes them. That is an estimate.
        fetched_bytes += 2 * rows * estimate(self.patches.row_bytes)
        # Tiles are computed whole. The last is the short one, if the leftover rows fit that.
        tiles = self.tiles[0]
        covered_rows = round_up(rows, tiles.height)
        if rows > tiles.height and 0 < rows % tiles.height <= tiles.rest:
            covered_rows -= tiles.height - tiles.rest
        multiplying = super().cost(covered_rows, columns)
        fetching = fetched_bytes / self.target.memory.fetched_bytes_per_cycle
        return multiplying + fetching + self.target.dram_cycles(self._missed_bytes(rows, columns))

    def _missed_bytes(self, rows: int, columns: int) -> float:
        """Estimate the DRAM traffic for reused data, while every thread runs a task of this size.

        Threads that have the same columns read their weights together, and so fetch them once.
        """
        target = self.target
        blocks = ceil_div(rows, max(estimate(self.patches.block_rows), 1))
        share = columns / max(estimate(self.columns), 1)
        copies = max(target.threads * share, 1) if self.patches.is_in_place else target.threads
        row_bytes = copies * rows / max(blocks, 1) * estimate(self.patches.row_bytes)
        weight_bytes = estimate(self.layout.matrix_bytes) * min(target.threads * share, 1)
        # Every panel goes over a block's rows again, and every block over the weights.
        missed = columns * row_bytes * target.miss_rate(row_bytes + weight_bytes / max(columns, 1))
        return blocks * (missed + weight_bytes * target.miss_rate(row_bytes + weight_bytes))

    @property
    def stream_capacity(self) -> int:
        """How many bytes a `stream` can have, at one cache line in each iteration."""
        layout, tiles = self.layout, self.tiles[0]
        # A stream is spread over one matrix's rows and panels, so there must be only one.
        is_plain = self.window and self.geometry.groups == 1
        if layout.is_compressed or self.panels.unpacked or not is_plain:
            return 0
        iterations = self.rows // tiles.height * layout.panel_count * self.calls.iterations
        return fixed_or(iterations, 0) * ALIGNMENT if tiles.height > 1 else 0

    def blocks(self, emitter: Emitter, rows: Span) -> Iterator[tuple[PatchBlock, Size]]:
        """Yield each block of the left operand, with the index of its first matrix of weights.

        That index is always 0 here. Only a batched matmul has other matrices for other rows.
        """
        source = self.inputs[0]
        dynamic = self.dynamic
        stride = self.input_pixel_stride
        if not dynamic or dynamic.by_rows:
            for block in self.patches.blocks(emitter, source, rows, source.zero_point, stride):
                if dynamic:
                    block = block._replace(first_params=block.rows.start)
                yield block, 0
            return
        # Each image has its own dynamic quantization parameters, so no block may span two.
        images = dynamic.params.shape[0]
        for image, part in emitter.periods(rows, self.rows // images, images):
            image_rows = part.shifted(image * (self.rows // images))
            zero_point = dynamic.zero_point_of(emitter, source, image) if self.patches.staged else 0
            for block in self.patches.blocks(emitter, source, image_rows, zero_point, stride):
                yield block._replace(first_params=image), 0

    def placements(self, emitter: Emitter, block: PatchBlock) -> Iterator[tuple[Size, Block]]:
        """Yield (first row, output block) for each evenly strided piece of the results."""
        rows = block.rows
        row_stride = self.output_pixel_stride or self.geometry.groups * self.channels
        yield 0, Block(rows.start * row_stride, rows.length, row_stride, row_stride)

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        groups = self.geometry.groups
        edges = self.edges
        for block, matrix in self.blocks(emitter, rows):
            for rows_before, destination in self.placements(emitter, block):
                for group, panels in emitter.periods(columns, self.layout.panel_count, groups):
                    left = block.left_args(rows_before, group * (self.geometry.channels // groups))
                    depth = self.calls.depth_args()
                    part = _RowBlock(
                        left=left,
                        depth=depth,
                        row_terms=self._sum_rows(emitter, left, depth, destination.rows),
                        edges=edges.args(block.first_pixel + rows_before) if edges else None,
                        destination=destination._replace(
                            offset=destination.offset + group * self.channels
                        ),
                        first_row=block.rows.start + rows_before,
                        matrix=matrix + group,
                        first_params=block.first_params,
                    )
                    self._multiply(emitter, part, panels)
                    if self.epilogue.revisits:
                        self._finish_panels(emitter, part.destination, panels)

    def _sum_rows(
        self, emitter: Emitter, left: LeftArgs, depth: DepthArgs, rows: Size
    ) -> Ref | None:
        """Emit a GEMM for each row's sum times the weight offset, and return where those lie.

        The main GEMM subtracts them. Return None if the weights need no such terms.
        """
        if not (panel := self.panels.row_sum_panel):
            return None
        sums = SCRATCH.at(self.patches.scratch, INT32)
        height = min(_ROW_SUM_TILE_ROWS, highest(rows))
        call = GemmCall(
            epilogue=self.raw_epilogue_args(sums),
            dot=self.layout.dot,
            shape=GemmTile(height, self.tier.lanes, ragged=lowest(rows) < height),
            left=left,
            rows=rows,
            depth=depth,
            right=RightArgs(weights=panel.at(), panels=1, panel_size=0),
            target_stride=self.tier.lanes,
        )
        emitter.call(call)
        return sums

    def raw_epilogue_args(self, target: Ref) -> EpilogueArgs:
        """Return an epilogue that stores the plain sums. Its kernel never reads the bias."""
        return EpilogueArgs(rounding=Rounding.RAW, target=target, bias=self.bias)

    def _multiply(self, emitter: Emitter, part: _RowBlock, panels: Span) -> None:
        """Emit the calls that multiply a block of rows by some panels of its matrix."""
        rows = part.destination.rows
        # Each run has its own kernel. `span` is the part of `panels` that falls in that run.
        for run_number, span, weights, size in self.panels.select(emitter, part.matrix, panels):
            if self.panels.unpacked and not weights.tensor.is_constant:
                # Fusion may have replaced the tensor that the panels view.
                weights = weights._replace(tensor=self.inputs[self.first_filter_input])
            run, tiles = self.layout.runs[run_number], self.tiles[run_number]
            for shape in self._shapes(emitter, run, tiles, rows):
                for ready in self.calls.ready_panels(emitter, shape, rows, span, weights, size):
                    self._call_kernel(emitter, part, shape, run_number, ready)

    def _call_kernel(
        self,
        emitter: Emitter,
        part: _RowBlock,
        shape: GemmTile,
        run_number: int,
        ready: ReadyPanels,
    ) -> None:
        """Emit the GemmCall for a block of rows and some panels of one run."""
        run = self.layout.runs[run_number]
        destination = part.destination
        panels = ready.panels.length
        channel = run.first_channel + ready.panels.start * run.width
        offset = destination.offset + channel
        # The per-channel arrays hold one matrix after another, each padded to whole vectors.
        channel_offset = channel
        if self._bias_matrices() > 1:
            channel_offset += part.matrix * round_up(self.channels, self.tier.lanes)
        bias = self._bias_at(channel_offset, part.matrix)
        prefetch = ready.prefetch
        if self.stream:
            rows = Span(part.first_row, destination.rows)
            panel = ready.panels.start + sum(run.panels for run in self.layout.runs[:run_number])
            prefetch = self.calls.stream_prefetch(self.stream, shape, rows, int(self.rows), panel)

        def call(epilogue: EpilogueArgs, skipped: Size, panels: Size, target_stride: Size) -> None:
            """Emit the call for some of the ready panels, after the first `skipped`."""
            columns = self.channels - channel - skipped * run.width
            right = RightArgs(
                weights=ready.weights.advance(skipped * ready.panel_size),
                panels=panels,
                panel_size=ready.panel_size,
                unpacked=self.calls.unpacked_args(*self.zero_points, columns),
                row_stride=self.panels.depth_stride,
            )
            gemm = GemmCall(
                epilogue=epilogue,
                dot=self.layout.dot,
                shape=shape,
                left=part.left,
                edges=part.edges,
                rows=destination.rows,
                depth=part.depth,
                right=right,
                target_stride=target_stride,
                row_terms=part.row_terms,
                outliers=self.panels.outlier_args(run_number, ready.panels.start),
                prefetch=prefetch,
                lookahead=self.calls.lookahead(shape, self.input_pixel_stride),
            )
            emitter.call(gemm)

        epilogue = self.epilogue_args(channel_offset, offset, part.first_params, bias)
        if not varies(self.channels):
            call(epilogue, 0, panels, destination.row_stride)
            return
        # The number of channels is variable, but a kernel stores whole panels. So the results of a
        # last, partial panel go to scratch memory, and are copied from there.
        width = shape.width
        remaining = self.channels - channel
        target = self.output_at(offset)
        full = smaller(panels, remaining // width)
        for _ in emitter.when(full > 0):
            call(epilogue, 0, full, destination.row_stride)
        for _ in emitter.when(full < panels):
            scratch_results = SCRATCH.at(self.calls.spare_offset, target.dtype)
            last = self.epilogue_args(
                channel_offset,
                offset,
                part.first_params,
                bias.advance(full * width),
                scratch_results,
            )
            call(last, full, panels=1, target_stride=width)
            count = (remaining - full * width) * target.dtype.itemsize
            for row in emitter.repeat(destination.rows):
                into = target.advance(row * destination.row_stride + full * width)
                emitter.call(
                    MoveCall(source=scratch_results.advance(row * width), target=into, count=count)
                )

    def _bias_at(self, channel_offset: Size, matrix: Size) -> Ref:
        if self.edges and self.edges.biases:
            return self.edges.biases.at(channel_offset)
        if biases := self.channel_layout.biases:
            return self.bias.advance(channel_offset + matrix * biases.shape[1])
        return self.bias.advance(channel_offset)

    def _finish_panels(self, emitter: Emitter, destination: Block, panels: Span) -> None:
        """Emit the in-place post-ops on the outputs of these panels, while they are in cache."""
        start, stop = self.layout.channel_at(panels.start), self.layout.channel_at(panels.stop)
        min_width = 1 if varies(self.channels) else min(run.width for run in self.layout.runs)
        width = bounded(stop - start, min_width, highest(self.channels))
        self.finish(
            emitter,
            Block(destination.offset + start, destination.rows, width, destination.row_stride),
        )

    def _shapes(
        self, emitter: Emitter, run: PanelRun, tiles: TileChoice, rows: Size
    ) -> Iterator[GemmTile]:
        """Yield the tile shape for these rows, once for each branch of the plan.

        A ragged tile serves any number of rows, but would compute a single row many times over. So
        a variable number of rows has a separate branch for one row.
        """
        if self.layout.dot.packing.is_amx:  # AMX's kernel handles any number of rows itself.
            yield GemmTile(tiles.height, run.width, ragged=True)
            return
        for fewest_rows in emitter.cases(rows, (1, 2)) if varies(self.tile_rows) else [2]:
            height = 1 if fewest_rows == 1 else min(tiles.height, highest(rows))
            ragged = max(lowest(rows), 1) < height
            # The short last tile was chosen to follow whole tiles of the planned height.
            may_exceed_one_tile = height == tiles.height and highest(rows) > height
            rest = tiles.rest if may_exceed_one_tile and not ragged else 0
            yield GemmTile(height, run.width, ragged, rest)
