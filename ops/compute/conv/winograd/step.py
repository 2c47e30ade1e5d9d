"""Winograd's F(4x4, 3x3) and F(2x2, 3x3): convolutions with as few as a quarter of the multiplies.

Tiles of the input and the filter are sampled, the samples at each position make a matrix product,
and the outputs are interpolated from those. Integers are exact. Floats round differently, so the
outputs whose error would be out of proportion to their own inputs are redone as direct sums.
"""

from __future__ import annotations

from collections.abc import Iterator

from ....core.algebra import Size, bounded, estimate, larger, smaller
from ....core.buffers import ALIGNMENT, SLACK
from ....core.elements import INT32, DType, limits
from ....core.sizes import Span, ceil_div, floor_power, provably, round_up
from ....core.tensor import SCRATCH, Ref, Tensor
from ....numerics.scaling import Scaling
from ....numerics.winograd import TAPS
from ....target.tiers import Target
from ...emitter import Emitter
from ...gemm.im2col import Geometry, PatchBlock, WindowPatches
from ...step import Block
from ...weighted.step import WeightedStep
from ...weighted.weights import Weights
from .blocking import WinogradPlan
from .call import (
    PIXEL_WORDS,
    InterpolateCall,
    ListInaccurateCall,
    MultiplySamplesCall,
    RedoDirectlyCall,
    SampleFilterCall,
    SampleInputsCall,
)
from .filter import pack_filter


def _staggered(elements: int, dtype: DType) -> int:
    """An odd number of cache lines, so that the positions do not all fall in one set."""
    line = ALIGNMENT // dtype.itemsize
    return (ceil_div(elements, line) | 1) * line


