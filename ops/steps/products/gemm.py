"""The packed matrix product behind every convolution and fully connected layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core.algebra import Size, bounded, estimate, highest, larger, lowest
from ...core.elements import INT32
from ...core.model import SCRATCH, Array, Tensor
from ...core.sizes import Span, ceil_div, fixed_or, round_up, varies
from ...core.step import Block
from ...core.tiers import Target
from ...core.walk import Walk
from ...numerics.scaling import Rounding, Scaling
from ...signatures.products import GemmCall, GemmTile
from ..weighted import WeightedStep
from ..weights import Weights
from .blocking import plan_blocks
from .panels import Matrices, pack_panels
from .patches import Geometry, PatchBlock, segment_length
from .tiling import TYPICAL_ROWS, Run

_ROW_SUM_TILE_ROWS = 8
_BYTES_FETCHED_PER_CYCLE = 16


class Gemm(WeightedStep):
    """Its rows are output pixels, and its columns are panels of output channels.

    `elements` are those of `weights`, as [matrices, output channels, taps and input channels].
    The matrices are the groups of a convolution, unless a subclass says otherwise.
    """

    takes_addend = True

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        geometry: Geometry,
        weights: Weights,
        elements: Array | Matrices,
        scaling: Scaling,
        target: Target,
    ) -> None:
        super().__init__(source, output, weights, scaling, target.tier)
        self.geometry, self.rows, groups = geometry, geometry.rows, geometry.groups
        self.channels, self.tile_rows = elements.shape[1], self._tile_rows()
        length = segment_length(geometry, source.dtype, self.channels, self.tier)
        rows = fixed_or(self.tile_rows, TYPICAL_ROWS)
        self.panels = pack_panels(target, weights, elements, groups, length, rows)
        self.layout = self.panels.layout
        self.take_filter(self.panels.packed, self.panels.lanes)
        blocking = plan_blocks(target, geometry, source.dtype, self.layout, rows)
        self.patches, self.heights = blocking.patches, blocking.heights
        self.prefetches, self.overreads = blocking.prefetches, blocking.overreads
        self.cycles, self.macs = blocking.cycles, blocking.macs
        self.scratch, self.window = blocking.scratch, blocking.window
        self.columns, self.row_multiple = groups * self.layout.across, self.patches.row_multiple
        self.kind = "im2col gemm" if self.patches.tables else "gemm"
        self.inputs += self.patches.wait_for_tables(weights.steps)

    def _tile_rows(self) -> Size:
        """How many rows the tiles should divide well."""
        geometry = self.geometry
        return self.rows if geometry.is_dense else geometry.height.outputs * geometry.width.outputs

    def cost(self, rows: int, columns: int) -> float:
        # Each rectangle fetches its own share of the weights, and stages its own rows.
        fetched = estimate(self.layout.matrix_bytes) * columns / estimate(self.layout.across)
        fetched += 2 * rows * estimate(self.patches.row_bytes)
        multiplying = super().cost(round_up(rows, self.heights[0]), columns)
        return multiplying + fetched / _BYTES_FETCHED_PER_CYCLE

    def blocks(self, walk: Walk, rows: Span) -> Iterator[tuple[PatchBlock, Size]]:
        """Blocks of patches, each with the first weight matrix that applies to it."""
        return ((block, 0) for block in self.patches.blocks(walk, self.inputs[0], rows))

    def placements(self, walk: Walk, rows: Span) -> Iterator[tuple[Size, Block]]:
        """Where the rows go in the output, piece by piece, each with the rows that precede it."""
        pitch = self.geometry.groups * self.channels
        yield 0, Block(rows.start * pitch, rows.length, pitch, pitch)

    def walk(self, walk: Walk, rows: Span, columns: Span) -> None:
        groups = self.geometry.groups
        for block, matrix in self.blocks(walk, rows):
            for done, place in self.placements(walk, block.rows):
                for group, panels in walk.periods(columns, self.layout.across, groups):
                    left = block.fields(done, group * (self.geometry.channels // groups))
                    self._multiply(walk, left, place, matrix + group, group, panels)

    def _multiply(
        self,
        walk: Walk,
        left: dict[str, Any],
        place: Block,
        matrix: Size,
        group: Size,
        panels: Span,
    ) -> None:
        """Some panels of one group, for the rows that `left` addresses."""
        lanes, dot, plies = self.tier.lanes, self.layout.dot, self.layout.plies
        left |= {"dot": dot, "rows": place.rows, "turns": plies // dot.unroll}
        if isinstance(plies, int):
            left |= {"loops": plies >= dot.unroll, "tail": plies % dot.unroll}
        else:
            left |= {"loops": True, "tail": None, "tail_plies": plies % dot.unroll}
        if self.panels.row_sum_panel:
            sums = SCRATCH.at(self.patches.scratch, INT32)
            height = min(_ROW_SUM_TILE_ROWS, highest(place.rows))
            call = GemmCall(
                shape=GemmTile(height, lanes, ragged=lowest(place.rows) < height),
                rounding=Rounding.RAW,
                weights=self.panels.row_sum_panel.at(),
                target=sums,
                bias=self.bias,  # unused
                target_pitch=lanes,
                panels=1,
                panel_size=0,
                **left,
            )
            walk.call(call)
            left["row_terms"] = sums

        corner = place.offset + group * self.channels
        for number, part, weights, panel_size in self.panels.select(walk, matrix, panels):
            run = self.layout.runs[number]
            channel = run.first_channel + part.start * run.width
            lane = group * round_up(self.channels, lanes) + channel
            fields = left | self.storing_fields(lane, corner + channel)
            for shape in self._tiles(walk, run, self.heights[number], place.rows):
                panel_bytes = panel_size * weights.dtype.itemsize
                call = GemmCall(
                    shape=shape,
                    weights=weights,
                    target_pitch=place.pitch,
                    panels=part.length,
                    panel_size=panel_size,
                    **self._prefetching(shape, place.rows, panel_bytes),
                    **fields,
                )
                walk.call(call)
        if self.epilogue.passes:
            start, stop = self.layout.channel_at(panels.start), self.layout.channel_at(panels.stop)
            width = bounded(
                stop - start, min(run.width for run in self.layout.runs), highest(self.channels)
            )
            self.finish(walk, Block(corner + start, place.rows, width, place.pitch))

    def _tiles(self, walk: Walk, run: Run, height: int, rows: Size) -> Iterator[GemmTile]:
        """One tile serves any number of rows, but would do a single one many times over."""
        for least in walk.cases(rows, (1, 2)) if varies(self.tile_rows) else (2,):
            tallest = min(height, highest(rows)) if least > 1 else 1
            yield GemmTile(tallest, run.width, ragged=max(lowest(rows), 1) < tallest)

    def _prefetching(self, shape: GemmTile, rows: Size, panel_bytes: Size) -> dict[str, Any]:
        """Spread the next panel's bytes over the rows of this one, and the turns of each tile."""
        if not self.prefetches or shape.height == 1:
            return {}
        share = ceil_div(panel_bytes, rows)
        turns = larger(self.layout.plies // self.layout.dot.unroll * self.layout.segments, 1)
        return {"prefetch_share": share, "prefetch_step": ceil_div(share * shape.height, turns)}
