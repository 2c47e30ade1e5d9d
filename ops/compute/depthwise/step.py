"""The step of a depthwise convolution.

It loops over images and bands of rows, and a strategy from `strategies.py` calls the kernel. The
kernels have no dilation, so a dilated convolution runs as several plain ones, each on its own
lattice of evenly spaced pixels. An image of one long row, such as audio, is cut into strips.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

from ...core.algebra import Size, bounded, estimate, larger, smaller
from ...core.buffers import SLACK
from ...core.sizes import Span, capacity, ceil_div, greatest, is_one, provably
from ...core.tensor import SCRATCH, Tensor, zeros
from ...numerics.scaling import Scaling
from ..copy.call import PaddedCopyCall
from ..emitter import Emitter
from ..step import Block
from ..weighted.step import WeightedStep
from ..window import Axis
from .call import ImageArgs, RegionArgs
from .strategies import Strategy

_STRIP_MULTIPLE = 8  # A strip of a row has whole tiles.


class Depthwise(WeightedStep):
    """The grid has a row for each output row, and a column for each block of channels.

    If the image is one long row, the grid's rows are its pixels.

    A last, partial block is moved back to overlap the one before it, so those two share a column.
    """

    kind = "depthwise"

    def __init__(
        self, strategy: Strategy, output: Tensor, height: Axis, width: Axis, scaling: Scaling
    ) -> None:
        problem = strategy.problem
        target, source = problem.target, problem.source
        super().__init__(source, output, problem.weights, scaling, target)
        self.strategy = strategy
        self.images = source.shape[0]
        self.height, self.width = height, width
        self.channels = problem.channels
        self.row_step = problem.row_step
        self.source_type = source.dtype
        self.filter = strategy.filter
        self.block = self.filter.layout.block
        self.set_packed_filter([self.filter.packed], self.filter.channel_layout)

        self.rows = self.images * height.outputs
        self.columns = self.channels // self.block
        self.blocks = ceil_div(self.channels, self.block)
        self.row_multiple = strategy.row_multiple
        self.scratch = strategy.scratch
        self.macs = output.size * height.taps * width.taps
        pixels = estimate(self.rows) * estimate(width.outputs)
        self.cycles = pixels * self.strategy.pixel_cycles + self.strategy.reading_cycles
        self.window = height.row_window(self.images)
        self.overreads = strategy.overreads
        row_bytes = estimate(source.nbytes + output.nbytes) // estimate(self.rows)
        # A band's input and output should take about a third of the level 2 cache, but each lattice
        # gets at least 8 rows. Both figures are estimates.
        self.band_rows = max(target.level2_bytes // 3 // row_bytes, 8 * height.phase_count)
        # A strip's input and output should fit the level 1 cache, as each block goes over it.
        pixel_bytes = self.channels * (source.dtype.itemsize * width.stride + output.dtype.itemsize)
        fitting = target.memory.level1_bytes // 2 // int(pixel_bytes)
        lattices = self._lattices_in_a_strip()
        short_strip = max(fitting, strategy.shortest_strip * lattices)
        self.strip_pixels = max(short_strip, fitting * strategy.strip_scale)
        self.in_strips = is_one(height.outputs) and not provably(width.outputs <= short_strip)
        # A column that runs as a row keeps its neighbours' idea of a row, which is one pixel.
        is_column = is_one(height.size) and not is_one(source.shape[1])
        if self.in_strips or is_column:
            self.in_strips, self.rows = True, self.images * width.outputs
            self.window = width.row_window(self.images) if is_column else None
            self.row_multiple = _STRIP_MULTIPLE * lattices

        # In a hybrid layer each image has its own zero point, so the row is filled at run time.
        if self.dynamic:
            self.padding_row = SCRATCH.at(self.scratch, source.dtype)
            self.scratch += width.size * self.channels + SLACK
            return
        padding_row = zeros((max(capacity(width.size), 1) * self.channels,), source.dtype)
        if source.zero_point:
            padding_row.value[...] = source.zero_point
        self.padding_row = padding_row.at()

    def _lattices_in_a_strip(self) -> int:
        return self.width.phase_count

    def _fill_padding_row(self, emitter: Emitter, zero_point: Size) -> None:
        """Emit a copy of no rows, which writes only the padding after them."""
        call = PaddedCopyCall(
            source=self.padding_row,
            target=self.padding_row,
            offset=0,
            fill=zero_point,
            rows=0,
            length=0,
            source_stride=0,
            before=0,
            between=0,
            after=larger(self.width.size, 1) * self.channels,
        )
        emitter.call(call)

    def cost(self, rows: int, columns: int) -> float:
        # Input rows between two tasks are staged twice, and threads that split the channels share
        # cache lines. Both factors are estimates.
        cycles = super().cost(rows, columns)
        restaging = 1 + 0.4 / rows
        false_sharing = 1.1 if columns < self.columns else 1
        return cycles * restaging * false_sharing

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        height, width = self.height, self.width
        blocks = columns.in_elements(self.columns, 1, self.blocks)
        channels = columns.in_elements(self.columns, self.block, self.channels)
        period = width.outputs if self.in_strips else height.outputs
        for image, part in emitter.periods(rows, period, self.images):
            if self.dynamic:
                self._fill_padding_row(
                    emitter, self.dynamic.zero_point_of(emitter, self.inputs[0], image)
                )
            for band, strip in self._rectangles(emitter, part):
                self._convolve_rectangle(emitter, image, band, strip, blocks)
                pixel = (image * height.outputs + band.start) * width.outputs + strip.start
                offset = pixel * self.channels + channels.start
                pixels = band.length * strip.length
                self.finish(emitter, Block(offset, pixels, channels.length, self.channels))

    def _rectangles(self, emitter: Emitter, part: Span) -> Iterator[tuple[Span, Span]]:
        """Yield the output rows and the columns of each band or strip, in a part of one image."""
        if self.in_strips:
            for strip in emitter.chunks(part, self.strip_pixels, self.row_multiple):
                yield Span(0, 1), strip
            return
        # The sliding kernel computes rows in pairs.
        for band in emitter.chunks(part, self.band_rows, multiple=2):
            yield band, Span(0, self.width.outputs)

    def _convolve_rectangle(
        self, emitter: Emitter, image: Size, band: Span, strip: Span, blocks: Span
    ) -> None:
        for y in emitter.repeat(smaller(self.height.phase_count, band.length)):
            for columns in self._lattice_runs(emitter, strip):
                self._convolve_lattices(emitter, image, (band, strip), y, columns, blocks)

    @property
    def _stacks_lattices(self) -> bool:
        """Whether neighbouring lattices of an image of one row can be the rows of one call."""
        is_row = self.height.is_pointwise and is_one(self.height.size) and self.row_step == 1
        return is_row and is_one(self.width.stride) and self.width.dilation > 1

    def _lattice_runs(self, emitter: Emitter, strip: Span) -> Iterator[Span]:
        """Yield the lattices that each call takes, by their first columns in the strip."""
        width = self.width
        count = smaller(width.phase_count, strip.length)
        if not self._stacks_lattices:
            yield from (Span(x, 1) for x in emitter.repeat(count))
            return
        # Neighbours are alike, except where their padding, inputs or outputs change in number.
        padded_start = width.before - strip.start
        ends = padded_start, padded_start + width.size, strip.length
        cuts = [smaller(end % width.dilation, count) for end in ends]
        low, high = functools.reduce(smaller, cuts), greatest(cuts)
        edges = 0, low, sum(cuts) - low - high, high, count

        def edge(number: Size) -> Size:
            gaps = (later - earlier for earlier, later in itertools.pairwise(edges))
            return sum(gap * smaller(larger(number - at, 0), 1) for at, gap in enumerate(gaps))

        for number in emitter.repeat(len(edges) - 1):
            start, length = edge(number), edge(number + 1) - edge(number)
            for _ in emitter.when(length > 0):
                yield Span(bounded(start, 0, width.dilation - 1), bounded(length, 1))

    def _convolve_lattices(
        self,
        emitter: Emitter,
        image: Size,
        rectangle: tuple[Span, Span],
        y: Size,
        columns: Span,
        blocks: Span,
    ) -> None:
        """Emit the call for those pixels of a rectangle on the lattices of row `y`'s `columns`."""
        height, width, channels = self.height, self.width, self.channels
        (band, strip), x = rectangle, columns.start
        first_row, down = height.undilated_phase(band, y)
        first_column, across = width.undilated_phase(strip, x)
        left, inside = across.overlap(0, across.outputs)
        corner = (image * height.size + first_row) * width.size
        corner += first_column + inside.start * width.dilation
        pixel = (image * height.outputs + band.start + y) * width.outputs + strip.start + x
        epilogue = self.epilogue_args(0, pixel * channels, image)
        pixel_stride = self.input_pixel_stride or channels
        # These count the pixels from one of the call's rows to the next.
        source_pitch, target_pitch = (
            width.size * height.dilation,
            width.outputs * height.phase_count,
        )
        if self._stacks_lattices:
            down, source_pitch, target_pitch = Axis(columns.length, columns.length), 1, 1
        image_args = ImageArgs(
            source=self.inputs[0].at(corner * pixel_stride, self.source_type),
            source_stride=pixel_stride * source_pitch,
            column_stride=pixel_stride * width.dilation,
            padding_row=self.padding_row,
            top=-down.before,
            bottom=smaller(down.span(down.outputs) - down.before, down.size),
            left=left,
            inside=inside.length,
        )
        region = RegionArgs(
            target_stride=channels * target_pitch,
            pixel_stride=channels * width.phase_count,
            rows=down.outputs,
            row_step=self.row_step,
            outputs=across.outputs,
            channels=channels,
            first_block=blocks.start,
            stop_block=blocks.stop,
        )
        self.strategy.call(emitter, across, epilogue, image_args, region)
