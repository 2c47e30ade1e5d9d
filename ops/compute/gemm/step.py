"""The packed matrix product behind every convolution and fully connected layer."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.algebra import Size, bounded, estimate, highest, lowest
from ...core.buffers import Array
from ...core.elements import INT32
from ...core.sizes import Span, fixed_or, round_up, varies
from ...core.tensor import SCRATCH, Ref, Tensor
from ...numerics.nibbles import NibbleMatrices
from ...numerics.scaling import Rounding, Scaling
from ...target.tiers import Target
from ..emitter import Emitter
from ..step import Block
from ..weighted.step import WeightedStep
from ..weighted.weights import Weights
from .blocking import plan_blocks
from .call import GemmCall, GemmTile
from .edges import Edges, has_edges
from .im2col import Geometry, PatchBlock, segment_length
from .panel_calls import Calls, Fields
from .panels import pack_panels
from .runtime_packing import Matrices, pack_arriving
from .tiling import TYPICAL_ROWS, Run, Tiles

_ROW_SUM_TILE_ROWS = 8


class Gemm(WeightedStep):
    """Its rows are output pixels, and its columns are panels of output channels.

    `elements` are those of `weights`, as [matrices, output channels, taps and input channels].
    The matrices are the groups of a convolution, unless a subclass says otherwise.
    """

    takes_pixel_strides = True  # unless a subclass finds its rows in a way of its own

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        geometry: Geometry,
        weights: Weights,
        elements: Array | NibbleMatrices | Matrices,
        scaling: Scaling,
        target: Target,
    ) -> None:
        super().__init__(source, output, weights, scaling, target)
        self.geometry, self.rows, groups = geometry, geometry.rows, geometry.groups
        self.channels, self.tile_rows = elements.shape[1], self._tile_rows()
        length = segment_length(geometry, source.dtype, self.channels, self.tier)
        rows = fixed_or(self.tile_rows, TYPICAL_ROWS)
        if isinstance(elements, Matrices):
            self.panels = pack_arriving(target, weights, elements, rows)
        else:
            matrices = self._lane_groups()
            self.panels = pack_panels(
                target, weights, elements, source.dtype, matrices, length, rows
            )
        self.layout = self.panels.layout
        self.take_filter(self.panels.packed, self.panels.lanes)
        itemsize = output.dtype.itemsize
        blocking = plan_blocks(target, geometry, source.dtype, itemsize, self.layout, rows)
        self.patches, self.tiles = blocking.patches, blocking.tiles
        self.calls = Calls(self.panels, blocking, self.tier.lanes, itemsize, self.is_wide)
        self.edges = None
        if has_edges(self, geometry, self.panels):
            self.edges = Edges(self, geometry, self.panels)
        self.cycles, self.macs, self.window = blocking.cycles, blocking.macs, blocking.window
        self.scratch, self.overreads = self.calls.scratch, blocking.overreads
        self.takes_addend = not varies(self.channels)
        self.columns, self.row_multiple = groups * self.layout.across, self.patches.row_multiple
        # Whether its rows are those of a plain matrix, in its input and in its output.
        self.reads_rows = self.writes_rows = geometry.is_dense and groups == 1
        self.kind = "im2col gemm" if self.patches.tables else "gemm"
        self.inputs += self.patches.wait_for_tables(weights.steps)
        if self.takes_pixel_strides:
            self.output_channels = fixed_or(groups * self.channels, 0)
            self.input_channels = fixed_or(geometry.channels, 0) * self.patches.takes_pixel_stride

    def space_input(self, row_stride: int) -> None:
        super().space_input(row_stride)
        self.overreads |= self.patches.overreads_runs(self.input_channels)
        self.reads_rows = self.writes_rows = False

    def space_output(self, row_stride: int) -> None:
        super().space_output(row_stride)
        self.reads_rows = self.writes_rows = False

    def _tile_rows(self) -> Size:
        """How many rows the tiles should divide well."""
        geometry = self.geometry
        return self.rows if geometry.is_dense else geometry.height.outputs * geometry.width.outputs

    def _lane_groups(self) -> int:
        """How many matrices have a bias and scales of their own."""
        return self.geometry.groups

    def cost(self, rows: int, columns: int) -> float:
        # Each rectangle fetches its own share of the weights, and stages its own rows.
        fetched = estimate(self.layout.matrix_bytes) * columns / estimate(self.layout.across)
        fetched += 2 * rows * estimate(self.patches.row_bytes)
        _, height, rest = self.tiles[0]
        covered = round_up(rows, height)
        if rows > height and 0 < rows % height <= rest:
            covered += rest - height
        multiplying = super().cost(covered, columns)
        return multiplying + fetched / self.memory.fetched_bytes_per_cycle

    def blocks(self, emitter: Emitter, rows: Span) -> Iterator[tuple[PatchBlock, Size]]:
        """Blocks of patches, each with the first weight matrix that applies to it."""
        source, dynamic, row_stride = self.inputs[0], self.dynamic, self.input_pixel_stride
        if not dynamic or dynamic.by_rows:
            for block in self.patches.blocks(emitter, source, rows, source.zero_point, row_stride):
                yield block._replace(first_range=block.rows.start) if dynamic else block, 0
            return
        images = dynamic.ranges.shape[0]
        for image, part in emitter.periods(rows, self.rows // images, images):
            own = part.shifted(image * (self.rows // images))
            zero_point = dynamic.zero_point_of(emitter, source, image) if self.patches.staged else 0
            for block in self.patches.blocks(emitter, source, own, zero_point, row_stride):
                yield block._replace(first_range=image), 0

    def placements(self, emitter: Emitter, block: PatchBlock) -> Iterator[tuple[Size, Block]]:
        """Where the rows go in the output, piece by piece, each with the rows that precede it."""
        rows, row_stride = (
            block.rows,
            self.output_pixel_stride or self.geometry.groups * self.channels,
        )
        yield 0, Block(rows.start * row_stride, rows.length, row_stride, row_stride)

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        groups = self.geometry.groups
        for block, matrix in self.blocks(emitter, rows):
            for done, place in self.placements(emitter, block):
                for group, panels in emitter.periods(columns, self.layout.across, groups):
                    left = block.fields(done, group * (self.geometry.channels // groups))
                    left |= self.calls.depth_fields() | {"rows": place.rows}
                    if self.panels.row_sum_panel:
                        left["row_terms"] = self._sum_rows(emitter, left, self.panels.row_sum_panel)
                    if self.edges:
                        left |= self.edges.fields(block.first_pixel + done)
                    own = Block(place.offset + group * self.channels, *place[1:])
                    self._multiply(emitter, left, own, matrix + group, panels, block.first_range)
                    if self.epilogue.revisits:
                        self._finish_panels(emitter, own, panels)

    def _sum_rows(self, emitter: Emitter, left: Fields, panel: Tensor) -> Ref:
        sums, rows = SCRATCH.at(self.patches.scratch, INT32), left["rows"]
        height = min(_ROW_SUM_TILE_ROWS, highest(rows))
        call = GemmCall(
            shape=GemmTile(height, self.tier.lanes, ragged=lowest(rows) < height),
            rounding=Rounding.RAW,
            weights=panel.at(),
            target=sums,
            bias=self.bias,  # unused
            target_stride=self.tier.lanes,
            panels=1,
            panel_size=0,
            **left,
        )
        emitter.call(call)
        return sums

    def _multiply(
        self,
        emitter: Emitter,
        left: Fields,
        place: Block,
        matrix: Size,
        panels: Span,
        first_range: Size,
    ) -> None:
        """Some panels of one matrix, for the rows that `left` addresses."""
        first_lane = matrix * round_up(self.channels, self.tier.lanes) * (self._lane_groups() > 1)
        for number, part, weights, size in self.panels.select(emitter, matrix, panels):
            run, rows = self.layout.runs[number], place.rows
            for shape in self._shapes(emitter, run, self.tiles[number], rows):
                for own, fields in self.calls.weight_fields(
                    emitter, shape, rows, part, weights, size
                ):
                    channel = run.first_channel + own.start * run.width
                    lane, offset = first_lane + channel, place.offset + channel
                    fields |= left | self.epilogue_fields(lane, offset, first_range)
                    if biases := self.lanes.biases:
                        fields["bias"] = fields["bias"].advance(matrix * biases.shape[1])
                    fields |= self.panels.outlier_fields(number, own.start)
                    if self.edges:
                        fields |= self.edges.bias_fields(lane)
                    fields |= {
                        "shape": shape,
                        "panels": own.length,
                        "target_stride": place.row_stride,
                    }
                    self.calls.multiply(emitter, fields, channel)

    def _finish_panels(self, emitter: Emitter, place: Block, panels: Span) -> None:
        start, stop = self.layout.channel_at(panels.start), self.layout.channel_at(panels.stop)
        least = 1 if varies(self.channels) else min(run.width for run in self.layout.runs)
        width = bounded(stop - start, least, highest(self.channels))
        self.finish(emitter, Block(place.offset + start, place.rows, width, place.row_stride))

    def _shapes(self, emitter: Emitter, run: Run, tiles: Tiles, rows: Size) -> Iterator[GemmTile]:
        """One tile serves any number of rows, but would do a single one many times over."""
        if self.layout.dot.packing.in_matrices:  # these are as tall as they need be
            yield GemmTile(tiles.height, run.width, ragged=True)
            return
        for least in emitter.cases(rows, (1, 2)) if varies(self.tile_rows) else (2,):
            tallest = min(tiles.height, highest(rows)) if least > 1 else 1
            ragged = max(lowest(rows), 1) < tallest
            has_rest = tallest == tiles.height < highest(rows) and not ragged
            yield GemmTile(tallest, run.width, ragged, tiles.rest * has_rest)
