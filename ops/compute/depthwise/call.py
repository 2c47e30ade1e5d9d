"""The signatures of the depthwise kernels. Strides and sizes count elements."""

from __future__ import annotations

from typing import NamedTuple

from ...target.dots import Dot
from ..call import ABSENT, Address, Arguments, Integer, MaybeAddress, MaybeInteger
from ..weighted.call import EpilogueCall

# A tiled kernel keeps this many taps' weights in registers, which covers a row of a 5x5 filter.
TAPS_IN_REGISTERS = 5
SLIDING_CHANNELS = 8  # The sliding kernel takes this many channels at a time.


class DepthwiseTile(NamedTuple):
    """The shape of a register tile, and of the filter that it meets."""

    pixels: int  # These are neighbours in one output row.
    width: int  # This counts channels.
    k_groups: int  # The filter's rows make this many k-groups, as `filter.py` explains.
    taps: int  # A filter row has this many taps.
    stride: int


class ImageArgs(Arguments):
    """The input image, and the padding around it."""

    source: Address  # This is the first column that is inside the image.
    source_stride: Integer
    column_stride: Integer
    padding_row: Address  # This row of zero points is read in place of any padding.
    top: Integer  # This input row lies under the first output row. It is negative in the padding.
    bottom: Integer  # Rows from this one on are padding.
    left: Integer  # This many columns are padding.
    inside: Integer  # This many columns of the image follow the padding.


class RegionArgs(Arguments):
    """The rows and the blocks of channels that one call computes."""

    target_stride: Integer
    pixel_stride: Integer
    rows: Integer
    row_step: Integer  # This is the vertical stride, in input rows.
    outputs: Integer  # A row has this many pixels.
    channels: Integer
    first_block: Integer
    stop_block: Integer


class ConversionArgs(Arguments):
    """What it takes to bring inputs and weights into the Dot's types."""

    offset: Integer  # This is subtracted from each input.
    # Weights that do not fit a byte are split into a sum of filters that do, called terms. These
    # are the number of terms for each block of channels, and the stride between terms.
    term_counts: MaybeAddress = ABSENT
    term_size: MaybeInteger = ABSENT


class DepthwiseCall(EpilogueCall):
    dot: Dot
    image: ImageArgs
    weights: Address
    region: RegionArgs


class DirectDepthwiseCall(DepthwiseCall, builder="kernel.direct"):
    """Runs the tiled kernel that reads its inputs in place."""

    shape: DepthwiseTile
    margins: tuple[int, int]  # This many of a tile's first and last input columns may be padding.
    overreads: bool  # If set, a block's last vector is loaded whole, though it has fewer channels.


class InterleavedDepthwiseCall(DepthwiseCall, builder="kernel.interleaved"):
    """Runs the tiled kernel that converts and interleaves its inputs in a ring buffer."""

    shape: DepthwiseTile
    interleave_step: int  # An interleaved row starts at every so many input rows.
    conversion: ConversionArgs
    ring_buffer: Address
    span: Integer  # A row of the ring buffer has this many columns.


class SlidingWindow(NamedTuple):
    rows: int  # This many output rows are computed together.
    height: int  # This and the width are the filter's.
    width: int
    row_step: int  # This is the vertical stride, and `stride` is the horizontal one.
    stride: int


class SlidingDepthwiseCall(DepthwiseCall, builder="sliding_kernel.slide"):
    """Runs the sliding kernel. All padding on the left must lie under the first output's window."""

    window: SlidingWindow
    prefetches: bool  # If set, it prefetches the strip of the row that the next call reads.
    conversion: ConversionArgs
