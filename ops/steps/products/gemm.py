"""The packed matrix product behind every convolution and fully connected layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...core.algebra import Size, bounded, estimate, highest, larger, lowest, smaller
from ...core.elements import INT32
from ...core.model import ALIGNMENT, SCRATCH, Array, Ref, Tensor
from ...core.sizes import Span, ceil_div, fixed_or, round_up, surely, varies
from ...core.step import Block
from ...core.tiers import Target
from ...core.walk import Walk
from ...numerics.nibbles import NibbleMatrices
from ...numerics.scaling import Rounding, Scaling
from ...signatures.movement import MoveCall
from ...signatures.products import GemmCall, GemmTile, WidenCall
from ..weighted import WeightedStep
from ..weights import Weights
from .arriving import Matrices, pack_arriving
from .blocking import plan_blocks
from .panels import pack_panels
from .patches import Geometry, PatchBlock, segment_length
from .tiling import TYPICAL_ROWS, Run

_ROW_SUM_TILE_ROWS = 8
_BYTES_FETCHED_PER_CYCLE = 16
_DEEPEST_AMPLIFIED = 1 << 16  # sums of int4 weights that fit 32 bits even 16 times over


class Gemm(WeightedStep):
    """Its rows are output pixels, and its columns are panels of output channels.

    `elements` are those of `weights`, as [matrices, output channels, taps and input channels].
    The matrices are the groups of a convolution, unless a subclass says otherwise.
    """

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
        super().__init__(source, output, weights, scaling, target.tier)
        self.geometry, self.rows, groups = geometry, geometry.rows, geometry.groups
        self.channels, self.tile_rows = elements.shape[1], self._tile_rows()
        length = segment_length(geometry, source.dtype, self.channels, self.tier)
        rows = fixed_or(self.tile_rows, TYPICAL_ROWS)
        if isinstance(elements, Matrices):
            self.panels = pack_arriving(target, weights, elements, rows)
        else:
            self.panels = pack_panels(target, weights, elements, self._lane_groups(), length, rows)
        self.layout = self.panels.layout
        self.take_filter(self.panels.packed, self.panels.lanes)
        itemsize = output.dtype.itemsize
        blocking = plan_blocks(target, geometry, source.dtype, itemsize, self.layout, rows)
        self.patches, self.heights = blocking.patches, blocking.heights
        self.prefetches, self.overreads = blocking.prefetches, blocking.overreads
        self.cycles, self.macs = blocking.cycles, blocking.macs
        self.scratch, self.window = blocking.scratch, blocking.window
        self.spare = round_up(
            self.scratch, ALIGNMENT
        )  # for a widened panel, or a last one's results
        self.takes_addend = not varies(self.channels)
        if varies(self.channels):
            self.scratch = (
                self.spare + self.patches.most_rows * self.layout.runs[0].width * itemsize
            )
        if self.layout.is_narrow:
            widest = max(round_up(run.width, self.tier.lanes) for run in self.layout.runs)
            self.scratch = self.spare + self._panel_size(widest) * self.layout.dot.weight.itemsize
        self.columns, self.row_multiple = groups * self.layout.across, self.patches.row_multiple
        # Whether its rows are those of a plain matrix, in its input and in its output.
        self.reads_rows = self.writes_rows = geometry.is_dense and groups == 1
        self.kind = "im2col gemm" if self.patches.tables else "gemm"
        self.inputs += self.patches.wait_for_tables(weights.steps)

    def _tile_rows(self) -> Size:
        """How many rows the tiles should divide well."""
        geometry = self.geometry
        return self.rows if geometry.is_dense else geometry.height.outputs * geometry.width.outputs

    def _lane_groups(self) -> int:
        """How many matrices have a bias and scales of their own."""
        return self.geometry.groups

    def _panel_size(self, width: int) -> Size:
        return width * self.layout.segments * self.layout.plies * self.layout.dot.depth

    def cost(self, rows: int, columns: int) -> float:
        # Each rectangle fetches its own share of the weights, and stages its own rows.
        fetched = estimate(self.layout.matrix_bytes) * columns / estimate(self.layout.across)
        fetched += 2 * rows * estimate(self.patches.row_bytes)
        multiplying = super().cost(round_up(rows, self.heights[0]), columns)
        return multiplying + fetched / _BYTES_FETCHED_PER_CYCLE

    def blocks(self, walk: Walk, rows: Span) -> Iterator[tuple[PatchBlock, Size]]:
        """Blocks of patches, each with the first weight matrix that applies to it."""
        source, dynamic = self.inputs[0], self.dynamic
        if not dynamic or dynamic.by_rows:
            for block in self.patches.blocks(walk, source, rows, source.zero_point):
                yield block._replace(first_range=block.rows.start), 0
            return
        images = dynamic.ranges.shape[0]
        for image, part in walk.periods(rows, self.rows // images, images):
            own = part.shifted(image * (self.rows // images))
            zero_point = dynamic.zero_point_of(walk, source, image) if self.patches.staged else 0
            for block in self.patches.blocks(walk, source, own, zero_point):
                yield block._replace(first_range=image), 0

    def placements(self, walk: Walk, block: PatchBlock) -> Iterator[tuple[Size, Block]]:
        """Where the rows go in the output, piece by piece, each with the rows that precede it."""
        rows, pitch = block.rows, self.geometry.groups * self.channels
        yield 0, Block(rows.start * pitch, rows.length, pitch, pitch)

    def walk(self, walk: Walk, rows: Span, columns: Span) -> None:
        groups = self.geometry.groups
        for block, matrix in self.blocks(walk, rows):
            for done, place in self.placements(walk, block):
                for group, panels in walk.periods(columns, self.layout.across, groups):
                    left = block.fields(done, group * (self.geometry.channels // groups))
                    self._multiply(
                        walk, left, place, matrix + group, group, panels, block.first_range
                    )

    def _multiply(
        self,
        walk: Walk,
        left: dict[str, Any],
        place: Block,
        matrix: Size,
        group: Size,
        panels: Span,
        first_range: Size,
    ) -> None:
        """Some panels of one group, for the rows that `left` addresses."""
        lanes, dot, plies = self.tier.lanes, self.layout.dot, self.layout.plies
        left |= {"dot": dot, "rows": place.rows, "turns": plies // dot.unroll, "block": 0}
        if self.lanes.block_scales:
            blocks = self.lanes.block_scales.size // len(self.lanes.channels)
            left |= {"turns": blocks, "block": plies // blocks, "loops": True, "tail": 0}
        elif isinstance(plies, int):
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
        first_lane = (matrix if self._lane_groups() > 1 else 0) * round_up(self.channels, lanes)
        for number, part, weights, panel_size in self.panels.select(walk, matrix, panels):
            run = self.layout.runs[number]
            for shape in self._tiles(walk, run, self.heights[number], place.rows):
                usable = self._usable(walk, shape, place.rows, part, weights, panel_size)
                for own, fields in usable:
                    channel = run.first_channel + own.start * run.width
                    fields |= self.storing_fields(
                        first_lane + channel, corner + channel, first_range
                    )
                    if biases := self.lanes.biases:
                        fields["bias"] = fields["bias"].advance(matrix * biases.shape[1])
                    fields |= {"shape": shape, "panels": own.length, "target_pitch": place.pitch}
                    self._call(walk, left | fields, self.channels - channel)
        if self.epilogue.revisits:
            start, stop = self.layout.channel_at(panels.start), self.layout.channel_at(panels.stop)
            least = 1 if varies(self.channels) else min(run.width for run in self.layout.runs)
            width = bounded(stop - start, least, highest(self.channels))
            self.finish(walk, Block(corner + start, place.rows, width, place.pitch))

    def _call(self, walk: Walk, fields: dict[str, Any], remaining: Size) -> None:
        """A kernel's panels have a fixed width. So if the channels are variable, the results of
        a last, partial one go by way of scratch memory. `remaining` counts from the first panel."""
        if not varies(self.channels):
            walk.call(GemmCall(**fields))
            return
        width, panels, target = fields["shape"].width, fields["panels"], fields["target"]
        whole = smaller(panels, remaining // width)
        for _ in walk.when(whole > 0):
            leading: dict[str, Any] = {"panels": whole}
            walk.call(GemmCall(**fields | leading))
        for _ in walk.when(whole < panels):
            spare = SCRATCH.at(self.spare, target.dtype)
            last: dict[str, Any] = {"target": spare, "target_pitch": width, "panels": 1}
            last["weights"] = fields["weights"].advance(whole * fields["panel_size"])
            last["bias"] = fields["bias"].advance(whole * width)
            walk.call(GemmCall(**fields | last))
            count = (remaining - whole * width) * target.dtype.itemsize
            for row in walk.repeat(fields["rows"]):
                into = target.advance(row * fields["target_pitch"] + whole * width)
                walk.call(MoveCall(source=spare.advance(row * width), target=into, count=count))

    def _usable(
        self, walk: Walk, shape: GemmTile, rows: Size, part: Span, weights: Ref, panel_size: Size
    ) -> Iterator[tuple[Span, dict[str, Any]]]:
        """The panels, with the fields that give their weights. Narrow ones are widened in
        registers, unless several tiles would each do that again."""
        is_one_tile = shape.height == 1 or surely(rows <= shape.height)
        if not self.layout.is_narrow or (is_one_tile and self.lanes.depth <= _DEEPEST_AMPLIFIED):
            prefetching = self._prefetching(shape, rows, panel_size * weights.dtype.itemsize)
            yield part, {"weights": weights, "panel_size": panel_size, **prefetching}
            return
        dot, wide = self.layout.dot, SCRATCH.at(self.spare, self.layout.dot.weight)
        for panel in walk.repeat(part.length):
            call = WidenCall(
                ply_size=round_up(shape.width, self.tier.lanes) * dot.depth,
                source=weights.advance(panel * panel_size),
                target=wide,
                plies=self.layout.plies * self.layout.segments,
            )
            walk.call(call)
            yield Span(part.start + panel, 1), {"weights": wide, "panel_size": 0}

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
