"""The signatures of the depthwise kernels. Strides and sizes count elements."""

from __future__ import annotations

from typing import NamedTuple

from ...target.dots import Dot
from ..call import ABSENT, Address, Integer, MaybeAddress, MaybeInteger
from ..weighted.call import EpilogueCall


class DepthwiseTile(NamedTuple):
    pixels: int
    width: int  # in channels
    passes: int
    taps: int  # in a filter row
    stride: int


class DepthwiseCall(EpilogueCall):
    dot: Dot
    source: Address  # the first column that is inside the image
    source_stride: Integer
    column_stride: Integer
    blank_row: Address
    top: Integer  # the input row under the first output row; negative in the padding
    bottom: Integer
    left: Integer  # columns of padding
    inside: Integer  # columns after those
    weights: Address
    target_stride: Integer
    pixel_stride: Integer
    rows: Integer
    row_step: Integer
    outputs: Integer  # in a row
    channels: Integer
    first_block: Integer
    stop_block: Integer


class DirectDepthwiseCall(DepthwiseCall, builder="kernel.direct"):
    shape: DepthwiseTile
    margins: tuple[int, int]  # a tile's first and last columns that may be padding


class ConvertingDepthwiseCall(DepthwiseCall):
    offset: Integer  # taken off each input
    layers: MaybeAddress = ABSENT  # how many each block has
    layer_size: MaybeInteger = ABSENT


class InterleavedDepthwiseCall(ConvertingDepthwiseCall, builder="kernel.interleaved"):
    shape: DepthwiseTile
    advance: int
    ring: Address
    span: Integer  # columns in a row of the ring


SLIDING_CHANNELS = 8  # in a block


class SlidingWindow(NamedTuple):
    rows: int  # of outputs, at a time
    height: int  # of the filter
    width: int
    row_step: int
    stride: int


class SlidingDepthwiseCall(ConvertingDepthwiseCall, builder="sliding_kernel.slide"):
    """Padding on the left must all lie under the first output."""

    window: SlidingWindow
