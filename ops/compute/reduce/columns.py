"""The step that reduces all of each image's pixels. Its thresholds and costs are estimates."""

from __future__ import annotations

from ...core.algebra import Size, estimate
from ...core.elements import INT32, QUANTIZED_TYPES
from ...core.sizes import Span, ceil_div, provably, varies
from ...core.tensor import SCRATCH, Tensor
from ...target.tiers import Target
from ..emitter import Emitter
from ..step import Block, Step
from ..window import Axis
from .call import ReduceColumnsCall
from .step import ReduceWindows, Reduction, whole_axis

# An iteration takes only this many elements, if a wider one would pass far beyond the row's end.
_FEWEST_LANES = 32
# With fewer pixels than this, accumulators in scratch memory cost more than they save.
_FEWEST_PIXELS = 64
# A band of rows fits the level 1 cache, or else has only as many as a prefetcher can follow.
_BAND_BYTES, _FEWEST_BAND_ROWS, _MOST_BAND_ROWS = 8192, 16, 128


def reduce_pixels(
    source: Tensor,
    output: Tensor,
    images: Size,
    pixels: Size,
    channels: Size,
    reduction: Reduction,
    target: Target,
) -> Step:
    """Return the step that reduces [images, pixels, channels] to [images, channels]."""
    dtype = reduction.dtype
    has_kernel = reduction.combine in ("sum", "max", "min") and (
        dtype.kind == "f" or dtype in QUANTIZED_TYPES
    )
    suits = has_kernel and not varies(channels) and not provably(pixels < _FEWEST_PIXELS)
    step = ReduceColumns if suits else ReduceWindows
    return step(source, output, images, Axis(), whole_axis(pixels), channels, reduction, target)


def _fills(width: int, lanes: int) -> bool:
    """Whether vectors cover a row with at most a quarter of its length to spare."""
    return width >= lanes and 4 * ceil_div(width, lanes) * lanes <= 5 * width


class ReduceColumns(ReduceWindows):
    """Reduces images with one window that covers all their pixels, by `columns_kernel.py`.

    An image that turns out to have few pixels goes to the window kernel instead.
    """

    def __init__(
        self,
        source: Tensor,
        output: Tensor,
        images: Size,
        height: Axis,
        width: Axis,
        channels: Size,
        reduction: Reduction,
        target: Target,
    ) -> None:
        super().__init__(source, output, images, height, width, channels, reduction, target)
        channels, self.halvings = int(channels), 0
        # An iteration fills four to eight registers of subtotals, which for bytes have 16 bits.
        most = (max if reduction.dtype.itemsize == 1 else min)(8 * target.tier.lanes, 64)
        is_narrow = channels < max(most, 2 * _FEWEST_LANES)
        self.lanes = most if is_narrow or _fills(channels, most) else _FEWEST_LANES
        if is_narrow:
            while not _fills(channels << self.halvings, self.lanes):
                self.halvings += 1
            # Joined pixels must be contiguous, and so threads cannot divide their channels.
            self.input_channels = 0
        self.column_channels = channels if is_narrow else self.lanes
        self.columns = channels // self.column_channels
        # An accumulator has at most 32 bits, and the last vector may pass the end of their row.
        self.scratch = ((channels << self.halvings) + self.lanes) * INT32.itemsize
        self.cycles = estimate(source.nbytes) / (4 * target.tier.lanes) + 100 * estimate(images)

    def emit(self, emitter: Emitter, rows: Span, columns: Span) -> None:
        dtype, pixels, joined = self.reduction.dtype, self.width.size, 1 << self.halvings
        fewest = max(_FEWEST_PIXELS, joined)
        for _ in emitter.when(pixels < fewest):
            super().emit(emitter, rows, columns)
        channels = columns.in_elements(self.columns, self.column_channels, self.channels)
        source_stride = self.input_pixel_stride or self.channels
        target_stride = self.output_pixel_stride or self.channels
        row_bytes = joined * int(source_stride) * dtype.itemsize
        for _ in emitter.when(pixels >= fewest):
            offset = rows.start * target_stride + channels.start
            call = self._call(
                ReduceColumnsCall,
                lanes=self.lanes,
                block=min(self.block, self.lanes),
                prefetches=self.prefetches and joined > 1,  # Two wide bands overflow the cache.
                source=self.inputs[0].at(
                    rows.start * pixels * source_stride + channels.start, dtype
                ),
                target=self.output.at(offset, dtype),
                accumulators=SCRATCH.at(),
                images=rows.length,
                count=pixels,
                channels=channels.length,
                source_stride=source_stride,
                target_stride=target_stride,
                joined=joined,
                halvings=self.halvings,
                band_rows=min(max(_BAND_BYTES // row_bytes, _FEWEST_BAND_ROWS), _MOST_BAND_ROWS),
            )
            emitter.call(call)
            self.finish(emitter, Block(offset, rows.length, channels.length, target_stride))