class Winograd(WeightedStep):
    """Its rows are rows of tiles, and its columns are panels of output channels.

    A last, partial panel steps back to stay whole, and so goes with the one before it.
    """

    kind = "winograd"
    takes_addend = True

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        geometry: Geometry,
        weights: Weights,
        plan: WinogradPlan,
        scaling: Scaling,
        target: Target,
    ) -> None:
        super().__init__(source, output, weights, scaling, target)
        self.geometry, self.plan, sampling, dot = geometry, plan, plan.sampling, plan.dot
        self.channels, self.depth = int(weights.tensor.shape[0]), int(geometry.channels)
        self.input_lanes = min(plan.register, floor_power(self.depth))
        self.filter, lanes = pack_filter(weights, plan)
        self.take_filter([self.filter], lanes)
        height, width = (
            axis._replace(
                outputs=ceil_div(axis.outputs, sampling.side),
                taps=sampling.span,
                stride=sampling.side,
                overhang=axis.overhang + sampling.side - 1,
            )
            for axis in (geometry.height, geometry.width)
        )
        self.down, self.across = height.outputs, width.outputs
        self.rows, self.columns = geometry.images * self.down, self.channels // plan.width
        self.macs = geometry.rows * self.channels * geometry.taps * self.depth

        self.band = larger(plan.block_tiles // self.across, 1)  # rows of tiles, staged together
        self.patches = WindowPatches(
            source.dtype, geometry._replace(height=height, width=width), dot
        )
        self.patches.reserve(self.band * self.across, self.across)
        self.inputs += self.patches.wait_for_tables(weights.steps)
        self.overreads = self.patches.staged and self.patches.overreads
        self.scratch = self.patches.scratch
        whole_rows = provably(self.across <= plan.block_tiles)  # then a band is one block
        most_tiles = plan.block_tiles + (0 if whole_rows else 2 * plan.height)
        most_tiles *= plan.parts
        self.sample_stride = _staggered(most_tiles * self.depth, dot.activation)
        positions = sampling.positions
        self.samples = self._reserve(positions * self.sample_stride, dot.activation)
        self.products = self._reserve(positions * most_tiles * plan.width, dot.accumulator)
        self.weight_stride = round_up(self.depth, dot.kr) * plan.width
        if not plan.keeps_samples:
            self.weight_stride = _staggered(self.weight_stride, dot.weight)
            self.filter_samples = self._reserve(positions * self.weight_stride, dot.weight)
        if dot.is_float:
            band_inputs = height.span(self.band) * width.span(self.across)
            self.magnitudes = self._reserve(band_inputs, INT32)
            self.inaccurate = self._reserve(1 + band_inputs * PIXEL_WORDS, INT32)
        self.cycles = self._cycles(estimate(self.rows), self.columns)
        self.output_channels = self.channels
        self.input_channels = self.depth * self.patches.takes_pixel_stride

    def space_input(self, row_stride: int) -> None:
        super().space_input(row_stride)
        self.overreads |= self.patches.overreads_runs(self.depth)

    def _reserve(self, elements: Size, dtype: DType) -> Ref:
        start, nbytes = self.scratch, elements * dtype.itemsize
        self.scratch += round_up(nbytes + SLACK, ALIGNMENT)
        return SCRATCH.at(start, dtype)

    def _cycles(self, rows: int, columns: int) -> float:
        plan, across = self.plan, estimate(self.across)
        bands = ceil_div(rows, max(min(estimate(self.band), estimate(self.down)), 1))
        tiles, blocks = rows * across, bands * ceil_div(across, plan.block_tiles)
        panel = round_up(tiles, plan.height) * plan.panel_cycles + blocks * plan.filter_cycles
        return tiles * plan.input_cycles + columns * panel

    def cost(self, rows: int, columns: int) -> float:
        """Each rectangle samples its own tiles, and its own panels."""
        share = rows * columns / max(estimate(self.rows) * estimate(self.columns), 1)
        passes = sum(step.cycles for step in self.epilogue.passes)
        return self._cycles(rows, columns) + share * passes

    def _bands(self, emitter: Emitter, rows: Span) -> Iterator[tuple[Size, Span, PatchBlock]]:
        """Each band's image, its rows of tiles there, and its patches."""
        source, dynamic = self.inputs[0], self.dynamic
        for image, part in emitter.periods(rows, self.down, self.geometry.images):
            zero_point: Size = source.zero_point
            if dynamic:
                zero_point = dynamic.zero_point_of(emitter, source, image)
            for band in emitter.chunks(part, self.band):
                tiles = Span(
                    (image * self.down + band.start) * self.across, band.length * self.across
                )
                for patches in self.patches.blocks(
                    emitter, source, tiles, zero_point, self.input_pixel_stride
                ):
                    yield image, band, patches

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        plan, row_stride = self.plan, self.output_pixel_stride or self.channels
        height, width = self.geometry.height.outputs, self.geometry.width.outputs
        panels = columns.in_elements(self.columns, 1, ceil_div(self.channels, plan.width))
        channels = columns.in_elements(self.columns, plan.width, self.channels)
        for image, band, patches in self._bands(emitter, rows):
            top = band.start * plan.sampling.side
            lines = bounded(smaller(band.length * plan.sampling.side, height - top), 1)
            offset = (image * height + top) * width * row_stride
            for tiles in emitter.chunks(
                Span(0, patches.rows.length), plan.block_tiles, plan.height
            ):
                self._sample_inputs(emitter, patches, tiles)
                for iteration in emitter.repeat(panels.length):
                    lane = (panels.start + iteration) * plan.width
                    self._multiply(emitter, panels.start + iteration, tiles.length)
                    corner = offset + smaller(lane, self.channels - plan.width)
                    call = InterpolateCall(
                        epilogue=self.epilogue_args(lane, corner, image),
                        dot=plan.dot,
                        sampling=plan.sampling,
                        parts=plan.parts,
                        panel_width=plan.width,
                        source=self.products,
                        first_tile=tiles.start,
                        tiles=tiles.length,
                        height=lines,
                        width=width,
                        pixel_stride=row_stride,
                    )
                    emitter.call(call)
            if plan.dot.is_float:
                self._redo_inaccurate(emitter, patches, panels, lines, offset)
            self.finish(
                emitter, Block(offset + channels.start, lines * width, channels.length, row_stride)
            )

    def _redo_inaccurate(
        self, emitter: Emitter, patches: PatchBlock, panels: Span, lines: Size, offset: Size
    ) -> None:
        """For a band of so many `lines`, which starts at this element of the output."""
        plan, width, pixels = self.plan, self.geometry.width.outputs, self.inaccurate.advance(1)
        listing = ListInaccurateCall(
            side=plan.sampling.side,
            lanes=self.input_lanes,
            source=patches.source,
            row_stride=self.patches.row_stride,
            channels=self.depth,
            height=lines,
            width=width,
            magnitudes=self.magnitudes,
            pixels=pixels,
            count=self.inaccurate,
        )
        emitter.call(listing)
        count = emitter.load(self.inaccurate, 0, limits(INT32)[1])
        for _ in emitter.when(count > 0):
            for iteration in emitter.repeat(panels.length):
                lane = (panels.start + iteration) * plan.width
                first = smaller(lane, self.channels - plan.width)
                call = RedoDirectlyCall(
                    epilogue=self.epilogue_args(lane, offset + first),
                    dot=plan.dot,
                    panel_width=plan.width,
                    source=patches.source,
                    row_stride=self.patches.row_stride,
                    channels=self.depth,
                    filter=self.weights.tensor.at(first * TAPS**2 * self.depth),
                    pixels=pixels,
                    count=count,
                    pixel_stride=self.output_pixel_stride or self.channels,
                )
                emitter.call(call)

    def _sample_inputs(self, emitter: Emitter, patches: PatchBlock, tiles: Span) -> None:
        assert patches.tables
        call = SampleInputsCall(
            sampling=self.plan.sampling,
            parts=self.plan.parts,
            lanes=self.input_lanes,
            source=patches.source,
            row_offsets=patches.tables[0].advance(tiles.start),
            row_stride=self.patches.row_stride,
            target=self.samples,
            position_stride=self.sample_stride,
            tiles=tiles.length,
            channels=self.depth,
        )
        emitter.call(call)

    def _multiply(self, emitter: Emitter, panel: Size, tiles: Size) -> None:
        plan, dot = self.plan, self.plan.dot
        weights = self.filter.at(panel * (self.filter.size // self.filter.shape[0]))
        if not plan.keeps_samples:
            sample = SampleFilterCall(
                sampling=plan.sampling,
                lanes=plan.filter_lanes,
                source=weights,
                zero_point=self.weights.tensor.zero_point or None,
                target=self.filter_samples,
                position_stride=self.weight_stride,
                groups=self.filter.shape[1],
            )
            emitter.call(sample)
            weights = self.filter_samples
        iterations, tail = divmod(ceil_div(self.depth, dot.kr), dot.loop.unroll)
        call = MultiplySamplesCall(
            dot=dot,
            positions=plan.sampling.positions,
            height=plan.height,
            width=plan.width,
            tail=tail,
            source=self.samples,
            source_stride=self.sample_stride,
            channels=self.depth,
            weights=weights,
            weight_stride=self.weight_stride,
            target=self.products,
            tiles=tiles * plan.parts,
            iterations=iterations,
        )
        emitter.call(call)
