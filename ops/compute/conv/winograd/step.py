"""Winograd's F(4x4, 3x3) and F(2x2, 3x3): convolutions with as few as a quarter of the multiplies.

The input tiles and the filter are transformed, one GEMM runs at each transform point, and the
output transform makes tiles of outputs from the sums. The step emits these loops:

    for each band of rows of tiles:
        copy its input with the padding, and for floats find the outputs that need the fix-up
        for each block of tiles in the band:
            transform the input
            for each panel:
                for each `kc` block of the input channels:
                    transform the filter, unless that was done at load time
                    run the GEMMs
                transform the output
        run the fix-up

Integer results are exact. Floats round differently from a direct sum, so the fix-up computes again
each output whose error could be out of proportion to its own inputs.

`channel_offset` is a panel's first index in the per-channel arrays, such as the bias. It differs
from the panel's first output channel only for a last panel that is moved back.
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
from ...gemm.call import LookaheadArgs
from ...gemm.geometry import Geometry
from ...gemm.im2col import PatchBlock, WindowPatches
from ...step import Block
from ...weighted.step import WeightedStep
from ...weighted.weights import Weights
from .blocking import WinogradBlocking
from .call import (
    PIXEL_WORDS,
    FilterTransformCall,
    FindInaccurateCall,
    FixUpCall,
    InputTransformCall,
    NextFilterArgs,
    OutputTransformCall,
    PointGemmsCall,
)
from .filter import pack_filter


def _staggered(elements: int, dtype: DType) -> int:
    """Round a stride up to an odd number of cache lines, so that points fall in different sets."""
    line = ALIGNMENT // dtype.itemsize
    return (ceil_div(elements, line) | 1) * line


class Winograd(WeightedStep):
    """The grid's rows are rows of tiles, and its columns are panels of output channels.

    A last, partial panel is moved back to overlap the one before it, so those two share a column.
    """

    kind = "winograd"
    takes_addend = True

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        geometry: Geometry,
        weights: Weights,
        blocking: WinogradBlocking,
        scaling: Scaling,
        target: Target,
    ) -> None:
        super().__init__(source, output, weights, scaling, target)
        self.geometry = geometry
        self.blocking = blocking
        transform, dot = blocking.transform, blocking.dot
        self.channels = int(weights.tensor.shape[0])
        self.depth = int(geometry.channels)
        self.input_lanes = min(blocking.register_lanes, floor_power(blocking.kc))
        self.distances = target.costs.lookahead
        self.filter, channel_layout = pack_filter(weights, blocking)
        self.set_packed_filter([self.filter], channel_layout)

        # Seen as a window, the input tiles are `span` wide and lie `side` apart.
        height, width = (
            axis._replace(
                outputs=ceil_div(axis.outputs, transform.side),
                taps=transform.span,
                stride=transform.side,
                overhang=axis.overhang + transform.side - 1,
            )
            for axis in (geometry.height, geometry.width)
        )
        self.tiles_down, self.tiles_across = height.outputs, width.outputs
        self.rows = geometry.images * self.tiles_down
        self.columns = self.channels // blocking.width
        self.macs = geometry.rows * self.channels * geometry.taps * self.depth

        # A band has this many rows of tiles, whose padded input is staged together.
        self.band = larger(blocking.block_tiles // self.tiles_across, 1)
        self.patches = WindowPatches(
            source.dtype, geometry._replace(height=height, width=width), dot
        )
        self.patches.reserve(self.band * self.tiles_across, self.tiles_across)
        self.inputs += self.patches.add_table_steps(weights.steps)
        self.overreads = self.patches.staged and self.patches.overreads

        # In scratch memory, the staged input is followed by the buffers for one block.
        self.scratch = self.patches.scratch
        # `Emitter.chunks` cuts at multiples of the GEMM's height, so a block may come out longer.
        band_is_one_block = provably(self.tiles_across <= blocking.block_tiles)
        most_tiles = blocking.block_tiles + (0 if band_is_one_block else 2 * blocking.height)
        most_tiles = round_up(most_tiles * blocking.parts, blocking.height)
        self.kc_blocks = self.depth // blocking.kc
        self.input_point_stride = _staggered(most_tiles * blocking.kc, dot.activation)
        point_count = transform.point_count
        self.transformed_input = self._reserve(
            self.kc_blocks * point_count * self.input_point_stride, dot.activation
        )
        self.point_sums = self._reserve(point_count * most_tiles * blocking.width, dot.accumulator)
        self.filter_point_stride = round_up(blocking.kc, dot.kr) * blocking.width
        if not blocking.pretransforms_filter:
            self.filter_point_stride = _staggered(self.filter_point_stride, dot.weight)
            self.transformed_filter = self._reserve(
                point_count * self.filter_point_stride, dot.weight
            )
        if dot.is_float:
            band_inputs = height.span(self.band) * width.span(self.tiles_across)
            self.magnitudes = self._reserve(band_inputs, INT32)
            self.inaccurate = self._reserve(1 + band_inputs * PIXEL_WORDS, INT32)

        self.cycles = self._cycles(estimate(self.rows), self.columns)
        self.window = geometry.height.row_window(geometry.images)._replace(tile_rows=transform.side)
        self.output_channels = self.channels
        self.input_channels = self.depth if self.patches.takes_pixel_stride else 0

    def set_input_stride(self, pixel_stride: int) -> None:
        super().set_input_stride(pixel_stride)
        self.overreads |= self.patches.overreads_with(self.depth)

    def _reserve(self, elements: Size, dtype: DType) -> Ref:
        """Add a buffer to the step's scratch memory, and return its address."""
        start, nbytes = self.scratch, elements * dtype.itemsize
        self.scratch += round_up(nbytes + SLACK, ALIGNMENT)
        return SCRATCH.at(start, dtype)

    def _cycles(self, rows: int, columns: int) -> float:
        """Estimate the cycles for that much of the grid, without post-ops."""
        down, across = max(estimate(self.tiles_down), 1), estimate(self.tiles_across)
        images = ceil_div(rows, down)
        return images * self.blocking.task_cycles(ceil_div(rows, images), across, columns)

    def cost(self, rows: int, columns: int) -> float:
        """Return the cycles of a task, which transforms its own tiles and its own panels."""
        share = rows * columns / max(estimate(self.rows) * estimate(self.columns), 1)
        post_op_cycles = sum(step.cycles for step in self.epilogue.post_ops)
        return self._cycles(rows, columns) + share * post_op_cycles

    def _bands(self, emitter: Emitter, rows: Span) -> Iterator[tuple[Size, Span, PatchBlock]]:
        """Yield each band's image, its rows of tiles in that image, and its input patches."""
        source, dynamic = self.inputs[0], self.dynamic
        for image, part in emitter.periods(rows, self.tiles_down, self.geometry.images):
            zero_point: Size = source.zero_point
            if dynamic:
                zero_point = dynamic.zero_point_of(emitter, source, image)
            for band in emitter.chunks(part, self.band):
                tiles = Span(band.start * self.tiles_across, band.length * self.tiles_across)
                for patches in self.patches.block_of(
                    emitter, source, image, tiles, zero_point, self.input_pixel_stride
                ):
                    yield image, band, patches

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        blocking = self.blocking
        pixel_stride = self.output_pixel_stride or self.channels
        height, width = self.geometry.height.outputs, self.geometry.width.outputs
        panels = columns.in_elements(self.columns, 1, ceil_div(self.channels, blocking.width))
        channels = columns.in_elements(self.columns, blocking.width, self.channels)
        for image, band, patches in self._bands(emitter, rows):
            top = band.start * blocking.transform.side
            output_rows = bounded(smaller(band.length * blocking.transform.side, height - top), 1)
            offset = (image * height + top) * width * pixel_stride
            if blocking.dot.is_float:
                self._find_inaccurate(emitter, patches, output_rows)
            for tiles in emitter.chunks(
                Span(0, patches.rows.length), blocking.block_tiles, blocking.height
            ):
                self._transform_input(emitter, patches, tiles)
                gemm_rows = tiles.length * blocking.parts
                last_group = (gemm_rows - 1) // blocking.height * blocking.height
                for iteration in emitter.repeat(panels.length):
                    channel_offset = (panels.start + iteration) * blocking.width
                    self._multiply(emitter, panels.start + iteration, tiles.length)
                    corner = offset + smaller(channel_offset, self.channels - blocking.width)
                    call = OutputTransformCall(
                        epilogue=self.epilogue_args(channel_offset, corner, image),
                        dot=blocking.dot,
                        transform=blocking.transform,
                        parts=blocking.parts,
                        panel_width=blocking.width,
                        source=self.point_sums,
                        last_group=last_group,
                        overlap=last_group - larger(gemm_rows - blocking.height, 0),
                        first_tile=tiles.start,
                        tiles=tiles.length,
                        height=output_rows,
                        width=width,
                        pixel_stride=pixel_stride,
                    )
                    emitter.call(call)
            if blocking.dot.is_float:
                self._fix_up(emitter, patches, panels, offset)
            self.finish(
                emitter,
                Block(offset + channels.start, output_rows * width, channels.length, pixel_stride),
            )

    def _find_inaccurate(self, emitter: Emitter, patches: PatchBlock, output_rows: Size) -> None:
        """List the pixels for the fix-up, while the band's input is still in the cache."""
        find = FindInaccurateCall(
            side=self.blocking.transform.side,
            lanes=self.input_lanes,
            source=patches.source,
            row_stride=self.patches.row_stride,
            channels=self.depth,
            height=output_rows,
            width=self.geometry.width.outputs,
            magnitudes=self.magnitudes,
            pixels=self.inaccurate.advance(1),  # The list follows its count.
            count=self.inaccurate,
        )
        emitter.call(find)

    def _fix_up(self, emitter: Emitter, patches: PatchBlock, panels: Span, offset: Size) -> None:
        """Emit the fix-up for a band that starts at element `offset` of the output."""
        blocking = self.blocking
        count = emitter.load(self.inaccurate, low=0, high=limits(INT32)[1])
        for _ in emitter.when(count > 0):
            for iteration in emitter.repeat(panels.length):
                channel_offset = (panels.start + iteration) * blocking.width
                first = smaller(channel_offset, self.channels - blocking.width)
                call = FixUpCall(
                    epilogue=self.epilogue_args(channel_offset, offset + first),
                    dot=blocking.dot,
                    panel_width=blocking.width,
                    source=patches.source,
                    row_stride=self.patches.row_stride,
                    channels=self.depth,
                    filter=self.weights.tensor.at(first * TAPS**2 * self.depth),
                    pixels=self.inaccurate.advance(1),
                    count=count,
                    pixel_stride=self.output_pixel_stride or self.channels,
                )
                emitter.call(call)

    def _transform_input(self, emitter: Emitter, patches: PatchBlock, tiles: Span) -> None:
        assert patches.tables
        call = InputTransformCall(
            transform=self.blocking.transform,
            parts=self.blocking.parts,
            lanes=self.input_lanes,
            source=patches.source,
            row_offsets=patches.tables[0].advance(tiles.start),
            row_stride=self.patches.row_stride,
            target=self.transformed_input,
            point_stride=self.input_point_stride,
            tiles=tiles.length,
            kc=self.blocking.kc,
            kc_blocks=self.kc_blocks,
        )
        emitter.call(call)

    def _multiply(self, emitter: Emitter, panel: Size, tiles: Size) -> None:
        """Emit one panel's GEMMs, each after its filter transform if that is needed."""
        blocking, dot = self.blocking, self.blocking.dot
        point_count = blocking.transform.point_count
        kc_block_size = self.filter.size // self.filter.shape[0] // self.kc_blocks
        iterations, tail = divmod(ceil_div(blocking.kc, dot.kr), dot.loop.unroll)
        lookahead = None
        if any(self.distances):  # Each row is prefetched for the next point.
            lookahead = LookaheadArgs(
                rows_ahead=self.input_point_stride * dot.activation.itemsize,
                weights_ahead=self.distances.weights,
            )
        for kc_block in emitter.repeat(self.kc_blocks):
            weights = self.filter.at((panel * self.kc_blocks + kc_block) * kc_block_size)
            next_filter = None
            if not blocking.pretransforms_filter:
                self._transform_filter(emitter, weights)
                nbytes = kc_block_size * self.filter.dtype.itemsize
                next_filter = NextFilterArgs(
                    taps=weights.advance(kc_block_size),
                    lines_per_point=ceil_div(nbytes, point_count * ALIGNMENT),
                )
                weights = self.transformed_filter
            call = PointGemmsCall(
                dot=dot,
                point_count=point_count,
                height=blocking.height,
                width=blocking.width,
                tail=tail,
                source=self.transformed_input.advance(
                    kc_block * point_count * self.input_point_stride
                ),
                input_point_stride=self.input_point_stride,
                kc=blocking.kc,
                weights=weights,
                filter_point_stride=self.filter_point_stride,
                target=self.point_sums,
                tiles=tiles * blocking.parts,
                iterations=iterations,
                kc_block=kc_block if self.kc_blocks > 1 else None,
                lookahead=lookahead,
                next_filter=next_filter if self.tier.is_arm else None,
            )
            emitter.call(call)

    def _transform_filter(self, emitter: Emitter, taps: Ref) -> None:
        call = FilterTransformCall(
            transform=self.blocking.transform,
            lanes=self.blocking.filter_lanes,
            source=taps,
            zero_point=self.weights.tensor.zero_point or None,
            target=self.transformed_filter,
            point_stride=self.filter_point_stride,
            groups=self.filter.shape[1] // self.kc_blocks,
        )
        emitter.call(call)
