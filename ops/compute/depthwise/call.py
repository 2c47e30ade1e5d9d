"""The signatures of the depthwise kernels. Strides and sizes count elements."""

from __future__ import annotations

from typing import NamedTuple

from ...target.dots import Dot
from ..call import ABSENT, Address, Arguments, Integer, MaybeAddress, MaybeInteger
from ..weighted.call import EpilogueCall


class DepthwiseTile(NamedTuple):
    pixels: int
    width: int  # in channels
    k_groups: int
    taps: int  # in a filter row
    stride: int


class ImageArgs(Arguments):
    """The input image, and the padding around it."""

    source: Address  # This is the first column that is inside the image.
    source_stride: Integer
    column_stride: Integer
    padding_row: Address
    top: Integer  # This input row lies under the first output row. It is negative in the padding.
    bottom: Integer
    left: Integer  # This many columns are padding.
    inside: Integer  # This many columns follow those.


class RegionArgs(Arguments):
    """The rows and the blocks of channels that one call computes."""

    target_stride: Integer
    pixel_stride: Integer
    rows: Integer
    row_step: Integer  # This many input rows lie between two output rows.
    outputs: Integer  # A row has this many pixels.
    channels: Integer
    first_block: Integer
    stop_block: Integer


class ConversionArgs(Arguments):
    """What it takes to bring inputs and weights into the Dot's types."""

    offset: Integer  # This is taken off each input.
    # Weights that do not fit a byte are a sum of layers. This says how many each block has.
    term_counts: MaybeAddress = ABSENT
    term_size: MaybeInteger = ABSENT


class DepthwiseCall(EpilogueCall):
    dot: Dot
    image: ImageArgs
    weights: Address
    region: RegionArgs


class DirectDepthwiseCall(DepthwiseCall, builder="kernel.direct"):
    shape: DepthwiseTile
    margins: tuple[int, int]  # a tile's first and last columns that may be padding


class InterleavedDepthwiseCall(DepthwiseCall, builder="kernel.interleaved"):
    shape: DepthwiseTile
    interleave_step: int
    conversion: ConversionArgs
    ring_buffer: Address
    span: Integer  # columns in a row of the ring


SLIDING_CHANNELS = 8  # in a block


class SlidingWindow(NamedTuple):
    rows: int  # of outputs, at a time
    height: int  # of the filter
    width: int
    row_step: int
    stride: int


class SlidingDepthwiseCall(DepthwiseCall, builder="sliding_kernel.slide"):
    """Padding on the left must all lie under the first output."""

    window: SlidingWindow
    conversion: ConversionArgs
