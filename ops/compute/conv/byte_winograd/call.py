"""The kernels around the products of Winograd's F(2, 3) on bytes, which goes down the columns.

A pair of output rows has four rows of samples, one for each position. A sample that does not fit
its byte wraps, and is listed. The list is int32s: a count, and from `OVERFLOW_WORDS` on, the entries.
"""

from __future__ import annotations

from ....target.dots import Dot
from ...call import Address, Call, Integer
from ...gemm.call import OutlierArgs
from ...weighted.call import EpilogueCall

POINTS = 4
TRANSFORM_LANES = 16  # channels
SAFE_RANGE = 128  # the samples of inputs within so many never wrap
# An entry. Its ply has 1 or -1 at the channel's place: how many 256s the sample lacks.
K_GROUP, POINT, PAIR, COLUMN, CHANNEL = range(OVERFLOW_WORDS := 5)


class ByteInputTransformCall(Call, builder="kernel.transform_byte_input"):
    """It gives up once more than `most_overflows` are listed, which may be by one vector's."""

    source: Address  # the image
    pixel_stride: Integer
    height: Integer
    width: Integer
    padding_pixel: Address  # a pixel of padding
    top: Integer  # the input row under the first pair; negative in the padding
    left: Integer  # columns of padding
    lowest_safe: Integer
    pairs: Integer
    columns: Integer  # with the padding
    channels: Integer
    target: Address  # as [position, pair, column, channel]
    point_stride: Integer
    overflows: Address
    most_overflows: Integer


class OverflowFixUpCall(Call, builder="kernel.fix_up_overflows"):
    """Adds what the listed samples lack to one panel's sums."""

    dot: Dot
    panel_width: int
    overflows: Address
    weights: Address  # a panel for each position
    outliers: OutlierArgs
    channels: Integer
    width: Integer  # of the output
    sums: Address  # as [pair, column, position, channel]


class ByteOutputTransformCall(EpilogueCall, builder="kernel.transform_byte_output"):
    panel_width: int
    source: Address  # one panel's sums
    bias_correction: Address  # for each channel, what the bias lacks
    height: Integer
    width: Integer
    pixel_stride: Integer
